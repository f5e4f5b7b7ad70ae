"""pandas' frames, series, indexes and scalars in both directions. A frame travels column by column."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, tzinfo
from typing import Any

import numpy as np
import pandas as pd

from codeagent_guest.wire import columns
from codeagent_guest.wire.columns import Column, column_of, flat, hashed_safely, pandas_weight
from codeagent_guest.wire.scalars import portable_zone, range_weight
from codeagent_guest.wire.types import Builder, Malformed, Tagged


def describe(value: Any) -> Tagged | None:
    match value:
        case pd.Timestamp():
            return "pd.timestamp", int(value.to_datetime64().astype("i8")), value.unit, portable_zone(value)
        case pd.DataFrame():
            return "pd.frame", [column_of(series) for _, series in value.items()], value.index, value.columns
        case pd.Series():
            return "pd.series", column_of(value), value.index, value.name
        case pd.RangeIndex():
            return "pd.range", value.start, value.stop, value.step, value.name
        case pd.MultiIndex():
            used = value.remove_unused_levels()  # They would carry the labels of rows that were filtered out.
            return "pd.levels", list(used.levels), list(used.codes), list(used.names)
        case pd.Index():
            spaced = isinstance(value, pd.DatetimeIndex | pd.TimedeltaIndex)
            return "pd.index", column_of(value), value.name, value.freqstr if spaced else None
        case pd.api.extensions.ExtensionArray():
            return columns.describe(value)
        case pd.Timedelta():
            return "pd.timedelta", int(value.to_timedelta64().astype("i8")), value.unit
        case pd.Period():
            return "pd.period", value.ordinal, value.freqstr
        case pd.Interval():
            return "pd.interval", value.left, value.right, value.closed
        case pd.api.extensions.ExtensionDtype():
            return "as", str(value)
    return ("pd.na",) if value is pd.NA else ("pd.nat",) if value is pd.NaT else None


def _series(values: Any, index: Any, name: Any) -> Any:
    if len(flat(values)) != len(index):
        raise Malformed("a column differs in length from its index")
    return pd.Series(values, index, dtype=_checked_dtype(values), name=name, copy=False)


def _checked_dtype(values: Any) -> Any:
    """Naming the dtype keeps pandas from inferring another for a column of objects."""
    if isinstance(values, np.ndarray) and (type(values) is not np.ndarray or values.dtype.kind in "UV"):
        raise Malformed("a column has a type that pandas does not hold")
    return values.dtype


def _frame(arrays: list[Any], index: Any, labels: Any) -> Any:
    rows = pd.RangeIndex(len(index))
    if not all(isinstance(array, Column) and len(flat(array)) == len(rows) for array in arrays):
        raise Malformed("a column differs in length from its index")
    parts = [_series(array, rows, None) if _checked_dtype(array) == object else array for array in arrays]  # noqa: E721
    # A wide frame left in one block for each column is slow, and pandas warns of it.
    frame = pd.DataFrame(dict(enumerate(parts)), rows, copy=len(parts) > 50)
    frame.index, frame.columns = index, labels
    return frame


def _index(values: Any, name: Any, spacing: str | None) -> Any:
    index = pd.Index(flat(values), dtype=_checked_dtype(values), name=name, copy=False, tupleize_cols=False)
    if spacing and isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        with suppress(ValueError):  # The name of a custom calendar does not tell its holidays.
            index.freq = spacing[:20]
    return index


def _index_weight(values: Any, _: Any, spacing: str | None) -> int:
    """pandas confirms a calendar spacing row by row."""
    by_calendar = spacing and spacing.lstrip("-0123456789") not in ("D", "h", "min", "s", "ms", "us", "ns")
    return 200 + (1000 + 50 * len(values) if by_calendar else 0)


def _levels(levels: list[Any], codes: list[Any], names: list[Any]) -> Any:
    if not all(isinstance(level, pd.Index) for level in levels):
        raise Malformed("a level is not an index")
    return pd.MultiIndex(list(map(hashed_safely, levels)), [flat(part, "i") for part in codes], names=names)


def _timestamp(count: int, unit: Any, zone: tzinfo | None) -> Any:
    stamp = pd.Timestamp(np.datetime64(count, unit))
    return stamp if zone is None else stamp.tz_localize(UTC).tz_convert(zone)


BUILDERS = columns.BUILDERS | {
    "pd.frame": Builder(_frame, (list, pd.Index, pd.Index), lambda arrays, *_: 500 + 100 * len(arrays)),
    "pd.series": Builder(_series, (Column, pd.Index, object), lambda *_: 200),
    "pd.index": Builder(_index, (Column, object, str | None), _index_weight),
    "pd.range": Builder(
        lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
        (int, int, int, object),
        lambda *bounds: 20 + range_weight(*bounds),
    ),
    "pd.levels": Builder(_levels, (list, list, list), lambda levels, *_: 200 * len(levels) + pandas_weight(*levels)),
    "pd.timestamp": Builder(_timestamp, (int, str, tzinfo | None)),
    "pd.timedelta": Builder(lambda count, unit: pd.Timedelta(np.timedelta64(count, unit)), (int, str)),
    "pd.period": Builder(
        lambda ordinal, name: pd.Period(ordinal=ordinal, freq=columns.period_name(name)), (int, str), lambda *_: 20
    ),
    "pd.interval": Builder(pd.Interval, (object, object, str)),
    "pd.na": Builder(lambda: pd.NA, ()),
    "pd.nat": Builder(lambda: pd.NaT, ()),
}
