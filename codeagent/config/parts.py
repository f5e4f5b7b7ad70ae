"""The values and sections that agent files and project files are made of."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator, model_validator

from codeagent.config.document import KEY_IN_FILE, SECRET_NAME, Document, Section, hint, read_text, resolved
from codeagent.config.imports import load_object
from codeagent.config.runtimes import LanguageName, RuntimeKind, runtime_named
from codeagent.config.schemas import as_json, as_schema, load_schema
from codeagent.core.errors import ConfigurationError, ToolError
from codeagent.models.providers import PROVIDERS
from codeagent.tools import Tool, Toolset, tool

if TYPE_CHECKING:
    from codeagent.sandbox import Runtime

VERSION = 1

_PLACEHOLDER = re.compile(r"\\(?P<escaped>\{\{)|\{\{ *(?P<name>[^\W\d][^{}\n]*)\}\}")
_FRONT_MATTER = re.compile(r"(---[ \t]*\n.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class FileContext:
    """What the paths and model names in a file are resolved against."""

    folder: Path
    backends: tuple[str, ...]


def _known_model(name: str, context: FileContext) -> str:
    prefix, known = name.partition(":")[0].strip(), [*context.backends, *PROVIDERS]
    if prefix not in known and prefix.lower() not in PROVIDERS:
        raise ConfigurationError(f"A model is written provider:name or backend:name. {hint(prefix, known)}")
    return f"local:{context.folder / name.removeprefix('local:')}" if name.startswith("local:.") else name


def _current(version: int) -> int:
    if version != VERSION:
        raise ValueError(f"This codeagent reads files of version {VERSION}. For a later version, upgrade it.")
    return version


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("Expected the name of an environment variable, such as MY_API_KEY, and not its value.")
    return name


def _url_without_key(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("Expected an address that starts with http:// or https://.")
    if parts.username is not None or any(SECRET_NAME.search(pair.partition("=")[0]) for pair in parts.query.split("&")):
        raise ValueError(KEY_IN_FILE)
    return url


def _output(value: Any, context: FileContext) -> Any:
    if isinstance(value, dict):
        return as_schema(value)
    if not isinstance(value, str):
        raise ConfigurationError("Expected a type such as list[str], module:Type, a JSON Schema or its file.")
    if ":" in value or value.lower().endswith((".json", ".yaml", ".yml")):
        return load_schema(value, context.folder)
    from codeagent.typed.type_names import type_named

    return type_named(value)


def _kept_in(value: str, context: FileContext) -> Any:
    """The URL or path of a store, or the object that an import path names."""
    if value.startswith("$"):
        return from_environment(value[1:].strip("{}"))
    if "://" in value:
        raise ConfigurationError("A URL may hold a password. Put it in an environment variable, and write $VARIABLE.")
    if re.search(r":[\w.]+$", value):
        return load_object(value, context.folder)
    if not Path(value).suffix:
        raise ConfigurationError("Expected a SQLite file such as codeagent.db, $VARIABLE, or file.py:name.")
    return context.folder / Path(value).expanduser()


Version = Annotated[int, AfterValidator(_current), Field(json_schema_extra={"const": VERSION})]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Url = Annotated[str, AfterValidator(_url_without_key)]
Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(gt=0, lt=2**32)]
Amount = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0, lt=2**32)]
ModelName = Annotated[str, resolved(_known_model)]
Imported = Annotated[Any, resolved(lambda reference, context: load_object(reference, context.folder))]
Output = Annotated[Any, resolved(_output, str | dict[str, Any])]
KeptIn = Annotated[Any, resolved(_kept_in)]
Data = Annotated[Any, resolved(lambda value, _: as_json(value), Any)]
SkillFile = Annotated[Any, resolved(lambda path, context: read_skill(context.folder / path))]


class Sampling(Section):
    """How the model samples. What is left out is not sent."""

    temperature: Amount | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    max_tokens: Size | None = None
    seed: int | None = None
    stop: list[str] | None = None
    reasoning_effort: str | None = None


class RunLimits(Section):
    """Caps on one run."""

    seconds: Amount | None = None
    model_calls: Count | None = None
    tool_calls: Count | None = None
    tokens: Count | None = None
    dollars: Amount | None = None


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


class MemberEntry(Section):
    shorthand = "agent"
    agent: str
    """The path of an agent file."""
    role: Literal["worker", "supervisor", "autonomous", "reviewer"] | None = None


class TaskEntry(Section):
    name: str
    agent: str
    """The path of an agent file."""
    after: list[str] = Field(default_factory=list)
    """The names of the tasks whose results it needs."""
    priority: Literal["low", "normal", "high", "critical"] = "normal"
    instructions: str = ""


class PlannerEntry(Section):
    agents: list[str]
    """The paths of the agent files that tasks may be given to."""
    max_tasks: Size = 12


def variables_in(prompt: str) -> list[str]:
    return list(dict.fromkeys(found["name"].strip() for found in _PLACEHOLDER.finditer(prompt) if found["name"]))


def fill(prompt: str, values: Mapping[str, str]) -> str:
    """Replace each `{{name}}` by its value. Nothing is evaluated, and a value is never searched for more names."""
    return _PLACEHOLDER.sub(lambda found: found["escaped"] or values[found["name"].strip()], prompt)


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
    def _command_or_url(self) -> Self:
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
    language: LanguageName | None = None
    """What the model writes. Left out, it is Python."""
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
        limits = {name: value for name, value in self.given().items() if name not in ("kind", "language", *options)}
        return runtime_named(self.kind, SandboxLimits(**limits), self.language, **options)


@dataclass(frozen=True)
class Skill:
    """Instructions in a Markdown file, which the model reads when it needs them."""

    name: str
    description: str
    text: str


def read_skill(path: Path) -> Skill:
    """From a Markdown file, or a folder with a SKILL.md. Without front matter, the first line describes it."""
    path = path / "SKILL.md" if path.is_dir() else path
    text = read_text(path).replace("\r\n", "\n")
    header: object = {}
    if front := _FRONT_MATTER.match(text):
        document = Document(path, front[1])
        document.check()
        text, header = text[front.end() :], document.data or {}
    if not (text := text.strip()):
        raise ConfigurationError(f"{path} holds no instructions.")
    if not (isinstance(header, dict) and all(isinstance(header.get(key, ""), str) for key in ("name", "description"))):
        raise ConfigurationError(f"The front matter of {path} must give `name` and `description` as text.")
    name = header.get("name") or (path.resolve().parent.name if path.name == "SKILL.md" else path.stem)
    description = header.get("description") or text.partition("\n")[0].lstrip("# ")
    return Skill(str(name), " ".join(description.split()), text)


def offer_skills(skills: Sequence[Skill], how_to_read: str | None) -> tuple[str, list[Any]]:
    """What the skills add to the prompt and to the tools. If the model cannot read one, the prompt has all in full."""
    if how_to_read is None:
        return "\n\n".join(f"Skill {each.name} ({each.description}):\n{each.text}" for each in skills), []
    advice = f"If one of these skills fits the task, first {how_to_read}, and follow it."
    listing = "\n".join([advice, *(f"- {each.name}: {each.description}" for each in skills)])
    return listing, [Tool(_SkillReader({each.name: each.text for each in skills}).load_skill, side_effects=False)]


@dataclass(frozen=True, eq=False)
class _SkillReader:
    """A class and not a closure, so that the agent can be pickled."""

    texts: Mapping[str, str]

    def load_skill(self, name: str) -> str:
        """Read the instructions of a skill."""
        if name not in self.texts:
            raise ToolError(f"There is no such skill. {hint(name, self.texts)}")
        return self.texts[name]


def from_environment(variable: str) -> str:
    if not (value := os.environ.get(variable)):
        raise ConfigurationError(f"The environment variable {variable} is not set.")
    return value
