"""The query by which DuckDB, in the sandbox, reads files that are too large for memory.

The reader finds a text file's layout from its first rows. Every row is then checked here, to give each column a type.
"""

from __future__ import annotations

import csv
import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from codeagent.core.errors import InputError
from codeagent.core.text import clip
from codeagent.data.cells import MISSING_IN_TEXT
from codeagent.data.formats import errors_prefixed, read_tables
from codeagent.data.options import COMPRESSIONS, FORMATS, AmbiguousFile, ReadOptions, plain_name, spell_option
from codeagent.data.spellings import TEXT, Spelling, spellings, sql_text

_HEAD_BYTES, _BLOCK_BYTES, _BLOCKS_AHEAD = 2**17, 2**22, 8
_MOST_LINES_IN_A_ROW = 1000
_MOST_COLUMNS_IN_A_PATTERN = 100  # Beyond this, matching is slower than parsing.
_SAMPLE_ROWS, _SHOWN_ROWS = 1000, 3
_USUAL_COMPRESSION = 5
_TOTAL = re.compile(r"\b(sub|grand )?totals?\b|^(sum|gesamt|summe)$", re.IGNORECASE)


@dataclass
class Head:
    """What the start of one file shows."""

    path: Path
    columns: dict[str, str]
    rows: list[list[str]]
    options: ReadOptions
    is_parquet: bool = False
    row_count: int | None = None
    offset: int = 0
    """Of the first row of values, in bytes."""
    context: list[str] = field(default_factory=list)


@dataclass
class LargeTable:
    select: list[str]
    reader: str
    arguments: str
    columns: dict[str, str]
    options: ReadOptions
    notes: list[str] = field(default_factory=list)
    has_empty_rows: bool = False
    ends_in_totals: bool = False

    def query(self, name: str, constants: dict[str, list[Any]]) -> str:
        """`constants` are further columns, with a value for each file."""
        further = [
            f"[{', '.join(map(_literal, values))}][file_index::BIGINT + 1] AS {_name(column)}"
            for column, values in constants.items()
        ]
        files = f"{self.reader}(getvariable({sql_text(name)}), hive_partitioning = false{self.arguments})"
        filled = " OR ".join(f"c{number} IS NOT NULL" for number in range(len(self.select)))
        return f"SELECT {', '.join([*self.select, *further])} FROM {files}" + f" WHERE {filled}" * self.has_empty_rows


def size_in_memory(path: Path) -> int:
    """A rough one. That of a Parquet file can be a hundred times its size on disk."""
    if path.suffix.lower() == ".parquet":
        with _parquet(path) as file:
            sample = next(file.iter_batches(_SAMPLE_ROWS), None)
            return int(sample.nbytes * file.metadata.num_rows / len(sample)) if sample else 0
    return path.stat().st_size * (_USUAL_COMPRESSION if path.suffix.lower() in COMPRESSIONS else 1)


def head_of(path: Path, options: ReadOptions) -> Head:
    """Raises `InputError` if DuckDB could not read the file as the reader would."""
    if path.suffix.lower() == ".parquet":
        with _parquet(path) as file:
            kinds = {each.name: str(getattr(each.type, "value_type", each.type)) for each in file.schema_arrow}
            kinds |= {each.name: str(each.type) for each in file.schema_arrow if pa.types.is_nested(each.type)}
            batch = next(file.iter_batches(_SHOWN_ROWS), None)
            texts = [[_shown(cell) for cell in column] for column in batch.columns] if batch else []
            return Head(path, kinds, [*map(list, zip(*texts, strict=True))], options, True, file.metadata.num_rows)
    is_packed_otherwise = path.suffix != plain_name(path).suffix and path.suffix not in (".gz", ".zst")
    if FORMATS.get(plain_name(path).suffix.lower()) != "delimited" or is_packed_otherwise:
        raise InputError("Only CSV, TSV and Parquet files can be queried in place.")
    if (options.encoding or "utf8").lower().replace("-", "") not in ("utf8", "utf8sig"):
        raise InputError("Only UTF-8 text can be queried in place.")
    return _text_head(path, next(_blocks(path, 0, _HEAD_BYTES), b""), options)


def plan(heads: Sequence[Head], given: ReadOptions) -> LargeTable:
    """One table from files with the same columns."""
    first = heads[0]
    if len({name.casefold() for name in first.columns} - {"file_index"}) < len(first.columns):
        raise InputError("Its column names differ only in their capitals, or one is file_index, which SQL reserves.")
    if all(head.is_parquet for head in heads):
        # Without this, DuckDB would cast each file to the types of the first.
        differ = any(head.columns != first.columns for head in heads)
        kinds = {name: _widest({head.columns[name] for head in heads}) for name in first.columns}
        return LargeTable(["*"], "read_parquet", ", union_by_name = true" * differ, kinds, given)
    layouts = {(head.is_parquet, *head.columns, head.options.separator, head.options.header_row) for head in heads}
    if len(layouts) > 1:
        raise InputError("Its files differ in their format, their separator or the place of their columns.")
    scan = _Scan(heads, given)
    for head in heads:
        with errors_prefixed(head.path.name if len(heads) > 1 else None):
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


def _widest(kinds: set[str]) -> str:
    if len(kinds) == 1:
        return kinds.pop()
    return next((kind for start in ("str", "large_str", "double") for kind in kinds if kind.startswith(start)), "mixed")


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
    rows = csv.reader(io.StringIO(start[len(header) :].decode(), newline=""), delimiter=found.separator or " ")
    filled = [row for row in rows if "".join(row).strip()]
    if (
        found.separator == " "
        or len(filled) != len(table.frame)
        or any(len(row) != table.frame.shape[1] for row in filled)
    ):
        raise InputError("It is more than a header with rows of equal length below it.")
    kinds = {str(name): str(kind) for name, kind in table.frame.dtypes.items()}
    return Head(path, kinds, filled[:_SHOWN_ROWS], found, offset=len(header), context=table.context)


class _Scan:
    """Each column's spelling is the first that fits its examples. A cell that does not fit joins the examples."""

    def __init__(self, heads: Sequence[Head], given: ReadOptions) -> None:
        self._options = replace(heads[0].options, decimal=given.decimal or heads[0].options.decimal)
        self._separator = self._options.separator or ","
        self._names = list(heads[0].columns)
        typed = spellings(self._options)
        self._choices = [TEXT if any(head.columns[name] == "str" for head in heads) else typed for name in self._names]
        self._spellings = [choices[0] for choices in self._choices]
        self._examples: list[list[str]] = [[] for _ in self._names]
        self._notes: list[str] = []
        self._rows = ""  # The pattern, once a block has been parsed.
        self._has_empty_rows = self._ends_in_totals = False

    def check(self, head: Head) -> None:
        """A block is first matched whole, on any core, and is parsed only if that fails."""
        pending: deque[tuple[bytes, Future[bool]]] = deque()
        block = b""
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            for block in _blocks(head.path, head.offset, _BLOCK_BYTES):
                pending.append((block, pool.submit(_matches_whole, block, self._rows)))
                while len(pending) > (_BLOCKS_AHEAD if self._rows else 0):
                    self._settle(*pending.popleft())
            while pending:
                self._settle(*pending.popleft())
        last = block.rstrip().rpartition(b"\n")[2].decode()
        lacks_label = last.startswith(self._separator) and all(row[0] for row in head.rows)
        if lacks_label or any(_TOTAL.search(cell.strip('" ')) for cell in last.split(self._separator)):
            self._ends_in_totals = True
            self._notes.append(f"The last row of {head.path.name} is kept, but may hold totals: {clip(last, 200)!r}.")

    def table(self) -> LargeTable:
        options = self._settled_options()
        for number, spelling in enumerate(self._spellings):
            if spelling.option and spelling.setting is None:
                self._spellings[number] = _first_fit(spellings(options), self._examples[number])
        numbered = list(enumerate(self._spellings))
        stored = ", ".join(f"'c{number}': '{spelling.stored_as}'" for number, spelling in numbered)
        arguments = (
            f", auto_detect = false, header = false, skip = {options.header_row or 0}, "
            f"delim = {sql_text(self._separator)}, quote = '\"', escape = '\"', "
            f"nullstr = [{', '.join(map(sql_text, ['', *MISSING_IN_TEXT]))}], columns = {{{stored}}}"
        )
        select = [f"{spelling.sql(f'c{number}')} AS {_name(self._names[number])}" for number, spelling in numbered]
        kinds = {self._names[number]: spelling.kind for number, spelling in numbered}
        table = LargeTable(select, "read_csv", arguments, kinds, options, self._notes)
        return replace(table, has_empty_rows=self._has_empty_rows, ends_in_totals=self._ends_in_totals)

    def _settle(self, block: bytes, matched: Future[bool]) -> None:
        blank = self._separator.encode() * (len(self._names) - 1)
        if block.startswith(blank) or b"\n" + blank in block:
            self._has_empty_rows |= bool(re.search(b"(?m)^%b\r?\n" % re.escape(blank), block))
        if matched.result():
            return
        for number, cells in enumerate(self._parsed(block)):
            self._widen(number, pc.unique(cells))
        self._rows = self._pattern()

    def _parsed(self, block: bytes) -> list[pa.ChunkedArray]:
        names = [str(number) for number in range(len(self._names))]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(block) + 1),
                pyarrow.csv.ParseOptions(delimiter=self._separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid as error:
            raise InputError(f"One of its rows is unlike the rest ({clip(str(error), 200)}).") from None
        if b"\0" in block:
            raise InputError("It holds NUL bytes.")
        # A quote in such a file may be plain text, and would then swallow the rows up to the next one.
        if self._separator == "\t" and any(pc.any(pc.match_substring(cells, "\n")).as_py() for cells in table.columns):
            raise InputError("One of its quotes is closed only on a later line.")
        return list(table.columns)

    def _widen(self, number: int, cells: pa.Array) -> None:
        while misfits := _misfits(cells, before := self._spellings[number]):
            self._examples[number] += misfits
            self._spellings[number] = after = _first_fit(self._choices[number], self._examples[number])
            if after.kind == "str" != before.kind:
                name, example = self._names[number], clip(self._examples[number][-1], 80)
                self._notes.append(f"Column {name!r} stays text: it holds {example!r}.")

    def _pattern(self) -> str:
        """For a block of rows that fit the spellings."""
        if len(self._names) > _MOST_COLUMNS_IN_A_PATTERN:
            return ""
        separator = rf"\x{ord(self._separator):02x}"
        bare, quoted = rf'{separator}"\r\n', r'"\n' if self._separator == "\t" else '"'
        fields = [f'(?:{spelling.cell(bare)}|"{spelling.cell(quoted)}")' for spelling in self._spellings]
        return rf"^(?:{separator.join(fields)}\r?\n)*$"

    def _settled_options(self) -> ReadOptions:
        """A column that leaves an option open takes it from the others, if they agree."""
        settled: dict[str, Any] = {}
        for option in ("decimal", "date_order"):
            settings = {spelling.setting for spelling in self._spellings if spelling.option == option}
            if len(settings - {None}) == 1:
                [settled[option]] = settings - {None}
            elif None in settings:
                number = next(
                    at for at, each in enumerate(self._spellings) if each.option == option and not each.setting
                )
                choices = (spell_option(option, each) for each in (".," if option == "decimal" else ("dmy", "mdy")))
                raise AmbiguousFile(
                    f"Column {self._names[number]!r} is ambiguous: {self._examples[number][-1]!r} has two readings, "
                    f"and nothing else in the file tells which. Give {' or '.join(choices)}."
                )
        return replace(self._options, **settled)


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
