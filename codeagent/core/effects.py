"""What a flow may ask for.

A flow is a generator that does no I/O: it yields effects and is sent their results, or thrown their errors.
`result = yield from effect` does that with the result's type known. Effects name their model, tool or sandbox and do
not hold it, so that they can be compared and journalled.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from codeagent.core.events import Event
from codeagent.core.execution import CallOutcome, Execution, HostCall
from codeagent.core.model import ModelRequest, Reply, ToolSpec

if TYPE_CHECKING:
    from codeagent.core.run import Run

T = TypeVar("T")


class Effect(Generic[T]):
    __slots__ = ()

    def __iter__(self) -> Generator[Effect[Any], Any, T]:
        result: T = yield self
        return result


Flow = Generator[Effect[Any], Any, T]


@dataclass(frozen=True, slots=True)
class CallModel(Effect[Reply]):
    """`role` picks one of the run's models: "main", "fallback", or one that the agent adds."""

    request: ModelRequest
    role: str = "main"


@dataclass(frozen=True, slots=True)
class CallTool(Effect[CallOutcome]):
    """With `as_text`, the outcome's value is the text that a model is to read."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    as_text: bool = False


@dataclass(frozen=True, slots=True)
class ListTools(Effect[tuple[ToolSpec, ...]]):
    """Ask the run's toolset at this position what it offers."""

    toolset: int


@dataclass(frozen=True, slots=True)
class AskApproval(Effect[bool]):
    """What an approver is shown: a tool's name and validated arguments, or else `code` that is about to run."""

    tool: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    code: str | None = None


@dataclass(frozen=True, slots=True)
class OpenSandbox(Effect[None]):
    """Replace the run's sandbox with a fresh one."""

    seed: int


@dataclass(frozen=True, slots=True)
class RunCode(Effect[Execution | HostCall]):
    """With `quiet`, what the code prints is not announced: it is being rerun, and was heard the first time."""

    code: str
    variable: str | None = None
    preview: bool = False
    quiet: bool = False


@dataclass(frozen=True, slots=True)
class ContinueCode(Effect[Execution | HostCall]):
    """Answer the open host call."""

    outcome: CallOutcome
    quiet: bool = False


@dataclass(frozen=True, slots=True)
class Wait(Effect[None]):
    seconds: float


@dataclass(frozen=True, slots=True)
class Emit(Effect[None]):
    """It takes no place in the numbering of steps, so a run has the same steps whether or not it is streamed."""

    event: Event


@dataclass(frozen=True, slots=True)
class Compute(Effect[T]):
    """Slow work that is to be kept off an event loop. Like `Emit` it is no step, so a replay does it again."""

    work: Callable[[], T]


@dataclass(frozen=True, slots=True)
class Parallel(Effect[list[T]]):
    """Run child flows together and give their results in order. All of them end before the first error is raised."""

    flows: Sequence[Flow[T]]


@dataclass(frozen=True, slots=True)
class Delegate(Effect[T]):
    """Run one agent's flow, with that agent's models, tools and sandbox."""

    run: Run
    flow: Flow[T]
