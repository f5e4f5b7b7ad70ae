"""The way to a server, without I/O: where to connect, and what to say there before the first request."""

from __future__ import annotations

import os
import ssl
from base64 import b64encode
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from urllib.parse import unquote, urlsplit

import h11
import httpcore2

from codeagent.core.errors import ConfigurationError
from codeagent.models.endpoint import Address

_PROXY_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


@dataclass(frozen=True, slots=True)
class StartTls:
    context: ssl.SSLContext
    host: str


Handshake = Generator[bytes | StartTls, bytes, None]  # For the bytes that it gives, it gets the next that arrive.


@dataclass(frozen=True, slots=True)
class _Proxy:
    scheme: str
    host: str
    port: int
    login: tuple[bytes, bytes] | None = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"proxy-authorization": f"Basic {b64encode(b':'.join(self.login)).decode()}"} if self.login else {}


class Route:
    """Each request on it has the `headers`, and its target starts with the `prefix`."""

    def __init__(self, address: Address) -> None:
        self._address, self._proxy = address, (proxy := _proxy_for(address))
        self.first_stop = proxy or address
        self.prefix, self.headers = "", dict[str, str]()
        if proxy and proxy.scheme.startswith("http") and address.scheme == "http":  # It forwards each request.
            self.prefix, self.headers = address.origin, proxy.headers

    def handshake(self) -> Handshake:
        address, proxy = self._address, self._proxy
        if proxy and proxy.scheme == "https":
            yield _tls_with(proxy.host)
        if proxy and not self.prefix:
            yield from (_tunnel if proxy.scheme.startswith("http") else _through_socks)(proxy, address)
        if address.scheme == "https":
            yield _tls_with(address.host)


def next_step(handshake: Handshake, reply: bytes | None) -> bytes | StartTls | None:
    """None once the server itself can be asked."""
    try:
        return next(handshake) if reply is None else handshake.send(reply)
    except StopIteration:
        return None


def _tunnel(proxy: _Proxy, address: Address) -> Handshake:
    http = h11.Connection(h11.CLIENT)
    target = address.host_and_port
    unsent = http.send(h11.Request(method="CONNECT", target=target, headers=[("host", target), *proxy.headers.items()]))
    while not isinstance(event := http.next_event(), h11.Response):
        if event is h11.NEED_DATA:
            if not (data := (yield unsent)):
                raise ConnectionResetError("the proxy hung up without a reply")
            http.receive_data(data)
            unsent = b""
    if event.status_code >= 300:
        raise ConnectionRefusedError(f"the proxy answered {event.status_code} {event.reason.decode('latin-1')}")


def _through_socks(proxy: _Proxy, address: Address) -> Handshake:
    import socksio as socks

    method = socks.SOCKS5AuthMethod.USERNAME_PASSWORD if proxy.login else socks.SOCKS5AuthMethod.NO_AUTH_REQUIRED
    wish = socks.SOCKS5CommandRequest.from_address(socks.SOCKS5Command.CONNECT, (address.host, address.port))
    try:
        if socks.SOCKS5AuthReply.loads((yield socks.SOCKS5AuthMethodsRequest([method]).dumps())).method != method:
            raise ConnectionRefusedError("the SOCKS proxy wants another kind of login")
        if proxy.login:
            reply = yield socks.SOCKS5UsernamePasswordRequest(*proxy.login).dumps()
            if not socks.socks5.SOCKS5UsernamePasswordReply.loads(reply).success:
                raise ConnectionRefusedError("the SOCKS proxy refused the login")
        if (code := socks.SOCKS5Reply.loads((yield wish.dumps())).reply_code) != socks.SOCKS5ReplyCode.SUCCEEDED:
            raise ConnectionRefusedError(f"the SOCKS proxy answered {code.name}")
    except socks.SOCKSError:
        raise ConnectionRefusedError("the proxy does not speak SOCKS5") from None


def _tls_with(host: str) -> StartTls:
    context = _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    return StartTls(context, host.removesuffix("."))


@cache
def _tls_context(*_cache_key: str | None) -> ssl.SSLContext:
    try:
        context = httpcore2.default_ssl_context()
    except OSError as error:
        raise ConfigurationError(f"The certificates in SSL_CERT_FILE or SSL_CERT_DIR cannot be read: {error}") from None
    context.set_alpn_protocols(["http/1.1"])
    return context


def _proxy_for(address: Address) -> _Proxy | None:
    if address.host in ("localhost", "127.0.0.1", "::1"):
        return None
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    if not (url := proxies.get(address.scheme) or proxies.get("all")) or proxy_bypass(address.authority):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        if not host or parts.scheme not in _PROXY_PORTS:
            raise ValueError
    except ValueError:  # The address may hold a password, so the error does not repeat it.
        form = f"SCHEME://HOST:PORT, where SCHEME is one of {', '.join(_PROXY_PORTS)}"
        raise ConfigurationError(f"The proxy that is set for {address.scheme} must have the form {form}.") from None
    if parts.scheme.startswith("socks") and find_spec("socksio") is None:
        raise ConfigurationError("The proxy that is set is a SOCKS proxy, which needs: pip install socksio")
    login = (unquote(parts.username).encode(), unquote(parts.password or "").encode()) if parts.username else None
    return _Proxy(parts.scheme, host, port or _PROXY_PORTS[parts.scheme], login)
