"""Telling a row of totals from a row of data."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from codeagent.data.cells import Column, matches, quoted, text_array
from codeagent.data.columns import Table, build_table
from codeagent.data.header import Row, filled, kind_of, show
from codeagent.data.numbers import number_readings
from codeagent.data.options import ReadOptions

TOTAL_LABEL = re.compile(
    r"((grand|sub|overall)[- ]?)?(totals?|totale|totaal|sum|summe|gesamt(summe)?|insgesamt|average|mean|合计|合計)"
    r"( \(.*\)| general| général)?:?",
    re.IGNORECASE,
)
_SUBTOTALS = ["Total", "TOTAL", "Subtotal", "Sub-total", "Grand Total", "Grand total"]
_GROUP_TOTAL = r"(?i)(.* )?(sub[- ]?)?total:?|(sub[- ]?)?total .*|(zwischen)?summe( .*)?|.* ergebnis"
_ROUNDING = 1e-3
_LABEL_COLUMNS, _ROWS_OF_A_REPORT, _GROUPS_IN_A_GROUP = 3, 100_000, 200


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


def without_subtotals(columns: list[Column], options: ReadOptions) -> Table:
    """The table without rows such as "North Total", if their figures add up the rows above."""
    table = build_table(columns, options)
    frame, found = table.frame, []
    for column in columns[:_LABEL_COLUMNS] if len(frame) <= _ROWS_OF_A_REPORT else ():
        if frame[column.name].dtype == "str" and pc.any(mask := matches(column.cells, _GROUP_TOTAL)).as_py():
            found.append(mask.fill_null(False).to_numpy())
    if found:
        labelled = np.logical_or.reduce(found)
        figures = (cells for _, cells in frame.select_dtypes("number").items() if cells[labelled].count())
        verdicts = [_adds_up(cells, labelled) for cells in figures]
        # One row can add up by chance in one column, as the third does in a column of row numbers.
        if any(verdicts) and (labelled.sum() > 1 or all(verdicts)):
            table = build_table([replace(each, cells=each.cells.filter(~labelled)) for each in columns], options)
            first = [column.cells[int(labelled.argmax())].as_py() for column in columns]
            table.notes.append(f"Left out {labelled.sum()} row(s) of subtotals, from {show(first)}.")
            return table
    return replace(table, notes=table.notes + _subtotal_notes(frame.iloc[:-1]))


def _adds_up(cells: pd.Series, labelled: np.ndarray) -> bool:
    """Whether each labelled figure is the sum of the others since an earlier one."""
    figures = cells.to_numpy(float, na_value=0.0)
    if not np.isfinite(figures).all():
        return False
    counted = np.where(labelled, 0, figures)
    sums = np.concatenate([[0], counted.cumsum()[labelled]])
    for number, figure in enumerate(figures[labelled], 1):
        starts = np.append(sums[max(number - _GROUPS_IN_A_GROUP, 0) : number], 0)
        if not np.isclose(sums[number] - starts, figure, rtol=_ROUNDING).any():
            return False
    return bool(np.count_nonzero(counted[: np.flatnonzero(labelled)[-1]]) > 1 and figures[labelled].any())


def _subtotal_notes(frame: pd.DataFrame) -> list[str]:
    labels = frame.iloc[:, 0] if frame.size else None
    if labels is None or labels.dtype != "str" or not (found := labels.isin(_SUBTOTALS)).any():
        return []
    return [f"Kept {found.sum()} row(s) labelled like {quoted(labels[found].iloc[0])}; a sum may count figures twice."]


def _equals(cell: str, figure: float, tolerance: float) -> bool:
    readings = number_readings(text_array([cell]), trust_points=False).values()
    return any(math.isclose(values[0].as_py(), figure, rel_tol=tolerance) for values in readings)
