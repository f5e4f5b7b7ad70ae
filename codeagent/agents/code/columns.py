"""Whether new tables have the columns that a script was written for."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from codeagent.agents.code.syntax import names_read, parse_quietly
from codeagent.core.jsonable import library_of
from codeagent.core.text import nearest_names

Columns = Mapping[str, Mapping[str, str]]  # The type of each column of each table.

# Whole numbers become floats as soon as one is missing, so those are one kind.
_KINDS = {
    "numbers": "u?int|float|double|decimal",
    "text": "str|large_string",
    "dates": "date|timestamp",
    "durations": "timedelta|duration",
    "booleans": "bool",
}
# These pick or order rows, and look at no column but those that they are given.
_ROW_METHODS = {"copy", "groupby", "head", "loc", "nlargest", "nsmallest", "query", "sort_values", "tail"}


@dataclass(frozen=True, slots=True)
class ColumnChange:
    text: str
    matters: bool


def columns_of(symbols: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    return {
        name: {str(column): str(kind) for column, kind in zip(value.columns, value.dtypes, strict=True)}
        for name, value in symbols.items()
        if library_of(value) in ("pandas", "polars") and type(value).__name__ == "DataFrame"
    }


def column_changes(code: str, before: Columns, now: Columns) -> Iterator[ColumnChange]:
    """Each missing or retyped column of the tables that the code reads. It matters if the code may use it."""
    tree = parse_quietly(code) or ast.Module([], [])
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    constants = {str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    words = "\n".join(attributes | constants)
    for table in sorted(before.keys() & now.keys() & names_read(tree)):
        for column in before[table]:
            if text := _change(table, column, before[table], now[table]):
                yield ColumnChange(text, _is_named(column, words) or _is_used_whole(table, before[table], tree))


def count_changes(before: Columns, now: Columns) -> int:
    tables = before.keys() & now.keys()
    return sum(bool(_change(table, column, before[table], now[table])) for table in tables for column in before[table])


def _is_named(column: str, words: str) -> bool:
    """Whether the code names the column, even within a query. A database's columns come as `table.column`."""
    spellings = {column, column.partition(".")[2] or column}
    return any(each in words and re.search(rf"(?<!\w){re.escape(each)}(?!\w)", words) for each in spellings)


def _is_used_whole(table: str, columns: Collection[str], tree: ast.Module) -> bool:
    """Unless every use of the table ends in picking columns by name, the code may reach any of them."""
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    names = [table]
    for name in names:
        for node in parents:
            if not (isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)):
                continue
            while _keeps_columns(node, parents[node]):
                node = parents[node]
            match parents[node]:
                case ast.Assign([ast.Name(alias)]) if alias != "result":
                    names += [alias] * (alias not in names)
                case ast.Attribute(attr=attribute) if attribute in columns or attribute == "size":
                    pass
                case ast.Subscript(slice=key) if _names_columns(key):
                    pass
                case ast.Call(ast.Name("len")):
                    pass
                case _:
                    return True
    return False


def _keeps_columns(node: ast.AST, parent: ast.AST) -> bool:
    match parent:
        case ast.Attribute(attr=method):
            return method in _ROW_METHODS
        case ast.Call(func=function):
            return function is node
        case ast.Subscript(value, key):
            return value is node and not _names_columns(key)
    return False


def _names_columns(key: ast.expr) -> bool:
    match key:
        case ast.Constant(str()):
            return True
        case ast.List([*items]):
            return all(map(_names_columns, items))
        case ast.Tuple([_, columns]):
            return _names_columns(columns)
    return False


def _change(table: str, column: str, before: Mapping[str, str], now: Mapping[str, str]) -> str:
    if column not in now:
        nearest = nearest_names(column, (name for name in now if name not in before))
        return f"{table} has no column {column!r}" + (f" (it has {nearest[0]!r})." if nearest else ".")
    old, new = _kind(before[column]), _kind(now[column])
    return f"The column {column!r} of {table} held {old} and now holds {new}." if old and new and old != new else ""


def _kind(dtype: str) -> str | None:
    """None for a type that may hold anything, such as object or category."""
    return next((kind for kind, start in _KINDS.items() if re.match(start, dtype, re.IGNORECASE)), None)
