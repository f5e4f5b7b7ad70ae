"""The guest's end of the channel to the host: requests, host calls, and what the code prints."""

from __future__ import annotations

import io
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from codeagent_guest.wire.encode import encode
from codeagent_guest.wire.frames import HEADER, TICKET, FrameKind, frame
from codeagent_guest.wire.types import STDERR_END, STDERR_START

_DIRECT_WRITES = 200  # In a second. Past that, writes are gathered, which keeps a print loop fast.
_GATHER_SECONDS = 0.02
_GATHER_BYTES = 32768
_GATHERER = "<output>"
_NO_CALL = encode([])
_WITHOUT_MARKS = bytes.maketrans(STDERR_START + STDERR_END, b"\xfd\xfd")  # All three read as U+FFFD.


class Link:
    """Frames over a pair of buffered binary streams. Any thread may send or call; the main one reads requests.

    For host calls, the guest and the host take turns. One of the waiting threads leads: it sends the next call, or asks
    after the open ones, and hands each answer to its thread.
    """

    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        self._reader = reader
        self._writer = writer
        self._sending = threading.RLock()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._main = threading.get_ident()
        self._tickets = itertools.count(1)
        self._unsent: dict[int, bytes] = {}
        self._open: set[int] = set()
        self._answers: dict[int, memoryview] = {}
        self._allows_calls = False  # Between steps, a host call from a thread left running has to wait.
        self._has_leader = False
        self._awaits_host = False  # This outlasts a turn that a signal handler interrupts.

    def send(self, kind: FrameKind, payload: bytes) -> None:
        with self._sending:
            self._writer.writelines(frame(kind, payload))
            self._writer.flush()

    def receive(self) -> bytes:
        """The host's next request. Raises `EOFError` once the host has gone."""
        if self._awaits_host:
            self._take_turn()
        return self._read()

    def new_ticket(self) -> int:
        """0 if no other call can be made while this one is open."""
        is_alone = threading.active_count() == 1 or sum(t.name != _GATHERER for t in threading.enumerate()) == 1
        return 0 if is_alone and not self._open and threading.get_ident() == self._main else next(self._tickets)

    def call_host(self, call: bytes, ticket: int) -> memoryview:
        self._answers.pop(ticket, None)
        self._unsent[ticket] = call
        try:
            self._take_turns_until(lambda: ticket in self._answers)
        finally:
            self._unsent.pop(ticket, None)
        return self._answers.pop(ticket)

    @contextmanager
    def allowing_calls(self) -> Iterator[None]:
        with self._lock:
            self._allows_calls = True
            self._changed.notify_all()
        try:
            yield
        finally:
            self._allows_calls = False
            self._take_turns_until(lambda: not (self._open or self._has_leader))

    def _take_turns_until(self, is_over: Callable[[], bool]) -> None:
        while True:
            with self._lock:
                while not is_over() and (self._has_leader or not (self._open or self._has_call_to_send())):
                    self._changed.wait()
                if is_over():
                    return
                self._has_leader = True
            try:
                while not self._take_turn():
                    pass
            finally:
                with self._lock:
                    self._has_leader = False
                    self._changed.notify_all()

    def _has_call_to_send(self) -> bool:
        return self._allows_calls and bool(self._unsent)

    def _take_turn(self) -> bool:
        """Whether it brought an answer, or there was nothing to ask."""
        if not self._awaits_host:
            if self._has_call_to_send():
                self._open.add(ticket := min(self._unsent))
                self.send(FrameKind.CALL, self._unsent.pop(ticket))
            elif self._open:
                self.send(FrameKind.CALL, _NO_CALL)
            else:
                return True
            self._awaits_host = True
        answer = self._read()
        self._awaits_host = False
        if answer:
            self._answers[ticket := TICKET.unpack_from(answer)[0]] = memoryview(answer)[TICKET.size :]
            self._open.discard(ticket)
        return bool(answer)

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

    def as_text(self, *, stderr: bool = False) -> io.TextIOWrapper[Any]:
        stream = _ErrorStream(self) if stderr else self
        return io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="\n", write_through=True)

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Stay open: later steps print here too."""

    def write(self, data: Any, stderr: bool = False) -> int:
        if not (data := bytes(data).translate(_WITHOUT_MARKS)):
            return 0
        self._pending.append(STDERR_START + data + STDERR_END if stderr else data)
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
            threading.Thread(target=self._drain_later, name=_GATHERER, daemon=True).start()
            return True
        self._timer_is_set = False
        return False

    def _drain_later(self) -> None:
        time.sleep(_GATHER_SECONDS)
        self._timer_is_set = False
        self.drain()


class _ErrorStream(io.RawIOBase):
    def __init__(self, output: OutputStream) -> None:
        self._output = output

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Stay open: later steps print here too."""

    def write(self, data: Any) -> int:
        return self._output.write(data, stderr=True)
