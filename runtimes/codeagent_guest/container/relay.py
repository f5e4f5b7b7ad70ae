"""The container's first process. It carries each sandbox's bytes between the host and a worker.

Users' data passes through here, so templates are other programs, never forks of this one. It exits when its standard
input closes, which the engine does when the host has gone, and the kernel then kills all else in the container.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

from codeagent_guest.container.messages import CHUNK, COPIES, HEADER, HOME, FlowControl, MessageKind, Splitter, pack
from codeagent_guest.linux import kernel
from codeagent_guest.linux.meter import BIRTH, UsageMeter, describe_exit, exit_code, is_readable
from codeagent_guest.resources import remove_folder

_BOOTSTRAP = f"""\
import json, sys
sys.path.insert(0, "{HOME}/guest")
from codeagent_guest.linux.template import main
main(json.loads(sys.argv.pop()))
"""

_SPARES = 2
_METER_SECONDS = 0.025
_MEMORY_EVENTS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")  # cgroup v2 and v1


@dataclass
class WorkerHandle:
    """`name` is a worker's pid, or a fork's ticket. A fork's pid is known once it is `born`."""

    template: AsyncTemplateClient
    name: str
    channel: socket.socket
    pid: int = 0
    pidfd: int | None = None
    is_released: bool = False

    @property
    def folder(self) -> str:
        return os.path.join(self.template.root, self.name)

    def expect_fork(self, name: str) -> WorkerHandle:
        ours, theirs = socket.socketpair()
        with theirs:
            self.template.send(f"permit {self.name} {name}".encode(), theirs.fileno())
        return WorkerHandle(self.template, name, ours)

    async def born(self) -> None:
        await _readable(self.channel)
        message, (self.pidfd,), _, _ = socket.recv_fds(self.channel, BIRTH.size, 1)
        (self.pid,) = BIRTH.unpack(message)

    def release(self) -> None:
        if not self.is_released:
            self.is_released = True
            self.template.send(f"release {self.name}".encode())

    def close(self) -> None:
        self.release()
        self.channel.close()
        if self.pidfd is not None:
            os.close(self.pidfd)


class AsyncTemplateClient:
    """Starts a template process in the container, and takes workers from it. `linux.template` gives the protocol."""

    def __init__(self, settings: dict[str, Any], spares: int) -> None:
        self.root = tempfile.mkdtemp(dir=HOME)
        self._spares = spares
        self._lock = asyncio.Lock()
        self._is_ready = False
        self.has_died = False
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", "-X", "utf8", "-c", _BOOTSTRAP, json.dumps(settings | {"root": self.root})]
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )

    async def wait_until_ready(self) -> None:
        """Raises `OSError` with the template's reason if it cannot serve."""
        async with self._lock:
            if self._is_ready:
                return
            first_message, _ = await self._receive()
            if first_message != b"ready":
                raise self._died(first_message.decode(errors="replace"))
            self._is_ready = True
            for _spare in range(self._spares):
                self.send(b"fork")

    async def take(self) -> WorkerHandle:
        await self.wait_until_ready()
        async with self._lock:
            for _ in range(self._spares + 2):  # Something may have killed the spares, or the template.
                self.send(b"fork")
                message, descriptors = await self._receive()
                if not descriptors:
                    raise OSError(message.decode())
                worker = WorkerHandle(self, message.decode(), socket.socket(fileno=descriptors[0]), int(message))
                if not is_readable(worker.channel):  # A new worker sends nothing, so data means that it has died.
                    return worker
                worker.close()
        raise OSError("its workers die as they start")

    def send(self, message: bytes, *descriptors: int) -> None:
        with suppress(OSError):  # The next `take` notices if the template has died.
            socket.send_fds(self._control, [message], descriptors)

    async def _receive(self) -> tuple[bytes, list[int]]:
        # A dead template's spares are still on offer, and may look alive for a moment.
        if not self.has_died and not (self._is_ready and self._process.poll() is not None):
            await _readable(self._control)
            with suppress(OSError):
                message, descriptors, _, _ = socket.recv_fds(self._control, 1024, 1)
                if message:
                    return message, descriptors
        raise self._died("its template process ended")

    def _died(self, reason: str) -> OSError:
        self.has_died = True
        self._control.close()
        remove_folder(self.root)
        return OSError(reason)


async def _readable(connection: socket.socket) -> None:
    if is_readable(connection):
        return
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection)


class Channel:
    """One sandbox."""

    _readers: ClassVar[Counter[Path]] = Counter()  # Of each copy of a shared path. A fork reads its parent's.

    def __init__(self, number: int, take: Callable[[], Awaitable[WorkerHandle]] | None) -> None:
        self._number = number
        self._requests: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue()
        self._flow = FlowControl()
        self._credited = asyncio.Event()
        self._copies: set[Path] = set()
        self._worker: WorkerHandle | None = None
        self._task = asyncio.create_task(self._serve(take))
        self._task.add_done_callback(self._clear_up)

    def fork(self, number: int, ticket: str) -> Channel:
        """The permit goes out at once, ahead of the request that the host sends to the parent next."""
        fork = Channel(number, None)
        fork._copies = self._copies.copy()
        self._readers.update(self._copies)
        with suppress(OSError):
            fork._worker = self._worker and self._worker.expect_fork(ticket)
        return fork

    def close(self) -> None:
        """The release goes out at once, so that a fork which runs next finds this sandbox's folder free."""
        if self._worker:
            self._worker.release()
        self._task.cancel()

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == MessageKind.TAKEN:
            self._flow.credit += CHUNK
            self._credited.set()
        else:
            self._requests.put_nowait((kind, payload))

    async def _serve(self, take: Callable[[], Awaitable[WorkerHandle]] | None) -> None:
        try:
            if take:
                self._worker = await take()
            elif self._worker:
                await self._worker.born()
            else:
                raise OSError("its parent cannot be reached")
            await self._carry(self._worker)
        except Exception as error:
            _report(MessageKind.ENDED, self._number, [False, f"The container could not run a worker: {error!r}."])

    async def _carry(self, worker: WorkerHandle) -> None:
        worker.channel.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            for work in (self._feed, self._forward, self._measure):
                tasks.create_task(work(worker))

    def _clear_up(self, _: object) -> None:
        if self._worker:
            self._worker.close()
        self._readers.subtract(self._copies)
        for folder in self._copies:
            if not self._readers[folder]:
                del self._readers[folder]
                remove_folder(str(folder))
        self._copies = set()

    async def _feed(self, worker: WorkerHandle) -> None:
        while True:
            kind, payload = await self._requests.get()
            if kind == MessageKind.DATA:
                with suppress(OSError):  # The worker has ended, but may have left a last message.
                    await asyncio.get_running_loop().sock_sendall(worker.channel, payload)
            elif kind == MessageKind.ECHO:
                _send(MessageKind.ECHO, self._number)
            else:
                self._store(kind, payload)
            for _ in range(self._flow.take(len(payload))):
                _send(MessageKind.TAKEN, self._number)

    def _store(self, kind: int, payload: bytes) -> None:
        name, _, content = payload.partition(b"\0")
        path = Path(os.fsdecode(name))
        if (copy := Path(COPIES, path.relative_to(COPIES).parts[0])) not in self._copies:
            self._copies.add(copy)
            self._readers[copy] += 1
        try:
            (path if kind == MessageKind.FOLDER else path.parent).mkdir(parents=True, exist_ok=True)
            if kind == MessageKind.LINK:
                path.symlink_to(os.fsdecode(content))
            elif kind == MessageKind.FILE:
                with path.open("ab") as file:
                    file.write(content)
        except OSError as error:
            _report(MessageKind.ENDED, self._number, [False, f"A shared path could not be copied in: {error}."])

    async def _forward(self, worker: WorkerHandle) -> None:
        loop, kills_before = asyncio.get_running_loop(), _memory_kills()
        with suppress(OSError):
            while data := await loop.sock_recv(worker.channel, CHUNK):
                _send(MessageKind.DATA, self._number, data)
                self._flow.credit -= len(data)
                while self._flow.credit <= 0:
                    self._credited.clear()
                    await self._credited.wait()
        code = exit_code(worker.pid, worker.pidfd)
        out_of_memory = code == -signal.SIGKILL and _memory_kills() > kills_before
        _report(MessageKind.ENDED, self._number, [out_of_memory, describe_exit(code)])

    async def _measure(self, worker: WorkerHandle) -> None:
        meter, reported = UsageMeter(worker.pid, worker.folder), None
        while True:
            await asyncio.sleep(_METER_SECONDS)
            if (usage := meter.read()) and usage != reported:
                _report(MessageKind.USAGE, self._number, reported := usage)


def main(settings: dict[str, Any]) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Each fork takes two descriptors here.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**16), most))
    kernel.forbid_tracing()  # Code that has the container to itself must not be able to hold this process up.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the orphans.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A first process gets only the signals that it handles.
    asyncio.new_event_loop().run_until_complete(_serve(settings))


async def _serve(settings: dict[str, Any]) -> None:
    is_shared = not settings["alone_in_container"]
    templates: dict[tuple[str, ...], AsyncTemplateClient] = {}
    splitter, channels = Splitter(HEADER), dict[int, Channel]()

    def template(preloads: tuple[str, ...]) -> AsyncTemplateClient:
        """One for each set of preloaded libraries, started when it is first asked for."""
        if preloads not in templates or templates[preloads].has_died:
            templates[preloads] = AsyncTemplateClient(settings | {"warm": preloads}, _SPARES if is_shared else 0)
        return templates[preloads]

    async def take(preloads: tuple[str, ...]) -> WorkerHandle:
        return await template(preloads).take()

    def read_input() -> None:
        for kind, number, payload in splitter.feed(os.read(0, CHUNK) or os._exit(0)):
            if kind == MessageKind.OPEN:
                channels[number] = Channel(number, partial(take, tuple(payload.decode().split())))
            elif kind == MessageKind.FORK:
                parent, ticket = payload.decode().split()
                known = channels.get(int(parent))  # Another of the host's threads may have just closed it.
                channels[number] = known.fork(number, ticket) if known else Channel(number, None)
            elif kind == MessageKind.CLOSE:
                channels.pop(number).close()
            else:
                channels[number].receive(kind, payload)

    asyncio.get_running_loop().add_reader(0, read_input)
    confines = False
    if is_shared:
        with suppress(OSError):
            await template(()).wait_until_ready()
            confines = True
    _report(MessageKind.HELLO, 0, [confines, _metadata_folders(), _modules_of(settings["requirements"])])
    await asyncio.Event().wait()


def _memory_kills() -> int:
    """How many of the container's processes the kernel has killed for lack of memory."""
    for path in _MEMORY_EVENTS:
        with suppress(OSError), open(path, "rb", 0) as events:
            if found := re.search(rb"oom_kill (\d+)", events.read()):
                return int(found[1])
    return 0


def _send(kind: MessageKind, number: int, payload: bytes = b"") -> None:
    """The host always reads, so this waits only briefly."""
    message = memoryview(pack(kind, number, payload))
    while message:
        message = message[os.write(1, message) :]


def _report(kind: MessageKind, number: int, value: Any) -> None:
    _send(kind, number, json.dumps(value).encode())


def _metadata_folders() -> list[str]:
    """They tell the host what is installed, with nothing imported."""
    return [name for folder in sys.path if os.path.isdir(folder) for name in os.listdir(folder) if "-info" in name]


def _modules_of(requirements: list[str]) -> dict[str, str]:
    """The import names that these pip requirements provide, with their versions."""
    modules: dict[str, str] = {}
    for requirement in requirements:
        from importlib import metadata  # Slow to import, and seldom needed.

        with suppress(metadata.PackageNotFoundError):  # The requirement is a URL, or its marker did not apply.
            package = metadata.distribution(re.split(r"[^\w.-]", requirement)[0])
            names = (re.fullmatch(r"([A-Za-z]\w*)(/__init__)?\.py", str(file)) for file in package.files or ())
            modules |= dict.fromkeys([name[1] for name in names if name], package.version)
    return modules
