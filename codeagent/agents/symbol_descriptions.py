"""A symbol in a few words. Every description is bounded, however large the value."""

from __future__ import annotations

import inspect
import re
import reprlib
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from codeagent.core.jsonable import has_labels, library_of
from codeagent.core.records import field_types, field_values, hidden_fields, is_record
from codeagent.core.text import clip
from codeagent.sandbox.symbols import host_functions, symbol_kind
from codeagent.tools import Tool

MOST_CATEGORIES = 8
MOST_CHARACTERS_OF_DETAIL = 3000
MOST_CHARACTERS_OF_NAMES = 1500
MOST_MEMBERS = 30
SAMPLE_ROWS = 1000

_PLAIN = (bool, int, float, NoneType)
_MODULE_PATH = re.compile(r"(?:(?:\w+|<locals>)\.)+(?=[A-Z])")
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60
_short.maxlevel = 3
_short.maxdict = 8


def describe_symbol(name: str, value: Any, *, private: bool) -> str:
    match symbol_kind(value):
        case "function" | "object":
            return "\n".join(_function(*each, private) for each in host_functions({name: value}).items())
        case "path":
            return f"{name}: {_path(value, private)}"
    return f"{name}: {_data(value, private)}"


def row_counts(value: Any, depth: int = 3) -> list[int]:
    """The lengths of the tables that the description of `value` may state."""
    if library_of(value) == "pandas":
        return [len(value)] if type(value).__name__ == "DataFrame" else []
    parts = field_values(value) if is_record(value) else value
    if not (depth and isinstance(parts, Mapping | list | tuple)):
        return []
    members = islice(parts.values() if isinstance(parts, Mapping) else parts, MOST_MEMBERS if depth < 3 else None)
    return [count for member in members for count in row_counts(member, depth - 1)]


def _function(name: str, tool: Tool[..., Any], private: bool) -> str:
    signature = tool.signature
    parameters = [_without_secret_default(each, private) for each in signature.parameters.values()]
    lines = [
        f"def {name}{_MODULE_PATH.sub('', str(signature.replace(parameters=parameters)))}".replace("Ellipsis", "...")
    ]
    if docstring := tool.description.strip():
        lines += f'"""{clip(docstring, 600)}"""'.splitlines()
    annotations = [signature.return_annotation, *(each.annotation for each in parameters)]
    return "\n    ".join([*lines, *(f"# {record}" for record in dict.fromkeys(_records_in(annotations)))])


def _without_secret_default(parameter: inspect.Parameter, private: bool) -> inspect.Parameter:
    """A default may be a key or a connection string, and the model has no need of it."""
    is_plain = parameter.default is parameter.empty or isinstance(parameter.default, NoneType if private else _PLAIN)
    return parameter if is_plain else parameter.replace(default=...)


def _type_name(annotation: Any) -> str:
    return annotation if isinstance(annotation, str) else _MODULE_PATH.sub("", inspect.formatannotation(annotation))


def _records_in(annotations: list[Any], depth: int = 3) -> list[str]:
    """The fields of the classes that a function takes and returns."""
    found = []
    for kind in annotations if depth else ():
        fields = field_types(kind)
        if fields:
            found.append(f"{kind.__name__} has {', '.join(f'{n}: {_type_name(t)}' for n, t in fields.items())}")
        found += _records_in([*fields.values(), *get_args(kind)], depth - 1)
    return found


def _path(path: Path, private: bool) -> str:
    if not path.is_dir():
        return (
            f"pathlib.Path of a read-only {path.suffix} file"
            if private
            else f"pathlib.Path of the read-only file {path.name!r}"
        )
    names = [] if private else sorted(entry.name for entry in islice(path.iterdir(), MOST_MEMBERS))
    return "pathlib.Path of a read-only folder" + (
        f" with files such as {', '.join(map(repr, names))}" if names else ""
    )


def _data(value: Any, private: bool, depth: int = 2) -> str:
    kind = type(value).__name__
    if library_of(value) == "pandas" and kind == "DataFrame":
        return _frame(value, private)
    if library_of(value) == "pandas" and kind == "Series":
        return f"pandas Series{_size(value, 'values', private)}{_index(value)}, {_column(value, private)}"
    if library_of(value) == "numpy" and value.ndim:
        return f"numpy array of {clip(str(value.dtype), MOST_CHARACTERS_OF_NAMES)}" + (
            "" if private else f", shape {value.shape}"
        )
    if library_of(value) == "PIL":
        return f"PIL image, mode {value.mode}" + ("" if private else f", size {value.size}")
    if depth and (names := list(islice(field_types(type(value)), MOST_MEMBERS))):
        hidden = hidden_fields(value)
        fields = (f".{name}: {_data(getattr(value, name), private or name in hidden, depth - 1)}" for name in names)
        return f"{kind} with ({'; '.join(fields)})"
    if isinstance(value, Mapping | list | tuple | set | frozenset) and value:
        return _container(value, private, depth)
    return kind if private or field_types(type(value)) else f"{kind} = {_short.repr(value)}"


def _container(value: Any, private: bool, depth: int) -> str:
    text = f"{type(value).__name__}{_size(value, 'items', private)}"
    first = next(iter(value.values() if isinstance(value, Mapping) else value))
    if not private and library_of(first) != "pandas" and not field_types(type(first)):
        return f"{text} = {clip(_short.repr(value), 600)}"
    if isinstance(value, Mapping):
        key = next(iter(value))
        text += f", with {type(key).__name__} keys" + ("" if private else f" {_short.repr(list(islice(value, 9)))}")
    return f"{text}; the first item is a {_data(first, private, depth - 1)}" if depth else text


def _size(value: Any, noun: str, private: bool) -> str:
    return "" if private else f" of {len(value)} {noun}"


def _index(table: Any) -> str:
    if not has_labels(table):
        return ""
    names = ", ".join(repr(name) for name in table.index.names if name is not None)
    return f", indexed by {names or 'labels'} ({table.index.dtype})"


def _frame(frame: Any, private: bool) -> str:
    lines = [f"pandas DataFrame{_size(frame, 'rows', private)}{_index(frame)}, with columns"]
    room = MOST_CHARACTERS_OF_DETAIL
    for name, column in frame.items():
        lines.append(f"  {clip(repr(name), 200)}: {_column(column, private)}")
        if (room := room - len(lines[-1])) < 0:
            break
    detailed = len(lines) - 1
    if rest := list(frame.columns[detailed:]):
        types = Counter(map(_dtype, frame.dtypes.iloc[detailed:])).most_common(5)
        counts = ", ".join(f"{count} {name}" for name, count in types)
        lines.append(f"  and {len(rest)} more ({counts}): {clip(repr(rest), MOST_CHARACTERS_OF_NAMES)}")
    return "\n".join(lines)


def _dtype(dtype: Any) -> str:
    return {"int64": "int", "float64": "float"}.get(str(dtype), clip(str(dtype), 60))


def _column(column: Any, private: bool) -> str:
    text = _dtype(column.dtype)
    if private or column.empty:
        return text
    if categories := _few_values(column):
        text += f", one of {', '.join(map(_short.repr, categories))}"
    elif column.dtype.kind == "O" and (sample := column.iloc[:SAMPLE_ROWS].dropna().tolist()):
        text += f", such as {_short.repr(sample[0])}"
    return f"{text}, some missing" if column.hasnans else text


def _few_values(column: Any) -> list[Any]:
    if column.dtype.kind not in "Oiu":
        return []
    try:
        for part in (column.iloc[:SAMPLE_ROWS], column):  # The sample rules most columns out cheaply.
            values = part.dropna().unique()
            if len(values) > MOST_CATEGORIES:
                return []
    except TypeError:  # Cells that are lists or dicts.
        return []
    return sorted(
        values.tolist(), key=lambda value: (type(value).__name__, value if isinstance(value, int) else str(value))
    )
