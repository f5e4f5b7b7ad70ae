"""Connections, and all that differs between SQLite and PostgreSQL. SQLite may be 3.34, which has no RETURNING."""

from __future__ import annotations

import os
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, OperationalError, SQLAlchemyError

from codeagent.core.errors import ConfigurationError, StoreError, needs_extra
from codeagent.core.run import new_id
from codeagent.store.tables import REVISION, VERSION_TABLE, memory_scopes, scope_key

T = TypeVar("T")

BUSY_SECONDS = 30
CONNECT_SECONDS = 10
SILENT_SECONDS = 60  # A PostgreSQL that says nothing for this long is taken to be gone.
POOL_SIZE = 10
_MIGRATION_LOCK_ID = 0x636F6465
_SQLITE_PRAGMAS = ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON")

_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_setup_lock = threading.RLock()  # Guards `_databases`, and Alembic, whose state is global.


def parse_url(url: str | os.PathLike[str]) -> sa.URL:
    """A bare path is a SQLite file. No error repeats the text, which may hold a password."""
    text = os.fspath(url)
    try:
        parsed = sa.make_url(text) if re.search(r":/|password=", text) else sa.URL.create("sqlite", database=text)
    except (ArgumentError, ValueError):
        parsed = sa.URL.create("unreadable")
    if parsed.get_backend_name() == "sqlite" and text:
        file = parsed.database or ":memory:"
        return sa.URL.create("sqlite", database=file if file == ":memory:" else str(Path(file).expanduser().resolve()))
    if parsed.get_backend_name() in ("postgres", "postgresql") and "@" not in f"{parsed.host}{parsed.database}":
        return parsed.set(drivername="postgresql+psycopg")
    raise ConfigurationError(
        "The store's URL cannot be used. Give a file's path, sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME, "
        "with any @ in the password written as %40."
    )


class Database:
    """Connects at first use, and then brings the tables up to date."""

    def __init__(self, url: sa.URL) -> None:
        self.url = url
        self.is_sqlite = url.drivername == "sqlite"
        self.in_memory = self.is_sqlite and url.database == ":memory:"
        shown = sa.URL.create("postgresql", url.username, None, url.host, url.port, url.database)
        self.name = str(url.database if self.is_sqlite else shown)
        self.insert = sqlite.insert if self.is_sqlite else postgresql.insert
        # The database's clock, because those of several hosts differ.
        self.now = sa.literal_column(
            "((julianday('now') - 2440587.5) * 86400)" if self.is_sqlite else "date_part('epoch', clock_timestamp())",
            sa.Double,
        )
        self._engine = _sqlite_engine(url) if self.is_sqlite else _postgres_engine(url)
        # SQLite has one writer at a time, so threads queue here for one connection and do not poll its lock.
        self._turn: AbstractContextManager[Any] = threading.RLock() if self.is_sqlite else nullcontext()
        self._sqlite: sqlite3.Connection | None = None
        self._is_current = False
        with _setup_lock:
            _databases.add(self)
        weakref.finalize(self, self._engine.dispose)

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """Each statement commits by itself."""
        try:
            if not self._is_current:
                self._migrate()
            with self._turn, self._engine.connect() as connection:
                yield connection
        except (SQLAlchemyError, OSError) as error:
            raise self._failure(error) from None

    def rows(self, query: sa.Executable, values: Mapping[str, Any] | None = None) -> Sequence[sa.Row[Any]]:
        with self.connect() as connection:
            return connection.execute(query, values).all()

    def first(self, query: sa.Executable) -> sa.Row[Any] | None:
        return next(iter(self.rows(query)), None)

    def scalar(self, query: sa.Select[T]) -> T | None:
        with self.connect() as connection:
            return connection.scalar(query)

    def change(self, statement: sa.Insert | sa.Update) -> bool:
        """False if it changed no row."""
        with self.connect() as connection:
            return connection.execute(statement.execution_options(preserve_rowcount=True)).rowcount > 0

    def change_rows(self, changes: Sequence[tuple[sa.Insert | sa.Update, Mapping[str, Any]]]) -> bool:
        """Make the changes in one commit. False if one of them found no row to change."""
        if not self.is_sqlite:
            with self.transaction() if len(changes) > 1 else self.connect() as connection:
                return all(connection.execute(*each).rowcount for each in changes)
        # Every step of a run comes here, and SQLAlchemy would take longer over one than SQLite does.
        with self._turn:
            if self._sqlite is None:
                with self.connect() as connection:
                    self._sqlite = connection.connection.driver_connection
            assert self._sqlite
            try:
                with self._sqlite as driver:  # Commits, or after an error rolls back.
                    if len(changes) > 1:
                        driver.execute("BEGIN IMMEDIATE")
                    return all(driver.execute(_sqlite_text(change), values).rowcount for change, values in changes)
            except sqlite3.Error as error:
                self._sqlite = None
                raise self._failure(error) from None

    def _failure(self, error: Exception) -> StoreError:
        cause = str(getattr(error, "orig", None) or error).strip()
        is_passing = isinstance(error, OperationalError | sqlite3.OperationalError)
        return StoreError(f"The store {self.name} failed: {cause}", retryable=is_passing)

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        with self.connect() as connection, self._atomically(connection):
            yield connection

    @contextmanager
    def changing(self, scope: str | None) -> Iterator[sa.Connection]:
        """A transaction in which nobody else changes the scope's memories, graph, lessons or prompts."""
        new = self.insert(memory_scopes).values(scope=scope_key(scope), erasure=new_id())
        lock = new.on_conflict_do_update(index_elements=["scope"], set_={"erasure": memory_scopes.c.erasure})
        with self.transaction() as connection:
            connection.execute(lock)
            yield connection

    def erase(self, *statements: sa.Delete | sa.Update) -> bool:
        """False if there was nothing to delete. SQLite's log keeps old pages readable until it is emptied."""
        with self.transaction() as connection:
            counts = [(each, connection.execute(each).rowcount) for each in statements]
        found = any(count > 0 for each, count in counts if each.is_delete)
        deadline = time.monotonic() + BUSY_SECONDS
        while self.is_sqlite and not self._empty_log():
            if time.monotonic() > deadline:
                raise StoreError(
                    f"It is deleted, but stays readable in {self.name}-wal, because another program has been reading "
                    f"the store for {BUSY_SECONDS} s. Delete it again when that has ended.",
                    retryable=True,
                )
            time.sleep(0.05)
        return found

    def _empty_log(self) -> bool:
        """SQLite shuts out all writers while it waits for a reader, so it may wait only briefly."""
        with self.connect() as connection:
            connection.exec_driver_sql("PRAGMA busy_timeout=50")
            try:
                return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout={BUSY_SECONDS * 1000}")

    def close(self) -> None:
        if not self.in_memory:
            with self._turn:
                self._sqlite = None
                self._engine.dispose()

    @contextmanager
    def _atomically(self, connection: sa.Connection) -> Iterator[None]:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else "BEGIN")
        yield  # After an error, closing the connection rolls back.
        connection.exec_driver_sql("COMMIT")

    def _migrate(self) -> None:
        with _setup_lock, self._turn, self._engine.connect() as connection:
            if _revision(connection) != REVISION:
                with self._atomically(connection):
                    if not self.is_sqlite:
                        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK_ID)))
                    self._upgrade(connection)
            self._is_current = True

    def _upgrade(self, connection: sa.Connection) -> None:
        with needs_extra("store", "A Store"):
            from alembic import command
            from alembic.config import Config
        if int(found := _revision(connection) or 0) > int(REVISION):
            raise StoreError(
                f"The store {self.name} has format {found}, and this codeagent reads up to format {REVISION}. "
                "Upgrade codeagent."
            )
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
        command.upgrade(config, "head")


@cache
def _sqlite_text(statement: sa.Insert | sa.Update) -> str:
    return str(statement.compile(dialect=sqlite.dialect(paramstyle="named")))


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(sa.select(sa.column("version_num", sa.Text)).select_from(sa.table(VERSION_TABLE)))


def _postgres_engine(url: sa.URL) -> sa.Engine:
    with needs_extra("postgres", "A Store on PostgreSQL"):
        engine = sa.create_engine(
            url.set(query={"connect_timeout": str(CONNECT_SECONDS), **url.query}),
            isolation_level="AUTOCOMMIT",
            # Behind PgBouncer, a prepared statement is on another connection.
            connect_args={"prepare_threshold": None},
            hide_parameters=True,
            pool_pre_ping=True,
            pool_size=POOL_SIZE,
            max_overflow=0,
        )
        import psycopg

    class Impatient(psycopg.Connection[Any]):
        """TCP notices only a peer that is gone, and not a server or a proxy that has stopped answering."""

        def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
            try:
                return super().wait(gen, interval, timeout or SILENT_SECONDS)
            except psycopg.errors._WaitTimeout:  # It has no public name.
                if timeout:
                    raise
                self.close()
                raise psycopg.OperationalError(f"it gave no answer in {SILENT_SECONDS} s") from None

    sa.event.listen(engine, "do_connect", lambda _dialect, _record, args, options: Impatient.connect(*args, **options))
    return engine


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    return sa.create_engine(
        url,
        creator=lambda: _open_sqlite(url.database or ""),
        isolation_level="AUTOCOMMIT",
        hide_parameters=True,
        poolclass=sa.StaticPool,
    )


def _open_sqlite(path: str) -> sqlite3.Connection:
    if path != ":memory:":
        # Exclusive, because closing a descriptor of a file that is in use would drop SQLite's locks on it.
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    connection = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.executescript("".join(f"PRAGMA {each};" for each in _SQLITE_PRAGMAS))
            return connection
        except sqlite3.Error as error:
            # SQLite does not wait for the lock when two processes switch a new file to WAL together.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                connection.close()
                raise
            time.sleep(0.01)


def _before_fork() -> None:
    """A child that inherits an open SQLite file believes that it holds the parent's locks, and can corrupt it."""
    _setup_lock.acquire()
    for database in _databases:
        database._turn.__enter__()
        if database.is_sqlite:
            database.close()


def _after_fork(*, in_child: bool) -> None:
    for database in _databases:
        if in_child and not database.is_sqlite:
            database._engine.dispose(close=False)
        database._turn.__exit__(None, None, None)
    _setup_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
