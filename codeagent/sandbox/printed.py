"""What one run prints, held in bounded memory."""

import codecs

_LONG_LINE = 4096


class Printed:
    """Keeps the head and the tail of the output, and hands out its first `limit` characters as they come."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = ""
        self._tail = ""
        self._length = 0
        self._handed_out = 0

    def add(self, data: bytes | bytearray) -> None:
        text = self._decoder.decode(data)
        self._length += len(text)
        room = self._limit - len(self._head)
        self._head += text[:room]
        self._tail += text[room:]
        if len(self._tail) > 2 * self._limit:
            self._tail = self._tail[-self._limit :]

    def news(self, *, whole_lines: bool) -> str:
        """The text that has not been handed out yet."""
        text = self._head[self._handed_out :]
        if whole_lines and len(text) < _LONG_LINE:
            text = text[: text.rfind("\n") + 1]
        self._handed_out += len(text)
        return text

    def whole(self) -> str:
        if self._length <= self._limit:
            return self._head
        half = self._limit // 2
        kept = self._head + self._tail
        return f"{kept[:half]} ...[{self._length - 2 * half:,} characters left out]... {kept[len(kept) - half :]}"
