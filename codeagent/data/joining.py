"""Tables with the same columns as one table, with no value changed on the way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from codeagent.core.jsonable import has_labels
from codeagent.data.cells import EXACT_IN_FLOAT, MISSING, text_array
from codeagent.data.codes import Codes
from codeagent.data.grid import unique_names
from codeagent.data.notes import about_column
from codeagent.data.options import ReadOptions

SETTLED_BY_CELLS = ("date_order", "decimal")


def common_options(options: Sequence[ReadOptions]) -> ReadOptions:
    """Those on which all agree. A file with no dates agrees with any order of dates."""
    stated = [each.to_dict() for each in options]
    values = {
        name: {each.get(name) for each in stated if name in each or name not in SETTLED_BY_CELLS}
        for name in {name for each in stated for name in each}
    }
    return ReadOptions(**{name: each.pop() for name, each in values.items() if len(each) == 1})


def disputed_note(column: str) -> str:
    return about_column(column, "stays text: its type or currency differs from file to file.")


def has_only_markers(cells: pd.Series) -> bool:
    """Whether it is text such as NA, which among the numbers or dates of other rows would be a missing value."""
    return bool(cells.dtype == "str" and cells.dropna().isin(MISSING).all())


def is_typed(cells: pd.Series) -> bool:
    return bool(cells.count()) and _kind(cells) not in ("text", "object")


def releases_across(frames: Sequence[pd.DataFrame], releases: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """A note on each column that has 3.1 in one file and 3.10 in another. `releases` are those of each `Table`."""
    notes: dict[str, str] = {}
    for name in dict.fromkeys(name for each in releases for name in each):
        distinct = [each[name].chunk(0) for each in releases if name in each]
        codes = Codes().add(pa.chunked_array([pa.concat_arrays(distinct)]))
        if not codes.doubt():
            continue
        others = (frame[name].dropna() for frame, each in zip(frames, releases, strict=True) if name not in each)
        rest = {text for cells in others if not has_only_markers(cells) for text in _as_text(cells.drop_duplicates())}
        if all(map(str.isdigit, rest)) and (doubt := codes.add(text_array(list(rest))).doubt()):
            notes[name] = about_column(name, f"stays text: {doubt}.")
    return notes


def stacked(frames: Sequence[pd.DataFrame]) -> tuple[pd.DataFrame, list[str]]:
    """The rows of all, in order, and the disputed columns, which become text. An index of labels becomes columns."""
    if any(map(has_labels, frames)):
        frames = list(map(_with_labels_as_columns, frames))
        names = list(dict.fromkeys(name for frame in frames for name in frame))
        frames = [frame.reindex(columns=names) for frame in frames]
    if _have_the_same_types(frames):
        return pd.concat(frames, ignore_index=True), []
    columns, disputed = {}, []
    for name in frames[0]:
        parts = [frame[name] for frame in frames]
        batches, order = _by_type(parts)
        if _is_disputed(batches):
            disputed.append(name)
            columns[name] = pd.concat(map(_as_text, parts), ignore_index=True)
        else:
            columns[name] = _stacked(batches).iloc[order].reset_index(drop=True)
    return pd.DataFrame(columns, copy=False), disputed


def same_rows(one: pd.DataFrame, other: pd.DataFrame) -> bool:
    """Whatever types their formats gave them."""
    return len(one) == len(other) and all(_as_text(one[name]).equals(_as_text(other[name])) for name in one)


def with_constants(frame: pd.DataFrame, constants: Mapping[str, list[Any]], row_counts: list[int]) -> pd.DataFrame:
    """`constants` are further columns, with a value for each run of rows."""
    return frame.assign(**{name: pd.Series(values).repeat(row_counts).array for name, values in constants.items()})


def _with_labels_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    if not has_labels(frame):
        return frame
    levels = ["index" if name is None else name for name in frame.index.names]
    return frame.reset_index(names=unique_names([*frame, *levels])[-len(levels) :])


def _have_the_same_types(frames: Sequence[pd.DataFrame]) -> bool:
    """Objects do not count, since they may be of any type."""
    first = frames[0].dtypes
    return not any(map(pd.api.types.is_object_dtype, first)) and all(frame.dtypes.equals(first) for frame in frames)


def _kind(cells: pd.Series) -> str:
    if cells.dtype.kind in "iu":
        return "long" if max(int(cells.max()), -int(cells.min())) > EXACT_IN_FLOAT else "whole"
    if cells.dtype.kind == "M":
        return "local time" if cells.dt.tz is None else "zoned time"
    if pd.api.types.is_string_dtype(cells) or cells.dtype == "category":
        return "text"
    if cells.dtype == object:  # As which a Parquet file gives its dates and decimals.
        return {"date": "local time", "decimal": "decimal"}.get(pd.api.types.infer_dtype(cells), "object")
    return "float" if cells.dtype.kind == "f" else str(cells.dtype.kind)


def _by_type(parts: list[pd.Series]) -> tuple[list[pd.Series], np.ndarray | slice]:
    """The parts of each type as one, so that a column is judged once. Also how to put their rows back in order."""
    groups: dict[object, list[int]] = defaultdict(list)
    for at, cells in enumerate(parts):
        groups[at if cells.dtype == object else cells.dtype].append(at)
    batches = [pd.concat([parts[at] for at in group], ignore_index=True) for group in groups.values()]
    places = [at for group in groups.values() for at in group]
    if places == sorted(places):
        return batches, slice(None)
    return batches, np.repeat(places, [len(parts[at]) for at in places]).argsort(kind="stable")


def _is_disputed(parts: list[pd.Series]) -> bool:
    """Whether no one type can hold them, as with a code that is 7 in one file and 007 in another."""
    kinds = set(map(_kind, _exact([cells for cells in parts if cells.count() and not has_only_markers(cells)])))
    return len(kinds) > 1 and kinds != {"whole", "float"} and not kinds <= {"whole", "long", "decimal"}


def _stacked(parts: list[pd.Series]) -> pd.Series:
    if any(map(is_typed, parts)):
        parts = [cells.mask(cells.notna()) if has_only_markers(cells) else cells for cells in parts]
    parts = _exact(parts)
    filled = [cells for cells in parts if cells.count()]
    kinds = set(map(_kind, filled))
    if "long" in kinds and len({cells.dtype.kind for cells in filled}) > 1:
        parts = [cells.astype(object) for cells in parts]  # pandas would make floats of signed and unsigned ones.
    elif kinds == {"local time"} and len({cells.dtype.kind for cells in filled}) > 1:
        parts = [cells if cells.dtype.kind == "M" else cells.astype("datetime64[us]") for cells in parts]
    elif kinds == {"zoned time"} and len({str(cells.dt.tz) for cells in filled}) > 1:
        parts = [pd.to_datetime(cells, utc=True) for cells in parts]
    elif filled and any(len(cells) > cells.count() == 0 or cells.empty for cells in parts):
        # A column with no value has no type of its own.
        gapped = "Int64" if "long" in kinds else "boolean" if kinds == {"b"} else None
        model = filled[0].iloc[:0].astype(gapped or filled[0].dtype)
        parts = [cells if cells.count() else model.reindex(range(len(cells))) for cells in parts]
    try:
        return pd.concat(parts, ignore_index=True)
    except pd.errors.OutOfBoundsDatetime:  # Nanoseconds reach only the year 2262.
        return pd.concat([cells.astype(object) for cells in parts], ignore_index=True)


def _exact(parts: list[pd.Series]) -> list[pd.Series]:
    """Integers with gaps are read as floats, which cannot stand beside decimals or long integers."""
    needs_integers = any(cells.dtype.kind == "f" for cells in parts) and any(
        cells.count() and _kind(cells) in ("long", "decimal") for cells in parts
    )
    return list(map(_whole_if_exact, parts)) if needs_integers else parts


def _whole_if_exact(cells: pd.Series) -> pd.Series:
    is_whole = cells.dtype.kind == "f" and (cells.dropna() % 1 == 0).all() and cells.abs().max() < EXACT_IN_FLOAT
    return cells.astype("Int64") if is_whole else cells


def _as_text(cells: pd.Series) -> pd.Series:
    return _whole_if_exact(cells).astype("str")
