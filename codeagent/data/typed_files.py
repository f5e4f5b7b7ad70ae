"""Formats that store their columns' types: Parquet, Arrow, SQLite, Stata, SPSS and SAS."""

from __future__ import annotations

import io
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from codeagent.core.errors import InputError
from codeagent.data.cells import EXACT_IN_FLOAT, has_long_integers
from codeagent.data.columns import Readers, Table, to_pandas
from codeagent.data.grid import line_of, unique_names
from codeagent.data.options import ReadOptions
from codeagent_guest.queries import sql_name

_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.large_string()}


def read_columnar(kind: str, source: Path | bytes, options: ReadOptions, as_text: Collection[str]) -> Table:
    import pyarrow.feather
    import pyarrow.parquet

    with pa.BufferReader(source) if isinstance(source, bytes) else pa.OSFile(str(source)) as file:
        is_stream = file.read(4) == b"\xff" * 4
        file.seek(0)
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(file).read()
        else:
            table = pa.ipc.open_stream(file).read_all() if is_stream else pyarrow.feather.read_table(file)
    if (names := unique_names(table.column_names)) != table.column_names:
        table = table.rename_columns(names)
    # Within a list or a struct, only objects can keep large integers exact beside a gap.
    nested = (column for column in table.columns if pa.types.is_nested(column.type))
    frame = table.to_pandas(integer_object_nulls=any(map(has_long_integers, nested)))
    for name, column in zip(names, table.columns, strict=True):
        if pa.types.is_timestamp(column.type) and column.type.tz:
            pc.min_max(column).as_py()  # This raises for a year past 9999, which pandas takes and then cannot print.
        is_whole = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
        if is_whole and name in frame and frame[name].dtype in ("float64", object):
            frame[name] = to_pandas(column)  # With gaps, pandas rounds large integers and makes objects of booleans.
    for level, name in enumerate((table.schema.pandas_metadata or {}).get("index_columns", ())):
        if name in names and table[name].null_count and has_long_integers(table[name]):
            levels = [frame.index.get_level_values(at) for at in range(frame.index.nlevels)]
            levels[level] = pd.Index(to_pandas(table[name]), name=levels[level].name)
            frame = frame.set_index(levels)
    return Table(frame, options)


def read_statistical(kind: str, data: bytes, options: ReadOptions, as_text: Collection[str]) -> Table:
    """Codes become their labels where each has one of its own. Other labels become context."""
    import pyreadstat

    read = getattr(pyreadstat, f"read_{kind}")
    frame, meta = read(io.BytesIO(data), encoding=options.encoding, dates_as_pandas_datetime=True)
    described = [f"{name}: {label}" for name, label in meta.column_names_to_labels.items() if label and label != name]
    context = [meta.file_label, *described]
    for name, labels in meta.variable_value_labels.items():
        if len(set(labels.values())) == len(labels) and frame[name].dropna().isin(list(labels)).all():
            frame[name] = pd.Categorical(frame[name].map(labels), categories=list(labels.values()))
        else:
            context.append(f"Codes in {name}: {', '.join(f'{code} = {label}' for code, label in labels.items())}")
    return Table(frame, options, context=[line_of([line]) for line in context if line])


@contextmanager
def _open_database(source: Path | bytes) -> Iterator[sqlite3.Connection]:
    address = ":memory:" if isinstance(source, bytes) else f"{source.resolve().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            if isinstance(source, bytes):
                database.deserialize(source)
            yield database
    except sqlite3.Error as error:
        raise InputError(f"It cannot be read as a SQLite database ({error}).") from None


def sqlite_readers(source: Path | bytes) -> Readers:
    """The database's tables. Views are left out, since a view's query may never end."""
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
    with _open_database(source) as database:
        return {name: partial(_read_database_table, source, name) for (name,) in database.execute(query)}


def _read_database_table(source: Path | bytes, name: str, options: ReadOptions, as_text: Collection[str]) -> Table:
    with _open_database(source) as database:
        cursor = database.execute(f"SELECT * FROM {sql_name(name)}")
        names = [column[0] for column in cursor.description]
        columns = list(zip(*cursor.fetchall(), strict=True)) or [()] * len(names)
    typed = {name: _database_column(values) for name, values in zip(names, columns, strict=True)}
    return Table(pd.DataFrame(typed, copy=False), options)


def _database_column(values: tuple[Any, ...]) -> Any:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) == 1 and (kind := _ARROW_TYPES.get(next(iter(kinds)))):
        return to_pandas(pa.chunked_array([pa.array(values, kind)]))
    fits = kinds <= {int, float} and all(abs(value) <= EXACT_IN_FLOAT for value in values if type(value) is int)
    return pd.Series(values, dtype="float64" if fits else object)
