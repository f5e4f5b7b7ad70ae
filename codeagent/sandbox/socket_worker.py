"""A worker at the other end of a socket, on a Linux host."""

from __future__ import annotations

import select
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from codeagent.sandbox.worker import Outgoing, Worker

assert sys.platform == "linux"

_READ_BYTES = 2**18
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class SocketWorker(Worker):
    """Waiting on it takes no thread. A subclass extends `kill` and `close` to reach the process."""

    def __init__(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        self._channel = channel
        self._in_use = threading.Lock()
        self._closed = False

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
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.kill()
        self._closed = True
        self._close_if_unused()

    def _transfer(self, outgoing: Outgoing) -> bytes | None:
        """Send and receive what can be without waiting."""
        try:
            while outgoing:
                sent = self._channel.send(outgoing[0], _NO_SIGPIPE)
                if rest := outgoing.popleft()[sent:]:
                    outgoing.appendleft(rest)
        except BlockingIOError:
            pass
        except OSError:  # It has ended, but may have left a last message.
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
        if self._closed and self._in_use.acquire(blocking=False):
            self._channel.close()
            self._in_use.release()
