"""Whether new tables have the columns that a script was written for."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from codeagent.agents.code.syntax import names_read, parse_quietly
from codeagent.core.jsonable import library_of

Columns = Mapping[str, Mapping[str, str]]  # The type of each column of each table.

# Whole numbers become floats as soon as one is missing, so those are one kind.
_KINDS = {
    "numbers": "u?int|float|double|decimal",
    "text": "str|large_string",
    "dates": "date|timestamp",
    "durations": "timedelta|duration",
    "booleans": "bool",
}
# With one of these, code reaches columns that it does not name.
_WHOLE_TABLE = re.compile(
    "axis|columns|corrwith|describe|dtypes|filter|iat|iloc|itertuples|melt|numeric_only|select_dtypes|stack|T|transpose"
)


@dataclass(frozen=True, slots=True)
class ColumnChange:
    text: str
    matters: bool


def columns_of(symbols: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    return {
        name: {str(column): str(kind) for column, kind in value.dtypes.items()}
        for name, value in symbols.items()
        if library_of(value) == "pandas" and hasattr(type(value), "columns")
    }


def column_changes(code: str, before: Columns, now: Columns) -> Iterator[ColumnChange]:
    """Each missing or retyped column of the tables that the code reads. It matters if the code may use it."""
    tree = parse_quietly(code) or ast.Module([], [])
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    keywords = {node.arg or "" for node in ast.walk(tree) if isinstance(node, ast.keyword)} - {"columns"}
    constants = {str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    words = "\n".join(attributes | constants)
    takes_all = any(map(_WHOLE_TABLE.fullmatch, attributes | keywords))
    for table in sorted(before.keys() & now.keys() & names_read(tree)):
        named = {column for column in before[table] if _is_named(column, words)}
        for column in before[table]:
            if text := _change(table, column, before[table], now[table]):
                yield ColumnChange(text, takes_all or column in named or not named)


def _is_named(column: str, words: str) -> bool:
    """Also within a string, as in a query. A database's columns come as `table.column`."""
    spellings = {column, column.partition(".")[2] or column}
    return any(each in words and re.search(rf"(?<!\w){re.escape(each)}(?!\w)", words) for each in spellings)


def _change(table: str, column: str, before: Mapping[str, str], now: Mapping[str, str]) -> str:
    if column not in now:
        added = {name.lower(): name for name in now if name not in before}
        nearest = get_close_matches(column.lower(), added, n=1)
        return f"{table} has no column {column!r}" + (f" (it has {added[nearest[0]]!r})." if nearest else ".")
    old, new = _kind(before[column]), _kind(now[column])
    return f"The column {column!r} of {table} held {old} and now holds {new}." if old and new and old != new else ""


def _kind(dtype: str) -> str | None:
    """None for a type that may hold anything, such as object or category."""
    return next((kind for kind, start in _KINDS.items() if re.match(start, dtype, re.IGNORECASE)), None)
