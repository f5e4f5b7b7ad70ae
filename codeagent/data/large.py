"""The query by which DuckDB, in the sandbox, reads files that are too large for memory.

The reader finds a text file's layout from its first rows. Every row is then checked here, to give each column a type.
"""

from __future__ import annotations

import csv
import glob
import io
import math
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from codeagent.core.errors import InputError
from codeagent.core.text import clip
from codeagent.data.cells import EXACT_IN_FLOAT, MISSING_IN_TEXT
from codeagent.data.formats import errors_prefixed, read_tables
from codeagent.data.joining import common_options, disputed_note
from codeagent.data.options import (
    COMPRESSIONS,
    FORMATS,
    AmbiguousFile,
    ReadOptions,
    is_table_file,
    plain_name,
    spell_option,
)
from codeagent.data.spellings import TEXT, Spelling, spellings, sql_text

_HEAD_BYTES, _BLOCK_BYTES, _BLOCKS_AHEAD = 2**17, 2**22, 8
_MOST_LINES_IN_A_ROW = 1000
_MOST_COLUMNS_IN_A_PATTERN = 100  # Beyond this, matching is slower than parsing.
_SAMPLE_ROWS, _SHOWN_ROWS = 1000, 3
_USUAL_COMPRESSION = 5
_ROUNDING = 1e-6
_TOTAL = re.compile(r"\b(sub|grand )?totals?\b|^(sum|gesamt|summe)$", re.IGNORECASE)
_ROW_LABELS = "__index_level_0__"  # pandas stores these, and they are no column.
_KINDS = {"string": "str", "large_string": "str", "string_view": "str", "double": "float64", "date32[day]": "date"}
_FAMILIES = {"number": "u?int|float|decimal", "zoned time": "timestamp ", "time": "timestamp|date"}
# DuckDB would take a duration for a plain number.
_DURATIONS = {"duration[s]": "to_seconds({})", "duration[ms]": "to_milliseconds({})"}
_DURATIONS |= {"duration[us]": "to_microseconds({})", "duration[ns]": "to_microseconds({} // 1000)"}


@dataclass
class Head:
    """What the start of one file shows."""

    path: Path
    columns: dict[str, str]
    rows: list[list[str]]
    options: ReadOptions
    row_count: int | None = None
    """Only a Parquet file states it."""
    schema: str = ""
    """Likewise."""
    offset: int = 0
    """Of the first row of values, in bytes."""
    context: list[str] = field(default_factory=list)

    @property
    def separator(self) -> str:
        return self.options.separator or ","


class Reading(NamedTuple):
    """The pieces of the SELECT that reads a file."""

    columns: str
    reader: str
    arguments: str = ""
    conditions: tuple[str, ...] = ()
    schema: str = ""
    """Files whose types differ are read apart, since DuckDB would cast each to the types of the first."""

    def select(self, files: str, further: str) -> str:
        where = f" WHERE {' AND '.join(self.conditions)}" if self.conditions else ""
        source = f"{self.reader}({files}, hive_partitioning = false{self.arguments})"
        return f"SELECT {self.columns}{further} FROM {source}{where}"


@dataclass
class LargeTable:
    readings: dict[Path, Reading]
    columns: dict[str, str]
    options: ReadOptions
    notes: list[str] = field(default_factory=list)
    last_rows: dict[Path, tuple[str, str]] = field(default_factory=dict)
    """Each that looks like totals, with the SQL condition that finds it."""
    refusals: dict[Path, str] = field(default_factory=dict)
    """Why a file is not among the `readings`."""

    def query(self, name: str, constants: Mapping[str, list[Any]]) -> str:
        """The paths are in DuckDB's variable `name`. `constants` are further columns, with a value for each file."""
        selects = []
        for reading in dict.fromkeys(self.readings.values()):
            places = [at for at, each in enumerate(self.readings.values()) if each == reading]
            files = f"getvariable({sql_text(name)})"
            if len(places) < len(self.readings):
                files = f"list_select({files}, {[at + 1 for at in places]})"
            further = "".join(
                f", [{', '.join(_literal(values[at]) for at in places)}][file_index::BIGINT + 1] AS {_name(column)}"
                for column, values in constants.items()
            )
            selects.append(reading.select(files, further))
        return " UNION ALL ".join(selects)

    def leave_out_totals(self) -> None:
        """As in a small file, a row is left out only if every figure in it is the sum of its column."""
        numbers = [_name(name) for name, kind in self.columns.items() if kind in ("int64", "float64")]
        sums = ", ".join(["count(*)", *(f"sum({name})" for name in numbers)])
        for path, (line, is_last) in self.last_rows.items():
            import duckdb  # Only such a file makes the host wait for it.

            reading = self.readings[path]
            rows = reading.select(sql_text(glob.escape(str(path.resolve()))), f", {is_last} AS file_index")
            with duckdb.connect() as connection:
                groups = connection.execute(f"SELECT {sums} FROM ({rows}) GROUP BY file_index ORDER BY file_index")
                rest, *last = groups.fetchall()
            pairs = [pair for pair in zip(rest[1:], last[0][1:], strict=True) if pair[1] is not None] if last else []
            if pairs and last[0][0] == 1 and all(math.isclose(a or 0, b, rel_tol=_ROUNDING) for a, b in pairs):
                self.readings[path] = reading._replace(conditions=(*reading.conditions, f"NOT {is_last}"))
                self.notes.append(f"Left out the row of totals that ends {path.name}: {clip(line, 200)!r}.")
            else:
                self.notes.append(f"The last row of {path.name} is kept, but may hold totals: {clip(line, 200)!r}.")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def is_delimited(path: Path) -> bool:
    """Whether its name says so, and DuckDB can unpack it."""
    suffix = plain_name(path).suffix.lower()
    is_packed_otherwise = path != plain_name(path) and path.suffix not in (".gz", ".zst")
    return (FORMATS.get(suffix) == "delimited" or suffix == ".txt") and not is_packed_otherwise


def size_in_memory(path: Path) -> int:
    """A rough one. That of a Parquet file can be a hundred times its size on disk."""
    if is_parquet(path):
        with _parquet(path) as file:
            sample = next(file.iter_batches(_SAMPLE_ROWS), None)
            return int(sample.nbytes * file.metadata.num_rows / len(sample)) if sample else 0
    return path.stat().st_size * (_USUAL_COMPRESSION if path.suffix.lower() in COMPRESSIONS else 1)


def head_of(path: Path, options: ReadOptions) -> Head:
    """Raises `InputError` if DuckDB could not read the file as the reader would."""
    if is_parquet(path):
        with _parquet(path) as file:
            kinds = {each.name: _kind(each.type) for each in file.schema_arrow if each.name != _ROW_LABELS}
            batch = next(file.iter_batches(_SHOWN_ROWS), None)
            texts = [[_shown(cell) for cell in batch[name]] for name in kinds] if batch else []
            rows = [*map(list, zip(*texts, strict=True))]
            return Head(path, kinds, rows, options, file.metadata.num_rows, str(list(file.schema_arrow)))
    if (options.encoding or "utf8").lower().replace("-", "") not in ("utf8", "utf8sig"):
        raise InputError("Only UTF-8 text can be queried in place.")
    return _text_head(path, next(_blocks(path, 0, _HEAD_BYTES), b""), options)


def sample_of(head: Head) -> dict[str, list[str | None]]:
    """The first cells of each column of text. Those of numbers and dates would say little of their range."""
    names = [name for name, kind in head.columns.items() if kind == "str"]
    if is_parquet(head.path):
        with _parquet(head.path) as file:
            batch = next(file.iter_batches(_SAMPLE_ROWS, columns=names), None)
            return batch.to_pydict() if batch else {}
    rows = _rows(next(_blocks(head.path, head.offset, _HEAD_BYTES // 2), b""), head.separator)[:_SAMPLE_ROWS]
    columns = dict(zip(head.columns, zip(*rows, strict=False), strict=False))
    return {
        name: [None if cell.strip() in ("", *MISSING_IN_TEXT) else cell.strip() for cell in columns.get(name, ())]
        for name in names
    }


def plan(heads: Sequence[Head], given: ReadOptions) -> LargeTable:
    """One table from files with the same columns, which are all Parquet or all text."""
    first = heads[0]
    if len({name.casefold() for name in first.columns} - {"file_index"}) < len(first.columns):
        why = "Its column names differ only in their capitals, or one is file_index, which SQL reserves."
        return LargeTable({}, {}, given, refusals={head.path: why for head in heads})
    if is_parquet(first.path):
        return _parquet_table(heads, given)
    scan = _Scan(heads)
    for head in heads:
        scan.check(head)
    return scan.table()


@contextmanager
def _parquet(path: Path) -> Iterator[Any]:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except pa.ArrowException as error:
        raise InputError(f"It cannot be read as Parquet ({error}).") from None


def _shown(cell: pa.Scalar) -> str:
    return "" if not cell.is_valid else str(cell.cast(pa.string()) if pa.types.is_temporal(cell.type) else cell)


def _kind(stored: pa.DataType) -> str:
    if pa.types.is_timestamp(stored):
        return f"timestamp {stored.tz or ''}".strip()
    name = str(stored.value_type if pa.types.is_dictionary(stored) else stored)
    return _KINDS.get(name, name)


def _parquet_table(heads: Sequence[Head], options: ReadOptions) -> LargeTable:
    table = LargeTable({}, {}, options)
    for name in heads[0].columns:
        kinds = sorted({head.columns[name] for head in heads} - {"null"}) or ["null"]
        families = {next((key for key in _FAMILIES if re.match(_FAMILIES[key], kind)), kind) for kind in kinds}
        floats = [kind for kind in kinds if kind.startswith("float")]
        is_nested = all("<" in kind or kind in _DURATIONS for kind in kinds)
        if (len(families) > 1 and not is_nested) or (floats and any(_is_too_exact(head, name) for head in heads)):
            table.notes.append(disputed_note(name))
            kinds, floats = ["str"], []
        table.columns[name] = (floats or kinds)[-1]
    for head in heads:
        cells = (_converted(name, head.columns[name], kind) for name, kind in table.columns.items())
        table.readings[head.path] = Reading(", ".join(cells), "read_parquet", schema=head.schema)
    return table


def _is_too_exact(head: Head, column: str) -> bool:
    """Whether floats could not hold its values."""
    if head.columns[column] not in ("int64", "uint64"):
        return head.columns[column].startswith("decimal")
    with _parquet(head.path) as file:
        extremes = (pc.min_max(batch[column]).as_py().values() for batch in file.iter_batches(columns=[column]))
        return any(abs(extreme or 0) > EXACT_IN_FLOAT for both in extremes for extreme in both)


def _converted(column: str, stored: str, wanted: str) -> str:
    name = _name(column)
    cell = "NULL" if stored == "null" else _DURATIONS.get(stored, "{}").format(name)
    if wanted == "str" != stored:
        cell = f"CAST({cell} AS VARCHAR)"
    return name if cell == name else f"{cell} AS {name}"


def _text_head(path: Path, start: bytes, options: ReadOptions) -> Head:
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
    if found.separator == "," and mark is None:
        found = replace(found, decimal=table.options.decimal)
    lines = start.splitlines(keepends=True)
    header = b"".join(lines[: found.header_row or 0])
    filled = _rows(start[len(header) :], found.separator or " ")
    if (
        found.separator == " "
        or len(filled) != len(table.frame)
        or any(len(row) != table.frame.shape[1] for row in filled)
    ):
        raise InputError("It is more than a header with rows of equal length below it.")
    kinds = {str(name): str(kind) for name, kind in table.frame.dtypes.items()}
    if not is_table_file(path) and set(kinds.values()) == {"str"}:
        raise InputError("It may be no table, since no column holds numbers or dates.")
    return Head(path, kinds, filled[:_SHOWN_ROWS], found, offset=len(header), context=table.context)


def _rows(block: bytes, separator: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(block.decode(), newline=""), delimiter=separator)
    return [row for row in rows if "".join(row).strip()]


class _Scan:
    """Each column's spelling is the first that fits its examples. A cell that does not fit joins the examples."""

    def __init__(self, heads: Sequence[Head]) -> None:
        self._options = common_options([head.options for head in heads])
        typed = spellings(self._options)
        self._choices = {
            name: TEXT if any(head.columns[name] == "str" for head in heads) else typed for name in heads[0].columns
        }
        self._spellings = {name: choices[0] for name, choices in self._choices.items()}
        self._examples: dict[str, list[str]] = {name: [] for name in self._choices}
        self._checked: list[Head] = []
        self._table = LargeTable({}, {}, self._options)
        self._has_empty_rows = False
        self._last_lines: dict[Path, str] = {}

    def check(self, head: Head) -> None:
        try:
            with errors_prefixed(None):
                last = self._check_rows(head).rstrip().rpartition(b"\n")[2].decode()
        except InputError as error:
            self._table.refusals[head.path] = error.message
            return
        self._checked.append(head)
        cells = last.split(head.separator)
        lacks_label = last and not cells[0] and any(cells) and all(row[0] for row in head.rows)
        if lacks_label or any(_TOTAL.search(cell.strip('" ')) for cell in cells):
            self._last_lines[head.path] = last

    def table(self) -> LargeTable:
        options = self._settled_options()
        for name, spelling in self._spellings.items():
            if spelling.option and spelling.setting is None:
                self._spellings[name] = _first_fit(spellings(options), self._examples[name])
        readings = {head.path: self._reading(head) for head in self._checked}
        kinds = {name: spelling.kind for name, spelling in self._spellings.items()}
        last_rows = {head.path: self._last_row(head) for head in self._checked if head.path in self._last_lines}
        return replace(self._table, readings=readings, columns=kinds, options=options, last_rows=last_rows)

    def _last_row(self, head: Head) -> tuple[str, str]:
        """It is known by its text and its gaps."""
        line = self._last_lines[head.path]
        [cells] = _rows(line.encode(), head.separator) or [[]]
        tests = [
            f"trim(c{number}) = {sql_text(cell.strip())}" if cell else f"c{number} IS NULL"
            for number, (name, cell) in enumerate(zip(head.columns, cells, strict=False))
            if not cell or self._spellings[name].kind == "str"
        ]
        return line, f"coalesce({' AND '.join(tests) or 'false'}, false)"

    def _reading(self, head: Head) -> Reading:
        cells = {name: f"c{number}" for number, name in enumerate(head.columns)}
        stored = ", ".join(f"'{cell}': '{self._spellings[name].stored_as}'" for name, cell in cells.items())
        # Every row has been checked, and DuckDB's own check would refuse a mixture of line endings.
        arguments = (
            f", auto_detect = false, strict_mode = false, header = false, skip = {head.options.header_row or 0}, "
            f"delim = {sql_text(head.separator)}, quote = '\"', escape = '\"', "
            f"nullstr = [{', '.join(map(sql_text, ['', *MISSING_IN_TEXT]))}], columns = {{{stored}}}"
        )
        select = ", ".join(f"{each.sql(cells[name])} AS {_name(name)}" for name, each in self._spellings.items())
        filled = " OR ".join(f"{cell} IS NOT NULL" for cell in cells.values())
        return Reading(select, "read_csv", arguments, (f"({filled})",) if self._has_empty_rows else ())

    def _check_rows(self, head: Head) -> bytes:
        """A block is first matched whole, on any core, and is parsed only if that fails. Gives the last block."""
        pending: deque[tuple[bytes, Future[bool]]] = deque()
        block, pattern = b"", self._pattern(head) if self._checked else ""
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            for block in _blocks(head.path, head.offset, _BLOCK_BYTES):
                pending.append((block, pool.submit(_matches_whole, block, pattern)))
                while len(pending) > (_BLOCKS_AHEAD if pattern else 0):
                    pattern = self._settle(head, *pending.popleft()) or pattern
            while pending:
                self._settle(head, *pending.popleft())
        return block

    def _settle(self, head: Head, block: bytes, matched: Future[bool]) -> str:
        """Gives a new pattern if the block did not match the old one."""
        blank = head.separator.encode() * (len(head.columns) - 1)
        if block.startswith(blank) or b"\n" + blank in block:
            self._has_empty_rows |= bool(re.search(b"(?m)^%b\r?\n" % re.escape(blank), block))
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
                self._table.notes.append(f"Column {name!r} stays text: it holds {clip(misfits[0], 80)!r}.")

    def _pattern(self, head: Head) -> str:
        """For a block of rows that fit the spellings."""
        if len(head.columns) > _MOST_COLUMNS_IN_A_PATTERN:
            return ""
        separator = rf"\x{ord(head.separator):02x}"
        bare, quoted = rf'{separator}"\r\n', r'"\n' if head.separator == "\t" else '"'
        in_order = (self._spellings[name] for name in head.columns)
        fields = [f'(?:{spelling.cell(bare)}|"{spelling.cell(quoted)}")' for spelling in in_order]
        return rf"^(?:{separator.join(fields)}\r?\n)*$"

    def _settled_options(self) -> ReadOptions:
        """A column that leaves an option open takes it from the others, if they agree."""
        settled: dict[str, Any] = {}
        for option in ("decimal", "date_order"):
            settings = {spelling.setting for spelling in self._spellings.values() if spelling.option == option}
            if len(settings - {None}) == 1:
                [settled[option]] = settings - {None}
            elif None in settings:
                name = next(
                    name for name, each in self._spellings.items() if each.option == option and not each.setting
                )
                choices = (spell_option(option, each) for each in (".," if option == "decimal" else ("dmy", "mdy")))
                raise AmbiguousFile(
                    f"Column {name!r} is ambiguous: {self._examples[name][-1]!r} has two readings, "
                    f"and nothing else in the file tells which. Give {' or '.join(choices)}."
                )
        return replace(self._options, **settled)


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
    ends = pa.array([0, len(block)], pa.int64()).buffers()[1]
    text = pa.Array.from_buffers(pa.large_string(), 1, [None, ends, pa.py_buffer(block)])
    try:
        text.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return bool(pc.match_substring_regex(text.view(pa.large_binary()), pattern)[0].as_py())


def _blocks(path: Path, offset: int, size: int) -> Iterator[bytes]:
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


def _name(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def _literal(value: str | int | None) -> str:
    return "NULL" if value is None else sql_text(value) if isinstance(value, str) else str(value)
