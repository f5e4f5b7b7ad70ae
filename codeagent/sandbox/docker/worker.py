"""A worker at the other end of one channel of a container's relay."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from codeagent.core.errors import ErrorCode
from codeagent.core.execution import ExecutionError
from codeagent.core.text import clip, printable
from codeagent.sandbox.docker.copies import Copy
from codeagent.sandbox.limits import SandboxLimits
from codeagent.sandbox.worker import Outgoing, Worker, crashed
from codeagent_guest.container.messages import CHUNK, WINDOW, Message, Window, pack
from codeagent_guest.usage import Usage

PATIENCE_SECONDS = 120
_WAKE_SECONDS = 0.2  # On Windows, Ctrl-C does not interrupt a wait.


class ContainerWorker(Worker):
    """`post` queues bytes for the relay and never blocks. The container's reading thread calls `receive`."""

    def __init__(
        self, number: int, post: Callable[[bytes], None], release: Callable[[], None], limits: SandboxLimits
    ) -> None:
        self._number = number
        self._post = post
        self._release = release
        self._limits = limits
        self._changed = threading.Condition()
        self._wake_task: Callable[[], object] | None = None
        self._window = Window()
        self._inbox = bytearray()
        self._usage: Usage | None = None
        self._ending: ExecutionError | None = None
        self._has_echoed = False
        self._is_closed = False

    def prepare(self, copies: list[Copy]) -> bool:
        """Copy the shared paths in, and wait until the worker is there. False if it has ended instead."""
        for copy in copies:
            for payload in copy.payloads():
                if not self._wait_for(lambda: self._window.credit > 0):
                    return False
                self._spend(copy.kind, payload)
        self.send(Message.ECHO)
        return self._wait_for(lambda: self._has_echoed)

    def exchange(self, outgoing: Outgoing) -> bytes:
        with self._changed:
            while (data := self._transfer(outgoing)) is None:
                self._changed.wait(_WAKE_SECONDS)
            return data

    async def exchange_async(self, outgoing: Outgoing) -> bytes:
        import asyncio

        await asyncio.sleep(0)  # A worker that never stops talking must not starve other tasks.
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        self._wake_task = lambda: loop.call_soon_threadsafe(changed.set)
        try:
            while (data := self._transfer(outgoing)) is None:
                await changed.wait()
                changed.clear()
            return data
        finally:
            self._wake_task = None

    def close(self) -> None:
        with self._changed:
            self.send(Message.CLOSE)
            self._is_closed = True
            self.end(crashed("The sandbox was closed."))
        self._release()

    kill = close

    def usage(self) -> Usage | None:
        return self._usage

    def cause_of_death(self) -> ExecutionError:
        return self._ending or super().cause_of_death()

    def send(self, kind: Message, payload: bytes | memoryview = b"") -> None:
        with self._changed:
            if not self._is_closed:
                self._post(pack(kind, self._number, payload))

    def receive(self, kind: int, payload: bytes) -> None:
        """Raises if the relay breaks the protocol."""
        with self._changed:
            if kind == Message.USAGE:
                threads, disk_bytes, cpu_seconds = json.loads(payload)
                self._usage = Usage(int(threads), int(disk_bytes), float(cpu_seconds))
                return
            if kind == Message.DATA and len(self._inbox) < WINDOW:
                self._inbox += b"" if self._ending else payload
            elif kind == Message.TAKEN and self._window.credit + CHUNK <= WINDOW:
                self._window.credit += CHUNK
            elif kind == Message.ECHO:
                self._has_echoed = True
            elif kind == Message.ENDED:
                self.end(self._reported_ending(*json.loads(payload)))
            else:
                raise ValueError(f"a message of kind {kind} is out of turn")
            self._notify()

    def end(self, reason: ExecutionError) -> None:
        with self._changed:
            self._ending = self._ending or reason
            self._notify()

    def _reported_ending(self, out_of_memory: bool, sentence: str) -> ExecutionError:
        if out_of_memory:
            message = f"The code needed more than its {self._limits.memory_mb:,} MB of memory."
            return ExecutionError(ErrorCode.SANDBOX_OOM, "MemoryError", message)
        return crashed(printable(clip(sentence, 1000)))

    def _transfer(self, outgoing: Outgoing) -> bytes | None:
        """Send and receive what can be without waiting."""
        with self._changed:
            if self._ending:
                outgoing.clear()
            while outgoing and self._window.credit > 0:
                self._spend(Message.DATA, outgoing[0][:CHUNK])
                if rest := outgoing.popleft()[CHUNK:]:
                    outgoing.appendleft(rest)
            data, self._inbox = bytes(self._inbox), bytearray()
            for _ in range(self._window.take(len(data))):
                self.send(Message.TAKEN)
            return data if data or self._ending else None

    def _spend(self, kind: Message, payload: bytes | memoryview) -> None:
        with self._changed:
            self._window.credit -= len(payload)
            self.send(kind, payload)

    def _wait_for(self, condition: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        with self._changed:
            while not self._changed.wait_for(lambda: self._ending or condition(), _WAKE_SECONDS):
                if time.monotonic() > deadline:
                    self.end(crashed(f"The container did not answer within {PATIENCE_SECONDS} seconds."))
            return not self._ending

    def _notify(self) -> None:
        self._changed.notify_all()
        if wake := self._wake_task:
            with suppress(RuntimeError):  # The task's loop has closed.
                wake()
