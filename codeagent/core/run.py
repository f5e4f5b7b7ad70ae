"""The state of a run. Agents keep none, so all of it is here."""

from __future__ import annotations

import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from codeagent.core.actions import Publish, Steps, wait_for
from codeagent.core.cancel import CancelSignal
from codeagent.core.effects import AskApproval, Effect
from codeagent.core.events import Event
from codeagent.core.execution import SandboxSource, SteppedSandbox
from codeagent.core.limits import Budget
from codeagent.core.messages import Message
from codeagent.core.model import Model, Reply
from codeagent.core.response import ToolUse

if TYPE_CHECKING:
    from codeagent.tools import Tool, Toolset

C = TypeVar("C")

Approver = Callable[[AskApproval], bool | Awaitable[bool]]


@dataclass(frozen=True, slots=True)
class RunContext(Generic[C]):
    """Given to a tool's parameter of this type, which the model never sees.

    `cancel` is set when the call timed out or the run was cancelled. `idempotency_key` names this one call, and is
    the same when a run is resumed.
    """

    context: C
    cancel: CancelSignal = field(default_factory=CancelSignal)
    idempotency_key: str = field(default_factory=lambda: new_id())
    run_id: str = ""
    scope: str | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """An effect at its place in a run. A path such as `3/1/2` is the second effect of the first child of the third."""

    path: str
    effect: Effect[Any]
    run: Run


Perform = Callable[[Step], Steps[Any]]
Layer = Callable[[Step, Perform], Steps[Any]]  # Wraps the performing of every step: the journal, tracing.
Watcher = Callable[[str], Iterable[Event]]  # Fed one reply's text piece by piece, it gives further events.


def new_id() -> str:
    return os.urandom(16).hex()


@dataclass(slots=True)
class Session:
    """What an agent's run shares with the runs of its sub-agents."""

    run_id: str = field(default_factory=new_id)
    cancel: CancelSignal = field(default_factory=CancelSignal)
    streaming: bool = False
    context: Any = None
    scope: str | None = None
    correlation_id: str | None = None
    seed: int | None = None  # A fork has that of its source.


@dataclass(slots=True)
class SandboxSlot:
    """A run's sandbox. It is closed with the run unless it is `kept`, as a conversation's is."""

    current: SteppedSandbox | None = None
    kept: bool = False

    def close(self) -> None:
        sandbox, self.current = self.current, None
        if sandbox:
            sandbox.close()


@dataclass(slots=True, eq=False)
class Run:
    """One agent's part in a session: what its effects refer to, and what it has done so far."""

    session: Session
    agent: str
    models: dict[str, Model]
    budget: Budget
    depth: int = 0
    temperature: float | None = None
    layers: Sequence[Layer] = ()
    listeners: Sequence[Callable[[Event], object]] = ()
    approver: Approver | None = None
    tools: dict[str, Tool[..., Any]] = field(default_factory=dict)
    toolsets: Sequence[Toolset] = ()
    runtime: SandboxSource | None = None
    symbols: Mapping[str, Any] = field(default_factory=dict)
    sandbox: SandboxSlot = field(default_factory=SandboxSlot)
    new_watcher: Callable[[], Watcher] | None = None
    history: Sequence[Message] = ()

    transcript: list[Message] = field(default_factory=list)
    last_exchange: tuple[Message, ...] = ()
    answered_by: str = ""
    tool_uses: list[ToolUse] = field(default_factory=list)

    @property
    def heard(self) -> bool:
        return self.session.streaming or bool(self.listeners)

    def announce(self, event: Event) -> Steps[None]:
        event.agent, event.depth, event.run_id = self.agent, self.depth, self.session.run_id
        event.correlation_id = self.session.correlation_id
        for listener in self.listeners:
            if inspect.isawaitable(result := listener(event)):
                yield from wait_for(result)
        if self.session.streaming:
            yield Publish(event)

    def note_request(self, messages: tuple[Message, ...]) -> None:
        """Add what is new to the transcript. A request that starts afresh is added whole."""
        known = len(self.last_exchange)
        self.transcript += messages[known:] if messages[:known] == self.last_exchange else messages
        self.last_exchange = messages

    def note_reply(self, reply: Reply) -> None:
        self.transcript.append(reply.message)
        self.last_exchange += (reply.message,)
        self.answered_by = reply.model
