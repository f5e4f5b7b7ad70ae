"""Starts a template process and takes workers from it. The guest's `linux.template` describes the conversation."""

from __future__ import annotations

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

from codeagent.core.errors import SandboxError
from codeagent.core.execution import ExecutionError
from codeagent.sandbox.launching import guest_command, guest_environment
from codeagent.sandbox.limits import MB, SandboxLimits
from codeagent.sandbox.socket_worker import SocketWorker
from codeagent.sandbox.worker import crashed
from codeagent_guest.folders import remove_folder
from codeagent_guest.linux.meter import Meter, describe_exit, exit_code
from codeagent_guest.usage import Usage

_SPARES = 3
_SEND_BUFFER_BYTES = 2**20  # With the usual 200 kB, a table crosses in many turns, each waiting for the worker.
_PATIENCE_SECONDS = 120


class Template:
    def __init__(self, limits: SandboxLimits, preloads: tuple[str, ...], dialect: str) -> None:
        self.is_ready = False
        self._taken: list[None] = []  # A count that needs no lock, so that a finalizer can change it.
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._control.setblocking(True)  # Whatever default timeout the application has set.
        theirs.setblocking(True)
        try:
            self.root = os.path.realpath(tempfile.mkdtemp(prefix="codeagent-"))
            self._process = _spawn(theirs, self.root, limits, preloads, dialect)
        except OSError as error:
            self._control.close()
            raise SandboxError(f"The sandbox could not start: {error}") from error
        finally:
            theirs.close()
        self.close = weakref.finalize(self, _shut_down, self._process, self._control, self.root)

    @property
    def is_closed(self) -> bool:
        return not self.close.alive

    @property
    def is_alive(self) -> bool:
        return not self.is_closed and self._process.poll() is None

    def wait_until_ready(self) -> None:
        with self._lock:
            if self.is_ready:
                return
            greeting, _ = self._receive(_PATIENCE_SECONDS)
            if greeting != b"ready":
                self.close()
                reason = greeting.decode(errors="replace") or "its template process ended or hung"
                raise SandboxError(
                    f"LandlockRuntime cannot run here: {reason}. It needs Linux 5.13 or later with Landlock enabled, "
                    "on x86-64 or aarch64. Elsewhere, use DockerRuntime."
                )
            self._taken += [None] * _SPARES
            self.restock()
            self.is_ready = True

    def take(self, *, wait: bool) -> ForkedWorker | None:
        """A worker that was forked ahead. None if the template has died or, without `wait`, has none ready."""
        if wait:
            self.wait_until_ready()
        if not self.is_ready or not self._lock.acquire(blocking=wait):
            return None
        try:
            for _ in range(_SPARES + 1):  # Something may have killed the spares.
                worker = self._next_worker(wait)
                if worker is None or worker.is_waiting():
                    return worker
                worker.close()
            return None
        finally:
            self._lock.release()

    def restock(self) -> None:
        """Replace the workers taken. This waits for the next `take` or close, as a fork would slow a short run."""
        with suppress(IndexError):
            while True:
                self._taken.pop()
                self.tell(b"fork")

    def tell(self, message: bytes) -> None:
        with suppress(OSError):  # The next `take` finds out that it has died.
            self._control.send(message, socket.MSG_NOSIGNAL)

    def disown(self) -> None:
        """Let go of a template that was inherited through a fork, and leave it running."""
        self.close.detach()
        self._control.close()
        self._process.poll()  # It is no child of this process, so this marks it as gone.

    def _next_worker(self, wait: bool) -> ForkedWorker | None:
        self.restock()
        message, descriptors = self._receive(_PATIENCE_SECONDS if wait else 0)
        if not (message and self.is_alive and os.path.isdir(self.root)):
            for descriptor in descriptors:
                os.close(descriptor)
            if wait:
                self.close()
            return None
        self._taken.append(None)
        if not descriptors:
            if message.isdigit():
                self.tell(b"release " + message)
            reason = "this process has too many open files" if message.isdigit() else message.decode()
            raise SandboxError(f"No sandbox could be started: {reason}.", retryable=True)
        return ForkedWorker(self, int(message), socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptors[0]))

    def _receive(self, seconds: float) -> tuple[bytes, list[int]]:
        with suppress(OSError, ValueError):  # Another thread may close the socket.
            poller = select.poll()
            poller.register(self._control, select.POLLIN)
            if poller.poll(seconds * 1000):
                message, descriptors, _, _ = socket.recv_fds(self._control, 1024, 1)
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                return message, descriptors
        return b"", []


class ForkedWorker(SocketWorker):
    def __init__(self, template: Template, pid: int, channel: socket.socket) -> None:
        super().__init__(channel)
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._template = template
        self._pid = pid
        self._meter = Meter(pid, os.path.join(template.root, str(pid)))
        self._holding_pid = threading.RLock()
        self._released = False

    def is_waiting(self) -> bool:
        """A new worker is silent, so anything to read means that it has died."""
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        return not poller.poll(0)

    def kill(self) -> None:
        # Until it is released, a living template keeps the pid from passing to another process.
        with self._holding_pid, suppress(ProcessLookupError):
            if not self._released and self._template.is_alive:
                os.kill(self._pid, signal.SIGKILL)
        super().kill()

    def close(self) -> None:
        with self._holding_pid:
            if not self._released:
                super().close()
                self._released = True
                self._template.tell(b"release %d" % self._pid)
                self._template.restock()

    def usage(self) -> Usage | None:
        return self._meter.read()

    def cause_of_death(self) -> ExecutionError:
        return crashed(describe_exit(exit_code(self._pid)))


def _spawn(
    control: socket.socket, root: str, limits: SandboxLimits, preloads: tuple[str, ...], dialect: str
) -> subprocess.Popen[bytes]:
    settings = {
        "root": root,
        "warm": preloads,
        "dialect": dialect,
        "memory_bytes": limits.memory_mb * MB,
        "disk_bytes": limits.disk_mb * MB,
    }
    return subprocess.Popen(
        guest_command("linux.template", settings),
        stdin=control.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=guest_environment(),
        start_new_session=True,  # Ctrl-C at the terminal is for the host to handle.
    )


def _shut_down(process: subprocess.Popen[bytes], control: socket.socket, root: str) -> None:
    with control:
        control.shutdown(socket.SHUT_RDWR)
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    remove_folder(root)
