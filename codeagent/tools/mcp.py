"""An MCP server as a source of tools: their names, parameters and results. It does not import the MCP SDK."""

from __future__ import annotations

import asyncio
import base64
import inspect
import logging
import os
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property, partial
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, get_args

from codeagent.core.actions import Io, Steps
from codeagent.core.background import on_background_loop
from codeagent.core.effects import CallTool
from codeagent.core.errors import ConfigurationError, InputError, ParseError, ToolError, needs_extra
from codeagent.core.jsonable import json_digest, jsonable
from codeagent.core.model import ToolSpec
from codeagent.core.run import RunContext
from codeagent.core.settings import checked_timeout
from codeagent.tools.names import identifiers
from codeagent.tools.signature import Parameters
from codeagent.tools.tool import Tool, ToolOptions, Toolset
from codeagent.typed.output import output_type
from codeagent.typed.type_names import annotation_of

if TYPE_CHECKING:
    from mcp import types

    from codeagent.tools.mcp_connection import Connection

T = TypeVar("T")

log = logging.getLogger("codeagent")

_MORE_PROPERTIES = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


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
            from codeagent.tools.mcp_connection import opener_for
        self._label, self._opener = opener_for(target, headers or {}, env or {}, cwd)
        self._allowed = [tools] if isinstance(tools, str) else tools
        self._prefix = prefix
        self._key = json_digest([str(target), prefix, sorted(self._allowed or ())])
        self._requires_approval = requires_approval
        self._timeout = checked_timeout(timeout)
        self._connections: dict[int, Connection] = {}  # By process id.
        self._tools: dict[str, McpTool] = {}

    def __repr__(self) -> str:
        return f"<{self._label}>"

    @property
    def key(self) -> str:
        return self._key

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
        listed = yield from Io(awaitable=partial(_in_background, self._connection().list_tools), seconds=seconds)
        names = [each.name for each in listed]
        if missing := set(self._allowed or ()) - set(names):
            raise ConfigurationError(f"{self._label} has no tool {min(missing)!r}. It has: {', '.join(names)}.")
        offered = self._offered(listed).items()
        return tuple(ToolSpec(name, _description(each), each.input_schema) for name, each in offered)

    def tool(self, spec: ToolSpec) -> Tool[..., Any]:
        known = self._tools.get(spec.name)
        if known is None or known.listed != spec:  # Cached, since compiling a schema takes longer than a call.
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
            return _result_value(await connection.call(tool.name, arguments), tool, as_text=as_text)

        return await _in_background(call)

    def _offered(self, listed: list[types.Tool]) -> dict[str, types.Tool]:
        allowed = {each.name: each for each in listed if self._allowed is None or each.name in self._allowed}
        return {name: allowed[original] for name, original in identifiers(allowed, self._prefix).items()}

    def _connection(self) -> Connection:
        from codeagent.tools.mcp_connection import Connection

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
        return SchemaParameters(self.name, self.listed.parameters)

    def _prepared(self, call: CallTool, context: RunContext[Any]) -> Callable[..., Any]:
        return partial(super()._prepared(call, context), as_text=call.as_text)


async def _in_background(work: Callable[[], Awaitable[T]]) -> T:
    return await asyncio.wrap_future(on_background_loop(work))


class SchemaParameters(Parameters):
    """Parameters known only by a JSON Schema. Required ones come first, and `from` may also be spelt `from_`."""

    def __init__(self, name: str, schema: dict[str, Any]) -> None:
        self.name = name
        self._schema = schema
        properties = schema.get("properties") or {}
        self._required = [each for each in schema.get("required") or () if isinstance(each, str)]
        self._keys = identifiers(sorted([*properties, *self._required], key=lambda key: key not in self._required))
        self._properties = {key: _as_dict(properties.get(key)) for key in self._keys.values()}
        parameters = [self._parameter(python_name, key) for python_name, key in self._keys.items()]
        # JSON Schema lets unknown keys pass by default, but then a misspelt option would be dropped in silence.
        if "properties" not in schema or any(schema.get(word, False) is not False for word in _MORE_PROPERTIES):
            parameters.append(Parameter("_" * ("more" in self._keys) + "more", Parameter.VAR_KEYWORD))
        self.visible = inspect.Signature(parameters)

    def validate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        python_names = {key: name for name, key in self._keys.items()}
        renamed = {python_names.get(name, name): value for name, value in kwargs.items()}
        try:
            if len(renamed) < len(kwargs):
                raise TypeError("an argument was given under two spellings")
            self.visible.bind(*args, **renamed)
            given = dict(zip(self._keys, args, strict=False)) | renamed
            arguments = {self._keys.get(name, name): jsonable(value) for name, value in given.items()}
            self._check(self._without_omitted(arguments))
        except (TypeError, ValueError, ParseError) as error:
            raise self.invalid(str(error)) from None
        return {key: each["default"] for key, each in self._properties.items() if "default" in each} | arguments

    def to_pass(self, arguments: dict[str, Any], context: RunContext[Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        return [self._without_omitted(arguments)], {}

    def json_schema(self, descriptions: Mapping[str, str]) -> dict[str, Any]:
        return {"properties": {}} | self._schema  # Some providers refuse an object without them.

    def _parameter(self, name: str, key: str) -> Parameter:
        schema = self._properties[key]
        default = Parameter.empty if key in self._required else schema.get("default")
        return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation_of(schema))

    def _without_omitted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Drop optional arguments that are None, since the signature shows None as their default."""
        return {key: value for key, value in arguments.items() if value is not None or self._takes_none(key)}

    def _takes_none(self, key: str) -> bool:
        if key in self._required or key not in self._properties:
            return True
        schema = self._properties[key]
        return schema.get("default", ...) is not None and type(None) in get_args(annotation_of(schema))

    @cached_property
    def _check(self) -> Callable[[object], object]:
        try:
            return output_type(self._schema | {"title": "set of arguments"}).validate
        except ConfigurationError as error:
            log.warning("Only its server can check the arguments of %s. %s", self.name, error.message)
            return lambda _: None


def _as_dict(schema: Any) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else {}


def _result_value(result: types.CallToolResult, tool: types.Tool, *, as_text: bool) -> Any:
    text = "\n".join(map(_text_of, result.content))
    if result.is_error:
        raise ToolError(text or f"{tool.name} failed.")
    if as_text and any(block.type == "image" for block in result.content):
        return [_image_of(block) if block.type == "image" else _text_of(block) for block in result.content]
    data = result.structured_content
    if data is None:
        return text
    if _is_wrapper(tool.output_schema):
        return data["result"]
    return text if as_text and text else data


def _description(tool: types.Tool) -> str:
    """The tool's description, with the keys of its result, which code must know to read it."""
    description = (tool.description or tool.title or "").strip()
    keys = None if _is_wrapper(tool.output_schema) else (tool.output_schema or {}).get("properties")
    return f"{description}\nReturns an object with: {', '.join(keys)}.".strip() if keys else description


def _is_wrapper(schema: dict[str, Any] | None) -> bool:
    """Whether this is the {"result": value} in which Python servers wrap a value that is not an object."""
    if not schema or schema.get("required") != ["result"] or len(schema.get("properties", ())) != 1:
        return False
    return "x-fastmcp-wrap-result" in schema or str(schema.get("title", "Output")).endswith("Output")


def _image_of(block: types.ImageContent) -> Any:
    from codeagent.core.pixels import upright

    try:
        return upright(base64.b64decode(block.data))
    except (InputError, ValueError):
        return _text_of(block)


def _text_of(block: types.ContentBlock) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource":
        return getattr(block.resource, "text", f"[a file that cannot be shown: {block.resource.uri}]")
    if block.type == "resource_link":
        return f"[{block.name}]({block.uri})"
    return f"[{block.mime_type} content that cannot be shown]"
