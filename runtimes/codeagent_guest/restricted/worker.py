"""A worker that no kernel confines: a process of its own, serving one sandbox on its standard input and output."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import zoneinfo
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

import codeagent_guest
from codeagent_guest.link import Link
from codeagent_guest.restricted.audit import Auditor
from codeagent_guest.restricted.dialect import RestrictedDialect
from codeagent_guest.session import Session
from codeagent_guest.warming import ENVIRONMENT


class _Withheld(ModuleType):
    """Stands for the module that would build a library's values."""

    @property
    def BUILDERS(self) -> NoReturn:
        raise TypeError("a table, array or image cannot enter an unconfined sandbox. Return plain lists and dicts.")


def main(settings: dict[str, Any]) -> None:
    """Writes one byte when it is ready. The current directory is the working folder."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C at the terminal is for the host to handle.
    sys.dont_write_bytecode = True
    os.environ.update(ENVIRONMENT)
    for name in settings["withheld"]:
        sys.modules[name] = _Withheld(name)
    libraries = [*sys.path, *codeagent_guest.__path__, *zoneinfo.TZPATH]
    with open(os.dup(0), "rb") as reader, open(os.dup(1), "wb") as writer:
        for descriptor in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        for name in settings["trusted"]:  # Later, the audit hook might refuse what a library does as it loads.
            with suppress(Exception):
                importlib.import_module(name)
        session = Session(Link(reader, writer), RestrictedDialect(*settings["trusted"]))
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
