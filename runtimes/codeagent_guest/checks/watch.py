"""What the checks remember in one sandbox, and what they have noted of the piece of code that is running."""

from __future__ import annotations

import sys
import threading
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any, ClassVar, NamedTuple

from codeagent_guest.descriptions import shorten

MOST_SUSPICIONS = 10
MOST_NOTES = 200

# These leave a table empty, and say better why.
_CAUSES_OF_NO_ROWS = ("unknown_label", "unmatched_rows")


class _Note(NamedTuple):
    kind: str
    message: str
    line: int | None
    in_brief: str


class Watch:
    current: ClassVar[Watch | None] = None  # Set only while checked code runs.

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.pieces: list[str] = []
        self.labels_found: set[tuple[Hashable, str]] = set()  # Each with the name of its column.
        self._forget_piece("")

    def begin(self, code: str, filename: str) -> None:
        self.pieces.append(code)
        self._forget_piece(filename)
        Watch.current = self

    def end(self) -> list[list[Any]]:
        """The kind, message and line of each suspicion."""
        Watch.current = None
        alike: dict[Hashable, list[_Note]] = {}
        for note in {(each.kind, each.message): each for each in self._notes.values()}.values():
            alike.setdefault((note.kind, note.line if note.in_brief else note.message), []).append(note)
        found = [[first.kind, _with_others(first, others), first.line] for first, *others in alike.values()]
        if any(kind in _CAUSES_OF_NO_ROWS for kind, _, _ in found):
            found = [each for each in found if each[0] != "no_rows"]
        self._forget_piece("")
        return found[:MOST_SUSPICIONS]

    def _forget_piece(self, filename: str) -> None:
        self._filename = filename
        self._notes: dict[Hashable, _Note] = {}
        self._settled: set[Hashable] = set()
        self.calls: dict[Hashable, int] = {}  # By the place in the code that they came from.
        self.conversions: dict[Hashable, list[Any]] = {}
        self.in_thread = threading.local()

    def note(self, kind: str, subject: Hashable, message: str, line: int | None = None, *, in_brief: str = "") -> None:
        """One suspicion for each kind and subject, at the line that is running unless another is given.

        Those of one line that have a form `in_brief` become one, as when a loop converts twelve columns.
        """
        if (kind, subject) not in self._settled and len(self._notes) < MOST_NOTES:
            earlier = self._notes.get((kind, subject))
            line = earlier.line if earlier else line or self._line()
            self._notes[kind, subject] = _Note(kind, message, line, in_brief)

    def settle(self, kind: str, subject: Hashable) -> None:
        """The subject has proved sound, whatever was or will be noted of it."""
        self._settled.add((kind, subject))
        self._notes.pop((kind, subject), None)

    def is_open(self, kind: str, subject: Hashable) -> bool:
        return (kind, subject) not in self._settled and (kind, subject) not in self._notes

    def place(self) -> Hashable:
        """Where the code is, with the calls that led there. It is the same in each round of a loop."""
        return tuple((frame.f_code.co_firstlineno, frame.f_lasti) for frame in self._own_frames())

    def name_of(self, value: Any, otherwise: str) -> str:
        names = (name for name, each in list(self.namespace.items()) if each is value)
        return next((f"`{name}`" for name in names), otherwise)

    def has_literal(self, text: str) -> bool:
        return any(f"{quote}{text}{quote}" in piece for piece in self.pieces for quote in "'\"")

    def _line(self) -> int | None:
        return next(
            (frame.f_lineno for frame in self._own_frames() if frame.f_code.co_filename == self._filename), None
        )

    def _own_frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_globals is self.namespace:
                yield frame
            frame = frame.f_back


def _with_others(first: _Note, others: list[_Note]) -> str:
    more = f" Likewise in {len(others)} more: {', '.join(each.in_brief for each in others)}." if others else ""
    return shorten(first.message + more, 700)
