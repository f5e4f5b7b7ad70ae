"""pandas' column types in both directions, each as plain buffers and a few checked settings."""

from __future__ import annotations

import re
from datetime import UTC, tzinfo
from importlib.util import find_spec
from itertools import pairwise
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from codeagent_guest.wire.keys import check_hashes
from codeagent_guest.wire.scalars import named_zone
from codeagent_guest.wire.types import Builder, Malformed, NotData, Tagged

Column = np.ndarray | pd.api.extensions.ExtensionArray

_MASKED = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray} | dict.fromkeys("iu", pd.arrays.IntegerArray)
_HAS_ARROW = find_spec("pyarrow") is not None
_HAS_NAN_TEXT = tuple(map(int, pd.__version__.split(".")[:2])) >= (2, 3)
_RENAMED_UNITS = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}


def column_of(holder: Any) -> Any:
    """The values of a Series or an Index."""
    return holder.to_numpy() if isinstance(holder.dtype, np.dtype) else holder.array


def describe(array: Any) -> Tagged:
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
    count = len(flat(ends, "i")) - 1
    if not (_HAS_ARROW and (uses_na or _HAS_NAN_TEXT)):
        if (np.diff(ends) < 0).any() or ends[0] < 0:
            raise Malformed("the offsets of a text column go backwards")
        items = np.array([data[start:end].decode() for start, end in pairwise(ends.tolist())], object)
        if present is not None:
            items[np.unpackbits(present, bitorder="little")[:count] == 0] = None
        return _strings(items.tolist(), True, uses_na)
    import pyarrow as pa

    buffers = [None if present is None else pa.py_buffer(flat(present, "u")), pa.py_buffer(ends), pa.py_buffer(data)]
    text = pa.Array.from_buffers(pa.large_string(), count, buffers)
    text.validate(full=True)
    return _text_dtype(False, uses_na).__from_arrow__(text)


def _text_dtype(in_python: bool, uses_na: bool) -> Any:
    storage = "python" if in_python else "pyarrow"
    return pd.StringDtype(storage) if uses_na else pd.StringDtype(storage, na_value=np.nan)


def flat(array: Any, kinds: str = "") -> Any:
    if array.ndim != 1 or (kinds and array.dtype.kind not in kinds):
        raise Malformed("a column has the wrong shape or type")
    return array


def hashed_safely(index: Any) -> Any:
    """Check labels that pandas is about to put in a hash table."""
    if isinstance(index, pd.MultiIndex):
        check_hashes(list(index))
    elif index.dtype == object:
        check_hashes(index.tolist())
    return index


def _categorical(codes: Any, categories: Any, ordered: bool) -> Any:
    return pd.Categorical.from_codes(flat(codes, "i"), dtype=pd.CategoricalDtype(hashed_safely(categories), ordered))


def _zoned(moments: Any, zone: tzinfo) -> Any:
    return pd.array(flat(moments, "M")).tz_localize(UTC).tz_convert(zone)


def period_name(name: str) -> str:
    """A guest's pandas may be older than 2.2, which renamed these units."""
    return re.sub(r"(?<![A-Za-z])[AHTSLUN](?![A-Za-z])", lambda unit: _RENAMED_UNITS[unit[0]], name[:40])


def _periods(ordinals: Any, name: str) -> Any:
    return pd.arrays.PeriodArray(flat(ordinals, "i"), dtype=pd.PeriodDtype(period_name(name)))


def _masked(values: Any, missing: Any) -> Any:
    return _MASKED[values.dtype.kind](flat(values), flat(missing, "b"))


def _sparse(values: Any, fill: Any) -> Any:
    return pd.arrays.SparseArray(flat(values), fill_value=fill, dtype=values.dtype)


def pandas_weight(*arguments: Any) -> int:
    """A pandas object takes as long to make as some hundred plain items. A lazy range may be listed on the way."""
    return 200 + sum(len(index) for index in arguments if isinstance(index, pd.Index))


BUILDERS = {
    tag: Builder(build, types, pandas_weight)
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
