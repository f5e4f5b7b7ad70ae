"""Rows of totals. They are left out only if every figure adds up, since Total is also a company's name."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from codeagent.data.cells import (
    MISSING,
    Column,
    anywhere,
    byte_range,
    found_in,
    matches,
    number_readings,
    text_array,
    without,
)
from codeagent.data.columns import Table
from codeagent.data.header import quoted_row

_PLAIN_TOTAL = re.compile(r"(?i)((grand )?totals?|totale|totaal|sum|(gesamt)?summe|(ins)?gesamt|合计|合計):?")
_SUBTOTAL = r"(?i)(.* )?(sub[- ]?totals?|zwischensumme)( .*)?:?"
_TOTAL = rf"{_PLAIN_TOTAL.pattern}|{_SUBTOTAL}|(.* )?totals?( .*)?:?|(gesamt)?summe .*|.* ergebnis"
_OWN_TEXT = re.compile(r"(?!all\b)[^\W\d]", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand |sub[- ]?)?totals?:?|total (for|of) .*|sum(me)?|gesamt|average|mean", re.IGNORECASE)
KEPT_TOTALS = "Kept the row {}. If such rows sum up others, leave them out."
_ROUNDING, _PARTS_BEYOND_CHANCE, _DIGITS_BEYOND_CHANCE = 1e-3, 5, 3
_LABEL_COLUMNS, _ROWS_OF_A_REPORT, _LAST_ROWS, _GROUPS_IN_A_GROUP = 3, 100_000, 4, 200


def without_totals(columns: list[Column], build: Callable[[list[Column]], Table]) -> Table:
    count = len(columns[0].cells) if columns else 0
    if count < 2 or len(columns) < 2:
        return build(columns)
    marked, labels = np.zeros(count, bool), []
    for column in (each for each in columns[:_LABEL_COLUMNS] if byte_range(each.cells)[1] >= ord("A")):
        texts = (chunk.buffers()[2] for chunk in column.cells.chunks)
        start = 0 if count <= _ROWS_OF_A_REPORT or any(map(mentions_totals, texts)) else count - _LAST_ROWS
        found = matches(column.cells.slice(start), _TOTAL).fill_null(False).to_numpy()
        if found.any():
            marked[start:] |= found
            labels.append(column.name)
    if not labels:
        marked[-1] = columns[0].cells.null_count == 1 and not columns[0].cells[-1].is_valid
    first, parts = int(marked.argmax()), 0
    if first:
        table = build([_rows_of(column, ~marked) for column in columns])
        parts = _figures_summed(table.frame, columns, marked, labels)
        if _are_totals(table.frame, columns, marked, labels, parts):
            table.notes.append(f"Left out {marked.sum():,} row(s) of totals, from {_row(columns, first)}.")
            return replace(table, totals=marked)
    table = build(columns)
    last = range(max(count - _LAST_ROWS, 1), count)
    for index in [*np.flatnonzero(marked)[:_GROUPS_IN_A_GROUP].tolist(), *last]:
        cells = [column.cells[index].as_py() or "" for column in columns[: _LABEL_COLUMNS if marked[index] else 1]]
        if any(map(_SUMMARY.fullmatch, cells)) or (marked[index] and (parts > 1 or columns[0].name in labels)):
            table.notes.append(KEPT_TOTALS.format(_row(columns, index)))
            break
    return table


def mentions_totals(text: bytes | pa.Buffer | None) -> bool:
    """Many times quicker than matching each cell. A search for one word is quicker still than one for either."""
    return any(found_in(text or b"", word) for word in ("(?i)total", "(?i)summe"))


def may_be_summary(row: list[str]) -> bool:
    return anywhere(matches(text_array(row), rf"{_TOTAL}|{_SUMMARY.pattern}|.*\btotals?\b.*"))


def first_row_of_totals(columns: list[pa.ChunkedArray]) -> list[str]:
    """By its label alone, for a table that is too large to work out whether its totals add up."""
    labels = f"(?i){_SUMMARY.pattern}|{_SUBTOTAL}"
    places = {pc.index(matches(cells, labels), True).as_py() for cells in columns[:_LABEL_COLUMNS]} - {-1}
    return [cells[min(places)].as_py() for cells in columns] if places else []


def _row(columns: list[Column], index: int) -> str:
    return quoted_row([column.cells[index].as_py() for column in columns])


def _rows_of(column: Column, mask: np.ndarray) -> Column:
    texts = column.stored_as_text
    return replace(column, cells=column.cells.filter(mask), stored_as_text=texts and texts.filter(mask))


def _are_totals(rest: pd.DataFrame, columns: list[Column], marked: np.ndarray, labels: list[str], parts: int) -> bool:
    named = [column.cells for column in columns if column.name in labels]
    ends_in_total = any(_PLAIN_TOTAL.fullmatch(cells[-1].as_py() or "") for cells in named)
    is_typed = all(rest[name].dtype != "str" and rest[name].notna().all() for name in labels)
    if ends_in_total and is_typed and marked.sum() == 1:
        return True  # A word among numbers or dates names no record.
    if parts < 2:
        return False
    if ends_in_total or any(anywhere(matches(cells, _SUBTOTAL)) for cells in named):
        return True
    # "Total Recall, 5" may follow 2 and 3 by chance, so any other label needs many parts or many digits.
    figures = rest.select_dtypes("number").columns.difference(labels)
    sums = (column.cells.filter(marked).drop_null() for column in columns if column.name in figures)
    digits = sum(len(re.sub(r"\D", "", cell).strip("0")) for cells in sums for cell in cells.to_pylist())
    return parts >= _PARTS_BEYOND_CHANCE or digits >= _DIGITS_BEYOND_CHANCE


def _figures_summed(rest: pd.DataFrame, columns: list[Column], marked: np.ndarray, labels: list[str]) -> int:
    """The most figures that the marked rows sum up in one column, or 0 if they hold anything but labels and sums."""
    parts, is_past_label = 0, not labels
    for column in columns:
        cells, above = without(column.cells.filter(marked), MISSING), rest[column.name]
        is_past_label |= column.name in labels
        if column.name in labels or cells.null_count == len(cells):
            continue
        if above.dtype.kind not in "if":
            if not labels or _has_own_text(column.cells, marked):
                return 0
            continue
        if not is_past_label:
            return 0  # The row has a number of its own.
        figures = np.zeros(len(marked))
        figures[~marked] = above.to_numpy(float, na_value=0.0)
        readings = (values.to_numpy() for values in number_readings(cells).values())
        if not any(_adds_up(figures, marked, sums, _ROUNDING if labels else 1e-9) for sums in readings):
            return 0
        parts = max(parts, int(np.count_nonzero(figures[: np.flatnonzero(marked)[-1]])))
    return parts


def _has_own_text(cells: pa.ChunkedArray, marked: np.ndarray) -> bool:
    """Whether a marked row has a word, such as a country, that does not just repeat the row above it."""
    rows = np.flatnonzero(marked)
    pairs = zip(cells.take(rows).to_pylist(), cells.take(rows - 1).to_pylist(), strict=True)
    return any(cell and cell != above and cell not in MISSING and _OWN_TEXT.match(cell) for cell, above in pairs)


def _adds_up(figures: np.ndarray, marked: np.ndarray, totals: np.ndarray, tolerance: float) -> bool:
    """Whether each total is the sum of the figures since the start, or since an earlier total, but for rounding."""
    if not np.isfinite(figures).all():
        return False
    sums = np.concatenate([[0], figures.cumsum()[marked]])
    for number, total in enumerate(totals, 1):
        starts = np.append(sums[max(number - _GROUPS_IN_A_GROUP, 0) : number], 0)
        if np.abs(sums[number] - starts - total).min() > min(abs(total) * tolerance + 1e-8, len(figures) / 2):
            return False
    return True
