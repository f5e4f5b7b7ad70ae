"""Bytes to values. The bytes may be hostile: any of them give a value or `Malformed`, in bounded time and memory."""

from __future__ import annotations

import dataclasses
import importlib
import json
import keyword
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from enum import Enum, IntEnum, StrEnum
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

from codeagent_guest.wire import LIBRARIES, scalars
from codeagent_guest.wire.keys import HashingBudget
from codeagent_guest.wire.types import (
    MAX_DEPTH,
    PREFIX,
    TAG,
    VERSION,
    Builder,
    Handle,
    Malformed,
    NamedRow,
    PartialRecord,
    Record,
    TooLarge,
)

_MAX_JSON_DEPTH = 3 * MAX_DEPTH + 10  # A tagged container is three levels of JSON.
_SIMPLIFY = bytes.maketrans(b"123456789{}:", b"000000000[],")
_IRRELEVANT = bytes(set(range(256)) - set(b'0123456789[]{},:"'))
_DEPTH_CHANGE = {ord("["): 1, ord("]"): -1}
_CONTAINERS = frozenset({"tuple", "bytes", "bytearray", "set", "frozenset", "dict", "counter", "ordered"})


def decode(data: bytes | bytearray | memoryview, builders: Mapping[str, Builder], max_items: int | None = None) -> Any:
    """`builders` adds the tags whose meaning differs between host and guest. Without `max_items`, `data` is trusted."""
    try:
        version, size = PREFIX.unpack_from(data)
        if version != VERSION:
            raise Malformed(f"the value has format version {version}, and this release reads version {VERSION}")
        view = memoryview(data)[PREFIX.size :]
        if size > len(view):
            raise Malformed("the value is cut short")
        return _Decoder(view[size:], builders, max_items).read(bytes(view[:size]))
    except Exception as error:  # The libraries that build values refuse bad arguments in many ways.
        if isinstance(error, Malformed) or (isinstance(error, MemoryError) and max_items is None):
            raise
        raise Malformed(f"{type(error).__name__}: {str(error)[:200]}") from error


def stand_in_builders(max_classes: int | None) -> dict[str, Builder]:
    """For what `encode` writes with `keep_classes`. These make classes, so they are never for a guest's bytes."""
    record_class = lru_cache(max_classes)(_record_class)

    def record(name: str, keys: dict[str, str], attributes: dict[str, Any], withheld: tuple[str, ...] = ()) -> Record:
        computed = tuple(each for each in attributes if each not in keys) if len(attributes) > len(keys) else ()
        made = object.__new__(record_class(name, tuple(keys.items()), computed, withheld))
        vars(made).update(attributes)
        return made

    return {
        "record": Builder(record, (str, dict, dict)),
        "partial record": Builder(record, (str, dict, dict, tuple)),
        "iterator": Builder(Handle, (str,)),
        "enum": Builder(_member, (str, str, str, object)),
    }


class _Decoder:
    def __init__(self, binary: memoryview, builders: Mapping[str, Builder], max_items: int | None) -> None:
        self._binary = binary
        self._builders = builders
        self._max_items = max_items
        self._items = 0
        self._hashing = HashingBudget()

    def read(self, text: bytes) -> Any:
        if self._max_items is not None:
            self._check_outline(text)
        value = json.JSONDecoder(object_hook=self._object).decode(text.decode("utf-8", "surrogatepass"))
        if self._binary:
            raise Malformed("there are bytes after the value")
        return value

    def _check_outline(self, text: bytes) -> None:
        """Refuse what the JSON parser would choke on, by the brackets, commas and digits outside strings."""
        outline = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_SIMPLIFY, _IRRELEVANT)
        self._spend(outline.count(b'"') // 4)
        outline = b"".join(outline.split(b'"')[::2])
        containers = outline.count(b"[")
        self._spend(outline.count(b",") // 2 + containers)
        if b"0" * 64 in outline:
            raise TooLarge("a number has too many digits")
        if containers > _MAX_JSON_DEPTH:
            depths = accumulate(map(_DEPTH_CHANGE.__getitem__, outline.translate(None, b"0,")))
            if max(depths) > _MAX_JSON_DEPTH:
                raise TooLarge(f"the value is nested more than {MAX_DEPTH} deep")

    def _spend(self, items: int) -> None:
        self._items += max(items, 0)
        if self._max_items is not None and self._items > self._max_items:
            raise TooLarge("the value has too many parts")

    def _object(self, fields: dict[str, Any]) -> Any:
        if TAG not in fields:
            return fields
        match fields[TAG]:
            case [tag, *arguments] if tag not in _CONTAINERS:
                return self._build(tag, arguments)
            case ["tuple", list(items)]:
                return tuple(items)
            case ["bytes" | "bytearray" as tag, int(size)] if 0 <= size <= len(self._binary):
                piece, self._binary = self._binary[:size], self._binary[size:]
                return bytes(piece) if tag == "bytes" else bytearray(piece)
            case ["set" | "frozenset" as tag, list(keys)]:
                return self._set(keys) if tag == "set" else frozenset(self._set(keys))
            case ["dict" | "counter" | "ordered" as tag, list(keys), list(values)] if len(keys) == len(values):
                mapping = self._dict(keys, values)
                return mapping if tag == "dict" else Counter(mapping) if tag == "counter" else OrderedDict(mapping)
        raise Malformed("a container is out of shape")

    def _set(self, keys: list[Any]) -> set[Any]:
        self._spend(4 + len(keys))
        members: set[Any] = set()
        for batch in self._hashing.batches(keys) if self._max_items else [slice(None)]:
            members.update(keys[batch])
        return members

    def _dict(self, keys: list[Any], values: list[Any]) -> dict[Any, Any]:
        self._spend(4 + len(keys))
        mapping: dict[Any, Any] = {}
        for batch in self._hashing.batches(keys) if self._max_items else [slice(None)]:
            mapping.update(zip(keys[batch], values[batch], strict=True))
        return mapping

    def _build(self, tag: str, arguments: list[Any]) -> Any:
        builder = _BUILDERS.get(tag) or self._builders.get(tag) or _library_builder(tag)
        if len(arguments) != len(builder.types) or not all(map(isinstance, arguments, builder.types)):
            raise Malformed(f"the tag {tag!r} has the wrong arguments")
        if builder.weight and self._max_items:
            self._spend(builder.weight(*arguments))
        return builder.build(*arguments)


@cache
def _library_builder(tag: str) -> Builder:
    module = dict(LIBRARIES.values()).get(tag.partition(".")[0])
    builders: dict[str, Builder] = importlib.import_module(module).BUILDERS if module else {}
    if tag not in builders:
        raise Malformed(f"the tag {tag[:40]!r} is unknown")
    return builders[tag]


def _row(names: list[Any], items: list[Any]) -> NamedRow:
    if len(names) != len(items) or not all(isinstance(name, str) for name in names):
        raise Malformed("a named tuple needs a name for each item")
    row = NamedRow(items)
    row._fields = tuple(names)
    return row


def _record_class(
    name: str, pairs: tuple[tuple[str, str], ...], computed: tuple[str, ...], withheld: tuple[str, ...]
) -> type[Record]:
    """A real dataclass, so that `asdict`, `replace` and `pd.DataFrame(records)` work."""
    keys = dict(pairs)
    fields = [field for field in keys if field.isidentifier() and not keyword.iskeyword(field)]
    # Without a default of its own, a field would take a method of Record as one.
    declared = [(field, Any, dataclasses.field(default=None)) for field in fields]
    namespace = {"_keys": keys, "_withheld": withheld, "model_computed_fields": computed}
    return dataclasses.make_dataclass(name, declared, bases=(Record,), namespace=namespace, unsafe_hash=True)


_members: dict[tuple[str, ...], Any] = {}


def _member(class_name: str, base: str, name: str, value: Any) -> Any:
    """An enum member with the same name and value. Its class knows of no other members."""
    key = class_name, base, name, repr(value)
    if key not in _members:
        kind: Any = {"str": StrEnum, "int": IntEnum}.get(base, Enum)
        _members[key] = kind(class_name, {name: value})[name]
    return _members[key]


_BUILDERS = scalars.BUILDERS | {
    "row": Builder(_row, (list, list), lambda *_: 4),
    "partial": Builder(
        lambda fields, withheld: PartialRecord.of(fields, map(str, withheld)), (dict, tuple), lambda *_: 8
    ),
    "deque": Builder(deque, (list, int | None), lambda *_: 8),
}
