"""Workers that are plain processes on pipes, for any platform."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from subprocess import PIPE, Popen
from typing import Any

from codeagent.core.cancel import interruptibly
from codeagent.core.errors import SandboxError
from codeagent.core.execution import ExecutionError
from codeagent.core.processes import memory_in_use
from codeagent.sandbox.libraries import library_settings
from codeagent.sandbox.limits import MB, SandboxLimits
from codeagent.sandbox.machine import new_root
from codeagent.sandbox.worker import Outgoing, Worker, out_of_memory, start_guest
from codeagent_guest.resources import ResourceUsage, listed_bytes, remove_once_free

_READ_BYTES = 2**18
_MEASURE_SECONDS = 0.1


class Spawner:
    """Keeps one spare worker started. A keeper process kills the workers and removes their folders if the host dies."""

    def __init__(self, limits: SandboxLimits, policy: dict[str, Any]) -> None:
        self._settings = policy | {"memory_bytes": limits.memory_mb * MB, "disk_bytes": limits.disk_mb * MB}
        self._settings["environment"] = library_settings(limits.threads, limits.memory_mb)
        self._lock = threading.Lock()
        self._root = _new_folder(partial(new_root, self))
        self._keeper = _spawn("keeper", {"root": self._root}, os.path.dirname(self._root))
        self._stop = weakref.finalize(self, _stop, self._keeper)
        self._spare = self._new_worker()
        if not self._spare.has_started():
            self.close()
            raise SandboxError("RestrictedPythonRuntime's worker did not start. Is RestrictedPython installed?")

    @property
    def is_alive(self) -> bool:
        return self._keeper.poll() is None and os.path.isdir(self._root)

    def take(self) -> SpawnedWorker:
        for _ in range(2):  # Something may have killed the spare.
            with self._lock:
                worker, self._spare = self._spare, self._new_worker()
            if worker.has_started():
                return worker
            worker.close()
        raise SandboxError("The sandbox's process keeps dying. Is the machine out of memory?")

    def close(self) -> None:
        self._spare.close()
        self._stop()

    def disown(self) -> None:
        """Let go of what was inherited through a fork, so that the keeper still notices the parent's death."""
        self._stop.detach()
        _close_pipes(self._keeper)

    def _new_worker(self) -> SpawnedWorker:
        return SpawnedWorker(self._keeper, _new_folder(partial(tempfile.mkdtemp, dir=self._root)), self._settings)


class SpawnedWorker(Worker):
    def __init__(self, keeper: Popen[bytes], folder: str, settings: dict[str, Any]) -> None:
        self._folder = folder
        self._process = _spawn("worker", settings, folder)
        _notify_keeper(keeper, self._process.pid)
        self._in_use = threading.RLock()
        self._has_reported = self._is_out_of_memory = False
        self._memory_at_start, self._memory_allowed = 0, settings["memory_bytes"]
        self._next_measurement = 0.0
        self._release = weakref.finalize(self, _release, self._process, keeper, folder, os.getpid())

    def has_started(self) -> bool:
        assert self._process.stdout
        if not self._has_reported:
            self._has_reported = bool(self._process.stdout.read(1))
            self._memory_at_start = memory_in_use(self._process)
        return self._has_reported and self._process.poll() is None

    def exchange(self, outgoing: Outgoing) -> bytes:
        return self._watched_exchange(outgoing) if sys.platform == "win32" else self._exchange(outgoing)

    def _watched_exchange(self, outgoing: Outgoing) -> bytes:
        """On Windows, reading a pipe cannot be interrupted, and the worker does not cap its own memory."""
        from codeagent.core.background import in_thread

        reading = in_thread(partial(self._exchange, outgoing))

        def result(seconds: float | None) -> bytes:
            try:
                return reading.result(seconds)
            finally:
                if memory_in_use(self._process) > self._memory_at_start + self._memory_allowed:
                    self._is_out_of_memory = True
                    self.kill()

        data = interruptibly(result, None, TimeoutError)
        return b"" if self._is_out_of_memory else data

    def _exchange(self, outgoing: Outgoing) -> bytes:
        """The guest reads all that it is sent before it says much, so writing first cannot deadlock."""
        assert self._process.stdin and self._process.stdout
        with self._in_use:
            try:
                while outgoing:
                    sent = self._process.stdin.write(outgoing[0])
                    if rest := outgoing.popleft()[sent:]:
                        outgoing.appendleft(rest)
            except (OSError, ValueError):  # The worker has ended, but may have left a last message.
                outgoing.clear()
            return b"" if self._process.stdout.closed else self._process.stdout.read(_READ_BYTES)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with self._in_use:  # A descriptor that is being read must stay open, or its number could pass to another file.
            self._release()

    def cause_of_death(self) -> ExecutionError:
        return out_of_memory(self._memory_allowed // MB) if self._is_out_of_memory else super().cause_of_death()

    def usage(self) -> ResourceUsage | None:
        if time.monotonic() < self._next_measurement:
            return None
        self._next_measurement = time.monotonic() + _MEASURE_SECONDS
        return ResourceUsage(threads=1, disk_bytes=listed_bytes(self._folder), cpu_seconds=0)


def _new_folder(make: Callable[[], str]) -> str:
    try:
        return make()
    except OSError as error:
        raise SandboxError(f"The sandbox's folder could not be made: {error}") from error


def _spawn(program: str, settings: dict[str, Any], folder: str) -> Popen[bytes]:
    try:
        return start_guest(f"restricted.{program}", settings, bufsize=0, stdin=PIPE, stdout=PIPE, cwd=folder)
    except OSError as error:
        raise SandboxError(f"The sandbox could not start: {error}") from error


def _notify_keeper(keeper: Popen[bytes], number: int) -> None:
    assert keeper.stdin
    with suppress(OSError, ValueError):  # The keeper has been stopped.
        keeper.stdin.write(b"%d\n" % number)


def _release(process: Popen[bytes], keeper: Popen[bytes], folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A fork of the host runs the finalizers too.
        process.kill()
        _notify_keeper(keeper, -process.pid)
        _stop(process)
        remove_once_free(folder, seconds=2)


def _stop(process: Popen[bytes]) -> None:
    _close_pipes(process)
    process.wait()


def _close_pipes(process: Popen[bytes]) -> None:
    for pipe in filter(None, (process.stdin, process.stdout)):
        pipe.close()
