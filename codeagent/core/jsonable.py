"""Any value as data that `json.dumps` accepts, and how to recognise NumPy's and pandas' values."""

import base64
import hashlib
import io
import json
import math
from collections import UserString, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from dataclasses import is_dataclass
from decimal import Decimal
from types import NoneType, SimpleNamespace
from typing import Any

from pydantic_core import to_jsonable_python

from codeagent.core.hidden import hidden_fields, hides_something, visible_values
from codeagent.core.polars_tables import as_lists, is_polars_table
from codeagent.core.records import field_values, is_record

# A context variable, since an argument could not reach images through pydantic or through `to_dict` methods.
is_for_a_model = ContextVar("is_for_a_model", default=False)
_images_to_show: ContextVar[list[Any] | None] = ContextVar("images_to_show", default=None)


def jsonable(value: Any, special: Callable[[Any], Any] | None = None) -> Any:
    """The value as JSON data. Raises ValueError for what is not data.

    A DataFrame becomes a list of rows. A Series becomes a dict if it has labels, and else a list. Bytes and images
    (as PNG) become base64, a missing value becomes null, and infinity "inf".

    `special` is asked first about the value and about each part of a dict, list, tuple or dataclass, except text,
    integers, booleans and None. It returns the JSON data to use, or `NotImplemented` for the usual conversion.
    """
    if type(value) in (str, int, bool, NoneType):
        return value
    if special and (data := special(value)) is not NotImplemented:
        return data
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None if math.isnan(value) else str(float(value))
    if isinstance(value, UserString):
        return str(value)
    if isinstance(value, bytes | memoryview):  # Some drivers give a binary column as a view.
        return base64.b64encode(value).decode()  # pydantic would use the URL-safe alphabet, which few clients expect.
    if is_dataclass(value) and hasattr(value, "to_dict"):
        return _pruned(value.to_dict(), to_exclude(value))
    if hasattr(type(value), "__pydantic_serializer__"):  # pydantic applies the class's serializers, but leaves NaN in.
        return jsonable(_by_pydantic(value))
    if is_dataclass(type(value)):
        return _object((visible_values if is_for_a_model.get() else field_values)(value).items(), special)
    if isinstance(value, tuple) and hasattr(value, "_fields") and is_for_a_model.get():  # It needs the names.
        return _row(list(value._fields), value)
    if library_of(value) in ("pandas", "numpy", "polars"):
        return _from_library(value)
    if isinstance(value, Mapping):
        return _object(value.items(), special)
    if isinstance(value, list | tuple | set | frozenset | Iterator):
        return [jsonable(item, special) for item in value]
    return None if isinstance(value, Decimal) and value.is_nan() else jsonable(_by_pydantic(value))


def jsonable_for_a_model(
    value: Any, images: list[Any] | None = None, special: Callable[[Any], Any] | None = None
) -> Any:
    """As `jsonable`, but without hidden fields, and an image becomes a note of its size: no model can read base64.

    The images themselves are added to `images`, if the model is to be shown them.
    """
    before = is_for_a_model.set(True), _images_to_show.set(images)
    try:
        return jsonable(value, special)
    finally:
        is_for_a_model.reset(before[0])
        _images_to_show.reset(before[1])


def _by_pydantic(value: Any) -> Any:
    return to_jsonable_python(
        value, exclude=to_exclude(value), inf_nan_mode="constants", bytes_mode="base64", fallback=_from_library
    )


def to_exclude(value: Any) -> Any:
    """Where the hidden fields are, in the form of pydantic's `exclude`. None if all may be shown."""
    if not (is_for_a_model.get() and hides_something(value)):
        return None
    if getattr(value, "__pydantic_root_model__", False):
        return to_exclude(value.root)
    if isinstance(value, set | frozenset):
        raise ValueError("pydantic cannot leave hidden fields out of the members of a set")
    parts = visible_values(value) if is_record(value) else value
    parts = dict(enumerate(parts)) if isinstance(parts, list | tuple | deque) else parts
    inner = {key: to_exclude(part) for key, part in parts.items()} if isinstance(parts, Mapping) else {}
    return {key: each for key, each in inner.items() if each} | dict.fromkeys(hidden_fields(value), True)


def _pruned(data: Any, exclude: Any) -> Any:
    if exclude and isinstance(data, dict):
        return {key: _pruned(each, exclude.get(key)) for key, each in data.items() if exclude.get(key) is not True}
    if exclude and isinstance(data, list | tuple):
        return [_pruned(each, exclude.get(position)) for position, each in enumerate(data)]
    return data


def _object(pairs: Iterable[tuple[Any, Any]], special: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    named = {}
    for key, item in pairs:
        if (name := key if type(key) is str else _key(key)) in named:
            raise ValueError("two keys of a dict are the same as JSON, such as 1 and '1'")
        named[name] = jsonable(item, special)
    return named


def _key(key: Any) -> str:
    return ", ".join(filter(None, map(_key, key))) if isinstance(key, tuple) else str(jsonable(key))


def _from_library(value: Any) -> Any:
    library = library_of(value)
    if library == "numpy" and hasattr(value, "tolist"):
        if value.dtype.kind not in "mM":
            return jsonable(value.tolist())
        import numpy as np

        # As Python objects, nanosecond times would be bare integers.
        return np.where(np.isnat(value), np.array(None), value.astype(str)).tolist()
    if library == "PIL" and hasattr(value, "save"):
        if (images := _images_to_show.get()) is not None:
            images.append(value)
            return f"[Image {len(images)}, of {value.width} x {value.height} pixels.]"
        if is_for_a_model.get():
            return f"[An image of {value.width} x {value.height} pixels, not shown.]"
        value.save(png := io.BytesIO(), "PNG")
        return jsonable(png.getvalue())
    if library == "pandas":
        return _from_pandas(value)
    if is_polars_table(value):
        return jsonable(as_lists(value))
    if library == "pyarrow" and hasattr(value, "to_pylist"):
        return jsonable(value.to_pylist())
    if isinstance(value, Sequence):  # A database's row also has the names of its columns.
        names = value.keys() if hasattr(value, "keys") else getattr(value, "_fields", None)
        return jsonable(list(value)) if names is None else _row(list(names), value)
    if isinstance(value, MappingView):
        return jsonable(list(value))  # type: ignore[call-overload]
    if type(value) is SimpleNamespace:
        return jsonable(visible_values(value) if is_for_a_model.get() else vars(value))
    raise ValueError(f"a value of type {type(value).__name__} cannot be written as JSON")


def _row(names: list[Any], cells: Iterable[Any]) -> Any:
    """A join may give two columns one name, and an object would lose one of them."""
    pairs = list(zip(names, cells, strict=True))
    return _object(pairs) if len(set(names)) == len(names) else jsonable(pairs)


def _from_pandas(value: Any) -> Any:
    import pandas as pd

    if isinstance(value, pd.DataFrame):
        return _records(value)
    if isinstance(value, pd.Series) and has_labels(value):
        pairs = [(_key(label), jsonable(item)) for label, item in value.items()]
        return dict(pairs) if len(dict(pairs)) == len(pairs) else [list(pair) for pair in pairs]
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    if pd.isna(value):
        return None
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _records(frame: Any) -> Any:
    if has_labels(frame):
        frame = frame.reset_index(allow_duplicates=True)
    columns = [_key(column) for column in frame.columns]
    cells = [map(jsonable, column.tolist()) for _, column in frame.items()]
    rows = list(map(list, zip(*cells, strict=True))) if cells else [[]] * len(frame)
    if len(set(columns)) < len(columns):
        return {"columns": columns, "rows": rows}
    return [dict(zip(columns, row, strict=True)) for row in rows]


def library_of(value: Any) -> str:
    """The top-level package that defines the value's class. It tells a table without importing pandas."""
    return type(value).__module__.partition(".")[0]


def is_array(value: Any) -> bool:
    """Whether this is a NumPy array or any container of pandas: a DataFrame, Series, Index or extension array."""
    return library_of(value) in ("pandas", "numpy") and hasattr(value, "__len__") and not isinstance(value, str | bytes)


def is_missing(value: Any) -> bool:
    """Whether this is None, NaN, NaT or NA."""
    if value is None or type(value).__name__ == "NAType":
        return True
    if isinstance(value, Decimal):
        return value.is_nan()
    may_be_nan = isinstance(value, float) or (library_of(value) in ("pandas", "numpy") and not is_array(value))
    return may_be_nan and bool(value != value)


def is_frame(value: object) -> bool:
    return library_of(value) in ("pandas", "polars") and type(value).__name__ == "DataFrame"


def is_pandas_table(value: Any, ndim: int | None = None) -> bool:
    """Whether this is a DataFrame or a Series, or with `ndim` the one that has so many dimensions."""
    return library_of(value) == "pandas" and hasattr(value, "iloc") and ndim in (None, value.ndim)


def leaves(value: Any) -> Iterator[Any]:
    """What its containers hold. pandas gives the axes of several plots as an array or a Series."""
    if is_array(value) and value.ndim and str(getattr(value, "dtype", "")) == "object":
        value = value.tolist()
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from leaves(part)
    else:
        yield value


def has_labels(table: Any) -> bool:
    """Whether the index of a DataFrame or a Series holds labels, as opposed to row numbers."""
    index = table.index
    if any(name is not None for name in index.names) or index.dtype.kind not in "iu":
        return True
    # Rows picked from a column keep its name. A Series without a name was built from labels, such as years.
    return table.ndim == 1 and table.name is None and index.tolist() != list(range(len(index)))


def json_digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]
