"""What the host's symbols become in the sandbox: copies of its data, and stubs for its functions."""

from __future__ import annotations

import builtins
import dataclasses
import keyword
from collections.abc import Callable
from enum import Enum, IntEnum, StrEnum
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from codeagent_guest.wire.decode import decode
from codeagent_guest.wire.types import Builder, Record

CallHost = Callable[[str, tuple[Any, ...], dict[str, Any]], Any]


def read_value(data: bytes) -> Any:
    return decode(data, _BUILDERS)


class HostObject(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this object lives on the host and has no {name!r}; it offers: {', '.join(vars(self))}")


def stubs(names: list[str], call_host: CallHost) -> dict[str, Any]:
    """A function for each name, with `db.get` as the method `get` of an object `db`."""
    symbols: dict[str, Any] = {}
    for name in names:
        owner, _, method = name.rpartition(".")
        holder = vars(symbols.setdefault(owner, HostObject())) if owner else symbols
        holder[method] = _stub(name, call_host)
    return symbols


def _stub(name: str, call_host: CallHost) -> Callable[..., Any]:
    def stub(*args: Any, **kwargs: Any) -> Any:
        return call_host(name, args, kwargs)

    stub.__name__ = stub.__qualname__ = name
    return stub


def host_failure(name: str, message: str) -> Exception:
    """The built-in exception of that name, or else an exception that goes by it."""
    builtin = getattr(builtins, name, None)
    if not (isinstance(builtin, type) and issubclass(builtin, Exception)):
        return _exception_class(name, Exception)(message)
    try:
        return builtin(message)
    except TypeError:  # UnicodeDecodeError and a few more insist on details that do not cross.
        return _exception_class(name, builtin.__mro__[1] if issubclass(builtin, ValueError) else Exception)(message)


@cache
def _exception_class(name: str, base: type) -> type[Exception]:
    return type(name, (base,), {"__module__": "builtins"})


def _record(name: str, keys: dict[str, str], attributes: dict[str, Any]) -> Record:
    record = object.__new__(_record_class(name, tuple(keys.items())))
    vars(record).update(attributes)
    return record


@cache
def _record_class(name: str, keys: tuple[tuple[str, str], ...]) -> type[Record]:
    """A real dataclass, so that `asdict`, `replace` and `pd.DataFrame(records)` work."""
    fields = [field for field, _ in keys if field.isidentifier() and not keyword.iskeyword(field)]
    # Without a default of its own, a field would take a method of Record as one.
    declared = [(field, Any, dataclasses.field(default=None)) for field in fields]
    return dataclasses.make_dataclass(
        name, declared, bases=(Record,), namespace={"_keys": dict(keys)}, unsafe_hash=True
    )


_members: dict[tuple[str, str, str], Any] = {}


def _member(class_name: str, base: str, name: str, value: Any) -> Any:
    """An enum member with the same name and value. Its class knows of no other members."""
    key = class_name, name, repr(value)
    if key not in _members:
        kind: Any = {"str": StrEnum, "int": IntEnum}.get(base, Enum)
        _members[key] = kind(class_name, {name: value})[name]
    return _members[key]


_BUILDERS = {
    "path": Builder(Path, (str,)),
    "record": Builder(_record, (str, dict, dict)),
    "enum": Builder(_member, (str, str, str, object)),
    "opaque": Builder(lambda _, text: text, (str, str)),
}
