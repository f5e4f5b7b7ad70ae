"""polars' frames and series in both directions. A column travels as its type and plain cells: no format is parsed."""

from __future__ import annotations

from collections.abc import Callable
from decimal import Decimal
from importlib.util import find_spec
from typing import Any

import polars as pl

from codeagent_guest.wire.types import Builder, Malformed, NotData, Tagged

_HAS_NUMPY = find_spec("numpy") is not None
_FIXED_SIZE = {f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)} | {"Float32", "Float64"}
_SIMPLE = _FIXED_SIZE | {"Int128", "UInt128", "Float16", "Boolean", "String", "Binary", "Null", "Date", "Time"}
_CELLS = frozenset({int, float, bool, str, bytes, Decimal, type(None)})


def describe(value: Any) -> Tagged | None:
    if isinstance(value, pl.DataFrame):
        return "pl.frame", value.get_columns()
    if not isinstance(value, pl.Series):
        return ("as", str(value)) if isinstance(value, pl.DataType) else None
    kind = _written(value.dtype)
    plain = value.cast(_carrier(value.dtype))
    if _HAS_NUMPY and str(plain.dtype) in _FIXED_SIZE:
        missing = plain.is_null().to_numpy() if plain.null_count() else None
        return "pl.series", value.name, kind, plain.fill_null(0).to_numpy(), missing
    return "pl.series", value.name, kind, plain.to_list(), None


def _written(dtype: Any) -> list[Any]:
    match name := dtype.base_type().__name__:
        case "Datetime":
            return [name, dtype.time_unit, dtype.time_zone]
        case "Duration":
            return [name, dtype.time_unit]
        case "Decimal":
            return [name, dtype.precision, dtype.scale]
        case "Enum":
            return [name, dtype.categories.to_list()]
        case "List":
            return [name, _written(dtype.inner)]
        case "Array":
            return [name, _written(dtype.inner), dtype.size]
        case "Struct":
            return [name, {field.name: _written(field.dtype) for field in dtype.fields}]
    if name in _SIMPLE or name == "Categorical":
        return [name]
    raise NotData(f"a polars column of type {name} is not data; cast it to another type")


def _read(kind: Any) -> Any:
    match kind:
        case ["Datetime", "ms" | "us" | "ns" as unit, str() | None as zone]:
            return pl.Datetime(unit, zone)
        case ["Duration", "ms" | "us" | "ns" as unit]:
            return pl.Duration(unit)
        case ["Decimal", int(precision), int(scale)] if 0 <= scale <= precision <= 38:
            return pl.Decimal(precision, scale)
        case ["Enum", list(categories)] if all(type(each) is str for each in categories):
            return pl.Enum(categories)
        case ["List", inner]:
            return pl.List(_read(inner))
        case ["Array", inner, int(size)] if size >= 0:
            return pl.Array(_read(inner), size)
        case ["Struct", dict(fields)] if all(type(name) is str for name in fields):
            return pl.Struct({name: _read(each) for name, each in fields.items()})
        case [str(name)] if name in _SIMPLE or name == "Categorical":
            return getattr(pl, name)()
    raise Malformed("a polars column has an unknown type")


def _carrier(dtype: Any) -> Any:
    """The type in which cells travel. Times are counts, since Python's own would lose nanoseconds."""
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _carrier(field.dtype) for field in dtype.fields})
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(_carrier(dtype.inner))
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return pl.String()
    return pl.Int64() if dtype.is_temporal() else dtype


def _series(name: str, kind: list[Any], cells: Any, missing: Any) -> Any:
    dtype = _read(kind)
    if type(cells) is list:
        return pl.Series(name, cells, _carrier(dtype)).cast(dtype)
    series = _from_array(name, cells, "iuf")
    if series.dtype != _carrier(dtype):
        raise Malformed("a polars column differs from its type")
    if missing is not None:
        if len(missing) != len(series):
            raise Malformed("a polars column differs in length from its mask")
        series = series.set(_from_array(name, missing, "b"), None)
    return series.cast(dtype)


def _from_array(name: str, array: Any, kinds: str) -> Any:
    if type(array).__name__ != "ndarray" or array.ndim != 1 or array.dtype.kind not in kinds:
        raise Malformed("a polars column has the wrong shape or type")
    return pl.Series(name, array)


def _frame(columns: list[Any]) -> Any:
    if not all(isinstance(each, pl.Series) and len(each) == len(columns[0]) for each in columns):
        raise Malformed("the columns of a polars frame differ in length")
    return pl.DataFrame({each.name: each for each in columns})


def _weight(kind: Any, cells: list[Any]) -> int:
    """What polars makes beyond the cells sent: a null takes the room of a whole struct or array."""
    match kind:
        case ["List" | "Array", inner, *_]:
            parts = [part for cell in cells if type(cell) is list for part in cell]
            allowed, weight = {list, type(None)}, 8 * len(cells) + _weight(inner, parts) + len(cells) * _width(kind)
        case ["Struct", dict(fields)]:
            rows = [cell for cell in cells if type(cell) is dict]
            if any(row.keys() != fields.keys() for row in rows):
                raise Malformed("a struct differs from its type")
            inside = sum(_weight(each, [row[name] for row in rows]) for name, each in fields.items())
            allowed, weight = {dict, type(None)}, inside + len(cells) * _width(kind)
        case _:
            allowed, weight = set(_CELLS), 0
    if not allowed.issuperset(map(type, cells)):
        raise Malformed("a polars column holds a cell of the wrong type")
    return 100 + weight


def _width(kind: Any) -> int:
    match kind:
        case ["Array", inner, int(size)]:
            return max(size, 1) * _width(inner)
        case ["Struct", dict(fields)]:
            return 1 + sum(map(_width, fields.values()))
    return 1


def _without_panics(build: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*arguments: Any) -> Any:
        try:
            return build(*arguments)
        except pl.exceptions.PanicException as error:  # It is no `Exception`.
            raise Malformed(f"polars refused the value: {str(error)[:200]}") from None

    return guarded


BUILDERS = {
    "pl.series": Builder(
        _without_panics(_series),
        (str, list, object, object),
        lambda _, kind, cells, __: _weight(kind, cells if type(cells) is list else []),
    ),
    "pl.frame": Builder(_without_panics(_frame), (list,), lambda columns: 200 + 50 * len(columns)),
}
