"""Columns of text to a typed DataFrame. A column gets a type only if every value in it has that type."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from codeagent.data import cells as text
from codeagent.data.cells import Column, all_match, anywhere, first_values, looks_like_date
from codeagent.data.codes import Codes, is_unproven, usual_mark
from codeagent.data.notes import about_column, quoted
from codeagent.data.options import AmbiguousFile, ReadOptions, spell_option

_LONG_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
_DIGIT = re.compile(r"\d")
_TYPED_WORD = re.compile(r"true|false|[-+]?inf(inity)?", re.IGNORECASE)
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s?(%|[^\W\d]{1,5}|°[CF])")
_DATE_NAME = re.compile(r"Date|(?i:datum|fecha|birth|(\b|_)(date|dob|day|time|timestamp|created|updated|due)(\b|_))")
_DATE_OR_CODE = re.compile(r"\d\d?[-.]\d\d?[-.]\d\d")
_NUMBER_OR_LIST = r"[1-9]\d?(?:,[1-9]\d?)?"


@dataclass
class Table:
    frame: pd.DataFrame
    options: ReadOptions
    """The given options, with those that were worked out from the file."""
    notes: list[str] = field(default_factory=list)
    """The reader's doubts, and what it left out, for the user and the model. They quote cells."""
    context: list[str] = field(default_factory=list)
    """What stood around the table and gives it meaning, such as its title, units and footnotes, as plain lines.

    A line about one column names its currency.
    """
    releases: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    """The distinct cells of each column of numbers that other files may yet show to be releases."""
    guess: AmbiguousFile | None = None
    """The doubt that only the custom of comma-separated files settled. Other files may yet show a decimal comma."""
    has_unproven_mark: bool = False
    """Its decimal mark is unusual, and no cell shows it but those that may be lists or releases."""
    needs_proven_mark: bool = False
    """That mark has made thousands of its numbers, as a decimal comma makes 1250 of 1.250."""
    totals: np.ndarray | None = None
    """Which rows were left out as totals."""


# By a table's name (None where it has none), the function that reads it, given the columns to leave as text.
Readers = dict[str | None, Callable[[ReadOptions, Collection[str]], Table]]


@dataclass(frozen=True)
class _Readings:
    """The possible values of a column, by the setting of the option that chooses among them."""

    column: Column
    option: str = ""
    values: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    doubt: str = ""
    """Why the column stays text, though it could be read otherwise."""
    may_be_lists: bool = False
    """It has only values such as 1,2, which is also how a survey lists choices."""
    releases: pa.ChunkedArray | None = None


def build_table(columns: list[Column], options: ReadOptions, as_text: Collection[str] = ()) -> Table:
    cells = [column.cells for column in columns]
    found = text.for_each_column(_readings, columns, cells)
    resolved = _resolve(found, options)
    finished = text.for_each_column(partial(_finish, given=options, resolved=resolved, as_text=as_text), found, cells)
    arrays = {column.name: values for column, (values, _) in zip(columns, finished, strict=True)}
    table = Table(pd.DataFrame(arrays, copy=False), resolved)
    table.releases = {each.column.name: each.releases for each in found if each.releases}
    marked = _concerned(found, "decimal")
    table.has_unproven_mark = bool(resolved.decimal and _is_unproven(resolved.decimal, marked, options.separator))
    table.needs_proven_mark = table.has_unproven_mark and _would_make_thousands(marked, options.separator)
    if marked and not options.decimal and all(len(each.values) > 1 for each in marked):
        table.guess = _ambiguity(marked[0])
    for column, (values, notes) in zip(columns, finished, strict=True):
        table.notes += [about_column(column.name, f"{note}.") for note in notes if note]
        if values.dtype.kind in "if" and (sign := text.CURRENCY.search("".join(first_values(column.cells, 3)))):
            table.context.append(about_column(column.name, f"is in {sign[0]}."))
    return table


def to_pandas(values: pa.ChunkedArray) -> Any:
    """Convert as pandas does, but use a nullable type where it would round integers or turn booleans into objects."""
    if pa.types.is_large_string(values.type):
        return pd.StringDtype(na_value=float("nan")).__from_arrow__(values)
    if values.null_count and pa.types.is_boolean(values.type):
        return pd.BooleanDtype().__from_arrow__(values)
    if values.null_count and values.type in _LONG_INTEGERS and text.has_long_integers(values):
        return _LONG_INTEGERS[values.type].__from_arrow__(values)
    if pa.types.is_timestamp(values.type) and values.type.tz:
        return values.to_pandas().array.copy()
    # This gives a writable array with one copy, in memory that Arrow has just freed, which is quicker than new memory.
    parts = [chunk.to_numpy(zero_copy_only=False) for chunk in values.chunks] or [values.to_numpy()]
    kind = np.result_type(*parts)
    return np.concatenate(parts, out=np.frombuffer(pa.allocate_buffer(len(values) * kind.itemsize), kind))


def _readings(column: Column) -> _Readings:
    if column.cells.null_count == len(column.cells):
        return _Readings(column, "", {"": pc.cast(column.cells, pa.float64())})
    first = next((value for value in first_values(column.cells, 8) if value not in text.MISSING), None)
    if first and not (text.looks_numeric(first) or looks_like_date(first) or _TYPED_WORD.fullmatch(first)):
        return _Readings(column)
    cells = text.without(column.cells, text.MISSING) if _may_hold_markers(column.cells) else column.cells
    if cells.null_count == len(cells):
        return _Readings(column)
    [first] = first_values(cells, 1)
    if dates := text.date_readings(cells):
        if _DATE_OR_CODE.fullmatch(first) and not _DATE_NAME.search(column.name):
            return _Readings(column, doubt=f"{quoted(first)} may be a date or a code")
        return _Readings(column, "date_order", dates)
    if first.lower() in ("true", "false"):
        lower = pc.ascii_lower(cells)
        is_boolean = all_match(lower, "true|false") and not _is_stored_text(column)
        return _Readings(column, "", {"": pc.equal(lower, "true")} if is_boolean else {})
    return _numbers(column, cells, first)


def _may_hold_markers(cells: pa.ChunkedArray) -> bool:
    """Every marker of a missing value has a letter, or at most two characters."""
    lowest, highest = text.byte_range(cells)
    return highest > ord(":") or (lowest < ord("0") and text.shortest(cells) <= 2)


def _is_stored_text(column: Column) -> bool:
    is_text = column.stored_as_text
    return is_text is not None and not anywhere(pc.and_not(pc.is_valid(column.cells), is_text))


def _numbers(column: Column, cells: pa.ChunkedArray, first: str) -> _Readings:
    values = text.number_readings(cells)
    if not values:
        return _Readings(column)
    if column.stored_as_text is not None:
        texts, numbers = cells.filter(column.stored_as_text), cells.filter(pc.invert(column.stored_as_text))
        # Among numbers, text is a slip of the hand, unless it was made text to keep a last zero.
        if _is_stored_text(column) or anywhere(text.matches(texts, r"\d+\.\d*0")):
            return _Readings(column, doubt=f"the file stores {quoted(first_values(texts, 1)[0])} as text")
        if texts.null_count == len(texts) or anywhere(pc.match_substring(numbers, ".")):
            point = values.get(".", values.get(""))
            return _Readings(column, "", {} if point is None else {"": point})
    if pa.types.is_integer(next(iter(values.values())).type) and first.isdigit():
        return _Readings(column, "decimal", values)
    codes = Codes().add(cells)
    if doubt := codes.doubt():
        return _Readings(column, doubt=doubt)
    may_be_lists = set(values) == {","} and all_match(cells, _NUMBER_OR_LIST)
    return _Readings(column, "decimal", values, may_be_lists=may_be_lists, releases=codes.releases)


def _resolve(found: list[_Readings], options: ReadOptions) -> ReadOptions:
    """Set `decimal` and `date_order` from the columns that have only one reading, if those agree."""
    settled: dict[str, Any] = {}
    for option in ("decimal", "date_order"):
        concerned = _concerned(found, option)
        single = [each for each in concerned if len(each.values) == 1]
        evidence = {key for each in single for key in each.values}
        if getattr(options, option) is not None or not concerned:
            continue
        if option == "decimal" and options.separator == "," and evidence != {","}:
            settled[option] = "."
        elif option == "decimal" and _rests_on_codes(concerned, evidence, options.separator):
            continue
        elif len(evidence) == 1 and not all(each.may_be_lists for each in single):
            settled[option] = evidence.pop()
        elif evidence == {","} == {usual_mark(options.separator)} and single == concerned:
            settled[option] = ","
    return replace(options, **settled)


def _concerned(found: list[_Readings], option: str) -> list[_Readings]:
    return [each for each in found if each.option == option and "" not in each.values]


def _rests_on_codes(marked: list[_Readings], marks: set[str], separator: str | None) -> bool:
    """Whether 1.250 would become 1250, against the separator's custom, for cells that may be lists or releases."""
    return _would_make_thousands(marked, separator) and all(_is_unproven(mark, marked, separator) for mark in marks)


def _would_make_thousands(marked: list[_Readings], separator: str | None) -> bool:
    open_cells = (each.column.cells for each in marked if len(each.values) > 1)
    return any(anywhere(pc.match_substring(cells, usual_mark(separator))) for cells in open_cells)


def _is_unproven(mark: str, marked: list[_Readings], separator: str | None) -> bool:
    witnesses = (text.without(each.column.cells, text.MISSING) for each in marked if each.values.keys() == {mark})
    return is_unproven(mark, separator, witnesses)


def _finish(
    readings: _Readings, given: ReadOptions, resolved: ReadOptions, as_text: Collection[str]
) -> tuple[Any, list[str | None]]:
    """A column's values for pandas, and the notes on it."""
    column, doubt = readings.column, readings.doubt
    if column.name in as_text:
        return to_pandas(column.cells), []
    values = _choose(readings, given, resolved)
    if values is None:
        notes = [f"stays text: {doubt}" if doubt else _why_text(column)]
        return to_pandas(column.cells if _is_stored_text(column) else _without_marker(column.cells)), notes
    notes = [_missing_note(column, values)]
    if readings.option != "date_order":
        notes.append(_serial_date_note(column, values))
    elif text.has_short_year(first := first_values(column.cells.filter(pc.is_valid(values)), 1)[0]):
        low, high = (moment.year for moment in pc.min_max(values).as_py().values())
        if high > date.today().year + 1:
            return to_pandas(column.cells), [f"stays text: the century of dates such as {quoted(first)} is not known"]
        notes.append(f"has years of two digits, which were read as {low} to {high}")
    return to_pandas(values), notes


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
    is_doubtful = readings.may_be_lists or (option == "decimal" and wanted == "." and given.separator == ",")
    return None if is_doubtful else next(iter(values.values()))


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


def _without_marker(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """N/A and its like are missing values, unless the column has empty cells too or several such words."""
    if cells.null_count or not anywhere(marked := text.among(cells, text.MISSING_IN_TEXT)):
        return cells
    return pc.if_else(marked, text.NO_TEXT, cells) if len(cells.filter(marked).unique()) == 1 else cells


def _why_text(column: Column) -> str | None:
    """Why a column that looks like numbers or dates is text."""
    sample = [value for value in first_values(column.cells, 20) if value not in text.MISSING]
    if not _DIGIT.search("".join(sample)):
        return None
    if all(map(looks_like_date, sample)):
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
        return f"stays text: its commas may part a list, or be decimal marks ({spell_option('decimal', ',')})"
    return None


def _missing_note(column: Column, values: pa.ChunkedArray) -> str | None:
    """A dash may stand for zero, and an error for a figure that exists."""
    if values.null_count == column.cells.null_count:
        return None
    cells = column.cells.filter(pc.is_null(values))
    signs = cells.filter(text.among(cells, text.MISSING_SIGNS))
    listed = ", ".join(map(quoted, signs.unique().to_pylist()))
    return f"has {len(signs):,} cell(s) with {listed}, which were read as missing" if listed else None


def _serial_date_note(column: Column, values: pa.ChunkedArray) -> str | None:
    if not _DATE_NAME.search(column.name):
        return None
    low, high = pc.min_max(values).as_py().values()
    if low is not None and 20_000 < low <= high < 60_000:
        return f"stays numbers, though {low} may be a spreadsheet's serial date (days since 1899-12-30)"
    return None
