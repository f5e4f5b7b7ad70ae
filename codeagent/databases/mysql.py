"""MySQL and MariaDB, through PyMySQL."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import groupby
from math import ceil

from pymysql.cursors import Cursor, SSCursor

from codeagent.databases import errors
from codeagent.databases.catalog import Catalog, written
from codeagent.databases.errors import QueryError
from codeagent.databases.mysql_names import ALLOWED_CALLS
from codeagent.databases.session import Row, Rows, Session, chunks_of
from codeagent.databases.statements import Statement, Syntax, quoted

_SYSTEM_SCHEMAS = ("mysql", "performance_schema", "sys")
_DTYPES = dict.fromkeys([1, 2, 3, 8, 9, 13], "int64") | dict.fromkeys([4, 5], "float64") | {11: "timedelta64[us]"}
_DTYPES |= dict.fromkeys([7, 10, 12], "datetime64[us]") | dict.fromkeys([15, 253, 254], "str")
_CAUSES = {
    1064: errors.BAD_SYNTAX,
    1146: errors.NO_TABLE,
    1054: errors.NO_COLUMN,
    1052: errors.AMBIGUOUS,
    **dict.fromkeys([1305, 1582, 1630], errors.NO_FUNCTION),
    **dict.fromkeys([1055, 1111, 1140], errors.BAD_GROUPING),
    **dict.fromkeys([1044, 1142, 1143, 1227], errors.NO_PERMISSION),
    **dict.fromkeys([1292, 1365, 1690], errors.BAD_VALUE),
    **dict.fromkeys([1927, 2006, 2013], errors.UNREACHABLE),
    1792: errors.NOT_READ_ONLY,
}
_ONE_BIT = (16, 1)  # Its type and length.
_BITS = {b"\0": 0, b"\1": 1, b"0": 0, b"1": 1}  # MariaDB gives a digit for an expression, such as MAX(flag).
_TIMED_OUT = (1969, 3024)
_CUT_SHORT = (1260, 1301, 1931)  # The server only warns when it cuts a GROUP_CONCAT, a long value or a recursion.

# Where the URL names no database, the user's databases are all listed.
_OURS = f"""(
    table_schema = database() OR database() IS NULL AND table_schema NOT IN {(*_SYSTEM_SCHEMAS, "information_schema")}
)"""
_TABLES = f"""
    SELECT table_schema, table_name, table_type LIKE '%VIEW', table_rows, table_comment
    FROM information_schema.tables WHERE {_OURS} AND table_type <> 'SEQUENCE'
"""
_COLUMNS = f"""
    SELECT table_schema, table_name, column_name, column_type, is_nullable = 'YES', column_comment
    FROM information_schema.columns WHERE {_OURS} ORDER BY ordinal_position
"""
_KEYS = f"""
    SELECT table_schema, table_name, constraint_name, referenced_table_schema, referenced_table_name, column_name,
        referenced_column_name
    FROM information_schema.key_column_usage WHERE {_OURS}
    ORDER BY 1, 2, constraint_name <> 'PRIMARY', 3, 5, ordinal_position
"""


class MySqlSession(Session):
    _cursor: SSCursor | None = None

    def restrict(self) -> None:
        connection, seconds = self.connection, self.rules.seconds
        connection.cursorclass = Cursor
        connection._read_timeout = seconds + 2  # For a server that has gone silent. It has no public setter.
        if connection.charset != "utf8mb4":  # In some other encodings, a quote can be half of a character.
            connection.set_character_set("utf8mb4")
        connection.rollback()
        # A read-only transaction alone would let DROP and TRUNCATE through, since they end it first.
        self.fetch("SET SESSION TRANSACTION READ ONLY")
        ((self._version, modes, self._schema),) = self.fetch("SELECT version(), @@sql_mode, database()")
        self._modes = modes.split(",")
        settings = f"max_execution_time = {ceil(seconds * 1000)}, cte_max_recursion_depth = {2**32 - 1}"
        if "MariaDB" in self._version:
            settings = f"max_statement_time = {seconds:f}, max_recursive_iterations = {2**32 - 1}"
        self.fetch(f"SET SESSION {settings}, sql_select_limit = {2**64 - 1}, group_concat_max_len = {2**24}")
        self.fetch("START TRANSACTION READ ONLY")

    def query(self, query: str) -> Rows:
        statement = Statement(query, self._syntax())
        self._check_names(statement)
        self._cursor = cursor = self.connection.cursor(SSCursor)
        cursor.execute(statement.text)
        columns = cursor.description
        chunks = self._whole(cursor)
        if flags := {at for at, each in enumerate(columns) if (each[1], each[3]) == _ONE_BIT}:
            chunks = ([_with_numbers(row, flags) for row in chunk] for chunk in chunks)
        return Rows([each[0] for each in columns], [_DTYPES.get(each[1]) for each in columns], chunks)

    def _whole(self, cursor: SSCursor) -> Iterator[Sequence[Row]]:
        yield from chunks_of(cursor)
        self._cursor = None
        for _, code, message in self.connection.show_warnings():
            if code in _CUT_SHORT:
                raise QueryError(errors.INCOMPLETE, message)

    def _syntax(self) -> Syntax:
        backslash, ansi = "NO_BACKSLASH_ESCAPES" not in self._modes, "ANSI_QUOTES" in self._modes
        texts = [quoted(mark, backslash=backslash) for mark in ("'" if ansi else "'\"")]
        names = [quoted("`"), *[quoted('"')] * ansi, *[r"\[(?:[^\]]|\]\])*+\]"] * ("MSSQL" in self._modes)]
        word = r"[A-Za-z_$\x80-\U0010ffff][A-Za-z_$0-9\x80-\U0010ffff]*+"
        return Syntax("|".join(texts), "|".join(names), r"(?:#|--(?![!-~\x80-\U0010ffff]))[^\n]*", word)

    def _check_names(self, statement: Statement) -> None:
        if self._schema in (*_SYSTEM_SCHEMAS, "information_schema"):
            raise QueryError(errors.NOT_ALLOWED, f"The URL names the system database {self._schema}.")
        for at, token in enumerate(statement.tokens):
            if token.key == "@@" or (token.name.lower() in _SYSTEM_SCHEMAS and statement[at + 1].key == "."):
                raise QueryError(errors.NOT_ALLOWED, f"{token.name or token.key} tells of the server, not of the data.")
            if token.key.startswith("$"):  # MySQL 9 may take it for the start of a quote, and MariaDB does not.
                raise QueryError(errors.BAD_SYNTAX, "Put a name that begins with $ between backticks.")
        for at in statement.calls():
            token, before = statement[at], statement[at - 1]
            is_built_in = token.key and (token.name in ALLOWED_CALLS or token.name.startswith(("st_", "json_")))
            is_alias = before.key in ("as", ")")  # As in `(SELECT 1) AS t (n)`.
            if not (token.name.lower() in self.rules.functions or is_alias or (is_built_in and before.key != ".")):
                raise QueryError(errors.NOT_ALLOWED, f"{token.name} is not among the functions known to only compute.")

    def catalog(self) -> Catalog:
        def name(schema: str, table: str) -> str:
            return ("" if schema == self._schema else f"{written(schema, '`')}.") + written(table, "`")

        tables = [
            (name(schema, table), *(("view", None, "") if is_view else ("table", rows or None, comment)))
            for schema, table, is_view, rows, comment in self.fetch(_TABLES)
        ]
        columns = [(name(*row[:2]), written(row[2], "`"), *row[3:]) for row in self.fetch(_COLUMNS)]
        keys: list[Row] = []
        for (schema, table, key, target_schema, target), group in groupby(self.fetch(_KEYS), lambda row: row[:5]):
            own, theirs = (
                [written(each, "`") for each in names if each] for names in list(zip(*group, strict=True))[5:]
            )
            kind = "FOREIGN KEY" if target else "PRIMARY KEY" if key == "PRIMARY" else "UNIQUE"
            keys.append((name(schema, table), kind, own, target and name(target_schema, target), theirs))
        product = "MariaDB" if "MariaDB" in self._version else "MySQL"
        return Catalog(f"{product} {'.'.join(self._version.split('.')[:2])}", tables, columns, keys)

    def explain(self, error: Exception) -> QueryError:
        code, message = error.args if len(error.args) == 2 else (0, error)
        return self.too_slow() if code in _TIMED_OUT else QueryError(_CAUSES.get(code, errors.FAILED), str(message))

    def interrupt(self) -> None:
        with closing(self.location.connect()) as other:
            other.query(f"KILL QUERY {self.connection.thread_id():d}")

    def close(self) -> None:
        with closing(self.connection):
            if self._cursor and self._cursor.description and self.connection.open:
                with suppress(Exception):  # The driver reads all the rows that are left, so the server has to stop.
                    self.interrupt()
                with suppress(Exception):
                    self._cursor.close()


def _with_numbers(row: Row, flags: set[int]) -> Row:
    """The driver gives a BIT(1) as bytes, of which a zero would count as true."""
    return tuple(_BITS.get(cell, cell) if at in flags else cell for at, cell in enumerate(row))
