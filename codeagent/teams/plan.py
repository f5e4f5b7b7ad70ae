"""Tasks that run as soon as those that they depend on have ended."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, Unpack, get_args

from codeagent.agents.base import BaseAgent
from codeagent.agents.delegation import with_caveats
from codeagent.agents.hooks import checked_hook
from codeagent.agents.images.input import ImageAndText
from codeagent.agents.outline import outline_of
from codeagent.core.effects import Emit, Flow, Join, Parallel
from codeagent.core.errors import RUN_STOPPERS, AgentError, ConfigurationError, ErrorCode, RunPaused
from codeagent.core.events import TaskChanged, TaskStatus
from codeagent.core.flowchart import Flowchart
from codeagent.core.messages import Message
from codeagent.core.notes import EndTask, StartPlan, noting_failure
from codeagent.core.run import Run
from codeagent.core.settings import check_choice, checked_count
from codeagent.core.text import clip, nearest_names, paragraphs
from codeagent.documents.document import Document
from codeagent.teams.schedule import Schedule, Ticket
from codeagent.teams.steps import FunctionStep
from codeagent.teams.values import answers_in
from codeagent.teams.workflows import Orchestrator, Workflow, WorkflowOptions
from codeagent.tools.tool import result_text
from codeagent.typed.context import STRICT_FORMAT, as_in_format, has_rules_of

Priority = Literal["low", "normal", "high", "critical"]
Results = dict[str, Any]

PRIORITIES = get_args(Priority)
MOST_TASKS = 1000  # In one run, subtasks included.
DEEPEST_SUBTASK = 10


@dataclass(frozen=True, slots=True)
class Task:
    """`agent` is given the plan's input, the results of the tasks in `after`, and the `instructions`.

    `input(plan_input, results)` makes its input in their place. An agent that answers with tasks spawns them.
    A function in place of an agent is called with the plan's input, and then the answer of each task in `after`.
    """

    name: str
    agent: BaseAgent[Any, Any] | Callable[..., Any]
    after: Sequence[str] = ()
    priority: Priority = "normal"
    instructions: str = ""
    input: Callable[[Any, Results], Any] | None = None
    worker: BaseAgent[Any, Any] = field(init=False, repr=False, compare=False)  # `agent`, or one that calls it.

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and "/" not in self.name):
            raise ConfigurationError(f"{self.name!r} cannot name a task. Give some text with no '/' in it.")
        object.__setattr__(self, "worker", self.agent if isinstance(self.agent, BaseAgent) else self._caller())
        check_choice("priority", self.priority, PRIORITIES)
        if checked_hook("input", self.input, "plan_input", "results") and self.instructions:
            raise ConfigurationError(f"The task {self.name!r} has input=, so its instructions would not be used.")
        after = list(self.after) if _is_many(self.after) else [self.after]
        if not all(isinstance(each, str) for each in after):
            raise ConfigurationError(f"The task {self.name!r} takes the names of tasks, as in after=['draft'].")
        object.__setattr__(self, "after", tuple(dict.fromkeys(after)))

    def _caller(self) -> BaseAgent[Any, Any]:
        if not callable(self.agent):
            kind = type(self.agent).__name__
            raise ConfigurationError(f"The task {self.name!r} needs an agent, a workflow or a function, not a {kind}.")
        if inspect.isgeneratorfunction(self.agent):
            raise ConfigurationError(f"The task {self.name!r} has a generator function. Decorate it with @workflow.")
        if self.instructions:
            raise ConfigurationError(f"The task {self.name!r} is a function, so its instructions would not be used.")
        step = self.agent if isinstance(self.agent, FunctionStep) else FunctionStep[..., Any](self.agent)
        return Workflow(partial(_call, step), name=step.tool.name)

    def input_from(self, input: Any, results: Results) -> Any:
        if not isinstance(self.agent, BaseAgent):
            return [self.input(input, results)] if self.input else [input, *map(answers_in, results.values())]
        if self.input:
            return self.input(input, results)
        if not (results or self.instructions):
            return input
        given = (
            with_caveats(
                f"Result of {name}:\n{result_text(answers_in(each), name)}",
                each if has_rules_of(STRICT_FORMAT) else None,
            )
            for name, each in results.items()
        )
        more = paragraphs(*given, self.instructions and f"Your task: {self.instructions}")
        items = input if isinstance(input, list | tuple) else [input]
        if any(map(_is_for_a_model, items)):
            return [*items, more]
        return paragraphs(result_text(input, "The plan's input"), more)


def _call(step: FunctionStep[..., Any], arguments: Any, run: Run) -> Flow[Any]:
    return (yield from step(*arguments))


def _is_many(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _is_for_a_model(item: Any) -> bool:
    """Whether an agent reads it as it is, and not as JSON."""
    is_turn = isinstance(item, dict) and item.keys() == {"role", "content"}
    return is_turn or isinstance(item, Message | Document | ImageAndText)


class PlanFailed(AgentError):
    """By task: the `results` of those that completed, and the `errors`. `cancelled` names those that never ran."""

    code = ErrorCode.WORKFLOW_TASK_FAILED

    def __init__(self, results: Results, errors: dict[str, Exception], cancelled: Sequence[str]) -> None:
        # The text of another exception may hold a secret, and this one is stored.
        causes = {name: each if isinstance(each, AgentError) else type(each).__name__ for name, each in errors.items()}
        lines = [f"The task {name!r} failed: {clip(str(cause), 500)}" for name, cause in causes.items()]
        lines += [f"Cancelled: {', '.join(cancelled)}."] if cancelled else []
        is_retryable = all(isinstance(each, AgentError) and each.retryable for each in errors.values())
        super().__init__(clip("\n".join(lines), 5000), retryable=is_retryable)
        self.results, self.errors, self.cancelled = results, errors, tuple(cancelled)


class Plan(Orchestrator[Any, Results]):
    """Answers with each task's result by name. At most `limit` tasks run at once, those of higher priority first.

    In place of `tasks`, give an agent that answers with them, such as a `Planner`. An `input_type` checks the input,
    and lets a store keep it.
    """

    def __init__(
        self,
        tasks: Iterable[Task] | BaseAgent[Any, list[Task]],
        *,
        limit: int = 8,
        input_type: Any = None,
        **options: Unpack[WorkflowOptions],
    ) -> None:
        super().__init__(**options)
        self.input_type = input_type
        self.tasks = tasks if isinstance(tasks, BaseAgent) else checked_tasks(tasks)
        self.limit = checked_count("limit", limit, least=1)

    def deciding_settings(self) -> dict[str, Any]:
        inputs = [outline_of(task.input) for task in self.tasks] if isinstance(self.tasks, tuple) else []
        return super().deciding_settings() | {"inputs": inputs}

    def diagram(self) -> str:
        """The tasks as a Mermaid flowchart."""
        if isinstance(self.tasks, BaseAgent):
            raise ConfigurationError("This plan's tasks are written when it runs. Use store.diagram(run_id).")
        chart = Flowchart()
        nodes = {
            task.name: chart.node(task.name, task.worker.name, "" if task.priority == "normal" else task.priority)
            for task in self.tasks
        }
        for task in self.tasks:
            chart.link([nodes[name] for name in task.after], nodes[task.name])
        return str(chart)

    def flow(self, input: Any, messages: list[Message], run: Run) -> Flow[Results]:
        tasks = self.tasks
        if isinstance(tasks, BaseAgent):
            tasks = checked_tasks((yield from tasks.subflow(input, run)))
        return (yield from _Group(tasks, input, run, Schedule(self.limit, run.session.cancel)).flow())


def checked_tasks(given: Iterable[Task]) -> tuple[Task, ...]:
    if not _is_many(given):
        raise ConfigurationError(f"A plan takes a list of tasks, as in [Task(...)], not a {type(given).__name__}.")
    tasks, names = tuple(given), set[str]()
    _require_room(len(tasks))
    for task in tasks:
        if not isinstance(task, Task):
            raise ConfigurationError(
                f"A plan is made of tasks, as in Task('name', agent), not of {clip(repr(task), 80)}."
            )
        if task.name in names:
            raise ConfigurationError(f"Two tasks are named {task.name!r}. Give each a name of its own.")
        names.add(task.name)
    for task in tasks:
        for name in (each for each in task.after if each not in names):
            hint = "".join(f" Did you mean {each!r}?" for each in nearest_names(name, names))
            raise ConfigurationError(f"The task {task.name!r} comes after {name!r}, which is no task's name.{hint}")
    try:
        TopologicalSorter({task.name: task.after for task in tasks}).prepare()
    except CycleError as error:
        message = f"These tasks wait for each other: {clip(' -> '.join(error.args[1]), 1000)}. Remove one of the links."
        raise ConfigurationError(message, code=ErrorCode.WORKFLOW_CYCLE_DETECTED) from None
    return tasks


def _require_room(count: int, depth: int = 0) -> None:
    if count > MOST_TASKS or depth > DEEPEST_SUBTASK:
        raise ConfigurationError(
            f"A plan may have {MOST_TASKS:,} tasks, with subtasks {DEEPEST_SUBTASK} deep. For more, write a workflow."
        )


class _Group:
    """A plan's tasks, or the subtasks of one task. Each has a fixed branch, whenever it runs."""

    def __init__(self, tasks: Sequence[Task], input: Any, run: Run, schedule: Schedule, prefix: str = "") -> None:
        self._tasks, self._input, self._run, self._schedule, self._prefix = tasks, input, run, schedule, prefix
        self._results: Results = {}
        self._errors: dict[str, Exception] = {}

    def flow(self, spawner: Ticket | None = None) -> Flow[Results]:
        tasks = self._tasks
        _require_room(self._schedule.size + len(tasks), self._prefix.count("/"))
        yield from StartPlan([{"name": each.name, "agent": each.worker.name, "after": [*each.after]} for each in tasks])
        for task in tasks:
            yield from self._announce(task, "pending")
        tickets = self._schedule.add(
            {each.name: (each.after, PRIORITIES.index(each.priority)) for each in tasks}, spawner
        )
        yield from Parallel([self._branch(each, tickets[each.name]) for each in tasks], limit=len(tasks) or None)
        results = {each.name: self._results[each.name] for each in tasks if each.name in self._results}
        if errors := {each.name: self._errors[each.name] for each in tasks if each.name in self._errors}:
            cancelled = [each.name for each in tasks if each.name not in results and each.name not in errors]
            raise PlanFailed(results, errors, cancelled) from next(iter(errors.values()))
        return results

    def _branch(self, task: Task, ticket: Ticket) -> Flow[None]:
        ending: TaskStatus = "failed"
        try:
            ending = yield from self._attempt(task, ticket)
        except RunPaused:
            ending = "blocked"
            yield from self._announce(task, ending)
            raise
        finally:  # However it ends, or the tasks after it would wait for ever.
            self._schedule.end(ticket, ending)

    def _attempt(self, task: Task, ticket: Ticket) -> Flow[TaskStatus]:
        if task.after:
            yield from self._announce(task, "blocked")
        if (status := (yield from Join(ticket.ready))) == "blocked":
            return status
        if status == "scheduled":
            try:
                self._results[task.name] = yield from noting_failure(self._work(task, ticket), self._run)
                status = "completed"
            except RUN_STOPPERS:
                raise
            except Exception as error:
                self._errors[task.name], status = error, "failed"
        yield from self._announce(task, status)
        return status

    def _work(self, task: Task, ticket: Ticket) -> Flow[Any]:
        yield from self._announce(task, "scheduled")
        yield from Join(ticket.turn)
        yield from self._announce(task, "running")
        results = {name: self._results[name] for name in task.after}
        input = as_in_format(self._run.session.journal_format, task.input_from, self._input, results)
        result = yield from task.worker.subflow(input, self._run)
        if isinstance(result, list) and any(isinstance(each, Task) for each in result):
            yield from self._announce(task, "spawning")
            prefix = f"{self._prefix}{task.name}/"
            result = yield from _Group(checked_tasks(result), input, self._run, self._schedule, prefix).flow(ticket)
        yield from EndTask(task.name)
        return result

    def _announce(self, task: Task, status: TaskStatus) -> Emit:
        return Emit(TaskChanged(self._prefix + task.name, status))
