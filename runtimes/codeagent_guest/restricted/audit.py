"""Keeps an unconfined worker's file operations to its own folder and the shared paths, by Python's audit events.

It also refuses every event that is not known to be harmless, such as starting a program or making a socket. It runs
in the same interpreter as the code, so it holds only as long as the language policy does.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from typing import Any

_HARMLESS_FAMILIES = ("builtins.", "object.", "pathlib.", "glob.", "time.", "array.", "_thread.", "tempfile.")
_HARMLESS_EVENTS = """
    code.__new__ compile exec function.__new__ gc.get_objects import marshal.loads os.putenv os.unsetenv os.walk
    sys._getframe sys._getframemodulename
    sys.excepthook sys.unraisablehook
"""
_HARMLESS = frozenset(_HARMLESS_EVENTS.split())
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_LISTING = ("os.listdir", "os.scandir")
_PATHS_CHANGED = {"os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "os.utime": 1, "os.rename": 2}


class Auditor:
    def __init__(self, folder: str, readable: Iterable[str]) -> None:
        self._writable = (_resolved(folder),)
        self._readable = (*self._writable, *map(_resolved, readable))

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _HARMLESS or event.startswith(_HARMLESS_FAMILIES):
            return
        if event == "open":
            _require_within(self._writable if arguments[2] & _WRITING_FLAGS else self._readable, arguments[0])
        elif event in _LISTING:
            _require_within(self._readable, "." if arguments[0] is None else arguments[0])
        elif event in _PATHS_CHANGED:
            count = _PATHS_CHANGED[event]
            for path, folder_descriptor in zip(arguments[:count], arguments[-count:], strict=True):
                _require_within(self._writable, path if folder_descriptor == -1 else folder_descriptor)
                _require_within(self._writable, os.path.dirname(os.path.abspath(path)))
        else:
            raise PermissionError(errno.EPERM, f"{event} is not allowed in this sandbox")


def _require_within(roots: tuple[str, ...], path: Any) -> None:
    """Any type but str itself could show this check one path and the system another."""
    if type(path) is not str or not _resolved(path).startswith(roots):
        raise PermissionError(errno.EACCES, "Outside the working folder, only shared paths can be used, to read", path)


def _resolved(path: str) -> str:
    return os.path.join(os.path.normcase(os.path.realpath(path)), "")
