"""What a guest sends, as plain data. None of it is trusted: whatever is out of shape raises `Malformed`."""

from __future__ import annotations

import codecs
import copy
import mimetypes
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any

from codeagent.core.errors import ErrorCode
from codeagent.core.execution import NO_CALL, SUSPICION_KINDS, Artifact, Execution, ExecutionError, HostCall, Suspicion
from codeagent.core.text import clip, printable
from codeagent.sandbox.values import Malformed
from codeagent_guest.wire.types import PULL, STDERR_END, STDERR_START

_MAX_TEXT = 16_000
_MAX_SUSPICIONS = 10
_MAX_SUSPICION_TEXT = 800
_GUEST_CODES = (ErrorCode.SANDBOX_EXECUTION_FAILED, ErrorCode.SANDBOX_OOM, ErrorCode.SANDBOX_LIMIT_EXCEEDED)
# Characters that steer a terminal, or that some file system reads as more than a name.
_UNSAFE_IN_NAMES = re.compile('[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\\\\:*?"<>|]')

_DIGEST = re.compile("[0-9a-f]{16}")
_LONG_LINE = 4096
_STDERR_MARK = re.compile(b"([%s])" % (STDERR_START + STDERR_END))


def read_host_call(message: Any, offered: Collection[str], open_tickets: Collection[int]) -> HostCall:
    match message:
        case [] if open_tickets:
            return NO_CALL
        case [str(name), list(args), dict(kwargs), *rest] if all(isinstance(key, str) for key in kwargs):
            is_pull = name == PULL and offered and list(map(type, args)) == [str, int]
            if name not in offered and not is_pull:
                raise Malformed(f"it called {name[:80]!r}, which is not one of its symbols")
            ticket = rest[0] if rest else 0
            if type(ticket) is int and 0 <= ticket < 2**63 and ticket not in open_tickets:
                return HostCall(name, tuple(args), kwargs, ticket)
    raise Malformed("a host call is out of shape")


def read_execution(message: Any, stdout: str, line_count: int) -> Execution:
    match message:
        case [value, bool(assigned), str(preview), list(files), None, *seen]:
            done = Execution(value, stdout, tuple(map(_artifact, files)), None, assigned, clip(preview, _MAX_TEXT))
        case [None, False, "", list(files), list(failure), *seen]:
            done = Execution(None, stdout, tuple(map(_artifact, files)), _error(failure))
        case _:
            raise Malformed("a result is out of shape")
    if len(seen) > _MAX_SUSPICIONS:
        raise Malformed(f"a result has more than {_MAX_SUSPICIONS} suspicions")
    return replace(done, suspicions=tuple(_suspicion(each, line_count) for each in seen)) if seen else done


def read_fingerprint(value: Any) -> dict[str, str]:
    if type(value) is dict and all(_is_digest(*entry) for entry in value.items()):
        return value
    raise Malformed("a fingerprint is out of shape")


def _is_digest(name: object, digest: object) -> bool:
    is_name = type(name) is str and (name.isidentifier() or name in ("(files)", "(duckdb)"))
    return is_name and type(digest) is str and bool(_DIGEST.fullmatch(digest))


def _error(failure: list[Any]) -> ExecutionError:
    match failure:
        case [str(code), str(kind), str(message), str(traceback), int() | None as line] if code in _GUEST_CODES:
            name = kind if kind.isidentifier() and len(kind) <= 100 else "Exception"
            line = line if line is not None and 0 < line < 2**31 else None
            return ExecutionError(ErrorCode(code), name, _text(message), _text(traceback), line)
    raise Malformed("an error is out of shape")


def _suspicion(seen: Any, line_count: int) -> Suspicion:
    """The line reaches a model in private mode, so it can only be one that the code has."""
    match seen:
        case [str(kind), str(message), int() | None as line] if kind in SUSPICION_KINDS:
            line = line if type(line) is int and 0 < line <= line_count else None
            return Suspicion(kind, printable(clip(message, _MAX_SUSPICION_TEXT)), line)
    raise Malformed("a suspicion is out of shape")


def _text(text: str) -> str:
    """Clip the text and escape its lone surrogates, which UTF-8 cannot encode."""
    return clip(text, _MAX_TEXT).encode("utf-8", "backslashreplace").decode()


def _artifact(file: Any) -> Artifact:
    match file:
        case [str(name), bytes(data)] if len(name) <= 4096 and {"", ".", ".."}.isdisjoint(name.split("/")):
            name = _UNSAFE_IN_NAMES.sub("_", name)
            media_type, compression = _media_types().guess_type(name)
            return Artifact(name, media_type if media_type and not compression else "application/octet-stream", data)
    raise Malformed("an artifact is out of shape, or its name leads out of the folder")


@cache
def _media_types() -> mimetypes.MimeTypes:
    """Python's own table, which is the same on every machine."""
    table = mimetypes.MimeTypes()
    table.add_type("application/vnd.openxmlformats-officedocument.spreadsheetml.sheet", ".xlsx")
    table.add_type("application/vnd.apache.parquet", ".parquet")
    table.add_type("text/markdown", ".md")
    table.add_type("image/webp", ".webp")
    return table


class Printed:
    """Keeps the head and the tail of the output, and hands out its first `limit` characters as they come."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = ""
        self._tail = ""
        self._length = 0
        self._handed_out = 0
        self._in_stderr = False
        self._stdout: Printed | None = None  # Kept apart from the first write to standard error on.

    def add(self, data: bytes | bytearray) -> None:
        for piece in _STDERR_MARK.split(data):
            if piece in (STDERR_START, STDERR_END):
                self._in_stderr, self._stdout = piece == STDERR_START, self._stdout or copy.copy(self)
            elif piece:
                self._add_text(text := self._decoder.decode(piece))
                if self._stdout and not self._in_stderr:
                    self._stdout._add_text(text)

    def without_stderr(self) -> str | None:
        """None if nothing went to standard error."""
        return self._stdout.whole() if self._stdout else None

    def _add_text(self, text: str) -> None:
        self._length += len(text)
        room = self._limit - len(self._head)
        self._head += text[:room]
        self._tail += text[room:]
        if len(self._tail) > 2 * self._limit:
            self._tail = self._tail[-self._limit :]

    def take_new(self, *, whole_lines: bool) -> str:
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
