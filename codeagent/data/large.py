"""Files too large to copy into a sandbox, which reads them itself with a call that is worked out and checked here."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, product
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from codeagent.core.errors import InputError
from codeagent.core.text import clip
from codeagent.data import stored
from codeagent.data.cells import MISSING, MISSING_IN_TEXT, everywhere, matches, text_array
from codeagent.data.delimited import read_delimited
from codeagent.data.formats import as_utf8, decode, format_of, pick_sheet
from codeagent.data.numbers import EXACT_IN_FLOAT
from codeagent.data.options import ReadOptions
from codeagent.data.records import find_records, read_records
from codeagent.data.sampling import doubtful_blocks, plain_rows, sample_of
from codeagent.data.totals import TOTAL_LABEL

_SAMPLE_ROWS, _LARGEST_SAMPLE = 2_000, 2**26
_JSON_PARSING_OVERHEAD = 4
_MOST_DESCRIBED = 9000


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


@dataclass(frozen=True)
class _Fit:
    """A call that reads some of a file's rows as `read_table` does."""

    frame: pd.DataFrame
    options: ReadOptions
    call: _Call
    plain: str | None = None
    """A pattern for more rows that it is sure to read rightly."""

    def covers(self, block: bytes) -> bool:
        return self.plain is not None and everywhere(matches(text_array([decode(block, self.options)]), self.plain))

    def is_like(self, other: _Fit) -> bool:
        return self.call == other.call and self.frame.dtypes.equals(other.frame.dtypes)


def plan_reading(path: Path, options: ReadOptions) -> LargeFile | None:
    """None where no plain call gives what `read_table` would."""
    planners: dict[str, Callable[[Path, ReadOptions], LargeFile | None]] = {
        "delimited": partial(_plan_text, delimited=True),
        "jsonl": partial(_plan_text, delimited=False),
        "parquet": _plan_parquet,
        "sqlite": _plan_database,
    }
    planner = planners.get(format_of(path))
    try:
        return planner(path, options) if planner else None
    except (InputError, UnicodeError):
        return None  # The whole file may settle what a sample cannot; if not, its error has the true row number.


def parquet_bytes(path: Path) -> int:
    """In memory, which can be a hundred times the size on disk."""
    return _plan_parquet(path, ReadOptions()).bytes_in_memory


def _plan_text(path: Path, options: ReadOptions, *, delimited: bool) -> LargeFile | None:
    """A block of rows that needs another call joins the sample, and then all blocks are checked again."""
    fit_to = partial(_fit_delimited if delimited else _fit_lines, options=options)
    head, rest = sample_of(path, quoted_lines=delimited)
    sample = head + rest
    fit, checked = fit_to(sample, []) if head else None, None
    while fit is not None and fit is not checked:
        checked = fit
        for block in doubtful_blocks(path, len(head), checked.covers, quoted_lines=delimited):
            if fit is not checked and fit.covers(block):
                continue
            if len(sample) > _LARGEST_SAMPLE or (wider := fit_to(sample + block, [fit.call])) is None:
                return None
            if not wider.is_like(fit):
                fit, sample = wider, sample + block
    if fit is None:
        return None
    size = path.stat().st_size
    in_memory = _scaled(fit.frame, size / len(sample)) if delimited else size * _JSON_PARSING_OVERHEAD
    return LargeFile({None: fit.frame}, fit.call.code, fit.options, in_memory)


def _fit_delimited(sample: bytes, likely: list[_Call], options: ReadOptions) -> _Fit | None:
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
    return _Fit(frame, table.options, call, plain_rows(frame, table.options, call.arguments.get("thousands")))


def _may_end_in_totals(frame: pd.DataFrame) -> bool:
    """Only the whole file can tell."""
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
        # Text goes by way of Arrow's types, which takes half the time.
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


def _fit_lines(sample: bytes, _likely: list[_Call], options: ReadOptions) -> _Fit | None:
    table = read_records(find_records(decode(sample, options), lines=True).get(None, []), options)
    call = _Call("read_json", {"lines": True, "dtype": False, "precise_float": True}, [_dates(table.frame)])
    return _Fit(table.frame, table.options, call) if call.gives(table.frame, sample) else None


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


def _grouped(markers: dict[str, list[str]]) -> str:
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, values in markers.items():
        groups.setdefault(tuple(values), []).append(name)
    return " | ".join(f"dict.fromkeys({names!r}, {list(values)!r})" for values, names in groups.items())


def _scaled(sample: pd.DataFrame, factor: float) -> int:
    return int(sample.memory_usage(deep=True, index=False).sum() * factor)
