"""How DuckDB, in the sandbox, is to read CSV and Parquet files that are too large for memory."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from codeagent.core.errors import InputError
from codeagent.data.cells import MISSING_IN_TEXT, has_long_integers
from codeagent.data.grid import unique_names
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
            return _parquet_head(path, file, options)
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
    scan = Scan(heads, given)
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


def _parquet_head(path: Path, file: Any, options: ReadOptions) -> Head:
    """The index that pandas stored is a column, unless it is only row numbers."""
    kinds = {each.name: _kind(each.type) for each in file.schema_arrow}
    head = Head(path, kinds, [], options, file.metadata.num_rows, str(list(file.schema_arrow)))
    stored = file.schema_arrow.pandas_metadata or {}
    indexes = stored.get("index_columns", [])
    for column in stored.get("columns", ()):
        name = column.get("field_name")
        if str(column.get("numpy_type")).startswith("period"):
            raise InputError(f"Column {name!r} holds periods, which SQL would take for plain numbers.")
        if indexes == [name] and column["name"] is None and re.match("null|u?int", kinds.get(name, "")):
            del kinds[name]
    batch = next(file.iter_batches(SHOWN_ROWS), None)
    texts = [[_shown(cell) for cell in batch[name]] for name in kinds] if batch else []
    # Of labels that count evenly, such as years or ids, pandas stores only the range.
    for index in (each for each in indexes if isinstance(each, dict) and each["name"] is not None):
        labels = range(index["start"], index["stop"], index["step"])
        if len(labels) == head.row_count:
            name = unique_names([*kinds, str(index["name"])])[-1]
            kinds[name], head.computed[name] = "int64", f"({labels.start} + {labels.step} * file_row_number)"
            texts.append(list(map(str, labels[: len(batch or ())])))
    return replace(head, rows=[*map(list, zip(*texts, strict=True))])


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
    casts = {}
    for name in heads[0].columns:
        if len({head.columns[name] for head in heads}) > 1:  # A column with no value has no type of its own.
            heads = [replace(h, columns=h.columns | {name: "null"}) if _is_blank(h, name) else h for h in heads]
        kinds = sorted({head.columns[name] for head in heads} - {"null"}) or ["null"]
        families = {next((key for key in _FAMILIES if re.match(_FAMILIES[key], kind)), kind) for kind in kinds}
        floats = [kind for kind in kinds if kind.startswith("float")]
        is_nested = all("<" in kind or kind in _DURATIONS for kind in kinds)
        if (len(families) > 1 and not is_nested) or (floats and any(_is_too_exact(head, name) for head in heads)):
            table.notes.append(disputed_note(name))
            kinds, casts[name] = ["str"], "VARCHAR"
        elif floats and kinds[1:]:  # DuckDB would round integers to floats of 32 bits.
            kinds, casts[name] = ["float64"], "DOUBLE"
        table.columns[name] = kinds[-1]
    for head in heads:
        with_nan = _may_hold_nan(head)
        head.computed |= {name: f"nullif({sql_name(name)}, 'NaN')" for name in with_nan}
        arguments = ", can_have_nan = true" if with_nan else ""  # Or DuckDB trusts statistics that leave NaN out.
        cells = (
            _converted(head, name, casts.get(name) if head.columns[name] != kind else None)
            for name, kind in table.columns.items()
        )
        table.readings[head.path] = Reading(", ".join(cells), "read_parquet", arguments, schema=head.schema)
    return table


def _is_blank(head: Head, column: str) -> bool:
    """Whether the file's statistics say that the column has no value."""
    with _parquet(head.path) as file:
        places = [at for at, each in enumerate(file.schema) if each.path == column]
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        counts = (group.column(at).statistics for group in groups for at in places)
        return bool(sum(each.null_count or 0 for each in counts if each) == head.row_count)


def _may_hold_nan(head: Head) -> set[str]:
    """SQL would take a NaN for the greatest of numbers. In a small file it is a missing value."""
    return {name for name, kind in head.columns.items() if kind.startswith("float")}


def _is_too_exact(head: Head, column: str) -> bool:
    """Whether floats could not hold its values."""
    if head.columns[column] not in ("int64", "uint64") or column in head.computed:
        return head.columns[column].startswith("decimal")
    with _parquet(head.path) as file:
        return any(has_long_integers(batch[column]) for batch in file.iter_batches(columns=[column]))


def _converted(head: Head, column: str, cast: str | None) -> str:
    name, stored = sql_name(column), head.columns[column]
    cell = "NULL" if stored == "null" else _DURATIONS.get(stored, "{}").format(head.computed.get(column, name))
    if cast:
        cell = f"CAST({cell} AS {cast})"
    return name if cell == name else f"{cell} AS {name}"
