"""One HTTP exchange, blocking or async. Redirects are never followed, so a key goes to one address only."""

from __future__ import annotations

import ssl
import time
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from contextlib import aclosing, contextmanager
from typing import Protocol, TypeVar

import httpcore2

from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.model import CallOptions
from codeagent.core.text import clip, printable
from codeagent.models.connections import blocking_connections, loop_connections
from codeagent.models.service import HttpRequest
from codeagent.models.sockets import AsyncioSocket, BlockingSocket, Clock

T_co = TypeVar("T_co", covariant=True)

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
    """Send the request and give what the receiver makes of the reply. Closing the generator hangs up."""
    connection = blocking_connections.take(request.address)
    with _supervised(connection.socket, request, options):
        response = connection.pool.handle_request(_outgoing(request))
        receiver.begin(response.status, _headers(response))
        for chunk in response.iter_stream():
            yield from receiver.feed(chunk)
        response.close()
    blocking_connections.put_back(request.address, connection)
    yield from receiver.end()


async def exchange_async(
    request: HttpRequest, receiver: Receiver[T_co], options: CallOptions
) -> AsyncGenerator[T_co, None]:
    connections = await loop_connections()
    connection = connections.take(request.address)
    with _supervised(connection.socket, request, options):
        response = await connection.pool.handle_async_request(_outgoing(request))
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
def _supervised(socket: BlockingSocket | AsyncioSocket, request: HttpRequest, options: CallOptions) -> Iterator[None]:
    """Hold the block to the call's deadline and cancel signal, and hang up unless it ends well."""
    started = time.monotonic()
    seconds = options.seconds if request.streaming else min(options.seconds, request.timeout)
    socket.clock = Clock(started + seconds, request.timeout, options.cancel)
    try:
        with options.cancel.calling(socket.interrupt):
            yield
        if options.cancel.is_set():
            raise ConnectionAbortedError
    except BaseException as error:
        socket.close()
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
    reason = printable(clip(request.redact(str(error)), 300)) or type(error).__name__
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
