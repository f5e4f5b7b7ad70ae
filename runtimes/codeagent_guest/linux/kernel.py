"""Raw system calls, and the per-process settings that need them."""

import ctypes
import os
import signal
import struct
import sys
from contextlib import suppress

assert sys.platform == "linux"

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_NO_NEW_PRIVS = 38
_MADV_COLLAPSE, _HUGE_PAGE = 25, 2**21
_CAPABILITY_VERSION = 0x20080522
_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH = 1 << 1, 1 << 2


def call(function: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    """Call a C library function, with each integer as a full machine word."""
    result: int = getattr(_libc, function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def die_with_parent() -> None:
    call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def forbid_tracing() -> None:
    """Closes this process's memory and descriptors to the other processes of its user."""
    call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def forbid_new_privileges() -> None:
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def drop_capabilities(*, keep_reading: bool) -> None:
    """`keep_reading` leaves root able to read other users' files, as far as Landlock allows."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    kept = 0
    if keep_reading:
        held = ctypes.create_string_buffer(24)
        call("capget", header, held)
        effective = struct.unpack_from("I", held)[0]
        kept = effective & _CAP_DAC_READ_SEARCH or effective & _CAP_DAC_OVERRIDE
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def thread_count() -> int:
    return os.stat("/proc/self/task").st_nlink - 2


def use_huge_pages() -> None:
    """From Linux 6.1 on. A fork and its exit then handle the heap 2 MB at a time. A write still copies 4 KB."""
    with open("/proc/self/maps") as maps:
        regions = [line.split() for line in maps]
    for addresses, rights, _, _, inode, *_ in regions:
        if (rights, inode) == ("rw-p", "0"):
            start, end = (int(address, 16) for address in addresses.split("-"))
            for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                with suppress(OSError):
                    call("madvise", page, _HUGE_PAGE, _MADV_COLLAPSE)
