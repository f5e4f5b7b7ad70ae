"""Telling a row of totals from a row of data."""

from __future__ import annotations

import math
import re

import pandas as pd

from codeagent.data.cells import Column, quoted, text_array
from codeagent.data.header import Row, filled, kind_of
from codeagent.data.numbers import number_readings

TOTAL_LABEL = re.compile(
    r"((grand|sub|overall)[- ]?)?(totals?|totale|totaal|sum|summe|gesamt(summe)?|insgesamt|average|mean|合计|合計)"
    r"( \(.*\)| general| général)?:?",
    re.IGNORECASE,
)
_SUBTOTALS = ["Total", "TOTAL", "Subtotal", "Sub-total", "Grand Total", "Grand total"]
_ROUNDING = 1e-3


def total_label(row: Row) -> int | None:
    """The position of the row's first cell, if that is a word such as Total."""
    index, cell = next(((index, cell) for index, cell in enumerate(row) if cell), (0, ""))
    return index if TOTAL_LABEL.fullmatch(cell) else None


def is_unlabelled_total(row: Row, above: dict[int, Column]) -> bool:
    """Whether it may be one: nothing but numbers, and a gap in the first column, which has no other."""
    if not above or not all(kind_of(cell) == "number" for cell in filled(row)):
        return False
    index, first = next(iter(above.items()))
    return not row[index] and first.cells.null_count == 0 and len(first.cells) > 2


def is_total(row: Row, above: dict[int, pd.Series]) -> bool:
    figures = [(column, cell) for index, column in above.items() if (cell := row[index]) and column.dtype.kind in "if"]
    label = total_label(row)
    if label is None:
        return bool(figures) and all(_equals(cell, column.sum(), 1e-9) for column, cell in figures)
    if label not in above or above[label].dtype != "str":
        return True
    summary = "mean" if re.search("average|mean", row[label] or "", re.IGNORECASE) else "sum"
    return any(_equals(cell, column.agg(summary), _ROUNDING) for column, cell in figures)


def subtotal_notes(frame: pd.DataFrame) -> list[str]:
    labels = frame.iloc[:, 0] if frame.size else None
    if labels is None or labels.dtype != "str" or not (found := labels.isin(_SUBTOTALS)).any():
        return []
    return [f"Kept {found.sum()} row(s) labelled like {quoted(labels[found].iloc[0])}; a sum may count figures twice."]


def _equals(cell: str, figure: float, tolerance: float) -> bool:
    readings = number_readings(text_array([cell]), trust_points=False).values()
    return any(math.isclose(values[0].as_py(), figure, rel_tol=tolerance) for values in readings)
