"""The sections of an agent file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from codeagent.config.data import as_json, as_schema
from codeagent.config.document import KEY_IN_FILE
from codeagent.config.imports import load_object
from codeagent.config.project import Surroundings, from_environment
from codeagent.config.runtimes import RuntimeKind, runtime_named
from codeagent.config.schemas import load_schema
from codeagent.config.sections import SECRET_NAME, Seconds, Section, Size, Url, VariableName, resolved
from codeagent.config.skills import read_skill
from codeagent.core.errors import ConfigurationError
from codeagent.tools import Tool, Toolset, tool

if TYPE_CHECKING:
    from codeagent.sandbox import Runtime


def _output(value: Any, around: Surroundings) -> Any:
    if isinstance(value, dict):
        return as_schema(value)
    if not isinstance(value, str):
        raise ConfigurationError("Expected a type such as list[str], module:Type, a JSON Schema or its file.")
    if ":" in value or value.lower().endswith((".json", ".yaml", ".yml")):
        return load_schema(value, around.folder)
    from codeagent.typed.type_names import type_named

    return type_named(value)


Imported = Annotated[Any, resolved(lambda reference, around: load_object(reference, around.folder))]
Output = Annotated[Any, resolved(_output, str | dict[str, Any])]
Data = Annotated[Any, resolved(lambda value, _: as_json(value), Any)]
SkillFile = Annotated[Any, resolved(lambda path, around: read_skill(around.folder / path))]


class Variables(Section):
    """What `{{name}}` may stand for in the prompt."""

    required: list[str] = Field(default_factory=list)
    optional: dict[str, str] = Field(default_factory=dict)
    """Each with its default."""

    @property
    def names(self) -> list[str]:
        return [*self.required, *self.optional]

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if both := self.optional.keys() & self.required:
            raise ValueError(f"{min(both)} is both required and optional.")
        return self


class Turn(Section):
    """A user's turn and the wanted reply."""

    input: str
    output: str


class TypedTurn(Section):
    """A text and the wanted value."""

    input: str
    output: Data


class Call(Section):
    """A call of a method and the wanted result."""

    method: str
    arguments: dict[str, Data] = Field(default_factory=dict)
    output: Data


class ToolEntry(Section):
    """A function that the model may call."""

    shorthand = "function"

    function: Imported
    """module:name or file.py:name."""
    name: str | None = None
    description: str | None = None
    timeout: Seconds | None = None
    requires_approval: bool | None = None
    side_effects: bool | None = None

    def build(self) -> Tool[..., Any] | Toolset:
        options = self.given()
        function = options.pop("function", None)
        built: Tool[..., Any] | Toolset = function if isinstance(function, Toolset) else tool(**options)(function)
        if isinstance(built, Toolset) and options:
            raise ConfigurationError("This is a set of tools, which takes its options where it is defined.")
        return built


class McpEntry(Section):
    """An MCP server, started by `command` in the file's folder or reached at `url`."""

    command: list[str] | None = None
    env: dict[str, str] = Field(default_factory=dict)
    """Settings for the command, and no keys."""
    pass_env: list[VariableName] = Field(default_factory=list)
    """The environment variables that the command is given."""
    url: Url | None = None
    api_key_env: VariableName | None = None
    """The environment variable whose value goes to `url` as a bearer token."""
    headers_env: dict[str, VariableName] = Field(default_factory=dict)
    """For each header, the environment variable that holds its value."""
    tools: list[str] | None = None
    """The only tools to offer."""
    prefix: str = ""
    requires_approval: bool = False
    timeout: Seconds | None = None

    @field_validator("env")
    @classmethod
    def _no_keys(cls, env: dict[str, str]) -> dict[str, str]:
        if name := next(filter(SECRET_NAME.search, env), None):
            raise ValueError(f"{KEY_IN_FILE} Write `pass_env: [{name}]`.")
        return env

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        of_command, of_url = self.given("command", "env", "pass_env"), self.given("url", "api_key_env", "headers_env")
        if (of_command and of_url) or not (self.command or self.url):
            raise ValueError("Give either `command` (with env, pass_env) or `url` (with api_key_env, headers_env).")
        return self

    def build(self, folder: Path) -> Toolset:
        from codeagent.tools.mcp import McpServer

        options = self.given("tools", "prefix", "requires_approval", "timeout")
        if self.command:
            env = self.env | {name: from_environment(name) for name in self.pass_env}
            return McpServer(self.command, env=env, cwd=folder, **options)
        headers = {header: from_environment(name) for header, name in self.headers_env.items()}
        if self.api_key_env:
            headers["Authorization"] = f"Bearer {from_environment(self.api_key_env)}"
        return McpServer(self.url or "", headers=headers, **options)


class RuntimeEntry(Section):
    """The sandbox and its limits."""

    shorthand = "kind"

    kind: RuntimeKind | None = None
    image: str | None = None
    """For docker."""
    packages: list[str] | None = None
    """For docker."""
    seconds: Seconds | None = None
    memory_mb: Size | None = None
    disk_mb: Size | None = None
    threads: Size | None = None
    result_mb: Size | None = None
    output_chars: Size | None = None

    @model_validator(mode="after")
    def _docker_only(self) -> Self:
        if self.given("image", "packages") and self.kind is not RuntimeKind.DOCKER:
            raise ValueError("`image` and `packages` need `kind: docker`.")
        return self

    def build(self) -> Runtime:
        from codeagent.sandbox import SandboxLimits

        options = self.given("image", "packages")
        limits = {name: value for name, value in self.given().items() if name != "kind" and name not in options}
        return runtime_named(self.kind, SandboxLimits(**limits), **options)
