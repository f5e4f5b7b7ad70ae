"""Tells the code's own objects from those of Python and its libraries. A metaclass can lie, so none is asked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FunctionType, GenericAlias, SimpleNamespace
from typing import Any, Generic, Protocol

from codeagent_guest.wire.types import Record

ancestors: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
members: Callable[[type], Mapping[str, Any]] = vars(type)["__dict__"].__get__


def module_of(kind: type) -> str:
    name = members(kind).get("__module__")
    return name if type(name) is str else "builtins"


def is_own_class(kind: type) -> bool:
    return module_of(kind) == "__main__"


def is_class(target: object) -> bool:
    return issubclass(type(target), type)


def is_alias(target: object) -> bool:
    """Whether it passes look-ups on to another object, as `list[int]` does, or is some other part of a type hint."""
    kind = type(target)
    bases: tuple[object, ...] = tuple(base for base in ancestors(kind) if module_of(base) == "typing")
    return issubclass(kind, (GenericAlias, super)) or any(
        base is not Generic and base is not Protocol for base in bases
    )


def is_own(target: Any) -> bool:
    """The host's records count too: they hold nothing but data."""
    kind = type(target)
    if kind is FunctionType:
        return bool(target.__globals__.get("__name__") == "__main__")
    if is_class(target):
        return is_own_class(target)
    return (is_own_class(kind) or issubclass(kind, (Record, SimpleNamespace))) and not is_alias(target)


def owns_attribute(target: Any, name: str) -> bool:
    """Whether the object is the code's own, and the attribute is not inherited from a class that is not."""
    if type(target) is super:
        target = target.__self_class__  # type: ignore[attr-defined]
    if not is_own(target):
        return False
    classes = ancestors(type(target)) + (ancestors(target) if is_class(target) else ())
    return not any(name in members(kind) and not is_own_class(kind) for kind in classes)
