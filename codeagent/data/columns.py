"""Columns of text to a typed DataFrame. A column gets a type only if every value in it has that type."""

from __future__ import annotations

import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from codeagent.data import cells as text
from codeagent.data.cells import (
    EXACT_IN_FLOAT,
    Column,
    anywhere,
    date_readings,
    first_values,
    looks_like_date,
    number_readings,
    quoted,
)
from codeagent.data.options import AmbiguousFile, ReadOptions, spell_option

_ROWS_WORTH_THREADS = 20_000
_TYPED_WORD = re.compile(r"true|false|[-+]?inf(inity)?", re.IGNORECASE)
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s?(%|[^\W\d]{1,5}|°[CF])")


@dataclass
class Table:
    frame: pd.DataFrame
    options: ReadOptions
    """The given options, with those that were worked out from the file."""
    notes: list[str] = field(default_factory=list)
    """The reader's doubts, and what it left out, for the user and the model. They quote cells."""
    context: list[str] = field(default_factory=list)
    """What stood around the table and gives it meaning, such as its title, units and footnotes, as plain lines."""


@dataclass(frozen=True)
class _Readings:
    """The possible values of a column, by the setting of the option that chooses among them."""

    column: Column
    option: str
    values: dict[str, pa.ChunkedArray]


def build_table(columns: list[Column], options: ReadOptions) -> Table:
    read = partial(_readings, options=options)
    if columns and len(columns[0].cells) >= _ROWS_WORTH_THREADS:
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            found = list(pool.map(read, columns))
    else:
        found = list(map(read, columns))
    resolved = _resolve(found, options)
    arrays, notes = {}, []
    for readings in found:
        values = _choose(readings, options, resolved)
        arrays[readings.column.name] = to_pandas(_clean_text(readings.column.cells) if values is None else values)
        if note := _why_text(readings.column) if values is None else _serial_date_note(readings.column, values):
            notes.append(f"Column {quoted(readings.column.name)} {note}.")
    return Table(pd.DataFrame(arrays, copy=False), resolved, notes)


def to_pandas(values: pa.ChunkedArray) -> Any:
    """Convert as pandas does, but use a nullable type where it would round integers or turn booleans into objects."""
    if pa.types.is_large_string(values.type):
        return pd.StringDtype(na_value=float("nan")).__from_arrow__(values)
    if values.null_count and pa.types.is_boolean(values.type):
        return pd.BooleanDtype().__from_arrow__(values)
    if values.null_count and pa.types.is_int64(values.type):
        extremes = pc.min_max(values).as_py().values()
        if any(abs(extreme or 0) > EXACT_IN_FLOAT for extreme in extremes):
            return pd.Int64Dtype().__from_arrow__(values)
    if pa.types.is_timestamp(values.type) and values.type.tz:
        return values.to_pandas().array.copy()
    # This gives a writable array with one copy. Joining the chunks in Arrow would take two.
    return np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in values.chunks] or [values.to_numpy()])


def may_be_typed(cell: str) -> bool:
    return text.looks_numeric(cell) or looks_like_date(cell) or _TYPED_WORD.fullmatch(cell) is not None


def _readings(column: Column, options: ReadOptions) -> _Readings:
    if column.cells.null_count == len(column.cells):
        return _Readings(column, "", {"": pc.cast(column.cells, pa.float64())})
    first = next((value for value in first_values(column.cells, 8) if value not in text.MISSING), None)
    if first and not may_be_typed(first):
        return _Readings(column, "", {})
    cells = text.without(column.cells, text.MISSING) if _may_hold_markers(column.cells) else column.cells
    return (
        _typed(column, cells, first_values(cells, 1)[0]) if cells.null_count < len(cells) else _Readings(column, "", {})
    )


def _may_hold_markers(cells: pa.ChunkedArray) -> bool:
    """Every marker of a missing value has a letter, or at most two characters."""
    lowest, highest = text.byte_range(cells)
    return highest > ord(":") or (lowest < ord("0") and pc.min(pc.binary_length(cells)).as_py() <= 2)


def _typed(column: Column, cells: pa.ChunkedArray, first: str) -> _Readings:
    if first.lower() in ("true", "false"):
        lower = pc.ascii_lower(cells)
        boolean = text.all_match(lower, "true|false")
        return _Readings(column, "", {"": pc.equal(lower, "true")} if boolean else {})
    if dates := date_readings(cells):
        return _Readings(column, "date_order", dates)
    return _Readings(column, "decimal", number_readings(cells, trust_points=column.holds_floats))


def _resolve(found: list[_Readings], options: ReadOptions) -> ReadOptions:
    """Set `decimal` and `date_order` from the columns that have only one reading, if those agree."""
    settled: dict[str, Any] = {}
    for option in ("decimal", "date_order"):
        concerned = [each for each in found if each.option == option and not each.column.holds_floats]
        evidence = {key for each in concerned if len(each.values) == 1 for key in each.values if key}
        if option == "decimal" and options.separator == "," and evidence != {","}:
            evidence = {"."} if evidence or any(len(each.values) > 1 for each in concerned) else set()
        if getattr(options, option) is None and len(evidence) == 1:
            settled[option] = evidence.pop()
    return replace(options, **settled)


def _choose(readings: _Readings, given: ReadOptions, resolved: ReadOptions) -> pa.ChunkedArray | None:
    values, option = readings.values, readings.option
    if not values or "" in values:
        return values.get("")
    wanted = getattr(resolved, option)
    if wanted in values:
        return values[wanted]
    if option == "date_order" and given.date_order:
        raise AmbiguousFile(
            f"The dates in column {quoted(readings.column.name)} are not in the order {given.date_order}. "
            f"They can be read with {_choices(readings)}."
        )
    if len(values) > 1:
        raise _ambiguity(readings)
    # Beside decimal points in a comma-separated file, "1,2" is more likely a list than a number.
    return None if option == "decimal" and wanted == "." and given.separator == "," else next(iter(values.values()))


def _ambiguity(readings: _Readings) -> AmbiguousFile:
    options = list(readings.values.values())
    first = options[0]
    other = next(values for values in options if not values.equals(first))
    row = max(pc.index(pc.not_equal(pc.cast(first, pa.string()), pc.cast(other, pa.string())), True).as_py(), 0)
    meanings = " or ".join(str(values[row].as_py()).removesuffix(" 00:00:00") for values in (first, other))
    return AmbiguousFile(
        f"Column {quoted(readings.column.name)} is ambiguous: {quoted(readings.column.cells[row].as_py())} could be "
        f"{meanings}, and nothing else in the file tells which. Give {_choices(readings)}."
    )


def _choices(readings: _Readings) -> str:
    return " or ".join(spell_option(readings.option, key) for key in readings.values)


def _clean_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Compose accents and replace no-break spaces, so that text that looks the same is equal."""
    cells = text.without(cells, text.MISSING_IN_TEXT)
    if text.byte_range(cells)[1] <= text.LAST_ASCII:
        return cells
    if anywhere(pc.match_substring_regex(cells, "[\u00a0\u0300-\u036f\u1160-\u11ff\u3099\u309a]")):
        return text.text_array([cell and plain_letters(cell) for cell in cells.to_pylist()])
    return cells


def plain_letters(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).replace("\u00a0", " ")


def _why_text(column: Column) -> str | None:
    """Why a column that looks like numbers or dates is text."""
    sample = [value for value in first_values(column.cells, 20) if value not in text.MISSING]
    if sample and all(map(looks_like_date, sample)):
        return f"stays text: not all of its values, such as {quoted(sample[0])}, are real dates in one order"
    if sum(map(looks_like_date, sample)) * 2 > len(sample):
        return f"stays text: {quoted(next(value for value in sample if not looks_like_date(value)))} is not a date"
    units = [found and found[1] for found in map(_WITH_UNIT.fullmatch, sample)]
    if len(set(units)) == 1 and units[0]:
        return f"stays text: its numbers carry a unit, as in {quoted(sample[0])}"
    if sum(map(text.looks_numeric, sample)) * 2 <= len(sample):
        return None
    cells = text.without(column.cells, text.MISSING).drop_null()
    strays = cells.filter(pc.invert(text.matches(cells, text.NUMBER_LIKE)))
    if 0 < len(strays) <= max(1, len(cells) // 10):
        return f"stays text: {quoted(strays[0].as_py())} is not a number"
    if not len(strays) and anywhere(pc.match_substring(cells, ",")):
        return "stays text: its numbers do not all use the file's decimal mark"
    return None


def _serial_date_note(column: Column, values: pa.ChunkedArray) -> str | None:
    if not re.search(
        r"(\b|_)(date|datum|day|fecha|time|timestamp|created|updated|due)(\b|_)", column.name, re.IGNORECASE
    ) or pa.types.is_temporal(values.type):
        return None
    low, high = pc.min_max(values).as_py().values()
    if low is not None and 20_000 < low <= high < 60_000:
        return f"stays numbers, though {low} may be a spreadsheet's serial date (days since 1899-12-30)"
    return None
