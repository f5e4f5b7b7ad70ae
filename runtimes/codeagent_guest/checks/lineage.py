"""Where a table's rows came from. The record rides on the table, in an attribute that pickles and copies leave out."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_ATTRIBUTE = "_codeagent_lineage"
# The methods, as pandas names them to `__finalize__`, whose results hold some of the same rows under the same labels.
_SELECTING = (None, "take", "sort_values", "sort_index")

Find = Callable[[Any], Any]  # From positions in one table to those in another, where -1 is none.


@dataclass(eq=False)
class JoinSide:
    """One of the two tables of a join that repeated its rows."""

    table: str
    size: int
    keys: tuple[Hashable, ...]
    is_left: bool
    columns: frozenset[Hashable]  # As the join's result names them.
    partner: JoinSide | None = None  # The other table, if its rows were repeated too.
    is_shared_out: bool = False  # Whether the code has since worked out something for each key, such as a share.


class Repeats(NamedTuple):
    side: JoinSide
    foreign: frozenset[Hashable]  # The columns that came from other tables.
    find: Find  # From the joined table to the side's.


class Rows(NamedTuple):
    """`find` leads to the joined table. A selection's `anchor` is the table whose `labels` it has, with its index."""

    repeats: tuple[Repeats, ...]
    length: int
    find: Find
    labels: Any = None
    anchor: tuple[Rows, Any] | None = None


class Lineage(NamedTuple):
    rows: Rows | None = None
    is_filtered: bool = False
    is_summary: bool = False  # It has one row for each value of something, as after grouping.


_PLAIN = Lineage()


def lineage_of(table: Any) -> Lineage:
    found: Lineage = table.__dict__.get(_ATTRIBUTE, _PLAIN)
    return found if found.rows is None or found.rows.length == len(table) else found._replace(rows=None)


def set_lineage(table: Any, lineage: Lineage) -> None:
    table.__dict__[_ATTRIBUTE] = lineage


def derive(child: Any, parent: Any, method: str | None) -> None:
    """pandas has made `child` from `parent`. This runs for nearly every operation, so the usual cases come first."""
    if (inherited := parent.__dict__.get(_ATTRIBUTE)) is None and method not in _SELECTING:
        return
    labels, index = child.index, parent.index
    if labels is index or labels.is_(index):
        if inherited:
            child.__dict__[_ATTRIBUTE] = inherited
    elif child.ndim == parent.ndim:
        rows, is_filtered, is_summary = lineage_of(parent)
        is_selection = method in _SELECTING
        is_renumbered = method in ("sort_values", "sort_index") and type(labels).__name__ == "RangeIndex"
        rows = _selected(rows, index, labels) if rows and is_selection and not is_renumbered else None
        set_lineage(child, Lineage(rows, is_filtered or (is_selection and len(labels) < len(index)), is_summary))


def taken(child: Any, parent: Any, positions: Any) -> None:
    """Labels cannot tell which rows were taken where they repeat, as they do after a join on the index."""
    if (rows := lineage_of(parent).rows) and len(positions) == len(child):
        own = np.asarray(positions)
        found = Rows(rows.repeats, len(child), lambda at: rows.find(through(own, at)))
        set_lineage(child, lineage_of(child)._replace(rows=found))


def deduplicated(child: Any, parent: Any, columns: Any) -> None:
    """The copies of a row agree in its own table's columns, so at most one is left if only those were compared."""
    if (rows := lineage_of(child).rows) and isinstance(columns, list | tuple):
        left = tuple(each for each in rows.repeats if not each.side.columns.union(each.side.keys).issuperset(columns))
        rows = rows._replace(repeats=left) if left else None
    set_lineage(child, Lineage(rows, lineage_of(parent).is_filtered, is_summary=True))


def sliced(group: Any, table: Any, part: slice) -> None:
    """`group` is one of the parts into which pandas splits a table."""
    rows, start = lineage_of(table).rows, part.start
    own = rows and Rows(rows.repeats, part.stop - start, lambda at: rows.find(np.where(at < 0, -1, at + start)))
    set_lineage(group, Lineage(own, is_filtered=True))


def through(positions: Any, at: Any) -> Any:
    """None stands for all positions in their order."""
    if positions is None:
        return at
    return positions[at] if at.min(initial=0) >= 0 else np.where(at < 0, -1, positions[at])


def _selected(rows: Rows, index: Any, labels: Any) -> Rows:
    anchor, known = rows.anchor if rows.anchor and rows.labels.is_(index) else (rows, index)

    def find(at: Any) -> Any:
        if not known.is_unique:
            return np.full(len(at), -1)
        return anchor.find(np.where(at < 0, -1, known.get_indexer(labels.take(at))))

    return Rows(rows.repeats, len(labels), find, labels, (anchor, known))
