"""An agent that writes a plan's tasks."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, Unpack

from pydantic import Field, create_model

from codeagent.agents.base import BaseAgent
from codeagent.agents.delegation import LONGEST_DESCRIPTION
from codeagent.agents.dialogue import TextInput
from codeagent.agents.options import AgentOptions
from codeagent.agents.parsed import ask_typed, reply_instructions
from codeagent.core.effects import Flow
from codeagent.core.errors import ConfigurationError
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run, RunContext
from codeagent.core.settings import checked_count
from codeagent.core.text import clip, paragraphs
from codeagent.teams.plan import MOST_TASKS, Priority, Task, checked_tasks
from codeagent.typed.output import OutputType, output_type

RETRIES = 2
PLANNING = """Split the user's request into tasks for these agents. Do not do the tasks yourself.
{agents}

Write as few tasks as will do, and at most {most}. Each has a short name of its own, one agent, and its instructions.
A task sees the results only of the earlier tasks that it names in `after`, so name there each task whose result it \
needs. Tasks that need nothing from each other run at the same time."""


class Planner(BaseAgent[TextInput, list[Task]]):
    """Answers with tasks for the `agents`, which it knows by their names and prompts.

    A plan with a cycle or an unknown name goes back to the model, up to twice.
    """

    needs_model = True

    def __init__(
        self,
        agents: Iterable[BaseAgent[Any, Any]],
        model: Model | str | None = None,
        *,
        max_tasks: int = 12,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(model, **options)
        given = list(agents) if isinstance(agents, Iterable) else []
        self.agents = {each.name: each for each in given if isinstance(each, BaseAgent)}
        if not given or len(self.agents) < len(given):
            raise ConfigurationError(
                'A Planner takes a list of agents, each with a name of its own, as in name="writer".'
            )
        self.max_tasks = checked_count("max_tasks", max_tasks, 1, MOST_TASKS)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_output"}

    def instructions(self, run: Run) -> str:
        described = (" ".join(f"{name}: {each.prompt}".split()).rstrip(":") for name, each in self.agents.items())
        agents = "\n".join(f"- {clip(each, LONGEST_DESCRIPTION)}" for each in described)
        planning = PLANNING.format(agents=agents, most=self.max_tasks)
        return paragraphs(planning, self.prompt, reply_instructions(self._output, self.describer))

    def plain_value(self, result: list[Task]) -> Any:
        fields = ("name", "instructions", "after", "priority")
        return [{name: getattr(task, name) for name in fields} | {"agent": task.worker.name} for task in result]

    def flow(self, input: TextInput, messages: list[Message], run: Run) -> Flow[list[Task]]:
        written = yield from ask_typed(run, self._output, messages, retries=RETRIES, validate=self._check)
        return self._tasks(written.obj)

    def _check(self, written: Any, context: RunContext[Any]) -> None:
        try:
            self._tasks(written)
        except ConfigurationError as error:
            raise ValueError(error.message) from None

    def _tasks(self, written: Any) -> list[Task]:
        tasks = [
            Task(each.name, self.agents[each.agent], each.after, each.priority, each.instructions)
            for each in written.tasks
        ]
        return list(checked_tasks(tasks))

    @cached_property
    def _output(self) -> OutputType[Any]:
        fields: dict[str, Any] = {"name": str, "agent": Literal[tuple(self.agents)], "instructions": str}
        task: Any = create_model("Task", **fields, after=list[str], priority=(Priority, "normal"))
        return output_type(create_model("Plan", tasks=(list[task], Field(min_length=1, max_length=self.max_tasks))))
