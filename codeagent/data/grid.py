"""The table within a sheet or text file. Titles, footnotes and totals around it are left out, each with a note."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice, pairwise, takewhile, zip_longest

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from codeagent.core.errors import InputError
from codeagent.data.cells import Column, matches, number_readings, quoted, text_array, trimmed
from codeagent.data.columns import Table, build_table
from codeagent.data.header import (
    Row,
    cell_type,
    column_names,
    filled,
    find_header,
    has_group_names,
    is_units_row,
    may_be_names,
    next_header,
    quoted_row,
    two_headers_error,
    typed_columns,
)
from codeagent.data.options import ReadOptions, spell_option

_HEAD_ROWS, _TAIL_ROWS, _TOTAL_ROWS = 60, 24, 4
_LABEL_ROWS, _GAPS_SEARCHED = 2, 50
_FOOTNOTE = re.compile(r"[*#©†]+\s|\*\w|```|(sources?|notes?|quelle)\s*:|(generated|exported|printed)\b", re.IGNORECASE)
TOTAL_LABEL = re.compile(
    r"((grand|sub|overall)[- ]?)?(totals?|totale|totaal|sum|summe|gesamt(summe)?|insgesamt|average|mean|合计|合計)"
    r"( \(.*\)| general| général)?:?",
    re.IGNORECASE,
)
_SUBTOTALS = ["Total", "TOTAL", "Subtotal", "Sub-total", "Grand Total", "Grand total"]
_GROUP_TOTAL = r"(?i)(.* )?(sub[- ]?)?total:?|(sub[- ]?)?total .*|(zwischen)?summe( .*)?|.* ergebnis"
_ROUNDING = 1e-3
_LABEL_COLUMNS, _ROWS_OF_A_REPORT, _GROUPS_IN_A_GROUP = 3, 100_000, 200


@dataclass(frozen=True)
class Grid:
    """Every row of the source, the empty ones too, so that row numbers match what the user sees."""

    columns: list[pa.ChunkedArray]
    lengths: Sequence[int] = ()
    """The number of fields in each row, where that may vary."""
    float_columns: frozenset[int] = frozenset()

    def rows(self, start: int, count: int) -> list[Row]:
        return [list(row) for row in zip(*(each.slice(start, count).to_pylist() for each in self.columns), strict=True)]


def columns_of(rows: Sequence[Sequence[str | None]]) -> list[pa.ChunkedArray]:
    return [text_array(cells) for cells in zip_longest(*rows)]


def unique_names(names: Iterable[str]) -> list[str]:
    """Repeats become a.1 and a.2, as in pandas."""
    names = list(names)
    taken, repeats, result = set(names), dict.fromkeys(names, -1), []
    for name in names:
        repeats[name] += 1
        while repeats[name] and f"{name}.{repeats[name]}" in taken:
            repeats[name] += 1
        result.append(f"{name}.{repeats[name]}" if repeats[name] else name)
    return result


def read_grid(grid: Grid, options: ReadOptions) -> Table:
    grid = replace(grid, columns=[trimmed(column) for column in grid.columns])
    present = _present_rows(grid)
    if not present:
        raise InputError("It is empty.")
    head = grid.rows(0, max(present[0], options.header_row or 0) + _HEAD_ROWS)
    start = find_header(head) + 1 if options.header_row is None else options.header_row
    if start and not any(head[start - 1] if start <= len(head) else ()):
        raise InputError(f"Row {start} is empty, so it cannot be the header. Give another --header-row (header_row=).")
    above = max(start - 1 - has_group_names(head, start - 1), 0)
    titles = [] if options.header_row else list(filter(any, head[:above]))
    notes = [f"Left out {len(titles)} row(s) above the header, from {quoted_row(titles[0])}."] if titles else []
    stop = _table_end(grid, present, start, notes, is_chosen=bool(options.header_row))
    options = replace(options, header_row=start)
    names: Row = column_names(head, start - 1) if start else [None] * len(grid.columns)
    start = start and _body_start(head[:stop], start, notes)
    stop = _body_end(grid, start, stop, notes)
    notes += _check_lengths(grid, options, start, stop)
    table = _without_totals(grid, names, start, stop, options)
    return replace(table, notes=notes + table.notes)


def _present_rows(grid: Grid) -> Sequence[int]:
    mask = _present_mask(grid.columns)
    if mask is None:
        return range(len(grid.columns[0]) if grid.columns else 0)
    indices: list[int] = pc.indices_nonzero(mask).to_numpy().tolist()
    return indices


def _present_mask(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray | None:
    """Which rows hold anything; None if all do."""
    if not columns or any(column.null_count == 0 for column in columns):
        return None
    return reduce(pc.or_, map(pc.is_valid, columns))


def _table_end(grid: Grid, present: Sequence[int], start: int, notes: list[str], *, is_chosen: bool) -> int:
    """The row at which this table ends. If a second one follows, the user must have chosen with `header_row`."""
    has_gaps = start > 0 and len(present) <= present[-1] - present[0]
    gaps = (pair for pair in pairwise(present if has_gaps else ()) if start <= pair[0] < pair[1] - 1)
    for last, resumed in islice(gaps, _GAPS_SEARCHED):
        rows, [names] = grid.rows(resumed, 8), grid.rows(start - 1, 1)
        if (at := next_header(rows)) is None:
            continue
        if not is_chosen:
            raise two_headers_error(start - 1, names, resumed + at, rows[at])
        if rows[at] != names:
            notes.append(f"Left out another table, from row {resumed + at + 1} on: {quoted_row(rows[at])}.")
            return last + 1
    return present[-1] + 1


def _body_start(head: list[Row], start: int, notes: list[str]) -> int:
    """The first row of data, after any row of units or further rows of names, such as a survey has."""
    if start < len(head) and is_units_row(head[start], head[start + 1 : start + 7]):
        notes.append(f"Left out row {start + 1}, which gives units: {quoted_row(head[start])}.")
        return start + 1
    typed = typed_columns(head[start + _LABEL_ROWS : start + _LABEL_ROWS + 6])
    labels = list(takewhile(lambda row: may_be_names(row, typed), head[start : start + _LABEL_ROWS]))
    notes += [f"Left out a further row of names: {quoted_row(row)}." for row in labels]
    return start + len(labels)


def _body_end(grid: Grid, start: int, stop: int, notes: list[str]) -> int:
    """The row at which footnotes begin. A sparse row is data, unless a gap, its wording or its type sets it apart."""
    first = max(start, stop - _TAIL_ROWS)
    rows = grid.rows(first, max(stop - first, 0))
    widest = max((len(filled(row)) for row in rows), default=0)
    sparse = len(rows)
    while sparse > 1 and widest > 1 and _may_be_footnote(rows[sparse - 1], widest):
        sparse -= 1
    typed = typed_columns(rows[:sparse]) if sparse < len(rows) else {}
    for index in range(sparse, len(rows)):
        column, cell = next(((column, cell) for column, cell in enumerate(rows[index]) if cell), (0, ""))
        worded = _FOOTNOTE.match(cell) or TOTAL_LABEL.fullmatch(cell)
        if cell and (worded or (" " in cell and (column in typed or not any(rows[index - 1])))):
            notes += [f"Left out a note below the table: {quoted_row(row)}." for row in rows[index:] if any(row)]
            return first + max(at for at in range(index) if at == 0 or any(rows[at])) + 1
    return max(start, stop)


def _may_be_footnote(row: Row, widest: int) -> bool:
    cells = filled(row)
    if len(cells) > 1:
        return len(cells) < widest and _FOOTNOTE.match(cells[0]) is not None
    return not cells or (cell_type(cells[0]) == "text" and any(row[:2]))


def _check_lengths(grid: Grid, options: ReadOptions, start: int, stop: int) -> list[str]:
    """Refuse a row with more cells than the header, since its values have shifted. Gives a note on short rows."""
    if not grid.lengths or not options.header_row:
        return []
    width = grid.lengths[options.header_row - 1]
    for column in grid.columns[width:]:
        if (found := pc.index(pc.is_valid(column.slice(start, stop - start)), True).as_py()) >= 0:
            row = start + found
            raise InputError(
                f"Row {row + 1} ({quoted_row(grid.rows(row, 1)[0])}) has {grid.lengths[row]} "
                f"fields, but the header has {width}. Put quotes around values that hold {options.separator!r}, "
                f"or give the right separator, such as {spell_option('separator', ';')}."
            )
    short = [row for row in range(start, stop) if 1 < grid.lengths[row] < width]
    return [f"{len(short)} row(s), from row {short[0] + 1}, end early; the rest is missing."] if short else []


def _without_totals(grid: Grid, names: Row, start: int, stop: int, options: ReadOptions) -> Table:
    """Drop last rows that look like totals only if their figures agree, since Total is also a company's name."""
    first = max(start + 1, stop - _TOTAL_ROWS)
    tail = grid.rows(first, max(stop - first, 0))
    rows = list(takewhile(lambda row: not any(row) or _total_label(row) is not None, reversed(tail)))
    if not rows and tail and _may_be_unlabelled_total(tail[-1], _body(grid, names, start, stop - 1)):
        rows = tail[-1:]
    totals = [row for row in reversed(rows) if any(row)]
    if totals:
        columns = _body(grid, names, start, stop - len(rows))
        table = _without_subtotals(list(columns.values()), options)
        if _is_total(totals[0], {index: table.frame[column.name] for index, column in columns.items()}):
            return replace(table, notes=table.notes + [f"Left out the totals row {quoted_row(row)}." for row in totals])
    body = list(_body(grid, names, start, stop).values())
    table = _without_subtotals(body, options)
    if totals and _total_label(totals[0]) is not None and len(table.frame) == len(body[0].cells):
        table.notes.append(f"Kept the row {quoted_row(totals[0])}, as its figures are not totals of the rows above.")
    return table


def _body(grid: Grid, names: list[str | None], start: int, stop: int) -> dict[int, Column]:
    """The columns that have a name or a value, by position, without the empty rows."""
    cells = [column.slice(start, stop - start) for column in grid.columns]
    if (mask := _present_mask(cells)) is not None:
        cells = [column.filter(mask) for column in cells]
    kept = [index for index, column in enumerate(cells) if names[index] or column.null_count < len(column)]
    labels = unique_names(names[index] or f"Unnamed: {index}" for index in kept)
    return {
        index: Column(label, cells[index], index in grid.float_columns)
        for index, label in zip(kept, labels, strict=True)
    }


def _total_label(row: Row) -> int | None:
    """The position of the row's first cell, if that is a word such as Total."""
    index, cell = next(((index, cell) for index, cell in enumerate(row) if cell), (0, ""))
    return index if TOTAL_LABEL.fullmatch(cell) else None


def _may_be_unlabelled_total(row: Row, above: dict[int, Column]) -> bool:
    """Whether the row has only numbers, and is the only row that is empty in the first column."""
    if not above or not all(cell_type(cell) == "number" for cell in filled(row)):
        return False
    index, first = next(iter(above.items()))
    return not row[index] and first.cells.null_count == 0 and len(first.cells) > 2


def _is_total(row: Row, above: dict[int, pd.Series]) -> bool:
    figures = [(column, cell) for index, column in above.items() if (cell := row[index]) and column.dtype.kind in "if"]
    label = _total_label(row)
    if label is None:
        return bool(figures) and all(_equals(cell, column.sum(), 1e-9) for column, cell in figures)
    if label not in above or above[label].dtype != "str":
        return True
    summary = "mean" if re.search("average|mean", row[label] or "", re.IGNORECASE) else "sum"
    return any(_equals(cell, column.agg(summary), _ROUNDING) for column, cell in figures)


def _without_subtotals(columns: list[Column], options: ReadOptions) -> Table:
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
            table.notes.append(f"Left out {labelled.sum()} row(s) of subtotals, from {quoted_row(first)}.")
            return table
    return replace(table, notes=table.notes + _subtotal_notes(frame.iloc[:-1]))


def _adds_up(cells: pd.Series, labelled: np.ndarray) -> bool:
    """Whether each labelled figure is the sum of the unlabelled ones since the start, or since a labelled one."""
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
