"""The process's open connections, shared by all models.

httpcore2's pool looks at every connection twice for each request, which is most of the work with hundreds in flight.
So each connection has a pool of its own, which still reconnects and speaks to proxies, and the idle ones wait here.
"""

from __future__ import annotations

import asyncio
import atexit
import math
import os
import ssl
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any, Generic, TypeVar
from urllib.parse import unquote, urlsplit

import httpcore2

from codeagent.core.errors import ConfigurationError
from codeagent.models.service import Address
from codeagent.models.sockets import AsyncioSocket, BlockingSocket

IDLE_SECONDS = 30.0


class Connection:
    def __init__(self, address: Address) -> None:
        self.socket = BlockingSocket()
        self.pool = httpcore2.ConnectionPool(network_backend=self.socket, **_route(address))


class AsyncConnection:
    def __init__(self, address: Address) -> None:
        self.socket = AsyncioSocket()
        self.pool = httpcore2.AsyncConnectionPool(network_backend=self.socket, **_route(address))


C = TypeVar("C", Connection, AsyncConnection)


class IdleConnections(Generic[C]):
    """Safe between threads without a lock, since each step is one operation on a dict or a deque."""

    def __init__(self, kind: type[C]) -> None:
        self._kind: type[C] = kind
        self._idle: dict[str, deque[tuple[float, C]]] = {}

    def take(self, address: Address) -> C:
        with suppress(KeyError, IndexError):
            since, connection = self._idle[address.origin].pop()
            if time.monotonic() - since < IDLE_SECONDS:
                return connection
            connection.socket.close()
        return self._kind(address)

    def put_back(self, address: Address, connection: C) -> None:
        now = time.monotonic()
        self._idle.setdefault(address.origin, deque()).append((now, connection))
        self.close_idle_since(now - IDLE_SECONDS)

    def close_idle_since(self, moment: float = math.inf) -> None:
        for waiting in list(self._idle.values()):
            with suppress(IndexError):
                while waiting and waiting[0][0] < moment:
                    waiting.popleft()[1].socket.close()


blocking_connections = IdleConnections(Connection)
_by_loop: dict[asyncio.AbstractEventLoop, tuple[IdleConnections[AsyncConnection], object]] = {}


async def loop_connections() -> IdleConnections[AsyncConnection]:
    loop = asyncio.get_running_loop()
    if loop not in _by_loop:
        for closed in [other for other in list(_by_loop) if other.is_closed()]:
            _by_loop.pop(closed, None)
        connections = IdleConnections(AsyncConnection)
        closer = _close_with_loop(connections)
        _by_loop[loop] = connections, closer
        await anext(closer)
    return _by_loop[loop][0]


async def _close_with_loop(connections: IdleConnections[AsyncConnection]) -> AsyncGenerator[None, None]:
    """A loop closes its unfinished async generators as it shuts down, which is the only notice it gives."""
    try:
        yield
    finally:
        connections.close_idle_since()


def _route(address: Address) -> dict[str, Any]:
    return {"ssl_context": _tls_context() if address.scheme == "https" else None, "proxy": _proxy(address)}


def _tls_context() -> ssl.SSLContext:
    return _load_certificates(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _load_certificates(*_cache_key: str | None) -> ssl.SSLContext:
    try:
        return httpcore2.default_ssl_context()
    except OSError as error:
        raise ConfigurationError(f"The certificates in SSL_CERT_FILE or SSL_CERT_DIR cannot be read: {error}") from None


def _proxy(address: Address) -> httpcore2.Proxy | None:
    names = (f"{address.scheme}_proxy", "all_proxy")
    url = next(filter(None, (os.environ.get(name) or os.environ.get(name.upper()) for name in names)), None)
    if url is None or address.host in ("localhost", "127.0.0.1", "::1"):
        return None
    from urllib.request import proxy_bypass

    if proxy_bypass(address.authority):
        return None
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme.startswith("socks") and find_spec("socksio") is None:
        raise ConfigurationError("The environment names a SOCKS proxy, which needs: pip install socksio")
    login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    return httpcore2.Proxy(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", auth=login)


atexit.register(blocking_connections.close_idle_since)
if hasattr(os, "register_at_fork"):
    # Two processes on one connection would read each other's replies. Closing the child's copy leaves the parent's.
    os.register_at_fork(after_in_child=blocking_connections.close_idle_since)
