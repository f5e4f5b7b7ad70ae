"""Tables that are too large for memory, queried in their files by DuckDB.

Each query has a database of its own, which ends with it. So no thread is left over, and the sandbox can still fork.
"""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

_ROWS_AT_ONCE = 2**14
_EXACT_IN_FLOAT = 2**53
_DIGITS_IN_FLOAT = 15
_MICROSECONDS_IN_A_DAY = 86_400 * 10**6
_COPIES_OF_A_RESULT = 3
_GARBLED = re.compile(r"\b(UHUGEINT|BIGNUM|VARIANT|BIT)\b")  # Arrow gets their inner form, or a wrong sign.


class LargeTables:
    """`tables` gives each table's files and the query that reads them from `getvariable(NAME)`, or else a DataFrame."""

    def __init__(self, tables: Mapping[str, tuple[Any, str]], zone: str = "UTC") -> None:
        self._zone = zone
        # Outside a sandbox, a saved script's files come with a query that was worked out for them, and so holds.
        self._tables = {name: each[0] if type(each[0]) is tuple else each for name, each in tables.items()}
        is_first_use = "duckdb" not in sys.modules
        import duckdb

        if is_first_use:  # The default database is idle, but its threads would rule out a fork.
            duckdb.execute("SET threads = 1; SET async_threads = 0")

    def __repr__(self) -> str:
        return f"<DuckDB tables {', '.join(self._tables)}: use .sql(query)>"

    def sql(self, query: str) -> Any:
        """The rows of one query, as a DataFrame. The query may also name the caller's DataFrames."""
        import duckdb

        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            connection.execute(f"SET TimeZone = {sql_text(self._zone)}")
            connection.execute("SET enable_progress_bar = false; SET python_scan_all_frames = true")
            for name in self._tables:
                self._offer(connection, name)
            # A query has the database to itself, so what it made or set would be gone for the next one.
            if connection.extract_statements(query)[-1].type.name not in ("SELECT", "EXPLAIN"):
                raise ValueError("Nothing lasts from one query to the next. Write a SELECT, with WITH for its steps.")
            return rows_of(connection.sql(query))

    def _offer(self, connection: Any, name: str) -> None:
        files, reading = self._tables[name]
        if not reading:
            connection.register(name, files)
            return
        paths = ", ".join(sql_text(glob.escape(str(path))) for path in files.values())
        connection.execute(f'SET VARIABLE "{name}" = [{paths}]; CREATE VIEW "{name}" AS {reading}')


def sql_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def sql_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def rows_of(result: Any) -> Any:
    """A relation's rows, or those that a connection has just found, as a DataFrame."""
    import pandas as pd
    import pyarrow as pa

    if garbled := _GARBLED.search(" ".join(str(column[1]) for column in result.description)):
        raise ValueError(f"A {garbled[1]} cannot be read exactly. Cast it to HUGEINT or VARCHAR.")
    reader = result.to_arrow_reader(_ROWS_AT_ONCE)
    # The host sets this to DuckDB's share of the sandbox's memory.
    room = float(os.environ.get("SLURM_MEM_PER_NODE", "inf")) * 2**20 / _COPIES_OF_A_RESULT
    batches = []
    try:
        for batch in reader:
            batches.append(batch)
            if (room := room - batch.nbytes) < 0:
                raise MemoryError
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and "Out of Memory" not in str(error):
            raise
        batches.clear()
        raise ValueError("The query's rows do not fit in memory. Aggregate or filter in SQL, or add a LIMIT.") from None
    table = pa.Table.from_batches(batches, reader.schema)
    frame = pd.DataFrame(dict(enumerate(map(_as_series, table.columns))), copy=False)
    return frame.set_axis(table.column_names, axis=1)


def _with_known_zones(kind: Any) -> Any:
    """Arrow does not know DuckDB's name for a fixed offset."""
    import pyarrow as pa

    if offset := re.fullmatch(r"GMT([-+]\d\d:\d\d)", getattr(kind, "tz", None) or ""):
        return pa.timestamp(kind.unit, offset[1])
    inner = [each.with_type(_with_known_zones(each.type)) for each in map(kind.field, range(kind.num_fields))]
    if all(each == kind.field(at) for at, each in enumerate(inner)):
        return kind
    if pa.types.is_map(kind):
        return pa.map_(*inner[0].type)
    if pa.types.is_union(kind):
        return pa.union(inner, kind.mode, kind.type_codes)
    return pa.struct(inner) if pa.types.is_struct(kind) else pa.list_(inner[0], getattr(kind, "list_size", -1))


def _as_series(column: Any) -> Any:
    """As pandas would have read it: sums are plain numbers, days are timestamps, and no figure is rounded."""
    import pandas as pd
    import pyarrow as pa
    import pyarrow.compute as pc

    if (known := _with_known_zones(column.type)) != column.type:
        column = pa.chunked_array([chunk.view(known) for chunk in column.chunks], known)
    if pa.types.is_nested(column.type):  # pandas would round the integers of a list that has a NULL.
        return pd.Series(column.to_pylist(maps_as_pydicts="strict"), dtype=object)
    if pa.types.is_interval(column.type):  # pandas would make objects that can be neither summed nor compared.
        spans = column.to_pylist()
        if not any(each and each.months for each in spans):
            lengths = [each and each.days * _MICROSECONDS_IN_A_DAY + each.nanoseconds // 1000 for each in spans]
            column = pa.array(lengths, pa.duration("us"))
    is_decimal = pa.types.is_decimal(column.type)
    if is_decimal or (pa.types.is_integer(column.type) and column.null_count):
        largest = max(abs(extreme or 0) for extreme in pc.min_max(column).as_py().values())
        if is_decimal and column.type.scale:
            floats = column.cast(pa.string()).cast(pa.float64())  # Arrow's own cast can miss the nearest float.
            is_short = largest * 10**column.type.scale < 10**_DIGITS_IN_FLOAT
            fits = is_short or all(each is None or Decimal(repr(float(each))) == each for each in column.to_pylist())
            return (floats if fits else column).to_pandas()
        if largest >= 2**63:
            return pd.Series([None if each is None else int(each) for each in column.to_pylist()], dtype=object)
        column = column.cast(pa.int64())
        if largest > _EXACT_IN_FLOAT and column.null_count:
            return column.to_pandas(types_mapper=lambda _: pd.Int64Dtype())
    return column.to_pandas(date_as_object=False)
