"""The guest's end of the conversation with the host."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from codeagent_guest.wire.frames import HEADER, Kind, frame


class Link:
    """Frames over a pair of buffered binary streams. Any thread may send or ask; the main one reads requests."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        self._reader = reader
        self._writer = writer
        self._sending = threading.RLock()
        self._asking = threading.Lock()
        self._asking.acquire()  # Between steps, a thread left running has to wait with its questions.
        self._unanswered = 0

    def send(self, kind: Kind, payload: bytes) -> None:
        with self._sending:
            self._writer.writelines(frame(kind, payload))
            self._writer.flush()

    def receive(self) -> bytes:
        """The host's next request. Raises `EOFError` once the host has gone."""
        self._collect_answers()
        return self._read()

    def ask(self, call: bytes) -> bytes:
        with self._asking:
            self.send(Kind.CALL, call)
            self._unanswered += 1
            return self._collect_answers()

    @contextmanager
    def open_for_questions(self) -> Iterator[None]:
        self._asking.release()
        try:
            yield
        finally:
            self._asking.acquire()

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
