"""Excel and OpenDocument workbooks."""

from __future__ import annotations

import io
import re
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, MergedCellsNotSupported, SheetTypeEnum

from codeagent.core.errors import InputError
from codeagent.data.cells import as_text
from codeagent.data.grid import Grid, columns_of
from codeagent.data.numbers import EXACT_IN_FLOAT

MAX_CELLS = 50_000_000
_NOTES_NAME = re.compile(r"notes?|read ?me|about|info|cover|instructions", re.IGNORECASE)


def read_sheets(data: bytes) -> dict[str, CalamineSheet]:
    """The sheets that hold anything."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        sheets = {name: _sheet(book, name) for name in names}
    except CalamineError as error:
        raise InputError(f"It cannot be opened as a workbook ({error}). Save it again, without a password.") from None
    return {name: sheet for name, sheet in sheets.items() if sheet.end is not None}


def _sheet(book: CalamineWorkbook, name: str) -> CalamineSheet:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return book.get_sheet_by_name(name, load_merged_cells=False)


def is_prose(sheet: CalamineSheet) -> bool:
    """One column of sentences, or one column under a name such as Notes."""
    if sheet.width > 1:
        return False
    cells = [row[0] for row in sheet.to_python(nrows=50) if row[0] != ""]
    sentences = sum(isinstance(cell, str) and len(cell.split()) > 4 for cell in cells)
    return _NOTES_NAME.fullmatch(sheet.name.strip()) is not None or sentences * 2 > len(cells)


def sheet_grid(sheet: CalamineSheet) -> Grid:
    bottom, right = sheet.end or (0, 0)
    if (bottom + 1) * (right + 1) > MAX_CELLS:
        raise InputError(f"It spans more than {MAX_CELLS:,} cells. Delete stray cells, or save it as CSV.")
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    floats = {index for row in rows for index, cell in enumerate(row) if type(cell) is float and not _is_whole(cell)}
    _spread_merged(rows, [area for area in sheet.merged_cell_ranges or () if area[0][1] <= right], floats)
    texts = [[str(int(cell)) if _is_whole(cell) else as_text(cell) for cell in row] for row in rows]
    return Grid(columns_of(texts), float_columns=frozenset(floats))


def _spread_merged(rows: list[list[Any]], areas: list[Any], floats: set[int]) -> None:
    """A label merged down several rows holds for each. A figure counts once, as it does in the sheet's own sums.

    Whole numbers are labels (a year, an order) where only other merged labels stand to their left.
    """
    spread = set()
    for (top, left), (last, _) in sorted(areas, key=lambda area: area[0][1]):
        for index in range(top + 1, min(last + 1, len(rows))):
            leads = all(cell == "" or (index, at) in spread for at, cell in enumerate(rows[index][:left]))
            if type(rows[top][left]) not in (int, float) or (leads and left not in floats):
                rows[index][left] = rows[top][left]
                spread.add((index, left))


def _is_whole(cell: Any) -> bool:
    return type(cell) is float and cell.is_integer() and abs(cell) <= EXACT_IN_FLOAT
