"""The state that all runs share for one model: when to call, when to try again and when to give up."""

from __future__ import annotations

import random
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, ModelError
from codeagent.core.settings import checked_number

LONGEST_BACKOFF = 8.0
LONGEST_RETRY_AFTER = 120.0


@dataclass(frozen=True, slots=True)
class CallPolicy:
    """How a model is called. Times are in seconds; None means no cap.

    After `breaker_failures` failed attempts in a row, calls fail at once for `breaker_seconds`; then one may try.
    """

    retries: int = 3
    backoff: float = 0.5
    concurrency: int | None = None
    requests_per_minute: float | None = None
    breaker_failures: int = 20
    breaker_seconds: float = 10.0

    def __post_init__(self) -> None:
        for name in ("retries", "backoff", "breaker_seconds"):
            checked_number(name, getattr(self, name))
        for name in ("concurrency", "requests_per_minute", "breaker_failures"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int | float) and value > 0):
                raise ConfigurationError(f"{name}={value!r} would allow no call; use a positive number.")

    def retry_delay(self, error: AgentError, attempts_made: int) -> float | None:
        """How long to wait before the next attempt, or None if there should be none."""
        if not error.retryable or attempts_made > self.retries:
            return None
        if error.retry_after is not None:
            return error.retry_after * random.uniform(1, 1.1) if error.retry_after <= LONGEST_RETRY_AFTER else None
        return min(self.backoff * 2.0 ** (attempts_made - 1), LONGEST_BACKOFF) * random.uniform(0.5, 1)


class Gate:
    """A circuit breaker, a pace and a queue for slots. It never blocks: callers wait in their own way."""

    def __init__(self, model_id: str, policy: CallPolicy) -> None:
        self._model_id = model_id
        self._policy = policy
        self._lock = threading.Lock()
        self._failures = 0
        self._last_failure = ""
        self._open_until = 0.0
        self._next_start = 0.0
        self._in_flight = 0
        self._waiting: deque[Future[None]] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, (self._model_id, self._policy)

    def check_breaker(self) -> None:
        if self._failures < self._policy.breaker_failures:
            return
        with self._lock:
            now = time.monotonic()
            if now >= self._open_until:
                self._open_until = now + self._policy.breaker_seconds  # This caller is the one probe.
                return
            raise ModelError(
                f"{self._model_id} failed {self._failures} times in a row, so it is not being called for "
                f"{self._open_until - now:.0f} more seconds. The last failure: {self._last_failure}",
                retryable=True,
                retry_after=self._open_until - now,
            )

    def record(self, error: AgentError | None) -> None:
        # A rate limit or a bad request shows that the server is up.
        if error is None or not error.retryable or error.code == ErrorCode.LLM_RATE_LIMITED:
            self._failures = 0
            return
        with self._lock:
            self._failures += 1
            self._last_failure = error.message
            self._open_until = time.monotonic() + self._policy.breaker_seconds

    def reserve_start(self, within: float) -> float | None:
        """Seconds until this caller's turn, or None (and no turn taken) if that is further off than `within`."""
        if self._policy.requests_per_minute is None:
            return 0.0
        with self._lock:
            now = time.monotonic()
            start = max(now, self._next_start)
            if start - now > within:
                return None
            self._next_start = start + 60 / self._policy.requests_per_minute
            return start - now

    def request_slot(self) -> Future[None] | None:
        """A future that finishes when the caller may go, or None if there is no cap. Hand it back to `release`."""
        if self._policy.concurrency is None:
            return None
        slot: Future[None] = Future()
        with self._lock:
            self._waiting.append(slot)
        self._admit(freed=0)
        return slot

    def release(self, slot: Future[None]) -> None:
        if not slot.cancel():
            self._admit(freed=1)

    def _admit(self, freed: int) -> None:
        admitted = []
        with self._lock:
            self._in_flight -= freed
            while self._waiting and self._in_flight < (self._policy.concurrency or 0):
                if (slot := self._waiting.popleft()).set_running_or_notify_cancel():
                    self._in_flight += 1
                    admitted.append(slot)
        for slot in admitted:
            slot.set_result(None)
