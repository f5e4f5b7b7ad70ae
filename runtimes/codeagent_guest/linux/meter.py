"""What a worker on this machine is using, read from /proc. Resource limits cap neither threads nor total disk."""

from __future__ import annotations

import errno
import fcntl
import os
import select
import signal
import socket
import stat
import struct
import sys
import time
from contextlib import suppress

from codeagent_guest.resources import UNMEASURABLE, ResourceUsage, listed_bytes, nest_of

assert sys.platform == "linux"

BIRTH = struct.Struct("i")  # The first bytes on a fork's channel, from the supervisor: its pid, sent with a pidfd.

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_STATE, _PARENT, _GROUP, _USER_TIME, _SYSTEM_TIME, _THREADS, _EXIT_STATUS = 0, 1, 2, 11, 12, 17, 49
_IDLE_SECONDS = 0.5


class UsageMeter:
    """`folder` is in the template's root. For a fork it is a link, which appears when the fork first runs code."""

    def __init__(self, pid: int, folder: str) -> None:
        self._pid = pid
        self._folder = folder
        self._last: ResourceUsage | None = None
        self._next_measurement = 0.0
        self._main_thread_had_ended = False

    def read(self) -> ResourceUsage | None:
        if not (status := _status(self._pid)):
            return None
        threads = int(status[_THREADS])
        cpu_seconds = (int(status[_USER_TIME]) + int(status[_SYSTEM_TIME])) / _TICKS_PER_SECOND
        # Filling a disk takes processor time, so an idle worker's folder is measured less often.
        if self._last and self._last.cpu_seconds == cpu_seconds and time.monotonic() < self._next_measurement:
            return self._last._replace(threads=threads)
        self._next_measurement = time.monotonic() + _IDLE_SECONDS
        # Once the first thread has gone and left others running, /proc no longer shows the process's files.
        hidden = status[_STATE] == b"Z" and threads > 1 and self._main_thread_had_ended
        self._main_thread_had_ended = status[_STATE] == b"Z"
        self._last = ResourceUsage(threads, UNMEASURABLE if hidden else self._disk_bytes(), cpu_seconds)
        return self._last

    def _disk_bytes(self) -> int:
        total = listed_bytes(self._folder, nest_of(self._folder))
        try:
            return total + self._deleted_bytes()
        except OSError as error:  # Usually this means that the worker has just ended.
            return UNMEASURABLE if error.errno == errno.ENAMETOOLONG else total

    def _deleted_bytes(self) -> int:
        """A deleted file keeps its space while it is open or mapped. If only mapped, its size cannot be read."""
        mapped = self._deleted_mappings()
        sizes = {}
        for entry in list(os.scandir(f"/proc/{self._pid}/fd")):
            with suppress(FileNotFoundError):
                status = entry.stat()
                if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                    sizes[status.st_ino] = status.st_size
        if (hidden := mapped - sizes.keys()) and hidden & self._deleted_mappings():
            return UNMEASURABLE
        return sum(sizes.values())

    def _deleted_mappings(self) -> set[int]:
        with open(f"/proc/{self._pid}/maps", "rb") as file:
            maps = file.read()
        folder = os.fsencode(os.path.dirname(self._folder))
        lines = maps.splitlines() if folder in maps else []
        return {int(line.split()[4]) for line in lines if folder in line and line.endswith(b" (deleted)")}


def is_readable(descriptor: int | socket.socket, seconds: float = 0) -> bool:
    """Unlike `select.select`, this takes a descriptor over 1,023."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def exit_code(pid: int, pidfd: int | None = None) -> int:
    """Negative for a signal, and 0 if unknown. Once a process has been reaped, only Linux 6.15 and later can tell."""
    if status := _status(pid):
        return os.waitstatus_to_exitcode(int(status[_EXIT_STATUS]))
    if pidfd is not None:
        with suppress(OSError):
            details = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            return os.waitstatus_to_exitcode(struct.unpack("60xi", details)[0])
    return 0


def parent_and_group(pid: int) -> tuple[int, int] | None:
    return (int(status[_PARENT]), int(status[_GROUP])) if (status := _status(pid)) else None


def describe_exit(code: int) -> str:
    how = f"was stopped by signal {-code} ({signal.strsignal(-code)})" if code < 0 else "exited"
    return f"The sandbox's process {how}{f' with status {code}' if code > 0 else ''} before the code ended."


def _status(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb", 0) as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []
