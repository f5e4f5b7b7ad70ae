"""The template: a clean process that imports libraries once and forks a worker for each sandbox.

It talks to the host on a packet socket, its standard input, and never sees a sandbox's code or data. It first says
`ready` or why it cannot serve, and then loads its libraries. To `fork` it replies with a worker's pid and socket, or
with why there is none. It reaps a worker only after `release PID`, so until then the host can kill by that pid. When
the socket closes, it kills and removes everything.
"""

from __future__ import annotations

import fcntl
import gc
import os
import pkgutil
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any, BinaryIO, NoReturn

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

from codeagent_guest.artifacts import SCRATCH
from codeagent_guest.executor import PythonDialect
from codeagent_guest.libraries import reseed_after_fork
from codeagent_guest.link import Link
from codeagent_guest.linux import kernel
from codeagent_guest.linux.confinement import Confinement, ResourceLimits
from codeagent_guest.resources import remove_folder
from codeagent_guest.session import GuestSession
from codeagent_guest.warming import rehearse, warm

_REAP_SECONDS = 0.005

_CHANNEL = 3


class TemplateServer:
    """Forks confined workers, and clears up after them."""

    def __init__(self, settings: dict[str, Any], dialect: PythonDialect) -> None:
        """Raises `OSError` unless confinement is proved to work."""
        self._root: str = settings["root"]
        self._dialect = dialect
        self._workers: set[int] = set()
        self.dying: set[int] = set()
        # systemd's sweeper of old temporary files spares a locked folder.
        fcntl.flock(os.open(self._root, os.O_RDONLY), fcntl.LOCK_SH)
        scratch = os.path.join(self._root, SCRATCH)
        os.mkdir(scratch)
        os.chdir(scratch)
        _use_scratch(scratch)
        kind = ResourceLimits if settings.get("alone_in_container") else Confinement
        self._confinement = kind(settings["memory_bytes"], settings["disk_bytes"])
        self._confinement.prove(self._root)

    def load(self, groups: list[str]) -> None:
        gc.disable()  # Imports make little garbage, so collecting would only cost time.
        warm(groups)
        for _ in range(10):  # Enough for the interpreter to specialise its code, which writes to it.
            rehearse(self._dialect)
        self._confinement.count_memory_from_here()
        gc.freeze()  # A collection in a fork would otherwise copy every page.
        gc.enable()
        kernel.use_huge_pages()

    def fork(self) -> tuple[int, socket.socket]:
        _wait_for_one_thread()
        ours, theirs = socket.socketpair()
        template_pid = os.getpid()
        with theirs:
            if (pid := os.fork()) == 0:
                _run_worker(theirs.fileno(), self._root, template_pid, self._confinement, self._dialect)
        self._workers.add(pid)
        return pid, ours

    def release(self, pid: int) -> None:
        self._workers.remove(pid)
        os.kill(pid, signal.SIGKILL)
        self.dying.add(pid)

    def reap(self, flags: int = os.WNOHANG) -> None:
        for pid in [pid for pid in self.dying if os.waitpid(pid, flags)[0]]:
            self.dying.remove(pid)
            remove_folder(os.path.join(self._root, str(pid)))

    def close(self) -> None:
        for pid in list(self._workers):
            self.release(pid)
        self.reap(0)


def _wait_for_one_thread() -> None:
    """A fork inherits the locks of other threads, but not the threads that would release them."""
    deadline = time.monotonic() + 5
    while kernel.thread_count() > 1:
        if time.monotonic() > deadline:
            raise OSError("a library has started a thread, so forking is unsafe")
        time.sleep(0.005)


def main(settings: dict[str, Any]) -> None:
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the host ignores this signal, that is inherited.
    os.umask(0o077)
    try:
        dialect, *arguments = settings["dialect"].split()
        template = TemplateServer(settings, pkgutil.resolve_name(dialect)(*arguments))
    except Exception as error:
        control.send(f"{error}".encode()[:1000] or repr(error).encode())
    else:
        with suppress(ConnectionError):
            _serve(control, template, settings["warm"])
    finally:
        remove_folder(settings["root"])
    os._exit(0)  # The host is waiting, and unloading the libraries is slow.


def _serve(control: socket.socket, template: TemplateServer, groups: list[str]) -> None:
    try:
        control.send(b"ready")
        template.load(groups)
        while True:
            if not template.dying or select.select([control], [], [], _REAP_SECONDS)[0]:
                match control.recv(64).split():
                    case [b"fork"]:
                        _hand_over_worker(control, template)
                    case [b"release", pid]:
                        template.release(int(pid))
                    case _:
                        return
            template.reap()
    finally:
        template.close()


def _hand_over_worker(control: socket.socket, template: TemplateServer) -> None:
    try:
        pid, channel = template.fork()
    except OSError as error:  # The machine is out of processes or memory. Running sandboxes should go on.
        control.send(str(error).encode())
        return
    with channel:
        socket.send_fds(control, [b"%d" % pid], [channel.fileno()])


def _run_worker(
    channel: int, root: str, template_pid: int, confinement: ResourceLimits, dialect: PythonDialect
) -> NoReturn:
    """In a fork: close every descriptor but the socket `channel`, confine to `root/PID`, and serve one sandbox."""
    try:
        kernel.die_with_parent()  # This follows the forking thread, which is the template's only one.
        if os.getppid() == template_pid:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            _keep_only(channel)
            confinement.prepare(_enter_folder(root))
            reseed_after_fork()
            if not select.select([_CHANNEL], [], [], 0)[0]:
                rehearse(dialect)
            with open(_CHANNEL, "rb") as reader, open(_CHANNEL, "wb", closefd=False) as writer:
                GuestSession(Link(reader, writer), dialect, _capture_descriptors()).serve(confinement.complete)
    finally:
        os._exit(1)


def _keep_only(channel: int) -> None:
    """Descriptors 0 to 2 are already the null device."""
    os.dup2(channel, _CHANNEL)
    os.closerange(_CHANNEL + 1, os.sysconf("SC_OPEN_MAX"))


def _capture_descriptors() -> BinaryIO:
    """Point descriptors 1 and 2 at a pipe, which drops what it cannot hold until the step ends."""
    reader, writer = os.pipe2(os.O_NONBLOCK)
    os.dup2(writer, 1)
    os.dup2(writer, 2)
    return open(reader, "rb", 0)


def _enter_folder(root: str) -> str:
    folder = os.path.join(root, str(os.getpid()))
    os.mkdir(folder)
    os.chdir(folder)
    os.mkdir(SCRATCH)
    _use_scratch(os.path.join(folder, SCRATCH))
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as score:
        score.write(b"1000")  # If the machine runs out of memory, this process goes before the host.
    return folder


def _use_scratch(folder: str) -> None:
    os.environ.update(HOME=folder, TMPDIR=folder)
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = folder  # type: ignore[attr-defined]
