"""Downloading the image at a URL that a server chose. The request carries no key and may not reach a private host."""

from __future__ import annotations

import ipaddress
import socket
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar
from urllib.parse import urljoin

from codeagent.core.actions import Io, Steps, TimedOut
from codeagent.core.errors import ConfigurationError, ErrorCode, ModelError
from codeagent.core.model import CallOptions
from codeagent.core.text import clip, printable
from codeagent.models.endpoint import Address, HttpRequest, parse_address
from codeagent.models.transport import Receiver, exchange, exchange_async

T = TypeVar("T")

LONGEST_DOWNLOAD = 60.0
LARGEST_DOWNLOAD = 50_000_000
MOST_REDIRECTS = 3
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def send(request: HttpRequest, receiver: Receiver[T], options: CallOptions) -> Io[T]:
    """Send a request whose receiver gives one result."""

    async def awaitable() -> T:
        return [result async for result in exchange_async(request, receiver, options)].pop()

    return Io(lambda: list(exchange(request, receiver, options)).pop(), awaitable)


def download(url: str, server: Address, timeout: float, options: CallOptions) -> Steps[bytes]:
    deadline = time.monotonic() + min(timeout, options.seconds, LONGEST_DOWNLOAD)
    base = f"{server.origin}{server.path}/"
    for _ in range(1 + MOST_REDIRECTS):
        base, address = _absolute_url(base, url)
        try:
            route = yield from Io(partial(_route, address, server), seconds=deadline - time.monotonic())
        except TimedOut:
            raise ModelError(f"Looking up {address.origin} took too long.", code=ErrorCode.LLM_TIMEOUT) from None
        target = (address.path or "/") + (address.query and f"?{address.query}")
        request = HttpRequest(
            route, target, {"host": address.authority}, b"", deadline - time.monotonic(), method="GET"
        )
        result = yield from send(request, _FileReceiver(address.origin), options)
        if isinstance(result, bytes):
            return result
        url = result
    raise _refusal(f"redirects more than {MOST_REDIRECTS} times")


def is_public(ip: str) -> bool:
    address = ipaddress.ip_address(ip)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        if address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not address.is_reserved


def _absolute_url(base: str, url: str) -> tuple[str, Address]:
    try:
        whole = urljoin(base, url)
        return whole, parse_address(whole)
    except (ConfigurationError, ValueError):
        raise _refusal("is not a plain http or https address") from None


def _route(address: Address, server: Address) -> Address:
    """The address to connect to. Raises if it is private and is not the model's own server."""
    if address.origin == server.origin:
        return address
    ips = _resolve(address)
    private = {ip for ip in ips if not is_public(ip)}
    if private and not (address.port == server.port and private <= set(_resolve(server))):
        raise _refusal(
            f"leads to {address.origin}, a private address other than {server.origin}. "
            'Have the server reply with base64: extra_body={"response_format": "b64_json"}'
        )
    # Connect to the IP that was checked, as a second look-up could differ. Over https, the certificate guards that.
    return address if address.scheme == "https" else replace(address, host=ips[0])


def _resolve(address: Address) -> list[str]:
    """The host's IP addresses, IPv4 first, since nearly every machine can reach those."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        host = printable(clip(address.host, 100))
        raise ModelError(f"The image is on {host}, and that name cannot be found.", retryable=True) from None
    return sorted((str(entry[4][0]) for entry in found), key=lambda ip: ":" in ip)


def _refusal(why: str, *, retryable: bool = False) -> ModelError:
    """The error never shows the whole URL, whose query may hold a signature."""
    message = f"The image was not fetched: its URL {printable(clip(why, 500))}."
    return ModelError(message, code=ErrorCode.LLM_BAD_REPLY, retryable=retryable)


class _FileReceiver:
    """Receives a file's bytes, or the URL that it is redirected to."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._data = bytearray()
        self._location: str | None = None

    def begin(self, status: int, headers: dict[str, str]) -> None:
        self._location = headers.get("location") if 300 <= status < 400 else None
        if status != 200 and not self._location:
            raise _refusal(f"at {self._origin} gave HTTP {status}", retryable=status == 429 or status >= 500)

    def feed(self, chunk: bytes) -> Iterable[bytes | str]:
        self._data += chunk
        if len(self._data) > LARGEST_DOWNLOAD:
            raise _refusal(f"at {self._origin} gives more than {LARGEST_DOWNLOAD:,} bytes")
        return ()

    def end(self) -> Iterable[bytes | str]:
        return [self._location or bytes(self._data)]
