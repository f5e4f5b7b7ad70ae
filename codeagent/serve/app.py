"""The whole server that `codeagent serve` runs: routers, behind checks of Host, Origin and token."""

from __future__ import annotations

import hashlib
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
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
from codeagent.serve.connections import Connection, allow_many_connections, open_files_allowed
from codeagent.serve.router import MOST_BYTES_WITH_IMAGES, agent_router
from codeagent.serve.runs import Failure
from codeagent.serve.websocket import TOKEN_PROTOCOL, is_allowed_origin

TOKENS_VARIABLE = "CODEAGENT_TOKENS"
STAFF_TOKENS_VARIABLE = "CODEAGENT_STAFF_TOKENS"
SHORTEST_TOKEN = 16
BACKLOG = 2048
SHUTDOWN_SECONDS = 10

_MAKE_A_TOKEN = 'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'


@dataclass(frozen=True, slots=True, repr=False)
class Access:
    """Who may call. Each token is one caller, or one of the staff.

    `hosts` are names of this server, and `origins` are other sites.
    """

    tokens: Collection[str] = ()
    hosts: Collection[str] = ()
    origins: Collection[str] = ()
    staff_tokens: Collection[str] = ()

    def __post_init__(self) -> None:
        for variable, tokens in ((TOKENS_VARIABLE, self.tokens), (STAFF_TOKENS_VARIABLE, self.staff_tokens)):
            if any(len(token) < SHORTEST_TOKEN for token in tokens):
                raise ConfigurationError(
                    f"A token in {variable} has under {SHORTEST_TOKEN} characters. {_MAKE_A_TOKEN}"
                )
        if set(self.tokens) & set(self.staff_tokens):
            raise ConfigurationError(
                f"A token is in both {TOKENS_VARIABLE} and {STAFF_TOKENS_VARIABLE}, so a caller could approve their "
                f"own requests. {_MAKE_A_TOKEN}"
            )
        for origin in self.origins:
            scheme, _, place = origin.partition("://")
            if not (scheme and place) or "/" in place or "*" in place:
                raise ConfigurationError(f"{origin!r} is not an origin. Write it as in http://localhost:3000.")


def agents_app(agents: Mapping[str, BaseAgent[Any, Any] | ProxyAgent[Any]], access: Access, **options: Any) -> FastAPI:
    """Each agent under its name. `options` go to `agent_router`."""
    app = FastAPI(title="codeagent", docs_url=None if access.tokens else "/docs", redoc_url=None)
    stored = {name: agent.name for name, agent in agents.items() if _has_store(agent)}
    if access.staff_tokens and not stored:
        raise ConfigurationError(f"{STAFF_TOKENS_VARIABLE} is set, but no agent has a store. Give --store or store=.")
    if (access.staff_tokens or options.get("callers_approve")) and len(set(stored.values())) < len(stored):
        raise ConfigurationError("Two agents have the same name, by which a store tells runs apart. Rename one.")
    for name, agent in agents.items():
        # Without tokens only this machine can call, and all its callers share a stateful proxy's one state.
        identity = _caller if access.tokens or (isinstance(agent, ProxyAgent) and agent.stateful) else None
        staff = _staff if access.staff_tokens and name in stored else None
        router = agent_router(agent, identity=identity, staff=staff, origins=access.origins, **options)
        app.include_router(router, prefix=f"/{name}", tags=[name])
    if access.tokens or access.staff_tokens:
        document = app.openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}, *([] if access.tokens else [{}])]
    app.add_middleware(_AccessCheck, access)
    if access.origins:
        methods = ["GET", "POST", "DELETE"]
        app.add_middleware(CORSMiddleware, list(access.origins), allow_methods=methods, allow_headers=["*"])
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
    allow_many_connections()
    config = uvicorn.Config(
        app,
        http=Connection,
        # asyncio accepts this many at a time, before any can be dropped. `_Server` sets the real backlog.
        backlog=max(open_files_allowed() // 32, 1),
        log_config=None,
        access_log=False,
        server_header=False,
        # uvicorn closes the socket without a reason, so its limit is above the router's, which gives one.
        ws_max_size=2 * (max_body_bytes or MOST_BYTES_WITH_IMAGES),
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    _Server(config).run([listener])


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)


class _AccessCheck:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._hosts = frozenset({"localhost", *(host.lower() for host in access.hosts)})
        self._origins = access.origins
        self._hashes = set(map(_sha256, access.tokens))  # Comparing hashes leaks no token through timing.
        self._staff_hashes = set(map(_sha256, access.staff_tokens))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan":
            connection = HTTPConnection(scope)
            try:
                self._check_site(connection)
                connection.state.caller, connection.state.staff = self._ids_of(connection)
            except Failure as failure:
                app = failure.response() if scope["type"] == "http" else WebSocketClose()
        await app(scope, receive, send)

    def _check_site(self, connection: HTTPConnection) -> None:
        """Refuse unknown host names, against DNS rebinding. An IP address cannot be rebound, so any is allowed."""
        if not _is_own_name(connection.headers.get("host", ""), self._hosts):
            raise Failure(403, "FORBIDDEN_HOST", "The server does not go by this name. Start it with --allow-host.")
        if not is_allowed_origin(connection.headers, self._origins):
            raise Failure(403, "FORBIDDEN_ORIGIN", "This site may not call the server. Start it with --allow-origin.")

    def _ids_of(self, connection: HTTPConnection) -> tuple[str | None, str | None]:
        """The id as a caller, and as one of the staff."""
        local = None if self._hashes else "local"
        match connection.headers.get("authorization", "").split() or connection.scope.get("subprotocols"):
            case [scheme, token] if scheme.lower() == TOKEN_PROTOCOL:
                if (hashed := _sha256(token)) in self._hashes:
                    return f"token-{hashed[:16]}", None
                if hashed in self._staff_hashes:
                    return local, f"staff-{hashed[:16]}"
        if not local:
            raise Failure(401, "UNAUTHORIZED", "Send a valid token, as Authorization: Bearer TOKEN.")
        return local, None


@lru_cache(maxsize=16)
def _is_own_name(authority: str, hosts: frozenset[str]) -> bool:
    try:
        host = urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return False
    return host in hosts or bool(_address(host))


async def _caller(connection: HTTPConnection) -> Any:
    return connection.state.caller


async def _staff(connection: HTTPConnection) -> Any:
    return connection.state.staff


def _has_store(agent: object) -> bool:
    parts = agent.method_agents().values() if isinstance(agent, ProxyAgent) else [agent]
    return any(getattr(each, "store", None) for each in parts)


def _sha256(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None
