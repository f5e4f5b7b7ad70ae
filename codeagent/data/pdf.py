"""The text and the ruled tables of a PDF."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from codeagent.core.errors import InputError
from codeagent.core.pdfs import page_tables, read_pages
from codeagent.data.columns import Readers, Table
from codeagent.data.grid import Grid, columns_of, line_of, read_grid
from codeagent.data.header import Row, cell_type
from codeagent.data.options import ReadOptions

MAX_PAGES_WITH_TABLES = 300


@dataclass
class _Found:
    rows: list[Row]
    context: list[str]
    last_page: int
    title: list[str]
    """The lines of the context that stand above it."""


def pdf_pages(source: Path | bytes) -> list[str]:
    """The text of each page. A scanned page has none."""
    return [page.text for page in read_pages(source)]


def pdf_readers(data: bytes) -> Readers:
    """The tables that are drawn with lines. Where others have their columns would be a guess, so they stay text."""
    tables: dict[str, _Found] = {}
    for page, drawn in enumerate(page_tables(data, MAX_PAGES_WITH_TABLES), 1):
        for number, found in enumerate(_tables_on(page, drawn), 1):
            last = next(reversed(tables.values()), None)
            if number == 1 and last and _continues(last, found):
                last.rows += found.rows[found.rows[0] == last.rows[0] :]
                last.context += [line for line in found.context if line not in last.context]
                last.last_page = found.last_page
            elif len(found.rows) > 1:
                tables[f"page {page} table {number}"] = found
    return {name: partial(_read_table, found) for name, found in tables.items()}


def _tables_on(page: int, drawn: list[dict[str, Any]]) -> Iterator[_Found]:
    for table in drawn:
        context = [
            line_of([f"{side} the table: {line}"]) for side in ("Above", "Below") for line in table[side.lower()]
        ]
        rows: list[Row] = [[cell and " ".join(cell.split()) for cell in row] for row in table["rows"]]
        if any(map(any, rows)):
            yield _Found(rows, context, page, context[: len(table["above"])])


def _continues(last: _Found, found: _Found) -> bool:
    """Whether a page's first table goes on from the page before: it has no names, or the same ones and no new title."""
    names, first = last.rows[0], found.rows[0]
    if found.last_page != last.last_page + 1 or len(first) != len(names):
        return False
    if first == names:
        return all(line in last.context for line in found.title)
    return list(map(cell_type, first)) == list(map(cell_type, last.rows[-1])) != list(map(cell_type, names))


def _read_table(found: _Found, options: ReadOptions, as_text: Collection[str]) -> Table:
    grid = Grid(columns_of(found.rows))
    try:
        table = read_grid(grid, options, as_text)
    except InputError as error:
        if type(error) is not InputError or options.header_row is not None:
            raise
        table = read_grid(grid, replace(options, header_row=0), as_text)  # One odd box must not hide the other tables.
        table.notes.append("It has no one row of column names, so every row was kept as data.")
    table.context[:0] = found.context
    return table
