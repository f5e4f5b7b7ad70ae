"""A DuckDB file, opened read-only in an instance of its own that can reach no other file."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from functools import cache
from typing import Any

import duckdb

from codeagent.databases import errors
from codeagent.databases.catalog import Catalog, written
from codeagent.databases.errors import QueryError
from codeagent.databases.session import Row, Rows, Session, chunks_of
from codeagent.databases.statements import STANDARD, Statement
from codeagent_guest.queries import sql_name, sql_text

_SYNTAX = replace(STANDARD, starts=(*STANDARD.starts, "from", "pivot", "unpivot", "describe", "summarize"))
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["autoinstall_known_extensions", "autoload_known_extensions", "allow_persistent_secrets"], False),
    "python_enable_replacements": False,  # Or else a query could read this process's variables as tables.
    "memory_limit": "2GB",
    "max_temp_directory_size": "20GB",
}
# Other table functions read files, change settings, take pointers, or run a query that is hidden in a string.
_HARMLESS = {"range", "generate_series", "unnest", "repeat", "json_each", "json_tree", "summary", "pragma_table_info"}
_HARMLESS |= {"duckdb_tables", "duckdb_views", "duckdb_columns", "duckdb_constraints", "pg_timezone_names"}
_HARMLESS |= {"glob"}  # It is also an operator. As a function it can see no file.
_DTYPES = dict.fromkeys(["TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT"], "int64")
_DTYPES |= dict.fromkeys(["FLOAT", "DOUBLE"], "float64") | dict.fromkeys(["DATE", "TIMESTAMP"], "datetime64[us]")
_DTYPES |= {"BOOLEAN": "bool", "VARCHAR": "str", "TIMESTAMP_NS": "datetime64[ns]", "INTERVAL": "timedelta64[us]"}
_DTYPES |= {"TIMESTAMP WITH TIME ZONE": "datetime64[us, UTC]"}
_OURS = "WHERE database_name = current_database()"
_TABLES = f"""
    SELECT schema_name, table_name, 'table', estimated_size, comment FROM duckdb_tables() {_OURS}
    UNION ALL SELECT schema_name, view_name, 'view', NULL, comment FROM duckdb_views() {_OURS} AND NOT internal
"""
_COLUMNS = f"""
    SELECT schema_name, table_name, column_name, data_type, is_nullable, comment
    FROM duckdb_columns() {_OURS} ORDER BY column_index
"""
_KEYS = f"""
    SELECT schema_name, table_name, constraint_type, constraint_column_names, referenced_table, referenced_column_names
    FROM duckdb_constraints() {_OURS} AND constraint_type IN ('PRIMARY KEY', 'UNIQUE', 'FOREIGN KEY')
"""


class DuckDbSession(Session):
    def connect(self) -> Any:
        self._spill = tempfile.TemporaryDirectory(prefix="codeagent-duckdb-")
        connection = duckdb.connect(":memory:", config=_SETTINGS | {"temp_directory": self._spill.name})
        try:
            connection.execute(f"ATTACH {sql_text(str(self.location.file))} (TYPE duckdb, READ_ONLY)")
        except duckdb.Error:
            connection.close()
            self._spill.cleanup()
            raise
        return connection

    def restrict(self) -> None:
        ((name,),) = self.fetch("SELECT database_name FROM duckdb_databases() WHERE path IS NOT NULL")
        self.fetch(f"USE {sql_name(name)}")
        self.fetch("SET enable_progress_bar = false; SET enable_external_access = false; SET lock_configuration = true")

    def fetch(self, statement: str, *parameters: Any) -> list[Row]:
        return list(self.connection.execute(statement, parameters).fetchall())  # A cursor would be another session.

    def query(self, query: str) -> Rows:
        statement = Statement(query, _SYNTAX)
        for name in {statement[at].name.lower() for at in statement.calls()} & _table_functions() - _HARMLESS:
            raise QueryError(errors.NOT_ALLOWED, f"{name} may have an effect, or reveal more than the data.")
        # A PIVOT counts as several statements, since it first lists its columns.
        if [each.type.name for each in self.connection.extract_statements(statement.text)] not in (
            ["SELECT"],
            ["MULTI"],
        ):
            raise QueryError(errors.NOT_READ_ONLY)
        planned, text = self.connection.sql(statement.text), statement.text
        names, types = planned.columns, list(map(str, planned.types))
        if any(map(_is_moment, types)):
            text = f"SELECT {', '.join(_exact(f'#{at}', kind) for at, kind in enumerate(types, 1))} FROM ({text})"
        result = self.connection.execute(text)
        return Rows(names, [_DTYPES.get(kind) for kind in types], chunks_of(result))

    def catalog(self) -> Catalog:
        def name(schema: str, table: str) -> str:
            return f"{written(schema)}." * (schema != "main") + written(table)

        return Catalog(
            f"DuckDB {duckdb.__version__}",
            [(name(*row[:2]), *row[2:]) for row in self.fetch(_TABLES)],
            [(name(*row[:2]), written(row[2]), *row[3:]) for row in self.fetch(_COLUMNS)],
            [
                (
                    name(schema, table),
                    kind,
                    [*map(written, own)],
                    target and name(schema, target),
                    [*map(written, theirs)],
                )
                for schema, table, kind, own, target, theirs in self.fetch(_KEYS)
            ],
        )

    def explain(self, error: Exception) -> QueryError:
        return QueryError(errors.cause_in_duckdb(str(error)) or errors.FAILED, str(error))

    def close(self) -> None:
        with self._spill:
            self.connection.close()


def _is_moment(kind: str) -> bool:
    return kind.startswith(("DATE", "TIMESTAMP")) and not kind.endswith("]")


def _exact(column: str, kind: str) -> str:
    """Python's datetime would lose nanoseconds, and would make the year 9999 of infinity."""
    if not _is_moment(kind):
        return column
    value = column + "::VARCHAR" * (kind == "TIMESTAMP_NS")
    refusal = "A date is infinite. Filter with isfinite(), or cast the column to VARCHAR."
    return f"CASE WHEN isinf({column}) THEN error('{refusal}') ELSE {value} END"


@cache
def _table_functions() -> set[str]:
    with duckdb.connect(":memory:", config=_SETTINGS) as connection:
        listed = connection.execute("SELECT function_name FROM duckdb_functions() WHERE function_type = 'table'")
        return {name for (name,) in listed.fetchall()}
