"""HTTP exchanges, blocking or async, over connections that all models in the process share.

Redirects are never followed, so a key goes to one address only. httpcore2 speaks the protocol, with two parts replaced:

- Its pool looks at every connection twice for each request, which is most of the work with hundreds in flight. So a
  pool only makes each connection, through a proxy if there is one, and `_IdleConnections` keeps them.
- Its timeouts apply to each read, so a trickling server could hold a call for ever, and a blocked read cannot be
  interrupted. So each connection is its own network backend, which obeys the deadline of the call that is using it.
  Writes wait for the next read, so that the head and body of a request leave together.
"""

from __future__ import annotations

import asyncio
import atexit
import math
import os
import socket
import ssl
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Generic, Protocol, TypeVar
from urllib.parse import unquote, urlsplit

import httpcore2

from codeagent.core.cancel import interruptibly
from codeagent.core.errors import ConfigurationError, ErrorCode, ModelError
from codeagent.core.model import CallOptions
from codeagent.models.connecting import HEAD_START_SECONDS, connect
from codeagent.models.endpoint import Address, HttpRequest, safe_excerpt

T_co = TypeVar("T_co", covariant=True)

CONNECT_SECONDS = 10.0
IDLE_SECONDS = 30.0
_WRITE_BYTES = 2**18
_NETWORK_ERRORS = (
    OSError,
    httpcore2.NetworkError,
    httpcore2.TimeoutException,
    httpcore2.ProtocolError,
    httpcore2.ProxyError,
    httpcore2.UnsupportedProtocol,
)


class Receiver(Protocol[T_co]):
    """Makes results out of a reply's bytes, with no I/O."""

    def begin(self, status: int, headers: dict[str, str]) -> None: ...

    def feed(self, chunk: bytes) -> Iterable[T_co]: ...

    def end(self) -> Iterable[T_co]: ...


def exchange(request: HttpRequest, receiver: Receiver[T_co], options: CallOptions) -> Generator[T_co, None, None]:
    """Send the request and yield the receiver's results. Closing the generator closes the connection."""
    connection = _blocking_connections.take(request.address)
    with _supervised(connection, request, options):
        response = connection.send(_outgoing(request))
        receiver.begin(response.status, _headers(response))
        for chunk in response.iter_stream():
            yield from receiver.feed(chunk)
        response.close()
    _blocking_connections.put_back(request.address, connection)
    yield from receiver.end()


async def exchange_async(
    request: HttpRequest, receiver: Receiver[T_co], options: CallOptions
) -> AsyncGenerator[T_co, None]:
    connections = await _loop_connections()
    connection = connections.take(request.address)
    with _supervised(connection, request, options):
        response = await connection.send(_outgoing(request))
        receiver.begin(response.status, _headers(response))
        async with aclosing(response.aiter_stream()) as chunks:
            async for chunk in chunks:
                for result in receiver.feed(chunk):
                    yield result
        await response.aclose()
    connections.put_back(request.address, connection)
    for result in receiver.end():
        yield result


@contextmanager
def _supervised(
    connection: _Connection | _AsyncConnection, request: HttpRequest, options: CallOptions
) -> Iterator[None]:
    """Apply the call's deadline and cancel signal to the block, and close the connection if the block fails."""
    started = time.monotonic()
    seconds = options.seconds if request.streaming else min(options.seconds, request.timeout)

    def allowance() -> float:
        """How long the next network operation may take."""
        left = started + seconds - time.monotonic()
        if left <= 0 or options.cancel.is_set():
            raise TimeoutError
        return min(left, request.timeout, 86400.0)

    connection.allowance = allowance
    try:
        with options.cancel.calling(connection.interrupt):
            yield
        if options.cancel.is_set():
            raise ConnectionAbortedError
    except BaseException as error:
        connection.close()
        if not isinstance(error, _NETWORK_ERRORS):
            raise
        if options.cancel.is_set():
            raise ModelError(f"The call to {request.address.origin} was cancelled.") from None
        raise _network_failure(error, request, time.monotonic() - started) from None


def _network_failure(error: Exception, request: HttpRequest, waited: float) -> ModelError:
    origin = request.address.origin
    if isinstance(error, TimeoutError | httpcore2.TimeoutException):
        message = f"{origin} had not finished its reply after {waited:.1f} seconds."
        return ModelError(message, code=ErrorCode.LLM_TIMEOUT, retryable=True)
    reason = safe_excerpt(str(error), request.secrets, 300) or type(error).__name__
    if isinstance(error, ssl.SSLCertVerificationError) or "CERTIFICATE_VERIFY_FAILED" in reason:
        return ModelError(f"The certificate of {origin} is not trusted: {reason}. SSL_CERT_FILE can name your own CA.")
    return ModelError(f"The connection to {origin} failed: {reason}. Is the server running there?", retryable=True)


def _outgoing(request: HttpRequest) -> httpcore2.Request:
    address = request.address
    headers = {
        "host": address.authority,
        "user-agent": "codeagent",
        "accept-encoding": "identity",
        **request.headers,
        "content-length": str(len(request.body)),
    }
    url = httpcore2.URL(scheme=address.scheme, host=address.host, port=address.port, target=request.target)
    return httpcore2.Request(request.method, url, headers=list(headers.items()), content=request.body)


def _headers(response: httpcore2.Response) -> dict[str, str]:
    return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in response.headers}


class _Connection(httpcore2.NetworkBackend, httpcore2.NetworkStream):
    allowance: Callable[[], float]
    _http: httpcore2.ConnectionInterface | None = None
    _stream: httpcore2.NetworkStream
    _unsent = b""

    def __init__(self, address: Address) -> None:
        self._pool = httpcore2.ConnectionPool(network_backend=self, **_route(address))

    def send(self, request: httpcore2.Request) -> httpcore2.Response:
        if self._http:
            with suppress(httpcore2.ConnectionNotAvailable):  # It has been closed, and nothing was sent.
                return self._http.handle_request(request)
        self._http = self._pool.create_connection(request.url.origin)
        return self._http.handle_request(request)

    def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore2.NetworkStream:
        self._stream = connect(host, port, min(self.allowance(), CONNECT_SECONDS))
        _keep_alive(self._stream.get_extra_info("socket"))
        return self

    def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore2.NetworkStream:
        self._stream = self._stream.start_tls(ssl_context, server_hostname, min(self.allowance(), CONNECT_SECONDS))
        return self

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        unsent, self._unsent = self._unsent, b""
        with suppress(httpcore2.WriteError):  # A server that stops reading may have sent an error to read.
            for start in range(0, len(unsent), _WRITE_BYTES):
                self._stream.write(unsent[start : start + _WRITE_BYTES], self.allowance())
        return interruptibly(partial(self._stream.read, max_bytes), self.allowance(), httpcore2.ReadTimeout)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._unsent += buffer

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)

    def close(self) -> None:
        with suppress(AttributeError):  # It has not connected.
            self._stream.close()

    def interrupt(self) -> None:
        with suppress(AttributeError, OSError):  # Not SSLSocket.shutdown, which drops state that a reader is using.
            socket.socket.shutdown(self._stream.get_extra_info("socket"), socket.SHUT_RDWR)


class _AsyncConnection(httpcore2.AsyncNetworkBackend, httpcore2.AsyncNetworkStream):
    allowance: Callable[[], float]
    _http: httpcore2.AsyncConnectionInterface | None = None
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter
    _unsent = b""

    def __init__(self, address: Address) -> None:
        self._pool = httpcore2.AsyncConnectionPool(network_backend=self, **_route(address))
        self._loop = asyncio.get_running_loop()

    async def send(self, request: httpcore2.Request) -> httpcore2.Response:
        if self._http:
            with suppress(httpcore2.ConnectionNotAvailable):
                return await self._http.handle_async_request(request)
        self._http = self._pool.create_connection(request.url.origin)
        return await self._http.handle_async_request(request)

    async def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore2.AsyncNetworkStream:
        async with asyncio.timeout(min(self.allowance(), CONNECT_SECONDS)):
            self._reader, self._writer = await asyncio.open_connection(
                host, port, happy_eyeballs_delay=HEAD_START_SECONDS
            )
        _keep_alive(self._writer.get_extra_info("socket"))
        return self

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore2.AsyncNetworkStream:
        async with asyncio.timeout(min(self.allowance(), CONNECT_SECONDS)):
            await self._writer.start_tls(ssl_context, server_hostname=server_hostname)
        return self

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        async with asyncio.timeout(self.allowance()):
            unsent, self._unsent = self._unsent, b""
            if unsent:
                self._writer.write(unsent)  # The body is in memory already, so draining would save nothing.
            return await self._reader.read(max_bytes)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._unsent += buffer

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":
            return self._reader.at_eof() or self._writer.is_closing()
        return self._writer.get_extra_info(info)

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        with suppress(AttributeError, RuntimeError):  # It has not connected, or the loop has been closed.
            self._writer.transport.abort()

    def interrupt(self) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.close)


def _keep_alive(connection: socket.socket) -> None:
    """Keep routers from forgetting a connection while a model thinks in silence for minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if option := getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None):
        with suppress(OSError):  # A system may name the option and yet lack it.
            connection.setsockopt(socket.IPPROTO_TCP, option, 60)


C = TypeVar("C", _Connection, _AsyncConnection)


class _IdleConnections(Generic[C]):
    """Safe between threads without a lock, since each step is one operation on a dict or a deque."""

    def __init__(self, kind: type[C]) -> None:
        self._kind: type[C] = kind
        self._idle: dict[str, deque[tuple[float, C]]] = {}

    def take(self, address: Address) -> C:
        self.close_idle_since(time.monotonic() - IDLE_SECONDS)
        with suppress(KeyError, IndexError):
            return self._idle[address.origin].pop()[1]
        return self._kind(address)

    def put_back(self, address: Address, connection: C) -> None:
        self._idle.setdefault(address.origin, deque()).append((time.monotonic(), connection))

    def close_idle_since(self, moment: float = math.inf) -> None:
        for waiting in list(self._idle.values()):
            with suppress(IndexError):
                while waiting and waiting[0][0] <= moment:
                    waiting.popleft()[1].close()


_blocking_connections = _IdleConnections(_Connection)
_by_loop: dict[asyncio.AbstractEventLoop, tuple[_IdleConnections[_AsyncConnection], object]] = {}


async def _loop_connections() -> _IdleConnections[_AsyncConnection]:
    loop = asyncio.get_running_loop()
    if loop not in _by_loop:
        for closed in [other for other in list(_by_loop) if other.is_closed()]:
            _by_loop.pop(closed, None)
        connections = _IdleConnections(_AsyncConnection)
        closer = _close_with_loop(connections)
        _by_loop[loop] = connections, closer
        await anext(closer)
    return _by_loop[loop][0]


async def _close_with_loop(connections: _IdleConnections[_AsyncConnection]) -> AsyncGenerator[None, None]:
    """Close the connections as their loop shuts down. A loop has no hook for that, but closes async generators."""
    try:
        yield
    finally:
        connections.close_idle_since()


def _route(address: Address) -> dict[str, Any]:
    sources = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    return {"ssl_context": _tls_context(*sources) if address.scheme == "https" else None, "proxy": _proxy(address)}


@cache
def _tls_context(*_cache_key: str | None) -> ssl.SSLContext:
    try:
        return httpcore2.default_ssl_context()
    except OSError as error:
        raise ConfigurationError(f"The certificates in SSL_CERT_FILE or SSL_CERT_DIR cannot be read: {error}") from None


def _proxy(address: Address) -> httpcore2.Proxy | None:
    if address.host in ("localhost", "127.0.0.1", "::1"):
        return None
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    if not (url := proxies.get(address.scheme) or proxies.get("all")) or proxy_bypass(address.authority):
        return None
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme.startswith("socks") and find_spec("socksio") is None:
        raise ConfigurationError("The proxy that is set is a SOCKS proxy, which needs: pip install socksio")
    login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    return httpcore2.Proxy(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", auth=login)


atexit.register(_blocking_connections.close_idle_since)
if hasattr(os, "register_at_fork"):
    # Two processes on one connection would read each other's replies. Closing the child's copy leaves the parent's.
    os.register_at_fork(after_in_child=_blocking_connections.close_idle_since)
