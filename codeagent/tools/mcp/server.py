"""An MCP server as a source of tools."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from codeagent.core.actions import Io, Steps
from codeagent.core.background import on_background_loop
from codeagent.core.effects import CallTool
from codeagent.core.errors import ConfigurationError, ToolError, needs_extra
from codeagent.core.model import ToolSpec
from codeagent.core.run import RunContext
from codeagent.tools.mcp.results import description_of, value_of
from codeagent.tools.names import identifiers
from codeagent.tools.signature import Parameters
from codeagent.tools.tool import Tool, ToolOptions, Toolset, checked_timeout

if TYPE_CHECKING:
    from mcp import types

    from codeagent.tools.mcp.connection import Connection

T = TypeVar("T")


class McpServer(Toolset):
    """The tools of the server at a URL, or of the one that a command starts. Put it in an agent's `tools`.

    `tools` names the only ones to offer, as the server spells them. `prefix` goes before each name.
    `requires_approval` is a flag, or a predicate on the name that the model sees and the arguments.
    `timeout` is in seconds, for each call. `headers` are for a URL; `env` and `cwd` are for a command.
    """

    def __init__(
        self,
        target: str | Sequence[str | os.PathLike[str]],
        *,
        tools: Sequence[str] | None = None,
        prefix: str = "",
        requires_approval: bool | Callable[[str, dict[str, Any]], bool] = False,
        timeout: float | None = 300.0,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        with needs_extra("mcp", "An MCP server"):
            from codeagent.tools.mcp.transports import opener_for
        self._label, self._opener = opener_for(target, headers or {}, env or {}, cwd)
        self._allowed = [tools] if isinstance(tools, str) else tools
        self._prefix = prefix
        self._requires_approval = requires_approval
        self._timeout = checked_timeout(timeout)
        self._connections: dict[int, Connection] = {}  # By process id.
        self._tools: dict[str, McpTool] = {}

    def __repr__(self) -> str:
        return f"<{self._label}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connections": {}, "_tools": {}}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect, and end the process if there is one. A later run connects again."""
        self._connection().close()

    def list_tools(self, seconds: float | None) -> Steps[tuple[ToolSpec, ...]]:
        listed = yield from Io(awaitable=partial(_on_its_loop, self._connection().list_tools), seconds=seconds)
        names = [each.name for each in listed]
        if missing := set(self._allowed or ()) - set(names):
            raise ConfigurationError(f"{self._label} has no tool {min(missing)!r}. It has: {', '.join(names)}.")
        offered = self._offered(listed).items()
        return tuple(ToolSpec(name, description_of(each), each.input_schema) for name, each in offered)

    def tool(self, spec: ToolSpec) -> Tool[..., Any]:
        known = self._tools.get(spec.name)
        if known is None or known.listed != spec:  # Kept, since compiling a schema takes longer than a call.
            rule = self._requires_approval
            approval = partial(rule, spec.name) if callable(rule) else rule
            function = partial(self._call, spec.name)
            known = self._tools[spec.name] = McpTool(spec, function, timeout=self._timeout, requires_approval=approval)
        return known

    async def _call(self, name: str, arguments: dict[str, Any], *, as_text: bool = False) -> Any:
        connection = self._connection()

        async def call() -> Any:
            if (tool := self._offered(await connection.known_tools()).get(name)) is None:
                raise ToolError(f"{self._label} no longer has the tool {name}.")
            return value_of(await connection.call(tool.name, arguments), tool, as_text=as_text)

        return await _on_its_loop(call)

    def _offered(self, listed: list[types.Tool]) -> dict[str, types.Tool]:
        allowed = {each.name: each for each in listed if self._allowed is None or each.name in self._allowed}
        return {name: allowed[original] for name, original in identifiers(allowed, self._prefix).items()}

    def _connection(self) -> Connection:
        from codeagent.tools.mcp.connection import Connection

        if (connection := self._connections.get(os.getpid())) is None:
            connection = self._connections.setdefault(os.getpid(), Connection(self._label, self._opener))
            weakref.finalize(self, connection.begin_closing).atexit = False
        return connection


class McpTool(Tool[..., Any]):
    def __init__(self, listed: ToolSpec, function: Callable[..., Any], **options: Unpack[ToolOptions]) -> None:
        self.listed = listed
        super().__init__(function, **options | {"name": listed.name, "description": listed.description or listed.name})

    @cached_property
    def parameters(self) -> Parameters:
        from codeagent.tools.mcp.parameters import SchemaParameters

        return SchemaParameters(self.name, self.listed.parameters)

    def _prepared(self, call: CallTool, context: RunContext[Any]) -> Callable[..., Any]:
        return partial(super()._prepared(call, context), as_text=call.as_text)


async def _on_its_loop(work: Callable[[], Awaitable[T]]) -> T:
    return await asyncio.wrap_future(on_background_loop(work))
