"""A worker that no kernel confines: a process of its own, serving one sandbox on its standard input and output."""

from __future__ import annotations

import errno
import importlib
import os
import signal
import sys
import zoneinfo
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

import codeagent_guest
from codeagent_guest.link import Link
from codeagent_guest.restricted.dialect import RestrictedDialect
from codeagent_guest.session import GuestSession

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


class _Withheld(ModuleType):
    """Replaces the wire module that would build a library's values, where that library is not allowed."""

    @property
    def BUILDERS(self) -> NoReturn:
        raise TypeError("a table, array or image cannot enter an unconfined sandbox. Return plain lists and dicts.")


def main(settings: dict[str, Any]) -> None:
    """Writes one byte when it is ready. The current directory is the working folder."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C at the terminal is for the host to handle.
    sys.dont_write_bytecode = True
    for name in settings["withheld"]:
        sys.modules[name] = _Withheld(name)
    libraries = [*sys.path, *codeagent_guest.__path__, *zoneinfo.TZPATH]
    with open(os.dup(0), "rb") as reader, open(os.dup(1), "wb") as writer:
        for descriptor in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        for name in settings["trusted"]:  # Later, the audit hook might refuse what a library does as it loads.
            with suppress(Exception):
                importlib.import_module(name)
        session = GuestSession(Link(reader, writer), RestrictedDialect(*settings["trusted"]))
        _limit_resources(settings["memory_bytes"], settings["disk_bytes"])
        writer.write(b"!")
        writer.flush()
        session.serve(lambda shared: sys.addaudithook(Auditor(os.getcwd(), [*libraries, *shared])))
    os._exit(0)  # The code's finalizers do not get to run.


def _limit_resources(memory_bytes: int, disk_bytes: int) -> None:
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_FSIZE: disk_bytes, resource.RLIMIT_CORE: 0}
        with suppress(FileNotFoundError), open("/proc/self/statm") as sizes:  # Only Linux enforces this one.
            limits[resource.RLIMIT_AS] = int(sizes.read().split()[0]) * resource.getpagesize() + memory_bytes
        for name, value in limits.items():
            with suppress(ValueError):  # The limit is lower already.
                resource.setrlimit(name, (value, value))


class Auditor:
    """An audit hook that keeps file operations to the worker's folder and the shared paths.

    It also refuses every event that is not known to be harmless, such as starting a program or making a socket. It runs
    in the same interpreter as the code, so it holds only as long as the language policy does.
    """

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
            # `Path.copy` tries an ioctl first, and goes on to plain copying only after this error.
            number = errno.EOPNOTSUPP if event == "fcntl.ioctl" else errno.EPERM
            raise PermissionError(number, f"{event} is not allowed in this sandbox")


def _require_within(roots: tuple[str, ...], path: Any) -> None:
    """Any type but str itself could show this check one path and the system another."""
    if type(path) is not str or not _resolved(path).startswith(roots):
        raise PermissionError(errno.EACCES, "Outside the working folder, only shared paths can be used, to read", path)


def _resolved(path: str) -> str:
    return os.path.join(os.path.normcase(os.path.realpath(path)), "")
