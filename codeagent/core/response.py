"""The record of one run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from codeagent.core.errors import AgentError
from codeagent.core.execution import CallOutcome
from codeagent.core.jsonable import jsonable
from codeagent.core.messages import Message
from codeagent.core.usage import NO_USAGE, Usage

R = TypeVar("R")


@dataclass(slots=True)
class ToolUse:
    """One call of a tool or a host function. `outcome` is None until it has ended."""

    id: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outcome: CallOutcome | None = None


@dataclass(frozen=True, slots=True)
class Response(Generic[R]):
    """`model` is the one that answered, and `duration` is in seconds. `usage` includes sub-agents.

    A `reused` response comes from the store: nothing was called for it, and its `usage` was spent earlier.
    """

    content: R | None = None
    error: AgentError | None = None
    usage: Usage = NO_USAGE
    messages: tuple[Message, ...] = field(default=(), repr=False)
    tool_calls: tuple[ToolUse, ...] = ()
    duration: float = 0.0
    model: str = ""
    run_id: str = ""
    reused: bool = field(default=False, compare=False)

    @property
    def success(self) -> bool:
        return self.error is None

    def unwrap(self) -> R:
        if self.error is not None:
            raise self.error
        return cast("R", self.content)

    def to_dict(self) -> dict[str, Any]:
        """All of it, as data that `json.dumps` accepts."""
        return {
            "success": self.success,
            "content": jsonable(self.content),
            "error": self.error and self.error.to_dict(),
            "usage": jsonable(self.usage),
            "messages": jsonable(self.messages),
            "tool_calls": [_use_as_dict(use) for use in self.tool_calls],
            "duration": self.duration,
            "model": self.model,
            "run_id": self.run_id,
        }


def _use_as_dict(use: ToolUse) -> Any:
    try:
        return jsonable(use)
    except ValueError:  # A host function may return what is not data; the code was told so.
        return {"id": use.id, "name": use.name}
