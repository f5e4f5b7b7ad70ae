"""SQLite. It asks leave for each thing that a statement would do, so the query's text needs no check."""

from __future__ import annotations

import re
import sqlite3
import time
from contextlib import suppress
from itertools import groupby
from typing import Any

from codeagent.databases import errors
from codeagent.databases.catalog import Catalog, written
from codeagent.databases.errors import QueryError
from codeagent.databases.session import Row, Rows, Session, chunks_of
from codeagent.databases.statements import quoted
from codeagent_guest.queries import sql_name

_SECONDS_FOR_COUNTING = 1.0
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
_PRAGMAS = ("table_info", "table_xinfo", "table_list", "foreign_key_list", "index_list", "index_info", "data_version")
_UNSAFE_FUNCTIONS = ("load_extension", "fts3_tokenizer")
_QUOTED = re.compile(
    "|".join([f"({quoted(chr(34))})", quoted("'"), quoted("`"), r"\[[^\]]*+\]?|--[^\n]*|/\*.*?(?:\*/|$)"]), re.DOTALL
)
_CAUSES = {
    "no such table": errors.NO_TABLE,
    "no such column": errors.NO_COLUMN,
    "ambiguous": errors.AMBIGUOUS,
    "no such function": errors.NO_FUNCTION,
    "misuse of": errors.BAD_GROUPING,
    "too big": errors.TOO_LARGE,
    **dict.fromkeys(["syntax error", "incomplete input", "unrecognized token"], errors.BAD_SYNTAX),
    **dict.fromkeys(["authoriz", "readonly", "one statement", "may not be modified"], errors.NOT_READ_ONLY),
}


class SqliteSession(Session):
    def connect(self) -> Any:
        file, contents = self.location.file, self.location.contents
        address = f"{file.as_uri()}?mode=ro" if file else ":memory:"
        connection = sqlite3.connect(address, timeout=min(self.rules.seconds, 5), uri=True, isolation_level=None)
        if contents:
            connection.deserialize(contents)
        return connection

    def restrict(self) -> None:
        self.fetch("PRAGMA query_only = ON")
        self.connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        self.connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, min(self.rules.max_mb * 2**20, 2**31 - 1))

    def query(self, query: str) -> Rows:
        self.connection.set_authorizer(_authorize)
        self._check_quoted_names(query)
        cursor = self.connection.execute(query)
        if not cursor.description:
            raise QueryError(errors.NOT_READ_ONLY, "This is no query.")
        return Rows([each[0] for each in cursor.description], [None] * len(cursor.description), chunks_of(cursor))

    def _check_quoted_names(self, query: str) -> None:
        """SQLite takes a misspelled "name" for text, whose sum is 0. It never does so between backticks."""
        if (strict := _QUOTED.sub(_in_backticks, query)) != query:
            try:
                self.connection.execute(f"EXPLAIN {strict}")
            except sqlite3.Error as error:  # The query itself raises any other.
                if str(error).startswith("no such column"):
                    raise QueryError(errors.NO_COLUMN, f"{error}. If it is text, put it in single quotes.") from None

    def catalog(self) -> Catalog:
        tables: list[Row] = []
        columns: list[Row] = []
        keys: list[Row] = []
        deadline = time.monotonic() + min(_SECONDS_FOR_COUNTING, self.rules.seconds / 2)
        listed = "SELECT name, type FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        for table, kind in self.fetch(listed):
            with suppress(sqlite3.OperationalError):  # A view of a dropped table, or a table of a missing extension.
                facts = self.fetch(
                    'SELECT name, type, "notnull", pk FROM pragma_table_xinfo(?) WHERE hidden <> 1', table
                )
                name = written(table)
                columns += [(name, written(column), type, not required, "") for column, type, required, _ in facts]
                if primary := [written(each[0]) for each in sorted(facts, key=lambda each: each[3]) if each[3]]:
                    keys.append((name, "PRIMARY KEY", primary))
                keys += [(name, *key) for key in self._other_keys(table)]
                tables.append((name, kind, self._count(table, deadline) if kind == "table" else None, ""))
        return Catalog(f"SQLite {sqlite3.sqlite_version}", tables, columns, keys)

    def _other_keys(self, table: str) -> list[Row]:
        rows = self.fetch(
            """
            SELECT 'UNIQUE', list.name, NULL, info.name, NULL
            FROM pragma_index_list(?) AS list, pragma_index_info(list.name) AS info WHERE origin = 'u'
            UNION ALL SELECT 'FOREIGN KEY', id, "table", "from", "to" FROM pragma_foreign_key_list(?)
            """,
            *(table, table),
        )
        keys: list[Row] = []
        for (kind, _, target), group in groupby(rows, lambda row: row[:3]):
            own, theirs = ([written(each) for each in names if each] for names in list(zip(*group, strict=True))[3:])
            keys.append((kind, own, target and written(target), theirs))
        return keys

    def _count(self, table: str, deadline: float) -> int | None:
        """SQLite keeps no count, so the rows are counted for as long as that is quick."""
        self.connection.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        try:
            return int(self.fetch(f"SELECT count(1) FROM {sql_name(table)} WHERE 1")[0][0])
        except sqlite3.OperationalError:
            return None
        finally:
            self.connection.set_progress_handler(None, 0)

    def explain(self, error: Exception) -> QueryError:
        return QueryError(next((_CAUSES[each] for each in _CAUSES if each in str(error)), errors.FAILED), str(error))


def _in_backticks(found: re.Match[str]) -> str:
    return "`{}`".format(found[1][1:-1].replace('""', '"').replace("`", "``")) if found[1] else found[0]


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    is_allowed = (
        action in _READING
        or (action == sqlite3.SQLITE_FUNCTION and second not in _UNSAFE_FUNCTIONS)
        or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() in _PRAGMAS)
        # SQLite asks this as it sets up json_each and its like. The file is read-only all the same.
        or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
    )
    return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY
