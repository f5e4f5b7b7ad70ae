"""Reading tables from JSON and JSON Lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from codeagent.core.errors import InputError
from codeagent.data.cells import Column, as_text, text_array, trimmed
from codeagent.data.columns import Table, build_table
from codeagent.data.grid import unique_names
from codeagent.data.options import ReadOptions

_NOT_SPACE = re.compile(r"\S")
_MAX_CELLS_PER_VALUE = 100


def find_records(text: str, *, lines: bool) -> dict[str | None, list[Any]]:
    """The lists of records in a document, by key; the key is None where the document is itself the table."""
    documents = list(_documents(text))
    if not documents:
        raise InputError("It is empty.")
    document = documents[0]
    if len(documents) > 1 or not isinstance(document, list | dict) or (lines and isinstance(document, dict)):
        return {None: documents}
    if isinstance(document, list):
        return {None: document}
    if document.keys() - {"index"} == {"columns", "data"} and _is_list_of(document["data"], list):
        return {None: [document["columns"], *document["data"]]}
    if document.keys() == {"schema", "data"} and isinstance(document["data"], list):
        return {None: document["data"]}
    nested: dict[str | None, list[Any]] = dict(_nested_records(document))
    return nested or {None: _records_of_mapping(document)}


def read_records(records: list[Any], options: ReadOptions) -> Table:
    if _is_list_of(records, list):
        records = _records_of_rows(records, options)
    flat = [dict(_flatten(record)) if isinstance(record, dict) else {"value": record} for record in records]
    keys = list(dict.fromkeys(key for record in flat for key in record))
    if len(keys) * len(flat) > _MAX_CELLS_PER_VALUE * sum(map(len, flat)) + 10**6:
        raise InputError(f"Its {len(flat):,} records have {len(keys):,} different keys, so they make no table.")
    names = unique_names(key.strip() for key in keys)
    cells = {name: [record.get(key) for record in flat] for name, key in zip(names, keys, strict=True)}
    kinds = {name: set(map(type, values)) for name, values in cells.items()}
    columns = [
        Column(name, trimmed(text_array(list(map(as_text, values)))), float in kinds[name])
        for name, values in cells.items()
        if list not in kinds[name]
    ]
    table = build_table(columns, options)
    for position, name in enumerate(names):
        if list in kinds[name]:
            table.frame.insert(position, name, pd.Series(cells[name], dtype=object))
    return table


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


def _nested_records(document: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    return ((key, value) for key, value in _flatten(document) if _is_list_of(value, dict))


def _records_of_mapping(document: dict[str, Any]) -> list[Any]:
    """The records of an object that holds column lists, columns by row number, records by key, or one record."""
    values = list(document.values())
    if _is_list_of(values, list) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if not _is_list_of(values, dict):
        return [document]
    rows = dict.fromkeys(key for value in values for key in value)
    if list(rows)[:1] == ["0"] and all(map(str.isdigit, rows)):
        return [{name: column.get(row) for name, column in document.items()} for row in rows]
    label = unique_names([*rows, "key"])[-1]
    return [{label: key, **record} for key, record in document.items()]


def _records_of_rows(rows: list[list[Any]], options: ReadOptions) -> list[Any]:
    named = options.header_row != 0 and all(isinstance(cell, str) for cell in rows[0])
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
