"""Whether new tables have the columns that a script was written for."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from codeagent.agents.code.syntax import names_bound, names_read, parents_in, parse_quietly
from codeagent.agents.tables.cells import type_name
from codeagent.core.jsonable import is_frame
from codeagent.core.text import nearest_names
from codeagent.databases import Database

Columns = Mapping[str, Mapping[str, str]]  # The type of each column of each table.

# Whole numbers become floats as soon as one is missing, so those are one kind.
_KINDS = {
    "numbers": "u?(big|small|tiny|medium|huge)?int(?!erval)|float|double|decimal|numeric|real",
    "text": "str(?!uct)|large_string|text|(var)?char",
    "dates": "date|timestamp",
    "durations": "timedelta|duration",
    "booleans": "bool",
}
# These pick or order rows, and look at no column but those that they are given.
_ROW_METHODS = {"copy", "groupby", "head", "loc", "nlargest", "nsmallest", "query", "sort_values", "tail", "sample"}
_ROW_METHODS |= {"assign", "astype", "drop", "fillna", "rename", "reset_index", "set_index", "sort_index", "resample"}
_ROW_METHODS |= {"concat", "join"}
# These are such methods if they are told which columns to look at, and otherwise look at all.
_TOLD_BY = {"merge": {"on", "left_on", "left_index"}, "dropna": {"subset"}, "drop_duplicates": {"subset"}}
_ABOUT_ROWS = {"size", "shape", "empty", "index", "ngroups"}


@dataclass(frozen=True, slots=True)
class ColumnChange:
    text: str
    matters: bool


def columns_of(symbols: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """A database's columns come as `table.column`."""
    columns = {}
    for name, value in symbols.items():
        if isinstance(value, Database):
            tables = value.column_types.items()
            columns[name] = {f"{table}.{column}": kind for table, kinds in tables for column, kind in kinds.items()}
        elif is_frame(value):
            columns[name] = dict(zip(map(str, value.columns), map(type_name, value.dtypes), strict=True))
    return columns


def column_changes(code: str, before: Columns, now: Columns) -> Iterator[ColumnChange]:
    """Each missing or retyped column of the tables that the code reads. It matters if the code may use it."""
    _, large = analysis_in(code)
    for table, used in used_columns(code, before).items():
        # A database may have hundreds of tables, and those change all the time.
        columns = used if _is_database(before[table], code) else before[table]
        for column in columns if table in now else ():
            if text := _change(large[table].table if table in large else table, column, before[table], now[table]):
                yield ColumnChange(text, column in used)


def used_columns(code: str, tables: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
    """For each symbol that the code reads, the columns that it may use. Of a queried one, those that it names."""
    tree, large = analysis_in(code)
    words, every_column = words_in(tree), {column for columns in tables.values() for column in columns}
    every_column |= _columns_added(tree)
    # To name the column "Adj Close" is not to name "Close".
    names = every_column.intersection(words.split("\n"))
    texts = "\n".join(line for line in words.split("\n") if line not in names)
    used = {}
    for symbol in sorted(tables.keys() & {*names_read(tree), *large}):
        columns = tables[symbol]
        if symbol in large and is_in_query(large[symbol].table, words):
            used[symbol] = [column for column in columns if is_in_query(column, words)]
        elif _is_database(columns, code):
            used[symbol] = [each for each in columns if all(is_in_query(part, words) for part in each.split(".")[-2:])]
        elif symbol not in large:
            is_whole = _is_used_whole(symbol, every_column, tree)
            used[symbol] = [column for column in columns if is_whole or column in names or is_named(column, texts)]
    return used


class LargeFiles(NamedTuple):
    """Files that the code queries as `table`, through `variable.sql`."""

    variable: str
    table: str


def analysis_in(code: str) -> tuple[ast.Module, dict[str, LargeFiles]]:
    """The code without the line that sets up large files, which names all their columns, and those files by symbol."""
    body = []
    large: dict[str, LargeFiles] = {}
    for statement in (parse_quietly(code) or ast.Module([], [])).body:
        match statement:
            case ast.Assign([ast.Name(variable), *_], ast.Call(ast.Name("LargeTables"), [ast.Dict(keys, values)])):
                for key, value in zip(keys, values, strict=True):
                    large |= dict.fromkeys(names_read(value), LargeFiles(variable, str(getattr(key, "value", ""))))
            case _:
                body.append(statement)
    return ast.Module(body, []), large


def is_in_query(name: str, words: str) -> bool:
    return is_named(name.lower(), words.lower())


def _is_database(columns: Collection[str], code: str) -> bool:
    return ".sql" in code and all("." in column for column in columns)


def words_in(tree: ast.AST) -> str:
    """The attributes and constants, among which the names of columns are. The prose of f-strings is left out."""
    nodes = list(ast.walk(tree))
    templates = (node for node in nodes if isinstance(node, ast.JoinedStr) and not _may_be_a_query(node))
    prose = {piece for template in templates for piece in template.values}
    constants = {str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in prose}
    return "\n".join(constants | {node.attr for node in nodes if isinstance(node, ast.Attribute)})


def _may_be_a_query(template: ast.JoinedStr) -> bool:
    text = "".join(str(piece.value) for piece in template.values if isinstance(piece, ast.Constant))
    return len(text.split()) < 4 or bool(re.search(r"(?i)[=<>]|\b(select|where|join)\b", text))


def count_changes(before: Columns, now: Columns) -> int:
    tables = before.keys() & now.keys()
    return sum(bool(_change(table, column, before[table], now[table])) for table in tables for column in before[table])


def is_named(column: str, words: str) -> bool:
    """Whether the code names the column, even within a query. A database's columns come as `table.column`."""
    spellings = {column, column.partition(".")[2] or column}
    return any(each in words and re.search(rf"(?<!\w){re.escape(each)}(?!\w)", words) for each in spellings)


def _columns_added(tree: ast.Module) -> set[str]:
    added: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(slice=ast.Constant(str(name)), ctx=ast.Store()):
                added.add(name)
            case ast.Call(ast.Attribute(attr="assign"), _, keywords):
                added.update(str(each.arg) for each in keywords)
    return added


def _is_used_whole(table: str, columns: Collection[str], tree: ast.Module) -> bool:
    """Unless every use of the table ends in picking columns by name, the code may reach any of them."""
    parents = parents_in(tree)
    names, has_result = [table], "result" in names_bound(tree)
    for name in names:
        for node in parents:
            if not (isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)):
                continue
            while _keeps_columns(node, parents):
                node = parents[node]
            match parents[node]:
                case ast.Assign([ast.Name(alias)]) if alias != "result":
                    names += [alias] * (alias not in names)
                case ast.Attribute(attr=attribute) if attribute in columns or attribute in _ABOUT_ROWS:
                    pass
                case ast.Attribute() as method if _picks_by_name(parents[method]):
                    pass
                case ast.Subscript(slice=key) if _names_columns(key):
                    pass
                case ast.Call(ast.Name("len")):
                    pass
                case ast.Call(ast.Name("print")) | ast.Expr() if has_result:
                    pass
                case _:
                    return True
    return False


def _keeps_columns(node: ast.AST, parents: Mapping[ast.AST, ast.AST]) -> bool:
    match parent := parents[node]:
        case ast.Attribute(attr=method):
            return method in _ROW_METHODS or _is_told(parents[parent])
        case ast.Call(func=function):
            return function is node or _is_told(parent) or getattr(function, "attr", "") in ("concat", "join")
        case ast.List():
            return getattr(getattr(parents[parent], "func", None), "attr", "") == "concat"
        case ast.Subscript(value, key):
            return value is node and not _names_columns(key)
    return False


def _is_told(call: ast.AST) -> bool:
    match call:
        case ast.Call(ast.Attribute(attr=method), arguments, keywords) if method in _TOLD_BY:
            return any(each.arg in _TOLD_BY[method] for each in keywords) or any(map(_names_columns, arguments[:1]))
    return False


def _picks_by_name(call: ast.AST) -> bool:
    match call:
        case ast.Call(ast.Attribute(attr="agg" | "aggregate"), [] | [ast.Dict()]):
            return True
        case ast.Call(ast.Attribute(attr="pivot" | "pivot_table" | "plot"), _, keywords):
            return any(each.arg in ("values", "y") for each in keywords)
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
    old, new = kind_of(before[column]), kind_of(now[column])
    return f"The column {column!r} of {table} held {old} and now holds {new}." if old and new and old != new else ""


def kind_of(dtype: str) -> str | None:
    """None for a type that may hold anything, such as object or category."""
    return next((kind for kind, start in _KINDS.items() if re.match(start, dtype, re.IGNORECASE)), None)
