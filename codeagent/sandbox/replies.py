"""A guest's frames as plain data. Nothing in them is trusted: whatever is out of shape raises `Malformed`."""

from __future__ import annotations

import mimetypes
import re
from collections.abc import Container
from functools import cache
from typing import Any

from codeagent.core.errors import ErrorCode
from codeagent.core.execution import Artifact, Execution, ExecutionError, HostCall
from codeagent.core.text import clip
from codeagent.sandbox.values import Malformed

_MAX_TEXT = 16_000
_GUEST_CODES = (ErrorCode.SANDBOX_EXECUTION_FAILED, ErrorCode.SANDBOX_OOM, ErrorCode.SANDBOX_LIMIT_EXCEEDED)
# Characters that steer a terminal, or that some file system reads as more than a name.
_UNSAFE_IN_NAMES = re.compile('[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\\\\:*?"<>|]')


def host_call(message: Any, offered: Container[str]) -> HostCall:
    match message:
        case [str(name), list(args), dict(kwargs)] if all(isinstance(key, str) for key in kwargs):
            if name not in offered:
                raise Malformed(f"it called {name[:80]!r}, which is not one of its symbols")
            return HostCall(name, tuple(args), kwargs)
    raise Malformed("a host call is out of shape")


def execution(message: Any, stdout: str) -> Execution:
    match message:
        case [value, bool(assigned), str(preview), list(files), None]:
            return Execution(value, stdout, _artifacts(files), None, assigned, clip(preview, _MAX_TEXT))
        case [None, False, "", list(files), list(failure)]:
            return Execution(None, stdout, _artifacts(files), _error(failure))
    raise Malformed("a result is out of shape")


def _error(failure: list[Any]) -> ExecutionError:
    match failure:
        case [str(code), str(kind), str(message), str(traceback), int() | None as line] if code in _GUEST_CODES:
            name = kind if kind.isidentifier() and len(kind) <= 100 else "Exception"
            line = line if line is not None and 0 < line < 2**31 else None
            return ExecutionError(ErrorCode(code), name, _text(message), _text(traceback), line)
    raise Malformed("an error is out of shape")


def _text(text: str) -> str:
    """Lone surrogates would break whoever encodes this next."""
    return clip(text, _MAX_TEXT).encode("utf-8", "backslashreplace").decode()


def _artifacts(files: list[Any]) -> tuple[Artifact, ...]:
    return tuple(map(_artifact, files))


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
