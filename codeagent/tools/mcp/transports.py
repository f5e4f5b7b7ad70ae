"""The two ways of reaching an MCP server."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import urlsplit

import httpx2
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from codeagent.core.errors import ConfigurationError
from codeagent.tools.mcp.connection import Opener

SECONDS_TO_CONNECT = 30.0
LARGEST_MESSAGE = 64 * 2**20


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
    command = shlex.split(target, posix=os.name == "posix") if isinstance(target, str) else list(map(str, target))
    if not command:
        raise ConfigurationError('An MCP server needs a URL, or a command such as ["python", "server.py"].')
    return f"MCP server {os.path.basename(command[0])}", partial(
        _over_stdio, command, dict(env), str(cwd) if cwd else None
    )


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
