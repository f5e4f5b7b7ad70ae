"""Workers forked from a template process on this Linux machine. The guest's `linux.template` gives the protocol."""

from __future__ import annotations

import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

from codeagent.core.errors import SandboxError
from codeagent.core.execution import ExecutionError
from codeagent.sandbox.libraries import library_settings
from codeagent.sandbox.limits import MB, SandboxLimits
from codeagent.sandbox.machine import new_root
from codeagent.sandbox.worker import Outgoing, Worker, crashed, start_guest, unforkable
from codeagent_guest.linux.meter import BIRTH, UsageMeter, describe_exit, exit_code, is_readable
from codeagent_guest.resources import ResourceUsage, remove_folder

_SPARES = 3
_READ_BYTES = 2**18
_SEND_BUFFER_BYTES = 2**20  # With the usual 200 kB, a table crosses in many turns, each waiting for the worker.
_TIMEOUT_SECONDS = 120


class TemplateClient:
    """Starts a template process, and takes workers from it."""

    def __init__(self, limits: SandboxLimits, preloads: tuple[str, ...], dialect: str) -> None:
        self.is_ready = False
        self._taken: list[None] = []  # A count that needs no lock, so that a finalizer can change it.
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._control.setblocking(True)  # This overrides any default timeout that the application has set.
        theirs.setblocking(True)
        try:
            self.root = new_root(self)
            settings = {
                "root": self.root,
                "warm": preloads,
                "dialect": dialect,
                "memory_bytes": limits.memory_mb * MB,
                "disk_bytes": limits.disk_mb * MB,
                "environment": library_settings(limits.threads, limits.memory_mb),
            }
            self._process = start_guest("linux.template", settings, stdin=theirs, stdout=subprocess.DEVNULL, cwd="/")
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
            first_message, _ = self._receive(_TIMEOUT_SECONDS)
            if first_message != b"ready":
                self.close()
                reason = first_message.decode(errors="replace") or "its template process ended or hung"
                raise SandboxError(
                    f"LandlockRuntime cannot run here: {reason}. It needs Linux 5.13 or later with Landlock enabled, "
                    "on x86-64 or aarch64. Elsewhere, use DockerRuntime."
                )
            self._taken += [None] * _SPARES
            self.replace_taken()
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

    def replace_taken(self) -> None:
        """Called at the next `take`, or when a worker closes, since forking at once would slow a short run."""
        with suppress(IndexError):
            while True:
                self._taken.pop()
                self.send(b"fork")

    def send(self, message: bytes, attached: socket.socket | None = None) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", attached.fileno()))] if attached else []
        with suppress(OSError):  # The next `take` notices if the template has died.
            self._control.sendmsg([message], rights, socket.MSG_NOSIGNAL)

    def disown(self) -> None:
        """Let go of a template that was inherited through a fork, and leave it running."""
        self.close.detach()
        self._control.close()
        self._process.poll()  # The template is no child of this process, so this marks it as ended.

    def _next_worker(self, wait: bool) -> ForkedWorker | None:
        self.replace_taken()
        message, descriptors = self._receive(_TIMEOUT_SECONDS if wait else 0)
        if not (message and self.is_alive and os.path.isdir(self.root)):
            for descriptor in descriptors:
                os.close(descriptor)
            if wait:
                self.close()
            return None
        self._taken.append(None)
        if not descriptors:
            if message.isdigit():
                self.send(b"release " + message)
            reason = "this process has too many open files" if message.isdigit() else message.decode()
            raise SandboxError(f"No sandbox could be started: {reason}.", retryable=True)
        return ForkedWorker(
            self, message.decode(), socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptors[0])
        )

    def _receive(self, seconds: float) -> tuple[bytes, list[int]]:
        with suppress(OSError, ValueError):  # Another thread may close the socket.
            if is_readable(self._control, seconds):
                message, descriptors, _, _ = socket.recv_fds(self._control, 1024, 1)
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                return message, descriptors
        return b"", []


class ForkedWorker(Worker):
    """A worker at the other end of a socket. Waiting on it takes no thread. `name` is its pid, or a fork's ticket."""

    def __init__(self, template: TemplateClient, name: str, channel: socket.socket) -> None:
        channel.setblocking(False)
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._channel = channel
        self._in_use = threading.Lock()
        self._template = template
        self._name = name
        self._pidfd: int | None = None
        self._identify(int(name) if name.isdigit() else 0)
        self._holding_pid = threading.RLock()
        self._released = False

    def is_waiting(self, seconds: float = 0) -> bool:
        """A new worker sends nothing, so a readable socket means that it has died."""
        return not is_readable(self._channel, seconds)

    def expect_fork(self, ticket: int) -> Worker:
        try:
            ours, theirs = socket.socketpair()
        except OSError as error:
            raise unforkable(f"this process could not make a socket ({error})") from error
        with theirs:
            theirs.setblocking(True)
            self._template.send(f"permit {self._name} f{ticket:x}".encode(), theirs)
        return ForkedWorker(self._template, f"f{ticket:x}", ours)

    def is_born(self, seconds: float) -> bool:
        with suppress(OSError):
            if not self.is_waiting(seconds):
                message, descriptors, _, _ = socket.recv_fds(self._channel, BIRTH.size, 1)
                for self._pidfd in descriptors:
                    os.set_inheritable(self._pidfd, False)
                    self._identify(*BIRTH.unpack(message))
        return self._pidfd is not None

    def exchange(self, outgoing: Outgoing) -> bytes:
        with self._using_channel():
            while (data := self._transfer(outgoing)) is None:
                poller = select.poll()
                poller.register(self._channel, select.POLLIN | (select.POLLOUT if outgoing else 0))
                poller.poll()
            return data

    async def exchange_async(self, outgoing: Outgoing) -> bytes:
        import asyncio

        await asyncio.sleep(0)  # A worker that never stops talking must not starve other tasks.
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        with self._using_channel():
            while (data := self._transfer(outgoing)) is None:
                descriptor = self._channel.fileno()
                ready.clear()
                loop.add_reader(descriptor, ready.set)
                if outgoing:
                    loop.add_writer(descriptor, ready.set)
                try:
                    await ready.wait()
                finally:
                    loop.remove_reader(descriptor)
                    loop.remove_writer(descriptor)
            return data

    def kill(self) -> None:
        with self._holding_pid, suppress(ProcessLookupError):
            if self._pidfd is not None:
                from codeagent_guest.linux.kernel import kill_process  # It brings in ctypes, which only forks need.

                kill_process(self._pidfd)
            # The template reaps a worker only after its release, so until then no other process can have this pid.
            elif self._pid and not self._released and self._template.is_alive:
                os.kill(self._pid, signal.SIGKILL)
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._holding_pid:
            if not self._released:
                self.kill()
                self._released = True
                self._close_if_unused()
                if (pidfd := self._pidfd) is not None:
                    self._pidfd = None
                    os.close(pidfd)
                self._template.send(f"release {self._name}".encode())
                self._template.replace_taken()

    def usage(self) -> ResourceUsage | None:
        return self._meter.read()

    def cause_of_death(self) -> ExecutionError:
        with self._holding_pid:
            return crashed(describe_exit(exit_code(self._pid, self._pidfd)))

    def _identify(self, pid: int) -> None:
        self._pid = pid
        self._meter = UsageMeter(pid, os.path.join(self._template.root, self._name))

    def _transfer(self, outgoing: Outgoing) -> bytes | None:
        """Send and receive what can be without waiting."""
        try:
            while outgoing:
                sent = self._channel.send(outgoing[0], socket.MSG_NOSIGNAL)
                if rest := outgoing.popleft()[sent:]:
                    outgoing.appendleft(rest)
        except BlockingIOError:
            pass
        except OSError:  # The worker has ended, but may have left a last message.
            outgoing.clear()
        try:
            return self._channel.recv(_READ_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            return b""

    @contextmanager
    def _using_channel(self) -> Iterator[None]:
        """A descriptor that is being waited on must stay open, or its number could pass to another file."""
        try:
            with self._in_use:
                yield
        finally:
            self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self._released and self._in_use.acquire(blocking=False):
            self._channel.close()
            self._in_use.release()


def _shut_down(process: subprocess.Popen[bytes], control: socket.socket, root: str) -> None:
    with control:
        control.shutdown(socket.SHUT_RDWR)
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    remove_folder(root)
