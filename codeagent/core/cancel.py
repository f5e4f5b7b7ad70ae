"""A run's cancel signal, and waits that Ctrl-C can end."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

WAKE_SECONDS = 0.2


def interruptibly(wait: Callable[[float | None], T], seconds: float | None, too_late: type[Exception]) -> T:
    """Gives `wait(seconds)`, which raises `too_late` when its time is up.

    On Windows, Ctrl-C ends no wait for a lock or a socket, and takes effect only afterwards. So it waits in slices.
    """
    if sys.platform == "win32":
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while (seconds := max(deadline - time.monotonic(), 0.001)) > WAKE_SECONDS:
            with suppress(too_late):
                return wait(WAKE_SECONDS)
    return wait(seconds)


def next_in(queue: SimpleQueue[T], seconds: float | None = None) -> T:
    """Raises `Empty` if nothing comes in time."""
    return interruptibly(partial(queue.get, True), seconds, Empty)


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
        woken: SimpleQueue[object] = SimpleQueue()
        if or_until is not None:
            or_until.add_done_callback(woken.put)
        with self.calling(partial(woken.put, None)), suppress(Empty):
            next_in(woken, seconds and max(seconds, 0))
            return True
        return False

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
