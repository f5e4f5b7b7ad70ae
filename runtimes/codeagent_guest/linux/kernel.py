"""Raw system calls, and what needs them: per-process settings, and Landlock's rules on which files may be opened."""

import ctypes
import fcntl
import os
import signal
import stat
import struct
import sys
from contextlib import suppress

assert sys.platform == "linux"


# What is made here, in the template, need not be made again in each worker.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_FUNCTIONS = {name: getattr(_libc, name) for name in ("capget", "capset", "ioctl", "madvise", "prctl", "syscall")}

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _P_PIDFD = 424, 434, 3  # Some builds of Python lack these.
_MADV_COLLAPSE, _HUGE_PAGE = 25, 2**21
_CAPABILITY_HEADER = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH = 1 << 1, 1 << 2

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_PATH_BENEATH = 1

_WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(1, 6))
_MAKE_DIR, _MAKE_REG, _MAKE_SYM, _REFER, _TRUNCATE = (1 << bit for bit in (7, 8, 12, 13, 14))
_FILE_RIGHTS = _WRITE_FILE | _READ_FILE | _TRUNCATE

READ = _READ_FILE | _READ_DIR
WRITE = READ | _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_REG | _MAKE_SYM | _REFER | _TRUNCATE


def call(function: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    """Call a C library function, with each integer as a full machine word."""
    result: int = _FUNCTIONS[function](*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def die_with_parent() -> None:
    call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def open_process(pid: int) -> int:
    """A pidfd: unlike a pid, it never comes to mean another process."""
    return call("syscall", _PIDFD_OPEN, pid, 0)


def kill_process(pidfd: int) -> None:
    with suppress(ProcessLookupError):
        call("syscall", _PIDFD_SEND_SIGNAL, pidfd, signal.SIGKILL, None, 0)


def reap_process(pidfd: int) -> None:
    with suppress(OSError):  # The process may be the child of another.
        os.waitid(_P_PIDFD, pidfd, os.WEXITED | os.WNOHANG)


def kill_group_on_close(group: int) -> tuple[int, int]:
    """A pipe whose closing, even by this process's death, makes the kernel kill a process group."""
    ends = os.pipe()
    for end in ends:  # Whichever end closes first, the other signals its owner.
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends


def forbid_tracing() -> None:
    """Closes this process's memory and descriptors to the other processes of its user."""
    call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def forbid_new_privileges() -> None:
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def drop_capabilities(*, keep_reading: bool) -> None:
    """`keep_reading` leaves root able to read other users' files, as far as Landlock allows."""
    kept = 0
    if keep_reading:
        held = ctypes.create_string_buffer(24)
        call("capget", _CAPABILITY_HEADER, held)
        effective = struct.unpack_from("I", held)[0]
        kept = effective & _CAP_DAC_READ_SEARCH or effective & _CAP_DAC_OVERRIDE
    call("capset", _CAPABILITY_HEADER, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def thread_count() -> int:
    return os.stat("/proc/self/task").st_nlink - 2


def use_huge_pages() -> None:
    """Put the heap in 2 MB pages (Linux 6.1 on), which speeds up a fork and its exit. A write still copies 4 KB."""
    with open("/proc/self/maps") as maps:
        regions = [line.split() for line in maps]
    for addresses, rights, _, _, inode, *_ in regions:
        if (rights, inode) == ("rw-p", "0"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                with suppress(OSError):
                    call("madvise", page, _HUGE_PAGE, _MADV_COLLAPSE)


class LandlockRuleset:
    """Denies everything that this kernel's Landlock can deny, but for what `allow` is told."""

    def __init__(self) -> None:
        abi = call("syscall", _CREATE_RULESET, None, 0, 1)  # Raises where the kernel has no Landlock.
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
        """Restricts the calling thread and the threads it starts later."""
        call("syscall", _RESTRICT_SELF, self._descriptor, 0)
        os.close(self._descriptor)
