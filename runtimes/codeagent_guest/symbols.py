"""What the host's symbols become in the sandbox: copies of its data, and stubs for its functions."""

from __future__ import annotations

import builtins
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from codeagent_guest.wire.decode import decode, stand_in_builders
from codeagent_guest.wire.types import PULL, Builder, Handle

CallHost = Callable[[str, tuple[Any, ...], dict[str, Any]], Any]


def read_value(data: bytes | memoryview) -> Any:
    return decode(data, _BUILDERS)


class HostObject(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this object lives on the host and has no {name!r}; it offers: {', '.join(vars(self))}")


class HostIterator:
    """Asks the host for each item by its position, so a copy of this sandbox goes on from the same place."""

    def __init__(self, name: str, key: str, call_host: CallHost) -> None:
        self._name = name
        self._key = key
        self._position = 0
        # A fingerprint of this object would follow a bound method into the whole session.
        self._pull: Callable[[int], Any] = lambda position: call_host(PULL, (key, position), {})
        self._lock = threading.Lock()

    def __iter__(self) -> HostIterator:
        return self

    def __next__(self) -> Any:
        with self._lock:
            if (item := self._pull(self._position)) is None:
                raise StopIteration
            value = read_value(item)
            self._position += 1
        return value

    def __repr__(self) -> str:
        return f"<iterator from {self._name}, after {self._position} items>"


def stubs(names: list[str], call_host: CallHost) -> dict[str, Any]:
    """A function for each name, with `db.get` as the method `get` of an object `db`."""
    symbols: dict[str, Any] = {}
    for name in names:
        *owners, method = name.split(".")
        holder = symbols
        for owner in owners:
            holder = vars(holder.setdefault(owner, HostObject()))
        holder[method] = _stub(name, call_host)
    return symbols


def _stub(name: str, call_host: CallHost) -> Callable[..., Any]:
    def stub(*args: Any, **kwargs: Any) -> Any:
        value = call_host(name, args, kwargs)
        return HostIterator(name, value.key, call_host) if type(value) is Handle else value

    stub.__name__ = stub.__qualname__ = name
    return stub


def host_failure(name: str, message: str) -> Exception:
    """The built-in exception of that name, or else an exception of a new class with that name."""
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


_BUILDERS = stand_in_builders(max_classes=None) | {
    "path": Builder(Path, (str,)),
    "opaque": Builder(lambda _, text: text, (str, str)),
}
