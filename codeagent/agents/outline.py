"""What stands for a prompt function or a validator in the identity of a run."""

import inspect
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from re import Pattern
from types import CodeType, FunctionType, MethodType
from typing import Any

from codeagent.core.records import field_values, is_record

DEEPEST = 6


def outline_of(value: Any, depth: int = DEEPEST, package: str | None = None) -> Any:
    """A function's code, and the values that it names. Its name would not do, as all lambdas have the same.

    Objects that are not data count by their type, and another package's functions by their name: their state, such as
    a connection or a cache, differs from one process to the next.
    """
    inner = partial(outline_of, depth=depth - 1, package=package)
    if isinstance(value, str | bytes | int | float | Decimal | date | Enum | PurePath | Pattern | type | None):
        return repr(value)
    if depth == 0:
        return type(value)
    if hasattr(type(value), "outlined"):  # A workflow or a step stands for its function.
        return outline_of(value.outlined(), depth)
    if hasattr(type(value), "deciding_settings"):  # A fingerprint knows how to read an agent.
        return value
    match value:
        case FunctionType():
            value = inspect.unwrap(value) if isinstance(inspect.unwrap(value), FunctionType) else value
            own = str(value.__module__).partition(".")[0]
            if package not in (None, own):
                return value.__qualname__
            named = [value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__]
            held = [*inspect.getclosurevars(value).nonlocals.values(), value.__defaults__, value.__kwdefaults__]
            return [value.__code__, *(inner(each, package=own) for each in (*named, *held))]
        case MethodType():
            return [inner(value.__func__), type(value.__self__), inner(getattr(value.__self__, "__dict__", {}))]
        case partial():
            return [inner(value.func), inner(value.args), inner(value.keywords)]
        case tuple() | list():
            return list(map(inner, value))
        case set() | frozenset():
            return sorted(repr(each) for each in value if isinstance(each, str | int))
        case Mapping():
            return [(inner(key), inner(each)) for key, each in value.items()]
    if callable(value):
        return [type(value), inner(type(value).__call__), inner(getattr(value, "__dict__", {}))]
    return [type(value), inner(field_values(value)) if is_record(value) else None]


def _names_in(code: CodeType) -> list[str]:
    within = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return [*code.co_names, *within]
