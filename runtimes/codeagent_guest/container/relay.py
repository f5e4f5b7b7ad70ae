"""The container's first process. It carries each sandbox's bytes between the host and a worker.

Users' data passes through here, so templates are other programs, never forks of this one. It exits when its standard
input closes, which the engine does when the host has gone, and the kernel then kills all else in the container.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

from codeagent_guest.container.messages import CHUNK, COPIES, HEADER, Message, Splitter, Window, pack
from codeagent_guest.container.packages import metadata_folders, modules_of
from codeagent_guest.container.templates import Fork, Templates
from codeagent_guest.folders import remove_folder
from codeagent_guest.linux import kernel
from codeagent_guest.linux.meter import Meter, describe_exit, exit_code

if sys.platform != "linux":
    raise ImportError("This module runs only inside a Linux container.")

_SPARES = 2
_METER_SECONDS = 0.025
_MEMORY_EVENTS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")  # cgroup v2 and v1


class Channel:
    """One sandbox. Cancelling `task` kills its worker and removes its files."""

    def __init__(self, number: int, templates: Templates, preloads: tuple[str, ...]) -> None:
        self._number = number
        self._requests: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue()
        self._window = Window()
        self._credited = asyncio.Event()
        self._copies: set[Path] = set()
        self.task = asyncio.create_task(self._serve(templates, preloads))

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == Message.TAKEN:
            self._window.credit += CHUNK
            self._credited.set()
        else:
            self._requests.put_nowait((kind, payload))

    async def _serve(self, templates: Templates, preloads: tuple[str, ...]) -> None:
        try:
            await self._attend(await templates[preloads].take())
        except Exception as error:
            _report(Message.ENDED, self._number, [False, f"The container could not run a worker: {error!r}."])

    async def _attend(self, fork: Fork) -> None:
        fork.channel.setblocking(False)
        try:
            async with asyncio.TaskGroup() as tasks:
                for work in (self._feed, self._forward, self._measure):
                    tasks.create_task(work(fork))
        finally:
            fork.release()
            for folder in self._copies:
                remove_folder(str(folder))

    async def _feed(self, fork: Fork) -> None:
        while True:
            kind, payload = await self._requests.get()
            if kind == Message.DATA:
                with suppress(OSError):  # It has ended, but may have left a last message.
                    await asyncio.get_running_loop().sock_sendall(fork.channel, payload)
            elif kind == Message.ECHO:
                _send(Message.ECHO, self._number)
            else:
                self._store(kind, payload)
            for _ in range(self._window.take(len(payload))):
                _send(Message.TAKEN, self._number)

    def _store(self, kind: int, payload: bytes) -> None:
        name, _, content = payload.partition(b"\0")
        path = Path(os.fsdecode(name))
        self._copies.add(Path(COPIES, path.relative_to(COPIES).parts[0]))
        try:
            (path if kind == Message.FOLDER else path.parent).mkdir(parents=True, exist_ok=True)
            if kind == Message.LINK:
                path.symlink_to(os.fsdecode(content))
            elif kind == Message.FILE:
                with path.open("ab") as file:
                    file.write(content)
        except OSError as error:
            _report(Message.ENDED, self._number, [False, f"A shared path could not be copied in: {error}."])

    async def _forward(self, fork: Fork) -> None:
        loop, kills_before = asyncio.get_running_loop(), _memory_kills()
        with suppress(OSError):
            while data := await loop.sock_recv(fork.channel, CHUNK):
                _send(Message.DATA, self._number, data)
                self._window.credit -= len(data)
                while self._window.credit <= 0:
                    self._credited.clear()
                    await self._credited.wait()
        code = exit_code(fork.pid)
        out_of_memory = code == -signal.SIGKILL and _memory_kills() > kills_before
        _report(Message.ENDED, self._number, [out_of_memory, describe_exit(code)])

    async def _measure(self, fork: Fork) -> None:
        meter, reported = Meter(fork.pid, fork.folder), None
        while True:
            await asyncio.sleep(_METER_SECONDS)
            if (usage := meter.read()) and usage != reported:
                _report(Message.USAGE, self._number, reported := usage)


def main(settings: dict[str, Any]) -> None:
    kernel.forbid_tracing()  # Code that has the container to itself must not be able to hold this process up.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the orphans.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A first process gets only the signals that it handles.
    asyncio.new_event_loop().run_until_complete(_serve(settings))


async def _serve(settings: dict[str, Any]) -> None:
    is_shared = not settings["alone_in_container"]
    templates = Templates(settings, _SPARES if is_shared else 0)
    splitter, channels = Splitter(HEADER), dict[int, Channel]()

    def read_input() -> None:
        for kind, number, payload in splitter.feed(os.read(0, CHUNK) or os._exit(0)):
            if kind == Message.OPEN:
                channels[number] = Channel(number, templates, tuple(payload.decode().split()))
            elif kind == Message.CLOSE:
                channels.pop(number).task.cancel()
            else:
                channels[number].receive(kind, payload)

    asyncio.get_running_loop().add_reader(0, read_input)
    confines = is_shared and await _can_confine(templates)
    _report(Message.HELLO, 0, [confines, metadata_folders(), modules_of(settings["requirements"])])
    await asyncio.Event().wait()


async def _can_confine(templates: Templates) -> bool:
    try:
        await templates[()].wait_until_ready()
    except OSError:
        return False
    return True


def _memory_kills() -> int:
    """How many of the container's processes the kernel has killed for lack of memory."""
    for path in _MEMORY_EVENTS:
        with suppress(OSError), open(path, "rb", 0) as events:
            if found := re.search(rb"oom_kill (\d+)", events.read()):
                return int(found[1])
    return 0


def _send(kind: Message, number: int, payload: bytes = b"") -> None:
    """The host always reads, so this waits only briefly."""
    message = memoryview(pack(kind, number, payload))
    while message:
        message = message[os.write(1, message) :]


def _report(kind: Message, number: int, value: Any) -> None:
    _send(kind, number, json.dumps(value).encode())
