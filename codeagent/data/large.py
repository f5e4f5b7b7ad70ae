"""How DuckDB, in the sandbox, is to read CSV and Parquet files that are too large for memory."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from codeagent.core.errors import InputError
from codeagent.data.cells import MISSING_IN_TEXT, has_long_integers
from codeagent.data.joining import disputed_note
from codeagent.data.large_table import SHOWN_ROWS, Head, LargeTable, Reading
from codeagent.data.large_text import Scan, blocks_of, rows_in, text_head
from codeagent.data.options import (
    COMPRESSIONS,
    FORMATS,
    ReadOptions,
    plain_name,
)
from codeagent_guest.queries import sql_name

_HEAD_BYTES, _SAMPLE_ROWS = 2**17, 1000
_USUAL_COMPRESSION = 5
_UNNAMED_INDEX = "__index_level_0__"  # As pandas stores it.
_KINDS = {"string": "str", "large_string": "str", "string_view": "str", "double": "float64", "date32[day]": "date"}
_FAMILIES = {"number": "u?int|float|decimal", "zoned time": "timestamp ", "time": "timestamp|date"}
# DuckDB would take a duration for a plain number.
_DURATIONS = {"duration[s]": "to_seconds({})", "duration[ms]": "to_milliseconds({})"}
_DURATIONS |= {"duration[us]": "to_microseconds({})", "duration[ns]": "to_microseconds({} // 1000)"}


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
            kinds = {each.name: _kind(each.type) for each in file.schema_arrow if not _is_row_numbers(each)}
            batch = next(file.iter_batches(SHOWN_ROWS), None)
            texts = [[_shown(cell) for cell in batch[name]] for name in kinds] if batch else []
            rows = [*map(list, zip(*texts, strict=True))]
            return Head(path, kinds, rows, options, file.metadata.num_rows, str(list(file.schema_arrow)))
    if (options.encoding or "utf8").lower().replace("-", "") not in ("utf8", "utf8sig"):
        raise InputError("Only UTF-8 text can be queried in place.")
    return text_head(path, next(blocks_of(path, 0, _HEAD_BYTES), b""), options)


def sample_of(head: Head) -> dict[str, list[str | None]]:
    """The first cells of each column of text. Those of numbers and dates would say little of their range."""
    names = [name for name, kind in head.columns.items() if kind == "str"]
    if is_parquet(head.path):
        with _parquet(head.path) as file:
            batch = next(file.iter_batches(_SAMPLE_ROWS, columns=names), None)
            return batch.to_pydict() if batch else {}
    rows = rows_in(next(blocks_of(head.path, head.offset, _HEAD_BYTES // 2), b""), head.separator)[:_SAMPLE_ROWS]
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
    scan = Scan(heads)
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


def _is_row_numbers(column: pa.Field) -> bool:
    return column.name == _UNNAMED_INDEX and re.match(f"null|{_FAMILIES['number']}", _kind(column.type)) is not None


def _shown(cell: pa.Scalar) -> str:
    if cell.is_valid and pa.types.is_temporal(cell.type):
        with suppress(pa.ArrowInvalid):  # On Windows, Arrow may find no time zones. Python has its own.
            return str(cell.cast(pa.string()))
    return str(cell) if cell.is_valid else ""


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
        return any(has_long_integers(batch[column]) for batch in file.iter_batches(columns=[column]))


def _converted(column: str, stored: str, wanted: str) -> str:
    name = sql_name(column)
    cell = "NULL" if stored == "null" else _DURATIONS.get(stored, "{}").format(name)
    if wanted == "str" != stored:
        cell = f"CAST({cell} AS VARCHAR)"
    return name if cell == name else f"{cell} AS {name}"
