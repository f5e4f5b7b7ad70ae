"""Checks of the numbers and choices that a developer gives as settings. `name` is the setting's keyword."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence

from codeagent.core.errors import ConfigurationError


def checked_count(name: str, count: int, least: int = 0, most: float = math.inf) -> int:
    if type(count) is not int or not least <= count <= most:
        raise ConfigurationError(f"{name}={count!r} cannot be used; give a whole number{_range(least, most)}.")
    return count


def checked_number(name: str, number: float, most: float = math.inf) -> float:
    if not (isinstance(number, int | float) and 0 <= number <= most):
        raise ConfigurationError(f"{name}={number!r} cannot be used; give a number{_range(0, most)}.")
    return number


def checked_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < threading.TIMEOUT_MAX):
        raise ConfigurationError(f"timeout={seconds!r} is not a time; give a positive number of seconds, or None.")
    return seconds


def check_choice(name: str, choice: str, known: Sequence[str]) -> None:
    if choice not in known:
        raise ConfigurationError(f"There is no {name} {choice!r}. Choose from: {', '.join(known)}.")


def _range(least: float, most: float) -> str:
    return f", {least:,} or more" if most == math.inf else f" from {least:,} to {most:,}"
