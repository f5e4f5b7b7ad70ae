"""Any value of ours, as data that `json.dumps` accepts."""

import base64
import hashlib
import io
import json
import math
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from types import NoneType
from typing import Any

from pydantic_core import to_jsonable_python

# Not an argument, since it must reach images through pydantic and through `to_dict` methods.
is_for_a_model = ContextVar("is_for_a_model", default=False)


def jsonable(value: Any) -> Any:
    """Tables become records, bytes and images (as PNG) become base64, NaN becomes null and infinity "inf".

    Raises ValueError for what is not data.
    """
    if type(value) in (str, int, bool, NoneType):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None if math.isnan(value) else str(float(value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()  # pydantic would use the URL-safe alphabet, which few clients expect.
    if is_dataclass(value) and hasattr(value, "to_dict"):
        return value.to_dict()
    if hasattr(type(value), "__pydantic_serializer__"):  # It has its own way with its fields, and leaves NaN in.
        return jsonable(_by_pydantic(value))
    if is_dataclass(type(value)):
        return {field.name: jsonable(getattr(value, field.name)) for field in fields(value)}
    if library_of(value) in ("pandas", "numpy"):
        return _from_data_library(value)
    if isinstance(value, Mapping):
        named = {_key(key): jsonable(item) for key, item in value.items()}
        if len(named) < len(value):
            raise ValueError("two keys of a dict are the same as JSON, such as 1 and '1'")
        return named
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return jsonable(_by_pydantic(value))


def jsonable_for_a_model(value: Any) -> Any:
    """With each image's size in its place. As base64 it would be dear, and no model could read it."""
    before = is_for_a_model.set(True)
    try:
        return jsonable(value)
    finally:
        is_for_a_model.reset(before)


def _by_pydantic(value: Any) -> Any:
    return to_jsonable_python(value, inf_nan_mode="constants", bytes_mode="base64", fallback=_from_data_library)


def library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _key(key: Any) -> str:
    return ", ".join(map(_key, key)) if isinstance(key, tuple) else str(jsonable(key))


def _from_data_library(value: Any) -> Any:
    library = library_of(value)
    if library == "numpy" and hasattr(value, "tolist"):
        if value.dtype.kind not in "mM":
            return jsonable(value.tolist())
        import numpy as np

        # As Python objects, nanosecond times would be bare integers.
        return np.where(np.isnat(value), np.array(None), value.astype(str)).tolist()
    if library == "PIL" and hasattr(value, "save"):
        if is_for_a_model.get():
            return f"[An image of {value.width} x {value.height} pixels, not shown.]"
        value.save(png := io.BytesIO(), "PNG")
        return jsonable(png.getvalue())
    if library != "pandas":
        raise ValueError(f"a value of type {type(value).__name__} cannot be written as JSON")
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


def has_labels(table: Any) -> bool:
    """Whether the index of a frame or a series says something, as opposed to numbering the rows."""
    index = table.index
    if any(name is not None for name in index.names) or index.dtype.kind not in "iu":
        return True
    # Picked rows of a column keep its name. A series with none was built from labels, such as years.
    return table.ndim == 1 and table.name is None and index.tolist() != list(range(len(index)))


def _records(frame: Any) -> Any:
    if has_labels(frame):
        frame = frame.reset_index(allow_duplicates=True)
    columns = [_key(column) for column in frame.columns]
    rows = [jsonable(row) for row in frame.itertuples(index=False, name=None)]
    if len(set(columns)) < len(columns):
        return {"columns": columns, "rows": rows}
    return [dict(zip(columns, row, strict=True)) for row in rows]


def json_digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]
