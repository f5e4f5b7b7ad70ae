"""Columns of numbers, however they are spelled."""

from __future__ import annotations

import re

import pyarrow as pa
import pyarrow.compute as pc

from codeagent.data.cells import LAST_ASCII, all_match, anywhere, byte_range, cast, first_values, looks_numeric, matches

EXACT_IN_FLOAT = 2**53
_GAPS = "'’ \u00a0\u202f"
_ZERO_ZERO, _AFTER_ZERO_NINE = pa.array(["00", "0:"], pa.large_string())
_CURRENCY = re.compile("[$€£¥₹]")
_DIGITS = {
    ".": rf"(?:\d+|[1-9]\d{{0,2}}(?:[,{_GAPS}]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}})(?:\.\d*)?|\.\d+",
    ",": rf"(?:\d+|[1-9]\d{{0,2}}(?:[.{_GAPS}]\d{{3}})+)(?:,\d+)?|,\d+",
}
# Digits before an exponent are never grouped.
_SPELLING = {
    mark: rf"[-+]?(?:{digits}|(?:\d+[{mark}]?\d*|[{mark}]\d+)[eE][-+]?\d+|(?i:inf|infinity))"
    for mark, digits in _DIGITS.items()
}


def plain_numbers(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The column as numbers, if all are spelled as programs spell them. Codes such as 007 are no numbers."""
    if (integers := cast(cells, pa.int64())) is not None:
        hexadecimal = byte_range(cells)[1] > ord("9") and not all_match(cells, r"-?\d+")  # Arrow takes 0x1F.
        return None if hexadecimal or _holds_codes(cells) else integers
    floats = cast(cells, pa.float64())
    if floats is None or _holds_codes(cells):
        return None
    if byte_range(cells)[1] == ord("E") and all_match(cells, r"\d+(?:E\d+)?"):
        return None  # Codes such as 12E3. A program would write the number as 1.2E+04.
    low, high = pc.min_max(floats).as_py().values()
    if -EXACT_IN_FLOAT < low <= high < EXACT_IN_FLOAT:
        return floats
    return None if all_match(cells, r"[-+]?\d+") or not anywhere(pc.is_finite(floats)) else floats


def number_readings(cells: pa.ChunkedArray, *, trust_points: bool) -> dict[str, pa.ChunkedArray]:
    """The column's values under each decimal mark that fits all of it. The key is "" where the mark is of no matter."""
    plain = plain_numbers(cells)
    if plain is not None:
        if pa.types.is_integer(plain.type):
            return {"": plain}
        if trust_points or not all_match(cells, _SPELLING[","]):
            return {".": plain}
    sample = first_values(cells, 8)
    if not any(map(looks_numeric, sample)):
        return {}
    cells = _plain_signs(cells, sample[0])
    readings = {mark: values for mark in _SPELLING if (values := _read(cells, mark)) is not None}
    if len(readings) == 2 and readings["."].equals(readings[","]):
        return {"": readings["."]}
    return readings


def _holds_codes(cells: pa.ChunkedArray) -> bool:
    """Leading zeros, or the plus of a telephone number."""
    padded = pc.and_(pc.greater_equal(cells, _ZERO_ZERO), pc.less(cells, _AFTER_ZERO_NINE))  # Quicker than a pattern.
    return anywhere(padded) or (byte_range(cells)[0] <= ord("+") and anywhere(matches(cells, r"\+\d{8,}")))


def _is_bare(cells: pa.ChunkedArray) -> bool:
    """No spaces, brackets, currency signs or apostrophes."""
    lowest, highest = byte_range(cells)
    return lowest >= ord("+") and highest <= LAST_ASCII


def _plain_signs(cells: pa.ChunkedArray, first: str) -> pa.ChunkedArray:
    """Drop the column's one currency sign, and write (5), 5- and the typographic minus as -5."""
    if _is_bare(cells) and not anywhere(pc.ends_with(cells, "-")):
        return cells
    if currency := _CURRENCY.search(first):
        cells = pc.replace_substring_regex(cells, rf"[ {_GAPS}]*[{currency[0]}][ {_GAPS}]*", "")
        cells = pc.replace_substring_regex(cells, "^-$", "0")  # The accounting format shows zero as $ -.
    if not anywhere(pc.match_substring_regex(cells, "^[(−]|-$|[０-９]")):
        return cells
    if all_match(cells, "[-+−().,0-9０-９．，－]+"):
        cells = pc.utf8_normalize(cells, "NFKC")
    return pc.replace_substring_regex(cells, r"^(?:\((.+)\)|(.+)-|−(.+))$", r"-\1\2\3")


def _read(cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray | None:
    if not all_match(cells, _SPELLING[mark]):
        return None
    cells = pc.replace_substring(cells, "," if mark == "." else ".", "")
    if not _is_bare(cells) and anywhere(pc.match_substring_regex(cells, f"[{_GAPS}]")):
        if anywhere(pc.starts_with(cells, "+")):
            return None
        cells = pc.replace_substring_regex(cells, f"[{_GAPS}]", "")
    return plain_numbers(pc.replace_substring(cells, ",", ".") if mark == "," else cells)
