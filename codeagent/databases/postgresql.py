"""PostgreSQL, through psycopg or an engine's psycopg2."""

from __future__ import annotations

import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice, repeat
from math import ceil
from typing import Any

from codeagent.databases import errors
from codeagent.databases.catalog import Catalog
from codeagent.databases.errors import QueryError
from codeagent.databases.session import FIRST_ROWS, ROWS_AT_ONCE, Row, Rows, Session, chunks_of
from codeagent.databases.statements import STANDARD, Statement

_ROWS_PER_TRIP = 50_000
_LONGEST_NAME = 63  # In bytes. The server ignores the rest of a name.
_DTYPES = {16: "bool"} | dict.fromkeys([20, 21, 23], "int64") | dict.fromkeys([700, 701], "float64")
_DTYPES |= dict.fromkeys([25, 1042, 1043], "str") | dict.fromkeys([1082, 1114], "datetime64[us]")
_DTYPES |= {1184: "datetime64[us, UTC]", 1186: "timedelta64[us]"}
_CAUSES = {
    "42601": errors.BAD_SYNTAX,
    "42P01": errors.NO_TABLE,
    "42703": errors.NO_COLUMN,
    "42702": errors.AMBIGUOUS,
    "42883": errors.NO_FUNCTION,
    "42803": errors.BAD_GROUPING,
    "42501": errors.NO_PERMISSION,
    "22": errors.BAD_VALUE,
    "25": errors.NOT_READ_ONLY,
    "08": errors.UNREACHABLE,
    "57P01": errors.UNREACHABLE,
}

# The server marks each function that can have an effect as volatile. These have none, or tell only of the schema.
_HARMLESS = re.compile(
    r"random(_normal)?|gen_random_uuid|uuidv[47]|array_(sample|shuffle)|clock_timestamp|timeofday|system|bernoulli"
    r"|pg_(typeof|input_is_valid|size_pretty|(column|table|indexes|(total_)?relation)_size|table_is_visible"
    r"|get_(viewdef|constraintdef|indexdef|expr)|class|namespace|attribute|attrdef|type|enum|constraint|index|indexes"
    r"|description|inherits|tables|views|matviews|timezone_names|stat_user_tables)"
)
# These are not volatile, but they show the server's settings, or run a query that is hidden in a string.
_REVEALING = re.compile(r"_?pg_.*|current_setting|txid_.*|.*_to_xml.*|crosstab\d?|connectby|xpath_table")

_SETTINGS = """
    SELECT set_config('statement_timeout', %s, true), set_config('standard_conforming_strings', 'on', true),
        set_config('cursor_tuple_fraction', '1', true),
        set_config('search_path', array_to_string(ARRAY(SELECT quote_ident(unnest(current_schemas(false)))), ','), true)
"""
# Under another role, row security and foreign tables would give other rows, so there the superuser stays one.
_LESSER_ROLE = """
    SELECT set_config('role', rolname, true) FROM pg_catalog.pg_roles
    WHERE rolname = 'pg_read_all_data' AND current_setting('is_superuser') = 'on'
        AND NOT EXISTS (SELECT FROM pg_catalog.pg_class WHERE relrowsecurity OR relkind = 'f')
"""
_NAMED = """
    SELECT proname::text, provolatile = 'v', pronargs > 0 AND pronargs - pronargdefaults <= 1, false
    FROM pg_catalog.pg_proc WHERE proname = ANY(%s::name[])
    UNION ALL SELECT relname::text, false, false, true
    FROM pg_catalog.pg_class WHERE relname = ANY(%s::name[]) AND relname ~ '^_?pg_'
        AND (relkind = 'v' OR relnamespace::regnamespace::text ~ '^pg_')
"""
_READABLE = """
    WITH readable AS (
        SELECT c.oid, c.oid::regclass::text AS name, relkind, reltuples
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition AND nspname !~ '^(pg_|information_schema$)'
            AND has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT')
    )
"""
_TABLES = """
    SELECT name, CASE WHEN relkind IN ('v', 'm') THEN 'view' ELSE 'table' END, (
        SELECT nullif(sum(CASE WHEN reltuples > 0 THEN reltuples ELSE pg_stat_get_live_tuples(oid) END), 0)::bigint
        FROM pg_class WHERE relkind <> 'p'
            AND oid = ANY(readable.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(readable.oid)))
    ), obj_description(oid, 'pg_class') FROM readable
"""
_COLUMNS = """
    SELECT name, quote_ident(attname), coalesce(
        'enum(' || (
            SELECT string_agg(quote_literal(enumlabel), ',' ORDER BY enumsortorder)
            FROM pg_enum WHERE enumtypid = atttypid
        ) || ')', format_type(atttypid, atttypmod)
    ), NOT attnotnull, col_description(oid, attnum)
    FROM readable JOIN pg_attribute ON attrelid = oid
    WHERE attnum > 0 AND NOT attisdropped AND has_column_privilege(oid, attnum, 'SELECT') ORDER BY oid, attnum
"""
_KEY_COLUMNS = """ARRAY(
    SELECT quote_ident(attname) FROM unnest({}) WITH ORDINALITY AS listed (number, place)
    JOIN pg_attribute ON attrelid = {} AND attnum = number ORDER BY place
)"""
_KEYS = f"""
    SELECT name, CASE contype WHEN 'p' THEN 'PRIMARY KEY' WHEN 'u' THEN 'UNIQUE' ELSE 'FOREIGN KEY' END,
        {_KEY_COLUMNS.format("conkey", "conrelid")}, nullif(confrelid, 0)::regclass::text,
        {_KEY_COLUMNS.format("confkey", "confrelid")}
    FROM readable JOIN pg_constraint ON conrelid = readable.oid
    WHERE contype IN ('p', 'u', 'f') AND conparentid = 0 ORDER BY contype = 'p' DESC, conname
"""


class PostgresSession(Session):
    def connect(self) -> Any:
        connection = self.location.connect()
        self._is_psycopg2 = not hasattr(connection, "pgconn")
        self._socket = socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)
        return connection

    def restrict(self) -> None:
        self.connection.commit()  # What an engine's own hooks have set, such as a search path, is to stay.
        self.connection.autocommit = False
        if self._is_psycopg2:
            self.connection.set_client_encoding("UTF8")
            self.connection.cursor_factory = None
        else:
            from psycopg.rows import tuple_row
            from psycopg.types.string import TextLoader

            self.connection.row_factory = tuple_row
            self.connection.adapters.register_loader("uuid", TextLoader)
        self.fetch("SET TRANSACTION READ ONLY; SET LOCAL client_encoding = 'UTF8'")
        self.fetch(_SETTINGS, str(ceil(self.rules.seconds * 1000)))

    def query(self, query: str) -> Rows:
        statement = Statement(query, STANDARD)
        self._check_names(statement)
        self.fetch(_LESSER_ROLE)
        # A named cursor takes nothing but one query that reads.
        self._cursor = cursor = self.connection.cursor("result")
        cursor.execute(statement.text)
        chunks = chunks_of(cursor, 1000) if self._is_psycopg2 else self._streamed()
        first = next(chunks, ())  # psycopg2 knows the columns only now.
        columns = cursor.description or ()
        dtypes = [_DTYPES.get(each.type_code) for each in columns]
        return Rows([each.name for each in columns], dtypes, chain([first], chunks))

    def _streamed(self) -> Iterator[Sequence[Row]]:
        """Many rows to a round trip, of which the driver holds only a few at a time."""
        from psycopg import capabilities

        size = ROWS_AT_ONCE if capabilities.has_stream_chunked() else 1
        for wanted in chain(FIRST_ROWS, repeat(_ROWS_PER_TRIP)):
            self._stream = self.connection.cursor().stream(f"FETCH {wanted} FROM result", size=size)
            while chunk := list(islice(self._stream, ROWS_AT_ONCE)):
                wanted -= len(chunk)
                yield chunk
            if wanted:
                return

    def _check_names(self, statement: Statement) -> None:
        known = [token.name.encode()[:_LONGEST_NAME].decode(errors="ignore") for token in statement.tokens]
        called = {known[at] for at in statement.calls()}
        # PostgreSQL also takes `value.f` for `f(value)`.
        dotted = {name for at, name in enumerate(known) if statement[at - 1].key == "."}
        names = sorted(set(known))
        for name, is_volatile, takes_one, is_table in self.fetch(_NAMED, names, names):
            is_used = is_table or name in called or (takes_one and name in dotted)
            is_allowed = _HARMLESS.fullmatch(name) or name.lower() in self.rules.functions
            if is_used and not is_allowed and (is_volatile or _REVEALING.fullmatch(name)):
                raise QueryError(errors.NOT_ALLOWED, f"{name} may have an effect, or reveal more than the data.")

    def catalog(self) -> Catalog:
        ((version, zone),) = self.fetch("SELECT current_setting('server_version'), current_setting('TimeZone')")
        self.fetch("SET LOCAL jit = off")  # Compiling these queries would take far longer than running them.
        dialect = f"PostgreSQL {re.split('[. ]', version)[0]}, time zone {zone}"
        return Catalog(dialect, *(self.fetch(_READABLE + query) for query in (_TABLES, _COLUMNS, _KEYS)))

    def explain(self, error: Exception) -> QueryError:
        facts = getattr(error, "diag", None)
        if not (facts and (code := facts.sqlstate)):
            cause = errors.UNREACHABLE if self.connection.closed else errors.BAD_VALUE
            return QueryError(cause, str(error))
        if code == "57014" and "timeout" in facts.message_primary:
            return self.too_slow()
        said = " ".join(filter(None, [f"{facts.message_primary}.", facts.message_detail, facts.message_hint]))
        return QueryError(_CAUSES.get(code) or _CAUSES.get(code[:2], errors.FAILED), said)

    def interrupt(self) -> None:
        with suppress(Exception):
            self.connection.cancel() if self._is_psycopg2 else self.connection.cancel_safe(timeout=2)
        self._socket.shutdown(socket.SHUT_RDWR)  # A server that has gone silent would keep the query waiting.

    def close(self) -> None:
        with closing(self._socket), closing(self.connection):
            for name in ("_stream", "_cursor"):
                with suppress(Exception):
                    getattr(self, name).close()
