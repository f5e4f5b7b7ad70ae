"""The code's standard output and error, sent to the host as they are written."""

from __future__ import annotations

import io
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_PROMPT_WRITES = 200  # In a second. Past that, writes are gathered, which keeps a print loop fast.
_GATHER_SECONDS = 0.02
_GATHER_BYTES = 32768


class Output(io.RawIOBase):
    """Text is sent at once where that is affordable, since the process may be killed at any moment."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._pending: deque[bytes] = deque()
        self._pending_bytes = 0
        self._lock = threading.RLock()
        self._allowance = _PROMPT_WRITES
        self._renewal = 0.0
        self._timer_is_set = False

    def as_text(self) -> io.TextIOWrapper[Any]:
        return io.TextIOWrapper(self, "utf-8", "backslashreplace", newline="\n", write_through=True)

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Stay open: later steps print here too."""

    def write(self, data: Any) -> int:
        self._pending.append(data := bytes(data))
        self._pending_bytes += len(data)
        if self._pending_bytes > _GATHER_BYTES or not (self._timer_is_set or self._gather()):
            self.drain()
        return len(data)

    def drain(self) -> None:
        with self._lock:
            self._pending_bytes = 0
            data = b"".join([self._pending.popleft() for _ in range(len(self._pending))])
            for start in range(0, len(data), 2 * _GATHER_BYTES):
                self._send(data[start : start + 2 * _GATHER_BYTES])

    def _gather(self) -> bool:
        """Once the allowance is used up, arrange to send later."""
        if (now := time.monotonic()) > self._renewal:
            self._allowance, self._renewal = _PROMPT_WRITES, now + 1
        self._allowance -= 1
        if self._allowance >= 0:
            return False
        self._timer_is_set = True
        with suppress(RuntimeError):  # The code may have used up the threads.
            threading.Thread(target=self._drain_later, daemon=True).start()
            return True
        self._timer_is_set = False
        return False

    def _drain_later(self) -> None:
        time.sleep(_GATHER_SECONDS)
        self._timer_is_set = False
        self.drain()
