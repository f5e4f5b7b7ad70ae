"""polars' frames and series as pandas', for which the rules on tables are written."""

from importlib.util import find_spec
from typing import Any


def is_polars_table(value: Any) -> bool:
    """Whether this is a DataFrame or a Series. It does not import polars."""
    kind = type(value)
    return kind.__name__ in ("DataFrame", "Series") and kind.__module__.startswith("polars.")


def as_lists(table: Any) -> list[Any]:
    """A frame's rows as dicts, or a series' cells."""
    return list(table.to_dicts() if hasattr(table, "columns") else table.to_list())


def without_polars(value: Any) -> Any:
    """A polars table as pandas', or as lists where pandas is not installed. Any other value is left as it is."""
    if not is_polars_table(value):
        return value
    if not (find_spec("pandas") and find_spec("pyarrow")):
        return as_lists(value)
    import pandas as pd

    if not hasattr(value, "columns"):
        return _column(value).rename(value.name)
    return pd.DataFrame({column.name: _column(column) for column in value.get_columns()})


def _column(column: Any) -> Any:
    """`to_pandas` alone would round integers beside a null, and turn dates into times and lists into arrays."""
    import pandas as pd

    dtype, name = column.dtype, column.dtype.base_type().__name__
    if dtype.is_nested() or name in ("Date", "Int128", "UInt128"):
        return pd.Series(column.to_list(), dtype=object)
    if column.null_count() and (dtype.is_integer() or name == "Boolean"):
        return pd.Series(column.to_list(), dtype="boolean" if name == "Boolean" else name)
    return column.to_pandas()
