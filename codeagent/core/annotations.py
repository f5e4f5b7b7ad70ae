"""Rewriting an annotation, and following a value down through one."""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, TypeVar, Union, get_args, get_origin

from typing_extensions import ReadOnly

from codeagent.core.records import field_types, is_model_class


def alternatives(annotation: Any) -> list[Any]:
    """The types that a value of this annotation may have, with no union, alias or `Annotated` around them."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Required, NotRequired, ReadOnly):
        return alternatives(arguments[0])
    if origin in (Union, UnionType):
        return [each for argument in arguments for each in alternatives(argument)]
    if type(annotation).__name__ == "TypeAliasType":
        return alternatives(annotation.__value__)
    return alternatives(annotation.__supertype__) if hasattr(annotation, "__supertype__") else [annotation]


def part_types(annotation: Any, value: Any, key: Any) -> list[Any]:
    """The annotations that the part of `value` under this key, field name or index may have."""
    found = []
    for kind in alternatives(annotation):
        origin, arguments = get_origin(kind) or kind, get_args(kind)
        if fields := field_types(origin):
            is_by_place = isinstance(key, int) and issubclass(origin, tuple)
            field = dict(enumerate(fields.values())).get(key) if is_by_place else fields.get(key)
            given = dict(zip(getattr(origin, "__parameters__", ()), arguments, strict=False))
            found += [] if field is None else [filled(field, given)]
        elif isinstance(origin, type) and arguments and issubclass(origin, Mapping) == isinstance(value, Mapping):
            if origin is tuple and arguments[-1] is not ...:
                found += arguments[key : key + 1] if isinstance(key, int) else ()
            else:
                found.append(arguments[-1 if isinstance(value, Mapping) else 0])
    return found


def filled(annotation: Any, bindings: Mapping[Any, Any]) -> Any:
    """The annotation with a generic class's arguments in place of its type variables."""

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, TypeVar):
            return bindings.get(leaf, leaf)
        variables = open_variables(leaf)
        return leaf[tuple(map(fill, variables))] if bindings.keys() & variables else leaf

    return rewritten(annotation, fill) if bindings else annotation


def open_variables(kind: Any) -> tuple[TypeVar, ...]:
    """To pydantic, `Page[T]` is a class and not an alias with arguments."""
    return getattr(kind, "__parameters__", ()) if is_model_class(kind) else ()


def rewritten(annotation: Any, swap: Callable[[Any], Any]) -> Any:
    """The annotation with `swap` applied to each type in it, from the inside out."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal or not arguments:
        return swap(annotation)
    if origin is Annotated:
        return Annotated[(rewritten(arguments[0], swap), *arguments[1:])]
    swapped = tuple(rewritten(each, swap) for each in arguments)
    if swapped != arguments:
        annotation = reduce(or_, swapped) if origin is UnionType else origin[swapped if swapped[1:] else swapped[0]]
    return swap(annotation)
