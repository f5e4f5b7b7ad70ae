"""Whole rows of a text file that is too large to read at once."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, islice
from pathlib import Path

import pandas as pd
import pyarrow as pa

from codeagent.data.options import ReadOptions

_HEAD_BYTES, _WINDOW_BYTES, _WINDOWS, _BLOCK_BYTES = 2**19, 2**14, 32, 2**22
_BLOCKS_AHEAD = 8
_MOST_COLUMNS_IN_A_PATTERN = 100  # Beyond this, matching is slower than reading.
_GAP = "(?:NA|N/A|NaN|nan|NULL|null)?"
_DAY, _MONTH, _YEAR = r"(?:[012]?\d|3[01])", "(?:0?[1-9]|1[012])", r"[12]\d{3}"
_ISO_DAY = rf"{_YEAR}-\d\d-\d\d"
_DAYS = {"dmy": f"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}", "mdy": f"{_MONTH}[-/.]{_DAY}[-/.]{_YEAR}"}
_CLEANED = r"\x00\xa0\x{300}-\x{36f}\x{1160}-\x{11ff}\x{3099}\x{309a}"
_SPACES = r"\x00-\x20\x85\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}"


def sample_of(path: Path, *, quoted_lines: bool) -> tuple[bytes, bytes]:
    """The first rows; and rows from the end and, where no row spans lines, from many places between."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= _HEAD_BYTES + _WINDOWS * _WINDOW_BYTES:
            return file.read(), b""
        head = file.read(_HEAD_BYTES).splitlines(keepends=True)[:-1]
        windows = []
        for number in range(1, _WINDOWS + 1):
            file.seek(_HEAD_BYTES + (size - _HEAD_BYTES) * number // _WINDOWS - _WINDOW_BYTES)
            windows.append(file.read(_WINDOW_BYTES).splitlines(keepends=True)[1:])
    tail = windows.pop()
    middle = [line for window in windows for line in window[:-1]]
    if quoted_lines and any(line.count(b'"') % 2 for line in head + middle + tail):
        head, middle, tail = _closed(head), [], _closed(tail[::-1])[::-1]
    return b"".join(head), _ended(b"".join(middle + tail))


def doubtful_blocks(
    path: Path, start: int, is_plain: Callable[[bytes], bool], *, quoted_lines: bool
) -> Iterator[bytes]:
    """The rows from the byte `start` on, a few megabytes at a time, less those that `is_plain` passes on any core."""
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        checks = ((block, pool.submit(is_plain, block)) for block in _blocks(path, start, quoted_lines))
        pending = deque(islice(checks, _BLOCKS_AHEAD))
        while pending:
            block, plain = pending.popleft()
            if not plain.result():
                yield block
            pending.extend(islice(checks, 1))


def _blocks(path: Path, start: int, quoted_lines: bool) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(_BLOCK_BYTES):
            parts = [block, file.readline()]
            quotes = sum(part.count(b'"') for part in parts if quoted_lines and b'"' in part)
            while quotes % 2 and (line := file.readline()):
                parts.append(line)
                quotes += line.count(b'"')
            yield _ended(b"".join(parts))


def plain_rows(frame: pd.DataFrame, options: ReadOptions, thousands: str | None) -> str | None:
    """An RE2 pattern for delimited rows that could go on `frame`, and that pandas reads as `read_table` does.

    Dates are the exception: one that does not exist, or is spelled unlike the rest, makes the sandbox's call fail.
    """
    if frame.shape[1] > _MOST_COLUMNS_IN_A_PATTERN:
        return None
    separator, fullest = rf"\x{ord(options.separator or ','):02x}", frame.count().idxmax()
    fields = []
    for name, cells in frame.items():
        bare, quoted = (_plain_value(cells, options, thousands, banned) for banned in (rf'{separator}"\r\n', '"'))
        # One column must be filled, because pandas keeps a row of empty cells.
        gap = "" if name == fullest or cells.dtype == "bool" else f'|{_GAP}|""'
        fields.append(f'(?:{bare}|"(?:{quoted})"{gap})')
    return rf"(?:{separator.join(fields)}\r?\n)*"


def _plain_value(cells: pd.Series, options: ReadOptions, thousands: str | None, banned: str) -> str:
    if cells.dtype == "str":
        doubled = '|""' if banned == '"' else ""
        first, inner, last = (f"(?:[^{banned}{_CLEANED}{more}]{doubled})" for more in (f"{_SPACES}'", "", _SPACES))
        return f"{first}(?:{inner}*{last})?"
    if not cells.count():
        return "NaN"
    if cells.dtype.kind == "M":
        day = _DAYS.get(options.date_order or "", _ISO_DAY)
        zone = "" if cells.dt.tz is None else "Z" if str(cells.dt.tz) == "UTC" else re.escape(str(cells.dt.tz)[3:])
        return rf"(?:{day}|{_ISO_DAY})(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{{1,6}})?)?)?{zone}"
    if cells.dtype.kind == "b":
        return "True|False|true|false|TRUE|FALSE"
    return _plain_number(cells, options, thousands, is_quoted=banned == '"')


def _plain_number(cells: pd.Series, options: ReadOptions, thousands: str | None, *, is_quoted: bool) -> str:
    mark = options.decimal or "."
    is_settled = options.decimal is not None or options.separator == ","
    has_fractions = cells.dtype.kind == "f" and is_settled and (is_quoted or mark != options.separator)
    whole = rf"-?(?:0|[1-9]\d{{0,{17 if cells.dtype == 'Int64' else 14}}})"
    if not thousands:
        return rf"{whole}(?:[{mark}]\d+)?(?:[eE][-+]\d\d?)?" if has_fractions else whole
    # Told of thousands, pandas reads floats exactly only up to 15 digits.
    may_group = options.decimal and (is_quoted or thousands != options.separator)
    grouped = rf"|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}}){{1,2}}" if may_group else ""
    fraction = rf"(?:[{mark}]\d{{1,6}})?" if has_fractions else ""
    return rf"{whole}|-?(?:0|[1-9]\d{{0,8}}{grouped}){fraction}"


def _ended(rows: bytes) -> bytes:
    return rows if rows.endswith((b"\n", b"\r")) else rows + b"\n"


def _closed(lines: list[bytes]) -> list[bytes]:
    """The longest start of `lines` that leaves no quote open."""
    quotes = accumulate(line.count(b'"') for line in lines)
    return lines[: max((end for end, count in enumerate(quotes, 1) if count % 2 == 0), default=0)]
