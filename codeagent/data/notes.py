"""What the reader tells of files, and how the lines about several files or columns become one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from codeagent.core.text import clip


class Note(str):
    """A line that keeps what it was made of."""

    column: str | None = None
    said: str = ""
    """Of the column."""
    left_out: str = ""
    """The start of a title or footnote, which the context may hold."""


def about_column(column: str, said: str) -> Note:
    note = Note(f"Column {quoted(column)} {said}")
    note.column, note.said = column, said
    return note


def about_left_out(rows: str, first: str) -> Note:
    note = Note(f"Left out {rows}, from {quoted(first)}.")
    note.left_out = first[:30]
    return note


def column_of(line: str) -> str | None:
    return line.column if isinstance(line, Note) else None


def quoted(text: str) -> str:
    return repr(clip(text, 80))


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def merged_lines(lines_by_place: Iterable[tuple[str, Iterable[str]]], *, of: int = 0) -> list[str]:
    """Each line once, after the places that it is about. A line about all `of` them needs no place."""
    places: dict[str, list[str]] = defaultdict(list)
    for place, lines in lines_by_place:
        for line in _by_columns(dict.fromkeys(lines)):
            places[line].append(place)
    return [line if len(where) == of else f"{listed(where, 2)}: {line}" for line, where in places.items()]


def _by_columns(lines: Iterable[str]) -> Iterable[str]:
    """Lines that say the same of several columns become one."""
    alike: dict[str, list[str]] = defaultdict(list)
    for line in lines:
        alike[getattr(line, "said", "") or line].append(line)
    for said, group in alike.items():
        names = [quoted(column_of(line) or "") for line in group]
        yield f"Each of the columns {listed(names, 20)} {said}" if group[1:] else str(group[0])
