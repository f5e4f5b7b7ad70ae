"""Rows of totals. They are left out only if every figure adds up, since Total is also a company's name."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from codeagent.data.cells import MISSING, Column, matches, number_readings, without
from codeagent.data.columns import Table
from codeagent.data.header import quoted_row

_TOTAL = (
    r"(?i)(.* )?(sub[- ]?)?totals?( .*)?:?|totale|totaal|sum:?|(zwischen|gesamt)?summe( .*)?:?|(ins)?gesamt:?"
    r"|.* ergebnis|合计|合計"
)
_SUMMARY = re.compile(r"(grand |sub[- ]?)?totals?:?|total (for|of) .*|sum(me)?|gesamt|average|mean", re.IGNORECASE)
_ROUNDING = 1e-3
_LABEL_COLUMNS, _ROWS_OF_A_REPORT, _LAST_ROWS, _GROUPS_IN_A_GROUP = 3, 100_000, 4, 200


def without_totals(columns: list[Column], build: Callable[[list[Column]], Table]) -> Table:
    count = len(columns[0].cells) if columns else 0
    if count < 2 or len(columns) < 2:
        return build(columns)
    start = 0 if count <= _ROWS_OF_A_REPORT else count - _LAST_ROWS
    marked, labels = np.zeros(count, bool), []
    for column in columns[:_LABEL_COLUMNS]:
        found = matches(column.cells.slice(start), _TOTAL).fill_null(False).to_numpy()
        if found.any():
            marked[start:] |= found
            labels.append(column.name)
    if not labels:
        marked[-1] = columns[0].cells.null_count == 1 and not columns[0].cells[-1].is_valid
    first = int(marked.argmax())
    if first:
        table = build([_rows_of(column, ~marked) for column in columns])
        if _are_totals(table.frame, [_rows_of(column, marked) for column in columns], marked, labels):
            table.notes.append(f"Left out {marked.sum():,} row(s) of totals, from {_row(columns, first)}.")
            return table
    table = build(columns)
    last = range(max(count - _LAST_ROWS, 1), count)
    for index in [*np.flatnonzero(marked)[:_GROUPS_IN_A_GROUP].tolist(), *last]:
        cells = [column.cells[index].as_py() or "" for column in columns[: _LABEL_COLUMNS if marked[index] else 1]]
        if any(map(_SUMMARY.fullmatch, cells)) or (marked[index] and labels[:1] == [columns[0].name]):
            table.notes.append(f"Kept the row {_row(columns, index)}. If such rows sum up others, leave them out.")
            break
    return table


def _row(columns: list[Column], index: int) -> str:
    return quoted_row([column.cells[index].as_py() for column in columns])


def _rows_of(column: Column, mask: np.ndarray) -> Column:
    texts = column.stored_as_text
    return replace(column, cells=column.cells.filter(mask), stored_as_text=texts and texts.filter(mask))


def _are_totals(rest: pd.DataFrame, totals: list[Column], marked: np.ndarray, labels: list[str]) -> bool:
    is_typed = all(rest[name].dtype != "str" and rest[name].notna().all() for name in labels)
    if labels and is_typed and marked[-1] and marked.sum() == 1:
        return True  # A word among numbers or dates names no record.
    parts, is_past_label = 0, not labels
    for column in totals:
        cells, above = without(column.cells, MISSING), rest[column.name]
        is_past_label |= column.name in labels
        if column.name in labels or cells.null_count == len(cells):
            continue
        if above.dtype.kind not in "if":
            if labels:
                continue
            return False
        if not is_past_label:
            return False  # The row has a number of its own.
        figures = np.zeros(len(marked))
        figures[~marked] = above.to_numpy(float, na_value=0.0)
        readings = (values.to_numpy() for values in number_readings(cells).values())
        if not any(_adds_up(figures, marked, sums, _ROUNDING if labels else 1e-9) for sums in readings):
            return False
        parts = max(parts, int(np.count_nonzero(figures[: np.flatnonzero(marked)[-1]])))
    return parts > 1


def _adds_up(figures: np.ndarray, marked: np.ndarray, totals: np.ndarray, tolerance: float) -> bool:
    """Whether each total is the sum of the figures since the start, or since an earlier total."""
    if not np.isfinite(figures).all():
        return False
    sums = np.concatenate([[0], figures.cumsum()[marked]])
    for number, total in enumerate(totals, 1):
        starts = np.append(sums[max(number - _GROUPS_IN_A_GROUP, 0) : number], 0)
        if not np.isnan(total) and not np.isclose(sums[number] - starts, total, rtol=tolerance).any():
            return False
    return True
