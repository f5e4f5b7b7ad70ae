"""A column aggregated after a join repeated its rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd

from codeagent_guest.checks.labels import listed
from codeagent_guest.checks.lineage import JoinSide, Repeats, Rows
from codeagent_guest.checks.watch import Watch

FIRST_ROWS = 2000
LEAST_REPEATS_AS_EVIDENCE = 5

# The aggregates that repeats distort.
VERBS = {
    **dict.fromkeys(["sum", "cumsum", "prod"], "summed"),
    **dict.fromkeys(["mean", "median", "std", "var", "quantile", "describe"], "averaged"),
    **dict.fromkeys(["count", "size", "value_counts"], "counted"),
}
# Such a column is meant to count once for each row that refers to it. So, likely, is a price that is looked up.
_PER_UNIT = re.compile(r"(?<![a-z])(unit(?!s)|per_)|perunit")
_PRICE = re.compile(r"^(?!.*total)(.*(price|(?<![a-z])rate)|(cost|fee|points|weight|calories)$)")


def check_repeats(watch: Watch, rows: Rows, name: Hashable, column: Callable[[], Any], how: str, grouper: Any) -> None:
    if not (verb := VERBS.get(how)):
        return
    groups, grouped_by = (None, set()) if grouper is None else (grouper.ids, set(grouper.names))
    for repeats in rows.repeats:
        side = repeats.side
        is_one_row_a_group = side.keys and not side.partner and grouped_by.issuperset(side.keys)
        if side.is_shared_out or (is_one_row_a_group and verb != "summed"):
            continue
        if not watch.is_open("repeated_rows", (side, name)):
            continue
        if counts := _overcount(rows, repeats, name, column, verb, groups):
            what = "Rows were" if how == "size" else "A column was" if name is None else f"{listed([name])} was"
            on = f" on {listed(side.keys)}" if side.keys else ""
            advice = (
                f"The keys repeat in {side.partner.table} too: make one table's keys unique, or join on more columns."
                if side.partner
                else "Aggregate before joining, or keep one row for each key with drop_duplicates(key)."
            )
            message = (
                f"{what} {verb if how in ('sum', 'mean') or verb == 'counted' else 'aggregated'} after the join{on} "
                f"had repeated rows of {side.table}, so {counts[0]:,} rows count as {counts[1]:,}. {advice} "
                'If the repeats are meant, write merge(..., validate="m:m").'
            )
            watch.note("repeated_rows", (side, name), message)
            return


def _overcount(
    rows: Rows, repeats: Repeats, name: Hashable, column: Callable[[], Any], verb: str, groups: Any
) -> tuple[int, int] | None:
    side = repeats.side
    partner = next((each for each in rows.repeats if each.side is side.partner), None)
    is_foreign = name in repeats.foreign
    if partner and (verb == "counted" or not is_foreign) and (side.is_left or name in side.columns):
        # Both tables' rows are repeated, so even what is worked out from both counts too often.
        counts = _counts(rows, repeats, groups, verb)
        if counts and _counts(rows, partner, groups, "summed"):
            return counts
    if verb == "counted":
        return _counts(rows, repeats, groups, "averaged") if side.is_left and name in side.keys else None
    if is_foreign or not _may_belong(rows, repeats, name, column()):
        return None
    counts = _counts(rows, repeats, groups, verb)
    return counts if counts and _is_copied(rows, repeats, column(), rows.length, name in side.columns) else None


def _may_belong(rows: Rows, repeats: Repeats, name: Hashable, column: Any) -> bool:
    """The quick tests of whether the column holds the repeated table's own amounts."""
    side = repeats.side
    if column.dtype.kind not in "iufb" or _is_per_unit(side, name):
        return False
    if not side.is_left and column.iloc[:FIRST_ROWS].isin((0, 1)).all():
        return False  # A flag that is looked up serves to count the rows that refer to it.
    return rows.length <= FIRST_ROWS or _is_copied(rows, repeats, column, FIRST_ROWS, True)


def _is_per_unit(side: JoinSide, name: Hashable) -> bool:
    names = [name] if name in side.columns else [] if side.is_left else side.columns
    patterns = [_PER_UNIT] if side.is_left else [_PER_UNIT, _PRICE]
    return any(pattern.search(str(each).lower()) for each in names for pattern in patterns)


def _is_copied(rows: Rows, repeats: Repeats, column: Any, length: int, is_known: bool) -> bool:
    """Whether all copies of a row have the same value. For a column that the code made, that must be no accident."""
    origins = repeats.find(rows.find(np.arange(length)))
    values = column.iloc[:length].to_numpy(dtype=float, na_value=np.nan)
    is_counted = (origins >= 0) & ~np.isnan(values)
    origins, values = origins[is_counted], values[is_counted]
    if not _depends_only_on(values, origins, repeats.side.size):
        return False
    copies = len(origins) - np.count_nonzero(np.bincount(origins))
    return is_known or bool(copies >= LEAST_REPEATS_AS_EVIDENCE and values.min() < values.max())


def _counts(rows: Rows, repeats: Repeats, groups: Any, verb: str) -> tuple[int, int] | None:
    """How many rows there are and how many they count as, if some are repeated within a group, to any effect."""
    size, origins = repeats.side.size, repeats.find(rows.find(np.arange(rows.length)))
    groups = np.zeros(len(origins), int) if groups is None else groups
    if not (is_counted := (origins >= 0) & (groups >= 0)).all():
        origins, groups = origins[is_counted], groups[is_counted]
    if np.count_nonzero(np.bincount(origins)) == len(origins):
        return None
    if not _depends_only_on(groups, origins, size):
        origins = pd.factorize(groups.astype(np.int64) * size + origins)[0]
    weights = np.bincount(origins)
    distinct = int(np.count_nonzero(weights))
    is_even = verb == "averaged" and _depends_only_on(weights[origins], groups, groups.max() + 1)
    return None if distinct == len(origins) or is_even else (distinct, len(origins))


def _depends_only_on(values: Any, numbers: Any, count: int) -> bool:
    by_number = np.empty(count, values.dtype)
    by_number[numbers] = values
    return bool((by_number[numbers] == values).all())
