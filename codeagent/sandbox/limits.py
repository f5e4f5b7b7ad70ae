"""What one sandbox may use, and the watchdog thread that kills a worker which uses more."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import asdict, dataclass

from codeagent.core.errors import ConfigurationError, ErrorCode
from codeagent.core.execution import ExecutionError
from codeagent.sandbox.worker import Worker, over_limit
from codeagent_guest.resources import ResourceUsage

MB = 2**20

_TICK_SECONDS = 0.025


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxLimits:
    """`seconds`, `result_mb` and `output_chars` apply to each run, and the rest to the sandbox as a whole.

    `seconds` leaves out time spent in host functions. `memory_mb` is on top of the preloaded libraries and includes
    the symbols. `result_mb` covers the value and the artifacts together.
    """

    seconds: float = 60
    memory_mb: int = 2048
    disk_mb: int = 1024
    threads: int = 64
    result_mb: int = 256
    output_chars: int = 100_000

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            kind, noun = (int | float, "number") if name == "seconds" else (int, "whole number")
            if isinstance(value, bool) or not isinstance(value, kind) or not 0 < value < 2**32:
                raise ConfigurationError(f"SandboxLimits({name}={value!r}) must be a positive {noun} below 2**32.")


class Watch:
    """Holds one worker to its time, thread and disk limits. `kill_reason` is set once it has been killed for one."""

    def __init__(self, worker: Worker, limits: SandboxLimits) -> None:
        self.worker = worker
        self.kill_reason: ExecutionError | None = None
        self._limits = limits
        self._seconds_left = limits.seconds
        self._deadline: float | None = None
        self._cpu_when_paused: float | None = None
        self._owner = os.getpid()
        _watchdog.add(self)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that the worker belongs to."""
        return self._owner != os.getpid()

    def resume(self) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._seconds_left

    def pause(self) -> None:
        if self._deadline is not None:
            self._cpu_when_paused = None
            self._seconds_left, self._deadline = self._deadline - time.monotonic(), None

    def reset(self) -> None:
        self._seconds_left, self._deadline = self._limits.seconds, None

    def close(self) -> None:
        if not self.is_inherited:
            _watchdog.watches.discard(self)
            self.worker.close()

    def check(self) -> None:
        if kill_reason := self._overdue() or ((usage := self.worker.usage()) and self._excess(usage)):
            self.kill_reason = kill_reason
            _watchdog.watches.discard(self)
            self.worker.kill()

    def _overdue(self) -> ExecutionError | None:
        deadline = self._deadline
        if deadline is None or time.monotonic() < deadline:
            return None
        message = f"The code did not finish within {self._limits.seconds:g} seconds."
        return ExecutionError(ErrorCode.SANDBOX_TIMEOUT, "TimeoutError", message)

    def _excess(self, usage: ResourceUsage) -> ExecutionError | None:
        if usage.threads > self._limits.threads + 2:  # The guest has a main thread, and one for output.
            return over_limit(f"The code started more than {self._limits.threads} threads.")
        if usage.disk_bytes > self._limits.disk_mb * MB:
            return over_limit(f"The code's files took more than {self._limits.disk_mb} MB.")
        if self._deadline is None:
            before = usage.cpu_seconds if self._cpu_when_paused is None else self._cpu_when_paused
            self._cpu_when_paused = before
            if usage.cpu_seconds - before > self._limits.seconds:
                return over_limit(f"The code worked in the background for more than {self._limits.seconds:g} seconds.")
        return None


class _Watchdog:
    """One thread checks every worker, whether or not anyone is waiting on it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.watches: set[Watch] = set()
        self._lock = threading.Lock()
        self._running = False

    def add(self, watch: Watch) -> None:
        with self._lock:
            self.watches.add(watch)
            if not self._running:
                threading.Thread(target=self._check_all, name="codeagent-watchdog", daemon=True).start()
                self._running = True

    def _check_all(self) -> None:
        """The thread's loop. It ends after half a second with no worker to watch."""
        idle_ticks = 0
        while True:
            time.sleep(_TICK_SECONDS)
            for watch in self.watches.copy():
                watch.check()
            with self._lock:
                idle_ticks = 0 if self.watches else idle_ticks + 1
                if idle_ticks > 20:
                    self._running = False
                    return


_watchdog = _Watchdog()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watchdog.reset)
