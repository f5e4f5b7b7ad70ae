"""Whether two values are the same, be they plain data, records, arrays or tables."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from datetime import date
from numbers import Number
from types import NoneType
from typing import Any, cast

from codeagent.core.jsonable import has_labels, is_missing, is_pandas_table, jsonable, library_of
from codeagent.core.polars_tables import without_polars
from codeagent.core.records import field_values, is_model_class, is_record

_ROUNDING = 1e-9  # Sums taken in another order differ by less than this part of their size.
_SCALARS = (str, int, float, date, NoneType)


def exactly_equal(left: Any, right: Any) -> bool:
    """As `==`, except that NaN equals NaN (and NaT and NA, but not None), and True does not equal 1."""
    if is_missing(left) or is_missing(right):
        return is_missing(left) and is_missing(right) and (left is None) == (right is None)
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def nearly_equal(left: Any, right: Any) -> bool:
    """As `exactly_equal`, except that a float may differ by rounding."""
    are_numbers = all(isinstance(each, Number) and not isinstance(each, bool | complex) for each in (left, right))
    if are_numbers and float in (type(left), type(right)) and math.isclose(left, right, rel_tol=_ROUNDING):
        return True
    return exactly_equal(left, right)


def same_value(
    left: Any, right: Any, same_leaves: Callable[[Any, Any], bool] = exactly_equal, *, as_json: bool = False
) -> bool:
    """Compare two values part by part. `same_leaves(left, right)` decides wherever there are no parts to pair.

    - Lists, tuples and arrays are alike, and their order counts. That of a dict's keys does not.
    - Records must be of one class. A dataclass's fields with `compare=False` are ignored.
    - A DataFrame or Series equals only another, with the same columns, row labels and cells in the same order.
      Dtypes and mere row numbers do not count, and a missing cell is None.
    - With `as_json`, for a side that was written as JSON, tables and dict keys are first passed through `jsonable`.
    """

    def same(left: Any, right: Any) -> bool:
        if type(left) is type(right) and isinstance(left, _SCALARS) and left == right:  # Most cells of a table.
            return True
        left, right = _plain(left, as_json), _plain(right, as_json)
        if is_pandas_table(left) or is_pandas_table(right):
            if not (is_pandas_table(left) and is_pandas_table(right) and left.shape == right.shape):
                return False
            return left.equals(right) or (_same_labels(left, right) and same(_cells(left), _cells(right)))
        if is_record(left) and type(left) is type(right):
            return same(compared_fields(left), compared_fields(right))
        if isinstance(left, Mapping) and isinstance(right, Mapping):
            return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
        if isinstance(left, list | tuple) and isinstance(right, list | tuple):
            return len(left) == len(right) and all(map(same, left, right))
        return same_leaves(left, right)

    return same(left, right)


def value_key(value: Any, encode: Callable[[Any], Hashable]) -> Hashable:
    """A dict key that is equal for equal data and for nothing else. A record counts as a dict of the fields given.

    `encode` is for what cannot be its own key: tables, arrays, NaN and booleans. `sandbox.values.dumps` will do.
    """
    if is_model_class(type(value)):
        value = {name: item for name, item in value if name in value.model_fields_set}
    elif is_record(value):
        value = field_values(value)
    if isinstance(value, Mapping):
        return Mapping, frozenset((key, value_key(item, encode)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(value_key(item, encode) for item in value)
    if isinstance(value, set):
        return frozenset(value)
    with suppress(TypeError):
        hash(value)
        if value == value and not isinstance(value, bool):  # NaN equals nothing, and True equals 1.
            return cast("Hashable", value)
    return encode(value)


def _plain(value: Any, as_json: bool) -> Any:
    """Arrays as lists, and NumPy's scalars as Python's."""
    value = without_polars(value)
    if as_json and isinstance(value, Mapping):
        return {str(jsonable(key)): item for key, item in value.items()}
    if library_of(value) not in ("pandas", "numpy"):
        return value
    if as_json:
        return jsonable(value)
    if is_pandas_table(value) or not hasattr(value, "tolist"):
        return value
    if value.dtype.kind in "mM":  # `tolist` would give nanosecond times as bare integers.
        return list(value) if value.ndim else value[()]
    return value.tolist()


def _same_labels(left: Any, right: Any) -> bool:
    if left.ndim == 2 and not same_value(left.columns, right.columns):
        return False
    return not (has_labels(left) or has_labels(right)) or same_value(left.index, right.index)


def _cells(table: Any) -> list[Any]:
    if table.ndim == 2:
        return [_cells(column) for _, column in table.items()]
    return [None if is_missing(cell) else cell for cell in table.tolist()]


def compared_fields(record: Any) -> dict[str, Any]:
    values = field_values(record)
    if dataclasses.is_dataclass(record):
        return {field.name: values[field.name] for field in dataclasses.fields(record) if field.compare}
    return values
