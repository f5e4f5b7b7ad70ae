"""A large text file's layout, from its first rows, and each column's type, from a check of every row."""

from __future__ import annotations

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from codeagent.core.errors import InputError
from codeagent.core.text import clip
from codeagent.data.cells import (
    MISSING,
    MISSING_IN_TEXT,
    MISSING_SIGNS,
    anywhere,
    as_one_cell,
    found_in,
    trimmed,
    without,
)
from codeagent.data.codes import Codes, is_unproven, usual_mark
from codeagent.data.delimited import QUOTED_EMPTY_LINE
from codeagent.data.formats import errors_prefixed, read_tables
from codeagent.data.grid import may_be_note
from codeagent.data.header import quoted_row
from codeagent.data.joining import common_options, has_only_markers
from codeagent.data.large_table import SHOWN_ROWS, Head, LargeTable, Reading
from codeagent.data.notes import about_column, column_of, quoted
from codeagent.data.options import (
    COMPRESSIONS,
    AmbiguousFile,
    ReadOptions,
    is_table_file,
    spell_option,
)
from codeagent.data.spellings import TEXT, UNTIDY, Spelling, spellings
from codeagent.data.totals import KEPT_TOTALS, first_row_of_totals, may_be_summary, mentions_totals
from codeagent_guest.queries import sql_name, sql_text

_BLOCK_BYTES, _BLOCKS_AHEAD = 2**22, 8
_MOST_LINES_IN_A_ROW = 1000
_MARKER = "|".join(map(re.escape, MISSING_IN_TEXT))
_MOST_COLUMNS_IN_A_PATTERN = 100  # Beyond this, matching is slower than parsing.
_Cell = tuple[str, str]  # A column's name, and a text in it.


def text_head(path: Path, start: bytes, options: ReadOptions) -> Head:
    # The first rows may leave an option open that later ones settle, and here only the layout matters.
    for order, mark in product([options.date_order, "dmy", "mdy"], [options.decimal, "."]):
        try:
            [table] = read_tables(start, replace(options, date_order=order, decimal=mark), [])
            break
        except AmbiguousFile:
            continue
    else:
        raise InputError("Its first rows have several readings.")
    found = replace(table.options, date_order=options.date_order, decimal=mark and options.decimal)
    if found.separator == "," and mark != options.decimal:  # Only decimal commas make such a file ambiguous.
        [table] = read_tables(start, replace(options, date_order=order, decimal=","), [])
    if found.separator == ",":
        found = replace(found, decimal=table.options.decimal)
    lines = start.splitlines(keepends=True)
    header = b"".join(lines[: found.header_row or 0])
    filled = rows_in(start[len(header) :], found.separator or " ")
    if (
        found.separator == " "
        or len(filled) != len(table.frame)
        or any(len(row) != table.frame.shape[1] for row in filled)
    ):
        raise InputError("It is more than a header with rows of equal length below it.")
    kinds = {str(name): str(kind) for name, kind in table.frame.dtypes.items()}
    if not is_table_file(path) and set(kinds.values()) == {"str"}:
        raise InputError("It may be no table, since no column holds numbers or dates.")
    # A column that starts with nothing but NA may hold anything further down.
    kinds |= {name: "null" for name, cells in table.frame.items() if has_only_markers(cells)}
    notes = [note for note in table.notes if kinds.get(column_of(note) or "") == "str"]
    return Head(path, kinds, filled[:SHOWN_ROWS], found, offset=len(header), context=table.context, notes=notes)


def rows_in(block: bytes, separator: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(block.decode(), newline=""), delimiter=separator)
    return [row for row in rows if "".join(row).strip()]


class Scan:
    """Each column's spelling is the first that fits its examples. A cell that does not fit joins the examples."""

    def __init__(self, heads: Sequence[Head], given: ReadOptions) -> None:
        self._options = common_options([head.options for head in heads])
        typed = spellings(self._options)
        if not given.decimal and any(head.options.decimal == "," for head in heads):
            # Neither the first rows nor the custom of comma-separated files can settle this.
            self._options = replace(self._options, decimal=None)
            typed = spellings(replace(self._options, separator=None))
        self._choices = {
            name: TEXT if any(head.columns[name] == "str" for head in heads) else typed for name in heads[0].columns
        }
        self._spellings = {name: choices[0] for name, choices in self._choices.items()}
        self._examples: dict[str, list[str]] = {name: [] for name in self._choices}
        self._checked: list[Head] = []
        notes = {column_of(note): note for head in heads for note in head.notes}
        self._table = LargeTable({}, {}, self._options, list(notes.values()))
        self._has_empty_rows = False
        self._with_rows_of_gaps: set[Path] = set()
        self._with_rows_of_markers: set[Path] = set()
        self._last_lines: dict[Path, str] = {}
        self._first_totals: dict[Path, list[str]] = {}

    def check(self, head: Head) -> None:
        try:
            with errors_prefixed(None):
                last = self._check_rows(head).rstrip().rpartition(b"\n")[2].decode()
        except InputError as error:
            self._table.refusals[head.path] = error.message
            return
        self._checked.append(head)
        rows = rows_in(last.encode(), head.separator)
        cells = [cell.strip() for row in rows for cell in row]
        lacks_label = cells and not cells[0] and all(row[0] for row in head.rows)
        if lacks_label or may_be_summary(cells) or may_be_note([*cells]):
            self._last_lines[head.path] = last
        if (row := self._first_totals.get(head.path)) and [row] != rows:
            if not self._table.may_hold_subtotals:
                self._table.notes.append(KEPT_TOTALS.format(quoted_row([*row])))
            self._table.may_hold_subtotals = True

    def table(self) -> LargeTable:
        self._keep_codes_as_text()
        options = self._settled_options()
        for name, spelling in self._spellings.items():
            if spelling.option and spelling.setting is None:
                self._spellings[name] = _first_fit(spellings(options), self._examples[name])
            elif spelling.kind == "float64" and spelling.is_loose and not spelling.pattern:  # It has only markers.
                self._spellings[name] = TEXT[1]
            signs = [cell for cell in self._examples[name] if cell.strip() in MISSING_SIGNS]
            if signs and self._spellings[name].kind != "str":
                self._table.notes.append(
                    about_column(name, f"has cells with {signs[0]!r}, which were read as missing.")
                )
        readings = {head.path: self._reading(head) for head in self._checked}
        kinds = {name: spelling.kind for name, spelling in self._spellings.items()}
        last_rows = {head.path: self._last_row(head) for head in self._checked if head.path in self._last_lines}
        return replace(self._table, readings=readings, columns=kinds, options=options, last_rows=last_rows)

    def _keep_codes_as_text(self) -> None:
        """This reads the files again, but the first block rules out most columns of numbers."""
        columns = {name: Codes() for name, each in self._spellings.items() if each.may_be_codes}
        for block in self._blocks_again() if columns else ():
            columns = {name: codes for name, codes in columns.items() if codes.add(_values(block[name])).shapes}
            if not columns:
                return
        for name, codes in columns.items():
            if doubt := codes.doubt():
                self._spellings[name] = TEXT[1]
                self._table.notes.append(about_column(name, f"stays text: {doubt}."))

    def _blocks_again(self) -> Iterator[dict[str, pa.ChunkedArray]]:
        for head in self._checked:
            for block in blocks_of(head.path, head.offset, _BLOCK_BYTES):
                yield dict(zip(head.columns, _parsed(block, head), strict=True))

    def _last_row(self, head: Head) -> tuple[str, str]:
        """It is known by its text and its gaps."""
        line = self._last_lines[head.path]
        [cells] = rows_in(line.encode(), head.separator) or [[]]
        tests = [
            f"trim(c{number}) = {sql_text(cell.strip())}" if cell else f"c{number} IS NULL"
            for number, (name, cell) in enumerate(zip(head.columns, cells, strict=False))
            if not cell or self._spellings[name].kind == "str"
        ]
        return line, f"coalesce({' AND '.join(tests) or 'false'}, false)"

    def _reading(self, head: Head) -> Reading:
        cells = {name: f"c{number}" for number, name in enumerate(head.columns)}
        leaves_out = self._has_empty_rows and head.path not in self._with_rows_of_gaps
        # An empty row is left out, and one of nothing but NULL is not. Only text tells them apart, and it is slower.
        as_text = leaves_out and head.path in self._with_rows_of_markers
        read = {name: replace(each, is_loose=each.is_loose or as_text) for name, each in self._spellings.items()}
        markers = ["", *(() if as_text else MISSING_IN_TEXT)]
        stored = ", ".join(f"'{cell}': '{read[name].stored_as}'" for name, cell in cells.items())
        # Every row has been checked, and DuckDB's own check would refuse a mixture of line endings.
        arguments = (
            f", auto_detect = false, strict_mode = false, header = false, skip = {head.options.header_row or 0}, "
            f"delim = {sql_text(head.separator)}, quote = '\"', escape = '\"', "
            f"nullstr = [{', '.join(map(sql_text, markers))}], columns = {{{stored}}}"
        )
        select = ", ".join(f"{each.sql(cells[name])} AS {sql_name(name)}" for name, each in read.items())
        filled = " OR ".join(
            rf"regexp_matches({cell}, '[^\s\pZ]')" if read[name].is_loose else f"{cell} IS NOT NULL"
            for name, cell in cells.items()
        )
        return Reading(select, "read_csv", arguments, (f"({filled})",) if leaves_out else ())

    def _check_rows(self, head: Head) -> bytes:
        """A block is first matched whole, on any core, and is parsed only if that fails. Gives the last block."""
        pending: deque[tuple[bytes, Future[bool], Future[bool]]] = deque()
        block, pattern = b"", self._pattern(head) if self._checked else ""
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            for block in blocks_of(head.path, head.offset, _BLOCK_BYTES):
                pending.append((block, pool.submit(_fits, block, pattern), pool.submit(mentions_totals, block)))
                while len(pending) > (_BLOCKS_AHEAD if pattern else 0):
                    pattern = self._settle(head, *pending.popleft()) or pattern
            while pending:
                self._settle(head, *pending.popleft())
        return block

    def _settle(self, head: Head, block: bytes, matched: Future[bool], may_hold_totals: Future[bool]) -> str:
        """Gives a new pattern if the block did not match the old one."""
        lines, separator = b"\n" + block, rf"\x{ord(head.separator):02x}"
        gaps = rf'[{separator}" \t\xc2\xa0]*'
        empty_row = f"{gaps}{separator}{gaps}" if len(head.columns) > 1 else r"[ \t\xc2\xa0]*"
        self._has_empty_rows |= found_in(lines, rf"\n{empty_row}\r?\n")
        filler = rf'[{separator}"\t\f \x80-\xff]*'
        if found_in(lines, rf"[\r\n](?:{filler}(?:{_MARKER}))+{filler}[\r\n]"):
            self._with_rows_of_markers.add(head.path)
        if len(head.columns) == 1 and QUOTED_EMPTY_LINE.search(lines):
            self._with_rows_of_gaps.add(head.path)
        if not self._first_totals.get(head.path) and may_hold_totals.result():
            self._first_totals[head.path] = first_row_of_totals(_parsed(block, head))
        if matched.result():
            return ""
        for name, cells in zip(head.columns, _parsed(block, head), strict=True):
            self._widen(name, pc.unique(cells))
        return self._pattern(head)

    def _widen(self, name: str, cells: pa.Array) -> None:
        while misfits := _misfits(cells, before := self._spellings[name]):
            self._examples[name] += misfits
            self._spellings[name] = after = _first_fit(self._choices[name], self._examples[name])
            if after.kind == "str" != before.kind:
                self._table.notes.append(about_column(name, f"stays text: it holds {quoted(misfits[0])}."))

    def _pattern(self, head: Head) -> str:
        """For a block of rows that fit the spellings."""
        if len(head.columns) > _MOST_COLUMNS_IN_A_PATTERN:
            return ""
        separator = rf"\x{ord(head.separator):02x}"
        bare, enclosed = rf'{separator}"\r\n', r'"\n' if head.separator == "\t" else '"'
        in_order = (self._spellings[name] for name in head.columns)
        fields = [f'(?:{spelling.cell(bare)}|"{spelling.cell(enclosed)}")' for spelling in in_order]
        return rf"^(?:{separator.join(fields)}\r?\n)*$"

    def _settled_options(self) -> ReadOptions:
        """A column that leaves an option open takes it from the others, if they agree."""
        settled: dict[str, Any] = {}
        for option in ("decimal", "date_order"):
            settings = {name: each.setting for name, each in self._spellings.items() if each.option == option}
            shown = {name: setting for name, setting in settings.items() if setting}
            doubts = [(name, self._examples[name][-1]) for name in settings if name not in shown]
            if len(set(shown.values())) == 1:
                [settled[option]] = set(shown.values())
                doubts = self._against_custom(settled[option], settings, doubts) if option == "decimal" else []
            for name, cell in doubts:
                choices = (spell_option(option, each) for each in (".," if option == "decimal" else ("dmy", "mdy")))
                raise AmbiguousFile(
                    f"Column {name!r} is ambiguous: {cell!r} has two readings, "
                    f"and nothing else in the file tells which. Give {' or '.join(choices)}."
                )
        return replace(self._options, **settled)

    def _against_custom(self, mark: str, names: Collection[str], doubts: list[_Cell]) -> list[_Cell]:
        """The cells, such as 1.250, to which only lists or releases would give their unusual reading."""
        separator = self._options.separator
        cells = [(name, cell) for name in names for cell in self._examples[name] if usual_mark(separator) in cell]
        cells += doubts if separator == "," else []  # There, 1,250 usually means thousands.
        witnesses = (_values(block[name]) for block in self._blocks_again() for name in names)
        return cells if cells and not self._options.decimal and is_unproven(mark, separator, witnesses) else []


def _values(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return without(trimmed(cells.cast(pa.large_string())), MISSING)


def _parsed(block: bytes, head: Head) -> list[pa.ChunkedArray]:
    names = [str(number) for number in range(len(head.columns))]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(block),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(block) + 1),
            pyarrow.csv.ParseOptions(delimiter=head.separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise InputError(f"One of its rows is unlike the rest ({clip(str(error), 200)}).") from None
    if b"\0" in block:
        raise InputError("It holds NUL bytes.")
    # Arrow and DuckDB would each make something else of a stray quote. In a TSV file, one may well be plain text.
    ends, inner = rf"\x{ord(head.separator):02x}\r\n", r'[^"\n]' if head.separator == "\t" else '[^"]'
    if b'"' in block and not _matches_whole(block, rf'^(?:(?:"(?:{inner}|"")*"|[^"{ends}][^{ends}]*)?[{ends}])*$'):
        raise InputError("One of its quotes does not enclose a whole value.")
    return list(table.columns)


def _first_fit(choices: Sequence[Spelling], examples: list[str]) -> Spelling:
    cells = pa.array(examples, pa.string())
    return next(spelling for spelling in choices if not _misfits(cells, spelling))


def _misfits(cells: pa.Array, spelling: Spelling) -> list[str]:
    """The first cell that the spelling does not allow, if any."""
    at = pc.index(pc.match_substring_regex(cells, f"^(?:{spelling.cell()})$"), False).as_py()
    return [] if at < 0 else [cells[at].as_py()]


def _matches_whole(block: bytes, pattern: str) -> bool:
    if not pattern:
        return False
    try:
        as_one_cell(block).view(pa.large_string()).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return found_in(block, pattern)


def _fits(block: bytes, pattern: str) -> bool:
    text = as_one_cell(block).view(pa.large_string())
    return _matches_whole(block, pattern) and (block.isascii() or not anywhere(pc.match_substring_regex(text, UNTIDY)))


def blocks_of(path: Path, offset: int, size: int) -> Iterator[bytes]:
    """Whole rows, from the byte `offset` on."""
    with io.BufferedReader(pa.input_stream(path)) if path.suffix in COMPRESSIONS else path.open("rb") as file:
        file.read(offset)
        while block := file.read(size):
            parts = [block, file.readline(_BLOCK_BYTES)]
            quotes = sum(part.count(b'"') for part in parts if b'"' in part)
            while quotes % 2 and len(parts) < _MOST_LINES_IN_A_ROW and (line := file.readline(_BLOCK_BYTES)):
                parts.append(line)
                quotes += line.count(b'"')
            block = b"".join(parts)
            yield block if block.endswith(b"\n") else block + b"\n"
