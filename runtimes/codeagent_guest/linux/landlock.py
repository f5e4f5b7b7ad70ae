"""Landlock: which files a process may open."""

import os
import stat
import struct
import sys
from contextlib import suppress

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

from codeagent_guest.linux.kernel import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_PATH_BENEATH = 1

_WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(1, 6))
_MAKE_DIR, _MAKE_REG, _MAKE_SYM, _REFER, _TRUNCATE = (1 << bit for bit in (7, 8, 12, 13, 14))
_FILE_RIGHTS = _WRITE_FILE | _READ_FILE | _TRUNCATE

READ = _READ_FILE | _READ_DIR
WRITE = READ | _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_REG | _MAKE_SYM | _REFER | _TRUNCATE


def abi_version() -> int:
    """Raises `OSError` where the kernel has no Landlock."""
    return call("syscall", _CREATE_RULESET, None, 0, 1)


class Ruleset:
    """Denies everything that this kernel's Landlock can deny, but for what `allow` is told."""

    def __init__(self) -> None:
        abi = abi_version()
        self._handled = (1 << {1: 13, 2: 14, 3: 15, 4: 15}.get(abi, 16)) - 1
        tcp, signals_and_abstract_sockets = 3 if abi >= 4 else 0, 3 if abi >= 6 else 0
        attributes = struct.pack("QQQ", self._handled, tcp, signals_and_abstract_sockets)
        self._descriptor = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)

    def allow(self, path: str, rights: int) -> None:
        """A path that is missing, or out of this user's reach, needs no rule."""
        with suppress(FileNotFoundError, PermissionError, NotADirectoryError):
            target = os.open(path, os.O_PATH)
            try:
                rights &= self._handled if stat.S_ISDIR(os.fstat(target).st_mode) else self._handled & _FILE_RIGHTS
                call("syscall", _ADD_RULE, self._descriptor, _PATH_BENEATH, struct.pack("=Qi", rights, target), 0)
            finally:
                os.close(target)

    def enforce(self) -> None:
        """Binds the calling thread and the threads it starts later."""
        call("syscall", _RESTRICT_SELF, self._descriptor, 0)
        os.close(self._descriptor)
