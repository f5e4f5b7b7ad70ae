"""What a run tells its stream and its `on_event` callbacks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar

if TYPE_CHECKING:
    from codeagent.core.execution import Execution
    from codeagent.core.response import Response, ToolUse

R = TypeVar("R")


@dataclass(slots=True)
class Event:
    """`agent` names the agent it comes from, and `depth` is 0 unless that is a sub-agent."""

    agent: str = field(default="", kw_only=True)
    depth: int = field(default=0, kw_only=True, repr=False)
    run_id: str = field(default="", kw_only=True, repr=False)
    correlation_id: str | None = field(default=None, kw_only=True, repr=False)


@dataclass(slots=True)
class TextDelta(Event):
    text: str


@dataclass(slots=True)
class ReasoningDelta(Event):
    text: str


@dataclass(slots=True)
class PartialObject(Event):
    """The output so far. It is not validated."""

    value: Any


@dataclass(slots=True)
class ListItem(Event):
    """A finished and validated item of a list output."""

    index: int
    value: Any


@dataclass(slots=True)
class CodeStarted(Event):
    code: str
    language: str = "python"


@dataclass(slots=True)
class SandboxOutput(Event):
    text: str


@dataclass(slots=True)
class CodeEnded(Event):
    execution: Execution


@dataclass(slots=True)
class ToolCalled(Event):
    use: ToolUse


@dataclass(slots=True)
class ToolReturned(Event):
    use: ToolUse


@dataclass(slots=True)
class Retry(Event):
    """Another attempt follows after `delay` seconds. With `reset`, the reply streamed so far is void."""

    reason: str
    delay: float = 0.0
    reset: bool = False


@dataclass(slots=True)
class Summarised(Event):
    """The model is not shown everything: so many `turns` and `tool_results` are summarised or shortened."""

    turns: int = 0
    tool_results: int = 0


@dataclass(slots=True)
class Progress(Event):
    """So many of a column's values have been judged."""

    done: int
    total: int


@dataclass(slots=True)
class Activity(Event):
    """What an agent in a team begins to do."""

    state: Literal["thinking", "acting", "waiting", "done"]


@dataclass(slots=True)
class HandedOff(Event):
    """The conversation has passed from one member of a team to another."""

    source: str
    target: str


@dataclass(slots=True)
class ThoughtScored(Event):
    """A tree has a new thought. The problem itself is number 0."""

    number: int
    parent: int
    text: str
    score: float
    status: str


@dataclass(slots=True)
class Backtracked(Event):
    """A search goes back to the earlier thoughts with these numbers."""

    numbers: tuple[int, ...]


@dataclass(slots=True)
class Intervened(Event):
    """A trigger has stepped in. `approved` is None if it needed no confirmation."""

    kind: str
    message: str
    priority: str
    approved: bool | None = None


TaskStatus = Literal["pending", "scheduled", "blocked", "running", "spawning", "completed", "failed", "cancelled"]


@dataclass(slots=True)
class TaskChanged(Event):
    """A plan's task has a new status. A subtask is named as in `parent/child`."""

    task: str
    status: TaskStatus


@dataclass(slots=True)
class Finished(Event, Generic[R]):
    """The last event of every run."""

    response: Response[R]


# What a stream gives. Unlike `Event`, it lets a type checker see the result's type in `Finished`.
StreamEvent: TypeAlias = (
    TextDelta
    | ReasoningDelta
    | PartialObject
    | ListItem
    | CodeStarted
    | SandboxOutput
    | CodeEnded
    | ToolCalled
    | ToolReturned
    | Retry
    | Summarised
    | Progress
    | Activity
    | HandedOff
    | ThoughtScored
    | Backtracked
    | Intervened
    | TaskChanged
    | Finished[R]
)
