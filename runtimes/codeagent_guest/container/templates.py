"""Starts templates in the container and takes workers from them. `linux.template` describes the conversation."""

from __future__ import annotations

import asyncio
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any, NamedTuple

from codeagent_guest.container.messages import HOME
from codeagent_guest.folders import remove_folder

assert sys.platform == "linux"

if sys.platform != "linux":
    raise ImportError("This module runs only inside a Linux container.")

_BOOTSTRAP = f"""\
import json, sys
sys.path.insert(0, "{HOME}/guest")
from codeagent_guest.linux.template import main
main(json.loads(sys.argv.pop()))
"""


class Fork(NamedTuple):
    template: Template
    pid: int
    channel: socket.socket

    @property
    def folder(self) -> str:
        return os.path.join(self.template.root, str(self.pid))

    def release(self) -> None:
        self.channel.close()
        self.template.tell(b"release %d" % self.pid)


class Template:
    def __init__(self, settings: dict[str, Any], spares: int) -> None:
        self.root = tempfile.mkdtemp(dir=HOME)
        self._spares = spares
        self._turn = asyncio.Lock()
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
        async with self._turn:
            if self._is_ready:
                return
            greeting, _ = await self._receive()
            if greeting != b"ready":
                raise self._died(greeting.decode(errors="replace"))
            self._is_ready = True
            for _spare in range(self._spares):
                self.tell(b"fork")

    async def take(self) -> Fork:
        await self.wait_until_ready()
        async with self._turn:
            for _ in range(self._spares + 2):  # Something may have killed the spares, or the template.
                self.tell(b"fork")
                message, descriptors = await self._receive()
                if not descriptors:
                    raise OSError(message.decode())
                fork = Fork(self, int(message), socket.socket(fileno=descriptors[0]))
                if not _has_news(fork.channel):  # A new worker is silent.
                    return fork
                fork.release()
        raise OSError("its workers die as they start")

    def tell(self, message: bytes) -> None:
        with suppress(OSError):  # The next `take` finds out that it has died.
            self._control.send(message)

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


class Templates:
    """A template for each set of preloaded libraries, started when it is first asked for."""

    def __init__(self, settings: dict[str, Any], spares: int) -> None:
        self._settings = settings
        self._spares = spares
        self._templates: dict[tuple[str, ...], Template] = {}

    def __getitem__(self, preloads: tuple[str, ...]) -> Template:
        if preloads not in self._templates or self._templates[preloads].has_died:
            self._templates[preloads] = Template(self._settings | {"warm": preloads}, self._spares)
        return self._templates[preloads]


def _has_news(connection: socket.socket) -> bool:
    return bool(select.select([connection], [], [], 0)[0])


async def _readable(connection: socket.socket) -> None:
    if _has_news(connection):
        return
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection)
