"""HTTP exchanges, blocking or async, over connections that all models in the process share.

Redirects are never followed, so a key goes to one address only. h11 speaks the protocol. No HTTP client lies between:

- httpcore2's pool looks at every connection twice for each request, which is most of the work with hundreds in flight.
- Its timeouts apply to each read, so a trickling server could hold a call for ever, and a blocked read cannot be
  interrupted. Here a connection obeys the deadline of the call that is using it.
"""

from __future__ import annotations

import asyncio
import atexit
import math
import os
import socket
import ssl
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Generic, Protocol, TypeVar

import h11
import httpcore2

from codeagent.core.cancel import interruptibly
from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.model import CallOptions
from codeagent.models.connecting import connect, connect_async
from codeagent.models.endpoint import Address, HttpRequest, safe_excerpt
from codeagent.models.route import Route, StartTls, next_step

T_co = TypeVar("T_co", covariant=True)

CONNECT_SECONDS = 10.0
IDLE_SECONDS = 30.0
LARGEST_HEAD = 100 * 1024
_READ_BYTES, _WRITE_BYTES = 2**16, 2**18
_HEADERS = {"user-agent": "codeagent", "accept-encoding": "identity"}
_NETWORK_ERRORS = (OSError, h11.ProtocolError, httpcore2.NetworkError, httpcore2.TimeoutException)


class Receiver(Protocol[T_co]):
    """Makes results out of a reply's bytes, with no I/O."""

    def begin(self, status: int, headers: dict[str, str]) -> None: ...

    def feed(self, chunk: bytes) -> Iterable[T_co]: ...

    def end(self) -> Iterable[T_co]: ...


def exchange(request: HttpRequest, receiver: Receiver[T_co], options: CallOptions) -> Generator[T_co, None, None]:
    """Send the request and yield the receiver's results. Closing the generator closes the connection."""
    connection = _blocking_connections.take(request.address)
    with _supervised(connection, request, options):
        if not connection.is_reusable:
            connection.open(Route(request.address))
        connection.start(request)
        while connection.awaits_reply:
            yield from connection.feed(connection.receive(), receiver)
    _blocking_connections.put_back(request.address, connection)
    yield from receiver.end()


async def exchange_async(
    request: HttpRequest, receiver: Receiver[T_co], options: CallOptions
) -> AsyncGenerator[T_co, None]:
    connections = await _loop_connections()
    connection = connections.take(request.address)
    with _supervised(connection, request, options):
        if not connection.is_reusable:
            await connection.open(Route(request.address))
        connection.start(request)
        while connection.awaits_reply:
            for result in connection.feed(await connection.receive(), receiver):
                yield result
    connections.put_back(request.address, connection)
    for result in receiver.end():
        yield result


@contextmanager
def _supervised(connection: _Connection, request: HttpRequest, options: CallOptions) -> Iterator[None]:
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


class _Connection(ABC):
    """What is said on a connection. A subclass adds `open`, and `receive`, which gives the next bytes to arrive."""

    allowance: Callable[[], float]
    awaits_reply = False
    is_reusable = False
    _http: h11.Connection
    _route: Route
    _asked: object = None

    def start(self, request: HttpRequest) -> None:
        # h11 is slow to check a head, and only the body's length changes from one request to the next.
        if (asked := (request.method, request.target, request.headers)) != self._asked:
            headers = {"host": request.address.authority, **_HEADERS, **self._route.headers, **request.headers}
            lines = [(name, value) for name, value in headers.items() if name != "content-length"]
            self._event = h11.Request(method=request.method, target=self._route.prefix + request.target, headers=lines)
            self._asked, self._head = asked, h11.Connection(h11.CLIENT).send(self._event).removesuffix(b"\r\n")
        self.send(b"%bcontent-length: %d\r\n\r\n%b" % (self._head, len(request.body), request.body))
        self._http = h11.Connection(h11.CLIENT, LARGEST_HEAD)  # The parser is made while the server works.
        self._http.send(self._event)
        self.awaits_reply = True

    def feed(self, data: bytes, receiver: Receiver[T_co]) -> Iterator[T_co]:
        http = self._http
        if not data and http.their_state is h11.SEND_RESPONSE:
            raise ConnectionResetError("the server hung up without a reply")
        http.receive_data(data)
        while (event := http.next_event()) is not h11.NEED_DATA:
            if type(event) is h11.Data:
                yield from receiver.feed(bytes(event.data))
            elif type(event) is h11.Response:
                headers = {name.decode().lower(): value.decode("latin-1") for name, value in event.headers.raw_items()}
                receiver.begin(event.status_code, headers)
            elif type(event) is not h11.InformationalResponse:
                self.awaits_reply = False
                self.is_reusable = http.their_state is h11.DONE and not http.trailing_data[0]
                if not self.is_reusable:
                    self.close()
                return

    @abstractmethod
    def send(self, data: bytes) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def interrupt(self) -> None:
        """From any thread."""

    @abstractmethod
    def was_dropped(self) -> bool: ...

    def _time_to_connect(self) -> float:
        return min(self.allowance(), CONNECT_SECONDS)


class _BlockingConnection(_Connection):
    _stream: httpcore2.NetworkStream

    def open(self, route: Route) -> None:
        self._route = route
        self._stream = connect(route.first_stop.host, route.first_stop.port, self._time_to_connect())
        _keep_alive(self._stream.get_extra_info("socket"))
        handshake, reply = route.handshake(), None
        while (step := next_step(handshake, reply)) is not None:
            if isinstance(step, StartTls):
                self._stream = self._stream.start_tls(step.context, step.host, self._time_to_connect())
            else:
                self.send(step)
                reply = self.receive()

    def send(self, data: bytes) -> None:
        with suppress(httpcore2.WriteError):  # A server that stops reading may have sent an error to read.
            for start in range(0, len(data), _WRITE_BYTES):
                self._stream.write(data[start : start + _WRITE_BYTES], self.allowance())

    def receive(self) -> bytes:
        return interruptibly(partial(self._stream.read, _READ_BYTES), self.allowance(), httpcore2.ReadTimeout)

    def close(self) -> None:
        with suppress(AttributeError):  # It has not connected.
            self._stream.close()

    def interrupt(self) -> None:
        with suppress(AttributeError, OSError):  # Not SSLSocket.shutdown, which drops state that a reader is using.
            socket.socket.shutdown(self._stream.get_extra_info("socket"), socket.SHUT_RDWR)

    def was_dropped(self) -> bool:
        return bool(self._stream.get_extra_info("is_readable"))


class _AsyncConnection(_Connection):
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    async def open(self, route: Route) -> None:
        self._route = route
        async with asyncio.timeout(self._time_to_connect()):
            connected = await connect_async(route.first_stop.host, route.first_stop.port)
            self._reader, self._writer = await asyncio.open_connection(sock=connected)
        _keep_alive(self._writer.get_extra_info("socket"))
        handshake, reply = route.handshake(), None
        while (step := next_step(handshake, reply)) is not None:
            if isinstance(step, StartTls):
                async with asyncio.timeout(self._time_to_connect()):
                    await self._writer.start_tls(step.context, server_hostname=step.host)
            else:
                self.send(step)
                reply = await self.receive()

    def send(self, data: bytes) -> None:
        self.allowance()  # Raises if the call has been cancelled, or has no time left.
        self._writer.write(data)  # The body is in memory already, so draining would save nothing.

    async def receive(self) -> bytes:
        async with asyncio.timeout(self.allowance()):
            return await self._reader.read(_READ_BYTES)

    def close(self) -> None:
        with suppress(AttributeError, RuntimeError):  # It has not connected, or the loop has been closed.
            self._writer.transport.abort()

    def interrupt(self) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.close)

    def was_dropped(self) -> bool:
        # Bytes that came unasked, such as a 408, would pass for the next reply. No public method tells of them.
        return self._reader.at_eof() or self._writer.is_closing() or bool(vars(self._reader)["_buffer"])


def _keep_alive(connection: socket.socket) -> None:
    """Keep routers from forgetting a connection while a model thinks in silence for minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if option := getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None):
        with suppress(OSError):  # A system may name the option and yet lack it.
            connection.setsockopt(socket.IPPROTO_TCP, option, 60)


C = TypeVar("C", bound=_Connection)


class _IdleConnections(Generic[C]):
    """Safe between threads without a lock, since each step is one operation on a dict or a deque."""

    def __init__(self, kind: type[C]) -> None:
        self._kind: type[C] = kind
        self._idle: dict[str, deque[tuple[float, C]]] = {}

    def take(self, address: Address) -> C:
        """One that is still open, or else a new one."""
        self.close_idle_since(time.monotonic() - IDLE_SECONDS)
        with suppress(KeyError, IndexError):
            while (connection := self._idle[address.origin].pop()[1]).was_dropped():
                connection.close()
            return connection
        return self._kind()

    def put_back(self, address: Address, connection: C) -> None:
        if connection.is_reusable:
            self._idle.setdefault(address.origin, deque()).append((time.monotonic(), connection))

    def close_idle_since(self, moment: float = math.inf) -> None:
        for waiting in list(self._idle.values()):
            with suppress(IndexError):
                while waiting and waiting[0][0] <= moment:
                    waiting.popleft()[1].close()


_blocking_connections = _IdleConnections(_BlockingConnection)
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


atexit.register(_blocking_connections.close_idle_since)
if hasattr(os, "register_at_fork"):
    # Two processes on one connection would read each other's replies. Closing the child's copy leaves the parent's.
    os.register_at_fork(after_in_child=_blocking_connections.close_idle_since)
