"""Sharing the machine: how many sandboxes may work at once, and temporary folders that no host leaves behind."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

from codeagent.core.errors import SandboxError
from codeagent_guest.resources import remove_folder

IDLE_SECONDS = 5.0
LONGEST_WAIT_SECONDS = 600
_POLL_SECONDS = 0.25
_ASSUMED_MEMORY = 8 * 2**30
_MEMORY_CAPS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # cgroup v2 and v1
_ROOT_PREFIX = "codeagent-sandboxes-"

_latest: ContextVar[Slot | None] = ContextVar("codeagent_slot", default=None)


class Slot:
    """One sandbox's place. It counts while code runs and for a while after, since more code usually follows.

    `parent` is the slot of the sandbox whose host function may be opening this one, in any thread or task.
    """

    def __init__(self, slots: Slots) -> None:
        self.granted: Future[None] = Future()
        self.owner = _caller()
        self.idle_since: float | None = None
        self.is_released = self.calls_the_host = False
        self._slots = slots
        self._asked = time.monotonic()
        self.parent: Slot | None = _latest.get()
        while self.parent and (self.parent.is_released or not self.parent.calls_the_host):
            self.parent = self.parent.parent

    @property
    def counts(self) -> bool:
        return self.idle_since is None or time.monotonic() - self.idle_since < IDLE_SECONDS

    def enter(self) -> None:
        """Become the parent of the slots that this thread or task asks for, and those that it starts."""
        _latest.set(self)

    def wait(self) -> None:
        while self._is_waiting():
            wait([self.granted], _POLL_SECONDS)
        self.owner = _caller()  # The work may have moved to this thread.

    async def wait_async(self) -> None:
        import asyncio

        granted = None
        while self._is_waiting():
            granted = granted or asyncio.wrap_future(self.granted)
            await asyncio.wait([granted], timeout=_POLL_SECONDS)

    def release(self) -> None:
        self.is_released = True
        self._slots.admit()

    def _is_waiting(self) -> bool:
        if self.granted.done():
            return False
        if time.monotonic() - self._asked > LONGEST_WAIT_SECONDS:
            raise SandboxError(
                f"No sandbox came free in {LONGEST_WAIT_SECONDS} s: this runtime runs {self._slots.most} at a time. "
                "Start fewer runs, lower SandboxLimits(memory_mb=...), or give the runtime max_sandboxes=.",
                retryable=True,
            )
        self._slots.admit()
        return not (self.granted.done() or self.is_released)


class Slots:
    """Lets `most` sandboxes work at once, each of which may come to use `memory` bytes. The others wait in line.

    A sandbox that has long been idle, as in a conversation, does not count while the machine has memory to spare.
    """

    def __init__(self, most: int | None, memory: int) -> None:
        self.most = most or max(_total_memory() // memory, 1)
        self._memory = memory
        self._lock = threading.Lock()
        self._holders: list[Slot] = []
        self._waiting: deque[Slot] = deque()

    def request(self, *, waits: bool = True) -> Slot:
        slot = Slot(self)
        with self._lock:
            self._holders = self._held()
            # A caller that holds a slot might be waiting for itself.
            if waits and not any(each.owner is slot.owner and each.counts for each in self._holders):
                self._waiting.append(slot)
            else:
                self._grant(slot)
        self.admit()
        return slot

    def admit(self) -> None:
        """Grant waiting slots. The garbage collector may call this, so it skips a held lock; waiters call it again."""
        if self._waiting and self._lock.acquire(blocking=False):
            try:
                while self._waiting and (self._waiting[0].is_released or self._has_room()):
                    self._grant(self._waiting.popleft())
                for slot in [each for each in self._waiting if each.parent and not each.parent.is_released]:
                    # The parent may be waiting for it, so one child at a time goes ahead.
                    if not any(each.parent is slot.parent and each.counts for each in self._held()):
                        self._waiting.remove(slot)
                        self._grant(slot)
            finally:
                self._lock.release()

    def _grant(self, slot: Slot) -> None:
        self._holders.append(slot)
        slot.granted.set_result(None)

    def _held(self) -> list[Slot]:
        return [each for each in self._holders if not each.is_released]

    def _has_room(self) -> bool:
        held = self._held()
        if len(held) < self.most:
            return True
        return sum(each.counts for each in held) < self.most and _available_memory() >= self._memory


def _caller() -> object:
    if asyncio := sys.modules.get("asyncio"):
        with suppress(RuntimeError):
            return asyncio.current_task() or threading.current_thread()
    return threading.current_thread()


def _total_memory() -> int:
    if sys.platform == "win32" or not hasattr(os, "sysconf"):
        return _ASSUMED_MEMORY
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_CAPS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def _available_memory() -> int:
    """The total memory stands in where the system does not report what is available."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    return _total_memory()


def new_root(user: object) -> str:
    """A temporary folder for sandboxes, which is held for as long as `user` exists.

    Such folders that nobody holds any more are removed first: their host was killed along with its helpers.
    """
    if sys.platform == "win32" or not hasattr(os, "fork"):
        # Only POSIX can lock a folder. An unlocked one needs another name, or a POSIX host would take it for stale.
        return os.path.realpath(tempfile.mkdtemp(prefix="codeagent-unlocked-"))
    import fcntl

    parent = os.path.realpath(tempfile.gettempdir())
    for stale in Path(parent).glob(f"{_ROOT_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(stale, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(descriptor).st_uid == os.geteuid():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_folder(str(stale))
            finally:
                os.close(descriptor)
    # It gets its name only once it is locked, or another host could take it for stale.
    unnamed = tempfile.mkdtemp(prefix=f".{_ROOT_PREFIX}", dir=parent)
    fcntl.flock(held := os.open(unnamed, os.O_RDONLY), fcntl.LOCK_SH)
    weakref.finalize(user, os.close, held)
    os.rename(unnamed, root := os.path.join(parent, os.path.basename(unnamed)[1:]))
    return root
