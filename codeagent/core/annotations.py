"""Following a value down through its annotation."""

from collections.abc import Mapping
from types import UnionType
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import ReadOnly

from codeagent.core.records import field_types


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
            found += [] if field is None else [_filled(field, given)]
        elif isinstance(origin, type) and arguments and issubclass(origin, Mapping) == isinstance(value, Mapping):
            if origin is tuple and arguments[-1] is not ...:
                found += arguments[key : key + 1] if isinstance(key, int) else ()
            else:
                found.append(arguments[-1 if isinstance(value, Mapping) else 0])
    return found


def _filled(annotation: Any, given: dict[Any, Any]) -> Any:
    """The annotation with a generic class's arguments in place of its type variables."""
    if not given:
        return annotation
    if get_origin(annotation) and (variables := getattr(annotation, "__parameters__", ())):
        return annotation[tuple(given.get(each, each) for each in variables)]
    return next((argument for variable, argument in given.items() if variable is annotation), annotation)
