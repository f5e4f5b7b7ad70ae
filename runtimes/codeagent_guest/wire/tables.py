"""pandas' values in both directions. A frame travels column by column, each as plain buffers and checked settings."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC, tzinfo
from importlib.util import find_spec
from itertools import pairwise
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from codeagent_guest.wire.keys import check_hashes
from codeagent_guest.wire.scalars import named_zone, portable_zone, range_weight
from codeagent_guest.wire.types import Builder, Malformed, NotData, Tagged

Column = np.ndarray | pd.api.extensions.ExtensionArray

_MASKED = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray} | dict.fromkeys("iu", pd.arrays.IntegerArray)
_HAS_ARROW = find_spec("pyarrow") is not None
_HAS_NAN_TEXT = tuple(map(int, pd.__version__.split(".")[:2])) >= (2, 3)
_RENAMED_UNITS = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}


def describe(value: Any) -> Tagged | None:
    match value:
        case pd.Timestamp():
            return "pd.timestamp", int(value.to_datetime64().astype("i8")), value.unit, portable_zone(value)
        case pd.DataFrame():
            return "pd.frame", [_column_of(series) for _, series in value.items()], value.index, value.columns
        case pd.Series():
            return "pd.series", _column_of(value), value.index, value.name
        case pd.RangeIndex():
            return "pd.range", value.start, value.stop, value.step, value.name
        case pd.MultiIndex():
            used = value.remove_unused_levels()  # Unused levels hold the labels of rows that were filtered out.
            return "pd.levels", list(used.levels), list(used.codes), list(used.names)
        case pd.Index():
            spaced = isinstance(value, pd.DatetimeIndex | pd.TimedeltaIndex)
            return "pd.index", _column_of(value), value.name, value.freqstr if spaced else None
        case pd.api.extensions.ExtensionArray():
            return _describe_column(value)
        case pd.Timedelta():
            return "pd.timedelta", int(value.to_timedelta64().astype("i8")), value.unit
        case pd.Period():
            return "pd.period", value.ordinal, value.freqstr
        case pd.Interval():
            return "pd.interval", value.left, value.right, value.closed
        case pd.api.extensions.ExtensionDtype():
            return "as", str(value)
    return ("pd.na",) if value is pd.NA else ("pd.nat",) if value is pd.NaT else None


def _column_of(holder: Any) -> Any:
    """The values of a Series or an Index."""
    return holder.to_numpy() if isinstance(holder.dtype, np.dtype) else holder.array


def _describe_column(array: Any) -> Tagged:
    dtype = array.dtype
    if isinstance(dtype, pd.StringDtype):
        return _describe_text(array)
    if isinstance(dtype, pd.CategoricalDtype):
        return "pd.categorical", array.codes, dtype.categories, bool(dtype.ordered)
    if isinstance(dtype, pd.DatetimeTZDtype):
        if (zone := named_zone(dtype.tz)) is None:
            raise NotData(f"the time zone {dtype.tz!r} has no name; convert the column with tz_convert('Area/City')")
        return "pd.zoned", array.tz_convert(None).to_numpy(), zone
    if isinstance(dtype, pd.PeriodDtype):
        return "pd.periods", array.asi8, dtype.name
    if isinstance(dtype, pd.IntervalDtype):
        return "pd.intervals", array.left, array.right, array.closed
    if isinstance(dtype, pd.SparseDtype):
        return "pd.sparse", array.to_dense(), dtype.fill_value
    if isinstance(dtype, pd.ArrowDtype):
        return _describe_arrow(array)
    if type(array) in _MASKED.values():
        return "pd.masked", array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0)), array.isna()
    return "as", np.asarray(array)


def _describe_text(array: Any) -> Tagged:
    dtype = array.dtype
    settings = dtype.storage == "python", dtype.na_value is pd.NA
    if dtype.storage == "python":
        return "pd.strings", array.to_numpy(object, na_value=None).tolist(), *settings
    import pyarrow as pa

    text = pa.array(array).cast(pa.large_string())
    text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    if not len(text):
        return "pd.strings", [], *settings
    _, offsets, data = text.buffers()
    ends = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    present = np.packbits(~array.isna(), bitorder="little") if text.null_count else None
    # A slice shares its parent's buffer, and the rest of that must stay behind.
    own = memoryview(data or b"")[ends[0] : ends[-1]]
    return "pd.text", ends - ends[0] if ends[0] else ends, own, present, settings[1]


def _describe_arrow(array: Any) -> Tagged:
    import pyarrow as pa

    kind = array.dtype.pyarrow_dtype
    if pa.types.is_timestamp(kind):
        return "pd.arrow", ["timestamp", kind.unit, kind.tz], pa.array(array).cast(pa.int64()).to_pylist()
    if pa.types.is_decimal128(kind):
        return "pd.arrow", ["decimal", kind.precision, kind.scale], pa.array(array).to_pylist()
    items = pa.array(array).to_pylist()
    try:
        pa.type_for_alias(str(kind))
    except ValueError:  # Nested types become a column of Python lists and dicts.
        return "np.objects", [len(items)], items
    return "pd.arrow", [str(kind)], items


def _arrow(kind: list[Any], items: list[Any]) -> Any:
    import pyarrow as pa

    if any(isinstance(item, range | Column) for item in items):
        raise Malformed("an Arrow column holds more than scalars")
    match kind:
        case ["timestamp", str(unit), str() | None as zone]:
            # pandas would take some other strings for the path of a file to open.
            arrow_type = pa.timestamp(unit, zone if not zone or zone[0] in "+-" else ZoneInfo(zone).key)
        case ["decimal", int(precision), int(scale)] if abs(scale) <= 38:
            arrow_type = pa.decimal128(precision, scale)
        case _:
            arrow_type = pa.type_for_alias(*kind)
    return pd.arrays.ArrowExtensionArray(pa.array(items, arrow_type))


def _strings(items: list[Any], in_python: bool, uses_na: bool) -> Any:
    if not set(map(type, items)) <= {str, type(None)}:
        raise Malformed("a column of text holds something else")
    if not (uses_na or _HAS_NAN_TEXT):  # An older pandas keeps such text as objects.
        return np.array([np.nan if item is None else item for item in items], object)
    return pd.array(items, _text_dtype(in_python or not _HAS_ARROW, uses_na))


def _text(ends: Any, data: bytearray, present: Any, uses_na: bool) -> Any:
    """Arrow's layout for text, rebuilt from its three buffers and then validated in full."""
    count = len(_flat(ends, "i")) - 1
    if not (_HAS_ARROW and (uses_na or _HAS_NAN_TEXT)):
        if (np.diff(ends) < 0).any() or ends[0] < 0:
            raise Malformed("the offsets of a text column go backwards")
        items = np.array([data[start:end].decode() for start, end in pairwise(ends.tolist())], object)
        if present is not None:
            items[np.unpackbits(present, bitorder="little")[:count] == 0] = None
        return _strings(items.tolist(), True, uses_na)
    import pyarrow as pa

    buffers = [None if present is None else pa.py_buffer(_flat(present, "u")), pa.py_buffer(ends), pa.py_buffer(data)]
    text = pa.Array.from_buffers(pa.large_string(), count, buffers)
    text.validate(full=True)
    return _text_dtype(False, uses_na).__from_arrow__(text)


def _text_dtype(in_python: bool, uses_na: bool) -> Any:
    storage = "python" if in_python else "pyarrow"
    return pd.StringDtype(storage) if uses_na else pd.StringDtype(storage, na_value=np.nan)


def _flat(array: Any, kinds: str = "") -> Any:
    if array.ndim != 1 or (kinds and array.dtype.kind not in kinds):
        raise Malformed("a column has the wrong shape or type")
    return array


def _hashed_safely(index: Any) -> Any:
    """Check labels that pandas is about to put in a hash table."""
    if isinstance(index, pd.MultiIndex):
        check_hashes(list(index))
    elif index.dtype == object:
        check_hashes(index.tolist())
    return index


def _categorical(codes: Any, categories: Any, ordered: bool) -> Any:
    return pd.Categorical.from_codes(_flat(codes, "i"), dtype=pd.CategoricalDtype(_hashed_safely(categories), ordered))


def _zoned(moments: Any, zone: tzinfo) -> Any:
    return pd.array(_flat(moments, "M")).tz_localize(UTC).tz_convert(zone)


def _period_name(name: str) -> str:
    """A guest's pandas may be older than 2.2, which renamed these units."""
    return re.sub(r"(?<![A-Za-z])[AHTSLUN](?![A-Za-z])", lambda unit: _RENAMED_UNITS[unit[0]], name[:40])


def _periods(ordinals: Any, name: str) -> Any:
    return pd.arrays.PeriodArray(_flat(ordinals, "i"), dtype=pd.PeriodDtype(_period_name(name)))


def _masked(values: Any, missing: Any) -> Any:
    return _MASKED[values.dtype.kind](_flat(values), _flat(missing, "b"))


def _sparse(values: Any, fill: Any) -> Any:
    return pd.arrays.SparseArray(_flat(values), fill_value=fill, dtype=values.dtype)


def _pandas_weight(*arguments: Any) -> int:
    """A pandas object takes as long to make as some hundred plain items. A lazy range may be listed on the way."""
    return 200 + sum(len(index) for index in arguments if isinstance(index, pd.Index))


def _series(values: Any, index: Any, name: Any) -> Any:
    if len(_flat(values)) != len(index):
        raise Malformed("a column differs in length from its index")
    return pd.Series(values, index, dtype=_checked_dtype(values), name=name, copy=False)


def _checked_dtype(values: Any) -> Any:
    """Naming the dtype keeps pandas from inferring another for a column of objects."""
    if isinstance(values, np.ndarray) and (type(values) is not np.ndarray or values.dtype.kind in "UV"):
        raise Malformed("a column has a type that pandas does not hold")
    return values.dtype


def _frame(arrays: list[Any], index: Any, labels: Any) -> Any:
    rows = pd.RangeIndex(len(index))
    if not all(isinstance(array, Column) and len(_flat(array)) == len(rows) for array in arrays):
        raise Malformed("a column differs in length from its index")
    parts = [_series(array, rows, None) if _checked_dtype(array) == object else array for array in arrays]  # noqa: E721
    # A wide frame left in one block for each column is slow, and pandas warns of it.
    frame = pd.DataFrame(dict(enumerate(parts)), rows, copy=len(parts) > 50)
    frame.index, frame.columns = index, labels
    return frame


def _index(values: Any, name: Any, spacing: str | None) -> Any:
    index = pd.Index(_flat(values), dtype=_checked_dtype(values), name=name, copy=False, tupleize_cols=False)
    if spacing and isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        with suppress(ValueError):  # The name of a custom calendar does not tell its holidays.
            index.freq = spacing[:20]
    return index


def _index_weight(values: Any, _: Any, spacing: str | None) -> int:
    """A calendar frequency costs more, since pandas checks it row by row."""
    by_calendar = spacing and spacing.lstrip("-0123456789") not in ("D", "h", "min", "s", "ms", "us", "ns")
    return 200 + (1000 + 50 * len(values) if by_calendar else 0)


def _levels(levels: list[Any], codes: list[Any], names: list[Any]) -> Any:
    if not all(isinstance(level, pd.Index) for level in levels):
        raise Malformed("a level is not an index")
    return pd.MultiIndex(list(map(_hashed_safely, levels)), [_flat(part, "i") for part in codes], names=names)


def _timestamp(count: int, unit: Any, zone: tzinfo | None) -> Any:
    stamp = pd.Timestamp(np.datetime64(count, unit))
    return stamp if zone is None else stamp.tz_localize(UTC).tz_convert(zone)


_COLUMN_BUILDERS = {
    tag: Builder(build, types, _pandas_weight)
    for tag, build, types in (
        ("pd.strings", _strings, (list, bool, bool)),
        ("pd.text", _text, (np.ndarray, bytearray, np.ndarray | None, bool)),
        ("pd.categorical", _categorical, (np.ndarray, pd.Index, bool)),
        ("pd.zoned", _zoned, (np.ndarray, tzinfo)),
        ("pd.periods", _periods, (np.ndarray, str)),
        ("pd.intervals", pd.arrays.IntervalArray.from_arrays, (pd.Index, pd.Index, str)),
        ("pd.sparse", _sparse, (np.ndarray, object)),
        ("pd.masked", _masked, (np.ndarray, np.ndarray)),
        ("pd.arrow", _arrow, (list, list)),
    )
}

BUILDERS = _COLUMN_BUILDERS | {
    "pd.frame": Builder(_frame, (list, pd.Index, pd.Index), lambda arrays, *_: 500 + 100 * len(arrays)),
    "pd.series": Builder(_series, (Column, pd.Index, object), lambda *_: 200),
    "pd.index": Builder(_index, (Column, object, str | None), _index_weight),
    "pd.range": Builder(
        lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
        (int, int, int, object),
        lambda *bounds: 20 + range_weight(*bounds),
    ),
    "pd.levels": Builder(_levels, (list, list, list), lambda levels, *_: 200 * len(levels) + _pandas_weight(*levels)),
    "pd.timestamp": Builder(_timestamp, (int, str, tzinfo | None)),
    "pd.timedelta": Builder(lambda count, unit: pd.Timedelta(np.timedelta64(count, unit)), (int, str)),
    "pd.period": Builder(
        lambda ordinal, name: pd.Period(ordinal=ordinal, freq=_period_name(name)), (int, str), lambda *_: 20
    ),
    "pd.interval": Builder(pd.Interval, (object, object, str)),
    "pd.na": Builder(lambda: pd.NA, ()),
    "pd.nat": Builder(lambda: pd.NaT, ()),
}
