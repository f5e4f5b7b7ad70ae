"""Messages on a byte stream: a kind, a length and a payload. No I/O happens here.

The host sends OPEN and SYMBOLS once, then a RUN for each step. The guest replies with any number of OUTPUT and CALL
frames, then DONE. Each CALL gets one ANSWER. OUTPUT is UTF-8; every other payload is one encoded value.
Between steps the host may send ASK, which gets a DONE too. A fork starts as a worker does, with OPEN and SYMBOLS.
"""

import struct
from enum import IntEnum

from codeagent_guest.wire.types import Malformed, TooLarge

HEADER = struct.Struct("<BQ")
TICKET = struct.Struct("<Q")


class FrameKind(IntEnum):
    OPEN = 1  # {paths, seed, result_bytes, functions}
    SYMBOLS = 2  # {name: value}
    RUN = 3  # [code, variable, preview]
    ANSWER = 4  # A call's TICKET, then [value, error type, error message]. Empty while no call is done.
    OUTPUT = 5
    CALL = 6  # [name, args, kwargs, ticket], or [] to ask after open calls. With ticket 0, the code has no threads.
    DONE = 7  # [value, assigned, preview, [[name, bytes]], None or [code, type, message, traceback, line]]
    ASK = 8  # {"fork": ticket}, for None or why there is no fork; or {"fingerprint": seconds}, for {name: hash}


def frame(kind: FrameKind, payload: bytes, prefix: bytes = b"") -> list[bytes]:
    """The pieces to write. A small frame is one piece, and a large one is not copied."""
    header = HEADER.pack(kind, len(prefix) + len(payload)) + prefix
    return [header + payload] if len(payload) < 65536 else [header, payload]


class FrameReader:
    """Cuts bytes into frames, and refuses an oversized one on seeing its header."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()

    def holds_frame_over(self, size: int) -> bool:
        """Whether the next frame is all here, and larger than `size`."""
        held = len(self._buffer) - HEADER.size
        return held > size and size < HEADER.unpack_from(self._buffer)[1] <= held

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def peek(self) -> FrameKind | None:
        """The kind of the next frame, once all of it is here."""
        if len(self._buffer) < HEADER.size:
            return None
        kind, size = HEADER.unpack_from(self._buffer)
        if not FrameKind.OPEN <= kind <= FrameKind.ASK:
            raise Malformed(f"there is no frame of kind {kind}")
        if size > self._max_bytes:
            raise TooLarge(f"a frame of {size:,} bytes is over the limit of {self._max_bytes:,}")
        return FrameKind(kind) if len(self._buffer) >= HEADER.size + size else None

    def pop(self) -> bytearray:
        """The payload of the frame that `peek` announced."""
        end = HEADER.size + HEADER.unpack_from(self._buffer)[1]
        if end == len(self._buffer):
            payload, self._buffer = self._buffer, bytearray()
        else:
            payload = self._buffer[:end]
            del self._buffer[:end]
        del payload[: HEADER.size]
        return payload
