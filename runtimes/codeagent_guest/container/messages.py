"""Many sandboxes on one pair of streams. Each message has a kind, a channel and a payload. No I/O happens here.

A side stops sending on a channel while `WINDOW` of its bytes are unacknowledged. So a sandbox that floods, or does not
read, fills no memory and holds up no other.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

HOME = "/codeagent"  # The container's one writable file system.
COPIES = f"{HOME}/shared"  # Holds a folder for each shared path.

HEADER = struct.Struct("<BQI")
CHUNK = 2**18
WINDOW = 4 * CHUNK


class MessageKind(IntEnum):
    # From the host.
    OPEN = 1  # The groups of libraries to preload, separated by spaces.
    FOLDER = 2  # A path and a null byte.
    FILE = 3  # A path, a null byte, and data to append.
    LINK = 4  # A path, a null byte, and its target.
    CLOSE = 5
    FORK = 12  # The parent's channel and a ticket, separated by a space. It opens a channel, as OPEN does.
    # Both ways.
    DATA = 6
    TAKEN = 7  # Acknowledges `CHUNK` bytes.
    ECHO = 8  # Comes back once there is a worker and all before it is done.
    # From the relay, in JSON.
    HELLO = 9  # [whether confinement is proved, the packages' metadata folders, {module: version}]
    USAGE = 10  # [threads, disk bytes, processor seconds]
    ENDED = 11  # [whether for lack of memory, a sentence]


def pack(kind: MessageKind, channel: int, payload: bytes | memoryview = b"") -> bytes:
    return HEADER.pack(kind, channel, len(payload)) + payload


class Splitter:
    """Cuts a stream into pieces, each behind a header whose last field is its size."""

    def __init__(self, header: struct.Struct) -> None:
        self._header = header
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[Any, ...]]:
        """For each complete piece, the header's other fields and the payload."""
        self._buffer += data
        while len(self._buffer) >= self._header.size:
            *fields, size = self._header.unpack_from(self._buffer)
            if size > WINDOW:
                raise ValueError(f"a message of {size:,} bytes is too large")
            if len(self._buffer) < (end := self._header.size + size):
                return
            payload = bytes(self._buffer[self._header.size : end])
            del self._buffer[:end]
            yield *fields, payload


class FlowControl:
    """How many more bytes one side may send on a channel, and how many it has yet to acknowledge."""

    def __init__(self) -> None:
        self.credit = WINDOW
        self._taken = 0

    def take(self, size: int) -> int:
        """How many acknowledgements are due, now that `size` more bytes have been passed on."""
        due, self._taken = divmod(self._taken + size, CHUNK)
        return due
