"""Where a database is. This module alone reads credentials, and no text that it makes holds one."""

from __future__ import annotations

import os
import re
import sqlite3
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, unquote

from codeagent.core.errors import ConfigurationError, InputError, needs_extra

if TYPE_CHECKING:
    import sqlalchemy as sa

_KINDS = {"postgres": "postgresql", "mariadb": "mysql", "sqlite3": "sqlite"}
_DRIVERS = {"postgresql": ("psycopg", "psycopg2"), "mysql": ("pymysql",)}  # A URL is opened with the first.
_EXTRAS = {"postgresql": "postgres", "mysql": "mysql"}
_RULES = ("seconds", "max_rows", "max_mb", "functions")
_SMALLEST_FILE = 512
_SECONDS_TO_CONNECT = 10
_VARIABLE = re.compile(r"(?:\$|env:)([A-Za-z_]\w*)|\$\{(\w+)\}")
# Also what only looks like a database's address, so that it is refused here and is never quoted as a file's name.
_ADDRESS = re.compile(
    r"\s*(?:jdbc:)?(?!(?:https?|s?ftp|s3a?|gs|az|abfss?|hf|file)://)\w[\w+]+://"
    r"|\s*(?:jdbc|postgres(?:ql)?|mysql|mariadb)(?:\+\w+)?:|(?:.*[\s;])?(?:password|pwd)\s*="
    r"|[^\s/:]{2,}:\S+@\S+\s*$",
    re.IGNORECASE,
)
# The settings of a URL that choose a server or its data. Any other may be a secret, and is not recorded.
_PLAIN_SETTINGS = (
    *("host", "hostaddr", "port", "dbname", "user", "service", "unix_socket", "options", "target_session_attrs"),
    *("sslmode", "sslrootcert", "channel_binding", "ssl_ca", "ssl_verify_cert", "ssl_verify_identity", "charset"),
)
_FORMS = (
    "Give postgresql://USER:PASSWORD@HOST/NAME, mysql://USER:PASSWORD@HOST/NAME, sqlite:///FILE or duckdb:///FILE. "
    "Write any @ other than the one before the host as %40."
)


def is_database(source: object) -> bool:
    """Whether this is a database's URL, `$NAME` or `env:NAME` for a variable, an engine, or a SQLite or DuckDB file."""
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source)
        if os.path.exists(path := os.path.expanduser(text)):
            return bool(_kind_of_file(path))
        return bool(_VARIABLE.fullmatch(text) or _ADDRESS.match(text))
    return _is_engine(source) or _is_url(source) or isinstance(getattr(source, "_location", None), Location)


@dataclass(frozen=True)
class Location:
    """`origin` finds the database again, and holds no credential. `name` is the database's own."""

    kind: str
    origin: str
    name: str
    file: Path | None = None
    url: sa.URL | None = field(default=None, repr=False)
    engine: sa.Engine | None = field(default=None, repr=False)
    contents: bytes | None = field(default=None, repr=False)  # Those of a SQLite database in memory.
    rules: Mapping[str, str] = field(default_factory=dict)  # The settings in the URL that are meant for `Database`.

    def __reduce__(self) -> tuple[Any, ...]:
        if self.engine:  # Its URL alone might reach other data, without the engine's own arguments and hooks.
            raise TypeError("A Database that was given an engine cannot go to another process. Give it a URL.")
        return Location, (self.kind, self.origin, self.name, self.file, self.url, None, self.contents, self.rules)

    def connect(self) -> Any:
        """A new connection of the server's driver, which no pool will ever hand out again."""
        pool = self._engine.pool.recreate()  # It connects as the engine does, and holds none of the user's connections.
        connection = pool.connect()
        of_driver = connection.driver_connection
        connection.detach()
        return of_driver

    def without_secrets(self, text: str) -> str:
        if self.url:
            settings = (each for key, values in self.url.normalized_query.items() if "pass" in key for each in values)
            for secret in filter(None, [self.url.password, *settings]):
                for form in (secret, quote(secret, safe="")):
                    text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", "***", text)
        return text

    @cached_property
    def _engine(self) -> sa.Engine:
        import sqlalchemy as sa

        assert self.url
        if self.engine:
            return self.engine
        # For PyMySQL, a server that accepts the connection and then says nothing is a matter of reading.
        limits = ["connect_timeout", *["read_timeout"] * (self.kind == "mysql")]
        arguments: dict[str, Any] = {name: _SECONDS_TO_CONNECT for name in limits if name not in self.url.query}
        if self.kind == "mysql" and self.url.password:  # It would take text for Latin-1.
            arguments["password"] = self.url.password.encode()
        return sa.create_engine(self.url, poolclass=sa.NullPool, connect_args=arguments)


def locate(source: object) -> Location:
    if _is_engine(source):
        return _of_engine(source)
    if _is_url(source):
        return _of_text(source.render_as_string(hide_password=False))  # type: ignore[attr-defined]
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A {type(source).__name__} is no database. Give a URL, a file's path or a SQLAlchemy engine.")
    if os.path.exists(text := os.fspath(source)) or not (variable := _VARIABLE.fullmatch(text)):
        return _of_text(text)
    name = variable[1] or variable[2]
    if not os.environ.get(name):
        raise InputError(f"The environment variable {name} is not set. Set it to the database's URL.")
    return replace(_of_text(os.environ[name]), origin=f"${name}")


def _of_text(text: str) -> Location:
    if kind := _kind_of_file(os.path.expanduser(text)):
        return _of_file(kind, text)
    scheme, is_url, rest = text.strip().partition("://")
    kind = _kind(scheme)
    if is_url and kind in ("sqlite", "duckdb") and rest.startswith("/"):
        file, _, settings = rest[1:].partition("?")
        if not os.path.isfile(os.path.expanduser(file)):  # SQLAlchemy escapes spaces, and Windows' C:\ too.
            file = unquote(file)
        rules = {key: value for key, value in parse_qsl(settings) if key in _RULES}
        return replace(_of_file(kind, file.removeprefix("file:")), rules=rules)
    if not (is_url and kind in _DRIVERS):
        raise InputError(f"That is neither the URL of a database that can be read, nor a database's file. {_FORMS}")
    with needs_extra(_EXTRAS[kind], f"A {kind} database"):
        import sqlalchemy as sa

        __import__(driver := _DRIVERS[kind][0])
    url = None
    # With a second @, a piece of the password would be taken for the host or the database, and be shown.
    if re.sub(r"^[^:/]*:", "", rest).count("@") <= 1:
        with suppress(sa.exc.ArgumentError, ValueError):
            url = sa.make_url(f"{kind}+{driver}://{rest}")
    if url is None:
        raise InputError(f"The database's URL cannot be read. {_FORMS}")
    return _of_server(url)


def _of_server(url: sa.URL) -> Location:
    kind = _kind(url.drivername)
    settings = {key: value for key, value in url.query.items() if key in _PLAIN_SETTINGS}
    rules = {key: values[-1] for key, values in url.normalized_query.items() if key in _RULES}
    plain = type(url).create(kind, url.username, None, url.host, url.port, url.database, settings)
    return Location(kind, str(plain), url.database or kind, url=url.difference_update_query(_RULES), rules=rules)


def _of_file(kind: str, file: str) -> Location:
    path = Path(file).expanduser()
    if not os.path.isfile(path):
        raise InputError(f"There is no file {file!r}. An absolute path takes four slashes: {kind}:////data/FILE.")
    return Location(kind, f"{kind}:///{file}", path.stem, file=path.resolve())


def _of_engine(engine: Any) -> Location:
    url, kind = engine.url, _kind(engine.url.drivername)
    if kind == "sqlite" and not engine.dialect.is_async:
        with closing(engine.raw_connection()) as connection:
            sqlite: sqlite3.Connection = connection.driver_connection
            if file := sqlite.execute("PRAGMA database_list").fetchone()[2]:
                return _of_file(kind, file)
            if not sqlite.execute("PRAGMA page_count").fetchone()[0]:
                raise InputError("The SQLite database in memory is empty. Each thread has its own by default.")
            return Location(kind, "sqlite://", "memory", contents=sqlite.serialize())
    if kind not in _DRIVERS:
        return locate(url)
    if engine.dialect.is_async or engine.driver not in _DRIVERS[kind]:
        raise ConfigurationError(
            f"An engine with the driver {url.drivername} cannot be used. Give `engine.url`, or a synchronous engine "
            f"with the driver {' or '.join(_DRIVERS[kind])}."
        )
    return replace(_of_server(url), engine=engine)


def _kind(scheme: str) -> str:
    name = scheme.partition("+")[0].lower()
    return _KINDS.get(name, name)


def _kind_of_file(path: str) -> str:
    """SQLite looks for itself: to open and close a database's file would drop the locks that this process has on it."""
    if not os.path.isfile(path) or os.path.getsize(path) < _SMALLEST_FILE:
        return ""
    if path.endswith((".duckdb", ".ddb")):
        return "duckdb"
    try:
        with closing(sqlite3.connect(f"{Path(path).resolve().as_uri()}?mode=ro", timeout=0, uri=True)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_NOTADB":
            with open(path, "rb") as file:
                head = file.read(16)
            return "duckdb" if head[8:12] + head[15:] == b"DUCK\0" else ""
        return "sqlite" if os.access(path, os.R_OK) else ""
    return "sqlite"


def _is_engine(source: object) -> bool:
    return type(source).__name__ == "AsyncEngine" or _is_sqlalchemy(source, "Engine")


def _is_url(source: object) -> bool:
    return _is_sqlalchemy(source, "URL")


def _is_sqlalchemy(source: object, kind: str) -> bool:
    return isinstance(source, getattr(sys.modules.get("sqlalchemy"), kind, ()))
