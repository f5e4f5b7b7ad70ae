"""What stands for a prompt function or a validator in the identity of a run."""

import inspect
import sys
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from re import Pattern
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from codeagent.core.records import field_values, is_record

DEEPEST = 6


def outline_of(value: Any, depth: int = DEEPEST, package: str | None = None, *, widely: bool = False) -> Any:
    """A function's code, and the values that it names. Its name would not do, as all lambdas have the same.

    Objects that are not data count by their type, and another package's functions by their name: their state, such as
    a connection or a cache, differs from one process to the next. `widely` also follows the user's classes and
    other modules.
    """
    inner = partial(outline_of, depth=depth - 1, package=package, widely=widely)
    if widely and depth and isinstance(value, type) and _is_the_users(value.__module__):
        methods = (getattr(each, "__func__", each) for each in vars(value).values())
        written = (each for each in methods if isinstance(each, FunctionType) and _is_the_users(each.__module__))
        return [repr(value), *map(inner, written), *map(inner, value.__bases__)]
    if isinstance(value, str | bytes | int | float | Decimal | date | Enum | PurePath | Pattern | type | None):
        return repr(value)
    if depth == 0:
        return type(value)
    if hasattr(type(value), "outlined"):  # A workflow or a step stands for its function.
        return outline_of(value.outlined(), depth, widely=widely)
    if hasattr(type(value), "deciding_settings"):  # A fingerprint knows how to read an agent.
        return value
    match value:
        case FunctionType():
            value = inspect.unwrap(value) if isinstance(inspect.unwrap(value), FunctionType) else value
            own = str(value.__module__).partition(".")[0]
            if package not in (None, own) and not (widely and _is_the_users(value.__module__)):
                return value.__qualname__
            names = _names_in(value.__code__)
            named = [value.__globals__[name] for name in names if name in value.__globals__]
            for module in named[:] if widely else ():
                if isinstance(module, ModuleType) and _is_the_users(module.__name__):
                    named += [vars(module)[name] for name in names if name in vars(module)]
            held = [*inspect.getclosurevars(value).nonlocals.values(), value.__defaults__, value.__kwdefaults__]
            return [value.__code__, *(inner(each, package=own) for each in (*named, *held))]
        case MethodType():
            kind = inner(type(value.__self__)) if widely else type(value.__self__)
            return [inner(value.__func__), kind, inner(getattr(value.__self__, "__dict__", {}))]
        case partial():
            return [inner(value.func), inner(value.args), inner(value.keywords)]
        case tuple() | list():
            return list(map(inner, value))
        case set() | frozenset():
            return sorted(repr(each) for each in value if isinstance(each, str | int))
        case Mapping():
            return [(inner(key), inner(each)) for key, each in value.items()]
    if callable(value):
        return [
            type(value),
            inner(type(value) if widely else type(value).__call__),
            inner(getattr(value, "__dict__", {})),
        ]
    return [type(value), inner(field_values(value)) if is_record(value) else None]


def _is_the_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return str(module).partition(".")[0] not in {*sys.stdlib_module_names, "codeagent"} and "-packages" not in file


def _names_in(code: CodeType) -> list[str]:
    within = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return [*code.co_names, *within]
