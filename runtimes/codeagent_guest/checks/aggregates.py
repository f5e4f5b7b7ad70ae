"""What is looked at when the code aggregates: are there rows, does each have a group, and does each count once?"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import pandas as pd

from codeagent_guest.checks.labels import listed
from codeagent_guest.checks.lineage import Lineage, lineage_of, set_lineage
from codeagent_guest.checks.repeats import check_repeats
from codeagent_guest.checks.watch import Watch

_told_about_missing_keys: WeakSet[Any] = WeakSet()  # Of groupers, which `grouped[column]` shares with `grouped`.


def after_aggregate(
    method: str, watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> None:
    table = arguments[0]
    if options.get("axis") in (1, "columns") or (table.ndim == 2 and arguments[1:2] == (1,)):
        return
    is_blank = method in ("sum", "mean") and table.ndim == 1 and len(table) and (pd.isna(result) or result == 0)
    if is_blank and not table.count():
        what = "a column" if table.name is None else listed([table.name])
        message = f"All {len(table):,} values of {what} were missing in {method}(). Check the steps that made it."
        watch.note("no_rows", watch.place(), message)
    else:
        _check_for_rows(watch, table, method)
    if rows := lineage_of(table).rows:
        for name, how in _aggregated(table, None, method, arguments, options):
            check_repeats(watch, rows, name, partial(_column, table, name), how, None)
    if method == "value_counts":
        set_lineage(result, Lineage(None, lineage_of(table).is_filtered, is_summary=True))


def after_grouped(method: str, watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    grouped = arguments[0]
    table, grouper, lineage = grouped.obj, grouped._grouper, lineage_of(grouped.obj)
    if isinstance(result, pd.DataFrame | pd.Series) and method != "cumsum":
        set_lineage(result, Lineage(None, lineage.is_filtered, is_summary=True))
    if method != "__iter__":
        _check_for_rows(watch, table, method)
    selected = grouped._selection
    if selected is None and table.ndim == 2:
        selected = [name for name in table.columns if name not in grouped.exclusions]
    work = list(_aggregated(table, selected, method, arguments, options))
    if grouped.dropna and grouper not in _told_about_missing_keys and type(grouper).__name__ == "BaseGrouper":
        _check_keys(watch, table, grouper, work)
    if lineage.rows:
        for name, how in work:
            check_repeats(watch, lineage.rows, name, partial(_column, table, name), how, grouper)


def after_groupby(watch: Watch, grouped: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if "dropna" in options:
        _told_about_missing_keys.add(grouped._grouper)


def after_pivot(watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if "dropna" in options:
        watch.settle("missing_keys", watch.place())


def after_transform(watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Code that counts the copies of each key is about to share an amount among them."""
    grouped = arguments[0]
    if (rows := lineage_of(grouped.obj).rows) and _function_name(arguments[1]) in ("size", "count", "sum", "len"):
        for each in rows.repeats:
            each.side.is_shared_out |= set(grouped._grouper.names) <= set(each.side.keys)


def _check_for_rows(watch: Watch, table: Any, method: str) -> None:
    """A loop may well meet an empty corner, so a place in the code is suspect only if it never has rows."""
    if len(table):
        watch.settle("no_rows", watch.place())
    elif table.ndim == 1 or any(each.kind != "b" for each in table.dtypes):  # `df.isna().sum()` is only a look.
        of = f" of {listed([table.name])}" if table.ndim == 1 and table.name is not None else ""
        message = f"{method}(){of} was taken over no rows. Check the filters before it against the values in the data."
        watch.note("no_rows", watch.place(), message)


def _check_keys(watch: Watch, table: Any, grouper: Any, work: list[tuple[Hashable, str]]) -> None:
    if grouper.ids.min(initial=0) >= 0 or not watch.is_open("missing_keys", watch.place()):
        return
    left_out = np.flatnonzero(grouper.ids < 0)
    names = {name for name, _ in work}
    has_rows_counted = not work or any(how == "size" or not how for _, how in work)
    if not (has_rows_counted or any(_column(table, name).iloc[left_out].count() for name in names)):
        return  # These rows have nothing to add.
    keys = [each.name for each in grouper.groupings if each.codes.min() < 0 and each.name is not None]
    message = (
        f"Grouping left out {len(left_out):,} of {len(table):,} rows, whose {listed(keys) or 'key'} is missing. "
        "Keep them with groupby(..., dropna=False), or write groupby(..., dropna=True) if they should go."
    )
    watch.note("missing_keys", watch.place(), message)


def _aggregated(
    table: Any, selected: Any, method: str, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Iterator[tuple[Hashable, str]]:
    """Each column, with the name of a function that is applied to it."""
    names = [table.name] if table.ndim == 1 else table.columns if selected is None else selected
    names = list(names) if pd.api.types.is_list_like(names) else [names]
    if method not in ("agg", "aggregate", "apply"):
        yield from ((name, method) for name in ([None] if method == "size" else names))
        return
    asked = options.get("func", arguments[1] if len(arguments) > 1 else None)
    pairs: list[tuple[Hashable, Any]]
    if asked is None:
        named = [(each.column, each.aggfunc) if hasattr(each, "aggfunc") else each for each in options.values()]
        pairs = [each if isinstance(each, tuple) else (names[0], each) for each in named]
    elif isinstance(asked, dict) and table.ndim == 2:
        pairs = list(asked.items())
    else:
        pairs = [(name, asked) for name in names]
    for name, functions in pairs:
        for how in map(_function_name, functions if isinstance(functions, list | tuple) else [functions]):
            yield (None, "size") if how in ("size", "len") else (name, how)


def _function_name(function: Any) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", "")


def _column(table: Any, name: Hashable) -> Any:
    return table if table.ndim == 1 else table[name]
