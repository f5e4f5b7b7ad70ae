"""The table within a sheet or text file. The titles, units and footnotes around it become its context."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codeagent.core.errors import InputError
from codeagent.core.text import clip
from codeagent.data import header
from codeagent.data.cells import Column, for_each_column, text_array, trimmed
from codeagent.data.columns import Table, build_table
from codeagent.data.header import Row, cell_type, filled, quoted_row
from codeagent.data.notes import about_left_out
from codeagent.data.options import ReadOptions, spell_option
from codeagent.data.totals import without_totals

HEAD_ROWS = 60
_TITLE_ROWS, _TAIL_ROWS, _GAPS_SEARCHED, _LONGEST_LINE = 3, 40, 50, 1000
_FOOTNOTE = re.compile(r"[*#©†]+\s+[^\d\s]|©|```|(sources?|notes?|quelle)\s*:", re.IGNORECASE)


@dataclass(frozen=True)
class Grid:
    """Every row of the source, the empty ones too, so that row numbers match what the user sees."""

    columns: list[pa.ChunkedArray]
    lengths: Sequence[int] = ()
    """The number of fields in each row, where that may vary."""
    stored_as_text: Sequence[pa.ChunkedArray] = ()
    """For each column of a sheet, which cells are text."""
    positions: Sequence[int] = ()
    """Where each column stands in a sheet, whose empty columns are not kept."""
    empty_rows_are_data: bool = False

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


def line_of(cells: Row) -> str:
    """A row as a line of context."""
    return clip(" ".join(", ".join(dict.fromkeys(filled(cells))).split()), _LONGEST_LINE)


def read_grid(grid: Grid, options: ReadOptions, as_text: Collection[str] = ()) -> Table:
    grid = replace(grid, columns=for_each_column(trimmed, grid.columns, grid.columns))
    present = _present_rows(grid)
    if not len(present):
        raise InputError("It is empty.")
    first = int(present[0])
    head = grid.rows(0, 1) * first + grid.rows(first, max((options.header_row or 0) - first, 0) + HEAD_ROWS)
    start = options.header_row
    if start is None:
        start = header.find_header(head, list(grid.lengths[: len(head)])) + 1
    if start and not any(head[start - 1] if start <= len(head) else ()):
        raise InputError(f"Row {start} is empty, so it cannot be the header. Give another --header-row (header_row=).")
    notes: list[str] = []
    present = _up_to_next_table(grid, present[np.searchsorted(present, start) :], start, notes, options)
    names: Row = header.column_names(head, start - 1) if start else [None] * len(grid.columns)
    context = _above(head, start - 1) if start else []
    if context and not options.header_row:
        notes.append(about_left_out(f"{len(context)} row(s) above the header", ", ".join(filled(head[first]))))
    options = replace(options, header_row=start)
    if start and len(present) > 1 and (below := int(present[0])) < len(head):
        if header.is_units_row(head, below):
            notes.append(f"Left out row {below + 1}, which gives units: {quoted_row(head[below])}.")
            context.append(f"Units: {_by_name(names, head[below])}")
            present = present[1:]
        elif header.may_be_header(head, below, names):
            notes.append(
                f"Kept row {below + 1} ({quoted_row(head[below])}) as data. If it holds units, leave it out; if it "
                f"holds the column names, give {spell_option('header_row', below + 1)}."
            )
    if footnotes := _footnotes(grid, start - 1, present, len(filled(names)), notes):
        notes.append(about_left_out(f"{len(footnotes)} note(s) below the table", ", ".join(filled(footnotes[0]))))
        context += map(line_of, footnotes)
        present = present[: -len(footnotes)]
    if context and len(gaps := _after_gaps(present)):
        row = quoted_row(grid.rows(gaps[-1], 1)[0])
        notes.append(f"Kept the rows from {row} on, though an empty row sets them apart from the table.")
    notes += _check_lengths(grid, options, present)
    columns = _body(grid, names, present, notes)
    table = without_totals(columns, partial(build_table, options=options, as_text=as_text))
    return replace(table, notes=notes + table.notes, context=context + table.context)


def _present_rows(grid: Grid) -> np.ndarray:
    """The indices of the rows that hold anything."""
    if not grid.columns or grid.empty_rows_are_data or any(column.null_count == 0 for column in grid.columns):
        return np.arange(len(grid.columns[0]) if grid.columns else 0)
    return np.flatnonzero(reduce(pc.or_, map(pc.is_valid, grid.columns)).to_numpy())


def _after_gaps(present: np.ndarray) -> np.ndarray:
    """The rows that follow an empty one. In a file with one after every row, they set nothing apart."""
    if not len(present) or present[-1] - present[0] < len(present):
        return present[:0]
    steps = np.diff(present)
    rows: np.ndarray = present[1:][steps > (2 if len(steps) > 2 and steps.min() == 2 else 1)]
    return rows


def _up_to_next_table(grid: Grid, present: np.ndarray, start: int, notes: list[str], given: ReadOptions) -> np.ndarray:
    """The rows of this table. If a second one follows, the user must have chosen with `header_row`."""
    for resumed in _after_gaps(np.append(start - 1, present))[:_GAPS_SEARCHED].tolist() if start else ():
        rows, [names] = grid.rows(resumed, 10), grid.rows(start - 1, 1)
        if (at := header.next_header(rows)) is None:
            continue
        if not given.header_row:
            raise header.two_headers_error(start - 1, names, resumed + at, rows[at])
        if rows[at] != names:
            notes.append(f"Left out another table, from row {resumed + at + 1} on: {quoted_row(rows[at])}.")
            return present[: np.searchsorted(present, resumed)]
    return present


def _above(head: list[Row], at: int) -> list[str]:
    """The rows above the header. Labels that stand over some of the names are given with those."""
    rows = head[: at - header.has_group_names(head, at)]
    lines = [line_of(row) for row in rows if any(row)]
    if len(rows) == at > 0 and any(rows[-1][1:]) and not all(rows[-1][:2]):
        pairs = zip(rows[-1], head[at], strict=True)
        groups: Row = [f"{top!r} starts at column {name!r}" if name else top for top, name in pairs if top]
        lines[-1] = f"Headings over groups of columns: {line_of(groups)}"
    return lines if len(lines) <= HEAD_ROWS else [*lines[:_TITLE_ROWS], *lines[-_TITLE_ROWS:]]  # Around another table.


def _by_name(names: Row, cells: Row) -> str:
    return line_of([f"{name}: {cell}" if name else cell for name, cell in zip(names, cells, strict=True) if cell])


def _footnotes(grid: Grid, top: int, present: np.ndarray, width: int, notes: list[str]) -> list[Row]:
    """The last rows, if each has one cell and the first has a mark such as "Source:" or stands far below.

    A record may lack all but its name, so any other cell needs two signs: an empty row above, the wrong type, or prose.
    """
    tail = present[-_TAIL_ROWS:]
    sparse = len(tail)
    while width > 1 and sparse > 1 and _may_be_footnote(grid, tail[sparse - 1], width):
        sparse -= 1
    if sparse == len(tail):
        return []
    rows = [grid.rows(at, 1)[0] for at in tail]
    typed, gaps = header.typed_columns(rows[:sparse]), _after_gaps(np.append(top, present))
    for index in range(sparse, len(rows)):
        column, cell = next((column, cell) for column, cell in enumerate(rows[index]) if cell)
        signs = (tail[index] in gaps) + (column in typed) + _is_prose(cell) if cell_type(cell) == "text" else 0
        if signs > 1 or _FOOTNOTE.match(cell) or (tail[index] in gaps and tail[index] - tail[index - 1] > _TAIL_ROWS):
            return rows[index:]
    if _is_prose(line_of(rows[-1])) or np.isin(tail[sparse:], gaps).any():
        notes.append(f"Kept the last row, {quoted_row(rows[-1])}, though it may be a footnote.")
    return []


def may_be_note(row: Row) -> bool:
    """Whether a row, seen by itself, is like a footnote."""
    cells = filled(row)
    return len(row) > len(cells) == 1 and (_is_prose(cells[0]) or bool(_FOOTNOTE.match(cells[0])))


def _is_prose(text: str) -> bool:
    return len(text.split()) > 2 or ": " in text


def _may_be_footnote(grid: Grid, at: int, width: int) -> bool:
    cells, length = filled(grid.rows(at, 1)[0]), grid.lengths[at] if grid.lengths else 0
    # A separator within a line of prose splits it into a few fields.
    return len(cells) == 1 or (width > length == len(cells) and bool(_FOOTNOTE.match(cells[0])))


def _taken(cells: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    first, span = (rows.item(0), rows.item(-1) - rows.item(0) + 1) if len(rows) else (0, 0)
    return cells.slice(first, span) if span == len(rows) else cells.slice(first, span).take(rows - first)


def _check_lengths(grid: Grid, options: ReadOptions, present: np.ndarray) -> list[str]:
    """Refuse a row with more cells than the header, since its values have shifted. Gives a note on short rows."""
    if not grid.lengths or not options.header_row:
        return []
    width = grid.lengths[options.header_row - 1]
    for column in grid.columns[width:]:
        if (found := pc.index(pc.is_valid(_taken(column, present)), True).as_py()) >= 0:
            row = present[found]
            raise InputError(
                f"Row {row + 1} ({quoted_row(grid.rows(row, 1)[0])}) has {grid.lengths[row]} "
                f"fields, but the header has {width}. Put quotes around values that hold {options.separator!r}, "
                f"or give the right separator, such as {spell_option('separator', ';')}, or the header's row."
            )
    short = [row for row in present.tolist() if grid.lengths[row] < width]
    return [f"{len(short)} row(s), from row {short[0] + 1}, end early; the rest is missing."] if short else []


def _body(grid: Grid, names: Row, present: np.ndarray, notes: list[str]) -> list[Column]:
    """The columns that have a name or a value."""
    cells = [_taken(column, present) for column in grid.columns]
    kept = [index for index, column in enumerate(cells) if names[index] or column.null_count < len(column)]
    places = grid.positions or range(len(cells))
    labels = unique_names(names[index] or f"Unnamed: {places[index]}" for index in kept)
    if apart := [at for at, (left, right) in enumerate(pairwise(kept), 1) if places[right] - places[left] > 1]:
        listed = line_of([repr(labels[at]) for at in apart])
        notes.append(f"An empty column stands before {listed}, so there may be several tables side by side.")
    return [
        Column(label, cells[index], _taken(grid.stored_as_text[index], present) if grid.stored_as_text else None)
        for index, label in zip(kept, labels, strict=True)
    ]
