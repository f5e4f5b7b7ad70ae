"""Drops the connections that say nothing or read nothing. uvicorn alone would keep them for ever."""

from __future__ import annotations

import asyncio
import ctypes
import socket
import struct
import sys
import time
from collections import OrderedDict
from contextlib import suppress
from operator import itemgetter
from weakref import WeakKeyDictionary

from uvicorn.protocols.http.h11_impl import H11Protocol

SILENT_SECONDS = 10.0  # To send a request's head.
UNREAD_SECONDS = 30.0  # To take any of what is waiting to be sent.
MOST_UNREAD_BYTES = 64_000_000  # Over all connections. Beyond it, a connection has only `CROWDED_SECONDS`.
CROWDED_SECONDS = 1.0
SWEEP_SECONDS = 0.25
WANTED_DESCRIPTORS = 16_384

_RESET_ON_CLOSE = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)


class Connection(H11Protocol):
    """uvicorn's HTTP protocol, watched. Its transport stays watched after it has become a WebSocket."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.server_state not in _WATCHES:
            _WATCHES[self.server_state] = _Watch()
        self._watch = _WATCHES[self.server_state]
        self._watch.add(self)

    def on_response_complete(self) -> None:
        self._watch.note_idle(self)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.forget(self)
        super().connection_lost(exc)

    @property
    def is_idle(self) -> bool:
        has_request = self.cycle is not None and not self.cycle.response_complete
        return not (has_request or self.unread_bytes) and self.transport.get_protocol() is self

    @property
    def unread_bytes(self) -> int:
        try:
            return self.transport.get_write_buffer_size()
        except AttributeError:  # A TLS transport that has closed.
            return 0

    def reset(self) -> None:
        """Close, and have the kernel too discard what it has not sent."""
        with suppress(OSError):
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.transport.abort()


class _Watch:
    """The connections of one server."""

    def __init__(self) -> None:
        self._unread: dict[Connection, tuple[int, float]] = {}  # How many bytes, and since when it has been as many.
        self._idle: OrderedDict[Connection, float] = OrderedDict()  # Oldest first. Some have got a request since.
        self._most_idle = open_files_allowed() // 2
        self._is_sweeping = False

    def add(self, connection: Connection) -> None:
        self._unread[connection] = 0, time.monotonic()
        self.note_idle(connection)
        while len(self._idle) > self._most_idle:  # The oldest makes room, so that a newcomer always gets its turn.
            self._drop_if_idle(next(iter(self._idle)))
        self._sweep_soon()

    def note_idle(self, connection: Connection) -> None:
        self._idle[connection] = time.monotonic()
        self._idle.move_to_end(connection)

    def forget(self, connection: Connection) -> None:
        self._unread.pop(connection, None)
        self._idle.pop(connection, None)

    def _drop_if_idle(self, connection: Connection) -> None:
        del self._idle[connection]
        if connection.is_idle:
            connection.transport.abort()

    def _sweep_soon(self) -> None:
        if self._unread and not self._is_sweeping:
            self._is_sweeping = True
            asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._is_sweeping = False
        self._sweep_soon()
        now = time.monotonic()
        self._drop_unread(now)
        while self._idle and now - next(iter(self._idle.values())) > SILENT_SECONDS:
            self._drop_if_idle(next(iter(self._idle)))

    def _drop_unread(self, now: float) -> None:
        for connection, (before, _) in list(self._unread.items()):
            size = connection.unread_bytes
            if not size and connection.transport.is_closing():
                self.forget(connection)
            elif size != before:
                self._unread[connection] = size, now
            if before and connection in self._unread:  # A client that is reading a reply is not silent.
                self.note_idle(connection)
        waiting = sorted(
            ((since, size, each) for each, (size, since) in self._unread.items() if size), key=itemgetter(0)
        )
        total = sum(size for _, size, _ in waiting)
        unread = total
        for since, size, connection in waiting:
            if now - since > (CROWDED_SECONDS if total > MOST_UNREAD_BYTES else UNREAD_SECONDS):
                connection.reset()
                total -= size
        if total < unread:
            asyncio.get_running_loop().call_later(SWEEP_SECONDS, _give_memory_back)


_WATCHES: WeakKeyDictionary[object, _Watch] = WeakKeyDictionary()


def _give_memory_back() -> None:
    """glibc keeps freed buffers of up to 32 MB for itself, so the process would stay at its largest size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def open_files_allowed() -> int:
    if sys.platform != "win32":
        import resource

        if (soft := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            return min(soft, WANTED_DESCRIPTORS)
    return WANTED_DESCRIPTORS


def allow_many_connections() -> None:
    """Raise the limit on open files, often 1,024 or less. Each run has a socket to its client and one to its model."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(WANTED_DESCRIPTORS, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
