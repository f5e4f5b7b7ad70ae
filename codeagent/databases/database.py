"""A database as a symbol. It stays on the host with its credentials, and code in a sandbox calls three methods."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import InputError, needs_extra
from codeagent.core.run import RunContext
from codeagent.core.text import clip, nearest_names
from codeagent.databases.catalog import Catalog, unquoted
from codeagent.databases.errors import NO_TABLE, UNREACHABLE, QueryError
from codeagent.databases.location import Location, locate
from codeagent.databases.session import Rules, Session

if TYPE_CHECKING:
    import pandas as pd
    import sqlalchemy as sa

T = TypeVar("T")

log = logging.getLogger("codeagent")

_SESSIONS = {"postgresql": "PostgresSession", "mysql": "MySqlSession", "sqlite": "SqliteSession"}
_SESSIONS |= {"duckdb": "DuckDbSession"}


class Database:
    """PostgreSQL, MySQL, MariaDB, SQLite or DuckDB, read-only whatever its user may do. Making one does not connect.

    `source` is a URL, `$NAME` for a variable that holds one, a SQLAlchemy engine, or a SQLite or DuckDB file.
    A query fails whole if it takes more than `seconds`, or gives more than `max_rows` or `max_mb`.
    `functions` names functions that queries may call although they are not known to be harmless.
    A URL may hold these four after its `?`.
    """

    __reading_methods__ = ("sql", "tables", "columns")

    def __init__(
        self,
        source: str | os.PathLike[str] | sa.URL | sa.Engine,
        *,
        seconds: float | None = None,
        max_rows: int | None = None,
        max_mb: int | None = None,
        functions: Iterable[str] | None = None,
    ) -> None:
        self._location: Location = locate(source)
        given = {"seconds": seconds, "max_rows": max_rows, "max_mb": max_mb, "functions": functions}
        self._rules = Rules.of(
            {**self._location.rules, **{key: each for key, each in given.items() if each is not None}}
        )
        self._catalog: Catalog | None = None
        self._session_class()  # A missing driver is reported now, and not to a model.

    @classmethod
    def of(cls, source: Any) -> Database:
        """Open whatever `is_database` accepts, and read its tables. Raises `InputError` if it cannot be reached."""
        database = source if isinstance(source, Database) else cls(source)
        database._read_catalog()
        return database

    @property
    def origin(self) -> str:
        """The variable, or else the URL without its password. `Database(origin)` finds the same database."""
        return self._location.origin

    @property
    def name(self) -> str:
        """The database's own name, or its file's."""
        return self._location.name

    @property
    def dialect(self) -> str:
        """One of postgresql, mysql (for MariaDB too), sqlite and duckdb."""
        return self._location.kind

    @property
    def column_types(self) -> dict[str, dict[str, str]]:
        """For each table, the type of each column. It holds no value."""
        return {
            unquoted(name): {unquoted(each.name): each.bare_type for each in table.columns}
            for name, table in self._read_catalog().tables.items()
        }

    def __repr__(self) -> str:
        return f"Database({self.origin!r})"

    def deciding_settings(self) -> dict[str, Any]:
        """What stands for it in the identity of a run, which is stored, and should outlast a change of password."""
        return {"origin": self.origin, "name": self.name}

    def sql(self, query: str, context: RunContext[Any] | None = None) -> pd.DataFrame:
        """Run one SELECT in the database."""
        from codeagent.databases.frames import frame_of

        return self._use(lambda session: frame_of(session.query(query), self._rules), self._rules, context)

    def tables(self, search: str = "") -> pd.DataFrame:
        """The tables and views, or those that match the words in `search`, best first."""
        import pandas as pd

        catalog = self._known_catalog()
        found = catalog.search(search) if search.strip() else catalog.tables.values()
        rows = [(table.name, table.kind, table.rows, table.comment) for table in found]
        return pd.DataFrame(rows, columns=["table", "kind", "about_rows", "comment"]).astype({"about_rows": "Int64"})

    def columns(self, table: str) -> str:
        """A table's columns with their types and comments, and its keys."""
        tables = self._known_catalog().tables
        found = tables.get(table) or next((tables[name] for name in tables if _same_name(name, table)), None)
        if found is None:
            nearest = ", ".join(nearest_names(table, tables, most=5, cutoff=0.5))
            hint = f" The nearest: {nearest}." if nearest else ""
            raise QueryError(NO_TABLE, f"There is no {clip(table, 100)!r}.{hint}")
        return found.describe(private=False, room=2**62, question="")

    def describe(self, name: str = "db", *, private: bool, room: int = 24_000, question: str = "") -> str:
        """What a model is told of the symbol `name`. `question` chooses among tables that do not fit in `room`."""
        catalog = self._read_catalog()
        head = (
            f'{name}: a read-only database ({catalog.dialect}). {name}.sql("SELECT ...") runs one query in that '
            "dialect and gives a pandas DataFrame. Filter, join and aggregate in SQL: a result of over "
            f"{self._rules.max_rows:,} rows is refused."
        )
        if self._location.kind != "sqlite":
            head += " Exact numbers come as Decimal, so use .astype(float) before statistics or charts."
        # A private model sees no output, so it could not read what these two give.
        more = f' Not all is shown: print {name}.tables("some words") to search, and {name}.columns("table") for one.'
        more *= not private
        text, is_all = catalog.describe(private=private, room=room - len(head + more) - 1, question=question)
        return f"{head}{'' if is_all else more}\n{text}"

    def _read_catalog(self) -> Catalog:
        """For the user, who may be told where the database is and why it cannot be reached."""
        try:
            return self._known_catalog(for_user=True)
        except QueryError as error:
            cause, url = error.detail or error.cause, self._location.url
            if url and not url.password and "password" in cause.lower():
                cause += ". That URL holds no password: give the whole URL, or env:NAME for a variable that holds it."
            raise InputError(f"Cannot read the database {self.origin}: {cause}") from None

    def _known_catalog(self, *, for_user: bool = False) -> Catalog:
        if self._catalog is None:
            rules = Rules(max(self._rules.seconds, Rules().seconds))
            self._catalog = self._use(lambda session: session.catalog(), rules, for_user=for_user)
        return self._catalog

    def _use(
        self,
        work: Callable[[Session], T],
        rules: Rules,
        context: RunContext[Any] | None = None,
        *,
        for_user: bool = False,
    ) -> T:
        session = None
        try:
            session = self._session_class()(self._location, rules)
            with session.watched(context.cancel if context else CancelSignal()):
                session.restrict()
                return work(session)
        except QueryError as error:
            failure = error
        except Exception as error:
            failure = session.explain(error) if session else QueryError(UNREACHABLE, str(getattr(error, "orig", error)))
        finally:
            with suppress(Exception):
                if session:
                    session.close()
        # Raised out here, the error has no link to the driver's, which may hold the connection and its password.
        if failure.cause != UNREACHABLE:
            raise QueryError(failure.cause, failure.detail)
        detail = self._location.without_secrets(" ".join(failure.detail.split()))
        if not for_user:  # It names the server and the user.
            log.warning("The database %s could not be reached: %s", self.origin, detail)
        raise QueryError(UNREACHABLE, detail if for_user else "")

    def _session_class(self) -> type[Session]:
        kind = self._location.kind
        with needs_extra("data", "A database"):
            import_module("codeagent.databases.frames")
        with needs_extra("data" if kind == "duckdb" else kind, f"A {kind} database"):
            found: type[Session] = getattr(import_module(f"codeagent.databases.{kind}"), _SESSIONS[kind])
        return found


def _same_name(known: str, given: str) -> bool:
    return unquoted(known).lower() == re.sub(r"^(public|main)\.", "", unquoted(given).lower())
