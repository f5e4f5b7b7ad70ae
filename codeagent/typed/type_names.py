"""Python types from their descriptions: a name such as `dict[str, float]`, or a JSON Schema."""

from __future__ import annotations

import ast
import operator
from datetime import date, datetime
from decimal import Decimal
from functools import reduce
from types import GenericAlias, NoneType
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from codeagent.core.errors import ConfigurationError, needs_extra

PYTHON_TYPES: dict[str, Any] = {
    "number": float,
    "integer": int,
    "string": str,
    "boolean": bool,
    "null": NoneType,
    "array": list,
    "object": dict,
}
_FORMATS = {"date": date, "date-time": datetime}
_PLAIN = {kind.__name__: kind for kind in (float, int, str, bool, date, datetime, Decimal, list, dict, tuple, set)}
_OF_PANDAS = {"table": "DataFrame", "DataFrame": "DataFrame", "Series": "Series"}


def type_named(text: str) -> Any:
    """The text is parsed and never evaluated."""
    try:
        match ast.parse(text.strip()).body:
            case [ast.Expr(node)]:
                return _type_of(node)
        raise LookupError
    except (SyntaxError, LookupError, TypeError, ValueError, RecursionError, MemoryError):
        raise ConfigurationError(
            f"{text!r} is not a known type. Use {', '.join(_PLAIN)} or table, or a mix such as dict[str, float]."
        ) from None


def _type_of(node: ast.expr) -> Any:
    match node:
        case ast.Name(name) if name in _OF_PANDAS:
            with needs_extra("data", "A table"):
                import pandas as pd
            return getattr(pd, _OF_PANDAS[name])
        case ast.Name(name):
            return _PLAIN[name]
        case ast.BinOp(left, ast.BitOr(), ast.Constant(None)):
            return _type_of(left) | None
        case ast.BinOp(left, ast.BitOr(), right):
            return _type_of(left) | _type_of(right)
        case ast.Subscript(container, ast.Tuple(items)):
            return _type_of(container)[tuple(map(_type_of, items))]
        case ast.Subscript(container, item):
            return _type_of(container)[_type_of(item)]
    raise LookupError


def annotation_of(schema: Any, definitions: dict[str, Any] | None = None) -> Any:
    """The Python type nearest to a JSON Schema, with `Any` for what has none.

    Without `definitions` it is an outline for a reader, in which every object is `dict`. With the schema's `$defs`,
    even if empty, it is fit for validation: references are followed, objects are TypedDicts, and dates are dates.
    """
    match schema:
        case {"enum": [_, *_] as values} if all(isinstance(value, str | int | None) for value in values):
            return Literal[tuple(values)]
        case {"anyOf": [_, *_] as options} | {"oneOf": [_, *_] as options}:
            return reduce(operator.or_, (annotation_of(option, definitions) for option in options))
        case {"type": [_, *_] as kinds}:
            return reduce(operator.or_, (annotation_of(schema | {"type": kind}, definitions) for kind in kinds))
        case dict() if definitions is not None and (detailed := _detailed_annotation(schema, definitions)):
            return detailed
        case {"type": "array"}:
            return GenericAlias(list, annotation_of(schema.get("items"), definitions))
        case {"type": str(kind)}:
            return PYTHON_TYPES.get(kind, Any)
    return Any


def _detailed_annotation(schema: dict[str, Any], definitions: dict[str, Any]) -> Any:
    """None where the outline says it all."""
    match schema:
        case {"$ref": str(reference)}:
            name = reference.rpartition("/")[2]
            others = {other: each for other, each in definitions.items() if other != name}  # Ends any recursion.
            return annotation_of(definitions.get(name), others)
        case {"properties": dict(properties)} if schema.get("additionalProperties") is not True:
            fields = {name: annotation_of(each, definitions) for name, each in properties.items()}
            optional = {name: NotRequired[fields[name]] for name in fields.keys() - set(schema.get("required", ()))}
            return TypedDict("Record", fields | optional)  # type: ignore[operator]
        case {"type": "object"}:
            return GenericAlias(dict, (str, annotation_of(schema.get("additionalProperties"), definitions)))
        case {"prefixItems": list(items)}:
            return GenericAlias(tuple, tuple(annotation_of(item, definitions) for item in items))
    return _FORMATS.get(schema.get("format", ""))
