"""Reads back what `dumps_for_guest` wrote to a journal, so that resumed code sees what it saw the first time."""

from __future__ import annotations

from dataclasses import field, make_dataclass
from enum import Enum, IntEnum, StrEnum
from functools import lru_cache
from keyword import iskeyword
from typing import Any

from codeagent.sandbox.values import BUILDERS
from codeagent_guest.wire.decode import decode
from codeagent_guest.wire.types import Builder, Record

MOST_ITEMS = 2**28


def loads(data: bytes) -> Any:
    """A user's dataclass, model or enum comes back as a stand-in with the same name and fields."""
    return decode(data, _BUILDERS, MOST_ITEMS)


def _record(name: str, keys: dict[str, str], attributes: dict[str, Any]) -> Any:
    computed = tuple(each for each in attributes if each not in keys)
    record = _record_class(name, tuple(keys.items()), computed)()
    vars(record).update(attributes)
    return record


@lru_cache(maxsize=256)
def _record_class(name: str, keys: tuple[tuple[str, str], ...], computed: tuple[str, ...]) -> type:
    fields = [(each, Any, field(default=None)) for each, _ in keys if each.isidentifier() and not iskeyword(each)]
    namespace = {"_keys": dict(keys), "model_computed_fields": computed}
    return make_dataclass(name, fields, bases=(Record,), namespace=namespace, unsafe_hash=True)


def _member(class_name: str, base: str, name: str, value: Any) -> Any:
    kind: Any = {"str": StrEnum, "int": IntEnum}.get(base, Enum)
    return kind(class_name, {name: value})[name]


_BUILDERS = BUILDERS | {
    "record": Builder(_record, (str, dict, dict)),
    "enum": Builder(_member, (str, str, str, object)),
}
