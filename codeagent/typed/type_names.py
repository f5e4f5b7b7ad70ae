"""Types written as text, such as `dict[str, float]`. The text is parsed and never evaluated."""

from __future__ import annotations

import ast
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from codeagent.core.errors import ConfigurationError, needs_extra

_PLAIN = {kind.__name__: kind for kind in (float, int, str, bool, date, datetime, Decimal, list, dict, tuple, set)}
_OF_PANDAS = {"table": "DataFrame", "DataFrame": "DataFrame", "Series": "Series"}


def type_named(text: str) -> Any:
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
