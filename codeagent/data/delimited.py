"""Reading CSV, TSV and other delimited text."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice, zip_longest

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from codeagent.core.errors import InputError
from codeagent.data.aligned import aligned_rows
from codeagent.data.cells import ESCAPED_FORMULA, found_in
from codeagent.data.columns import Table
from codeagent.data.grid import Grid, columns_of, read_grid, unique_names
from codeagent.data.header import Row, cell_type, is_names
from codeagent.data.options import ReadOptions, spell_option

_SEPARATORS = "\t;,|"  # A tie goes to the first, since commas also occur in names and numbers.
_SEPARATOR_LINE = re.compile(rb'"?sep=([!#-~\t])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_TEXT_AFTER_QUOTE = r'(?m)(?:^|\t)"[^"\t\n]*"[^"\t\r\n]'
QUOTED_EMPTY_LINE = re.compile(rb'\n""\r?\n')  # How programs write a missing value in a table of one column.
_POSSIBLE_GAP = re.compile(r"\S(  +|[,;|]| (?=-?\d[\d.]*\s))\S.*")
_HEAD, _SHORT_TEXT = 32_000, 2**14
_MAX_CELLS_PER_CHARACTER = 20
_LONGEST_FIELD = 2**31 - 1


def read_delimited(text: memoryview, options: ReadOptions, as_text: Collection[str] = ()) -> Table:
    """`text` is valid UTF-8."""
    declared = _SEPARATOR_LINE.match(text)
    if declared:
        text = text[declared.end() :]  # The empty line stays, so rows keep their numbers.
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    head = str(text[: 4 * _HEAD], "utf-8", "ignore")[:_HEAD]
    separator = options.separator or (declared[1].decode() if declared else _find_separator(head))
    notes: list[str] = []
    may_be_aligned = separator == " " or not (options.separator or declared or separator in head.partition("\n")[0])
    starts_aligned = may_be_aligned and aligned_rows(head.splitlines()[:200])
    if starts_aligned and (rows := aligned_rows(str(text, "utf-8").splitlines())):
        separator, grid = " ", Grid(columns_of(rows))
    else:
        grid = _regular_grid(text, head, separator) or _irregular_grid(str(text, "utf-8"), separator, notes)
    if len(grid.columns) == 1 and len(gaps := _POSSIBLE_GAP.findall(head)) * 2 > head.count("\n"):
        notes.append(f"It was read as one column. If it has more, give {spell_option('separator', gaps[0][0])}.")
    if len(grid.columns) == 1 and QUOTED_EMPTY_LINE.search(text):
        grid = replace(grid, empty_rows_are_data=True)
    as_text = {*as_text, *(f"'{name}" for name in as_text)}  # The file may have escaped the name.
    table = read_grid(grid, replace(options, separator=separator), as_text)
    table.notes += notes
    return replace(table, frame=_unescaped(table.frame)) if found_in(text, ESCAPED_FORMULA) else table


def _unescaped(frame: pd.DataFrame) -> pd.DataFrame:
    """Remove the apostrophe that exporters, `write_table` included, put before text that looks like a formula."""
    texts = {
        name: cells.str.replace(f"^{ESCAPED_FORMULA}", r"\1", regex=True)
        for name, cells in frame.items()
        if cells.dtype == "str"
    }
    frame[list(texts)] = pd.DataFrame(texts)
    return frame.set_axis(unique_names(re.sub(f"^{ESCAPED_FORMULA}", r"\1", name) for name in frame), axis=1)


def _first_rows(head: str, separator: str) -> Iterator[list[str]]:
    return islice(csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True), 60)


def _widths(head: str, separator: str) -> list[int]:
    return [len(row) for row in _first_rows(head, separator) if row]


def _find_separator(head: str) -> str:
    """The separator that splits the most rows, and splits them most evenly."""
    scores = {}
    for separator in filter(head.__contains__, _SEPARATORS):
        widths = _widths(head, separator)
        split = [width for width in widths if width > 1]
        is_common = len(split) * 2 > len(widths) or min(widths[len(widths) // 2 :][:2], default=0) > 1
        if split and (widths[0] > 1 or (is_common and not _is_one_column(head, separator))):
            scores[separator] = len(split) + max(Counter(split).values())
    if scores:
        return max(scores, key=scores.__getitem__)
    return "," if max(_widths(head, ","), default=1) == 1 else "\t"


def _is_one_column(head: str, separator: str) -> bool:
    """Whether a first line of one word names a column of lists, and is no title above a header."""
    fields = list(_first_rows(head, separator))
    rows: list[Row] = [list(row) for row in zip(*zip_longest(*fields), strict=True)]
    is_word = re.match(r"\w+[\r\n]", head) is not None
    return is_word and all(fields[:-1]) and not any(is_names(rows, at) for at in range(1, min(len(rows), 10)))


def _regular_grid(text: memoryview, head: str, separator: str) -> Grid | None:
    """Read with Arrow, which is fast. None unless every line is one row, and all rows have the same width."""
    has_quotes = found_in(text, '"')
    if len(text) < _SHORT_TEXT and not has_quotes:  # Python has read it by the time that Arrow has started a thread.
        return None
    if f'{separator} "' in head or not (first := next(filter(None, _first_rows(head, separator)), None)):
        return None
    names = [str(index) for index in range(len(first))]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=len(text) > 2**20, block_size=2**22),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if not has_quotes:
        return Grid(table.columns)
    if separator == "\t" and found_in(text, _TEXT_AFTER_QUOTE):
        return None
    # Arrow accepts an unclosed quote and joins the lines after it, so compare the numbers of rows and lines.
    breaks = np.flatnonzero(np.asarray(text[:-1]) == ord("\n" if "\n" in head else "\r"))
    last_line = bytes(text[breaks[-1] + 1 :] if len(breaks) else text)
    return Grid(table.columns) if table.num_rows == len(breaks) + 1 and last_line.count(b'"') % 2 == 0 else None


def _irregular_grid(text: str, separator: str, notes: list[str]) -> Grid:
    try:
        rows = _quoted_rows(text, separator)
    except InputError:
        # Many programs write a TSV without quoting, since no value holds a tab.
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, quoting=csv.QUOTE_NONE))
        if separator not in "\t|" or len(set(map(len, filter(None, rows)))) > 1:
            raise
        notes.append("Its quotes do not enclose whole values, so each was kept as a character of its cell.")
    lengths = list(map(len, rows))
    if max(lengths, default=0) * len(rows) > _MAX_CELLS_PER_CHARACTER * len(text) + 10**6:
        longest = max(lengths)
        raise InputError(f"Row {lengths.index(longest) + 1} has {longest:,} fields, far more than the other rows.")
    return Grid(columns_of(rows), lengths)


def _quoted_rows(text: str, separator: str) -> list[list[str]]:
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    start = 0
    try:
        for row in reader:
            width = max(len(row), len(rows[-1]) if rows else 0)
            if reader.line_num - start > 1 and _are_rows(lines[start : reader.line_num], width, separator):
                raise csv.Error("it joins lines that are each a whole row")
            rows.append(row)
            start = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"Row {len(rows) + 1} has a stray or unclosed quote ({error}). "
            'Put the whole value in quotes, and write a quote within it as "".'
        ) from None
    return rows


def _are_rows(lines: list[str], width: int, separator: str) -> bool:
    """Whether each line has all the fields. Prose has commas too, so for those a number or date must line up."""
    rows = [line.rstrip().split(separator) if line.count(separator) == width - 1 else [] for line in lines]
    if width < 2 or not all(rows):
        return False
    kinds = (set(map(cell_type, cells)) for cells in zip(*rows, strict=False))
    return separator in "\t|" or any(kind in ({"number"}, {"date"}) for kind in kinds)
