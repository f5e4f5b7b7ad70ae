"""What the encoder and the decoder share.

An encoded value is a version byte, the length of a JSON text, that text, and then the binary pieces that the text
mentions, in order. Whatever JSON lacks is written `{"$": [tag, *arguments]}`. Nothing can be mentioned twice, so a
value is never much larger than its bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from types import UnionType
from typing import Any, NamedTuple

VERSION = 1
PREFIX = struct.Struct("<BQ")
TAG = "$"
MAX_DEPTH = 100
UNUSABLE = "Unusable"  # The type of a failure that lies in the symbols or the installation, and not in the code.
PULL = "<next>"  # The name in a call for an iterator's item. Its arguments are the key and the position.

# In printed output, these enclose what went to standard error. No UTF-8 text holds either.
STDERR_START, STDERR_END = b"\xfe", b"\xff"

Tagged = tuple[Any, ...]


class NotData(TypeError):
    """The value has no encoding."""


class Malformed(ValueError):
    """The bytes are not an encoded value."""


class TooLarge(Malformed):
    """The value is past a limit on size, nesting or work."""


class Builder(NamedTuple):
    """Makes the value of one tag from arguments of the given types.

    `weight` is what the value costs beyond its arguments, counted in items. It is charged before the value is made.
    """

    build: Callable[..., Any]
    types: tuple[type | UnionType, ...]
    weight: Callable[..., int] | None = None


class Handle:
    """Stands for an iterator that a host function returned, and that stays on the host."""

    __slots__ = ("key",)

    def __init__(self, key: str) -> None:
        self.key = key

    def __repr__(self) -> str:
        return "<iterator>"


class NamedRow(tuple[Any, ...]):
    """A named tuple whose class stayed on the other side."""

    _fields: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"the named tuple has no field {name!r}")
        return self[self._fields.index(name)]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


class PartialRecord(dict[str, Any]):
    """The fields of one of the host's records, but for those that are `withheld` from sandboxes."""

    withheld: tuple[str, ...] = ()

    @classmethod
    def of(cls, fields: dict[str, Any], withheld: Iterable[str]) -> PartialRecord:
        made = cls(fields)
        made.withheld = tuple(withheld)
        return made

    def __missing__(self, name: str) -> Any:
        raise KeyError(_why_withheld(name) if name in self.withheld else name)

    def __or__(self, other: Any) -> Any:
        return PartialRecord.of(dict(self) | other, self.withheld)

    def copy(self) -> PartialRecord:
        return PartialRecord.of(self, self.withheld)


class Record:
    """The base of the guest's copies of the host's dataclasses and pydantic models."""

    _keys: dict[str, str]  # For each field, the key under which the original class validates it.
    _withheld: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        absent = f"{type(self).__name__!r} object has no attribute {name!r}"
        raise AttributeError(_why_withheld(name) if name in self._withheld else absent)

    def __getitem__(self, name: str) -> Any:
        if name not in _values_of(self) and name in self._withheld:
            raise KeyError(_why_withheld(name))
        return _values_of(self)[name]

    def model_dump(self) -> dict[str, Any]:
        fields = {name: _dumped(_values_of(self)[name]) for name in self._keys}
        return PartialRecord.of(fields, self._withheld) if self._withheld else fields


def _values_of(record: Record) -> dict[str, Any]:
    if not issubclass(type(record), Record):  # Restricted code could call the methods above on any object.
        raise TypeError(f"a record is needed, not a {type(record).__name__}")
    return vars(record)


def _why_withheld(name: str) -> str:
    return f"{name} is a secret or is marked exclude=True or repr=False, so it stays on the host. Do without it."


def _dumped(value: Any) -> Any:
    if isinstance(value, Record):
        return value.model_dump()
    if type(value) is dict:
        return {key: _dumped(item) for key, item in value.items()}
    return type(value)(map(_dumped, value)) if type(value) in (list, tuple) else value
