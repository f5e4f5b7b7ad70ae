"""Network backends for httpcore2 that obey a whole call's deadline and can be cut from another thread.

httpcore2's own timeouts apply to each read, so a trickling server could hold a call for ever, and it offers no way to
interrupt a blocked read. Each backend here serves one connection, and `clock` is that of the call now using it.
Writes wait for the next read, so that the head and body of a request leave together.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpcore2

from codeagent.core.cancel import CancelSignal

CONNECT_SECONDS = 10.0
_WRITE_BYTES = 2**18


@dataclass(frozen=True, slots=True)
class Clock:
    deadline: float
    longest_silence: float
    cancel: CancelSignal

    def allowance(self) -> float:
        """How long the next network operation may take."""
        left = self.deadline - time.monotonic()
        if left <= 0 or self.cancel.is_set():
            raise TimeoutError
        return min(left, self.longest_silence, 86400.0)


class BlockingSocket(httpcore2.NetworkBackend, httpcore2.NetworkStream):
    clock: Clock
    _stream: httpcore2.NetworkStream | None = None
    _unsent = b""

    def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore2.NetworkStream:
        self._stream = httpcore2.SyncBackend().connect_tcp(host, port, min(self.clock.allowance(), CONNECT_SECONDS))
        _keep_alive(self._stream.get_extra_info("socket"))
        return self

    def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore2.NetworkStream:
        self._stream = self._open.start_tls(ssl_context, server_hostname, min(self.clock.allowance(), CONNECT_SECONDS))
        return self

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        unsent, self._unsent = self._unsent, b""
        with suppress(httpcore2.WriteError):  # A server that refuses a request early may have said why.
            for start in range(0, len(unsent), _WRITE_BYTES):
                self._open.write(unsent[start : start + _WRITE_BYTES], self.clock.allowance())
        return self._open.read(max_bytes, self.clock.allowance())

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._unsent += buffer

    def get_extra_info(self, info: str) -> Any:
        return self._open.get_extra_info(info)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def interrupt(self) -> None:
        if self._stream is not None:
            with suppress(OSError):  # The plain socket's method: SSLSocket's would drop state that a reader is using.
                socket.socket.shutdown(self._stream.get_extra_info("socket"), socket.SHUT_RDWR)

    @property
    def _open(self) -> httpcore2.NetworkStream:
        assert self._stream is not None
        return self._stream


class AsyncioSocket(httpcore2.AsyncNetworkBackend, httpcore2.AsyncNetworkStream):
    clock: Clock
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter | None = None
    _unsent = b""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    async def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore2.AsyncNetworkStream:
        async with asyncio.timeout(min(self.clock.allowance(), CONNECT_SECONDS)):
            self._reader, self._writer = await asyncio.open_connection(host, port)
        _keep_alive(self._writer.get_extra_info("socket"))
        return self

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore2.AsyncNetworkStream:
        async with asyncio.timeout(min(self.clock.allowance(), CONNECT_SECONDS)):
            await self._open.start_tls(ssl_context, server_hostname=server_hostname)
        return self

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        async with asyncio.timeout(self.clock.allowance()):
            unsent, self._unsent = self._unsent, b""
            if unsent:
                self._open.write(unsent)  # It is in memory already, so there is no point in draining.
            return await self._reader.read(max_bytes)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._unsent += buffer

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":
            return self._reader.at_eof() or self._open.is_closing()
        return self._open.get_extra_info(info)

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        if self._writer is not None:
            with suppress(RuntimeError):  # The loop has been closed.
                self._writer.transport.abort()

    def interrupt(self) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.close)

    @property
    def _open(self) -> asyncio.StreamWriter:
        assert self._writer is not None
        return self._writer


def _keep_alive(connection: socket.socket) -> None:
    """Keep routers from forgetting a connection while a model thinks in silence for minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if option := getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None):
        connection.setsockopt(socket.IPPROTO_TCP, option, 60)
