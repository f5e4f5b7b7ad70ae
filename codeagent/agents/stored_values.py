"""Values for the journal, in the form that a sandbox is sent, so that resumed code sees what it saw the first time."""

from __future__ import annotations

from enum import Enum, IntEnum, StrEnum
from functools import lru_cache
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any

from codeagent.core.execution import Opaque
from codeagent_guest.wire.decode import decode
from codeagent_guest.wire.encode import encode
from codeagent_guest.wire.types import Builder, Record

MOST_ITEMS = 2**28


def dumps(value: Any) -> bytes:
    return encode(value, opaque=Opaque, keep_classes=True)


def loads(data: bytes) -> Any:
    """A user's dataclass, model or enum comes back as a stand-in with the same name and fields."""
    return decode(data, _BUILDERS, MOST_ITEMS)


def _record(name: str, keys: dict[str, str], attributes: dict[str, Any]) -> Any:
    return _record_class(name, tuple(keys.items()), tuple(each for each in attributes if each not in keys))(
        **attributes
    )


@lru_cache(maxsize=256)
def _record_class(name: str, keys: tuple[tuple[str, str], ...], computed: tuple[str, ...]) -> type:
    namespace = {"_keys": dict(keys), "model_computed_fields": computed, "__hash__": lambda self: hash(repr(self))}
    return type(name, (SimpleNamespace, Record), namespace)


def _member(class_name: str, base: str, name: str, value: Any) -> Any:
    kind: Any = {"str": StrEnum, "int": IntEnum}.get(base, Enum)
    return kind(class_name, {name: value})[name]


_BUILDERS = {
    "path": Builder(PurePosixPath, (str,)),
    "opaque": Builder(Opaque, (str, str)),
    "record": Builder(_record, (str, dict, dict)),
    "enum": Builder(_member, (str, str, str, object)),
}
