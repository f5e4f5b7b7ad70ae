"""One process's connection to an MCP server, over stdio or HTTP. Its coroutines run on the background loop."""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import copy
import os
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp import (
    Client,
    ConnectionClosedError,
    MCPError,
    SessionNotFoundError,
    StdioServerParameters,
    stdio_client,
    types,
)
from mcp.client.streamable_http import streamable_http_client

from codeagent.core.background import on_background_loop
from codeagent.core.errors import ConfigurationError, ToolError

SECONDS_TO_ANSWER = 120.0  # To start and list its tools. A command such as `npx` may first download the server.
SECONDS_TO_CLOSE = 10.0
MOST_PAGES = 1000

Opener = Callable[[], AbstractAsyncContextManager[Client]]

_open: set[Connection] = set()

SECONDS_TO_CONNECT = 30.0
LARGEST_MESSAGE = 64 * 2**20


class Connection:
    """Opened at first use, and again after it was closed or lost."""

    def __init__(self, label: str, opener: Opener) -> None:
        self._label = label
        self._opener = opener
        self._pid = os.getpid()
        self._listing: asyncio.Task[list[types.Tool] | ToolError] | None = None
        self._held: _HeldClient | None = None
        self._tools: list[types.Tool] | None = None  # None until a listing succeeds, and after the server is lost.

    async def list_tools(self) -> list[types.Tool]:
        """Runs that ask at the same time share one request, which goes on if one of them is cancelled."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._list(), context=contextvars.Context())
        listing = self._listing
        await asyncio.wait([listing])
        outcome = ToolError(f"{self._label} was closed.") if listing.cancelled() else listing.result()
        if isinstance(outcome, ToolError):
            raise copy.copy(outcome)  # Each run attaches its own response to its error.
        return outcome

    async def known_tools(self) -> list[types.Tool]:
        return self._tools or await self.list_tools()

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """A call is never repeated, since it may have taken effect."""
        if self._held is None:
            raise ToolError(f"{self._label} was closed.")
        try:
            return await (await self._held.client()).call_tool(name, arguments)
        except (ConnectionError, ConnectionClosedError, SessionNotFoundError):
            self._tools = None
            raise ToolError(f"{self._label} went away during the call. Whether it took effect is unknown.") from None
        except MCPError as error:
            raise ToolError(error.message) from None

    def begin_closing(self) -> futures.Future[None] | None:
        """Start to close, from any thread. A forked process does not close its parent's connection."""
        return on_background_loop(self._stop_and_drop) if self._held and self._pid == os.getpid() else None

    def close(self) -> None:
        if closing := self.begin_closing():
            futures.wait([closing], SECONDS_TO_CLOSE)

    async def _stop_and_drop(self) -> None:
        if self._listing:
            self._listing.cancel()
        await self._drop()

    async def _list(self) -> list[types.Tool] | ToolError:
        try:
            async with asyncio.timeout(SECONDS_TO_ANSWER):
                self._tools = await self._list_or_reconnect()
        except Exception as error:
            await self._drop()
            return ToolError(f"{self._label} is not available: {_reason(error)}", retryable=True)
        return self._tools

    async def _list_or_reconnect(self) -> list[types.Tool]:
        """List the tools, and reconnect if that fails. Listing has no side effects, so it is safe to repeat."""
        if self._held:
            try:
                return await _all_tools(await self._held.client())
            except Exception:
                await self._drop()
        self._held = _HeldClient(self._opener)
        _open.add(self)
        return await _all_tools(await self._held.client())

    async def _drop(self) -> None:
        held, self._held, self._tools = self._held, None, None
        _open.discard(self)
        if held:
            await held.release()


class _HeldClient:
    """The SDK's client must be entered and left in one task, so it has a task that outlives the runs that use it."""

    def __init__(self, opener: Opener) -> None:
        self._client: asyncio.Future[Client] = asyncio.Future()
        self._released = asyncio.Event()
        self._task = asyncio.create_task(self._hold(opener), context=contextvars.Context())

    async def client(self) -> Client:
        either: list[asyncio.Future[Any]] = [self._client, self._task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            raise ConnectionError(self._task.result())
        return self._client.result()

    async def release(self) -> None:
        self._released.set()
        if not self._client.done():
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _hold(self, opener: Opener) -> str:
        """Keep the client open until it is released or fails, and return the reason why it ended."""
        try:
            async with opener() as client:
                self._client.set_result(client)
                await self._released.wait()
        except Exception as error:
            return _reason(error)
        except asyncio.CancelledError:
            pass
        return "it was closed."


async def _all_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools has more than {MOST_PAGES} pages")


def _reason(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _reason(error.exceptions[0])
    if isinstance(error, TimeoutError):
        return f"it did not answer in {SECONDS_TO_ANSWER:.0f} s."
    return str(error) or type(error).__name__


@atexit.register
def _close_all() -> None:
    futures.wait([closing for each in list(_open) if (closing := each.begin_closing())], SECONDS_TO_CLOSE)


def opener_for(
    target: str | Sequence[str | os.PathLike[str]],
    headers: Mapping[str, str],
    env: Mapping[str, str],
    cwd: str | os.PathLike[str] | None,
) -> tuple[str, Opener]:
    """A label for the server, and how to connect. A URL's path or a command's arguments may hold a secret, so the
    label has neither."""
    for name, value in (*headers.items(), *env.items()):
        if not isinstance(value, str) or (name in headers and not (value.isascii() and value.isprintable())):
            raise ConfigurationError(f"The value of {name!r} for an MCP server must be text; a header's, one line.")
    if isinstance(target, str) and target.lower().startswith(("http://", "https://")):
        if env or cwd:
            raise ConfigurationError("env= and cwd= are for an MCP server started by a command, not one at a URL.")
        host = urlsplit(target).netloc.rpartition("@")[2]
        return f"MCP server at {host}", partial(_over_http, target, {k: v.strip() for k, v in headers.items()})
    if headers:
        raise ConfigurationError("headers= are for an MCP server at a URL that starts with http:// or https://.")
    command = _words_of(target) if isinstance(target, str) else list(map(str, target))
    if not command:
        raise ConfigurationError('An MCP server needs a URL, or a command such as ["python", "server.py"].')
    label = f"MCP server {os.path.basename(command[0])}"
    return label, partial(_over_stdio, command, dict(env), str(cwd) if cwd else None)


def _words_of(command: str) -> list[str]:
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if os.name == "nt":  # There, backslashes and apostrophes belong to paths.
        words.escape, words.quotes = "", '"'
    return list(words)


def _over_stdio(command: list[str], env: dict[str, str], cwd: str | None) -> Client:
    parameters = StdioServerParameters(command=command[0], args=command[1:], env=env, cwd=cwd)
    # A child process needs a real file, which the stderr of a notebook or a test runner may not be.
    return Client(stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr), cache=None)


@asynccontextmanager
async def _over_http(url: str, headers: Mapping[str, str]) -> AsyncIterator[Client]:
    timeout = httpx2.Timeout(None, connect=SECONDS_TO_CONNECT)  # Each call has a timeout of its own.
    refusals: list[int] = []

    async def note_refusal(response: httpx2.Response) -> None:  # The SDK's error leaves out the status.
        if response.status_code in (401, 403):
            refusals.append(response.status_code)

    async with httpx2.AsyncClient(headers=headers, timeout=timeout, event_hooks={"response": [note_refusal]}) as http:
        transport = streamable_http_client(
            url, http_client=http, max_sse_event_size=LARGEST_MESSAGE, keep_open_on_network_error=True
        )
        try:
            async with Client(transport, cache=None) as client:
                yield client
        except Exception:
            if refusals:
                raise PermissionError(f"it answered HTTP {refusals[-1]}. Check the credentials in headers=.") from None
            raise
