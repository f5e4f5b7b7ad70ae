"""Puts the checks behind pandas' functions. Each runs after the function, and whatever it raises is dropped.

Nothing that pandas tests by counting references is wrapped: a wrapper would hide chained assignments from it.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import pandas as pd
from pandas.core.generic import NDFrame
from pandas.core.groupby import ops
from pandas.core.reshape.merge import _MergeOperation
from pandas.core.strings.accessor import StringMethods

from codeagent_guest.checks import aggregates, conversions, joins, labels, lineage, statements
from codeagent_guest.checks.watch import Watch

Check = Callable[[Watch, Any, tuple[Any, ...], dict[str, Any]], None]

MOST_CALLS_CHECKED = 50  # From one place in the code, so that a loop over many groups is not slowed.

_AGGREGATES = "agg aggregate count max mean median min nunique prod quantile std sum value_counts var"
_OF_GROUPS = f"{_AGGREGATES} __iter__ apply cumsum describe first idxmax idxmin last size"
# Modules that make a call on the code's behalf, as for `query`, `pipe`, `pivot_table`, `resample` and `np.mean`.
_FOR_COMPARISONS = ("pandas.core.computation",)
_FOR_AGGREGATES = ("numpy._core.fromnumeric",)
_FOR_GROUPS = ("pandas.core.reshape.pivot", "pandas.core.resample")
_FOR_FUNCTIONS = ("pandas.core.common", "pandas.core.apply", "pandas.core.algorithms")
# pandas blames a warning on the first caller outside its own folder, which must not be a wrapper.
_FILENAME = os.path.join(os.path.dirname(pd.__file__), "<checks>")


def install(pandas: Any) -> None:
    frame, series = pandas.DataFrame, pandas.Series
    grouped = pandas.api.typing.DataFrameGroupBy, pandas.api.typing.SeriesGroupBy
    _follow_rows()
    _wrap([_MergeOperation], "_reindex_and_concat", joins.remember, via=None)
    _wrap([pandas, frame], "merge", joins.after_join, via=_FOR_FUNCTIONS)
    _wrap([frame], "join", joins.after_join)
    for name in _AGGREGATES.split():
        _wrap([frame, series], name, partial(aggregates.after_aggregate, name), via=_FOR_AGGREGATES)
    _wrap([series], "describe", partial(aggregates.after_aggregate, "describe"))  # That of a whole table is a look.
    for name in _OF_GROUPS.split():
        _wrap(grouped, name, partial(aggregates.after_grouped, name), via=_FOR_GROUPS)
    _wrap(grouped, "transform", aggregates.after_transform)
    _wrap([frame, series], "groupby", aggregates.after_groupby, most=None)
    _wrap([pandas, frame], "pivot_table", aggregates.after_pivot)
    _wrap([pandas], "crosstab", aggregates.after_pivot)
    _wrap([series], "__eq__ eq", labels.after_equal, via=_FOR_COMPARISONS)
    _wrap([series], "__ne__ ne", labels.after_unequal, via=_FOR_COMPARISONS)
    _wrap([series], "isin", labels.after_isin, via=_FOR_COMPARISONS)
    _wrap([series], "map", labels.after_map)
    _wrap([series], "get", labels.after_get)
    _wrap([StringMethods], "contains startswith endswith", labels.after_search, via=_FOR_COMPARISONS)
    _wrap([pandas], "to_numeric to_datetime to_timedelta", conversions.after_conversion, via=_FOR_FUNCTIONS, most=None)
    _wrap([StringMethods], "replace", conversions.after_replacing)
    _wrap([series], "isna isnull notna notnull", conversions.after_asking_what_is_missing)
    _notice_chained_assignments(pandas.errors.ChainedAssignmentError)


def _wrap(
    owners: Any, names: str, check: Check, *, via: tuple[str, ...] | None = (), most: int | None = MOST_CALLS_CHECKED
) -> None:
    """Only the code's own calls are checked, and those made for it `via` these modules. With None, all calls are."""
    for owner in owners:
        for name in names.split():
            setattr(owner, name, _watched(getattr(owner, name), check, via, most))


def _watched(function: Any, check: Check, via: tuple[str, ...] | None, most: int | None) -> Any:
    def wrapper(*arguments: Any, **options: Any) -> Any:
        try:
            result = function(*arguments, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Without this frame.
            raise
        if watch := Watch.current:
            try:  # `suppress` would double what a hook costs.
                if via is None or _is_due(watch, sys._getframe(1), via, most):
                    check(watch, result, arguments, options)
            except Exception:
                pass
        return result

    wrapper.__code__ = wrapper.__code__.replace(co_filename=_FILENAME)
    return functools.wraps(function)(wrapper)


def _is_due(watch: Watch, caller: FrameType | None, via: tuple[str, ...], most: int | None) -> bool:
    if caller and via and caller.f_globals.get("__name__", "").startswith(via):
        caller = _outside_libraries(caller)
    if not caller or caller.f_globals is not watch.namespace:
        return False
    place = id(caller.f_code), caller.f_lasti
    watch.calls[place] = count = watch.calls.get(place, 0) + 1
    return most is None or count <= most


def _outside_libraries(frame: FrameType | None) -> FrameType | None:
    while frame and frame.f_globals.get("__name__", "").startswith(("pandas.", "numpy.", __name__)):
        frame = frame.f_back
    return frame


def _follow_rows() -> None:
    finalize = NDFrame.__finalize__

    @functools.wraps(finalize)
    def finalize_and_follow(self: Any, other: Any, method: str | None = None, **options: Any) -> Any:
        if Watch.current:
            try:
                if isinstance(other, NDFrame):
                    lineage.derive(self, other, method)
                elif method == "concat" and any(lineage.lineage_of(each).is_filtered for each in other.input_objs):
                    lineage.set_lineage(self, lineage.Lineage(is_filtered=True))
            except Exception:
                pass
        return finalize(self, other, method, **options)

    def after_update(_: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        lineage.set_lineage(arguments[0], lineage.lineage_of(arguments[1]))

    def after_chop(_: Watch, group: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        table, part = arguments[1:3]
        lineage.sliced(group, table, part)

    def after_take(_: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if len(arguments) == 2 and options.get("axis", 0) == 0:
            lineage.taken(result, *arguments)

    def after_deduplicating(_: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if result is not None:
            subset = options.get("subset", arguments[1] if len(arguments) > 1 else None)
            lineage.deduplicated(result, arguments[0], [subset] if isinstance(subset, str) else subset)

    NDFrame.__finalize__ = finalize_and_follow
    _wrap([NDFrame], "_update_inplace", after_update, via=None)
    _wrap([NDFrame], "take", after_take, via=None)
    _wrap([ops.FrameSplitter, ops.SeriesSplitter], "_chop", after_chop, via=None)
    _wrap([pd.DataFrame], "drop_duplicates", after_deduplicating, most=None)


def _notice_chained_assignments(warning: Any) -> None:
    """Python makes the warning before it looks at the filters, so this sees one that the code has silenced."""

    def notice(self: Any, *arguments: Any) -> None:
        Warning.__init__(self, *arguments)
        watch, caller = Watch.current, _outside_libraries(sys._getframe(1))
        if watch and caller and caller.f_globals is watch.namespace:
            watch.note("ignored_assignment", caller.f_lineno, statements.chained())

    warning.__init__ = notice
