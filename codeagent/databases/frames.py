"""A query's rows as a DataFrame in which every value is the one that the database gave."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import chain
from operator import length_hint
from types import NoneType
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa

from codeagent.databases.errors import TOO_LARGE, QueryError
from codeagent.databases.session import Rows, Rules
from codeagent_guest.wire.encode import is_data

_BYTES_PER_CELL = 32  # About what Python needs for a value, apart from the characters of a text.
_NULLABLE = {"int64": "Int64", "bool": "boolean"}
_DTYPES: dict[type, str] = {
    int: "int64",
    float: "float64",
    bool: "bool",
    str: "str",
    date: "datetime64[us]",
    datetime: "datetime64[us]",
    timedelta: "timedelta64[us]",
}


def frame_of(rows: Rows, rules: Rules) -> pd.DataFrame:
    """Raises `QueryError` as soon as the rows pass a limit."""
    width, size = len(rows.names), 0
    cells: list[Any] = []  # One flat list gives Python's garbage collector no million tuples to go through.
    count = 0
    for chunk in rows.chunks:
        new = list(chain.from_iterable(chunk))
        count += len(chunk)
        size += _BYTES_PER_CELL * len(new) + sum(map(length_hint, new))
        if not {list, dict, tuple}.isdisjoint(map(type, new)):
            size += sum(len(repr(cell)) for cell in new if type(cell) in (list, dict, tuple))
        if count > rules.max_rows:
            raise QueryError(TOO_LARGE, f"It has more than {rules.max_rows:,} rows (max_rows).")
        if size > rules.max_mb * 2**20:
            raise QueryError(TOO_LARGE, f"It takes more than {rules.max_mb:,} MB (max_mb).")
        cells += new
    columns = {at: _column(cells[at::width], dtype) for at, dtype in enumerate(rows.dtypes)}
    frame = pd.DataFrame(columns, pd.RangeIndex(count), copy=width > 50)
    frame.columns = pd.Index(rows.names, dtype="str")  # Set afterwards, since names may repeat.
    return frame


def _column(values: Sequence[Any], dtype: str | None) -> pd.Series:
    kinds = set(map(type, values))
    has_nulls, kinds = NoneType in kinds, kinds - {NoneType}
    if kinds == {UUID}:  # Code would compare it with a string, and find no row.
        values, kinds = [value and str(value) for value in values], {str}
    if kinds == {int, float} and all(abs(value) <= 2**53 for value in values if type(value) is int):
        kinds = {float}  # SQLite keeps 2.0 as 2 in a NUMERIC column.
    if len(kinds) == 1 and dtype != "datetime64[ns]":
        dtype = _DTYPES.get(next(iter(kinds)))
    elif len(kinds) > 1:
        dtype = None
    if dtype:
        with suppress(OverflowError, pa.ArrowInvalid):  # Such as an integer of more than 64 bits.
            return _typed(values, _NULLABLE.get(dtype, dtype) if has_nulls else dtype, kinds)
    samples = dict(zip(map(type, values), values, strict=True))
    if not all(kind not in (list, dict, tuple) and is_data(value) for kind, value in samples.items()):
        values = list(map(_plain, values))
    return pd.Series(np.fromiter(values, object, len(values)), dtype=object, copy=False)


def _typed(values: Sequence[Any], dtype: str, kinds: set[type]) -> pd.Series:
    if kinds == {datetime} and next(filter(None, values)).tzinfo:
        zones = {value.tzinfo for value in values if value}
        moments = pa.array(values, pa.timestamp("us", "UTC")).to_pandas()
        return moments.dt.tz_convert(zones.pop()) if len(zones) == 1 else moments
    if kinds & {date, datetime, timedelta}:
        return pa.array(values).to_pandas(date_as_object=False).astype(dtype)
    if dtype == "Int64":  # Arrow is several times faster at this than pandas.
        return pa.array(values, pa.int64()).to_pandas(types_mapper=lambda _: pd.Int64Dtype())
    return pd.Series(values, dtype=dtype)


def _plain(value: Any) -> Any:
    """A driver's own classes, such as that of a range, cannot enter a sandbox, and so become text."""
    match value:
        case list() | tuple():
            return list(map(_plain, value))
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case memoryview():
            return bytes(value)
    return value if is_data(value) else str(value)
