"""A run: what its effects refer to, which cannot change, and the log of what it has done."""

from __future__ import annotations

import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
from urllib.parse import quote

from codeagent.core.actions import Publish, Steps, wait_for
from codeagent.core.cancel import CancelSignal
from codeagent.core.effects import AskApproval, CallModel, CallTool, Effect, Flow
from codeagent.core.errors import ConfigurationError
from codeagent.core.events import Event
from codeagent.core.execution import CallOutcome, HostCall, SandboxSource, SteppedSandbox
from codeagent.core.history import History, SideEffect
from codeagent.core.limits import Budget
from codeagent.core.messages import Message, ToolResult
from codeagent.core.model import Model, Reply, ToolSpec
from codeagent.core.response import ToolUse
from codeagent.core.usage import Usage

C = TypeVar("C")

ANONYMOUS = "anonymous"  # The scope of a server's callers with no identity, apart from the app's own threads.

Approver = Callable[[AskApproval], bool | Awaitable[bool]]

# A server sets this, to be told of each sub-agent or step that ends, with its result.
on_result: ContextVar[Callable[[Any, Any], None]] = ContextVar("on_result", default=lambda worker, result: None)


def new_id() -> str:
    return os.urandom(16).hex()


@dataclass(frozen=True, slots=True)
class RunContext(Generic[C]):
    """Given to a prompt function, a validator, and a tool's parameter of this type. The model never sees it.

    `cancel` is set when the call timed out or the run was cancelled. `idempotency_key` names this one call, and is
    the same when a run is resumed.
    """

    context: C
    cancel: CancelSignal = field(default_factory=CancelSignal)
    idempotency_key: str = field(default_factory=new_id)
    run_id: str = ""
    scope: str | None = None
    thread: str | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """An effect at its place in a run. A path such as `3/1/2` is the second effect of the first child of the third."""

    path: str
    effect: Effect[Any]
    run: Run

    def context(self) -> RunContext[Any]:
        """What a function of the user's is given at this step."""
        session = self.run.session
        tenant = "" if session.scope is None else f"{quote(session.scope, safe='')}:"  # Tenants may share a run id.
        key = f"{tenant}{session.run_id}/{self.path}"
        return RunContext(
            session.context, idempotency_key=key, run_id=session.run_id, scope=session.scope, thread=session.thread
        )


Hook = Callable[[RunContext[Any], float | None], Steps[str | None]]  # Is also given the seconds that it may take.
Perform = Callable[[Step], Steps[Any]]
Layer = Callable[[Step, Perform], Steps[Any]]  # Wraps the performing of every step: the journal, tracing.
Watcher = Callable[[str], Iterable[Event]]  # Is fed one reply's text piece by piece, and gives further events.


class RunTool(Protocol):
    """What a run needs of a `Tool`."""

    name: str
    side_effects: bool
    timeout: float | None

    @property
    def spec(self) -> ToolSpec: ...

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]: ...

    def arguments_to_approve(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None: ...

    def flow(self, call: CallTool, run: Run) -> Flow[CallOutcome]: ...

    def invoke(self, call: CallTool, context: RunContext[Any], seconds: float | None) -> Steps[CallOutcome]: ...


class RunToolset(Protocol):
    """What a run needs of a `Toolset`."""

    @property
    def key(self) -> str: ...

    def list_tools(self, seconds: float | None) -> Steps[tuple[ToolSpec, ...]]: ...

    def tool(self, spec: ToolSpec) -> RunTool: ...


@dataclass(frozen=True, slots=True)
class Session:
    """What an agent's run shares with the runs of its sub-agents.

    `side_effects` logs the calls that may have changed something. `seed` is set in a fork, to that of its source.
    `journal_format` is the store's format when the run began, or None if the run is not stored. `outermost` is a layer
    around all others, and `recorded_tools` are those that the run had called before it was resumed.
    `was_denied` tells the calls that were denied then, which stay so even if they need no approval now.
    `private_agents` have taken part so far, and `afterwards` is what the agents are to learn when the run ends.
    """

    run_id: str = field(default_factory=new_id)
    cancel: CancelSignal = field(default_factory=CancelSignal)
    streaming: bool = False
    context: Any = None
    scope: str | None = None
    thread: str | None = None
    correlation_id: str | None = None
    is_fork: bool = False
    seed: int | None = None
    journal_format: int | None = None
    outermost: Layer | None = None
    recorded_tools: frozenset[str] = frozenset()
    was_denied: Callable[[AskApproval, Sequence[Any], dict[str, Any]], bool] | None = None
    side_effects: list[ToolUse] = field(default_factory=list)
    private_agents: set[str] = field(default_factory=set)
    afterwards: dict[object, Callable[[Run], Flow[None]]] = field(default_factory=dict)

    def began_before(self, format: int) -> bool:
        """Whether the run was stored under an earlier format, whose steps it must keep."""
        return self.journal_format is not None and self.journal_format < format

    def effects(self) -> tuple[SideEffect, ...]:
        made = (use for use in self.side_effects if use.outcome is None or use.outcome.may_have_taken_effect)
        return tuple(
            SideEffect(use.name, HostCall(use.name, use.args, use.kwargs).with_outcome(use.outcome)) for use in made
        )


@dataclass(slots=True, eq=False)
class RunLog:
    """What one agent's run has done so far. `last_exchange` is its latest request, followed by the reply."""

    transcript: list[Message] = field(default_factory=list)
    last_exchange: tuple[Message, ...] = ()
    answered_by: str = ""
    speaker: str = ""  # The member of a team who has the conversation.
    tool_uses: list[ToolUse] = field(default_factory=list)
    mistakes: list[str] = field(default_factory=list)  # Why its flow had to try again, each time.
    failed_roles: set[str] = field(default_factory=set)
    is_replayed: bool = False
    has_last_word: bool = False  # Whether its own model has replied since its last sub-agent ended.
    shorter_history: History | None = None
    shorter_results: dict[ToolResult, str] = field(default_factory=dict)
    summary_usage: dict[str, Usage] = field(default_factory=dict)  # By the path of the call that needed them.
    whole: RunLog | None = None  # The log that this one is a `part` of.

    def part(self) -> RunLog:
        """Dialogues that run side by side each keep a log, so that their messages are not mixed. `add` joins them."""
        return RunLog(failed_roles=self.failed_roles, is_replayed=self.is_replayed, whole=self.whole or self)

    def add(self, part: RunLog) -> None:
        self.transcript += part.transcript
        self.tool_uses += part.tool_uses
        self.mistakes += part.mistakes
        self.answered_by = part.answered_by or self.answered_by

    def note_request(self, call: CallModel) -> None:
        """Add what is new to the transcript. A request that starts afresh is added whole."""
        messages, known = call.request.messages, len(self.last_exchange)
        self.transcript += messages[known:] if messages[:known] == self.last_exchange else messages
        if call.is_dialogue:
            self.last_exchange = messages

    def note_reply(self, call: CallModel, reply: Reply) -> None:
        self.transcript.append(reply.message)
        self.answered_by = reply.model
        if call.is_dialogue:
            self.last_exchange += (reply.message,)
            self.has_last_word = True


class RunIterators(Protocol):
    """What a run needs of `Iterators`."""

    def adopt(self, outcome: CallOutcome, name: str, timeout: float | None) -> CallOutcome: ...

    def close(self) -> None: ...

    def closed(self) -> Steps[None]: ...

    def wait_unless_on_a_loop(self) -> None: ...

    async def wait_async(self) -> None: ...


@dataclass(slots=True)
class Sandboxes:
    """The open sandboxes by handle. They are closed when the run ends, unless they are `kept` for another run."""

    open: dict[str, SteppedSandbox] = field(default_factory=dict)
    kept: bool = False
    iterators: RunIterators | None = None  # Those that host functions gave to the code in these sandboxes.

    def add(self, path: str, sandbox: SteppedSandbox) -> str:
        """The handle is the path of the step that made the sandbox, marked if an earlier run left one there."""
        while self.open.setdefault(path, sandbox) is not sandbox:
            path += "'"
        return path

    def close(self, handle: str) -> None:
        if sandbox := self.open.pop(handle, None):
            sandbox.close()

    def close_all(self) -> None:
        for handle in list(self.open):
            self.close(handle)
        if self.iterators:
            self.iterators.close()


_NOTHING: Mapping[str, Any] = MappingProxyType({})
_NO_HISTORY = History()


class Recalled(NamedTuple):
    """The memories and lessons that end a run's system prompt."""

    text: str = ""
    lesson_ids: Sequence[int] = ()


NOTHING_RECALLED = Recalled()


@dataclass(frozen=True, slots=True, eq=False)
class Run:
    """One agent's part in a session. A flow that needs other tools, say, makes a `child` and yields `Within` it.

    `models` are by role. `state` is what the caller keeps from one run to the next, such as a conversation's workspace.
    `written_prompt` is what the agent's prompt function gave, and `recalled` its memories and lessons. With
    `notes_subagents`, the journal is told where each sub-agent starts and fails, and they are shown what it recalled.
    """

    session: Session
    agent: str
    budget: Budget
    models: Mapping[str, Model] = field(default_factory=lambda: _NOTHING)
    depth: int = 0
    temperature: float | None = None
    layers: Sequence[Layer] = ()
    listeners: Sequence[Callable[[Event], object]] = ()
    approver: Approver | None = None
    tools: Mapping[str, RunTool] = field(default_factory=lambda: _NOTHING)
    toolsets: Sequence[RunToolset] = ()
    runtime: SandboxSource | None = None
    symbols: Mapping[str, Any] = field(default_factory=lambda: _NOTHING)
    hook: Hook | None = None
    written_prompt: str = ""
    recalled: Recalled = NOTHING_RECALLED
    new_watcher: Callable[[], Watcher] | None = None
    history: History = _NO_HISTORY
    state: object = None
    notes_subagents: bool = False
    sandboxes: Sandboxes = field(default_factory=Sandboxes)
    log: RunLog = field(default_factory=RunLog)

    def child(self, **changes: Any) -> Run:
        """The same run with these fields changed. It shares the budget, the log and the sandboxes."""
        return replace(self, **{name: _read_only(value) for name, value in changes.items()})

    def model(self, role: str = "main") -> Model:
        """The fallback model takes over a role whose own model has failed, for the rest of the run."""
        if role not in self.models:
            raise ConfigurationError(
                f'No model was chosen for {self.agent}. Pass model="provider:name", or set CODEAGENT_MODEL.'
            )
        return self.models["fallback" if role in self.log.failed_roles else role]

    def has_fallback_for(self, role: str) -> bool:
        return "fallback" in self.models and self.models["fallback"] is not self.model(role)

    def has_side_effects(self, tool: str) -> bool:
        return tool not in self.tools or self.tools[tool].side_effects

    @property
    def is_observed(self) -> bool:
        return self.session.streaming or bool(self.listeners)

    def announce(self, event: Event) -> Steps[None]:
        event.agent, event.depth, event.run_id = self.agent, self.depth, self.session.run_id
        event.correlation_id = self.session.correlation_id
        for listener in self.listeners:
            if inspect.isawaitable(result := listener(event)):
                yield from wait_for(result)
        if self.session.streaming:
            yield Publish(event)


def _read_only(value: Any) -> Any:
    return MappingProxyType(value) if type(value) is dict else value
