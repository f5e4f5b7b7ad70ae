"""Values as the bytes of a CSV, Parquet, Excel or JSON file."""

from __future__ import annotations

import dataclasses
import io
import json
import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import chain, count
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic_core import to_json, to_jsonable_python

from codeagent.core.jsonable import jsonable
from codeagent.core.polars_tables import without_polars
from codeagent.data.cells import FORMULA_SIGN
from codeagent.data.grid import unique_names

_FORMULA = re.compile(rf"'{{1,9}}\s*{FORMULA_SIGN}|(?![-+](\d+\.?\d*|\.\d+)?$)\s*{FORMULA_SIGN}|[\t\r]")
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_SHEET_NAME = 31
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS, _SHEET_DIGITS = 1_048_576, 16_384, 32_767, 15


def encode(value: Any, suffix: str) -> bytes:
    """Raises `ValueError` for what the format cannot hold."""
    if suffix == ".json":
        return to_json(jsonable(value), indent=2) + b"\n"  # json.dumps is several times slower when it indents.
    # A dict of Series fits one table too, so it becomes sheets only beside a DataFrame.
    if isinstance(value, Mapping) and any(isinstance(without_polars(item), pd.DataFrame) for item in value.values()):
        if suffix == ".xlsx":
            return _excel(
                {name: as_frame(item) for name, item in zip(_sheet_names(value), value.values(), strict=True)}
            )
        raise ValueError(f"it holds {len(value)} tables, and such a file holds one. Use .xlsx, or .json.")
    frame = as_frame(value)
    if suffix == ".jsonl":
        return _json_lines(frame)
    if suffix == ".parquet":
        return _parquet(frame)
    return _excel({"Sheet1": frame}) if suffix == ".xlsx" else _delimited(frame, "\t" if suffix == ".tsv" else ",")


def as_frame(value: Any) -> pd.DataFrame:
    """The value as a table with unique text for column names. An index of labels becomes its first columns."""
    frame = _frame(value := without_polars(value))
    names = [" ".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in frame.columns]
    index = frame.index
    row_numbers = index.names == [None] and (index.dtype.kind in "iu" or index.empty)
    # A Series' integer labels, other than 0, 1, 2, are often keys; a DataFrame's are row numbers left by a filter.
    keyed = isinstance(value, pd.Series | Mapping) and not index.equals(pd.RangeIndex(len(index)))
    if row_numbers and not keyed:
        return frame.set_axis(unique_names(names), axis=1).reset_index(drop=True)
    levels = ["index" if name is None else str(name) for name in index.names]
    labels = unique_names([*levels, *names])
    return frame.set_axis(labels[len(levels) :], axis=1).reset_index(names=labels[: len(levels)])


def _frame(value: Any) -> pd.DataFrame:
    if isinstance(value, pd.DataFrame):
        return value
    if isinstance(value, pd.Series):
        return value.to_frame("value" if value.name is None else value.name)
    value = _unwrapped(value)
    if isinstance(value, Mapping):
        return _frame_of_mapping({key: _unwrapped(item) for key, item in value.items()})
    rows = [_unwrapped(row) for row in value] if isinstance(value, list) else [value]
    if all(isinstance(row, list) for row in rows):
        rows = [dict(enumerate(row)) for row in rows]
    if not all(isinstance(row, Mapping) for row in rows):
        return _from_columns({"value": rows})
    keys = dict.fromkeys(key for row in rows for key in row)
    return _from_columns({key: [row.get(key) for row in rows] for key in keys})


def _frame_of_mapping(value: dict[Any, Any]) -> pd.DataFrame:
    items = list(value.values())
    if items and all(isinstance(item, pd.Series) and item.index.is_unique for item in items):
        return pd.concat({key: item.astype(object) for key, item in value.items()}, axis=1, sort=False)
    if all(isinstance(item, list) for item in items) and len(set(map(len, items))) == 1:
        return _from_columns(value)
    if items and all(isinstance(item, Mapping) for item in items):
        return _frame(items).set_axis(pd.Index(list(value), name="key", tupleize_cols=False))
    return _frame([value])


def _from_columns(columns: Mapping[Any, list[Any]]) -> pd.DataFrame:
    # As objects, since pandas would make floats of integers that have a gap among them.
    return pd.DataFrame({key: pd.Series(cells, dtype=object) for key, cells in columns.items()})


def _unwrapped(value: Any) -> Any:
    """Models and dataclasses as dicts, and arrays and other sequences as lists."""
    if hasattr(type(value), "model_dump"):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim else value.item()
    return list(value) if isinstance(value, tuple | set | frozenset | pd.Index) else value


def _json_lines(frame: pd.DataFrame) -> bytes:
    names, columns = list(frame), [map(jsonable, cells.tolist()) for _, cells in frame.items()]
    return b"".join(to_json(dict(zip(names, row, strict=True))) + b"\n" for row in zip(*columns, strict=True))


def _cell_data(cell: Any) -> Any:
    """A cell as JSON data, but with bytes as text, a duration in its shortest form, and `str` of what is not data."""
    if isinstance(cell, bytes | timedelta):
        return to_jsonable_python(cell)
    if isinstance(cell, complex) and pd.isna(cell):
        return None
    try:
        return jsonable(cell)
    except ValueError:
        return str(cell)


def _text(value: Any) -> str | None:
    data = value if isinstance(value, str) else _cell_data(value)
    return data if data is None or isinstance(data, str) else _ENCODER.encode(data)


def _escaped_if_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, int | float | Decimal | np.number | np.bool_ | date):
        return cell
    text = _text(cell)
    return f"'{text}" if text and _FORMULA.match(text) else text


def _delimited(frame: pd.DataFrame, separator: str) -> bytes:
    texts = {name: cells for name, cells in frame.items() if cells.dtype.kind not in "iufbM"}
    for name, cells in texts.items():
        frame[name] = pd.Series(list(map(_escaped_if_formula, cells.tolist())), dtype=object)
    header = list(map(_escaped_if_formula, frame.columns))
    # With "\n" alone, Python leaves a carriage return unquoted, and a new row would start there.
    text: str = frame.to_csv(sep=separator, index=False, header=header, lineterminator="\r\n")
    return text.encode()


def _parquet(frame: pd.DataFrame) -> bytes:
    for name, cells in list(frame.items()):
        values = cells.cat.categories if cells.dtype == "category" else cells
        if not _fits_parquet(values):
            frame[name] = pd.Series(list(map(_text, cells.tolist())), dtype="str")
    data: bytes = frame.to_parquet(index=False)
    return data


def _fits_parquet(values: Any) -> bool:
    try:
        kind = pa.array(values, from_pandas=True).type
    except (pa.ArrowException, OverflowError):
        return False
    return not isinstance(kind, pa.BaseExtensionType) and "struct<>" not in str(kind)


def _sheet_names(keys: Iterable[Any]) -> list[str]:
    """Names that Excel accepts: short, without certain signs, and different in more than letter case."""
    names: dict[str, str] = {}
    for key in keys:
        name = re.sub(r"[][:*?/\\\x00-\x1f]", " ", str(key))[:_SHEET_NAME].strip(" '") or "Sheet"
        numbered = (f"{name[: _SHEET_NAME - 1 - len(str(number))]} {number}" for number in count(2))
        name = next(each for each in chain([name], numbered) if each.lower() not in names)
        names[name.lower()] = name
    return list(names.values())


def _excel(frames: Mapping[str, pd.DataFrame]) -> bytes:
    import xlsxwriter

    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as book:
        for name, frame in frames.items():
            _add_sheet(book, name, frame)
    return buffer.getvalue()


def _add_sheet(book: Any, title: str, frame: pd.DataFrame) -> None:
    if len(frame) >= _SHEET_ROWS or frame.shape[1] > _SHEET_COLUMNS:
        raise ValueError(f"{len(frame):,} rows by {frame.shape[1]:,} columns do not fit a sheet. Use .csv or .parquet.")
    sheet = book.add_worksheet(title)
    days, moments = (book.add_format({"num_format": shape}) for shape in ("yyyy-mm-dd", "yyyy-mm-dd hh:mm:ss"))
    sheet.set_row(0, None, book.add_format({"bold": True}))
    sheet.freeze_panes(1, 0)
    for column, (name, cells) in enumerate(frame.items()):
        values = [_sheet_value(cell) for cell in (name, *cells.tolist())]
        timed = any(isinstance(value, datetime) and value.time() != value.time().min for value in values)
        for row, value in enumerate(values):
            _write_cell(sheet, row, column, value, moments if timed else days)
        width = max(len(str(value)) for value in values[:100])
        sheet.set_column(column, column, min(width, 60) + 2)


def _sheet_value(cell: Any) -> Any:
    """A value that a sheet would change (a long integer, a time zone, a day before March 1900) becomes text."""
    if isinstance(cell, date) and cell is not pd.NaT:
        fits = getattr(cell, "tzinfo", None) is None and (cell.year, cell.month) >= (1900, 3)
        return cell if fits else cell.isoformat()
    is_short_decimal = isinstance(cell, Decimal) and len(cell.as_tuple().digits) <= _SHEET_DIGITS
    value = _cell_data(float(cell) if is_short_decimal else cell)
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**_SHEET_DIGITS):
        return value
    text = _text(value)
    if text and len(text) > _CELL_CHARACTERS:
        raise ValueError(f"a text of {len(text):,} characters does not fit a cell. Use .csv or .parquet.")
    return text


def _write_cell(sheet: Any, row: int, column: int, value: Any, date_format: Any) -> None:
    if isinstance(value, date):
        sheet.write_datetime(row, column, value, date_format)
    elif not isinstance(value, str):
        sheet.write(row, column, value)
    elif value.startswith("<r>") and value.endswith("</r>"):  # xlsxwriter would take it for its own markup.
        sheet.write_rich_string(row, column, value[0], value[1], value[2:])
    else:
        sheet.write_string(row, column, value)
