"""What a session needs of a language's engine, and the host's data in the few shapes that every language has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from datetime import date, datetime
from enum import Enum
from typing import Any

from codeagent_guest.descriptions import CodeError
from codeagent_guest.symbols import CallHost
from codeagent_guest.wire.types import UNUSABLE, PartialRecord, Record

# Where steps were joined into one script. Each then runs as it did alone. It is a comment in both languages.
NEXT_STEP = "\n\n/* The next step. */\n"


class Engine(ABC):
    def __init__(self, call_host: CallHost) -> None:
        self.call_host = call_host
        self._zones: set[str] = set()

    @abstractmethod
    def define(self, name: str, value: Any) -> None:
        """Raises `ValueError` or `TypeError` for a value that the language cannot hold exactly."""

    @abstractmethod
    def offer(self, function: str, result_type: str) -> None:
        """Let the code call a host function."""

    @abstractmethod
    def step(self, code: str, variable: str | None, wants_preview: bool) -> tuple[Any, bool, str]:
        """The value, whether it is the answer that `variable` asks for, and the preview. Raises `CodeError`."""

    @abstractmethod
    def use_zone(self, zone: str) -> None:
        """Count days and hours in this time zone, which is a name or an offset such as UTC+09:00."""

    def variables(self) -> dict[str, Any]:
        """For a fingerprint, which finds DuckDB's tables by itself."""
        return {}

    def seed(self) -> None:  # noqa: B027
        """Take up the state of Python's `random`."""

    def add(self, data: dict[str, Any], functions: dict[str, str]) -> None:
        for name, value in data.items():
            try:
                self.define(name, self._prepared(value))
            except (ValueError, TypeError) as error:
                raise CodeError(UNUSABLE, f"The symbol {name!r} cannot be used in this language: {error}.") from None
        for name, result_type in functions.items():
            self.offer(name, result_type)

    def _prepared(self, value: Any) -> Any:
        """Both languages keep only the instant of a time, so its day and hour come from the session's one zone."""
        zones = _zones_in(value)
        self._zones |= zones
        if len(self._zones) > 1:
            raise ValueError("the tables have times in several time zones. Convert them to one")
        for zone in zones:
            self.use_zone(zone)
        return value

    def run(self, code: str, variable: str | None, wants_preview: bool) -> tuple[Any, bool, str]:
        *earlier, last = code.split(NEXT_STEP)
        lines_before = 0
        for piece in earlier:
            self.step("\n" * lines_before + piece, None, True)
            lines_before += (piece + NEXT_STEP).count("\n")
        return self.step("\n" * lines_before + last, variable, wants_preview)


def _zones_in(value: Any) -> set[str]:
    if type(value).__name__ in ("DataFrame", "Series"):
        table = tidied(value)
        zones = {getattr(kind, "tz", None) or getattr(kind, "time_zone", None) for kind in table.dtypes}
        return {str(zone) for zone in zones if zone}.union(*map(_zones_in, loose_times(table)))
    rows = map(simplified, value) if isinstance(value, list | tuple) else ()
    cells = (cell for row in rows for cell in (row.values() if isinstance(row, dict) else [row]))
    return {str(cell.tzinfo) for cell in cells if isinstance(cell, datetime) and cell.tzinfo}


def loose_times(table: Any) -> list[list[Any]]:
    """The cells of each column in which pandas keeps times as objects, as it does if their offsets differ."""
    columns = (each.dropna() for _, each in table.items() if each.dtype == object) if hasattr(table, "iloc") else ()
    return [column.tolist() for column in columns if len(column) and isinstance(column.iat[0], date)]


def is_table(value: Any) -> bool:
    return type(value).__name__ == "DataFrame"


def tidied(table: Any) -> Any:
    """A table or a Series, with its labels as columns, and its column names, periods and intervals as texts."""
    if not hasattr(table, "iloc"):
        return table if is_table(table) else table.rename("value").to_frame()
    index = table.index
    # As the host describes it: a Series without a name was built from labels, such as years.
    is_built = table.ndim == 1 and table.name is None and index.tolist() != list(range(len(index)))
    table = table if is_table(table) else table.to_frame("value")
    if is_built or index.dtype.kind not in "iu" or index.name is not None:
        table = table.reset_index(allow_duplicates=True)
    table = table.rename(columns=str).reset_index(drop=True)
    table.columns = list(map(str, table.columns))  # With several levels, each name is a tuple.
    is_repeated = table.columns.duplicated()
    table, repeats = table.loc[:, ~is_repeated], table.loc[:, is_repeated]
    if not all(column.equals(table[name]) for name, column in repeats.items()):  # An index may copy a column.
        raise ValueError("two of its columns, or a column and the index, have the same name. Rename one")
    for name, column in table.items():  # Arrow would give a period as its ordinal.
        if getattr(column.dtype, "categories", column).dtype.name.startswith(("period", "interval")):
            table[name] = column.map(str, na_action="ignore")
    return table


def ordered_labels(table: Any) -> dict[str, list[str]]:
    """The labels of each ordered category of texts, from the lowest. As plain texts, they would sort by letter."""
    table, orders = tidied(table), {}
    for name, kind in zip(table.columns, table.dtypes, strict=True):
        if getattr(kind, "ordered", False) or type(kind).__name__ == "Enum":
            labels = list(kind.categories)
            if all(isinstance(each, str) for each in labels):
                orders[name] = labels
            elif not kind.categories.is_monotonic_increasing:
                raise ValueError("an ordered category that is not of texts would lose its order. Make its labels texts")
    return orders


def simplified(value: Any) -> Any:
    """A record as a dict, a table as a list of dicts, and any other sequence as a list. Its parts stay as they are."""
    library = type(value).__module__.partition(".")[0]
    if is_table(value):
        table = tidied(value)
        if library == "polars":
            return table.to_dicts()
        names, cells = list(table.columns), table.astype(object).where(table.notna(), None)
        return [dict(zip(names, row, strict=True)) for row in cells.itertuples(index=False, name=None)]
    if type(value).__name__ == "Series":
        rows = simplified(tidied(value))
        return rows if rows and len(rows[0]) > 1 else [row["value"] for row in rows]
    if library == "numpy":
        if value.dtype.kind in "mM":  # `tolist` would give nanoseconds as bare integers.
            raise ValueError("NumPy's times have no counterpart. Put them in a DataFrame")
        return value.tolist()
    match value:
        case Enum():
            return simplified(value.value)
        case Record():
            return PartialRecord.of(vars(value), value._withheld)
        case tuple() if hasattr(value, "_fields"):
            return dict(zip(value._fields, value, strict=True))
        case tuple() | deque() | range():
            return list(value)
    return None if library == "pandas" and type(value).__name__ in ("NAType", "NaTType") else value
