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
from codeagent_guest.linux.notices import Request

# For each machine: its column in the tables of numbers, and its audit identifier.
ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

# The descriptor on which a worker sends its listener to the supervisor. It is the first number over the worker's
# limit, so once it is closed, no code can have it, and `sendmsg` is as good as denied.
HANDOVER = 256

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_KILL, _FAIL, _NOTIFY, _ALLOW = 0x80000000, 0x00050000, 0x7FC00000, 0x7FFF0000
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2
_SECCOMP, _SET_MODE_FILTER, _NEW_LISTENER = (317, 277), 1, 8
_OWN_PID = 0x7EADBEEF  # Replaced when the filter is installed.
_THREAD = 0x10D00  # CLONE_VM, CLONE_FILES, CLONE_SIGHAND and CLONE_THREAD
_NAMESPACES = 0x7E020000
_FICLONE = 0x40049409

Instruction = tuple[int, int, int, int]
Instructions = list[Instruction]

# System call numbers, as (x86-64, aarch64). `None` means that the architecture has no such call.
# The harmless ones act only on the process itself, on its descriptors, or on paths that Landlock checks.
HARMLESS: dict[str, tuple[int, int | None]] = {
    "read": (0, 63),
    "write": (1, 64),
    "readv": (19, 65),
    "writev": (20, 66),
    "pread64": (17, 67),
    "pwrite64": (18, 68),
    "lseek": (8, 62),
    "close": (3, 57),
    "close_range": (436, 436),
    "dup": (32, 23),
    "dup2": (33, None),
    "dup3": (292, 24),
    "pipe": (22, None),
    "pipe2": (293, 59),
    "sendfile": (40, 71),
    "fsync": (74, 82),
    "fdatasync": (75, 83),
    "ftruncate": (77, 46),
    "flock": (73, 32),
    "fadvise64": (221, 223),
    "stat": (4, None),
    "lstat": (6, None),
    "fstat": (5, 80),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "statfs": (137, 43),
    "fstatfs": (138, 44),
    "access": (21, None),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "getdents": (78, None),
    "getdents64": (217, 61),
    "getcwd": (79, 17),
    "chdir": (80, 49),
    "fchdir": (81, 50),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rmdir": (84, None),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "munmap": (11, 215),
    "mremap": (25, 216),
    "mprotect": (10, 226),
    "madvise": (28, 233),
    "msync": (26, 227),
    "brk": (12, 214),
    "membarrier": (324, 283),
    "futex": (202, 98),
    "set_robust_list": (273, 99),
    "set_tid_address": (218, 96),
    "rseq": (334, 293),
    "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123),
    "getcpu": (309, 168),
    "exit": (60, 93),
    "exit_group": (231, 94),
    "restart_syscall": (219, 128),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "rt_sigpending": (127, 136),
    "rt_sigsuspend": (130, 133),
    "rt_sigtimedwait": (128, 137),
    "sigaltstack": (131, 132),
    "alarm": (37, None),
    "setitimer": (38, 103),
    "getitimer": (36, 102),
    "pause": (34, None),
    "poll": (7, None),
    "ppoll": (271, 73),
    "select": (23, None),
    "pselect6": (270, 72),
    "epoll_create1": (291, 20),
    "epoll_ctl": (233, 21),
    "epoll_wait": (232, None),
    "epoll_pwait": (281, 22),
    "eventfd2": (290, 19),
    "sendto": (44, 206),
    "recvfrom": (45, 207),
    "shutdown": (48, 210),
    "getsockname": (51, 204),
    "getpeername": (52, 205),
    "getsockopt": (55, 209),
    "clock_gettime": (228, 113),
    "clock_getres": (229, 114),
    "clock_nanosleep": (230, 115),
    "nanosleep": (35, 101),
    "gettimeofday": (96, 169),
    "time": (201, None),
    "times": (100, 153),
    "getrusage": (98, 165),
    "getrlimit": (97, 163),
    "getrandom": (318, 278),
    "uname": (63, 160),
    "sysinfo": (99, 179),
    "getpid": (39, 172),
    "getppid": (110, 173),
    "gettid": (186, 178),
    "getuid": (102, 174),
    "geteuid": (107, 175),
    "getgid": (104, 176),
    "getegid": (108, 177),
    "getgroups": (115, 158),
    "capget": (125, 90),
    "capset": (126, 91),
    "landlock_create_ruleset": (444, 444),
    "landlock_add_rule": (445, 445),
    "landlock_restrict_self": (446, 446),
}

# The filter has a rule of its own for each of these.
GUARDED: dict[str, tuple[int, int | None]] = {
    "mmap": (9, 222),
    "open": (2, None),
    "openat": (257, 56),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "umask": (95, 166),
    "clone": (56, 220),
    "fork": (57, None),
    "sendmsg": (46, 211),
    "kill": (62, 129),
    "tgkill": (234, 131),
    "prlimit64": (302, 261),
    "socketpair": (53, 199),
    "fcntl": (72, 25),
    "ioctl": (16, 29),
    "copy_file_range": (326, 285),
    "clone3": (435, 435),
    "openat2": (437, 437),
    "listxattr": (194, 11),
    "llistxattr": (195, 12),
    "flistxattr": (196, 13),
}


def _verdict(action: int) -> Instructions:
    return [(_RETURN, 0, 0, action)]


_ALLOWED, _DENIED = _verdict(_ALLOW), _verdict(_FAIL | errno.EPERM)


def _when(
    argument: int, values: list[int], then: Instructions = _ALLOWED, otherwise: Instructions = _DENIED, mask: int = 0
) -> Instructions:
    """Branch on the low 32 bits of an argument, which is all that the kernel reads of those tested here."""
    load = [(_LOAD, 0, 0, _ARGUMENTS + 8 * argument), *([(_AND, 0, 0, mask)] if mask else [])]
    tests = [(_IF_EQUAL, len(values) - 1 - at + len(otherwise), 0, value) for at, value in enumerate(values)]
    return [*load, *tests, *otherwise, *then]


def _rules(supervised: bool) -> dict[str, Instructions]:
    # Before Landlock's third version, opening for reading with O_TRUNC empties any file that can be read.
    truncating = [os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | os.O_ACCMODE]
    # Not F_SETOWN, which signals other processes, nor leases and pipe sizes.
    controls = [fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL]
    locks = [fcntl.F_GETLK, fcntl.F_SETLK, fcntl.F_SETLKW]
    requests = [termios.FIONBIO, termios.FIONREAD, termios.FIOCLEX, termios.FIONCLEX]
    shared_anonymous = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
    ask = _verdict(_NOTIFY) if supervised else _DENIED
    # A fork inherits the filter, so there only the supervisor can tell which pid is the caller's own.
    own_process = ask if supervised else _when(0, [_OWN_PID])
    unsupported = _verdict(_FAIL | errno.ENOTSUP)
    no_such_request = _when(1, [_FICLONE], unsupported, _verdict(_FAIL | errno.ENOTTY))
    return {
        "open": _when(1, truncating, _DENIED, _ALLOWED, mask=os.O_TRUNC | os.O_ACCMODE),
        "openat": _when(2, truncating, _DENIED, _ALLOWED, mask=os.O_TRUNC | os.O_ACCMODE),
        # A folder that its owner cannot list would hide files from the disk limit.
        "mkdir": _when(1, [0o700], mask=0o700),
        "mkdirat": _when(2, [0o700], mask=0o700),
        "umask": _when(0, [0], mask=0o700),
        # Shared anonymous memory stays allocated while one page of it is mapped, and escapes the memory limit.
        "mmap": _when(3, [shared_anonymous], _verdict(_FAIL | errno.ENOMEM), _ALLOWED, mask=shared_anonymous),
        "clone": _when(0, [_THREAD], otherwise=ask, mask=_THREAD | _NAMESPACES),
        "fork": ask,
        "kill": own_process,
        "tgkill": own_process,
        "sendmsg": _when(0, [HANDOVER]),
        "prlimit64": _when(0, [0]),
        # A datagram socket could send to any address, even as one of a pair.
        "socketpair": _when(0, [socket.AF_UNIX], _when(1, [socket.SOCK_STREAM], mask=0xF)),
        "fcntl": _when(1, controls + locks),
        "ioctl": _when(1, requests, otherwise=_when(1, list(Request), ask, no_such_request)),
        # `Path.copy` falls back to plain copying only on these errors, from FICLONE and from this call.
        "copy_file_range": _verdict(_FAIL | errno.EXDEV),
        # A filter cannot read these calls' arguments. On ENOSYS, the C library falls back to the older call.
        **dict.fromkeys(["clone3", "openat2"], _verdict(_FAIL | errno.ENOSYS)),
        **dict.fromkeys(["listxattr", "llistxattr", "flistxattr"], unsupported),
    }


def _search(spans: list[tuple[int, Instructions]]) -> Instructions:
    """A binary search for the span that holds the call's number. The kernel installs a shallow filter faster."""
    if len(spans) == 1:
        return spans[0][1]
    middle = len(spans) // 2
    lower = _search(spans[:middle])
    return [(_IF_AT_LEAST, len(lower), 0, spans[middle][0]), *lower, *_search(spans[middle:])]


def build_filter(machine: str, *, supervised: bool = True) -> bytes:
    column, audit_identifier = ARCHITECTURES[machine]
    rules = {numbers[column]: _ALLOWED for numbers in HARMLESS.values()}
    rules |= {GUARDED[name][column]: rule for name, rule in _rules(supervised).items()}
    spans: list[tuple[int, Instructions]] = []
    for number in range(512):  # The last span is a denial, and takes in every higher number, x32's too.
        rule = rules.get(number, _DENIED)
        if not spans or spans[-1][1] != rule:
            spans.append((number, rule))
    check = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, audit_identifier), *_verdict(_KILL)]
    return b"".join(struct.pack("HBBI", *step) for step in [*check, (_LOAD, 0, 0, _NUMBER), *_search(spans)])


def supervised_calls() -> dict[int | None, str]:
    """The names of the calls that a supervisor can be asked about, by their numbers on this machine."""
    column, _ = ARCHITECTURES.get(os.uname().machine, (0, 0))
    return {numbers[column]: name for name, numbers in GUARDED.items()}


class Filter:
    """Built in the template, and installed in each worker."""

    def __init__(self, machine: str) -> None:
        self._machine = machine
        self._program = ctypes.create_string_buffer(build_filter(machine))

    def install(self) -> bool:
        """Whether it has a supervisor. A process can have only one listener, and some container managers take it."""
        number = _SECCOMP[ARCHITECTURES[self._machine][0]]
        handover = socket.SocketType(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, HANDOVER)
        try:
            listener = call("syscall", number, _SET_MODE_FILTER, _NEW_LISTENER, _pointer_to(self._program))
        except OSError:
            self._install_unsupervised()
            return False
        else:
            socket.send_fds(handover, [b"%d" % os.getpid()], [listener])  # type: ignore[arg-type]
            os.close(listener)
            return True
        finally:
            handover.close()

    def _install_unsupervised(self) -> None:
        program = build_filter(self._machine, supervised=False)
        buffer = ctypes.create_string_buffer(program.replace(struct.pack("I", _OWN_PID), struct.pack("I", os.getpid())))
        call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, _pointer_to(buffer), 0, 0)


def _pointer_to(program: ctypes.Array[ctypes.c_char]) -> bytes:
    return struct.pack("HP", len(program) // 8, ctypes.addressof(program))
