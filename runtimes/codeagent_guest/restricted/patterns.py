"""Class patterns. `case Point(x, y)` reads the attributes that `__match_args__` names, and the code chooses those."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from codeagent_guest.restricted.attributes import is_free_to_read
from codeagent_guest.restricted.ownership import is_class
from codeagent_guest.restricted.refusals import refusal

_MATCH_THEMSELVES = (bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


class PatternClasses:
    """The classes of one `match`, by number: how to find each, and how many positional patterns it is given."""

    def __init__(self, *classes: tuple[Callable[[], Any], int]) -> None:
        self._classes = classes

    def __getattr__(self, number: str) -> Any:
        find, count = self._classes[int(number)]
        kind = find()
        if not is_class(kind):
            raise TypeError("called match pattern must be a class")
        names = getattr(kind, "__match_args__", None)
        if names is not None and (type(names) is not tuple or not all(type(name) is str for name in names)):
            raise TypeError(f"{kind.__name__}.__match_args__ must be a tuple of strings")
        return _stand_in(kind, names and names[:count])


class _StandIn(type):
    original: type

    def __instancecheck__(cls, subject: Any) -> bool:
        return isinstance(subject, cls.original)


@lru_cache(maxsize=1024)
def _stand_in(kind: type, names: tuple[str, ...] | None) -> type:
    """A class that matches what `kind` does, and whose names cannot change once they are checked."""
    if names is None:
        return _StandIn(kind.__name__, (int,) if issubclass(kind, _MATCH_THEMSELVES) else (), {"original": kind})
    for name in names:
        if not is_free_to_read(name):
            raise refusal(f"A pattern cannot read the attribute {name!r} here. Match the class, then read it.")
    return _StandIn(kind.__name__, (), {"original": kind, "__match_args__": names})
