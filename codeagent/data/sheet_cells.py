"""A script that takes a workbook's path and a limit on memory, and gives its sheets' cells as JSON.

It runs in a process of its own because calamine sets aside memory for the whole rectangle around a sheet's cells, and
aborts if it cannot: two cells in a file of 5 kB can ask for 500 GB. It imports no more than it needs, to start quickly.
"""

from __future__ import annotations

import json
import re
import sys
import zipfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

MAX_CELLS = 50_000_000
_BASE_CELLS, _CELLS_PER_BYTE = 2_000_000, 50
_FORMULA = re.compile(rb"<(?:\w+:)?f\b[^>]*?(?:/>|>[^<]*</(?:\w+:)?f>)\s*(?:<(?:\w+:)?v\b[^>]*>([^<]*))?")
_ODS_FORMULA_WITHOUT_VALUE = re.compile(rb"<table:table-cell(?![^>]*(?:value=|string))[^>]*table:formula=[^>]*/>")


def sheets_of(path: Path) -> list[dict[str, Any]]:
    from python_calamine import CalamineWorkbook, MergedCellsNotSupported, SheetTypeEnum

    book, sheets, span = CalamineWorkbook.from_path(path), [], 0
    uncalculated, room = _uncalculated(path, book.sheet_names), _BASE_CELLS + _CELLS_PER_BYTE * path.stat().st_size
    for name in (each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet):
        try:
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
            merged = sheet.merged_cell_ranges
        except MergedCellsNotSupported:
            sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
        if sheet.start and sheet.end:
            span += (sheet.end[0] + 1) * sheet.width
            if span > MAX_CELLS or sheet.start[0] * sheet.width > MAX_CELLS // 5:
                raise MemoryError
            found = _cells(sheet, merged, room)
            room -= len(found["rows"]) * len(found["positions"])
            sheets.append({"name": name, "uncalculated": name in uncalculated, **found})
        del sheet  # Before the next one is loaded.
    return sheets


def _cells(sheet: Any, merged: list[Any], room: int) -> dict[str, Any]:
    """The rows and columns that hold anything, with their positions. They may make a table of `room` cells."""
    left, width = sheet.start[1], sheet.width
    rows = {at: row for at, row in enumerate(sheet.iter_rows(preserve_errors=True)) if row.count("") < width}
    _spread_merged(
        rows, [((top, first - left), last) for (top, first), (last, _) in merged if 0 <= first - left < width]
    )
    columns = {at: cells for at, cells in enumerate(zip(*rows.values(), strict=True)) if cells.count("") < len(rows)}
    if len(rows) * len(columns) > room:
        raise MemoryError
    return {
        "rows": list(rows),
        "positions": [left + at for at in columns],
        "texts": [list(map(_text, cells)) for cells in columns.values()],
        "stored_as_text": [[type(cell) is str for cell in cells] for cells in columns.values()],
    }


def _text(cell: Any) -> str:
    if type(cell) is float:
        return str(int(cell)) if cell.is_integer() and abs(cell) <= 2**53 else repr(cell)
    return cell.isoformat(" ") if type(cell) is datetime else str(getattr(cell, "value", cell))


def _spread_merged(rows: dict[int, list[Any]], areas: list[Any]) -> None:
    """Copy a merged label into each of its rows. A merged figure stays in one, as the sheet's own sums count it.

    A whole number is a label (a year, an order number) if it has only other merged labels to its left.
    """
    spread = set()
    for (top, left), last in sorted(areas, key=lambda area: area[0][1]):
        value = rows[top][left] if top in rows else ""
        for index in filter(rows.__contains__, range(top + 1, last + 1)):
            leads = all(cell == "" or (index, at) in spread for at, cell in enumerate(rows[index][:left]))
            if type(value) not in (int, float) or (leads and value == int(value)):
                rows[index][left] = value
                spread.add((index, left))


def _uncalculated(path: Path, names: list[str]) -> set[str]:
    """The sheets with a formula that has no value, or with only the zeros that a library leaves in place of values."""
    if path.suffix == ".xls":
        return set()
    archive = zipfile.ZipFile(path)
    parts = archive.namelist()
    if "xl/workbook.xml" not in parts:
        is_lacking = "content.xml" in parts and _ODS_FORMULA_WITHOUT_VALUE.search(archive.read("content.xml"))
        return set(names if is_lacking else ())
    book = archive.read("xl/workbook.xml")
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): f"xl/{link.get('Target')}".replace("xl//", "") for link in links}
    found = set()
    for sheet in ElementTree.fromstring(book).iterfind(".//{*}sheet"):
        part = next((targets.get(value) for key, value in sheet.items() if key.endswith("}id")), None)
        xml = archive.read(part) if part in parts else b""
        # Empty text is a value, and its cell has the type "str".
        values = {
            each[1] or b"str" * (b't="str"' in xml[xml.rfind(b"<", 0, each.start()) : each.start()])
            for each in (_FORMULA.finditer(xml) if b"f>" in xml else ())
        }
        if b"" in values or (values == {b"0"} and b'fullCalcOnLoad="1"' in book):
            found.add(sheet.get("name", ""))
    return found


def main() -> None:
    path = Path(sys.argv[1])
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # A lower limit may be in force already.
            resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[2]),) * 2)
    sys.stdout.write(json.dumps(sheets_of(path)))


if __name__ == "__main__":
    main()
