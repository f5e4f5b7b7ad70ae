"""Counts per method."""

from __future__ import annotations

import operator
import threading
from typing import NamedTuple


class MethodMetrics(NamedTuple):
    """`requests` are calls of the method, and `failures` those that raised, other than to pause.

    `attempts` are the model's replies.
    """

    requests: int = 0
    attempts: int = 0
    failures: int = 0
    tokens: int = 0
    seconds: float = 0.0


class Meter:
    def __init__(self) -> None:
        self.total = MethodMetrics()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Meter], tuple[()]]:
        return Meter, ()  # A copy counts its own calls.

    def add(self, more: MethodMetrics) -> None:
        with self._lock:
            self.total = MethodMetrics(*map(operator.add, self.total, more))
