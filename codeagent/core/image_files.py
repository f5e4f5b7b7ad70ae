"""An image file with only the parts that hold its pixels, copied and not encoded again.

Each function keeps what it knows to be needed, so metadata of any kind, thumbnails and trailing bytes are left behind.
It gives None for a file that is cut short, animated, or of a variant that not every provider reads.
"""

from __future__ import annotations

import re
import struct
import zlib

_JPEG_SEGMENT = re.compile(rb"\xff+([^\xff])")
_JPEG_SCAN_END = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_JPEG_CODING = b"\xc0\xc1\xc2\xc4\xda\xdb\xdd"  # Huffman-coded frames, their tables and scans, the restart interval.
_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
_ADOBE = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"


def _jpeg(file: bytes) -> bytes | None:
    kept, at = [file[:2]], 2
    while segment := _JPEG_SEGMENT.match(file, at):
        kind, start = segment[1], segment.end()
        if kind == b"\xd9":
            return b"".join([*kept, b"\xff\xd9"])
        at = start + int.from_bytes(file[start : start + 2])
        body = file[start + 2 : at]
        if kind == b"\xda" and (end := _JPEG_SCAN_END.search(file, at)):
            at = end.start()
        if kind in _JPEG_CODING:
            kept.append(file[start - 2 : at])
        elif kind == b"\xe0" and body.startswith(b"JFIF\0"):  # These two say whether the channels are RGB or YCbCr.
            kept.append(_JFIF)
        elif kind == b"\xee" and body.startswith(b"Adobe") and len(body) >= 12:
            kept.append(_ADOBE + body[11:12])
        elif kind < b"\xe0":
            return None
    return None


def _png(file: bytes) -> bytes | None:
    kept, at = [file[:8]], 8
    while len(chunk := file[at : at + 12 + int.from_bytes(file[at : at + 4])]) >= 12:
        kind, at = chunk[4:8], at + len(chunk)
        is_deep = kind == b"IHDR" and chunk[16] > 8
        if is_deep or kind == b"acTL" or zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            return None
        if kind == b"IEND":
            return b"".join([*kept, b"\0\0\0\0IEND\xaeB`\x82"])
        if kind in (b"IHDR", b"PLTE", b"IDAT"):
            kept.append(chunk)
    return None


def _webp(file: bytes) -> bytes | None:
    at = 12
    while at + 8 <= len(file):
        kind, size = struct.unpack_from("<4sI", file, at)
        start, at = at, at + 8 + size + size % 2
        if kind in (b"VP8 ", b"VP8L") and at <= len(file):
            return struct.pack("<4sI4s", b"RIFF", 4 + at - start, b"WEBP") + file[start:at]
    return None


STRIPPERS = {"jpeg": _jpeg, "png": _png, "webp": _webp}
