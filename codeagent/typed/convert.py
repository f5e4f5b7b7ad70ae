"""Converts what code computed (NumPy scalars, Series, frames) to the caller's type, without changing any data."""

from __future__ import annotations

import math
from collections import abc
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, NotRequired, Required, TypeVar, Union, cast, get_args, get_origin

from pydantic import (
    AwareDatetime,
    FutureDate,
    FutureDatetime,
    InstanceOf,
    NaiveDatetime,
    PastDate,
    PastDatetime,
    RootModel,
)
from typing_extensions import ReadOnly

from codeagent.core.annotations import filled, rewritten
from codeagent.core.errors import ConfigurationError, ParseError
from codeagent.core.execution import Opaque
from codeagent.core.jsonable import has_labels, is_array, is_missing, is_pandas_table, jsonable, library_of
from codeagent.core.polars_tables import is_polars_table, without_polars
from codeagent.core.records import field_types, input_types
from codeagent.core.text import nearest_names
from codeagent.typed.context import KEYS_FORMAT, STRICT_FORMAT, has_rules_of
from codeagent.typed.keys import merged_key, merged_keys_in
from codeagent.typed.mistakes import holds_mistake
from codeagent.typed.output import OutputType, SchemaType, output_type
from codeagent.typed.parser import fit
from codeagent.typed.type_names import PYTHON_TYPES, annotation_of, type_named

T = TypeVar("T")

LAZY_TABLES = {"LazyFrame": "End it with .collect().", "DuckDBPyRelation": "End it with .df()."}

_OBJECT_LIBRARIES = ("pandas", "polars", "numpy", "PIL")
_NUMBERS = (int, float, Decimal)
_TIMES = (date, datetime, time, timedelta)
_CONSTRAINED_TIMES: dict[type, type] = dict.fromkeys((PastDate, FutureDate), date)
_CONSTRAINED_TIMES |= dict.fromkeys((AwareDatetime, NaiveDatetime, PastDatetime, FutureDatetime), datetime)


def code_output_type(target: object) -> OutputType[Any]:
    """As `output_type`, but admitting frames, series, arrays and images, which code can return and JSON cannot."""
    return output_type(rewritten(target, _admitted))


def recorded_type(name: str | None, schema: dict[str, Any]) -> OutputType[Any]:
    """A script's output type, without the user's classes. `name` is None if the schema was given as such."""
    if name is None:
        return output_type(schema)
    with suppress(ConfigurationError):
        if (plain := code_output_type(type_named(name))).json_schema == schema:
            return plain
    return _RebuiltType(name, schema)


class _RebuiltType(SchemaType):
    """Converts tables and dates as the original type did, and gives plain data that is valid under its schema."""

    def __init__(self, name: str, schema: dict[str, Any]) -> None:
        super().__init__(schema)
        self.name, self.annotation = name, annotation_of(schema, schema.get("$defs", {}))
        self._shaped = output_type(self.annotation)

    def validate(self, value: object) -> Any:
        return super().validate(self._shaped.dump(self._shaped.validate(value)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _RebuiltType, (self.name, self.json_schema)


def convert(value: Any, output: OutputType[T]) -> T:
    """The value as the output type, or a `ParseError` that says what does not fit."""
    if output.annotation is not None:
        shaped = _shape(value, output.annotation, "result")
        for problem in merged_keys_in(shaped, output.key_shapes, ("result",)) if has_rules_of(KEYS_FORMAT) else ():
            raise ParseError(f"{problem}.")
        return output.validate(shaped)
    shaped = _shape(value, PYTHON_TYPES.get(str(output.json_schema.get("type")), Any), "result")
    try:
        data = output.validate(jsonable(shaped))
    except ValueError as error:
        raise ParseError(f"result: {error}.") from None
    return fit(output, data).value if holds_mistake(data, output.shape) else data


def require_present(value: Any, path: str = "result") -> None:
    """Raises `ParseError` for NaN, NaT and NA."""
    if value is not None and is_missing(value):
        raise ParseError(f"{path} is {value}: a missing value, which often comes from a filter that matches no rows.")


def _admitted(kind: Any) -> Any:
    return cast("Any", InstanceOf)[kind] if isinstance(kind, type) and _is_library_class(kind) else kind


def _is_library_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _OBJECT_LIBRARIES


def _shape(value: Any, annotation: Any, path: str) -> Any:
    if isinstance(value, Opaque):
        advice = LAZY_TABLES.get(value.type, "")
        raise ParseError(f"{path} is a {value.type} object, which is not data. {advice}".rstrip())
    annotation = _unwrapped(annotation)
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (Union, UnionType):
        return _shape_as_one_of(value, arguments, path)
    if kind is Any or kind is object:
        return _shape_untyped(value, path)
    if isinstance(kind, type) and kind.__module__.startswith("polars."):
        return _shape_for_polars(value, kind, path)
    value = without_polars(value)
    if not isinstance(kind, type):
        return _shape_scalar(value, kind, path)
    if _is_library_class(kind):
        return _shape_table(value, kind)
    if fields := input_types(kind):
        given = dict(zip(getattr(kind, "__parameters__", ()), arguments, strict=False))
        fields = {name: filled(hint, given) for name, hint in fields.items()} if given else fields
        return _shape_record(value, kind, fields, path)
    if issubclass(kind, abc.Mapping):
        key_type, item_type = arguments if len(arguments) == 2 else (Any, Any)
        shaped = _shape_mapping(value, key_type, item_type, path)
        if arguments and arguments[0] not in (str, Any) and isinstance(shaped, dict):
            keys_alone = GenericAlias(dict, (arguments[0], Any))
            if problem := merged_key(shaped, lambda data: output_type(keys_alone).validate(data)):
                raise ParseError(f"{path}: {problem}.")
        return shaped
    if issubclass(kind, abc.Iterable) and not issubclass(kind, str | bytes):
        return _shape_sequence(value, kind, arguments, path)
    return _shape_scalar(value, kind, path)


def _unwrapped(annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        if any(getattr(note, "allow_inf_nan", False) for note in _notes(annotation)):
            return _AnyFloat
        return _unwrapped(annotation.__origin__)
    if get_origin(annotation) in (Required, NotRequired, ReadOnly):
        return _unwrapped(get_args(annotation)[0])
    if isinstance(annotation, type) and issubclass(annotation, RootModel):
        return _unwrapped(annotation.model_fields["root"].annotation)
    inner = getattr(annotation, "__value__", None) or getattr(annotation, "__supertype__", None)  # Alias, NewType.
    return annotation if inner is None else _unwrapped(inner)


def _notes(annotation: Any) -> list[Any]:
    return [each for note in annotation.__metadata__ for each in getattr(note, "metadata", [note])]


class _AnyFloat:
    """Stands for a float declared with `allow_inf_nan=True`."""


def _shape_as_one_of(value: Any, options: tuple[Any, ...], path: str) -> Any:
    if NoneType in options and is_missing(value):
        return None
    options = tuple(option for option in options if option is not NoneType)
    if len(options) == 1:
        return _shape(value, options[0], path)
    if type(value) in options:
        return _shape(value, type(value), path)
    for option in options:
        try:
            shaped = _shape(value, option, path)
            code_output_type(option).validate(shaped)
        except ParseError:
            continue
        except ConfigurationError:  # An option of a recursive alias, such as JsonValue, cannot stand alone.
            return _shape_untyped(value, path)
        return shaped
    require_present(value, path)
    allowed = " or ".join(code_output_type(option).name for option in options)
    raise ParseError(f"{path} is a {type(value).__name__}, and must be a valid {allowed}.")


def _shape_untyped(value: Any, path: str) -> Any:
    """Inside a container of anything, a missing value shows as None."""
    if type(value) is dict or (isinstance(value, dict) and hasattr(value, "withheld")):
        return {key: _shape(item, Any | None, f"{path}[{key!r}]") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_shape(item, Any | None, f"{path}[{n}]") for n, item in enumerate(value))
    return value if is_array(value) else _shape_scalar(value, Any, path)


def _shape_scalar(value: Any, kind: Any, path: str) -> Any:
    if isinstance(kind, type) and kind in _CONSTRAINED_TIMES and has_rules_of(STRICT_FORMAT):
        kind = _CONSTRAINED_TIMES[kind]
    if is_array(value):
        if value.size != 1:
            raise ParseError(f"{path} is a {type(value).__name__} of shape {value.shape}, not a single value.")
        value = value.iloc[(0,) * value.ndim] if hasattr(value, "iloc") else value.ravel()[0]
    if kind is not _AnyFloat:
        require_present(value, path)
    if library_of(value) == "numpy" and hasattr(value, "item"):
        value = _from_numpy(value)
    if kind is _AnyFloat:
        return value
    number = _as_number(value) if kind in _NUMBERS or kind in _TIMES or isinstance(value, float) else None
    if kind in _TIMES and number is not None:  # Validation would count it in seconds: 2024 would be a time in 1970.
        raise ParseError(f"{path} is the number {value!r}, not a {kind.__name__}.")
    if kind is int and isinstance(value, float) and 2**53 <= abs(value) < math.inf and has_rules_of(STRICT_FORMAT):
        raise ParseError(f"{path} is the float {value!r}, which is too large to be exact. Compute it with integers.")
    if kind in _NUMBERS and isinstance(value, bool):
        raise ParseError(f"{path} is the truth value {value}, and must be a number.")
    if number is not None and not number.is_finite():
        raise ParseError(f"{path} is {value!r}, not a finite number.")
    return value


def _from_numpy(scalar: Any) -> Any:
    """The Python scalar. Times are cut to microseconds first, since `item` gives nanoseconds as a bare integer."""
    return (
        scalar.astype(scalar.dtype.str.replace("[ns]", "[us]")).item() if scalar.dtype.kind in "mM" else scalar.item()
    )


def _shape_table(value: Any, kind: type) -> Any:
    if kind.__name__ == "DataFrame" and type(value).__name__ == "Series":
        return value.to_frame()
    if kind.__name__ == "Series" and is_pandas_table(value, ndim=2) and value.shape[1] == 1:
        return value.iloc[:, 0]
    if kind.__name__ == "DataFrame" and isinstance(value, list) and all(isinstance(row, dict) for row in value):
        return kind(value)
    return value.to_numpy() if kind.__name__ == "ndarray" and hasattr(value, "to_numpy") else value


def _shape_for_polars(value: Any, kind: type, path: str) -> Any:
    import polars as pl

    try:
        if is_pandas_table(value):  # polars has no index, so labels become columns.
            value = pl.from_pandas(value.reset_index() if has_labels(value) else value)
        elif kind is pl.DataFrame and isinstance(value, list) and all(isinstance(row, dict) for row in value):
            value = pl.DataFrame(value, infer_schema_length=None)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise ParseError(f"{path} cannot become a polars {kind.__name__}: {error}") from None
    if not is_polars_table(value) or isinstance(value, kind):
        return value
    return value.to_frame() if kind is pl.DataFrame else value.to_series() if value.width == 1 else value


def _shape_record(value: Any, kind: type, fields: dict[str, Any], path: str) -> Any:
    if is_pandas_table(value, ndim=2) and len(value) == 1:
        value = _rows(value, path)[0]
    elif is_pandas_table(value, ndim=1):
        value = _unique(value.items(), path)
    elif hasattr(value, "_asdict"):  # A named tuple's fields are matched by name, not by position.
        value = value._asdict()
    elif issubclass(kind, tuple) and isinstance(value, abc.Sized) and not isinstance(value, abc.Mapping):
        return _shape_sequence(value, tuple, tuple(fields.values())[: len(value)], path)
    if not isinstance(value, abc.Mapping):
        return value
    if lost := [name for name in getattr(value, "withheld", ()) if name in field_types(kind) and name not in value]:
        raise ParseError(f"{path} came without its hidden {', '.join(lost)}, so it is not a whole {kind.__name__}.")
    absent = [name for name in fields if name not in value]
    for key in value.keys() - fields.keys():
        # Validation would drop the key and use the field's default.
        if meant := nearest_names(str(key), absent, cutoff=0.8):
            raise ParseError(f"{path} has the key {key!r}; the field is called {meant[0]!r}.")
    if value and not value.keys() & fields.keys():
        raise ParseError(f"{path} has none of the keys {', '.join(fields)}.")
    return {key: _shape(item, fields.get(key, Any | None), f"{path}[{key!r}]") for key, item in value.items()}


def _shape_mapping(value: Any, key_type: Any, item_type: Any, path: str) -> Any:
    if is_pandas_table(value, ndim=2):
        pairs = _frame_pairs(value, _unwrapped(item_type), path)
    elif is_pandas_table(value, ndim=1) and value.index.nlevels > 1 and get_origin(item_type) is dict:
        pairs = ((label, group.droplevel(0)) for label, group in value.groupby(level=0, sort=False, dropna=False))
    elif isinstance(value, abc.Mapping) or is_pandas_table(value, ndim=1):
        pairs = value.items()
    else:
        return value
    named = _unique(((_shape_key(key, key_type, path), item) for key, item in pairs), path)
    item_type = Any | None if item_type is Any else item_type
    return {key: _shape(item, item_type, f"{path}[{key!r}]") for key, item in named.items()}


def _shape_key(key: Any, key_type: Any, path: str) -> Any:
    require_present(key, f"A key of {path}")
    if key_type in _TIMES:
        return _shape_scalar(key, key_type, f"A key of {path}")
    if key_type is not str or isinstance(key, tuple):
        return key
    return str(key.date()) if type(key).__name__ == "Timestamp" and key == key.normalize() else str(key)


def _frame_pairs(frame: Any, item_type: Any, path: str) -> Any:
    kind = get_origin(item_type) or item_type
    if kind is list and not has_labels(frame):
        return frame.items()
    if isinstance(kind, type) and input_types(kind):
        return zip(frame.index, _rows(frame, path), strict=True)
    if frame.shape[1] == 1 and has_labels(frame):
        return frame.iloc[:, 0].items()
    if len(frame) == 1 and not has_labels(frame) and kind is Any:
        return _rows(frame, path)[0].items()
    if kind is dict and has_labels(frame):
        return zip(frame.index, _rows(frame.reset_index(drop=True), path), strict=True)
    raise ParseError(f"{path} is a DataFrame, which could become a dict in more than one way. Build the dict.")


def _shape_sequence(value: Any, kind: type, arguments: tuple[Any, ...], path: str) -> Any:
    is_fixed = kind is tuple and bool(arguments) and arguments[-1] is not ...
    item_type = arguments[0] if arguments and arguments[0] is not Any else Any | None
    if is_fixed and isinstance(value, set | frozenset):
        raise ParseError(f"{path} is a set, which has no order. Give a tuple.")
    if is_array(value) and value.ndim:
        value = _items(value, None if is_fixed else _unwrapped(item_type), path)
    if not isinstance(value, list | tuple | set | frozenset | range):
        return value
    types = arguments if is_fixed and len(arguments) == len(value) else [item_type] * len(value)
    return [_shape(item, each, f"{path}[{n}]") for n, (item, each) in enumerate(zip(value, types, strict=True))]


def _items(array: Any, item_type: Any, path: str) -> list[Any]:
    kind = get_origin(item_type) or item_type
    wants_records = isinstance(kind, type) and (kind is dict or bool(input_types(kind)))
    if is_pandas_table(array, ndim=1) and array.dtype != object and (wants_records or kind is tuple):
        array = array.to_frame()
    if not is_pandas_table(array, ndim=2):
        return list(array) if library_of(array) == "numpy" and array.dtype.kind in "mM" else list(array.tolist())
    if kind in (list, tuple):
        table = array.reset_index(allow_duplicates=True) if kind is tuple and has_labels(array) else array
        return list(table.itertuples(index=False, name=None))
    if array.shape[1] == 1 and not wants_records and item_type != Any | None:
        return list(array.iloc[:, 0].tolist())
    return _rows(array, path)


def _rows(frame: Any, path: str) -> list[dict[Any, Any]]:
    if has_labels(frame):
        frame = frame.reset_index(allow_duplicates=True)
    return [_unique(zip(frame.columns, row, strict=True), path) for row in frame.itertuples(index=False, name=None)]


def _unique(pairs: abc.Iterable[tuple[Any, Any]], path: str) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, item in pairs:
        if key in found:
            raise ParseError(f"{path} has the label {key!r} more than once, so a dict would lose a value.")
        found[key] = item
    return found


def _as_number(value: Any) -> Decimal | None:
    with suppress(ArithmeticError, TypeError, ValueError):
        return Decimal(value.decode() if isinstance(value, bytes) else value)
    return None
