"""A worker at the other end of one channel of a container's relay, and the copying of shared paths to it."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from codeagent.core.cancel import WAKE_SECONDS
from codeagent.core.errors import ConfigurationError
from codeagent.core.execution import ExecutionError
from codeagent.core.text import clip, printable
from codeagent.sandbox.limits import MB, SandboxLimits
from codeagent.sandbox.worker import Outgoing, Worker, crashed, out_of_memory
from codeagent_guest.container.messages import CHUNK, WINDOW, FlowControl, MessageKind, pack
from codeagent_guest.resources import ENTRY_BYTES, ResourceUsage

TIMEOUT_SECONDS = 120


class ContainerWorker(Worker):
    """`post` queues bytes for the relay and never blocks. The container's reading thread calls `receive`."""

    def __init__(
        self,
        number: int,
        post: Callable[[bytes], None],
        release: Callable[[], None],
        open_fork: Callable[[int], Worker],
        limits: SandboxLimits,
    ) -> None:
        self._open_fork = open_fork
        self._number = number
        self._post = post
        self._release = release
        self._limits = limits
        self._changed = threading.Condition()
        self._wake_task: Callable[[], object] | None = None
        self._flow = FlowControl()
        self._inbox = bytearray()
        self._usage: ResourceUsage | None = None
        self._ending: ExecutionError | None = None
        self._has_echoed = False
        self._is_closed = False

    def copy_in(self, copies: list[Copy]) -> bool:
        """Copy the shared paths in, and wait until the worker is there. False if it has ended instead."""
        for copy in copies:
            for payload in copy.payloads():
                if not self._wait_for(lambda: self._flow.credit > 0):
                    return False
                self._spend(copy.kind, payload)
        return self.is_born(TIMEOUT_SECONDS)

    def expect_fork(self, ticket: int) -> Worker:
        return self._open_fork(ticket)

    def is_born(self, seconds: float) -> bool:
        self.send(MessageKind.ECHO)
        return self._wait_for(lambda: self._has_echoed, seconds)

    def exchange(self, outgoing: Outgoing) -> bytes:
        with self._changed:
            while (data := self._transfer(outgoing)) is None:
                self._changed.wait(WAKE_SECONDS)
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
            self.send(MessageKind.CLOSE)
            self._is_closed = True
            self.end(crashed("The sandbox was closed."))
        self._release()

    kill = close

    def usage(self) -> ResourceUsage | None:
        return self._usage

    def cause_of_death(self) -> ExecutionError:
        return self._ending or super().cause_of_death()

    def send(self, kind: MessageKind, payload: bytes | memoryview = b"") -> None:
        with self._changed:
            if not self._is_closed:
                self._post(pack(kind, self._number, payload))

    def receive(self, kind: int, payload: bytes) -> None:
        """Raises if the relay breaks the protocol."""
        with self._changed:
            if kind == MessageKind.USAGE:
                threads, disk_bytes, cpu_seconds = json.loads(payload)
                self._usage = ResourceUsage(int(threads), int(disk_bytes), float(cpu_seconds))
                return
            if kind == MessageKind.DATA and len(self._inbox) < WINDOW:
                self._inbox += b"" if self._ending else payload
            elif kind == MessageKind.TAKEN and self._flow.credit + CHUNK <= WINDOW:
                self._flow.credit += CHUNK
            elif kind == MessageKind.ECHO:
                self._has_echoed = True
            elif kind == MessageKind.ENDED:
                is_oom, sentence = json.loads(payload)
                self.end(out_of_memory(self._limits.memory_mb) if is_oom else crashed(printable(clip(sentence, 1000))))
            else:
                raise ValueError(f"a message of kind {kind} is out of turn")
            self._notify()

    def end(self, reason: ExecutionError) -> None:
        with self._changed:
            self._ending = self._ending or reason
            self._notify()

    def _transfer(self, outgoing: Outgoing) -> bytes | None:
        """Send and receive what can be without waiting."""
        with self._changed:
            if self._ending:
                outgoing.clear()
            while outgoing and self._flow.credit > 0:
                self._spend(MessageKind.DATA, outgoing[0][:CHUNK])
                if rest := outgoing.popleft()[CHUNK:]:
                    outgoing.appendleft(rest)
            data, self._inbox = bytes(self._inbox), bytearray()
            for _ in range(self._flow.take(len(data))):
                self.send(MessageKind.TAKEN)
            return data if data or self._ending else None

    def _spend(self, kind: MessageKind, payload: bytes | memoryview) -> None:
        with self._changed:
            self._flow.credit -= len(payload)
            self.send(kind, payload)

    def _wait_for(self, condition: Callable[[], bool], seconds: float = TIMEOUT_SECONDS) -> bool:
        deadline = time.monotonic() + seconds
        with self._changed:
            while not self._changed.wait_for(lambda: self._ending or condition(), WAKE_SECONDS):
                if time.monotonic() > deadline:
                    self.end(crashed(f"The container did not answer within {seconds:g} seconds."))
            return not self._ending

    def _notify(self) -> None:
        self._changed.notify_all()
        if wake := self._wake_task:
            with suppress(RuntimeError):  # The task's loop has closed.
                wake()


class Copy(NamedTuple):
    """One shared file, folder or link, as the messages that make it in the container."""

    kind: MessageKind
    inside: str
    source: Path
    size: int = 0

    def payloads(self) -> Iterator[bytes]:
        start = os.fsencode(self.inside) + b"\0"
        if self.kind is not MessageKind.FILE:
            yield start + (os.fsencode(self.source.as_posix()) if self.kind is MessageKind.LINK else b"")
            return
        try:
            with self.source.open("rb") as file:
                # A file that grows meanwhile is cut at the size that was held against the limit.
                for offset in range(0, self.size or 1, CHUNK):
                    yield start + file.read(min(CHUNK, self.size - offset))
        except OSError as error:
            raise _unreadable(error) from error


def list_copies(paths: Mapping[str, Path], disk_mb: int) -> list[Copy]:
    """`paths` maps each place in the container to the file or folder that goes there."""
    copies, total = [], 0
    try:
        for inside, path in paths.items():
            for copy in _walk(inside, path.resolve()):
                if (total := total + max(copy.size, ENTRY_BYTES)) > disk_mb * MB:
                    raise ConfigurationError(
                        f"Shared paths are copied into the container, and with {path} they take more than "
                        f"{disk_mb:,} MB. Share less, or raise SandboxLimits(disk_mb=...)."
                    )
                copies.append(copy)
    except OSError as error:
        raise _unreadable(error) from error
    return copies


def _walk(inside: str, root: Path) -> Iterator[Copy]:
    """Leaves out links that lead outside `root`, and whatever is neither a file nor a folder."""
    pending = [(inside, root)]
    for place, path in pending:
        if (target := Path(os.path.realpath(path))) != path:  # Unlike `is_symlink`, this also sees Windows' junctions.
            if target.is_relative_to(root):
                yield Copy(MessageKind.LINK, place, Path(os.path.relpath(target, path.parent)))
        elif path.is_dir():
            yield Copy(MessageKind.FOLDER, place, path)
            pending += [(f"{place}/{child.name}", child) for child in path.iterdir()]
        elif path.is_file() or path is root:
            yield Copy(MessageKind.FILE, place, path, path.stat().st_size)


def _unreadable(error: OSError) -> ConfigurationError:
    return ConfigurationError(f"A shared path cannot be copied into the container: {error}.")
