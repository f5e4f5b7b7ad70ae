"""A worker's side of a fork: check that a copy would be true, make it, and give it files of its own.

This runs in the code's process, so hostile code can subvert it. `supervisor` has what holds even then.
"""

from __future__ import annotations

import errno
import fcntl
import os
import random
import select
import signal
import stat
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

import codeagent_guest.fingerprint  # noqa: F401 (so that a template imports it, and no worker has to)
from codeagent_guest.artifacts import SCRATCH
from codeagent_guest.forks import Forks, Unforkable
from codeagent_guest.libraries import when_imported
from codeagent_guest.linux import kernel, threads
from codeagent_guest.linux.archive import Archive
from codeagent_guest.linux.confinement import MAX_DESCRIPTORS, OWN_MAPS, ResourceLimits
from codeagent_guest.linux.notices import Request

CHANNEL = 3

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK
_fork = os.fork


class OpenFile(NamedTuple):
    """A descriptor of the code's. A fork opens the file again, or it would share the position with its parent."""

    number: int
    path: str  # Relative for a file in the working folder.
    flags: int
    position: int
    status: os.stat_result

    def set_aside(self) -> None:
        if self._refers_to(self.status):
            _replace(self.number, os.open(os.devnull, os.O_RDONLY))

    def reopen(self) -> None:
        if self._refers_to(os.stat(os.devnull)):
            _replace(self.number, os.open(self.path, self.flags))
            os.lseek(self.number, self.position, os.SEEK_SET)

    def _refers_to(self, status: os.stat_result) -> bool:
        """The descriptor may have been closed since: matplotlib drops its fonts in a fork."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self.number), status)
        return False


class Luggage(NamedTuple):
    """What a fork needs when it gets its working folder."""

    archive: Archive
    open_files: list[OpenFile]
    folder: str
    directory: str  # The current one. Relative if it is in the working folder.


class WorkerForks(Forks):
    def __init__(self, confinement: ResourceLimits, native_output: int) -> None:
        self._confinement = confinement
        self._native_output = native_output
        self._own = {0, 1, 2, CHANNEL, native_output}
        self._luggage: Luggage | None = None
        self._maps = b""  # Slow to read, so kept from one fork to the next until code runs.

    def fork(self, ticket: int, folder: str) -> bool:
        if self._confinement.why_no_forks:
            raise Unforkable(self._confinement.why_no_forks)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            return self._fork(ticket, folder)
        except (Unforkable, OSError, MemoryError) as error:
            with suppress(OSError):
                _ask(Request.GIVE_UP)
            raise Unforkable(_reason(error)) from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def settle(self) -> str | None:
        self._maps = b""
        if (luggage := self._luggage) is None:
            return None
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            folder = self._take_folder()
            luggage.archive.unpack()
            luggage.archive.close()
            for file in luggage.open_files:
                file.reopen()
            os.chdir(luggage.directory)
        except OSError as error:
            raise Unforkable(f"The fork could not be given its files: {error}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        if folder != luggage.folder:
            use_scratch(os.path.join(folder, SCRATCH))
        self._luggage = None
        return folder

    def files(self, folder: str) -> Iterator[tuple[str, Iterable[bytes]]]:
        return self._luggage.archive.files() if self._luggage else super().files(folder)

    def _fork(self, ticket: int, folder: str) -> bool:
        with ExitStack() as in_parent:
            maps, self._maps = self._maps, b""
            if (luggage := self._luggage) is None:  # A fork that has run no code needs no new check or archive.
                maps = maps or read_maps()
                threads.check_before_fork(maps)
                _check_timers_and_mappings(maps, folder)
                archive = Archive(folder, lambda: _ask(Request.ARCHIVE))
                in_parent.callback(archive.close)
                luggage = Luggage(archive, self._open_files(archive), folder, _relative(os.getcwd(), folder))
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the forks.
            state = random.getstate()
            with warnings.catch_warnings(action="ignore"):  # Python warns of forking with threads.
                is_fork = _fork() == 0
            if is_fork:
                in_parent.pop_all()
                random.setstate(state)
                self._start(ticket, luggage)
            else:
                threads.check_after_fork(maps)
                self._maps = maps
            return is_fork

    def _start(self, ticket: int, luggage: Luggage) -> None:
        """Let go of all that is shared with the parent."""
        try:
            _replace(CHANNEL, _ask(Request.CHECK_IN, ticket))
            _replace(self._native_output, capture_output())
            for file in luggage.open_files:
                file.set_aside()
            os.chdir("/")
            self._luggage = luggage
        except BaseException:
            os._exit(1)

    def _take_folder(self) -> str:
        nest, work = divmod(_ask(Request.SETTLE), 2**16)
        os.fchdir(work)
        folder = os.getcwd()
        self._confinement.move(folder, f"/proc/self/fd/{nest}" if nest else None)
        for descriptor in filter(None, (work, nest)):
            os.close(descriptor)
        return folder

    def _open_files(self, archive: Archive) -> list[OpenFile]:
        poller = select.poll()
        for number in (numbers := set(range(MAX_DESCRIPTORS)) - self._own - {archive.descriptor}):
            poller.register(number, 0)
        closed = {number for number, events in poller.poll(0) if events & select.POLLNVAL}
        return [file for number in sorted(numbers - closed) if (file := _open_file(number, archive))]


def _open_file(number: int, archive: Archive) -> OpenFile | None:
    status, path = os.fstat(number), os.readlink(f"/proc/self/fd/{number}")
    if stat.S_ISCHR(status.st_mode):  # The null device and the random one have no state.
        return None
    if not stat.S_ISREG(status.st_mode):
        raise Unforkable("the code, or a library such as polars, has a pipe, socket, folder or event loop open")
    flags, name = fcntl.fcntl(number, fcntl.F_GETFL) & _KEPT_FLAGS, archive.name_of(status)
    if name is None and not (os.path.exists(path) and os.path.samestat(status, os.stat(path))):
        raise Unforkable("the code has a deleted or unnamed file open")
    # SQLite refuses to write to a file that is not the very one that it opened.
    if flags & os.O_RDWR and "sqlite3" in sys.modules:
        raise Unforkable(f"the code has {name} open for reading and writing, perhaps as a database")
    return OpenFile(number, name or path, flags, os.lseek(number, 0, os.SEEK_CUR), status)


def _check_timers_and_mappings(maps: bytes, folder: str) -> None:
    if any(signal.getitimer(timer)[0] for timer in _TIMERS):
        raise Unforkable("the code has set a timer")
    if os.fsencode(folder + "/") in maps:
        raise Unforkable("the code has mapped a file of its folder into memory")


def _relative(path: str, folder: str) -> str:
    return os.path.relpath(path, folder) if f"{path}/".startswith(f"{folder}/") else path


def _reason(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno == errno.E2BIG:
        return "it descends from too many forks that ran beside their parents, and Landlock has only 16 layers"
    return str(error) if isinstance(error, Unforkable) else f"copying it failed ({error or 'out of memory'})"


def _ask(request: Request, ticket: int = 0) -> int:
    return kernel.call("ioctl", -1, request, ticket)


def _replace(number: int, descriptor: int) -> None:
    os.dup2(descriptor, number)
    os.close(descriptor)


def capture_output() -> int:
    """Point descriptors 1 and 2 at a pipe, which drops what it cannot hold until the step ends. Returns its outlet."""
    reader, writer = os.pipe2(os.O_NONBLOCK)
    os.dup2(writer, 1)
    _replace(2, writer)
    return reader


def use_scratch(folder: str) -> None:
    os.environ.update(HOME=folder, TMPDIR=folder)
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = folder  # type: ignore[attr-defined]


def read_maps() -> bytes:
    with _open_maps(OWN_MAPS, "rb") as file:
        return bytes(file.read())


def _open_maps(path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    """As `open`, but a fork can read its own memory map too."""
    try:
        return open(path, mode, *args, **kwargs)
    except PermissionError:
        if path != OWN_MAPS:
            raise
        return open(_ask(Request.MAPS), mode, *args, **kwargs)


# scikit-learn finds the thread pools through this module, which reads the memory map.
when_imported("threadpoolctl", lambda module: setattr(module, "open", _open_maps))
