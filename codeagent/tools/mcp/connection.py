"""One process's connection to an MCP server. Its coroutines run on the background loop."""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import copy
import os
from collections.abc import Callable
from concurrent import futures
from contextlib import AbstractAsyncContextManager
from typing import Any

from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, types

from codeagent.core.background import on_background_loop
from codeagent.core.errors import ToolError

SECONDS_TO_ANSWER = 120.0  # To start and list its tools. A command such as `npx` may first download the server.
SECONDS_TO_CLOSE = 10.0
MOST_PAGES = 1000

Opener = Callable[[], AbstractAsyncContextManager[Client]]

_open: set[Connection] = set()


class Connection:
    """Opened at first use, and again after it was closed or lost."""

    def __init__(self, label: str, opener: Opener) -> None:
        self._label = label
        self._opener = opener
        self._pid = os.getpid()
        self._listing: asyncio.Task[list[types.Tool] | ToolError] | None = None
        self._held: _HeldClient | None = None
        self._tools: list[types.Tool] | None = None  # None until the server has shown that it is there.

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
        """From any thread. A forked process leaves its parent's server alone."""
        return on_background_loop(self._shut) if self._held and self._pid == os.getpid() else None

    def close(self) -> None:
        if closing := self.begin_closing():
            futures.wait([closing], SECONDS_TO_CLOSE)

    async def _shut(self) -> None:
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
        """Listing has no effect, so it also serves to find out that the server is gone."""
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
        """Gives the reason why the client is no longer there."""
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
