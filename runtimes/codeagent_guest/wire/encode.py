"""Values to bytes."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, MappingView
from enum import Enum, Flag
from functools import lru_cache
from importlib import import_module
from pathlib import PurePath
from types import MappingProxyType, SimpleNamespace
from typing import Any

from codeagent_guest.wire import LIBRARIES, scalars
from codeagent_guest.wire.types import MAX_DEPTH, PREFIX, TAG, VERSION, Handle, NotData, PartialRecord, Record, Tagged

_PLAIN = frozenset({str, float, bool, type(None)})
_TEXT = frozenset({str})
_SMALL = 2**64
_BULKY = (
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("polars", "Series"),
    ("numpy", "ndarray"),
    ("PIL.Image", "Image"),
)
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode

Summarise = Callable[[Any], str]
Hide = Callable[[Any], Collection[str]]


def encode(
    value: Any,
    *,
    summarise: Summarise | None = None,
    opaque: type | None = None,
    keep_classes: bool = False,
    hide: Hide | None = None,
    whole: bool = False,
) -> bytes:
    """Raises `NotData` for a value that has no encoding, unless `summarise` gives the text to stand for it.

    `opaque` is the class that such stand-ins were decoded to, so that they can be encoded again.
    Records become dicts and enum members their values, unless `keep_classes` asks for forms that only a guest reads.
    `hide` names the fields to leave out of a record. With `whole`, a record that came without some is `NotData`.
    """
    encoder = _Encoder(summarise, opaque, keep_classes, hide, whole)
    text = _to_json(encoder.walk(value, 0)).encode("utf-8", "surrogatepass")
    return b"".join([PREFIX.pack(VERSION, len(text)), text, *encoder.pieces])


def is_data(value: Any) -> bool:
    """Whether the value itself has an encoding. What it contains is not examined."""
    containers = (list, tuple, set, frozenset, deque, dict, MappingProxyType, MappingView)
    return (
        value is None
        or isinstance(value, (*containers, str, int, float, bytes, bytearray, memoryview, PurePath, Enum))
        or _is_record(value)
        or _is_bulky(value)
        or _describe(value) is not None
    )


class _Encoder:
    def __init__(
        self, summarise: Summarise | None, opaque: type | None, keep_classes: bool, hide: Hide | None, whole: bool
    ) -> None:
        self.pieces: list[bytes | bytearray | memoryview] = []
        self._summarise = summarise
        self._opaque = opaque
        self._keep_classes = keep_classes
        self._hide = hide
        self._whole = whole
        self._in_key = False

    def walk(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _PLAIN or (kind is int and -_SMALL < value < _SMALL):
            return value
        if depth > MAX_DEPTH:
            raise NotData(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        depth += 1
        if kind is list:
            return self._items(value, depth)
        if kind is tuple:
            return {TAG: ["tuple", self._items(value, depth)]}
        if kind is dict and TAG not in value and _TEXT.issuperset(map(type, value)):
            return self._fields(value, depth)
        if kind in scalars.TYPES and (described := scalars.describe(value)):
            return self._tagged(described, depth)
        if isinstance(value, Enum):
            return self._member(value, depth)
        if kind is self._opaque:
            return {TAG: ["opaque", value.type, value.text]}
        if _is_record(value):
            return self._record(value, depth)
        if described := _describe(value):
            return self._tagged(described, depth)
        return self._builtin(value, depth)

    def _items(self, items: Iterable[Any], depth: int) -> list[Any]:
        return [
            item if type(item) in _PLAIN or (type(item) is int and -_SMALL < item < _SMALL) else self.walk(item, depth)
            for item in items
        ]

    def _fields(self, fields: dict[str, Any], depth: int) -> dict[str, Any]:
        encoded = fields.copy()
        for name, item in fields.items():
            if not (type(item) in _PLAIN or (type(item) is int and -_SMALL < item < _SMALL)):
                encoded[name] = self.walk(item, depth)
        return encoded

    def _keys(self, keys: Iterable[Any], depth: int) -> list[Any]:
        outer, self._in_key = self._in_key, True
        encoded = self._items(keys, depth)
        self._in_key = outer
        return encoded

    def _tagged(self, tagged: Tagged, depth: int) -> Any:
        tag, *arguments = tagged
        return self.walk(arguments[0], depth) if tag == "as" else {TAG: [tag, *self._items(arguments, depth)]}

    def _builtin(self, value: Any, depth: int) -> Any:
        """Containers, binary data, and subclasses of the built-in types, which lose their class."""
        match value:
            case tuple() if isinstance(getattr(value, "_fields", None), tuple):
                return {TAG: ["row", list(value._fields), self._items(value, depth)]}  # type: ignore[attr-defined]
            case tuple():
                return {TAG: ["tuple", self._items(value, depth)]}
            case PartialRecord():
                self._require_whole(value.withheld)
                return self._tagged(("partial", dict(value), value.withheld), depth)
            case dict() | MappingProxyType():
                return {TAG: [_mapping_tag(value), self._keys(value, depth), self._items(value.values(), depth)]}
            case set() | frozenset():
                return {TAG: ["set" if isinstance(value, set) else "frozenset", self._keys(value, depth)]}
            case deque():
                return {TAG: ["deque", self._items(value, depth), value.maxlen]}
            case list() | MappingView():
                return self._items(value, depth)  # type: ignore[arg-type]
            case bytes() | bytearray() | memoryview():
                view = memoryview(value)
                self.pieces.append(view if view.c_contiguous else view.tobytes())
                return {TAG: ["bytes" if isinstance(value, bytes) else "bytearray", view.nbytes]}
            case int():
                return {TAG: ["int", hex(value)]}
            case float():
                return float(value)
            case str():
                return str.__str__(value)
            case Handle():
                return {TAG: ["iterator", value.key]}
            case PurePath():
                return {TAG: ["path", value.as_posix()]}
        if self._summarise:
            return {TAG: ["opaque", type(value).__name__, self._summarise(value)]}
        if hasattr(type(value), "get_secret_value"):
            raise NotData(f"a value of type {type(value).__name__} is not data but a secret, which stays on the host")
        raise NotData(f"a value of type {type(value).__name__} is not data")

    def _member(self, member: Enum, depth: int) -> Any:
        if not self._keep_classes or isinstance(member, Flag):
            return self.walk(member.value, depth)
        base = "str" if isinstance(member, str) else "int" if isinstance(member, int) else ""
        return self._tagged(("enum", type(member).__name__, base, member.name, member.value), depth)

    def _record(self, value: Any, depth: int) -> Any:
        withheld = value._withheld if isinstance(value, Record) else self._hide(value) if self._hide else ()
        self._require_whole(withheld)
        if getattr(type(value), "__pydantic_root_model__", False) and not withheld:
            return self.walk(value.root, depth)
        keys = _field_keys(value)
        computed = getattr(type(value), "model_computed_fields", ())
        if withheld:
            withheld = tuple(sorted(withheld))
            keys = {name: key for name, key in keys.items() if name not in withheld}
            computed = [name for name in computed if name not in withheld]
        fields = {name: getattr(value, name) for name in keys}
        if self._keep_classes:
            parts = type(value).__name__, keys, fields | {name: getattr(value, name) for name in computed}
            return self._tagged(("partial record", *parts, withheld) if withheld else ("record", *parts), depth)
        if self._in_key:  # A dict could not be hashed.
            return {TAG: ["row", list(fields), self._items(fields.values(), depth)]}
        fields = {keys[name]: item for name, item in fields.items()}
        return self.walk(PartialRecord.of(fields, withheld) if withheld else fields, depth - 1)

    def _require_whole(self, withheld: Collection[str]) -> None:
        if withheld and self._whole:
            raise NotData(
                f"this record came without its hidden {', '.join(withheld)}, which sending it back would erase. "
                "Pass only the fields that are needed, such as its id"
            )


def _mapping_tag(value: Mapping[Any, Any]) -> str:
    return "counter" if isinstance(value, Counter) else "ordered" if isinstance(value, OrderedDict) else "dict"


def _is_record(value: Any) -> bool:
    kind = type(value)
    return kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__") or hasattr(kind, "model_validate")


def _is_bulky(value: Any) -> bool:
    """A frame, array or image always has an encoding, and describing it may copy all of it."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in _BULKY)


def _field_keys(value: Any) -> dict[str, str]:
    """For each field of a record, the key under which pydantic would validate it."""
    if isinstance(value, Record):
        return value._keys
    if isinstance(value, SimpleNamespace):
        return {name: name for name in vars(value)}
    if dataclasses.is_dataclass(value):
        return {field.name: field.name for field in dataclasses.fields(value) if hasattr(value, field.name)}
    aliases = {name: field.validation_alias for name, field in type(value).model_fields.items()}
    names = [*(name for name in aliases if name in vars(value)), *(value.model_extra or ())]
    return {name: alias if isinstance(alias := aliases.get(name), str) else name for name in names}


def _describe(value: Any) -> Tagged | None:
    """The tag and arguments of a value that is no built-in container. The tag `as` means: send this instead."""
    return _describer(type(value))(value)  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _describer(kind: type) -> Callable[[Any], Tagged | None]:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    modules = (import_module(module) for library, (_, module) in LIBRARIES.items() if library in packages)
    return next(modules, scalars).describe  # type: ignore[no-any-return]
