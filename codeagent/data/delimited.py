"""Reading CSV, TSV and other delimited text."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from dataclasses import replace
from itertools import islice

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from codeagent.core.errors import InputError
from codeagent.data.cells import FORMULA_SIGN
from codeagent.data.columns import Table
from codeagent.data.grid import Grid, columns_of, read_grid, unique_names
from codeagent.data.options import ReadOptions, spell_option

_SEPARATORS = "\t;,|"  # A tie goes to the first, since commas also occur in names and numbers.
_SEPARATOR_LINE = re.compile(rb'"?sep=([!#-~\t])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_ESCAPED_FORMULA = rf"'('{{0,9}}\s*{FORMULA_SIGN})"
_HEAD = 32_000
_MAX_CELLS_PER_CHARACTER = 20
_LONGEST_FIELD = 2**31 - 1


def read_delimited(text: bytes, options: ReadOptions) -> Table:
    """`text` is valid UTF-8."""
    if b"\0" in text[:4]:
        raise InputError(
            f"It holds NUL bytes. If it is text, give its encoding, such as {spell_option('encoding', 'utf-16-le')}."
        )
    declared = _SEPARATOR_LINE.match(text)
    if declared:
        text = text[declared.end() :]  # The empty line stays, so rows keep their numbers.
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    head = text[: 4 * _HEAD].decode(errors="ignore")[:_HEAD]
    separator = options.separator or (declared[1].decode() if declared else _find_separator(head))
    grid = _regular_grid(text, head, separator) or _irregular_grid(text.decode(), separator)
    table = read_grid(grid, replace(options, separator=separator))
    has_escapes = b"'" in text and re.search(_ESCAPED_FORMULA, text.decode())
    return replace(table, frame=_unescaped(table.frame)) if has_escapes else table


def _unescaped(frame: pd.DataFrame) -> pd.DataFrame:
    """Remove the apostrophe that exporters, `write_table` included, put before text that looks like a formula."""
    texts = {
        name: cells.str.replace(f"^{_ESCAPED_FORMULA}", r"\1", regex=True)
        for name, cells in frame.items()
        if cells.dtype == "str"
    }
    frame[list(texts)] = pd.DataFrame(texts)
    return frame.set_axis(unique_names(re.sub(f"^{_ESCAPED_FORMULA}", r"\1", name) for name in frame), axis=1)


def _widths(head: str, separator: str) -> list[int]:
    rows = csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True)
    return [len(row) for row in islice(rows, 60) if row]


def _find_separator(head: str) -> str:
    """The separator that splits the most rows, and splits them most evenly."""
    scores = {}
    for separator in filter(head.__contains__, _SEPARATORS):
        widths = _widths(head, separator)
        split = [width for width in widths if width > 1]
        if split and (widths[0] > 1 or min(widths[len(widths) // 2 :][:2]) > 1 or len(split) * 2 > len(widths)):
            scores[separator] = len(split) + max(Counter(split).values())
    return max(scores, key=scores.__getitem__, default=",")


def _regular_grid(text: bytes, head: str, separator: str) -> Grid | None:
    """Read with Arrow, which is fast. None unless every line is one row, and all rows have the same width."""
    if f'{separator} "' in head or not (widths := _widths(head, separator)):
        return None
    names = [str(index) for index in range(widths[0])]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=len(text) > 2**20),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if b'"' not in text:
        return Grid(table.columns)
    # Arrow accepts an unclosed quote and joins the lines after it, so compare the numbers of rows and lines.
    line_end = b"\n" if "\n" in head else b"\r"
    lines = text.count(line_end) + (not text.endswith(line_end))
    last_line = text[text.rfind(line_end, 0, -1) + 1 :]
    return Grid(table.columns) if table.num_rows == lines and last_line.count(b'"') % 2 == 0 else None


def _irregular_grid(text: str, separator: str) -> Grid:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    try:
        rows.extend(reader)  # After an error, `rows` holds those before it.
    except csv.Error as error:
        raise InputError(
            f"Row {len(rows) + 1} has a stray or unclosed quote ({error}). "
            'Put the whole value in quotes, and write a quote within it as "".'
        ) from None
    lengths = list(map(len, rows))
    if max(lengths, default=0) * len(rows) > _MAX_CELLS_PER_CHARACTER * len(text) + 10**6:
        longest = max(lengths)
        raise InputError(f"Row {lengths.index(longest) + 1} has {longest:,} fields, far more than the other rows.")
    return Grid(columns_of(rows), lengths)
