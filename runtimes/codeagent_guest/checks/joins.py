"""What a join did to the rows of its two tables: which it lost, and which it repeated."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from codeagent_guest.checks.labels import folded, listed
from codeagent_guest.checks.lineage import JoinSide, Lineage, Repeats, Rows, lineage_of, set_lineage, through
from codeagent_guest.checks.watch import Watch

MOST_SIDES_FOLLOWED = 8
MOST_KEYS_COMPARED = 20_000


class _Side:
    """`taken` gives, for each row of the result, the row of this table that is in it."""

    def __init__(self, table: Any, taken: Any, keys: list[Any], *, is_left: bool) -> None:
        self.table, self.taken, self.keys, self.is_left = table, taken, keys, is_left
        self.lineage = lineage_of(table)
        self.is_kept = np.full(len(table) + 1, taken is None)  # The last place is for -1.
        uses = len(table)
        if taken is not None:
            self.is_kept[taken] = True
            uses = int(np.count_nonzero(taken >= 0)) if self.is_kept[-1] else len(taken)
        self.is_kept = self.is_kept[:-1]
        self.lost = len(table) - int(np.count_nonzero(self.is_kept))
        self.is_repeated = uses > len(table) - self.lost

    def name(self, watch: Watch) -> str:
        return watch.name_of(self.table, f"the {'left' if self.is_left else 'right'} table")


def remember(watch: Watch, _: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """pandas has paired the rows, for a join that the code or pandas itself asked for."""
    operation, _, left_rows, right_rows = arguments
    watch.in_thread.join = operation, left_rows, right_rows


def after_join(watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    operation, left_rows, right_rows = vars(watch.in_thread).pop("join")
    tables = [
        *(each for each in arguments[:2]),
        *(options[key] for key in ("left", "right", "other") if key in options),
    ]
    if any(isinstance(each, list | tuple) for each in tables):
        return  # Several joins, of which only the last is known.
    left = _Side(operation.orig_left, left_rows, operation.left_join_keys, is_left=True)
    right = _Side(operation.orig_right, right_rows, operation.right_join_keys, is_left=False)
    how = options.get("how") or next((each for each in arguments[2:4] if _is_how(each)), None)
    keys = tuple(dict.fromkeys(key for key in [*operation.left_on, *operation.right_on] if isinstance(key, str)))
    is_meant = how == "cross" or bool(options.get("validate"))
    repeats = _carried(left, right) + _carried(right, left)
    repeats += [] if is_meant else _repeats(watch, result, left, right, keys)
    rows = Rows(tuple(repeats[-MOST_SIDES_FOLLOWED:]), len(result), lambda at: at) if repeats else None
    is_filtered = left.lineage.is_filtered or (right.lineage.is_filtered and operation.how != "left")
    set_lineage(result, Lineage(rows, is_filtered, left.lineage.is_summary and not left.is_repeated))
    if operation.how == "inner" and how != "cross":
        _check_losses(watch, left, right, keys, is_meant=how is not None)


def _is_how(argument: Any) -> bool:
    return isinstance(argument, str) and argument in ("inner", "left", "right", "outer", "cross")


def _carried(side: _Side, other: _Side) -> list[Repeats]:
    """What earlier joins repeated in this side's rows."""
    if not (rows := side.lineage.rows):
        return []
    taken, added = side.taken, frozenset(other.table.columns) - frozenset(side.table.columns)

    def carry(earlier: Repeats) -> Repeats:
        return Repeats(earlier.side, earlier.foreign | added, lambda at: earlier.find(rows.find(through(taken, at))))

    return list(map(carry, rows.repeats))


def _repeats(watch: Watch, result: Any, left: _Side, right: _Side, keys: tuple[Hashable, ...]) -> list[Repeats]:
    names, split = list(result.columns), len(left.table.columns)
    columns = {left: frozenset(names[:split]), right: frozenset(names[split:])}

    def repeats(side: _Side, other: _Side) -> Repeats:
        taken, own = side.taken, columns[side]
        record = JoinSide(side.name(watch), len(side.table), keys, side.is_left, own)
        return Repeats(record, columns[other].difference(keys), lambda at: through(taken, at))

    found = [repeats(side, other) for side, other in ((left, right), (right, left)) if side.is_repeated]
    is_with_itself = left.table is right.table or left.table.columns.equals(right.table.columns)
    if len(found) == 2 and not is_with_itself:
        found[0].side.partner, found[1].side.partner = found[1].side, found[0].side
    return found


def _check_losses(watch: Watch, left: _Side, right: _Side, keys: tuple[Hashable, ...], *, is_meant: bool) -> None:
    for side, other in ((left, right), (right, left)):
        if not (side.lost and len(other.table)):
            continue
        is_total = side.lost == len(side.table) and not (side.lineage.is_filtered or other.lineage.is_filtered)
        matters = _holds_the_facts(side, other)
        lost = pd.Index(side.keys[0].take(np.flatnonzero(~side.is_kept)[:200])).unique()
        near = _near_miss(lost, other) if matters and len(side.keys) == 1 else ""
        if not (near or is_total or (matters and not is_meant and not _is_a_filter(other, side))):
            continue
        on = f" on {listed(keys)}" if keys else ""
        examples = f", such as {listed(lost[:3].tolist())}" if len(side.keys) == 1 else ""
        advice = near or (
            "Check that these are the right keys."
            if is_total
            else f'Keep them with merge(..., how="{"left" if side.is_left else "right"}"), '
            'or write merge(..., how="inner") if they should go.'
        )
        message = (
            f"The join{on} lost {side.lost:,} of the {len(side.table):,} rows of {side.name(watch)}, "
            f"whose keys are not in {other.name(watch)}{examples}. {advice}"
        )
        watch.note("unmatched_rows", watch.place(), message)
        return


def _holds_the_facts(side: _Side, other: _Side) -> bool:
    """A table that is only looked things up in may well have entries that nothing refers to."""
    if side.is_repeated != other.is_repeated:
        return other.is_repeated
    if side.lineage.is_summary != other.lineage.is_summary and not side.is_repeated:
        return side.lineage.is_summary
    return side.is_left


def _is_a_filter(side: _Side, filtered: _Side) -> bool:
    """Whether the table is a choice of keys: the code narrowed it, or it just names some of the other's."""
    is_a_list = len(side.table.columns) <= len(side.keys) and side.table.index.name is None
    is_short = 3 * filtered.lost > 2 * len(filtered.table)
    return side.lineage.is_filtered or (not side.lost and (is_a_list or is_short))


def _near_miss(lost: Any, other: _Side) -> str:
    texts = [each for each in lost.tolist() if isinstance(each, str)]
    known = {_plain_key(each): each for each in other.keys[0][:MOST_KEYS_COMPARED].tolist()} if texts else {}
    for each in texts:
        if (twin := known.get(_plain_key(each))) is not None and twin != each:
            return f"The other table has {listed([twin])} for {listed([each])}: make the keys agree before joining."
    return ""


def _plain_key(key: Any) -> str:
    return folded(key).removesuffix(".0").lstrip("0")
