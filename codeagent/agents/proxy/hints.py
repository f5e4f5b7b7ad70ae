"""The annotations of a method, with postponed ones evaluated and type variables filled in."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

Bindings = Mapping[Any, Any]  # From a type variable to its type.


def bindings_by_class(target: Any, outer: Bindings | None = None) -> dict[type, Bindings]:
    """For a class such as `Store[User]` and each of its ancestors, what its type variables stand for."""
    cls = get_origin(target) or target
    arguments = (filled(each, outer or {}) for each in get_args(target))
    own = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
    found: dict[type, Bindings] = {}
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        found = bindings_by_class(base, own) | found
    return found | {cls: own}


def hints_of(function: Callable[..., Any], owner: type, bindings: Bindings) -> dict[str, Any]:
    declared = (*getattr(owner, "__type_params__", ()), *getattr(function, "__type_params__", ()))
    # A method called `list` or `date` must not hide the type of that name.
    nested = {name: each for name, each in vars(owner).items() if not inspect.isroutine(each)}
    scope = {owner.__name__: owner, **_locals_around(owner), **nested, **{each.__name__: each for each in declared}}
    hints = get_type_hints(function, localns=scope, include_extras=True)
    return {name: filled(hint, bindings) for name, hint in hints.items()}


def filled(annotation: Any, bindings: Bindings) -> Any:
    def fill(leaf: Any) -> Any:
        if isinstance(leaf, TypeVar):
            return bindings.get(leaf, leaf)
        variables = _open_variables(leaf)
        return leaf[tuple(map(fill, variables))] if bindings.keys() & variables else leaf

    return rewritten(annotation, fill) if bindings else annotation


def type_variables(annotation: Any) -> list[TypeVar]:
    if isinstance(annotation, TypeVar):
        return [annotation]
    arguments = get_args(annotation) or _open_variables(annotation)
    return [each for argument in arguments for each in type_variables(argument)]


def _open_variables(kind: Any) -> tuple[TypeVar, ...]:
    """To pydantic, `Page[T]` is a class and not an alias with arguments."""
    return getattr(kind, "__parameters__", ()) if isinstance(kind, type(BaseModel)) else ()


def rewritten(annotation: Any, swap: Callable[[Any], Any]) -> Any:
    """The annotation with `swap` applied to each type in it, from the inside out."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal or not arguments:
        return swap(annotation)
    if origin is Annotated:
        return Annotated[(rewritten(arguments[0], swap), *arguments[1:])]
    swapped = tuple(rewritten(each, swap) for each in arguments)
    if swapped != arguments:
        annotation = reduce(operator.or_, swapped) if origin in (Union, UnionType) else origin[swapped]
    return swap(annotation)


def _locals_around(owner: type) -> dict[str, Any]:
    """The variables of the function that defined the class, while that is still running."""
    function = owner.__qualname__.rpartition(".<locals>.")[0]
    frame = inspect.currentframe() if function else None
    while frame and (frame.f_code.co_qualname, frame.f_globals.get("__name__")) != (function, owner.__module__):
        frame = frame.f_back
    variables = frame.f_locals if frame else {}
    return {name: each for name, each in variables.items() if _may_be_type(each)}


def _may_be_type(value: object) -> bool:
    return inspect.isclass(value) or inspect.ismodule(value) or type(value).__module__ in ("typing", "types")
