"""System calls that a worker's filter passes to the supervisor, which decides on each while the caller waits."""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import sys
from contextlib import suppress
from enum import IntEnum

assert sys.platform == "linux"

_RECEIVE, _SEND, _IS_VALID, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_CONTINUE = 1
_NOTICE = struct.Struct("=QIIiIQ6Q")


class Request(IntEnum):
    """What a worker can ask of the supervisor, as `ioctl(-1, request, ticket)`."""

    ARCHIVE = 0x7EAD0001  # Before a fork that the host has asked for: an empty file, to hold the fork's files.
    CHECK_IN = 0x7EAD0002  # In the new process: its channel to the host.
    GIVE_UP = 0x7EAD0003  # In the parent: the fork failed, or must not be used.
    SETTLE = 0x7EAD0004  # Before a fork's first code: its folder, plus 2**16 times its nest if it must narrow itself.
    MAPS = 0x7EAD0005  # The caller's /proc/self/maps, which a fork's inherited Landlock rules do not cover.


class Notice:
    """One waiting call. Reading it raises `OSError` if the caller has been interrupted or killed."""

    def __init__(self, listener: int) -> None:
        self._listener = listener
        fcntl.ioctl(listener, _RECEIVE, data := bytearray(_NOTICE.size))
        self._id, self.thread, _, self.number, _, _, *self.arguments = _NOTICE.unpack(data)

    def confirm(self) -> None:
        """Raise `OSError` unless the caller is still waiting, and so `thread` has meant it all along."""
        fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._id))

    def let_through(self) -> None:
        """Safe only for a call that was judged by its registers, which the caller cannot change meanwhile."""
        self._send(0, 0, _CONTINUE)

    def answer(self, value: int) -> None:
        self._send(value, 0, 0)

    def refuse(self, number: int | None = None) -> None:
        self._send(0, -(number or errno.EPERM), 0)

    def give(self, descriptor: int) -> int:
        """Move a descriptor into the calling process, and return its number there."""
        try:
            request = bytearray(struct.pack("=QIIII", self._id, 0, descriptor, 0, os.O_CLOEXEC))
            return int(fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, request))
        finally:
            os.close(descriptor)

    def _send(self, value: int, error: int, flags: int) -> None:
        with suppress(OSError):  # The caller has gone.
            fcntl.ioctl(self._listener, _SEND, struct.pack("=QqiI", self._id, value, error, flags))
