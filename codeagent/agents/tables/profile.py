"""One table's columns, each examined when it is first asked about, and the table in words within a room."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from codeagent.agents.tables.cells import type_name
from codeagent.agents.tables.columns import Column
from codeagent.core.jsonable import has_labels, library_of
from codeagent.core.polars_tables import is_polars_table
from codeagent.core.text import clip

FEWEST_NAMES = 4
LEAST_ROOM_FOR_FACTS = 12  # For each column, beyond its name and type.
USUAL_ROOM = 12_000  # A quarter of any further room may go to long lists of labels.


def index_note(table: Any) -> str:
    if is_polars_table(table) or not has_labels(table):
        return ""
    names = ", ".join(repr(name) for name in table.index.names if name is not None)
    return f", indexed by {clip(names, 200) or 'labels'} ({table.index.dtype})"


class TableProfile:
    """Keep one for a table that does not change, and its rows are gone through only once."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self.names = list(table.columns)
        self.joins: dict[tuple[int, int], tuple[Column, str]] = {}  # By a column's position and the other's id().
        self._labels = [clip(repr(name), 200) for name in self.names]
        self._types = list(map(type_name, table.dtypes))
        self._columns: dict[int, Column] = {}

    def column(self, position: int) -> Column:
        if position not in self._columns:
            table, name = self.table, self.names[position]
            is_named_once = is_polars_table(table) or (type(name) is str and table.columns.is_unique)
            self._columns[position] = Column(name, table[name] if is_named_once else table.iloc[:, position])
        return self._columns[position]

    def outline(self, *, private: bool, room: int | None = None) -> str:
        """Names and types. If even they do not fit, those in the middle are left out."""
        head, count = self._head(private), len(self.names)
        text = f"{head}\n{self._by_type(range(count))}"
        kept = count
        while room is not None and len(text) > room and kept > FEWEST_NAMES:
            kept = max(min(kept - 1, kept * room // len(text)), FEWEST_NAMES)
            first, last = kept - kept // 4, count - kept // 4
            types = ", ".join(f"{n} {name}" for name, n in Counter(self._types[first:last]).most_common(3))
            gap = f"  and {last - first} more ({types})"
            text = "\n".join(filter(None, [head, self._by_type(range(first)), gap, self._by_type(range(last, count))]))
        return text.rstrip()

    def describe(self, *, private: bool, room: int) -> str:
        """Every column gets its traps before any gets its gist, and its gist before any gets the rest."""
        head = self._head(private)
        bare = [f"  {label}: {kind}" for label, kind in zip(self._labels, self._types, strict=True)]
        spare = room - len(head) - sum(len(line) + 1 for line in bare)
        if spare < (0 if private else LEAST_ROOM_FOR_FACTS * len(bare)):
            return self._crowded(private, room)
        lines = list(bare)
        columns = [] if private else [self.column(position) for position in range(len(bare))]

        def lengthen(wordings: Iterable[str], spare: int) -> int:
            for position, facts in enumerate(wordings):
                longer = f"{bare[position]}, {facts}" if facts else lines[position]
                if (added := len(longer) - len(lines[position])) <= spare:
                    lines[position], spare = longer, spare - added
            return spare

        for wordings in zip(*(column.wordings for column in columns), strict=True):
            spare = lengthen(wordings, spare)
        if room > USUAL_ROOM:
            lengthen((column.ample_wording for column in columns), min(spare, (room - USUAL_ROOM) // 4))
        return "\n".join([head, *lines])

    def _crowded(self, private: bool, room: int) -> str:
        """The outline, and then the traps of as many columns as there is room for."""
        lines = [self.outline(private=private, room=room)]
        spare = 0 if private else room - len(lines[0])
        for position, label in enumerate(self._labels[: max(spare, 0) // LEAST_ROOM_FOR_FACTS]):
            if (traps := self.column(position).wordings[0]) and len(line := f"  {label}: {traps}") < spare:
                lines.append(line)
                spare -= len(line) + 1
        return "\n".join(lines)

    def _head(self, private: bool) -> str:
        size = "" if private else f" of {len(self.table)} rows"
        return f"{library_of(self.table)} DataFrame{size}{index_note(self.table)}, with columns"

    def _by_type(self, positions: range) -> str:
        runs = groupby(positions, self._types.__getitem__)
        text = "; ".join(f"{', '.join(self._labels[each] for each in run)}: {kind}" for kind, run in runs)
        return text and f"  {text}"
