"""The whole server that `codeagent serve` runs: routers, behind checks of Host, Origin and token."""

from __future__ import annotations

import hashlib
import socket
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from codeagent.agents.base import BaseAgent
from codeagent.agents.proxy.agent import ProxyAgent
from codeagent.core.errors import ConfigurationError
from codeagent.serve.router import MOST_BYTES_WITH_IMAGES, agent_router
from codeagent.serve.runs import Failure
from codeagent.serve.websocket import TOKEN_PROTOCOL, is_allowed_origin

TOKENS_VARIABLE = "CODEAGENT_TOKENS"
SHORTEST_TOKEN = 16
WANTED_DESCRIPTORS = 16_384
SHUTDOWN_SECONDS = 10

_MAKE_A_TOKEN = 'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'


@dataclass(frozen=True, slots=True, repr=False)
class Access:
    """Who may call. Each token is one caller. `hosts` are names of this server, and `origins` are other sites."""

    tokens: Collection[str] = ()
    hosts: Collection[str] = ()
    origins: Collection[str] = ()

    def __post_init__(self) -> None:
        if any(len(token) < SHORTEST_TOKEN for token in self.tokens):
            raise ConfigurationError(
                f"A token in {TOKENS_VARIABLE} has under {SHORTEST_TOKEN} characters. {_MAKE_A_TOKEN}"
            )
        for origin in self.origins:
            scheme, _, place = origin.partition("://")
            if not (scheme and place) or "/" in place or "*" in place:
                raise ConfigurationError(f"{origin!r} is not an origin. Write it as in http://localhost:3000.")


def agents_app(agents: Mapping[str, BaseAgent[Any, Any] | ProxyAgent[Any]], access: Access, **caps: Any) -> FastAPI:
    """Each agent under its name. `caps` go to `agent_router`."""
    app = FastAPI(title="codeagent", docs_url=None if access.tokens else "/docs", redoc_url=None)
    for name, agent in agents.items():
        # Without tokens only this machine can call, and all its callers share a stateful proxy's one state.
        identity = _caller if access.tokens or (isinstance(agent, ProxyAgent) and agent.stateful) else None
        router = agent_router(agent, identity=identity, origins=access.origins, **caps)
        app.include_router(router, prefix=f"/{name}", tags=[name])
    if access.tokens:
        document = app.openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    app.add_middleware(_AccessCheck, access)
    if access.origins:
        app.add_middleware(CORSMiddleware, list(access.origins), allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


def listen(host: str, port: int, access: Access) -> socket.socket:
    address = _address("127.0.0.1" if host == "localhost" else host)
    if not (access.tokens or (address and address.is_loopback)):
        raise ConfigurationError(
            f"Other machines could reach {host!r}, so it needs a token in {TOKENS_VARIABLE}. {_MAKE_A_TOKEN}"
        )
    family = socket.AF_INET6 if isinstance(address, IPv6Address) else socket.AF_INET
    listener = socket.create_server((str(address or host), port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Without it, a body follows its headers 40 ms late.
    return listener


def run(app: FastAPI, listener: socket.socket, max_body_bytes: int | None = None) -> None:
    _allow_many_connections()
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        # uvicorn closes the socket without a reason, so its limit is above the router's, which gives one.
        ws_max_size=2 * (max_body_bytes or MOST_BYTES_WITH_IMAGES),
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    uvicorn.Server(config).run([listener])


class _AccessCheck:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._hosts = {"localhost", *(host.lower() for host in access.hosts)}
        self._origins = access.origins
        self._hashes = set(map(_sha256, access.tokens))  # Comparing hashes leaks no token through timing.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan":
            connection = HTTPConnection(scope)
            try:
                self._check_site(connection)
                connection.state.caller = self._caller_of(connection)
            except Failure as failure:
                app = failure.response() if scope["type"] == "http" else WebSocketClose()
        await app(scope, receive, send)

    def _check_site(self, connection: HTTPConnection) -> None:
        """Refuse unknown host names, against DNS rebinding. An IP address cannot be rebound, so any is allowed."""
        try:
            host = urlsplit(f"//{connection.headers.get('host', '')}").hostname or ""
        except ValueError:
            host = ""
        if host not in self._hosts and not _address(host):
            raise Failure(403, "FORBIDDEN_HOST", "The server does not go by this name. Start it with --allow-host.")
        if not is_allowed_origin(connection.headers, self._origins):
            raise Failure(403, "FORBIDDEN_ORIGIN", "This site may not call the server. Start it with --allow-origin.")

    def _caller_of(self, connection: HTTPConnection) -> str:
        if not self._hashes:
            return "local"
        match connection.headers.get("authorization", "").split() or connection.scope.get("subprotocols"):
            case [scheme, token] if scheme.lower() == TOKEN_PROTOCOL and (hashed := _sha256(token)) in self._hashes:
                return f"token-{hashed[:16]}"
        raise Failure(401, "UNAUTHORIZED", "Send a valid token, as Authorization: Bearer TOKEN.")


async def _caller(connection: HTTPConnection) -> str:
    return str(connection.state.caller)


def _sha256(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def _allow_many_connections() -> None:
    """Raise the limit on open files, often 1,024 or less. Each run has a socket to its client and one to its model."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(WANTED_DESCRIPTORS, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
