"""The sheets of an Excel or OpenDocument workbook."""

from __future__ import annotations

import io
import json
import os
import re
import zipfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from subprocess import PIPE
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import python_calamine  # noqa: F401  # Its absence is named here, and not in the process that uses it.

from codeagent.core.errors import InputError
from codeagent.core.processes import output_of, start_python
from codeagent.data import sheet_cells
from codeagent.data.cells import text_array
from codeagent.data.columns import Readers, Table
from codeagent.data.grid import HEAD_ROWS, Grid, line_of, read_grid
from codeagent.data.options import ReadOptions

_BASE_MEMORY, _MEMORY_PER_BYTE = 700 * 2**20, 200
_NOTES_NAME = re.compile(r"notes?|read ?me|about|info|cover|instructions", re.IGNORECASE)
_SUFFIX_BY_PART = {"xl/workbook.xml": ".xlsx", "xl/workbook.bin": ".xlsb", "content.xml": ".ods"}
_ENCRYPTED_XLSX = "EncryptedPackage".encode("utf-16-le")


def workbook_suffix(data: bytes) -> str | None:
    """The suffix that fits a workbook's content. None for a zip archive that is no workbook."""
    if not data.startswith(b"PK"):
        return ".xlsx" if _ENCRYPTED_XLSX in data else ".xls"
    parts = zipfile.ZipFile(io.BytesIO(data)).namelist()
    return next((suffix for part, suffix in _SUFFIX_BY_PART.items() if part in parts), None)


def sheet_readers(data: bytes, options: ReadOptions, notes: list[str]) -> Readers:
    sheets = {sheet["name"]: sheet for sheet in _sheets(data)}
    prose = [name for name, sheet in sheets.items() if _is_prose(sheet)]
    if len(prose) == len(sheets):
        prose = []
    context = [line_of([f"Sheet {name!r}: {cell}"]) for name in prose for cell in sheets[name]["texts"][0]]
    if options.sheet is None:
        notes += [f"Left out the sheet {name!r}, which holds notes." for name in prose]
    names = [name for name in sheets if name not in prose or options.sheet is not None]
    return {name: partial(_read_sheet, sheets[name], context) for name in names}


def _sheets(data: bytes) -> Any:
    with TemporaryDirectory() as folder:
        path = Path(folder, f"book{workbook_suffix(data)}")  # Only with a suffix does calamine say why it failed.
        path.write_bytes(data)
        memory = _BASE_MEMORY + _MEMORY_PER_BYTE * len(data)
        arguments = ["-P", "-X", "utf8", sheet_cells.__file__, str(path), str(memory)]
        environment = os.environ | {"RUST_BACKTRACE": "0"}  # Rust hangs if it prints one with no memory left.
        child = start_python(arguments, environment, stdout=PIPE, stderr=PIPE)
        output, errors = output_of(child, memory)
    if not child.returncode:
        return [sheet for sheet in json.loads(output) if sheet["rows"] or sheet["uncalculated"]]
    failure = errors.decode(errors="replace").strip()
    if re.search("MemoryError|memory allocation|Cell limit|pointer is null", failure):
        raise InputError(
            f"Its sheets span more than {sheet_cells.MAX_CELLS:,} cells, or need far more memory than a file of its "
            "size should. Delete any stray cell far from the tables, or save each sheet as CSV."
        )
    if "PasswordError" in failure:
        raise InputError("It is protected by a password. Save a copy without one.")
    cause = failure.rpartition("\n")[2].split(": ", 1)[-1]
    raise InputError(f"It is a damaged workbook, or another kind of document ({cause}).")


def _is_prose(sheet: dict[str, Any]) -> bool:
    """Whether the sheet has one short column, and has a name such as Notes or holds sentences under no column name."""
    if len(sheet["texts"]) != 1 or len(sheet["rows"]) > HEAD_ROWS:
        return False
    words = [len(cell.split()) for cell in sheet["texts"][0]]
    has_name = words[0] <= 2 and sheet["rows"] == list(range(len(words)))
    has_sentences = sum(count > 4 for count in words) * 2 > len(words)
    return _NOTES_NAME.fullmatch(sheet["name"].strip()) is not None or (has_sentences and not has_name)


def _read_sheet(sheet: dict[str, Any], context: list[str], options: ReadOptions, as_text: Collection[str]) -> Table:
    if sheet["uncalculated"]:
        raise InputError("Its formulas were never calculated. Open it in a spreadsheet program, and save it again.")
    places = np.full(sheet["rows"][-1] + 1, -1)
    places[sheet["rows"]] = np.arange(len(sheet["rows"]))
    rows = pa.array(places, mask=places < 0)
    grid = Grid(
        [text_array(cells).take(rows) for cells in sheet["texts"]],
        stored_as_text=[pa.chunked_array([cells]).take(rows) for cells in sheet["stored_as_text"]],
        positions=sheet["positions"],
    )
    table = read_grid(grid, options, as_text)
    table.context += context
    return table
