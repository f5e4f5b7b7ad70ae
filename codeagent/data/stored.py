"""Formats that store their own types: Parquet and SQLite."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from codeagent.core.errors import InputError
from codeagent.data.columns import to_pandas

_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.large_string()}


def read_parquet(source: Path | bytes) -> pd.DataFrame:
    with open_parquet(source) as file:
        return parquet_frame(file.read())


@contextmanager
def open_parquet(source: Path | bytes) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(pa.BufferReader(source) if isinstance(source, bytes) else source) as file:
            yield file
    except pa.ArrowException as error:
        raise InputError(f"It cannot be read as Parquet ({error}).") from None


def parquet_frame(table: pa.Table) -> pd.DataFrame:
    frame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_int64(column.type) and name in frame and frame[name].dtype == "float64":
            frame[name] = to_pandas(column)  # With gaps, pandas rounds large integers.
    return frame


@contextmanager
def open_database(source: Path | bytes) -> Iterator[sqlite3.Connection]:
    address = ":memory:" if isinstance(source, bytes) else f"{source.resolve().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            if isinstance(source, bytes):
                database.deserialize(source)
            yield database
    except sqlite3.Error as error:
        raise InputError(f"It cannot be read as a SQLite database ({error}).") from None


def table_names(source: Path | bytes) -> list[str]:
    """Views are left out: they are code, and may never end."""
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
    with open_database(source) as database:
        return [name for (name,) in database.execute(query)]


def select_all(name: str) -> str:
    return 'SELECT * FROM "{}"'.format(name.replace('"', '""'))


def read_database_table(source: Path | bytes, name: str, limit: int = -1) -> pd.DataFrame:
    with open_database(source) as database:
        cursor = database.execute(f"{select_all(name)} LIMIT ?", (limit,))
        names = [column[0] for column in cursor.description]
        columns = list(zip(*cursor.fetchall(), strict=True)) or [()] * len(names)
    return pd.DataFrame({name: _typed(values) for name, values in zip(names, columns, strict=True)}, copy=False)


def _typed(values: tuple[Any, ...]) -> Any:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) == 1 and (kind := _ARROW_TYPES.get(next(iter(kinds)))):
        return to_pandas(pa.chunked_array([pa.array(values, kind)]))
    return pd.Series(values, dtype="float64" if kinds <= {int, float} else object)
