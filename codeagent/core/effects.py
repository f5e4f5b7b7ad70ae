"""What a flow may ask for.

A flow is a generator that does no I/O: it yields effects and is sent their results, or thrown their errors.
`result = yield from effect` does that with the result's type known. Effects name their model, tool or sandbox and do
not hold it, so that they can be compared and journalled.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from codeagent.core.actions import Steps
from codeagent.core.events import Event
from codeagent.core.execution import Attended, CallOutcome, Execution, HostCall
from codeagent.core.model import ModelRequest, Reply, ToolSpec
from codeagent.core.settings import checked_count

if TYPE_CHECKING:
    from codeagent.core.run import Run

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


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
    is_dialogue: ClassVar[bool] = True  # Whether the request and its reply belong in a thread.


@dataclass(frozen=True, slots=True)
class CallTool(Effect[CallOutcome]):
    """With `as_text`, the outcome's value is the text that a model is to read."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    as_text: bool = False


@dataclass(frozen=True, slots=True)
class ReadItem(CallTool):
    """One item of the iterator that a call gave. Only interceptors see it, so that what redacts calls covers items."""


@dataclass(frozen=True, slots=True)
class ListTools(Effect[tuple[ToolSpec, ...]]):
    """Ask the run's toolset at this position what it offers. `key` tells it from others that were there."""

    toolset: int
    key: str = ""


@dataclass(frozen=True, slots=True)
class AskApproval(Effect[bool]):
    """What an approver is shown: a tool's name and validated arguments, or else `code` that is about to run."""

    tool: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    code: str | None = None


@dataclass(frozen=True, slots=True)
class OpenSandbox(Effect[str]):
    """Open a sandbox with the run's runtime and symbols. Gives its handle, by which later effects name it."""

    seed: int


@dataclass(frozen=True, slots=True)
class ForkSandbox(Effect[str | None]):
    """Copy an idle sandbox. Gives the copy's handle, or None if a true copy cannot be made."""

    sandbox: str


@dataclass(frozen=True, slots=True)
class FingerprintSandbox(Effect[dict[str, str]]):
    """Gives a hash of each variable of an idle sandbox, by which to tell whether rerun code did the same."""

    sandbox: str


@dataclass(frozen=True, slots=True)
class RunCode(Effect[Execution | HostCall]):
    """With `quiet`, what the code prints is not announced, because it was when the code first ran.

    With `checks`, the execution lists its `suspicions`. They change nothing that the code does.
    """

    code: str
    variable: str | None = None
    preview: bool = False
    quiet: bool = False
    checks: bool = False
    sandbox: str = field(kw_only=True)


@dataclass(frozen=True, slots=True)
class ContinueCode(Effect[Execution | HostCall]):
    """Answer the host call that the sandbox's code waits for."""

    outcome: CallOutcome
    quiet: bool = False
    ticket: int | None = None
    sandbox: str = field(kw_only=True)


@dataclass(frozen=True, slots=True)
class AttendCode(Effect[Attended]):
    """Let code go on while calls are open, and give it the items that it pulls from iterators, many in one step."""

    call: HostCall
    open_calls: Any
    patience: float | None = None
    quiet: bool = False
    sandbox: str = field(kw_only=True)


@dataclass(frozen=True, slots=True)
class Wait(Effect[None]):
    seconds: float


@dataclass(frozen=True, slots=True)
class ReadClock(Effect[float]):
    """Gives the seconds since 1970."""


@dataclass(frozen=True, slots=True)
class WaitUntil(Effect[None]):
    """`time` is in ISO 8601, with its offset. A stored run pauses if that is far off."""

    time: str


@dataclass(frozen=True, slots=True)
class Parallel(Effect[list[T]]):
    """Run child flows together and give their results in order. All of them end before the first error is raised.

    At most `limit` run at once, and they start in order.
    """

    flows: Iterable[Flow[T] | Effect[T]]
    limit: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.limit is not None:
            checked_count("limit", self.limit, least=1)


@dataclass(frozen=True, slots=True)
class Spawn(Parallel[Any]):
    """Start child flows and go on. Gives a `Job` for each, which the flow must `Join` before it ends."""


@dataclass(frozen=True, slots=True)
class Delegate(Effect[T]):
    """Run one agent's flow, with that agent's models, tools and sandbox."""

    run: Run
    flow: Flow[T]


# The effects below are not steps: they get no path, and no interceptor, span or journal sees them.


@dataclass(frozen=True, slots=True)
class Emit(Effect[None]):
    """Announce an event."""

    event: Event


@dataclass(frozen=True, slots=True)
class Compute(Effect[T]):
    """Do slow, pure work off the event loop. A replay does it again."""

    work: Callable[[], T]


class Joinable(Protocol[T_co]):
    def result(self) -> Steps[T_co]: ...


@dataclass(frozen=True, slots=True)
class Join(Effect[T]):
    """Wait for what another flow of the run brings about, such as a spawned one's `Job`, and take its result."""

    job: Joinable[T]


@dataclass(frozen=True, slots=True)
class CurrentRun(Effect["Run"]):
    """Gives the run that the flow is in."""


@dataclass(frozen=True, slots=True)
class Within(Effect[T]):
    """Go through `flow` with a variant of the run, such as one with other tools. Its steps count as the caller's."""

    run: Run
    flow: Flow[T]


@dataclass(frozen=True, slots=True)
class CloseSandbox(Effect[None]):
    """Close a sandbox before the run ends, which closes all that are left."""

    sandbox: str
