"""A generator function as an agent."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, cast, get_args, get_origin, overload

from codeagent.agents.base import BaseAgent
from codeagent.agents.options import reject_unknown
from codeagent.agents.outline import outline_of
from codeagent.core.actions import Steps
from codeagent.core.effects import AskApproval as AskApproval
from codeagent.core.effects import Flow as Flow
from codeagent.core.effects import Parallel as Parallel
from codeagent.core.errors import ConfigurationError, InputError
from codeagent.core.limits import Limits, with_default_calls
from codeagent.core.messages import Message
from codeagent.core.run import Approver, Layer
from codeagent.core.run import Run as Run
from codeagent.core.text import clip
from codeagent.identity import fingerprint
from codeagent.models.registry import NoModel
from codeagent.teams.values import Declared, answers_in
from codeagent.tools.signature import resolved_signature, result_type, without_partial
from codeagent.tools.tool import make_picklable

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
        return [Message.user(f"{clip(repr(input), LONGEST_INPUT_SHOWN)}\n({mark})")]

    def input_from(self, messages: list[Message]) -> Any:
        raise InputError(
            f"The run's input was not stored, as it is not JSON. Give it again: {self.name}.run(input, run_id=...)."
        )

    def _opening(self, input: I, run: Run, *_: Any, **__: Any) -> Flow[tuple[Run, list[Message]]]:
        yield from ()
        return run, []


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
        return {name: value for name, value in vars(self).items() if name not in ("_input", "_result", "input_type")}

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

    def stored_steps(self, input: I, run: Run, messages: Sequence[Message] | None = None) -> Steps[R]:
        return (yield from super().stored_steps(self._input.check(input, InputError), run, messages))

    def subflow(self, input: I, parent: Run, *, symbols: Mapping[str, Any] | None = None) -> Flow[R]:
        return (yield from super().subflow(self._input.check(input, InputError), parent, symbols=symbols))

    def flow(self, input: I, messages: list[Message], run: Run) -> Flow[R]:
        return cast("R", self._result.check((yield from self.function(input, run))))

    @cached_property
    def _input(self) -> Declared:
        first = next(iter(resolved_signature(self.function, self.name).parameters.values()))
        return Declared(first.annotation, f"The input of {self.name}")

    @cached_property
    def _result(self) -> Declared:
        flow = result_type(self.function)
        annotation = get_args(flow)[-1] if get_origin(flow) is Generator and get_args(flow) else Any
        return Declared(annotation, f"The result of {self.name}")


@overload
def workflow(function: Callable[[I, Run], Flow[R]], /, **options: Unpack[WorkflowOptions]) -> Workflow[I, R]: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> Callable[[Callable[[I, Run], Flow[R]]], Workflow[I, R]]: ...
def workflow(function: Callable[..., Any] | None = None, /, **options: Unpack[WorkflowOptions]) -> Any:
    """Make an agent of a generator function `(input, run)`. Its annotations give the input's and the result's types."""
    return partial(workflow, **options) if function is None else Workflow(function, **options)
