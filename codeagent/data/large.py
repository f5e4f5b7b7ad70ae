"""Files too large to copy into a sandbox, which reads them itself with a call that is worked out here from a sample."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, product
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from codeagent.core.errors import InputError
from codeagent.core.text import clip
from codeagent.data import stored
from codeagent.data.cells import MISSING, MISSING_IN_TEXT
from codeagent.data.delimited import read_delimited
from codeagent.data.formats import decode, format_of, pick_sheet
from codeagent.data.numbers import EXACT_IN_FLOAT
from codeagent.data.options import ReadOptions
from codeagent.data.records import find_records, read_records
from codeagent.data.totals import TOTAL_LABEL

_HEAD_BYTES, _WINDOW_BYTES, _WINDOWS, _SAMPLE_ROWS = 2**19, 2**14, 32, 2_000
_JSON_PARSING_OVERHEAD = 4
_MOST_DESCRIBED = 9000
_LIKE_A_VALUE = r"(?i)[-+.,\de]+|true|false"


@dataclass(frozen=True)
class LargeFile:
    samples: dict[str | None, pd.DataFrame]
    """By table name, which only a database has."""
    code: Callable[[str], str]
    """The expression that reads it, given the name of its path."""
    options: ReadOptions
    bytes_in_memory: int

    def describe(self, name: str) -> str:
        """For a prompt: names and types, and no cell values."""
        kind = "pandas DataFrame" if None in self.samples else f"SQLite database: use pd.read_sql(query, {name})"
        lines = [f"`{name}` is already loaded. It is a large {kind}."]
        for table, sample in self.samples.items():
            columns = ", ".join(f"{column!r}: {kind}" for column, kind in sample.dtypes.items())
            lines.append(f"Columns{f' of table {table!r}' if table else ''}: {clip(columns, _MOST_DESCRIBED // 2)}")
        return clip("\n".join(lines), _MOST_DESCRIBED)


@dataclass(frozen=True)
class _Call:
    """A reader of pandas, its arguments, and the `astype` calls that follow it."""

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
            f"{key}={_grouped(value) if key == 'na_values' else repr(value)}" for key, value in self.arguments.items()
        )
        return f"pd.{self.reader}({', '.join([name, *spelled])})" + "".join(
            f".astype({cast!r})" for cast in self.casts if cast
        )


def plan_reading(path: Path, options: ReadOptions) -> LargeFile | None:
    """None where no plain call gives what `read_table` would."""
    planners = {"delimited": _plan_delimited, "jsonl": _plan_lines, "parquet": _plan_parquet, "sqlite": _plan_database}
    planner = planners.get(format_of(path))
    try:
        return planner(path, options) if planner else None
    except (InputError, UnicodeError):
        return None  # The whole file may settle what a sample cannot; if not, its error has the true row number.


def parquet_bytes(path: Path) -> int:
    """In memory, which can be a hundred times the size on disk."""
    return _plan_parquet(path, ReadOptions()).bytes_in_memory


def _plan_delimited(path: Path, options: ReadOptions) -> LargeFile | None:
    sample = _sample(path, quoted_lines=True)
    table = read_delimited(decode(sample, options), options)
    # A gap beyond the sample would turn long integers into floats.
    long = [
        name for name, cells in table.frame.items() if cells.dtype == "int64" and cells.abs().max() > EXACT_IN_FLOAT
    ]
    frame = table.frame.astype(dict.fromkeys(long, "Int64"))
    if frame.empty or _may_end_in_totals(frame):
        return None
    for call in _csv_calls(frame, table.options):
        if call.gives(frame, sample):
            return LargeFile({None: frame}, call.code, table.options, _scaled(frame, path.stat().st_size / len(sample)))
    return None


def _may_end_in_totals(frame: pd.DataFrame) -> bool:
    """Only the whole file can tell."""
    gaps = frame.iloc[:, 0].isna()
    return bool(gaps.iloc[-1] and gaps.sum() == 1) or any(TOTAL_LABEL.fullmatch(str(cell)) for cell in frame.iloc[-1])


def _csv_calls(frame: pd.DataFrame, options: ReadOptions) -> Iterator[_Call]:
    """Calls that may read the file, the plainest and quickest first."""
    header_row, mark, dates = options.header_row or 0, options.decimal or ".", _dates(frame)
    pinned = {name: str(cells.dtype) for name, cells in frame.items() if _needs_pinning(cells)}
    codes = {name: kind for name, kind in pinned.items() if kind == "str"}
    missing = {name: ["", *(MISSING_IN_TEXT if kind == "str" else MISSING)] for name, kind in frame.dtypes.items()}
    always = {
        "sep": options.separator != "," and options.separator,
        "encoding": options.encoding,
        "decimal": mark != "." and mark,
        # Text and ISO dates go by way of Arrow's types, which takes half the time.
        "dtype": pinned | dict.fromkeys(codes, "large_string[pyarrow]"),
    }
    headers: list[dict[str, Any]] = [
        {"skiprows": max(header_row - 1, 0)},
        {"skiprows": header_row, "names": list(frame), "usecols": range(frame.shape[1])},
    ]
    datings: list[tuple[dict[str, Any], list[dict[str, str]]]] = [
        ({}, [dict.fromkeys(dates, "timestamp[us][pyarrow]"), dates | codes]),
        ({"parse_dates": list(dates), "dayfirst": options.date_order == "dmy"}, [codes]),
    ]
    groupings = (None, "," if mark == "." else ".")
    for header, thousands, padded, (dating, casts) in product(headers, groupings, (False, True), datings):
        arguments = always | header | dating | {"thousands": thousands, "skipinitialspace": padded}
        given = {key: value for key, value in arguments.items() if value}
        yield _Call("read_csv", given | {"keep_default_na": False, "na_values": missing}, casts)


def _dates(frame: pd.DataFrame) -> dict[str, str]:
    return {name: str(kind) for name, kind in frame.dtypes.items() if kind.kind == "M"}


def _needs_pinning(cells: pd.Series) -> bool:
    """A pinned type keeps codes as text, and makes a stray word among floats an error."""
    if cells.dtype == "str":
        return cells.count() < len(cells) // 2 or bool(cells.str.fullmatch(_LIKE_A_VALUE).any())
    return str(cells.dtype) in ("float64", "Int64", "boolean") and cells.count() > 0


def _plan_lines(path: Path, options: ReadOptions) -> LargeFile | None:
    sample = _sample(path, quoted_lines=False)
    table = read_records(find_records(decode(sample, options), lines=True).get(None, []), options)
    call = _Call("read_json", {"lines": True, "dtype": False, "precise_float": True}, [_dates(table.frame)])
    if not call.gives(table.frame, sample):
        return None
    return LargeFile({None: table.frame}, call.code, table.options, path.stat().st_size * _JSON_PARSING_OVERHEAD)


def _plan_parquet(path: Path, options: ReadOptions) -> LargeFile:
    with stored.open_parquet(path) as file:
        batch = next(file.iter_batches(_SAMPLE_ROWS), None)
        frame = stored.parquet_frame(pa.Table.from_batches([batch] if batch else [], file.schema_arrow))
        in_memory = _scaled(frame, file.metadata.num_rows / max(len(frame), 1))
    arguments = {"dtype_backend": "numpy_nullable"} if "Int64" in set(map(str, frame.dtypes)) else {}
    return LargeFile({None: frame}, _Call("read_parquet", arguments, []).code, options, in_memory)


def _plan_database(path: Path, options: ReadOptions) -> LargeFile | None:
    log = Path(f"{path.resolve()}-wal")
    if log.exists() and log.stat().st_size:
        return None  # The newest rows are in the log, which the sandbox cannot see.
    names = stored.table_names(path)
    if options.sheet is not None:
        names = [pick_sheet(names, options.sheet)]

    def code(name: str) -> str:
        return f'sqlite3.connect({name}.as_uri() + "?mode=ro&immutable=1", uri=True)'

    samples: dict[str | None, pd.DataFrame] = {
        name: stored.read_database_table(path, name, _SAMPLE_ROWS) for name in names
    }
    return LargeFile(samples, code, replace(options, sheet=options.sheet and names[0]), path.stat().st_size * 2)


def _sample(path: Path, *, quoted_lines: bool) -> bytes:
    """Whole rows from the start, the end and, where no row spans lines, many places between."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= _HEAD_BYTES + _WINDOWS * _WINDOW_BYTES:
            return file.read()
        head = file.read(_HEAD_BYTES).splitlines(keepends=True)[:-1]
        windows = []
        for number in range(1, _WINDOWS + 1):
            file.seek(_HEAD_BYTES + (size - _HEAD_BYTES) * number // _WINDOWS - _WINDOW_BYTES)
            windows.append(file.read(_WINDOW_BYTES).splitlines(keepends=True)[1:])
    tail = windows.pop()
    middle = [line for window in windows for line in window[:-1]]
    if quoted_lines and any(line.count(b'"') % 2 for line in head + middle + tail):
        head, middle, tail = _closed(head), [], _closed(tail[::-1])[::-1]
    return b"".join(head + middle + tail)


def _closed(lines: list[bytes]) -> list[bytes]:
    """The longest start of `lines` that leaves no quote open."""
    quotes = accumulate(line.count(b'"') for line in lines)
    return lines[: max((end for end, count in enumerate(quotes, 1) if count % 2 == 0), default=0)]


def _grouped(markers: dict[str, list[str]]) -> str:
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, values in markers.items():
        groups.setdefault(tuple(values), []).append(name)
    return " | ".join(f"dict.fromkeys({names!r}, {list(values)!r})" for values, names in groups.items())


def _scaled(sample: pd.DataFrame, factor: float) -> int:
    return int(sample.memory_usage(deep=True, index=False).sum() * factor)
