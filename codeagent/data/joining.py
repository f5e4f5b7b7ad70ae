"""Tables with the same columns as one table, with no value changed on the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

_EXACT_IN_FLOAT = 2**53


def disputed_columns(frames: Sequence[pd.DataFrame]) -> list[str]:
    """Those that no one type can hold, such as a code that is 7 in one file and 007 in another."""
    disputed = []
    for name in frames[0]:
        filled = [frame[name] for frame in frames if frame[name].count()]
        kinds = {_kind(cells) for cells in filled}
        if len(kinds) > 1 and kinds not in ({"whole", "float"}, {"whole", "long"}):
            disputed.append(name)
    return disputed


def stacked(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The rows of all, in order. A disputed column becomes text."""
    frames = [frame.reset_index() if any(frame.index.names) else frame for frame in frames]
    disputed = disputed_columns(frames)
    columns = {name: _stacked([frame[name] for frame in frames], name in disputed) for name in frames[0]}
    return pd.DataFrame(columns, copy=False)


def with_constants(frame: pd.DataFrame, constants: Mapping[str, list[Any]], row_counts: list[int]) -> pd.DataFrame:
    """`constants` are further columns, with a value for each run of rows."""
    return frame.assign(**{name: pd.Series(values).repeat(row_counts).array for name, values in constants.items()})


def _kind(cells: pd.Series) -> str:
    if cells.dtype.kind in "iu":
        return "long" if max(int(cells.max()), -int(cells.min())) > _EXACT_IN_FLOAT else "whole"
    if cells.dtype.kind == "M":
        return "local time" if cells.dt.tz is None else "zoned time"
    if pd.api.types.is_string_dtype(cells) or cells.dtype == "category":
        return "text"
    return "float" if cells.dtype.kind == "f" else str(cells.dtype.kind)


def _stacked(parts: list[pd.Series], as_text: bool) -> pd.Series:
    filled = [cells for cells in parts if cells.count()]
    kinds = set(map(_kind, filled))
    if as_text:
        parts = [_as_text(cells) for cells in parts]
    elif kinds == {"zoned time"} and len({str(cells.dt.tz) for cells in filled}) > 1:
        parts = [pd.to_datetime(cells, utc=True) for cells in parts]
    elif filled and any(len(cells) > cells.count() == 0 or cells.empty for cells in parts):
        # A column with no value has no type of its own.
        gapped = "Int64" if "long" in kinds else "boolean" if kinds == {"b"} else None
        model = filled[0].iloc[:0].astype(gapped or filled[0].dtype)
        parts = [cells if cells.count() else model.reindex(range(len(cells))) for cells in parts]
    return pd.concat(parts, ignore_index=True)


def _as_text(cells: pd.Series) -> pd.Series:
    is_whole = cells.dtype.kind == "f" and (cells.dropna() % 1 == 0).all() and cells.abs().max() < _EXACT_IN_FLOAT
    return (cells.astype("Int64") if is_whole else cells).astype("str")
