"""The figures about a table's contents that a profile is made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol

from codeagent.agents.code.columns import columns_of, kind_of
from codeagent.core.jsonable import library_of


@dataclass(frozen=True, slots=True)
class Sizes:
    """The `mean` and `spread` of log10(abs(x)) over `count` numbers. A counter goes up by about one for each row."""

    count: int
    mean: float
    spread: float
    is_counter: bool = False


class Measured(Protocol):
    """A table that the code reaches through the `symbol`. `columns` are its columns' types."""

    symbol: str
    columns: Mapping[str, str]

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


MOST_VALUES = 1000


def measured(symbols: Mapping[str, Any]) -> dict[str, Measured]:
    frames = columns_of(symbols) if find_spec("pandas") else {}
    return {name: _Frame(name, symbols[name], columns) for name, columns in frames.items()}


def folded(value: object) -> str:
    return str(value).strip().lower()


class _Frame:
    def __init__(self, symbol: str, frame: Any, columns: Mapping[str, str]) -> None:
        self.symbol = symbol
        self.columns = columns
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
        is_counter = count > 2 and count - 1 <= np.ptp(numbers) < 1.25 * count and not (numbers % 1).any()
        return Sizes(count, float(logs.mean()), float(logs.std()), bool(is_counter))

    def values(self, column: str, like: Sequence[str | int] = (), *, as_part: bool = False) -> list[Any]:
        import re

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


def _as_key(cell: object) -> object:
    return cell if isinstance(cell, str | int | float) else repr(cell)
