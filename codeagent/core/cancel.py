"""A run's cancel signal."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any


class CancelSignal:
    """Set once, from any thread, when nobody wants the result any more."""

    def __init__(self) -> None:
        self._set = False
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []

    def is_set(self) -> bool:
        return self._set

    def set(self) -> None:
        # Callbacks run under the lock, so that none runs after its `calling` block has ended.
        with self._lock:
            if not self._set:
                self._set = True
                for callback in self._callbacks:
                    callback()

    def wait(self, seconds: float | None = None, *, or_until: Future[Any] | None = None) -> bool:
        """Sleep until the signal is set or the future is done. False means that the time ran out first."""
        woken = threading.Event()
        if or_until is not None:
            or_until.add_done_callback(lambda _: woken.set())
        with self.calling(woken.set):
            return woken.wait(seconds)

    @contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """Have `callback`, which must be quick and not raise, interrupt the block if the signal is set."""
        with self._lock:
            self._callbacks.append(callback)
            if self._set:
                callback()
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.remove(callback)
