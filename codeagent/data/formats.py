"""The tables in a file of any format. Workbooks, Parquet and SQLite are read here; text formats have modules."""

from __future__ import annotations

import io
import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from codeagent.core.errors import InputError
from codeagent.data.cells import EXACT_IN_FLOAT, as_text
from codeagent.data.columns import Table, to_pandas
from codeagent.data.delimited import read_delimited
from codeagent.data.grid import Grid, columns_of, read_grid
from codeagent.data.json_tables import find_records, read_records
from codeagent.data.options import FORMATS, ReadOptions, spell_option

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

_SIGNATURES = {
    b"PAR1": "parquet",
    b"SQLite format 3\0": "sqlite",
    b"PK\3\4": "workbook",
    b"\xd0\xcf\x11\xe0": "workbook",
}
MAX_CELLS = 50_000_000
_NOTES_NAME = re.compile(r"notes?|read ?me|about|info|cover|instructions", re.IGNORECASE)
_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.large_string()}


# A function that reads each table of a file, by the table's name (None where it has none).
_Readers = dict[str | None, Callable[[ReadOptions], Table]]


def read_tables(
    source: Path | bytes,
    options: ReadOptions,
    notes: list[str],
    *,
    only_one: bool = False,
    any_lone_sheet: bool = False,
) -> Iterator[Table]:
    """The tables of a file, or the one that `options.sheet` names. Sheets that are left out are added to `notes`.

    A file with one nameless table ignores `sheet`. With `any_lone_sheet`, so does a file with one sheet: a sheet named
    March may be named April in the next file.
    """
    readers = _readers(source, options, notes)
    names = list(readers)
    if not names:
        raise InputError("It holds no table.")
    if options.sheet is not None and None not in names and not (any_lone_sheet and len(names) == 1):
        names = [pick_sheet(list(filter(None, names)), options.sheet)]
    if only_one and len(names) > 1:
        listed, example = ", ".join(map(repr, names)), spell_option("sheet", names[0] or "")
        raise InputError(f"It holds several tables: {listed}. Choose one, as in {example}.")
    for sheet in names:
        with errors_prefixed(sheet and f"sheet {sheet!r}"):
            yield readers[sheet](replace(options, sheet=sheet))


@contextmanager
def errors_prefixed(place: str | None) -> Iterator[None]:
    """Turn a failure to read into an `InputError` that starts with `place`, the file or sheet."""
    prefix = f"{place}: " if place else ""
    try:
        yield
    except InputError as error:
        raise type(error)(prefix + error.message) from None
    except OSError as error:
        raise InputError(f"{prefix}It cannot be read ({error.strerror or error}).") from error
    except RecursionError:
        raise InputError(f"{prefix}It is nested too deeply to be a table.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{prefix}It is not {error.encoding} text (byte {error.object[error.start]:#04x} on line {line}). Give its "
            f"encoding, such as {spell_option('encoding', 'cp1252')} or {spell_option('encoding', 'utf-16')}."
        ) from None
    except UnicodeError as error:
        raise InputError(f"{prefix}It holds text that is not valid Unicode ({error}).") from None


def format_of(source: Path | bytes) -> str:
    if isinstance(source, bytes):
        suffix, head = "", source[:64]
    else:
        with source.open("rb") as file:
            suffix, head = source.suffix.lower(), file.read(64)
    if not head:
        raise InputError("It is empty.")
    signed = next((name for signature, name in _SIGNATURES.items() if head.startswith(signature)), None)
    braced = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"[", b"{"))
    return signed or FORMATS.get(suffix) or ("json" if braced else "delimited")


def decode(data: bytes, options: ReadOptions) -> str:
    return data.decode(options.encoding or "utf-8").removeprefix("\ufeff")


def as_utf8(data: bytes, options: ReadOptions) -> bytes:
    return data if options.encoding is None and data.isascii() else decode(data, options).encode()


def pick_sheet(names: list[str], wanted: str) -> str:
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    if not alike:
        raise InputError(f"It has no sheet or table {wanted!r}. It has: {', '.join(map(repr, names))}.")
    return wanted if wanted in alike else alike[0]


def _readers(source: Path | bytes, options: ReadOptions, notes: list[str]) -> _Readers:
    kind = format_of(source)
    if kind == "parquet":
        return {None: partial(_read_parquet, source)}
    if kind == "sqlite":
        return {name: partial(read_database_table, source, name) for name in table_names(source)}
    data = source if isinstance(source, bytes) else source.read_bytes()
    if kind == "workbook":
        return _sheet_readers(data, options, notes)
    if kind == "delimited":
        return {None: partial(read_delimited, as_utf8(data, options))}
    text = decode(data, options)
    del data  # Free it first, since parsing takes several times the file's size in memory.
    return {key: partial(read_records, records) for key, records in find_records(text, lines=kind == "jsonl").items()}


def _sheet_readers(data: bytes, options: ReadOptions, notes: list[str]) -> _Readers:
    sheets = _open_sheets(data)
    prose = [name for name, sheet in sheets.items() if _is_prose(sheet)]
    if options.sheet is not None or len(prose) == len(sheets):
        prose = []
    notes += [f"Left out the sheet {name!r}, which holds notes." for name in prose]
    return {name: partial(_read_sheet, sheet) for name, sheet in sheets.items() if name not in prose}


def _open_sheets(data: bytes) -> dict[str, CalamineSheet]:
    """The sheets that hold anything."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        sheets = {name: _sheet(book, name) for name in names}
    except CalamineError as error:
        raise InputError(f"It cannot be opened as a workbook ({error}). Save it again, without a password.") from None
    return {name: sheet for name, sheet in sheets.items() if sheet.end is not None}


def _sheet(book: CalamineWorkbook, name: str) -> CalamineSheet:
    from python_calamine import MergedCellsNotSupported

    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _is_prose(sheet: CalamineSheet) -> bool:
    """Whether the sheet has one column, and either holds sentences or has a name such as Notes."""
    if sheet.width > 1:
        return False
    cells = [row[0] for row in sheet.to_python(nrows=50) if row[0] != ""]
    sentences = sum(isinstance(cell, str) and len(cell.split()) > 4 for cell in cells)
    return _NOTES_NAME.fullmatch(sheet.name.strip()) is not None or sentences * 2 > len(cells)


def _read_sheet(sheet: CalamineSheet, options: ReadOptions) -> Table:
    return read_grid(_sheet_grid(sheet), options)


def _sheet_grid(sheet: CalamineSheet) -> Grid:
    bottom, right = sheet.end or (0, 0)
    if (bottom + 1) * (right + 1) > MAX_CELLS:
        raise InputError(f"It spans more than {MAX_CELLS:,} cells. Delete stray cells, or save it as CSV.")
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    floats = {index for row in rows for index, cell in enumerate(row) if type(cell) is float and not _is_whole(cell)}
    _spread_merged(rows, [area for area in sheet.merged_cell_ranges or () if area[0][1] <= right], floats)
    texts = [[str(int(cell)) if _is_whole(cell) else as_text(cell) for cell in row] for row in rows]
    return Grid(columns_of(texts), float_columns=frozenset(floats))


def _spread_merged(rows: list[list[Any]], areas: list[Any], floats: set[int]) -> None:
    """Copy a merged label into each of its rows. A merged figure stays in one, as the sheet's own sums count it.

    A whole number is a label (a year, an order number) if it has only other merged labels to its left.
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


def _read_parquet(source: Path | bytes, options: ReadOptions) -> Table:
    with open_parquet(source) as file:
        return Table(parquet_frame(file.read()), options)


@contextmanager
def open_parquet(source: Path | bytes) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(pa.BufferReader(source) if isinstance(source, bytes) else source) as file:
            yield file
    except pa.ArrowException as error:
        raise InputError(f"It cannot be read as Parquet ({error}).") from None


def parquet_frame(table: pa.Table) -> pd.DataFrame:
    frame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_int64(column.type) and name in frame and frame[name].dtype == "float64":
            frame[name] = to_pandas(column)  # With gaps, pandas rounds large integers.
    return frame


@contextmanager
def _open_database(source: Path | bytes) -> Iterator[sqlite3.Connection]:
    address = ":memory:" if isinstance(source, bytes) else f"{source.resolve().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            if isinstance(source, bytes):
                database.deserialize(source)
            yield database
    except sqlite3.Error as error:
        raise InputError(f"It cannot be read as a SQLite database ({error}).") from None


def table_names(source: Path | bytes) -> list[str]:
    """The database's tables. Views are left out, since a view's query may never end."""
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
    with _open_database(source) as database:
        return [name for (name,) in database.execute(query)]


def read_database_table(source: Path | bytes, name: str, options: ReadOptions, limit: int = -1) -> Table:
    escaped = name.replace('"', '""')
    with _open_database(source) as database:
        cursor = database.execute(f'SELECT * FROM "{escaped}" LIMIT ?', (limit,))
        names = [column[0] for column in cursor.description]
        columns = list(zip(*cursor.fetchall(), strict=True)) or [()] * len(names)
    typed = {name: _database_column(values) for name, values in zip(names, columns, strict=True)}
    return Table(pd.DataFrame(typed, copy=False), options)


def _database_column(values: tuple[Any, ...]) -> Any:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) == 1 and (kind := _ARROW_TYPES.get(next(iter(kinds)))):
        return to_pandas(pa.chunked_array([pa.array(values, kind)]))
    return pd.Series(values, dtype="float64" if kinds <= {int, float} else object)
