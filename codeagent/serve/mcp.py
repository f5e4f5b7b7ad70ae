"""A sandbox as an MCP server with one tool."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated
from urllib.parse import quote

from mcp import types
from mcp.server.mcpserver import MCPServer
from pydantic import Field

from codeagent.analysis.source import Source
from codeagent.core.async_driver import finish
from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import AgentError, ErrorCode
from codeagent.core.execution import Artifact, Execution, HostCall
from codeagent.core.text import clip, printable
from codeagent.sandbox import Runtime, Sandbox
from codeagent.sandbox.host_calls import serve
from codeagent.sandbox.iterators import Iterators
from codeagent.sandbox.symbols import host_functions

LONGEST_TEXT = 30_000
MOST_FILES, MOST_FILE_BYTES = 12, 4_000_000  # For one call. All of it lands in a model's context.

_IMPORTS = {"pandas": "pandas as pd", "numpy": "numpy as np", "matplotlib": "matplotlib.pyplot as plt"}
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_RESTARTED = "Variables from earlier calls are gone. The data and the first imports are back as they were at the start."
_CANCELLED = f"An earlier call was cancelled, so this one ran in a new sandbox. {_RESTARTED}"


def sandbox_server(runtime: Runtime, source: Source) -> MCPServer:
    """One client's server: all its calls share one sandbox."""
    notebook = _Notebook(runtime, source)
    server = MCPServer("codeagent", log_level="WARNING")

    async def run_python(code: Annotated[str, Field(description="Python source.")]) -> types.CallToolResult:
        try:
            return await notebook.run(code)
        except AgentError as error:
            return types.CallToolResult(content=[_text(error.message)], is_error=True)

    hints = types.ToolAnnotations(destructive_hint=False, open_world_hint=False)
    server.add_tool(run_python, description=notebook.describe(), annotations=hints, structured_output=False)
    return server


class _Notebook:
    """A sandbox that is replaced when it has ended. The model is told of each replacement."""

    def __init__(self, runtime: Runtime, source: Source) -> None:
        self._runtime = runtime
        self._source = source
        self._imports = "; ".join(f"import {each}" for name, each in _IMPORTS.items() if name in runtime.libraries)
        self._sandbox: Sandbox | None = None
        self._was_cancelled = False
        self._turn = asyncio.Lock()

    def describe(self) -> str:
        libraries = ", ".join(f"{name} {version}" for name, version in self._runtime.libraries.items())
        lines = [
            "Run Python in a sandbox, as in a notebook: variables last from one call to the next. Gives what the code "
            "prints, a short form of its last expression, its open matplotlib figures, and the files that it writes.",
            f"It has no network and none of the user's files. A call may take {self._runtime.limits.seconds:g} s.",
            libraries and f"Installed: {libraries}.",
            self._runtime.advice,
            self._imports and f"Already run: {self._imports}",
            self._source.describe(private=False),
            self._source.definitions and f"The user's definitions:\n{self._source.definitions}",
        ]
        return "\n".join(filter(None, lines))

    async def run(self, code: str) -> types.CallToolResult:
        async with self._turn:
            try:
                done = await self._execute(code)
                has_ended = await self._has_ended(done)
            except asyncio.CancelledError:
                self._discard()
                self._was_cancelled = True
                raise
            notes = [_CANCELLED] if self._was_cancelled else []
            self._was_cancelled = False
            if has_ended:
                self._discard()
                notes.append(f"The sandbox was restarted. {_RESTARTED}")
        content = [*_texts(done), *_files(done.artifacts), *map(_text, notes)]
        return types.CallToolResult(content=content or [_text("(no output)")], is_error=done.error is not None)

    async def _execute(self, code: str) -> Execution:
        if self._sandbox is None:
            sandbox = await self._runtime.open_async(self._source.symbols)
            # If `run_async` raises, it has closed the sandbox.
            ready = await sandbox.run_async(f"{self._imports}\n{self._source.setup}")
            if ready.error:
                sandbox.close()
                return ready
            self._sandbox = sandbox
        self._sandbox.start(code, preview=True)
        while not isinstance(progress := await self._sandbox.advance_async(), Execution):
            if isinstance(progress, HostCall):  # A query to a database, which stays on the host.
                cancel, functions = CancelSignal(), host_functions(self._source.symbols)
                steps = serve(self._sandbox, progress, functions, Iterators(keeps_items=False), cancel)
                return await finish(steps, cancel)
        return progress

    async def _has_ended(self, done: Execution) -> bool:
        """Some limits end a sandbox and some do not, so it is asked."""
        if self._sandbox is None or done.error is None or done.error.code is ErrorCode.SANDBOX_EXECUTION_FAILED:
            return False
        return (await self._sandbox.run_async("")).error is not None

    def _discard(self) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            sandbox.close()


def _text(text: str) -> types.TextContent:
    return types.TextContent(type="text", text=printable(clip(text, LONGEST_TEXT)))


def _texts(done: Execution) -> Iterator[types.ContentBlock]:
    yield from map(_text, filter(None, [done.stdout, done.preview]))
    if error := done.error:
        is_exception = error.code is ErrorCode.SANDBOX_EXECUTION_FAILED
        yield _text(error.traceback if is_exception and error.traceback else f"{error.type}: {error.message}")


def _files(artifacts: Sequence[Artifact]) -> Iterator[types.ContentBlock]:
    room, left_out = MOST_FILE_BYTES, []
    for number, artifact in enumerate(artifacts):
        if number < MOST_FILES and len(artifact.data) <= room:
            room -= len(artifact.data)
            yield _file(artifact)
        else:
            left_out.append(artifact.name)
    if left_out:
        limit = f"{MOST_FILES} files and {MOST_FILE_BYTES:,} bytes"
        yield _text(f"Not sent, since a call gives at most {limit}: {clip(', '.join(left_out), 500)}")


def _file(artifact: Artifact) -> types.ContentBlock:
    kind, uri = artifact.media_type, f"sandbox:///{quote(artifact.name)}"
    encoded = base64.b64encode(artifact.data).decode()
    if kind in _IMAGE_TYPES:
        return types.ImageContent(type="image", data=encoded, mime_type=kind)
    if kind.startswith("text/") and len(artifact.data) <= LONGEST_TEXT:
        with suppress(UnicodeDecodeError):
            text = types.TextResourceContents(uri=uri, mime_type=kind, text=artifact.data.decode())
            return types.EmbeddedResource(type="resource", resource=text)
    return types.EmbeddedResource(
        type="resource", resource=types.BlobResourceContents(uri=uri, mime_type=kind, blob=encoded)
    )
