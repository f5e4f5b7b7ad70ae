"""Whether an answer is the expected one."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from codeagent.core.jsonable import jsonable, library_of

# A fraction must be within both: so two decimals will do for a mean, but a large total may not lose a row.
_RELATIVE, _ABSOLUTE = Fraction(1, 10_000), Fraction(5, 1000)
_NOISE = Fraction(1, 10**12)


def matches(value: Any, expected: Any, tolerance: float | None = None) -> bool:
    """`tolerance` is how far any number in it may be off."""
    if library_of(value) in ("pandas", "numpy"):
        value = jsonable(value)
    if isinstance(value, bool) or isinstance(expected, bool):
        return value is expected
    match value, expected:
        case int() | float() | Decimal(), int() | float() | Decimal():
            return _is_close(value, expected, tolerance)
        case str(), str():
            return bool(value.strip() == expected.strip())
        case list() | tuple(), list() | tuple():
            pairs = zip(value, expected, strict=False)
            return len(value) == len(expected) and all(matches(*pair, tolerance) for pair in pairs)
        case Mapping(), Mapping():
            named, wanted = ({str(jsonable(key)): item for key, item in each.items()} for each in (value, expected))
            return named.keys() == wanted.keys() and all(matches(named[key], wanted[key], tolerance) for key in wanted)
    return bool(value == expected or (isinstance(expected, str) and _as_json(value) == expected))


def _is_close(value: float | Decimal, expected: float | Decimal, tolerance: float | None) -> bool:
    try:
        gap, size = abs(Fraction(value) - Fraction(expected)), abs(Fraction(expected))
    except (ValueError, OverflowError):  # Not a number, or infinite.
        return False
    noise = 0 if isinstance(value, int) and isinstance(expected, int) else _NOISE * (size or 1)
    if tolerance is not None:
        return gap <= Fraction(tolerance) + noise
    return gap <= noise + (0 if isinstance(expected, int) else min(_RELATIVE * size, _ABSOLUTE))


def _as_json(value: Any) -> Any:
    """A date inside an untyped list or dict can only be expected as text."""
    try:
        return jsonable(value)
    except ValueError:
        return None
