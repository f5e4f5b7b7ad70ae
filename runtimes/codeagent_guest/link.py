"""The guest's end of the channel to the host: requests, host calls, and what the code prints."""

from __future__ import annotations

import io
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from codeagent_guest.wire.frames import HEADER, FrameKind, frame

_DIRECT_WRITES = 200  # In a second. Past that, writes are gathered, which keeps a print loop fast.
_GATHER_SECONDS = 0.02
_GATHER_BYTES = 32768


class Link:
    """Frames over a pair of buffered binary streams. Any thread may send or call; the main one reads requests."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        self._reader = reader
        self._writer = writer
        self._sending = threading.RLock()
        self._calling = threading.Lock()
        self._calling.acquire()  # Between steps, a host call from a thread left running has to wait.
        self._unanswered = 0

    def send(self, kind: FrameKind, payload: bytes) -> None:
        with self._sending:
            self._writer.writelines(frame(kind, payload))
            self._writer.flush()

    def receive(self) -> bytes:
        """The host's next request. Raises `EOFError` once the host has gone."""
        self._collect_answers()
        return self._read()

    def call_host(self, call: bytes) -> bytes:
        with self._calling:
            self.send(FrameKind.CALL, call)
            self._unanswered += 1
            return self._collect_answers()

    @contextmanager
    def allowing_calls(self) -> Iterator[None]:
        self._calling.release()
        try:
            yield
        finally:
            self._calling.acquire()

    def _collect_answers(self) -> bytes:
        """The latest answer. Earlier ones are to calls that a signal handler interrupted."""
        answer = b""
        while self._unanswered:
            answer = self._read()
            self._unanswered -= 1
        return answer

    def _read(self) -> bytes:
        header = self._reader.read(HEADER.size)
        if len(header) < HEADER.size:
            raise EOFError("the host has gone")
        return self._reader.read(HEADER.unpack(header)[1])


class OutputStream(io.RawIOBase):
    """The code's standard output and error. Text is sent at once where affordable, as a kill may come at any time."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._pending: deque[bytes] = deque()
        self._pending_bytes = 0
        self._lock = threading.RLock()
        self._allowance = _DIRECT_WRITES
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
        """Whether this write is held back. Once the second's direct writes are used up, a thread sends the rest."""
        if (now := time.monotonic()) > self._renewal:
            self._allowance, self._renewal = _DIRECT_WRITES, now + 1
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
