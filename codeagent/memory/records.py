"""What a memory and its graph give back, and the checks of what they are given."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Literal

from codeagent.core.errors import InputError
from codeagent.core.text import clip

Role = Literal["note", "user", "assistant", "agent"]
When = datetime | date | str


@dataclass(frozen=True, slots=True)
class Recollection:
    """`role` is "note" for what `add` stored, and "agent" for the task that a sub-agent was given."""

    id: int
    text: str
    when: datetime
    score: float
    thread: str | None
    role: Role


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    type: str
    aliases: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Edge:
    """It holds from `since` to just before `until`. `memory` is the id of the text that it was extracted from.

    What `Graph.infer` derives is not stored, and has no `id`.
    """

    id: int | None
    subject: str
    relation: str
    object: str
    confidence: float
    source: str
    since: datetime
    until: datetime | None
    inferred: bool
    memory: int | None = None

    def __str__(self) -> str:
        return f"{self.subject} {self.relation} {self.object}{' (inferred)' if self.inferred else ''}"


def moment(when: When | None, option: str = "when") -> datetime:
    """None is now, and a date is its midnight."""
    if when is None:
        return datetime.now(UTC)
    with suppress(TypeError, ValueError):
        found = datetime.fromisoformat(when.isoformat() if isinstance(when, date) else when)
        if 1 < found.year < 9999:  # Those two may not exist in another zone.
            return found
    raise InputError(
        f"{option}={clip(repr(when), 80)} is not a time in the years 2 to 9998. "
        'Give a datetime, a date, or text like "2026-05-08".'
    )


def in_utc(time: datetime) -> datetime:
    """A time without a zone counts as UTC, so that hosts in different zones agree."""
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
