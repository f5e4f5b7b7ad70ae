"""Reading tables from JSON and JSON Lines."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa

from codeagent.core.errors import InputError
from codeagent.data.cells import Column, as_text, text_array, trimmed
from codeagent.data.columns import Readers, Table, build_table, to_pandas
from codeagent.data.grid import HEAD_ROWS, line_of, unique_names
from codeagent.data.header import YEAR
from codeagent.data.options import ReadOptions

_NOT_SPACE = re.compile(r"\S")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_MAX_CELLS_PER_VALUE = 100


def json_readers(text: str, notes: list[str], *, lines: bool) -> Readers:
    documents = list(_documents(text))
    if not documents:
        raise InputError("It is empty.")
    document = documents[0]
    if len(documents) > 1 or not isinstance(document, list | dict) or (lines and isinstance(document, dict)):
        return {None: partial(_read_records, documents)}
    if isinstance(document, list):
        return {None: partial(_read_records, document)}
    if document.keys() - {"index"} == {"columns", "data"} and _is_list_of(document["data"], list):
        rows = _records_of_rows([list(map(str, document["columns"])), *document["data"]], named=True)
        return {None: partial(_read_records, _with_keys(document.get("index", range(len(rows))), rows))}
    if document.keys() == {"schema", "data"} and isinstance(document["data"], list):
        return {None: partial(_read_records, document["data"])}
    if document.keys() == {"name", "index", "data"} and _is_list_of([document["index"], document["data"]], list):
        rows = [{str(document["name"] or "value"): value} for value in document["data"]]
        return {None: partial(_read_records, _with_keys(document["index"], rows))}
    fields = dict(_flatten(document))
    nested = [key for key, value in fields.items() if _is_list_of(value, dict)]
    if nested and not all(isinstance(value, dict) and _are_numbers(value) for value in document.values()):
        context = [line_of([f"{key}: {fields[key]}"]) for key in fields if key not in nested][:HEAD_ROWS]
        return {key: partial(_read_records, fields[key], context=context) for key in nested}
    return {None: partial(_read_records, _records_of_mapping(document, notes))}


def _read_records(
    records: list[Any], options: ReadOptions, keep: Collection[str], context: Collection[str] = ()
) -> Table:
    notes = []
    if _is_list_of(records, list):
        named = options.header_row != 0 and _is_list_of(records[0], str)
        if named and all(_is_list_of(row, str) for row in records):
            notes.append("Took the first list for the column names. If it is data, give --header-row 0 (header_row=0).")
        records = _records_of_rows(records, named=named)
    flat = [dict(_flatten(record)) if isinstance(record, dict) else {"value": record} for record in records]
    keys = list(dict.fromkeys(key for record in flat for key in record))
    if len(keys) * len(flat) > _MAX_CELLS_PER_VALUE * sum(map(len, flat)) + 10**6:
        raise InputError(f"Its {len(flat):,} records have {len(keys):,} different keys, so they make no table.")
    names = unique_names(key.strip() for key in keys)
    cells = {name: [record.get(key) for record in flat] for name, key in zip(names, keys, strict=True)}
    kinds = {name: set(map(type, values)) - {type(None)} for name, values in cells.items()}
    table = build_table([_column(name, cells[name]) for name in names if list not in kinds[name]], options, keep)
    for position, name in enumerate(names):
        if list in kinds[name]:
            table.frame.insert(position, name, pd.Series(cells[name], dtype=object))
        elif kinds[name] == {str} and table.frame[name].dtype.kind != "M":
            table.frame[name] = to_pandas(text_array(cells[name]))  # A program wrote it, so its spaces are meant.
    table.notes += notes
    table.context += context
    return table


def _column(name: str, values: list[Any]) -> Column:
    is_text = pa.chunked_array([[isinstance(value, str) for value in values]], pa.bool_())
    return Column(name, trimmed(text_array(list(map(as_text, values)))), is_text)


def _documents(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(text, end):
        try:
            document, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            near = text[error.pos : error.pos + 20]
            raise InputError(f"It is not valid JSON at line {error.lineno}, near {near!r}: {error.msg}.") from None
        except ValueError as error:
            raise InputError(f"It is not valid JSON: {error}.") from None
        yield document


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _records_of_mapping(document: dict[str, Any], notes: list[str]) -> list[Any]:
    """The records of an object: column lists, columns by row label, records or values by key, or one record."""
    values = list(document.values())
    if _is_list_of(values, list) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if not _is_list_of(values, dict):
        return _with_keys(document, [{"value": each} for each in values]) if _are_numbers(document) else [document]
    if _holds_columns(document):
        if not _are_numbers(values[0]):
            notes.append("Took its outer keys for the columns, as pandas does. The inner ones are in the column 'key'.")
        return _with_keys(values[0], [{name: column[row] for name, column in document.items()} for row in values[0]])
    return _with_keys(document, values)


def _holds_columns(document: dict[str, Any]) -> bool:
    """Whether the outer keys name columns, as pandas writes by default. Unlike a record, each has one type."""
    values = list(document.values())
    if any(value.keys() != values[0].keys() for value in values):
        return False
    if _are_numbers(values[0]):
        return True
    kinds = [[type(value[key]) for key in values[0]] for value in values]
    outer, inner = (
        any(len(set(each) - {type(None)}) > 1 for each in side) for side in (kinds, zip(*kinds, strict=True))
    )
    return not outer if outer != inner else not _are_numbers(document) or all(map(YEAR.fullmatch, document))


def _are_numbers(keys: Collection[str]) -> bool:
    return bool(keys) and all(map(_WHOLE.fullmatch, keys))


def _with_keys(keys: Collection[Any], records: list[Any]) -> list[Any]:
    """The records with their labels as a first column, unless those only count the rows."""
    if all(str(key) == str(number) for number, key in enumerate(keys)):
        return records
    if all(_WHOLE.fullmatch(str(key)) for key in keys):
        keys = list(map(int, keys))  # JSON has no other way to write a number as a key.
    label = unique_names([*{name for record in records for name in record}, "key"])[-1]
    return [{label: key, **record} for key, record in zip(keys, records, strict=True)]


def _records_of_rows(rows: list[list[Any]], *, named: bool) -> list[Any]:
    names = unique_names(rows[0] if named else (f"Unnamed: {index}" for index in range(len(rows[0]))))
    if uneven := next((number for number, row in enumerate(rows, 1) if len(row) != len(names)), None):
        raise InputError(f"Row {uneven} has {len(rows[uneven - 1])} values, but the first has {len(names)}.")
    return [dict(zip(names, row, strict=True)) for row in rows[named:]]


def _flatten(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if not isinstance(value, dict):
            yield prefix + key, value
        elif any(f"{key}.{inner}" in record for inner in value):
            yield from _flatten(value, f"{prefix}{key}..")
        else:
            yield from _flatten(value, f"{prefix}{key}.")
