"""The figures about a table's contents that a profile is made from."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import Any, Protocol

from codeagent.agents.code.columns import Columns, analysis_in, columns_of, kind_of, used_columns
from codeagent.core.jsonable import is_frame, library_of
from codeagent.databases import Database, QueryError
from codeagent.sandbox import Runtime, Sandbox

MOST_VALUES = 1000


class Unmeasured(Exception):
    """A query for a figure failed, as when it took too long."""


@dataclass(frozen=True, slots=True)
class Sizes:
    """The `mean` and `spread` of log10(abs(x)) over `count` numbers. A counter goes up by about one for each row."""

    count: int
    mean: float
    spread: float
    is_counter: bool = False


class Measured(Protocol):
    """A table that the code knows by `name`. `columns` are its columns' types, and the code may use the `used` ones."""

    name: str
    columns: Mapping[str, str]
    used: Sequence[str]
    ignores_case: bool

    @property
    def rows(self) -> int: ...

    def filled(self, column: str) -> int:
        """How many cells are neither missing nor blank."""

    def sizes(self, column: str) -> Sizes | None:
        """Of the numbers other than zero. None if there are none."""

    def values(self, column: str, like: Sequence[str | int] = (), *, as_part: bool = False) -> list[Any]:
        """Distinct values: those that are `like` one of these but for letter case and outer spaces, or else any few."""

    def repeats(self, columns: Sequence[str]) -> int:
        """How many rows repeat an earlier one in these columns. Rows that are empty in all of them do not count."""


@contextmanager
def measured(
    code: str, symbols: Mapping[str, Any], columns: Columns, runtime: Runtime, setup: str = ""
) -> Iterator[dict[str, Measured]]:
    """The tables that the code reads. `columns` are needed for large files, which are queried in a sandbox."""
    columns, (_, large) = {**columns, **columns_of(symbols)}, analysis_in(code)
    tables: dict[str, Measured] = {}
    with ExitStack() as stack:

        @cache
        def sandbox() -> Sandbox:
            opened = stack.enter_context(runtime.open({name: symbols[name] for name in large if name in symbols}))
            opened.run(setup)
            return opened

        def in_files(variable: str, query: str) -> Any:
            if error := (done := sandbox().run(f"{variable}.sql({query!r})")).error:
                raise Unmeasured(error.message)
            return done.value

        for symbol, used in used_columns(code, columns).items() if find_spec("pandas") else ():
            value, name = symbols.get(symbol), large[symbol].table if symbol in large else symbol
            if is_frame(value):
                tables[symbol] = _Frame(name, columns[symbol], used, value)
            elif isinstance(value, Database):
                for table, kinds in value.column_types.items():
                    if own := [column for column in kinds if f"{table}.{column}" in used]:
                        queried = _Queried(table, kinds, own, partial(_in_database, value), value.dialect)
                        tables[f"{symbol}.{table}"] = queried
            elif value is not None and symbol in large:
                tables[symbol] = _Queried(name, columns[symbol], used, partial(in_files, large[symbol].variable))
        yield tables


def _in_database(database: Database, query: str) -> Any:
    try:
        return database.sql(query)
    except QueryError as error:
        raise Unmeasured(error.cause) from None


def _is_counter(count: int, span: float) -> bool:
    return count > 2 and count - 1 <= span < 1.25 * count


def folded(value: object) -> str:
    return str(value).strip().lower()


class _Frame:
    ignores_case = False

    def __init__(self, name: str, columns: Mapping[str, str], used: Sequence[str], frame: Any) -> None:
        self.name = name
        self.columns = columns
        self.used = used
        self._frame = frame
        self._positions = {str(column): position for position, column in enumerate(frame.columns)}

    @property
    def rows(self) -> int:
        return len(self._frame)

    def filled(self, column: str) -> int:
        cells = self._cells(column)
        blank = cells.str.strip().eq("").sum() if kind_of(str(cells.dtype)) == "text" else 0
        return int(cells.count() - blank)

    def sizes(self, column: str) -> Sizes | None:
        import numpy as np

        if kind_of(self.columns[column]) != "numbers":
            return None
        numbers = self._cells(column).dropna().to_numpy(float)
        numbers = numbers[np.isfinite(numbers) & (numbers != 0)]
        if not (count := len(numbers)):
            return None
        logs = np.log10(np.abs(numbers))
        is_counter = _is_counter(count, np.ptp(numbers)) and not (numbers % 1).any()
        return Sizes(count, float(logs.mean()), float(logs.std()), bool(is_counter))

    def values(self, column: str, like: Sequence[str | int] = (), *, as_part: bool = False) -> list[Any]:
        cells = self._hashable(column).dropna().drop_duplicates()
        if like and kind_of(self.columns[column]) == "numbers":
            cells = cells[cells.isin([each for each in like if isinstance(each, int)])].astype("int64")
        elif like:
            texts, wanted = cells.astype(str).str.strip().str.lower(), list(map(folded, like))
            cells = cells[texts.str.contains("|".join(map(re.escape, wanted))) if as_part else texts.isin(wanted)]
        return list(cells.tolist() if like else cells.head(MOST_VALUES).tolist())

    def repeats(self, columns: Sequence[str]) -> int:
        import pandas as pd

        cells = pd.DataFrame({column: self._hashable(column).array for column in columns})
        return int(cells.dropna(how="all").duplicated().sum())

    def _cells(self, column: str) -> Any:
        position = self._positions[column]
        if library_of(self._frame) == "polars":
            return self._frame.to_series(position).to_pandas()
        return self._frame.iloc[:, position]

    def _hashable(self, column: str) -> Any:
        """Cells of any type may be lists or dicts."""
        cells = self._cells(column)
        is_plain = kind_of(str(cells.dtype)) or str(cells.dtype) == "category"
        return cells if is_plain else cells.astype(object).map(_as_key, na_action="ignore")


class _Queried:
    """A table in a database or in large files. The SQL is common to PostgreSQL, MySQL, SQLite and DuckDB."""

    def __init__(
        self, name: str, columns: Mapping[str, str], used: Sequence[str], sql: Callable[[str], Any], dialect: str = ""
    ) -> None:
        self.name = name
        self.columns = columns
        self.used = used
        self._sql = cache(sql)
        self._is_mysql = self.ignores_case = dialect == "mysql"
        self._table = ".".join(map(self._quoted, name.split(".")))

    @property
    def rows(self) -> int:
        return int(self._figures["", "rows"])

    def filled(self, column: str) -> int:
        return int(self._figures[column, "filled"])

    def sizes(self, column: str) -> Sizes | None:
        if not (count := int(self._figures.get((column, "count"), 0))):
            return None
        mean, square, span, fraction = (self._figures[column, each] for each in ("mean", "square", "span", "fraction"))
        spread = math.sqrt(max(square - mean**2, 0))
        return Sizes(count, mean / math.log(10), spread / math.log(10), _is_counter(count, span) and not fraction)

    def values(self, column: str, like: Sequence[str | int] = (), *, as_part: bool = False) -> list[Any]:
        is_numbers = kind_of(self.columns[column]) == "numbers"
        cell = self._quoted(column) if is_numbers else self._text(column)
        wanted = [f"LOWER(TRIM({self._literal(f'%{each}%' if as_part else str(each))}))" for each in like]
        if is_numbers and like:
            condition = f"{cell} IN ({', '.join(str(int(each)) for each in like)})"
        elif as_part:
            condition = " OR ".join(f"LOWER({cell}) LIKE {each}" for each in wanted)
        else:
            condition = f"LOWER(TRIM({cell})) IN ({', '.join(wanted)})" if like else f"{cell} IS NOT NULL"
        query = (
            f"SELECT DISTINCT {cell} AS cell FROM {self._table} WHERE {condition} LIMIT {MOST_VALUES + 9 * len(like)}"
        )
        cells = self._sql(query).iloc[:, 0].tolist()
        return [int(each) if is_numbers and like else each for each in cells]

    def repeats(self, columns: Sequence[str]) -> int:
        names = [self._quoted(each) if kind_of(self.columns[each]) else self._text(each) for each in columns]
        filled = " OR ".join(f"{name} IS NOT NULL" for name in names)
        groups = f"SELECT COUNT(*) AS n FROM {self._table} WHERE {filled} GROUP BY {', '.join(names)}"
        return int(self._sql(f"SELECT COALESCE(SUM(n - 1), 0) FROM ({groups}) AS counted").iloc[0, 0])

    @cached_property
    def _figures(self) -> dict[tuple[str, str], float]:
        """In one pass over the table."""
        wanted = {("", "rows"): "COUNT(*)"}
        for column in self.used:
            name, kind = self._quoted(column), kind_of(self.columns[column])
            filled = f"NULLIF(TRIM({self._text(column)}), '')" if kind == "text" else name
            wanted[column, "filled"] = f"COUNT({filled})"
            if kind == "numbers":
                real = f"CAST({name} AS {'DOUBLE' if self._is_mysql else 'DOUBLE PRECISION'})"
                number = f"(CASE WHEN ABS({real}) BETWEEN 1e-300 AND 1e300 THEN {real} END)"
                log = f"LN(ABS({number}))"
                figures = {"count": f"COUNT({number})", "mean": f"AVG({log})", "square": f"AVG({log} * {log})"}
                figures["span"] = f"MAX({number}) - MIN({number})"
                figures["fraction"] = f"MAX(ABS({number} - ROUND({number})))"
                wanted |= {(column, figure): f"COALESCE({each}, 0)" for figure, each in figures.items()}
        listed = ", ".join(f"{each} AS figure_{number}" for number, each in enumerate(wanted.values()))
        return dict(zip(wanted, map(float, self._sql(f"SELECT {listed} FROM {self._table}").iloc[0]), strict=True))

    def _quoted(self, name: str) -> str:
        mark = "`" if self._is_mysql else '"'
        return mark + name.replace(mark, mark * 2) + mark

    def _text(self, column: str) -> str:
        return f"CAST({self._quoted(column)} AS {'CHAR' if self._is_mysql else 'TEXT'})"

    def _literal(self, text: str) -> str:
        """What a backslash means depends on a server's settings, so a label that has one is never found."""
        return "'" + text.replace("\\", "").replace("'", "''") + "'"


def _as_key(cell: object) -> object:
    return cell if isinstance(cell, str | int | float) else repr(cell)
