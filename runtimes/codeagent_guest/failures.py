"""An exception as the code's author should see it: their own lines, and nobody else's."""

from __future__ import annotations

import errno
import traceback
from typing import Any

from codeagent_guest.previews import shorten

_STEP = "<step "
_MAX_MESSAGE = 4000
_MAX_TRACEBACK = 12000


class ResultTooLarge(Exception):
    """What the code would send to the host is over the limit."""


def step_filename(number: int) -> str:
    return f"{_STEP}{number}>"


def describe_failure(error: BaseException, filename: str) -> list[Any]:
    """The code, type, message, traceback and line, as a DONE frame holds them."""
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == filename]
    line = lines[-1] if lines else error.lineno if isinstance(error, SyntaxError) else None
    report = traceback.TracebackException.from_exception(error, lookup_lines=False)
    _keep_own_frames(report)
    text = shorten("".join(report.format()), _MAX_TRACEBACK)
    name = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    message = shorten(str(report), _MAX_MESSAGE)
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
    """Libraries tend to report this as their being missing."""
    causes = (error, error.__cause__, error.__context__)
    return any(isinstance(cause, ImportError) and "failed to map segment" in str(cause) for cause in causes)


def _keep_own_frames(report: traceback.TracebackException) -> None:
    reports = [report]
    for current in reports:
        current.stack[:] = [frame for frame in current.stack if frame.filename.startswith(_STEP)]
        reports += filter(None, [current.__cause__, current.__context__, *(current.exceptions or ())])
