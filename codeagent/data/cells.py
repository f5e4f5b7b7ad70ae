"""What a cell's text can mean, and the column of text that every format is brought to."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from codeagent.core.text import clip

# What pandas takes for missing, less "NA" and "None", which are also a country and a word.
MISSING_IN_TEXT = ("#N/A", "#NA", "<NA>", "N/A", "n/a", "NULL", "null", "NaN", "nan")
_SPREADSHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
_PLACEHOLDERS = (
    "NA",
    "na",
    "N/a",
    "n.a.",
    "N.A.",
    "None",
    "none",
    "Null",
    "NaT",
    "\\N",
    "-",
    "--",
    "–",
    "—",
    "?",
    "..",
)
MISSING = (*MISSING_IN_TEXT, *_SPREADSHEET_ERRORS, *_PLACEHOLDERS, ".")

FORMULA_SIGN = "[-+=@－＋＝＠]"
LAST_ASCII = 127
NO_TEXT = pa.scalar(None, pa.large_string())
NUMBER_LIKE = r"[-+−($€£¥₹ ]*[.,]?\d[\d.,．，'’ " "\u00a0\u202f" r"]*(?:[eE][-+]?\d+)?[-)$€£¥₹ ]*"
_NUMBER_LIKE = re.compile(NUMBER_LIKE)


@dataclass(frozen=True)
class Column:
    name: str
    cells: pa.ChunkedArray
    """Trimmed text, null where empty."""
    holds_floats: bool = False
    """The format stored real numbers here, so a point in the text is a decimal point."""


def text_array(cells: Sequence[str | None]) -> pa.ChunkedArray:
    return pa.chunked_array([pa.array(cells, pa.large_string())])


def as_text(value: Any) -> str | None:
    """A typed cell, spelled so that reading it back loses nothing."""
    if value is None or isinstance(value, str):
        return value
    return value.isoformat(" ") if isinstance(value, datetime) else str(value)


def byte_range(cells: pa.ChunkedArray) -> tuple[int, int]:
    """Bounds on the bytes of a column. They rule out whole passes over it at a hundredth of their cost."""
    parts = [part for chunk in cells.chunks if len(chunk) and (part := _bytes_of(chunk)).size]
    return min((part.min() for part in parts), default=255), max((part.max() for part in parts), default=0)


def _bytes_of(chunk: pa.LargeStringArray) -> np.ndarray:
    _, offsets, data = chunk.buffers()
    ends = np.frombuffer(offsets, np.int64, len(chunk) + 1, chunk.offset * 8)
    return np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]]


def trimmed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    lowest, highest = byte_range(cells)
    if highest > LAST_ASCII:
        cells = pc.utf8_trim_whitespace(cells)
    elif lowest <= ord(" "):
        cells = pc.ascii_trim_whitespace(cells)
    lengths = pc.binary_length(cells)
    return pc.if_else(pc.cast(lengths, pa.bool_()), cells, NO_TEXT) if pc.min(lengths).as_py() == 0 else cells


def without(cells: pa.ChunkedArray, markers: Sequence[str]) -> pa.ChunkedArray:
    marked = pc.is_in(cells, pa.array(markers, pa.large_string()))
    return pc.if_else(marked, NO_TEXT, cells) if anywhere(marked) else cells


def first_values(cells: pa.ChunkedArray, count: int) -> list[str]:
    head = cells.slice(0, count)
    values: list[str] = (cells.drop_null().slice(0, count) if head.null_count else head).to_pylist()
    return values


def matches(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def anywhere(mask: pa.ChunkedArray) -> bool:
    return bool(pc.any(mask).as_py())


def everywhere(mask: pa.ChunkedArray) -> bool:
    return bool(pc.all(mask).as_py())


def all_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    return all(pc.all(matches(part, pattern), min_count=0).as_py() for part in (cells.slice(0, 64), cells.slice(64)))


def cast(cells: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | None:
    try:
        pc.cast(cells.slice(0, 16), kind)  # Arrow does not stop at the first failure, and each one is slow.
        return pc.cast(cells, kind)
    except pa.ArrowInvalid:
        return None


def looks_numeric(text: str) -> bool:
    return _NUMBER_LIKE.fullmatch(text) is not None


def quoted(text: str) -> str:
    return repr(clip(text, 80))
