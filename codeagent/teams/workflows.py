"""A generator function as an agent."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, cast, get_args, get_origin, overload

from codeagent.agents.base import BaseAgent
from codeagent.agents.options import reject_unknown
from codeagent.agents.outline import outline_of
from codeagent.agents.remembering import LongTermMemory
from codeagent.core.actions import Steps
from codeagent.core.effects import AskApproval as AskApproval
from codeagent.core.effects import Effect, Wait, Within
from codeagent.core.effects import Flow as Flow
from codeagent.core.effects import Parallel as Parallel
from codeagent.core.errors import RUN_STOPPERS, ConfigurationError, InputError, ToolError
from codeagent.core.hidden import safe_repr
from codeagent.core.history import Turn
from codeagent.core.limits import Budget, Limits, with_default_calls
from codeagent.core.messages import Message
from codeagent.core.notes import Recovery
from codeagent.core.run import Approver, Layer
from codeagent.core.run import Run as Run
from codeagent.core.text import clip
from codeagent.identity import fingerprint
from codeagent.models.registry import NoModel
from codeagent.teams.steps import now, wait
from codeagent.teams.values import Declared, answers_in
from codeagent.tools.signature import resolved_signature, result_type, without_partial
from codeagent.tools.tool import make_picklable, result_text
from codeagent.typed.context import STRICT_FORMAT, has_rules_of, in_session

if TYPE_CHECKING:
    from codeagent.core.events import Event
    from codeagent.core.interpreter import Interceptor
    from codeagent.store import Store

I = TypeVar("I")  # noqa: E741
R = TypeVar("R")

MODEL_CALLS = 1000  # The default limit, which all the agents within a workflow or a plan share.
LONGEST_INPUT_SHOWN = 2000


class WorkflowOptions(TypedDict, total=False):
    """The options of any agent, less those for a model. `prompt` describes it to an agent that may call it."""

    name: str | None
    prompt: str
    limits: Limits | None
    store: Store | str | PathLike[str] | None
    memory: LongTermMemory | None
    approver: Approver | None
    on_event: Callable[[Event], object] | None
    interceptors: Sequence[Interceptor]
    tracing: Layer | None


class Orchestrator(BaseAgent[I, R]):
    """An agent with no model, whose flow is given its input itself and hands the work to other agents."""

    notes_subagents = True

    def __init__(self, **options: Unpack[WorkflowOptions]) -> None:
        reject_unknown(options, WorkflowOptions, f"A {type(self).__name__.lower()}")
        options["limits"] = with_default_calls(options.get("limits"), MODEL_CALLS)
        super().__init__(NoModel("A workflow or a plan has no model. Give one to each agent in it."), **options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_input", "_result")}

    def stored_steps(self, input: I, run: Run, messages: Sequence[Message] | None = None) -> Steps[R]:
        checked = in_session(run.session, self._input.check, input, InputError)
        return (yield from super().stored_steps(checked, run, messages))

    def subflow(self, input: I, parent: Run, *, symbols: Mapping[str, Any] | None = None) -> Flow[R]:
        checked = in_session(parent.session, self._input.check, input, InputError)
        return (yield from super().subflow(checked, parent, symbols=symbols))

    def plain_value(self, result: R) -> Any:
        return answers_in(result)

    def input_messages(self, input: I, run: Run) -> list[Message]:
        """For a thread, and to tell whether a run that is started again has the same input."""
        if isinstance(input, str):
            return [Message.user(input)]
        try:
            mark = fingerprint(input, reads_paths=False).hex()
        except Exception:  # It is not data.
            return [Message.user(f"(A {type(input).__name__}.)")]
        shown = safe_repr(input) if has_rules_of(STRICT_FORMAT) else repr(input)
        return [Message.user(f"{clip(shown, LONGEST_INPUT_SHOWN)}\n({mark})")]

    def input_from(self, messages: list[Message]) -> Any:
        raise InputError(
            "The run's input was not stored, as it is not JSON of a declared type. "
            f"Give it again: {self.name}.run(input, run_id=...)."
        )

    def _opening(self, input: I, run: Run, *_: Any, **__: Any) -> Flow[tuple[Run, list[Message]]]:
        return (yield from self._with_recalled(input, (), run)), []

    def _question(self, input: I, opening: Sequence[Message], run: Run) -> Turn:
        """Its input and its result may hold the data of a private agent within it."""
        text, is_private = "", bool(run.session.private_agents)
        if isinstance(input, str) or not is_private:
            with suppress(ToolError):
                text = result_text(input, self.name)
        return Turn((Message.user(text),), private=is_private)

    @cached_property
    def _input(self) -> Declared:
        return Declared(self.input_type or Any, f"The input of {self.name}")


class Workflow(Orchestrator[I, R]):
    """What `@workflow` makes. `function(input, run)` must take the same steps whenever it gets the same results."""

    def __init__(self, function: Callable[[I, Run], Flow[R]], **options: Unpack[WorkflowOptions]) -> None:
        plain = without_partial(function)
        name = getattr(plain, "__name__", repr(plain))
        if not inspect.isgeneratorfunction(function):
            raise ConfigurationError(
                f"{name} cannot be a workflow: it must be a plain `def`, not an async one, that takes its steps with "
                "`yield from`. It can be run with `await` all the same."
            )
        try:
            inspect.signature(function).bind("input", "run")
        except TypeError:
            raise ConfigurationError(f"A workflow takes its input and the run: def {name}(input, run).") from None
        self.function = function
        options["name"] = options.get("name") or name
        options["prompt"] = options.get("prompt") or inspect.getdoc(plain) or ""
        super().__init__(**options)

    def __getstate__(self) -> dict[str, Any]:
        make_picklable(without_partial(self.function))
        return {name: value for name, value in super().__getstate__().items() if name != "input_type"}

    def outlined(self) -> Callable[..., Any]:
        return self.function

    def deciding_settings(self) -> dict[str, Any]:
        return super().deciding_settings() | {"function": outline_of(self.function)}

    @cached_property
    def input_type(self) -> Any:
        return None if self._input.annotation is Any else self._input.annotation

    @property
    def output_type(self) -> Any:
        return self._result.annotation

    def flow(self, input: I, messages: list[Message], run: Run) -> Flow[R]:
        result: Any = yield from _guided(self.function(input, run), run)
        parts = result.values() if type(result) is dict else result if type(result) in (list, tuple) else [result]
        if not run.session.began_before(STRICT_FORMAT) and any(map(_is_a_step, parts)):
            raise TypeError(f"{self.name} returned a step that it did not take. Put `yield from` before that step.")
        return cast("R", in_session(run.session, self._result.check, result))

    @cached_property
    def _input(self) -> Declared:
        first = next(iter(resolved_signature(self.function, self.name).parameters.values()))
        return Declared(first.annotation, f"The input of {self.name}")

    @cached_property
    def _result(self) -> Declared:
        flow = result_type(self.function)
        annotation = get_args(flow)[-1] if get_origin(flow) is Generator and get_args(flow) else Any
        return Declared(annotation, f"The result of {self.name}")


def _is_a_step(value: Any) -> bool:
    """A generator may also be data. That of `wait` or `now` is not, nor is one that was given the run."""
    if not (inspect.isgenerator(value) and (frame := value.gi_frame)) or frame.f_code.co_name == "<genexpr>":
        return isinstance(value, Effect)
    has_the_run = any(isinstance(each, Run) for each in frame.f_locals.values())
    return has_the_run or frame.f_code in (wait.__code__, now.__code__)


def _guided(flow: Flow[R], run: Run) -> Flow[R]:
    """Take the steps of a user's generator. It is not told when the run stops, so no `except` of its own can go on."""
    if inspect.isgenerator(flow) and inspect.getgeneratorstate(flow) != inspect.GEN_CREATED:  # It would give None.
        raise TypeError(f"Parallel got a call of {flow.__name__} that was taken already. To repeat it, call it again.")
    resume: Callable[[Any], Effect[Any]] = flow.send
    value: Any = None
    has_caught = False
    try:
        while True:
            try:
                effect = resume(value)
            except StopIteration as end:
                result: R = end.value
                break
            try:
                if type(effect) is Parallel:
                    effect = replace(effect, flows=[_branch(each, run) for each in effect.flows])
                resume, value = flow.send, None
                if type(effect) is Wait:
                    yield from wait(effect.seconds)
                else:
                    value = yield effect
            except RUN_STOPPERS:
                raise
            except Exception as error:
                resume, value, has_caught = flow.throw, error, True
    finally:
        with suppress(RuntimeError):  # A `finally` of the user's asks for a step, which a stopped run does not take.
            flow.close()
    if has_caught:  # With a budget of its own, since what it caught may be that its time ran out.
        yield from Within(run.child(budget=Budget(Limits())), iter(Recovery()))
    return result


def _branch(item: Flow[R] | Effect[R], run: Run) -> Flow[R] | Effect[R]:
    """A function's call catches nothing, and what is no flow is left for `Parallel` to refuse."""
    return _guided(iter(item), run) if isinstance(item, Generator | Wait | Parallel) else item


@overload
def workflow(function: Callable[[I, Run], Flow[R]], /, **options: Unpack[WorkflowOptions]) -> Workflow[I, R]: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> Callable[[Callable[[I, Run], Flow[R]]], Workflow[I, R]]: ...
def workflow(function: Callable[..., Any] | None = None, /, **options: Unpack[WorkflowOptions]) -> Any:
    """Make an agent of a generator function `(input, run)`. Its annotations give the input's and the result's types."""
    return partial(workflow, **options) if function is None else Workflow(function, **options)
