"""Bounded text for what a step ends with: a preview of any value, or an exception with only the code's own frames."""

from __future__ import annotations

import errno
import reprlib
import traceback
from collections.abc import Sequence
from itertools import islice
from typing import Any

from codeagent_guest.advice import advice_on

_MAX_PREVIEW = 4000

_STEP = "<step "
_MAX_MESSAGE = 4000
_MAX_TRACEBACK = 12000


class _Bounded(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 4
        self.maxlist = self.maxtuple = self.maxset = self.maxfrozenset = self.maxdeque = self.maxdict = 100
        self.maxstring = self.maxother = self.maxlong = _MAX_PREVIEW
        self._items_left = 2000

    def repr1(self, x: Any, level: int) -> str:
        self._items_left -= 1
        return super().repr1(x, level) if self._items_left > 0 else "..."

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        """In the dict's own order, which reprlib would sort."""
        pairs = islice(x.items(), self.maxdict if level > 0 else 0)
        shown = [f"{self.repr1(key, level - 1)}: {self.repr1(item, level - 1)}" for key, item in pairs]
        return "{" + ", ".join(shown + ["..."] * (len(shown) < len(x))) + "}"

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() < 10_000 else f"<an integer of {x.bit_length():,} bits>"


def preview(value: Any) -> str:
    return shorten(_Bounded().repr(value), _MAX_PREVIEW)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


class ResultTooLarge(Exception):
    """What the code would send to the host is over the limit."""


class CodeError(Exception):
    """A failure of code in another language than Python. A frame is a step's name, a line's number and that line."""

    def __init__(
        self, kind: str, message: str, frames: Sequence[tuple[str, int, str]] = (), line: int | None = None
    ) -> None:
        message = shorten(message, _MAX_MESSAGE)
        places = "".join(f"  at {name}, line {number}: {source.strip()}\n" for name, number, source in frames)
        self.details = [kind, message, shorten(f"{kind}: {message}\n{places}", _MAX_TRACEBACK), line]


def step_filename(number: int) -> str:
    return f"{_STEP}{number}>"


def describe_failure(error: BaseException, filename: str) -> list[Any]:
    """The code, type, message, traceback and line, as a DONE frame holds them."""
    if isinstance(error, CodeError):
        return [_code(error), *error.details]
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == filename]
    line = lines[-1] if lines else error.lineno if isinstance(error, SyntaxError) else None
    report = traceback.TracebackException.from_exception(error, lookup_lines=False)
    _keep_own_frames(report)
    text = shorten("".join(report.format()), _MAX_TRACEBACK)
    name = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    message = shorten(str(report), _MAX_MESSAGE)
    if (advice := advice_on(error)) and advice not in message:
        message, text = f"{message.rstrip()}\n{advice}", f"{text}{advice}\n"
    if isinstance(error, SystemExit) and not isinstance(error.code, int):
        message += "\n"  # As Python prints it. This tells the text "3" from the status 3.
    return [_code(error), name, message, text, line]


def _code(error: BaseException) -> str:
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or number == errno.ENOMEM or _library_did_not_fit(error):
        return "SANDBOX_OOM"
    if isinstance(error, ResultTooLarge) or number in (errno.EFBIG, errno.ENOSPC):
        return "SANDBOX_LIMIT_EXCEEDED"
    return "SANDBOX_EXECUTION_FAILED"


def _library_did_not_fit(error: BaseException) -> bool:
    """A shared library that does not fit in memory fails with ImportError, not MemoryError."""
    causes = (error, error.__cause__, error.__context__)
    return any(isinstance(cause, ImportError) and "failed to map segment" in str(cause) for cause in causes)


def _keep_own_frames(report: traceback.TracebackException) -> None:
    reports = [report]
    for current in reports:
        current.stack[:] = [frame for frame in current.stack if frame.filename.startswith(_STEP)]
        reports += filter(None, [current.__cause__, current.__context__, *(current.exceptions or ())])
