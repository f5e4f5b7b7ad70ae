"""What each kind of database has to provide, and the watch that stops a query from outside."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple

from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ConfigurationError
from codeagent.databases.catalog import Catalog
from codeagent.databases.errors import CANCELLED, TOO_SLOW, QueryError
from codeagent.databases.location import Location

# The size of rows is known only once they have come, so few are taken at once, and at first fewer still.
ROWS_AT_ONCE = 64
FIRST_ROWS = (1, 4, 16)

Row = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Rules:
    seconds: float = 60
    max_rows: int = 1_000_000
    max_mb: int = 512
    functions: frozenset[str] = frozenset()

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Rules:
        """Each value may be text, as it is in a URL."""
        rules: dict[str, Any] = {}
        for name, value in given.items():
            if name == "functions":
                rules[name] = frozenset(map(str.lower, value.split(",") if isinstance(value, str) else value))
                continue
            most = 2_000_000 if name == "seconds" else 2**62  # PostgreSQL counts milliseconds in 31 bits.
            with suppress(ValueError, OverflowError):
                rules[name] = float(str(value)) if name == "seconds" else int(float(str(value)))
            if not 0 < rules.get(name, 0) <= most:
                raise ConfigurationError(f"A database's {name}={value!r} must be a positive number, at most {most:,}.")
        return cls(**rules)


class Rows(NamedTuple):
    """A result as it arrives. `dtypes` has pandas' type for each column where the database's type settles it."""

    names: Sequence[str]
    dtypes: Sequence[str | None]
    chunks: Iterator[Sequence[Row]]


class Session(ABC):
    """A connection that serves one query and is then closed, so that no lock, setting or variable outlives it."""

    def __init__(self, location: Location, rules: Rules) -> None:
        self.location = location
        self.rules = rules
        self.connection = self.connect()

    def connect(self) -> Any:
        return self.location.connect()

    @abstractmethod
    def restrict(self) -> None:
        """Make the connection read-only, before anything else is sent."""

    @abstractmethod
    def query(self, query: str) -> Rows:
        """Check a query that is not trusted, and run it."""

    @abstractmethod
    def catalog(self) -> Catalog: ...

    @abstractmethod
    def explain(self, error: Exception) -> QueryError:
        """The driver's error, with its cause."""

    def interrupt(self) -> None:
        """Stop the work in the database. Another thread may call this."""
        self.connection.interrupt()

    def close(self) -> None:
        self.connection.close()

    def fetch(self, statement: str, *parameters: Any) -> list[Row]:
        """Run a statement of our own."""
        cursor = self.connection.cursor()
        cursor.execute(statement, *[parameters] * bool(parameters))
        return list(cursor.fetchall()) if cursor.description else []

    @contextmanager
    def watched(self, cancel: CancelSignal) -> Iterator[None]:
        """Interrupt the block at the time limit or on `cancel`. What it then gives may be partial, and is refused."""
        ended: Future[None] = Future()
        stops: list[QueryError] = []

        def watch() -> None:
            cancel.wait(self.rules.seconds, or_until=ended)
            while not ended.done():  # An interrupt that falls between two statements stops neither.
                stops.append(QueryError(CANCELLED) if cancel.is_set() else self.too_slow())
                with suppress(Exception):
                    self.interrupt()
                CancelSignal().wait(0.2, or_until=ended)

        watcher = threading.Thread(target=watch, name="codeagent-query-watch", daemon=True)
        watcher.start()
        try:
            yield
        except Exception:
            if not stops:
                raise
        except KeyboardInterrupt:
            with suppress(Exception):
                self.interrupt()
            raise
        finally:
            ended.set_result(None)
            watcher.join(3)  # It may be waiting for a server that has gone silent.
        if stops:
            raise stops[0]

    def too_slow(self) -> QueryError:
        return QueryError(TOO_SLOW, f"The limit is {self.rules.seconds:g} s.")


def chunks_of(cursor: Any, rows: int = ROWS_AT_ONCE) -> Iterator[Sequence[Row]]:
    for count in chain(FIRST_ROWS, repeat(rows)):
        if not (chunk := cursor.fetchmany(count)):
            return
        yield chunk
