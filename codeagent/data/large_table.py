"""What is known of files that are too large for memory, and the query that reads them as one table."""

from __future__ import annotations

import glob
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from codeagent.core.text import clip
from codeagent.data.options import (
    ReadOptions,
)
from codeagent_guest.queries import sql_name, sql_text

SHOWN_ROWS = 3
_ROUNDING = 1e-6


@dataclass
class Head:
    """What the start of one file shows."""

    path: Path
    columns: dict[str, str]
    rows: list[list[str]]
    options: ReadOptions
    row_count: int | None = None
    """Only a Parquet file states it."""
    schema: str = ""
    """Likewise."""
    offset: int = 0
    """Of the first row of values, in bytes."""
    context: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why a column stays text."""
    computed: dict[str, str] = field(default_factory=dict)
    """The SQL for each column that is not read as it is stored."""

    @property
    def separator(self) -> str:
        return self.options.separator or ","


class Reading(NamedTuple):
    """The pieces of the SELECT that reads a file."""

    columns: str
    reader: str
    arguments: str = ""
    conditions: tuple[str, ...] = ()
    schema: str = ""
    """Files whose types differ are read apart, since DuckDB would cast each to the types of the first."""

    def select(self, files: str, further: str) -> str:
        where = f" WHERE {' AND '.join(self.conditions)}" if self.conditions else ""
        source = f"{self.reader}({files}, hive_partitioning = false{self.arguments})"
        return f"SELECT {self.columns}{further} FROM {source}{where}"


@dataclass
class LargeTable:
    readings: dict[Path, Reading]
    columns: dict[str, str]
    options: ReadOptions
    notes: list[str] = field(default_factory=list)
    last_rows: dict[Path, tuple[str, str]] = field(default_factory=dict)
    """Each that looks like totals or a footnote, with the SQL condition that finds it."""
    may_hold_subtotals: bool = False
    refusals: dict[Path, str] = field(default_factory=dict)
    """Why a file is not among the `readings`."""

    def query(self, name: str, constants: Mapping[str, list[Any]]) -> str:
        """The paths are in DuckDB's variable `name`. `constants` are further columns, with a value for each file."""
        selects = []
        for reading in dict.fromkeys(self.readings.values()):
            places = [at for at, each in enumerate(self.readings.values()) if each == reading]
            files = f"getvariable({sql_text(name)})"
            if len(places) < len(self.readings):
                files = f"list_select({files}, {[at + 1 for at in places]})"
            further = "".join(
                f", [{', '.join(_literal(values[at]) for at in places)}][file_index::BIGINT + 1] AS {sql_name(column)}"
                for column, values in constants.items()
            )
            selects.append(reading.select(files, further))
        return " UNION ALL ".join(selects)

    def leave_out_totals(self) -> None:
        """As in a small file, a row is left out only if every figure in it is the sum of its column."""
        numbers = [sql_name(name) for name, kind in self.columns.items() if kind in ("int64", "float64")]
        sums = ", ".join(["count(*)", *(f"sum({name})" for name in numbers)])
        for path, (line, is_last) in self.last_rows.items():
            import duckdb  # Only such a file makes the host wait for it.

            reading = self.readings[path]
            rows = reading.select(sql_text(glob.escape(str(path.resolve()))), f", {is_last} AS file_index")
            with duckdb.connect() as connection:
                groups = connection.execute(f"SELECT {sums} FROM ({rows}) GROUP BY file_index ORDER BY file_index")
                rest, *last = groups.fetchall()
            pairs = [pair for pair in zip(rest[1:], last[0][1:], strict=True) if pair[1] is not None] if last else []
            if pairs and last[0][0] == 1 and all(math.isclose(a or 0, b, rel_tol=_ROUNDING) for a, b in pairs):
                self.readings[path] = reading._replace(conditions=(*reading.conditions, f"NOT {is_last}"))
                self.notes.append(f"Left out the row of totals that ends {path.name}: {clip(line, 200)!r}.")
            else:
                self.notes.append(
                    f"The last row of {path.name} is kept, but may be totals or a note: {clip(line, 200)!r}."
                )


def _literal(value: str | int | None) -> str:
    return "NULL" if value is None else sql_text(value) if isinstance(value, str) else str(value)
