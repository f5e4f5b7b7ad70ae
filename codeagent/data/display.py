"""How values and cells are written for people, in a terminal or on a page."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from codeagent.core.jsonable import jsonable, library_of
from codeagent.core.polars_tables import is_polars_table

_DIGITS_OF_A_FLOAT, _DIGITS_IN_A_TABLE = 15, 6


def plain_text(value: Any) -> str:
    if isinstance(value, float):
        return str(float(f"{value:.{_DIGITS_OF_A_FLOAT}g}"))  # Without the noise of 0.30000000000000004.
    if isinstance(value, Mapping | list | tuple | set) or hasattr(value, "model_dump") or library_of(value) == "numpy":
        try:
            data = jsonable(value)
        except ValueError:
            return str(value)
        if isinstance(data, dict | list):
            line = json.dumps(data, ensure_ascii=False)
            return line if len(line) <= 80 else json.dumps(data, ensure_ascii=False, indent=2)
    return str(value)


def is_tabular(value: Any) -> bool:
    if isinstance(value, list) and value:
        return all(isinstance(row, Mapping) or hasattr(row, "model_dump") for row in value)
    return is_polars_table(value) or (library_of(value) == "pandas" and hasattr(value, "iloc"))


class TextColumn(NamedTuple):
    texts: list[str]
    """The column's name, and then its cells."""
    is_numeric: bool


def text_column(name: str, cells: Any) -> TextColumn:
    # Objects get the type that they share. pandas alone would round integers beside a missing value.
    kind = cells.dropna().infer_objects().dtype.kind
    cells = cells.astype("Int64" if kind == "i" else "UInt64") if kind in "iu" else cells.infer_objects()
    spec = _float_format(cells.dropna().tolist()) if cells.dtype.kind == "f" else None
    pairs = zip(cells.astype(str) if cells.dtype.kind == "M" else cells, cells.isna(), strict=True)
    texts = ["" if missing else format(cell, spec) if spec else str(cell) for cell, missing in pairs]
    return TextColumn([name, *texts], cells.dtype.kind in "iuf")


def _float_format(numbers: list[float]) -> str:
    """The fewest decimals that show every number in full, or else to six digits."""
    smallest = min((abs(number) for number in numbers if number and math.isfinite(number)), default=1.0)
    most = max(2, _DIGITS_IN_A_TABLE - 1 - math.floor(math.log10(smallest)))
    if most > 10:
        return f".{_DIGITS_IN_A_TABLE}g"
    exact = (places for places in range(most) if all(math.isclose(round(n, places), n, rel_tol=1e-14) for n in numbers))
    return f".{next(exact, most)}f"
