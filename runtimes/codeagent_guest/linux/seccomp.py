"""A seccomp filter that allows a list of system calls and fails every other with EPERM."""

import ctypes
import errno
import fcntl
import mmap
import os
import socket
import struct
import sys
import termios

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

from codeagent_guest.linux.kernel import call
from codeagent_guest.linux.syscalls import GUARDED, HARMLESS

# For each machine: its column in the tables of numbers, and its audit identifier.
ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_KILL, _FAIL, _ALLOW = 0x80000000, 0x00050000, 0x7FFF0000
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2
_OWN_PID = 0x7EADBEEF  # Replaced when the filter is installed.
_THREAD = 0x10D00  # CLONE_VM, CLONE_FILES, CLONE_SIGHAND and CLONE_THREAD
_NAMESPACES = 0x7E020000

Instruction = tuple[int, int, int, int]
Program = list[Instruction]


def _verdict(action: int) -> Program:
    return [(_RETURN, 0, 0, action)]


_ALLOWED, _DENIED = _verdict(_ALLOW), _verdict(_FAIL | errno.EPERM)


def _when(
    argument: int, values: list[int], then: Program = _ALLOWED, otherwise: Program = _DENIED, mask: int = 0
) -> Program:
    """Branch on the low 32 bits of an argument, which is all that the kernel reads of those tested here."""
    load = [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument), *([(_AND, 0, 0, mask)] if mask else [])]
    tests = [(_IF_EQUAL, len(values) - 1 - at + len(otherwise), 0, value) for at, value in enumerate(values)]
    return [*load, *tests, *otherwise, *then]


def _rules() -> dict[str, Program]:
    # Before Landlock's third version, opening for reading with O_TRUNC empties any file that can be read.
    truncating = [os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | os.O_ACCMODE]
    # Not F_SETOWN, which signals other processes, nor leases and pipe sizes.
    controls = [fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL]
    locks = [fcntl.F_GETLK, fcntl.F_SETLK, fcntl.F_SETLKW]
    requests = [termios.FIONBIO, termios.FIONREAD, termios.FIOCLEX, termios.FIONCLEX]
    shared_anonymous = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
    return {
        "open": _when(1, truncating, _DENIED, _ALLOWED, mask=os.O_TRUNC | os.O_ACCMODE),
        "openat": _when(2, truncating, _DENIED, _ALLOWED, mask=os.O_TRUNC | os.O_ACCMODE),
        # A folder that its owner cannot list would hide files from the disk limit.
        "mkdir": _when(1, [0o700], mask=0o700),
        "mkdirat": _when(2, [0o700], mask=0o700),
        "umask": _when(0, [0], mask=0o700),
        # Shared anonymous memory stays allocated while one page of it is mapped, out of the memory limit's sight.
        "mmap": _when(3, [shared_anonymous], _verdict(_FAIL | errno.ENOMEM), _ALLOWED, mask=shared_anonymous),
        "clone": _when(0, [_THREAD], mask=_THREAD | _NAMESPACES),
        "kill": _when(0, [_OWN_PID]),
        "tgkill": _when(0, [_OWN_PID]),
        "prlimit64": _when(0, [0]),
        # A datagram socket could send to any address, even as one of a pair.
        "socketpair": _when(0, [socket.AF_UNIX], _when(1, [socket.SOCK_STREAM], mask=0xF)),
        "fcntl": _when(1, controls + locks),
        "ioctl": _when(1, requests, otherwise=_verdict(_FAIL | errno.ENOTTY)),
        # Their arguments are out of a filter's sight. On ENOSYS, the C library falls back to the older call.
        **dict.fromkeys(["clone3", "openat2"], _verdict(_FAIL | errno.ENOSYS)),
        **dict.fromkeys(["listxattr", "llistxattr", "flistxattr"], _verdict(_FAIL | errno.ENOTSUP)),
    }


def _search(spans: list[tuple[int, Program]]) -> Program:
    """A binary search for the span that holds the call's number. The kernel installs a shallow filter faster."""
    if len(spans) == 1:
        return spans[0][1]
    middle = len(spans) // 2
    lower = _search(spans[:middle])
    return [(_IF_AT_LEAST, len(lower), 0, spans[middle][0]), *lower, *_search(spans[middle:])]


def build_filter(machine: str) -> bytes:
    column, audit_identifier = ARCHITECTURES[machine]
    rules = {numbers[column]: _ALLOWED for numbers in HARMLESS.values()}
    rules |= {GUARDED[name][column]: rule for name, rule in _rules().items()}
    spans: list[tuple[int, Program]] = []
    for number in range(512):  # The last span is a denial, and takes in every higher number, x32's too.
        rule = rules.get(number, _DENIED)
        if not spans or spans[-1][1] != rule:
            spans.append((number, rule))
    check = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, audit_identifier), *_verdict(_KILL)]
    return b"".join(struct.pack("HBBI", *step) for step in [*check, (_LOAD, 0, 0, _NUMBER), *_search(spans)])


def install(program: bytes) -> None:
    program = program.replace(struct.pack("I", _OWN_PID), struct.pack("I", os.getpid()))
    buffer = ctypes.create_string_buffer(program)
    call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, struct.pack("HP", len(program) // 8, ctypes.addressof(buffer)), 0, 0)
