"""The few passes over a column that a description needs, for pandas and for polars. Neither is imported."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import Any

from codeagent.core.jsonable import library_of
from codeagent.core.text import clip


def type_name(dtype: Any) -> str:
    """It holds no value, as the full name of an Enum or a Sparse type does."""
    if type(dtype).__name__ == "SparseDtype":
        return f"Sparse[{dtype.subtype}]"
    if library_of(dtype) == "polars":
        name = re.sub(r"Enum\(categories=.*", "Enum", str(dtype), flags=re.DOTALL)
        return clip(re.sub(r"\(time_unit='\w+'(, time_zone=None)?\)", "", name), 60)
    return {"int64": "int", "float64": "float"}.get(name := str(dtype)) or clip(name, 60)


class Cells(ABC):
    """The cells of a column that are not missing."""

    series: Any
    are_times: bool
    are_countable = True

    def __len__(self) -> int:
        return len(self.series)

    def spread(self, most: int) -> list[Any]:
        """Cells from all over the column. An odd step falls in with fewer of the data's own periods."""
        cells = self.series if len(self) <= most else self._every(-(-len(self) // most) | 1)
        return list(cells.to_list())

    def extremes(self) -> tuple[Any, Any]:
        return self.series.min(), self.series.max()

    def one_of_each_type(self) -> list[Any]:
        """Only of a column that can hold several."""
        return []

    @abstractmethod
    def tally(self, most: int) -> tuple[int, dict[Any, int]]:
        """How many values are distinct, and the counts of the commonest."""

    @abstractmethod
    def unlike(self, pattern: str) -> Cells:
        """Those that the regular expression does not match whole."""

    @abstractmethod
    def absent_from(self, other: Cells) -> Cells: ...

    @abstractmethod
    def _every(self, step: int) -> Any: ...


class PandasCells(Cells):
    def __init__(self, series: Any) -> None:
        missing = series.array.isna()
        self.series = series[~missing] if missing.any() else series
        self.are_times = series.dtype.kind in "mM"

    def extremes(self) -> tuple[Any, Any]:
        if hasattr(self.series.dtype, "categories"):  # Their order may be none, or not that of their values.
            used = self.series.cat.remove_unused_categories().cat.categories
            return used.min(), used.max()
        return super().extremes()

    def one_of_each_type(self) -> list[Any]:
        cells = self.series.to_numpy() if self.series.dtype == object else ()
        return list(dict(zip(map(type, cells), cells, strict=True)).values())

    def tally(self, most: int) -> tuple[int, dict[Any, int]]:
        counts = self.series.value_counts(sort=False)
        counts = counts[counts > 0] if hasattr(self.series.dtype, "categories") else counts
        # `nlargest` is ten times slower where most counts are equal, as in a column of ids.
        top = counts if len(counts) <= most else counts.iloc[(-counts.to_numpy("int64")).argsort(kind="stable")[:most]]
        return len(counts), dict(zip(top.index.to_list(), top.to_list(), strict=True)) if most else {}

    def unlike(self, pattern: str) -> Cells:
        return PandasCells(self.series[~self.series.astype("str").str.fullmatch(pattern)])

    def absent_from(self, other: Cells) -> Cells:
        known = other.series.drop_duplicates().to_frame("key").set_index("key").index
        return PandasCells(self.series[known.get_indexer(self.series) < 0])  # `isin` is slow with many Arrow strings.

    def _every(self, step: int) -> Any:
        return self.series.iloc[::step]


class PolarsCells(Cells):
    def __init__(self, series: Any) -> None:
        self.series = (series.drop_nans() if series.dtype.is_float() else series).drop_nulls()
        self.are_times = series.dtype.is_temporal()
        self.are_countable = not series.dtype.is_object()

    def tally(self, most: int) -> tuple[int, dict[Any, int]]:
        counts = self.series.alias("value").value_counts()
        return len(counts), dict(counts.top_k(most, by=["count", "value"], reverse=[False, True]).iter_rows())

    def unlike(self, pattern: str) -> Cells:
        return PolarsCells(self.series.filter(~self.series.cast(str).str.contains(f"^(?:{pattern})$")))

    def absent_from(self, other: Cells) -> Cells:
        own, known = self.series, other.series
        if own.dtype != known.dtype:
            common = str if not own.dtype.is_numeric() else float
            own, known = own.cast(common), known.cast(common)
        return PolarsCells(self.series.filter(~own.is_in(known.implode())))

    def _every(self, step: int) -> Any:
        return self.series.gather_every(step)


def cells_of(series: Any) -> Cells:
    return PolarsCells(series) if library_of(series) == "polars" else PandasCells(series)
