"""A symbol in a few words. Every description is bounded, however large the value."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from codeagent.agents.tables.cells import type_name
from codeagent.agents.tables.columns import Column
from codeagent.agents.tables.keys import likely_keys
from codeagent.agents.tables.profile import TableProfile, index_note
from codeagent.core.hidden import SafeRepr, hidden_fields, visible_types
from codeagent.core.jsonable import is_frame, library_of
from codeagent.core.records import field_types, field_values, is_record, required_fields
from codeagent.core.text import clip
from codeagent.sandbox.symbols import host_functions, method_owners, symbol_kind
from codeagent.tools import Tool

ROOM_OF_A_TABLE = 4500
MOST_CHARACTERS_OF_NAMES = 1500
MOST_CHARACTERS_OF_DOCSTRING = 600
MOST_MEMBERS = 30

_TABLE_LIBRARIES = ("pandas", "polars")
_PLAIN = (bool, int, float, NoneType)
_MODULE_PATH = re.compile(r"(?:(?:\w+|<locals>)\.)+(?=[A-Z])")
_ASYNC_RESULT = re.compile(r"-> Async(?=Iter|Generator)")
_short = SafeRepr()
_short.maxstring = _short.maxother = 60
_short.maxlevel = 3
_short.maxdict = 8


def describe_symbol(name: str, value: Any, *, private: bool) -> str:
    if _is_database(value):
        return str(value.describe(name, private=private))
    match symbol_kind(value):
        case "function" | "object":
            functions = [_function(*each, private) for each in host_functions({name: value}).items()]
            notes = {path: _docstring(type(owner)) for path, owner in method_owners(name, value).items()}
            return "\n".join([*(f"# {path}: {note}" for path, note in notes.items() if note), *functions])
        case "path":
            return f"{name}: {_path(value, private)}"
    return f"{name}: {_data(value, private)}"


def describe_symbols(
    symbols: Mapping[str, Any], *, private: bool, room: int | None, kept: Mapping[str, TableProfile]
) -> dict[str, str]:
    """Tables share what the other symbols leave of the room. Each gets its size and a few names, whatever is left."""
    texts = _all_but_tables(symbols, private, room)
    profiles = {
        name: kept[name] if name in kept and kept[name].table is each else TableProfile(each)
        for name, each in symbols.items()
        if name not in texts
    }
    if room is None:
        room = ROOM_OF_A_TABLE * min(len(profiles), 4)
    else:
        room -= sum(len(text) + 1 for text in texts.values())
    room -= sum(len(f"{name}: \n") for name in profiles)
    needs = {name: len(profile.outline(private=private)) for name, profile in profiles.items()}
    keys = dict.fromkeys(profiles, "")
    room_for_keys = 0 if private else (room - sum(needs.values())) // 2
    for name, line in likely_keys(profiles) if room_for_keys > 0 else ():
        if (room_for_keys := room_for_keys - len(line) - 1) < 0:
            break
        keys[name] += f"\n{line}"
        room -= len(line) + 1
    # Narrow tables come first, and leave what they do not use to the others.
    for name in sorted(profiles, key=needs.__getitem__):
        in_proportion = room * needs[name] // sum(needs.values())
        share = max(in_proportion, min(needs[name], room // len(needs)))
        text = profiles[name].describe(private=private, room=share)
        texts[name] = f"{name}: {text}{keys[name]}"
        room -= len(text)
        del needs[name]
    return texts


def _all_but_tables(symbols: Mapping[str, Any], private: bool, room: int | None) -> dict[str, str]:
    """Each database gets as much of the room as all the tables together."""
    others = {name: each for name, each in symbols.items() if not is_frame(each)}
    databases = {name: each for name, each in others.items() if _is_database(each) and room is not None}
    texts = {name: describe_symbol(name, others[name], private=private) for name in others.keys() - databases.keys()}
    left = (room or 0) - sum(len(text) + 1 for text in texts.values())
    shares = len(databases) + (len(others) < len(symbols))
    return texts | {name: each.describe(name, private=private, room=left // shares) for name, each in databases.items()}


def _is_database(value: Any) -> bool:
    databases = sys.modules.get("codeagent.databases.database")  # An agent with none need not import it.
    return isinstance(value, getattr(databases, "Database", ()))


def row_counts(value: Any, depth: int = 3) -> list[int]:
    """The lengths of the tables that the description of `value` may state."""
    if library_of(value) in _TABLE_LIBRARIES:
        return [len(value)] if type(value).__name__ == "DataFrame" else []
    parts = field_values(value) if is_record(value) else value
    if not (depth and isinstance(parts, Mapping | list | tuple)):
        return []
    members = islice(parts.values() if isinstance(parts, Mapping) else parts, MOST_MEMBERS if depth < 3 else None)
    return [count for member in members for count in row_counts(member, depth - 1)]


def _function(name: str, tool: Tool[..., Any], private: bool) -> str:
    signature = tool.signature
    parameters = [_without_secret_default(each, private) for each in signature.parameters.values()]
    text = _MODULE_PATH.sub("", str(signature.replace(parameters=parameters))).replace("Ellipsis", "...")
    lines = [f"def {name}{_ASYNC_RESULT.sub('-> ', text)}"]  # The code gets a plain iterator.
    if docstring := tool.description.strip():
        lines += f'"""{clip(docstring, MOST_CHARACTERS_OF_DOCSTRING)}"""'.splitlines()
    taken = _records_in([each.annotation for each in parameters])
    records = dict.fromkeys([*_records_in([signature.return_annotation]), *taken])
    return "\n    ".join([*lines, *(f"# {_record(kind, is_taken=kind in taken)}" for kind in records)])


def _without_secret_default(parameter: inspect.Parameter, private: bool) -> inspect.Parameter:
    """A default may be a key or a connection string, and the model has no need of it."""
    is_plain = parameter.default is parameter.empty or isinstance(parameter.default, NoneType if private else _PLAIN)
    return parameter if is_plain else parameter.replace(default=...)


def _type_name(annotation: Any) -> str:
    return annotation if isinstance(annotation, str) else _MODULE_PATH.sub("", inspect.formatannotation(annotation))


def _records_in(annotations: list[Any], depth: int = 3) -> list[type]:
    found = []
    for kind in annotations if depth else ():
        if field_types(kind):
            found.append(kind)
        found += _records_in([*visible_types(kind).values(), *get_args(kind)], depth - 1)
    return found


def _record(kind: type, *, is_taken: bool) -> str:
    """A hidden field is named only if the code has to give it, in an argument."""
    shown = visible_types(kind).keys() | (required_fields(kind) if is_taken else ())
    fields = ", ".join(f"{name}: {_type_name(each)}" for name, each in field_types(kind).items() if name in shown)
    return _with_docstring(f"{kind.__name__} has {fields or 'no field to read'}", kind)


def _with_docstring(text: str, kind: type) -> str:
    return f"{text}. {note}" if (note := _docstring(kind)) else text


def _docstring(kind: type) -> str:
    """The class's docstring on one line, or that of a base class. Python's and pydantic's own say nothing of use."""
    for base in kind.__mro__:
        text = vars(base).get("__doc__")
        package = base.__module__.partition(".")[0]
        if not isinstance(text, str) or package in sys.stdlib_module_names or package.startswith("pydantic"):
            continue
        is_automatic = (dataclasses.is_dataclass(base) or issubclass(base, tuple)) and (
            text == base.__name__ or text.startswith(f"{base.__name__}(")
        )
        if not is_automatic:
            return clip(" ".join(text.split()), MOST_CHARACTERS_OF_DOCSTRING)
    return ""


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
    if is_frame(value):
        return TableProfile(value).describe(private=private, room=ROOM_OF_A_TABLE)
    if library_of(value) in _TABLE_LIBRARIES and kind == "Series":
        head = f"{library_of(value)} Series{_size(value, 'values', private)}{index_note(value)}"
        facts = "" if private else Column(value.name, value).wordings[-1]
        return ", ".join(filter(None, [head, type_name(value.dtype), facts]))
    if library_of(value) == "numpy" and value.ndim:
        return f"numpy array of {clip(str(value.dtype), MOST_CHARACTERS_OF_NAMES)}" + (
            "" if private else f", shape {value.shape}"
        )
    if library_of(value) == "PIL":
        return f"PIL image, mode {value.mode}" + ("" if private else f", size {value.size}")
    if depth and field_types(type(value)):
        hidden = hidden_fields(value)
        names = islice((name for name in field_types(type(value)) if name not in hidden), MOST_MEMBERS)
        fields = (f".{name}: {_data(getattr(value, name), private, depth - 1)}" for name in names)
        return _with_docstring(f"{kind} with ({'; '.join(fields)})", type(value))
    if isinstance(value, Mapping | list | tuple | set | frozenset) and value:
        return _container(value, private, depth)
    return kind if private or field_types(type(value)) else f"{kind} = {_short.repr(value)}"


def _container(value: Any, private: bool, depth: int) -> str:
    text = f"{type(value).__name__}{_size(value, 'items', private)}"
    first = next(iter(value.values() if isinstance(value, Mapping) else value))
    if not private and library_of(first) not in _TABLE_LIBRARIES and not field_types(type(first)):
        return f"{text} = {clip(_short.repr(value), 600)}"
    if isinstance(value, Mapping):
        key = next(iter(value))
        text += f", with {type(key).__name__} keys" + ("" if private else f" {_short.repr(list(islice(value, 9)))}")
    return f"{text}; the first item is a {_data(first, private, depth - 1)}" if depth else text


def _size(value: Any, noun: str, private: bool) -> str:
    return "" if private else f" of {len(value)} {noun}"
