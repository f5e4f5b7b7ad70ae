"""A sheet or a text file as people lay it out, to the table in it: titles, notes and totals are left out, and noted."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice, pairwise, takewhile, zip_longest

import pyarrow as pa
import pyarrow.compute as pc

from codeagent.core.errors import InputError
from codeagent.data.cells import Column, text_array, trimmed
from codeagent.data.columns import Table
from codeagent.data.header import (
    Row,
    column_names,
    filled,
    find_header,
    has_group_names,
    is_units_row,
    kind_of,
    may_be_names,
    next_header,
    show,
    two_headers,
    typed_columns,
)
from codeagent.data.options import ReadOptions, spell_option
from codeagent.data.totals import TOTAL_LABEL, is_total, is_unlabelled_total, total_label, without_subtotals

_HEAD_ROWS, _TAIL_ROWS, _TOTAL_ROWS = 60, 24, 4
_LABEL_ROWS, _GAPS_SEARCHED = 2, 50
_FOOTNOTE = re.compile(r"[*#©†]+\s|\*\w|```|(sources?|notes?|quelle)\s*:|(generated|exported|printed)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Grid:
    """Every row of the source, the empty ones too, so that row numbers are the user's."""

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
    notes = [] if options.header_row else _title_notes(head[:above])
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


def _title_notes(rows: list[Row]) -> list[str]:
    titles = [row for row in rows if any(row)]
    return [f"Left out {len(titles)} row(s) above the header, from {show(titles[0])}."] if titles else []


def _table_end(grid: Grid, present: Sequence[int], start: int, notes: list[str], *, is_chosen: bool) -> int:
    """Where another table begins, or else the rows end. Of two tables, the user must choose one."""
    has_gaps = start > 0 and len(present) <= present[-1] - present[0]
    gaps = (pair for pair in pairwise(present if has_gaps else ()) if start <= pair[0] < pair[1] - 1)
    for last, resumed in islice(gaps, _GAPS_SEARCHED):
        rows, [names] = grid.rows(resumed, 8), grid.rows(start - 1, 1)
        if (at := next_header(rows)) is None:
            continue
        if not is_chosen:
            raise two_headers(start - 1, names, resumed + at, rows[at])
        if rows[at] != names:
            notes.append(f"Left out another table, from row {resumed + at + 1} on: {show(rows[at])}.")
            return last + 1
    return present[-1] + 1


def _body_start(head: list[Row], start: int, notes: list[str]) -> int:
    """After a row of units, or the rows in which a survey repeats its questions."""
    if start < len(head) and is_units_row(head[start], head[start + 1 : start + 7]):
        notes.append(f"Left out row {start + 1}, which gives units: {show(head[start])}.")
        return start + 1
    typed = typed_columns(head[start + _LABEL_ROWS : start + _LABEL_ROWS + 6])
    labels = list(takewhile(lambda row: may_be_names(row, typed), head[start : start + _LABEL_ROWS]))
    notes += [f"Left out a further row of names: {show(row)}." for row in labels]
    return start + len(labels)


def _body_end(grid: Grid, start: int, stop: int, notes: list[str]) -> int:
    """Where the footnotes begin. A row with few cells is data, unless a gap, its wording or its type sets it apart."""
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
            notes += [f"Left out a note below the table: {show(row)}." for row in rows[index:] if any(row)]
            return first + max(at for at in range(index) if at == 0 or any(rows[at])) + 1
    return max(start, stop)


def _may_be_footnote(row: Row, widest: int) -> bool:
    cells = filled(row)
    if len(cells) > 1:
        return len(cells) < widest and _FOOTNOTE.match(cells[0]) is not None
    return not cells or (kind_of(cells[0]) == "text" and any(row[:2]))


def _check_lengths(grid: Grid, options: ReadOptions, start: int, stop: int) -> list[str]:
    """Refuse cells beyond the header, which mean that a row has slipped. Short rows are padded."""
    if not grid.lengths or not options.header_row:
        return []
    width = grid.lengths[options.header_row - 1]
    for column in grid.columns[width:]:
        if (found := pc.index(pc.is_valid(column.slice(start, stop - start)), True).as_py()) >= 0:
            raise InputError(
                f"Row {start + found + 1} ({show(grid.rows(start + found, 1)[0])}) has {grid.lengths[start + found]} "
                f"fields, but the header has {width}. Put quotes around values that hold {options.separator!r}, "
                f"or give the right separator, such as {spell_option('separator', ';')}."
            )
    short = [row for row in range(start, stop) if 1 < grid.lengths[row] < width]
    return [f"{len(short)} row(s), from row {short[0] + 1}, end early; the rest is missing."] if short else []


def _without_totals(grid: Grid, names: Row, start: int, stop: int, options: ReadOptions) -> Table:
    """Last rows that look like totals go only if the figures bear that out: Total is also a company."""
    first = max(start + 1, stop - _TOTAL_ROWS)
    tail = grid.rows(first, max(stop - first, 0))
    rows = list(takewhile(lambda row: not any(row) or total_label(row) is not None, reversed(tail)))
    if not rows and tail and is_unlabelled_total(tail[-1], _body(grid, names, start, stop - 1)):
        rows = tail[-1:]
    totals = [row for row in reversed(rows) if any(row)]
    if totals:
        columns = _body(grid, names, start, stop - len(rows))
        table = without_subtotals(list(columns.values()), options)
        if is_total(totals[0], {index: table.frame[column.name] for index, column in columns.items()}):
            return replace(table, notes=table.notes + [f"Left out the totals row {show(row)}." for row in totals])
    body = list(_body(grid, names, start, stop).values())
    table = without_subtotals(body, options)
    if totals and total_label(totals[0]) is not None and len(table.frame) == len(body[0].cells):
        table.notes.append(f"Kept the row {show(totals[0])}, as its figures are not totals of the rows above.")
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
