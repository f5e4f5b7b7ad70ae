"""Columns of text, which is how most formats are first read, and the numbers or dates that such a column can mean."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

T = TypeVar("T")

# pandas' markers of a missing value, except "NA" and "None": those are also a country and a word.
MISSING_IN_TEXT = ("#N/A", "#NA", "<NA>", "N/A", "n/a", "NULL", "null", "NaN", "nan")
MISSING_WORDS = (*MISSING_IN_TEXT, "NA", "na", "N/a", "n.a.", "N.A.", "None", "none", "Null", "NaT", "\\N")
MISSING_SIGNS = ("-", "--", "–", "—", "?", ".", "..", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
MISSING = (*MISSING_WORDS, *MISSING_SIGNS)

FORMULA_SIGN = "[-+=@－＋＝＠]"
ESCAPED_FORMULA = rf"'('{{0,9}}\s*{FORMULA_SIGN})"
UNCOMPOSED = "\u00a0\u0300-\u036f\u1160-\u11ff\u3099\u309a"  # The no-break space, and accents that stand apart.
FULL_YEAR = r"(?:[12]\d{3}|9999|0001)"  # Databases write the last two for "no end" and "not set".
LAST_ASCII = 127
_ROWS_WORTH_THREADS, _SHORT_COLUMN, _FIRST_CELLS = 20_000, 1000, 200
NO_TEXT = pa.scalar(None, pa.large_string())
NUMBER_LIKE = r"[-+−($€£¥₹ ]*[.,]?\d[\d.,．，'’ " "\u00a0\u202f" r"]*(?:[eE][-+]?\d+)?[-)$€£¥₹ ]*"
_NUMBER_LIKE = re.compile(NUMBER_LIKE.replace("]*", "]*+"))  # Python would try every split of a run of spaces.

EXACT_IN_FLOAT = 2**53
_GROUP_MARKS = "'’ \u00a0\u202f"
CURRENCY = re.compile("[$€£¥₹]")
_DIGITS = {
    ".": rf"(?:\d+|[1-9]\d{{0,2}}(?:[,{_GROUP_MARKS}]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}})(?:\.\d*)?|\.\d+",
    ",": rf"(?:\d+|[1-9]\d{{0,2}}(?:[.{_GROUP_MARKS}]\d{{3}})+)(?:,\d+)?|,\d+",
}
# Digits before an exponent are never grouped.
_NUMBER_PATTERNS = {
    mark: rf"[-+]?(?:{digits}|(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)[eE][-+]?\d+|(?i:inf|infinity))"
    for mark, digits in _DIGITS.items()
}

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:end]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for end in (3, 4, None)}
_TIME = (
    r"(?:(?:T|,?\s+)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d{0,3})?)?"
    r"\s*(?P<half>[AP]M)?)?"
)
_DAY, _MONTH, _YEAR = r"(?P<d>\d\d?)(?:st|nd|rd|th)?", r"(?P<m>[a-z]{3,9})\.?", r"(?P<y>\d{4}|\d\d)"
_DATE_PATTERNS = [
    re.compile(date + _TIME, re.IGNORECASE | re.ASCII)
    for date in (
        rf"(?P<y>{FULL_YEAR})(?P<gap>[-/.])(?P<m>\d\d?)(?P=gap)(?P<d>\d\d?)",
        rf"(?P<a>\d\d?)(?P<gap>[-/.])(?P<b>\d\d?)(?P=gap)(?P<c>{FULL_YEAR})",
        r"(?P<a>\d\d?)(?P<gap>[-/])(?P<b>\d\d?)(?P=gap)(?P<c>\d\d)",
        r"(?P<a>\d\d)\.(?P<b>\d\d)\.(?P<c>\d\d)",  # Padded only, since 1.2.10 is a version.
        rf"{_DAY}\.?[-/ ]*{_MONTH},?[-/ ]*{_YEAR}",
        rf"{_MONTH}[- ]+{_DAY},?[- ]+{_YEAR}",
        rf"(?P<y>\d{{4}})[-/ ]{_MONTH}[-/ ]{_DAY}",
    )
]
_NO_DATE = re.compile(r"-?\d+(?:\.\d*)?|\D*")  # Most cells, which are so spared the patterns above.
_WITH_OFFSET = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.]+(Z|[-+]\d\d:?\d\d)")


@dataclass(frozen=True)
class Column:
    name: str
    cells: pa.ChunkedArray
    """Trimmed text, null where empty."""
    stored_as_text: pa.ChunkedArray | None = None
    """Which cells are text, in a format that gives its cells types."""


def text_array(cells: Sequence[str | None]) -> pa.ChunkedArray:
    return pa.chunked_array([pa.array(cells, pa.large_string())])


def for_each_column(work: Callable[[Any], T], items: Sequence[Any], cells: Sequence[pa.ChunkedArray]) -> list[T]:
    """`work` on the item of each column. The largest go first, so that the cores finish together."""
    if not cells or len(cells[0]) < _ROWS_WORTH_THREADS:
        return list(map(work, items))
    largest_first = sorted(range(len(cells)), key=lambda at: -cells[at].get_total_buffer_size())
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        started = {at: pool.submit(work, items[at]) for at in largest_first}
    return [started[at].result() for at in range(len(cells))]


def as_text(value: Any) -> str | None:
    """A typed cell as text from which the same value can be read back."""
    if value is None or isinstance(value, str):
        return value
    return value.isoformat(" ") if isinstance(value, datetime) else str(value)


def byte_range(cells: pa.ChunkedArray) -> tuple[int, int]:
    """The lowest and highest byte in a column. They cost a hundredth of a pass over it, and often rule one out."""
    parts = [part for chunk in cells.chunks if len(chunk) and (part := _bytes_of(chunk)).size]
    return min((part.min() for part in parts), default=255), max((part.max() for part in parts), default=0)


def shortest(cells: pa.ChunkedArray) -> int:
    """The number of bytes in the shortest cell, a missing one included."""
    offsets = (_layout(chunk)[1] for chunk in cells.chunks if len(chunk))
    return min((int((ends[1:] - ends[:-1]).min()) for ends in offsets), default=0)


def _bytes_of(chunk: pa.LargeStringArray) -> np.ndarray:
    data, ends = _layout(chunk)
    return data[ends[0] : ends[-1]]


def _layout(chunk: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of all cells, and the offsets at which each cell starts and the last one ends."""
    _, offsets, data = chunk.buffers()
    return np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int64, len(chunk) + 1, chunk.offset * 8)


def trimmed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Also compose accents and replace no-break spaces, so that text that looks the same is equal."""
    lowest, highest = byte_range(cells)
    if highest > LAST_ASCII:
        if anywhere(pc.match_substring_regex(cells, f"[{UNCOMPOSED}]")):
            cells = text_array(
                [c and unicodedata.normalize("NFC", c).replace("\u00a0", " ") for c in cells.to_pylist()]
            )
        cells = pc.utf8_trim_whitespace(cells)
    elif lowest <= ord(" "):
        cells = pc.ascii_trim_whitespace(cells)
    return cells if shortest(cells) else pc.if_else(pc.cast(pc.binary_length(cells), pa.bool_()), cells, NO_TEXT)


def among(cells: pa.ChunkedArray, markers: Sequence[str]) -> pa.ChunkedArray:
    return pc.is_in(cells, pa.array(markers, pa.large_string()))


def without(cells: pa.ChunkedArray, markers: Sequence[str]) -> pa.ChunkedArray:
    marked = among(cells, markers)
    return pc.if_else(marked, NO_TEXT, cells) if anywhere(marked) else cells


def first_values(cells: pa.ChunkedArray, count: int) -> list[str]:
    values: list[str] = cells.slice(0, count).to_pylist()
    if None in values:
        values = [value for value in cells.slice(0, _FIRST_CELLS).to_pylist() if value is not None][:count]
    return values if len(values) == count or len(cells) <= _FIRST_CELLS else cells.drop_null()[:count].to_pylist()


def matches(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def as_one_cell(text: bytes | memoryview | pa.Buffer) -> pa.Array:
    ends = pa.array([0, len(text)], pa.int64()).buffers()[1]
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, ends, pa.py_buffer(text)])


def found_in(text: bytes | memoryview | pa.Buffer, pattern: str) -> bool:
    """Arrow needs no copy of the text. The pattern is matched byte by byte."""
    return bool(pc.match_substring_regex(as_one_cell(text), pattern)[0].as_py())


def anywhere(mask: pa.ChunkedArray) -> bool:
    return bool(pc.any(mask).as_py())


def everywhere(mask: pa.ChunkedArray) -> bool:
    return bool(pc.all(mask).as_py())


def all_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    """Python tries the first cells, since Arrow compiles the pattern for each call and does not stop at a failure."""
    fits = re.compile(pattern, re.ASCII).fullmatch
    if not all(cell is None or fits(cell) for cell in cells.slice(0, _FIRST_CELLS).to_pylist()):
        return False
    parts = (cells.slice(_FIRST_CELLS, _SHORT_COLUMN), cells.slice(_FIRST_CELLS + _SHORT_COLUMN))
    return all(pc.all(matches(part, pattern), min_count=0).as_py() for part in parts if len(part))


def cast(cells: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | None:
    try:
        if len(cells) > _SHORT_COLUMN:
            pc.cast(cells.slice(0, 16), kind)  # Arrow does not stop at the first failure, and each one is slow.
        return pc.cast(cells, kind)
    except pa.ArrowInvalid:
        return None


def has_long_integers(cells: pa.Array | pa.ChunkedArray) -> bool:
    """Whether a float could round one of the integers, those in lists, structs and maps included."""
    if cells.type in (pa.int64(), pa.uint64()):
        return any(abs(extreme or 0) > EXACT_IN_FLOAT for extreme in pc.min_max(cells).as_py().values())
    if isinstance(cells, pa.ChunkedArray):
        return any(map(has_long_integers, cells.chunks))
    if pa.types.is_struct(cells.type):
        return any(map(has_long_integers, cells.flatten()))
    return hasattr(cells, "values") and has_long_integers(cells.values)


def looks_numeric(text: str) -> bool:
    return _NUMBER_LIKE.fullmatch(text) is not None


def _plain_numbers(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The column as numbers, if all are in the plain form that programs write. Codes such as 007 are not numbers."""
    first = "".join(first_values(cells, 1))  # A cast that fails is slow.
    if "," in first:
        return None
    if "." not in first and (integers := cast(cells, pa.int64())) is not None:
        hexadecimal = byte_range(cells)[1] > ord("9") and not all_match(cells, r"-?\d+")  # Arrow accepts 0x1F.
        return None if hexadecimal or _holds_codes(cells) else integers
    floats = cast(cells, pa.float64())
    if floats is None or _holds_codes(cells):
        return None
    low, high = pc.min_max(floats).as_py().values()
    if -EXACT_IN_FLOAT < low <= high < EXACT_IN_FLOAT:
        return floats
    return None if anywhere(matches(cells, r"[-+]?\d{16,}")) or not anywhere(pc.is_finite(floats)) else floats


def number_readings(cells: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    """The column's values by each decimal mark that fits all of it. The key is "" if the mark makes no difference."""
    plain = _plain_numbers(cells)
    if plain is not None:
        if pa.types.is_integer(plain.type):
            return {"": plain}
        if not all_match(cells, _NUMBER_PATTERNS[","]):
            return {".": plain}
    sample = first_values(cells, 8)
    if not any(map(looks_numeric, sample)):
        return {}
    cells = _plain_signs(cells, sample[0])
    readings = {mark: values for mark in _NUMBER_PATTERNS if (values := _numbers_with_mark(cells, mark)) is not None}
    if len(readings) == 2 and readings["."].equals(readings[","]):
        return {"": readings["."]}
    return readings


def _holds_codes(cells: pa.ChunkedArray) -> bool:
    """Whether a cell has a leading zero, or the plus of a telephone number."""
    for chunk in filter(len, cells.chunks):  # By their first bytes, which is several times quicker than a pattern.
        data, ends = _layout(chunk)
        firsts = data.take(ends[:-1], mode="clip") if data.size else data
        starts = (firsts == ord("0")).nonzero()[0]
        seconds = data.take(ends[starts] + 1, mode="clip")[ends[starts + 1] - ends[starts] > 1] if starts.size else b""
        could_be = b"+" in bytes(firsts) or re.search(rb"\d", bytes(seconds))
        if could_be and anywhere(matches(chunk, r"0\d.*|\+\d{8,}")):
            return True
    return False


def _has_no_decoration(cells: pa.ChunkedArray) -> bool:
    """Whether the cells are free of spaces, brackets, currency signs and apostrophes."""
    lowest, highest = byte_range(cells)
    return lowest >= ord("+") and highest <= LAST_ASCII


def _plain_signs(cells: pa.ChunkedArray, first: str) -> pa.ChunkedArray:
    """Drop the column's one currency sign, and write (5), 5- and the typographic minus as -5."""
    if _has_no_decoration(cells) and not anywhere(pc.ends_with(cells, "-")):
        return cells
    if currency := CURRENCY.search(first):
        cells = pc.replace_substring_regex(cells, rf"[ {_GROUP_MARKS}]*[{currency[0]}][ {_GROUP_MARKS}]*", "")
        cells = pc.replace_substring_regex(cells, "^-$", "0")  # The accounting format shows zero as $ -.
    if not anywhere(pc.match_substring_regex(cells, "^[(−]|-$|[０-９]")):
        return cells
    if all_match(cells, "[-+−().,0-9０-９．，－]+"):
        cells = pc.utf8_normalize(cells, "NFKC")
    return pc.replace_substring_regex(cells, r"^(?:\((.+)\)|(.+)-|−(.+))$", r"-\1\2\3")


def _numbers_with_mark(cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray | None:
    if not all_match(cells, _NUMBER_PATTERNS[mark]):
        return None
    cells = _replaced(cells, "," if mark == "." else ".", "")
    if not _has_no_decoration(cells) and anywhere(pc.match_substring_regex(cells, f"[{_GROUP_MARKS}]")):
        if anywhere(pc.starts_with(cells, "+")):
            return None
        cells = pc.replace_substring_regex(cells, f"[{_GROUP_MARKS}]", "")
    return _plain_numbers(_replaced(cells, ",", ".") if mark == "," else cells)


def _replaced(cells: pa.ChunkedArray, mark: str, new: str) -> pa.ChunkedArray:
    """Arrow goes cell by cell, which is needed only where a cell's length changes."""
    chunks = []
    for chunk in cells.chunks:
        valid, offsets, data = chunk.buffers()
        text = bytes(data or b"")
        if new:
            buffers = [valid, offsets, pa.py_buffer(text.replace(mark.encode(), new.encode()))]
            chunks.append(pa.Array.from_buffers(chunk.type, len(chunk), buffers, offset=chunk.offset))
        else:
            chunks.append(pc.replace_substring(chunk, mark, "") if mark.encode() in text else chunk)
    return pa.chunked_array(chunks, cells.type)


def looks_like_date(text: str) -> bool:
    return _date_parts(text) is not None or _WITH_OFFSET.fullmatch(text) is not None


def has_short_year(text: str) -> bool:
    part = _date_parts(text)
    return part is not None and len(part.get("c") or part["y"]) == 2


def date_readings(cells: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    """The column's values by each date order that fits all of it. The key is "" if the order makes no difference."""
    first = first_values(cells, 1)[0]
    if not looks_like_date(first):
        return {}
    if first[:4].isdigit() and (stamps := _iso_timestamps(cells, first)) is not None:
        return {"": stamps}
    distinct = pc.unique(cells).drop_null()
    parts = [_date_parts(text) for text in distinct.to_pylist()]
    found = [part for part in parts if part]
    if len(found) < len(parts):
        return {}
    positions = pc.index_in(cells, distinct)
    readings = {}
    for order in ("dmy", "mdy", "ymd") if any("a" in part for part in found) else ("",):
        try:
            readings[order] = pc.take(
                pa.array([_datetime_from(part, order) for part in found], pa.timestamp("us")), positions
            )
        except (ValueError, KeyError):
            continue
    values = list(readings.values())
    return {"": values[0]} if len(values) > 1 and all(values[0].equals(other) for other in values[1:]) else readings


def _iso_timestamps(cells: pa.ChunkedArray, first: str) -> pa.ChunkedArray | None:
    zone = None
    if offset := _WITH_OFFSET.fullmatch(first):
        shared = offset[1] != "Z" and everywhere(pc.ends_with(cells, offset[1]))
        zone = f"{offset[1][:3]}:{offset[1][-2:]}" if shared else "UTC"
    stamps = cast(cells, pa.timestamp("us", zone))
    return cast(cells, pa.timestamp("ns", zone)) if stamps is None else stamps


def _date_parts(text: str) -> dict[str, str] | None:
    if _NO_DATE.fullmatch(text):
        return None
    return next((found.groupdict("") for spelling in _DATE_PATTERNS if (found := spelling.fullmatch(text))), None)


def _datetime_from(part: dict[str, str], order: str) -> datetime:
    date = dict(zip(order, (part["a"], part["b"], part["c"]), strict=True)) if "a" in part else part
    year, hour = int(date["y"]), int(part["hour"] or 0)
    if len(date["y"]) == 1 or (part["half"] and hour > 12):
        raise ValueError("not a date")
    if len(date["y"]) == 2:
        year += 1900 if year >= 69 else 2000  # As POSIX and pandas do.
    if part["half"]:
        hour = hour % 12 + (12 if part["half"].upper() == "PM" else 0)
    month = int(date["m"]) if date["m"].isdigit() else _MONTHS[date["m"].lower()]
    minute, second, microsecond = int(part["minute"] or 0), int(part["second"] or 0), part["fraction"].ljust(6, "0")
    return datetime(year, month, int(date["d"]), hour, minute, second, int(microsecond))
