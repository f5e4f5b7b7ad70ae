"""Files too large to copy into a sandbox, which reads them itself.

The pandas call for that is worked out here from a sample, and then checked against every row of a text file.
"""

from __future__ import annotations

import io
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, chain, islice, product
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from codeagent.core.errors import InputError
from codeagent.data.cells import EXACT_IN_FLOAT, MISSING, MISSING_IN_TEXT, everywhere, matches, text_array
from codeagent.data.delimited import read_delimited
from codeagent.data.formats import (
    as_utf8,
    decode,
    format_of,
    open_parquet,
    parquet_frame,
    pick_sheet,
    read_database_table,
    table_names,
)
from codeagent.data.grid import TOTAL_LABEL
from codeagent.data.json_tables import find_records, read_records
from codeagent.data.options import ReadOptions

_SAMPLE_ROWS, _LARGEST_SAMPLE = 2_000, 2**26
_JSON_PARSING_OVERHEAD = 4

_HEAD_BYTES, _WINDOW_BYTES, _WINDOWS, _BLOCK_BYTES = 2**19, 2**14, 32, 2**22
_BLOCKS_AHEAD = 8
_MOST_COLUMNS_IN_A_PATTERN = 100  # Beyond this, matching is slower than reading.
_MISSING_PATTERN = "(?:NA|N/A|NaN|nan|NULL|null)?"
_DAY, _MONTH, _YEAR = r"(?:[012]?\d|3[01])", "(?:0?[1-9]|1[012])", r"[12]\d{3}"
_ISO_DAY = rf"{_YEAR}-\d\d-\d\d"
_DAYS = {"dmy": f"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}", "mdy": f"{_MONTH}[-/.]{_DAY}[-/.]{_YEAR}"}
_CLEANED = r"\x00\xa0\x{300}-\x{36f}\x{1160}-\x{11ff}\x{3099}\x{309a}"
_SPACES = r"\x00-\x20\x85\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}"


@dataclass(frozen=True)
class LargeFile:
    samples: dict[Any, pd.DataFrame]
    """The first rows of each table, by name. The name is None except in a database."""
    code: Callable[[str], str]
    """The expression that reads it, given the name of its path."""
    options: ReadOptions
    bytes_in_memory: int


@dataclass(frozen=True)
class _Call:
    """A pandas function such as `read_csv`, its arguments, and the `astype` calls that follow it."""

    reader: str
    arguments: dict[str, Any]
    casts: list[dict[str, str]]

    def gives(self, expected: pd.DataFrame, sample: bytes) -> bool:
        with (
            warnings.catch_warnings(action="ignore"),
            suppress(ValueError, TypeError, OverflowError, KeyError, pa.ArrowException),
        ):
            frame = getattr(pd, self.reader)(io.BytesIO(sample), **self.arguments)
            return len(expected) > 0 and bool(reduce(pd.DataFrame.astype, self.casts, frame).equals(expected))
        return False

    def code(self, name: str) -> str:
        spelled = (
            f"{key}={_na_values_code(value) if key == 'na_values' else repr(value)}"
            for key, value in self.arguments.items()
        )
        return f"pd.{self.reader}({', '.join([name, *spelled])})" + "".join(
            f".astype({cast!r})" for cast in self.casts if cast
        )


@dataclass(frozen=True)
class _Plan:
    """A call that reads some of a file's rows as `read_table` does."""

    frame: pd.DataFrame
    options: ReadOptions
    call: _Call
    safe_rows: str | None = None
    """A pattern for other rows that the call is sure to read in the same way."""

    def covers(self, block: bytes) -> bool:
        pattern = self.safe_rows
        return pattern is not None and everywhere(matches(text_array([decode(block, self.options)]), pattern))

    def is_like(self, other: _Plan) -> bool:
        return self.call == other.call and self.frame.dtypes.equals(other.frame.dtypes)


def plan_reading(path: Path, options: ReadOptions, above_bytes: int) -> LargeFile | None:
    """How the sandbox can read the file. None if it is small, or if no single call gives what `read_table` would."""
    kind = format_of(path)
    # After an error, reading the whole file may succeed, and otherwise its error has the right row number.
    with suppress(InputError, UnicodeError):
        if kind == "parquet":  # Its size in memory counts, which can be a hundred times its size on disk.
            large = _plan_parquet(path, options)
            return large if large.bytes_in_memory > above_bytes else None
        if kind in ("sqlite", "delimited", "jsonl") and path.stat().st_size > above_bytes:
            return _plan_database(path, options) if kind == "sqlite" else _plan_text(path, options, kind == "delimited")
    return None


def _plan_text(path: Path, options: ReadOptions, delimited: bool) -> LargeFile | None:
    """Plan from a sample. A block of rows that needs another call joins the sample, and the check starts again."""
    plan_for = partial(_plan_delimited_sample if delimited else _plan_jsonl_sample, options=options)
    head, rest = _sample_of(path, quoted_lines=delimited)
    sample = head + rest
    plan, checked = plan_for(sample, []) if head else None, None
    while plan is not None and plan is not checked:
        checked = plan
        for block in _blocks_to_check(path, len(head), checked.covers, quoted_lines=delimited):
            if plan is not checked and plan.covers(block):
                continue
            if len(sample) > _LARGEST_SAMPLE or (wider := plan_for(sample + block, [plan.call])) is None:
                return None
            if not wider.is_like(plan):
                plan, sample = wider, sample + block
    if plan is None:
        return None
    size = path.stat().st_size
    in_memory = _scaled(plan.frame, size / len(sample)) if delimited else size * _JSON_PARSING_OVERHEAD
    return LargeFile({None: plan.frame}, plan.call.code, plan.options, in_memory)


def _plan_delimited_sample(sample: bytes, likely: list[_Call], options: ReadOptions) -> _Plan | None:
    table = read_delimited(as_utf8(sample, options), options)
    # A gap beyond the sample would turn long integers into floats.
    long = [
        name for name, cells in table.frame.items() if cells.dtype == "int64" and cells.abs().max() > EXACT_IN_FLOAT
    ]
    frame = table.frame.astype(dict.fromkeys(long, "Int64"))
    if frame.empty or _may_end_in_totals(frame):
        return None
    calls = list(_csv_calls(frame, table.options))
    call = next((call for call in chain(filter(calls.__contains__, likely), calls) if call.gives(frame, sample)), None)
    if call is None:
        return None
    return _Plan(frame, table.options, call, _safe_rows_pattern(frame, table.options, call.arguments.get("thousands")))


def _may_end_in_totals(frame: pd.DataFrame) -> bool:
    """Whether the last row looks like totals. A sample cannot show whether its figures add up."""
    gaps = frame.iloc[:, 0].isna()
    return bool(gaps.iloc[-1] and gaps.sum() == 1) or any(TOTAL_LABEL.fullmatch(str(cell)) for cell in frame.iloc[-1])


def _csv_calls(frame: pd.DataFrame, options: ReadOptions) -> Iterator[_Call]:
    """Calls that may read the file, the plainest and quickest first."""
    header_row, mark, dates = options.header_row or 0, options.decimal or ".", _dates(frame)
    pinned = {name: str(kind) for name, kind in frame.dtypes.items() if kind in ("str", "float64", "Int64", "boolean")}
    codes = {name: kind for name, kind in pinned.items() if kind == "str"}
    missing = {name: ["", *(MISSING_IN_TEXT if kind == "str" else MISSING)] for name, kind in frame.dtypes.items()}
    always = {
        "sep": options.separator != "," and options.separator,
        "encoding": options.encoding,
        "decimal": mark != "." and mark,
        # Reading text as Arrow's type and casting it afterwards takes half the time.
        "dtype": pinned | dict.fromkeys(codes, "large_string[pyarrow]"),
    }
    headers: list[dict[str, Any]] = [
        {"skiprows": max(header_row - 1, 0)},
        {"skiprows": header_row, "names": list(frame), "usecols": range(frame.shape[1])},
    ]
    datings: list[dict[str, Any]] = [{}, {"parse_dates": list(dates), "dayfirst": options.date_order == "dmy"}]
    # Arrow refuses dates that pandas left as text, where pandas' own cast would guess at each.
    casts = [dict.fromkeys(dates, "timestamp[us][pyarrow]"), dates | codes]
    groupings = (None, "," if mark == "." else ".")
    for header, thousands, padded, dating in product(headers, groupings, (False, True), datings):
        arguments = always | header | dating | {"thousands": thousands, "skipinitialspace": padded}
        given = {key: value for key, value in arguments.items() if value}
        yield _Call("read_csv", given | {"keep_default_na": False, "na_values": missing}, casts)


def _dates(frame: pd.DataFrame) -> dict[str, str]:
    return {name: str(kind) for name, kind in frame.dtypes.items() if kind.kind == "M"}


def _plan_jsonl_sample(sample: bytes, _likely: list[_Call], options: ReadOptions) -> _Plan | None:
    table = read_records(find_records(decode(sample, options), lines=True).get(None, []), options)
    call = _Call("read_json", {"lines": True, "dtype": False, "precise_float": True}, [_dates(table.frame)])
    return _Plan(table.frame, table.options, call) if call.gives(table.frame, sample) else None


def _plan_parquet(path: Path, options: ReadOptions) -> LargeFile:
    with open_parquet(path) as file:
        batch = next(file.iter_batches(_SAMPLE_ROWS), None)
        frame = parquet_frame(pa.Table.from_batches([batch] if batch else [], file.schema_arrow))
        in_memory = _scaled(frame, file.metadata.num_rows / max(len(frame), 1))
    arguments = {"dtype_backend": "numpy_nullable"} if "Int64" in set(map(str, frame.dtypes)) else {}
    return LargeFile({None: frame}, _Call("read_parquet", arguments, []).code, options, in_memory)


def _plan_database(path: Path, options: ReadOptions) -> LargeFile | None:
    log = Path(f"{path.resolve()}-wal")
    if log.exists() and log.stat().st_size:
        return None  # The newest rows are in the log, which the sandbox cannot see.
    names = table_names(path)
    if options.sheet is not None:
        names = [pick_sheet(names, options.sheet)]

    def code(name: str) -> str:
        return f'sqlite3.connect({name}.as_uri() + "?mode=ro&immutable=1", uri=True)'

    samples = {name: read_database_table(path, name, options, _SAMPLE_ROWS).frame for name in names}
    return LargeFile(samples, code, replace(options, sheet=options.sheet and names[0]), path.stat().st_size * 2)


def _na_values_code(markers: dict[str, list[str]]) -> str:
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, values in markers.items():
        groups.setdefault(tuple(values), []).append(name)
    return " | ".join(f"dict.fromkeys({names!r}, {list(values)!r})" for values, names in groups.items())


def _scaled(sample: pd.DataFrame, factor: float) -> int:
    return int(sample.memory_usage(deep=True, index=False).sum() * factor)


def _sample_of(path: Path, *, quoted_lines: bool) -> tuple[bytes, bytes]:
    """The first rows, and later ones: from the end and, if no row spans lines, from many places between."""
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
        head, middle, tail = _without_open_quote(head), [], _without_open_quote(tail[::-1])[::-1]
    return b"".join(head), _with_line_end(b"".join(middle + tail))


def _blocks_to_check(
    path: Path, start: int, is_safe: Callable[[bytes], bool], *, quoted_lines: bool
) -> Iterator[bytes]:
    """The blocks of rows from the byte `start` on that `is_safe` does not pass. It runs on every core."""
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        checks = ((block, pool.submit(is_safe, block)) for block in _blocks(path, start, quoted_lines))
        pending = deque(islice(checks, _BLOCKS_AHEAD))
        while pending:
            block, safe = pending.popleft()
            if not safe.result():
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
            yield _with_line_end(b"".join(parts))


def _safe_rows_pattern(frame: pd.DataFrame, options: ReadOptions, thousands: str | None) -> str | None:
    """An RE2 pattern for delimited rows that have the types of `frame`, and that pandas reads as `read_table` does.

    Dates are the exception: one that does not exist, or is spelled unlike the rest, makes the sandbox's call fail.
    """
    if frame.shape[1] > _MOST_COLUMNS_IN_A_PATTERN:
        return None
    separator, fullest = rf"\x{ord(options.separator or ','):02x}", frame.count().idxmax()
    fields = []
    for name, cells in frame.items():
        bare, quoted = (
            _safe_value_pattern(cells, options, thousands, banned) for banned in (rf'{separator}"\r\n', '"')
        )
        # One column must be filled, because pandas keeps a row of empty cells.
        gap = "" if name == fullest or cells.dtype == "bool" else f'|{_MISSING_PATTERN}|""'
        fields.append(f'(?:{bare}|"(?:{quoted})"{gap})')
    return rf"(?:{separator.join(fields)}\r?\n)*"


def _safe_value_pattern(cells: pd.Series, options: ReadOptions, thousands: str | None, banned: str) -> str:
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
    return _safe_number_pattern(cells, options, thousands, is_quoted=banned == '"')


def _safe_number_pattern(cells: pd.Series, options: ReadOptions, thousands: str | None, *, is_quoted: bool) -> str:
    mark = options.decimal or "."
    is_settled = options.decimal is not None or options.separator == ","
    has_fractions = cells.dtype.kind == "f" and is_settled and (is_quoted or mark != options.separator)
    whole = rf"-?(?:0|[1-9]\d{{0,{17 if cells.dtype == 'Int64' else 14}}})"
    if not thousands:
        return rf"{whole}(?:[{mark}]\d+)?(?:[eE][-+]\d\d?)?" if has_fractions else whole
    # With `thousands` set, pandas reads floats exactly only up to 15 digits.
    may_group = options.decimal and (is_quoted or thousands != options.separator)
    grouped = rf"|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}}){{1,2}}" if may_group else ""
    fraction = rf"(?:[{mark}]\d{{1,6}})?" if has_fractions else ""
    return rf"{whole}|-?(?:0|[1-9]\d{{0,8}}{grouped}){fraction}"


def _with_line_end(rows: bytes) -> bytes:
    return rows if rows.endswith((b"\n", b"\r")) else rows + b"\n"


def _without_open_quote(lines: list[bytes]) -> list[bytes]:
    """The longest start of `lines` that leaves no quote open."""
    quotes = accumulate(line.count(b'"') for line in lines)
    return lines[: max((end for end, count in enumerate(quotes, 1) if count % 2 == 0), default=0)]
