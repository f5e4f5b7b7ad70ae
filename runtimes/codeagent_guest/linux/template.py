"""The template: a clean process that imports libraries once and forks a worker for each sandbox.

It talks to the host on a packet socket, its standard input, and never sees a sandbox's code or data. It first says
`ready` or why it cannot serve, and then loads its libraries. To `fork` it replies with a worker's pid and socket, or
with why there is none. It reaps a worker only after `release PID`, so until then the host can kill by that pid. When
the socket closes, it kills and removes everything.

`permit NAME TICKET`, sent with one end of a socket, lets the worker of that name fork once. A worker's name is its pid,
and a fork's is its ticket. On that socket, the template sends `meter.BIRTH`, and the fork then serves.
"""

from __future__ import annotations

import fcntl
import gc
import os
import pkgutil
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import Any, NoReturn

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

from codeagent_guest.artifacts import SCRATCH
from codeagent_guest.executor import PythonDialect
from codeagent_guest.libraries import reseed_after_fork
from codeagent_guest.link import Link
from codeagent_guest.linux import kernel, seccomp, threads
from codeagent_guest.linux.confinement import Confinement, ResourceLimits
from codeagent_guest.linux.forking import CHANNEL, WorkerForks, capture_output, use_scratch
from codeagent_guest.linux.supervisor import Supervisor
from codeagent_guest.resources import nest_of, remove_folder
from codeagent_guest.session import GuestSession
from codeagent_guest.warming import rehearse, warm

_REAP_SECONDS = 0.005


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
        use_scratch(scratch)
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Each worker and fork takes a few descriptors here.
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))
        self.supervisor = Supervisor(self._root, self._workers)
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
        # A fork inherits the locks of other threads, but not the threads that would release them.
        if not threads.soon(lambda: kernel.thread_count() <= 1, seconds=5):
            raise OSError("a library has started a thread, so forking is unsafe")
        ours, theirs = socket.socketpair()
        template_pid = os.getpid()
        with theirs:
            if (pid := os.fork()) == 0:
                _run_worker(theirs.fileno(), self._root, template_pid, self._confinement, self._dialect)
        self._workers.add(pid)
        return pid, ours

    def release(self, name: str) -> None:
        has_family = self.supervisor.release(name)
        if name.isdigit():
            self._workers.remove(pid := int(name))
            if not has_family:
                os.kill(pid, signal.SIGKILL)
                self.dying.add(pid)

    def reap(self, flags: int = os.WNOHANG) -> None:
        for pid in [pid for pid in self.dying if os.waitpid(pid, flags)[0]]:
            self.dying.remove(pid)
            remove_folder(folder := os.path.join(self._root, str(pid)))
            remove_folder(nest_of(folder))

    def close(self) -> None:
        for pid in list(self._workers):
            self.release(str(pid))
        self.supervisor.close()
        self.reap(0)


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
        template.supervisor.wake_for(control.fileno())
        while True:
            template.supervisor.wait(_REAP_SECONDS if template.dying else None)
            # The host's messages go first: a worker's call may follow from one of them.
            while select.select([control], [], [], 0)[0]:
                message, descriptors, _, _ = socket.recv_fds(control, 128, 1)
                match message.decode().split():
                    case ["fork"]:
                        _hand_over_worker(control, template)
                    case ["release", name]:
                        template.release(name)
                    case ["permit", parent, ticket]:
                        for descriptor in descriptors:
                            template.supervisor.permit(parent, ticket, socket.socket(fileno=descriptor))
                    case _:
                        return
            template.supervisor.act()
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
            if not select.select([CHANNEL], [], [], 0)[0]:
                rehearse(dialect)
            with open(CHANNEL, "rb") as reader, open(CHANNEL, "wb", closefd=False) as writer:
                native_output = open(capture_output(), "rb", 0)  # noqa: SIM115
                forks = WorkerForks(confinement, native_output.fileno())
                GuestSession(Link(reader, writer), dialect, native_output, forks).serve(confinement.complete)
    finally:
        os._exit(1)


def _keep_only(channel: int) -> None:
    """Descriptors 0 to 2 are already the null device."""
    os.dup2(channel, CHANNEL)
    os.closerange(CHANNEL + 1, seccomp.HANDOVER)
    os.closerange(seccomp.HANDOVER + 1, os.sysconf("SC_OPEN_MAX"))


def _enter_folder(root: str) -> str:
    folder = os.path.join(root, str(os.getpid()))
    os.mkdir(folder)
    os.chdir(folder)
    os.mkdir(SCRATCH)
    use_scratch(os.path.join(folder, SCRATCH))
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as score:
        score.write(b"1000")  # If the machine runs out of memory, this process goes before the host.
    return folder
