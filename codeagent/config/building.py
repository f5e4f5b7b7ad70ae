"""From an agent file, its project and the caller's choices to an agent."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from codeagent.agents.options import AgentOptions, check_form, reject_unknown
from codeagent.agents.tuning import Tuning
from codeagent.config import parts
from codeagent.config.document import Document, Section, hint
from codeagent.config.kinds import GroupFile, file_model_for
from codeagent.config.parts import Count, FileContext, ModelName, RunLimits, Sampling, Seconds, Size, Url
from codeagent.core.errors import ConfigurationError
from codeagent.core.limits import Limits
from codeagent.core.model import Model
from codeagent.models import get_model
from codeagent.models.providers import PROVIDERS
from codeagent.typed.problems import Path as Location

PROJECT_FILE = "codeagent.yaml"
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


class Builder:
    """Reads and validates an agent file and its project. `build` then makes the agent.

    `within` is the builder of the team or plan that names this file.
    """

    def __init__(
        self, path: Path, project: Path | None = None, base_url: str | None = None, within: Builder | None = None
    ) -> None:
        self.base_url = base_url
        self._lineage: tuple[Builder, ...] = (self, *(within._lineage if within else ()))
        self.document = document = Document(path)
        if not isinstance(document.data, dict):
            document.mistake((), "An agent file has keys with values, starting with `version: 1` and a `kind`.")
            raise document.error()
        if project is None and isinstance(named := document.data.get("project"), str):
            project = document.folder / named
        self.project = Project(project, is_named=True) if project else Project.above(path)
        context = FileContext(document.folder, tuple(self.project.file.backends))
        self.file = file_model_for(document.data).read(document, context)
        self.name = self.file.name or path.stem
        self.override = self.project.file.agents.get(self.name) or Override()
        self.sampling = self.file.sampling.given() | self.override.sampling.given()
        self.members: dict[Location, Builder] = {}
        for location, name in self.file.agent_files().items():
            with document.at(*location):
                self.members[location] = self._member(document.folder / name, project)
        document.check()

    @property
    def variable_names(self) -> list[str]:
        """Its own, and those of the agents that it is made of."""
        names = (name for member in self.members.values() for name in member.variable_names)
        return list(dict.fromkeys([*self.file.variables.names, *names]))

    def _member(self, path: Path, project: Path | None) -> Builder:
        if any(path.resolve() == each.document.path.resolve() for each in self._lineage):
            raise ConfigurationError(f"{path.name} would be a part of itself.")
        return Builder(path, project, self.base_url, self)

    def build(self, variables: Mapping[str, str], model: Model | str | None, options: AgentOptions) -> Any:
        reject_unknown(options, AgentOptions, "load_agent")
        prompt, tools = self._prompt(variables), self._tools()
        if self.file.skills:
            text, skill_tools = parts.offer_skills(self.file.skills, self.file.how_to_read_a_skill())
            prompt, tools = f"{prompt.rstrip()}\n\n{text}".lstrip(), tools + skill_tools
        limits = Limits(**self.file.limits.given() | self.override.limits.given())
        shared = {"name": self.name, "prompt": prompt, "tools": tools, "limits": limits}
        shared |= self._models(model) if self.file.calls_a_model else {}
        if tuning := self.file.tuning:
            with self.document.at("tuning"):
                shared["tuning"] = self._tuning(tuning)
        for key, named in self.file.given("memory", "insights", "prompts").items():
            with self.document.at(key):
                shared[key] = self._keeper(key, named)
        if isinstance(self.file, GroupFile):
            shared["agents"] = self._agents(variables, model)
        elif isinstance(model, Model):  # Its settings are fixed, but a temperature can go with each request.
            shared["temperature"] = self.sampling.get("temperature")
        self.document.check()
        try:
            agent = self.file.make(self.document, shared | options)
        except ConfigurationError as error:
            self.document.check()  # `make` may have raised the recorded mistakes, which must not be added again.
            self.document.mistake(("kind",), error.message)
        self.document.check()
        return agent

    def _prompt(self, given: Mapping[str, str]) -> str:
        declared = self.file.variables
        for name in self.override.variables:
            if name not in declared.names:
                problem = f"{self.document.path} has no such variable. {hint(name, declared.names)}"
                self.project.document.mistake(("agents", self.name, "variables", name), problem)
        self.project.document.check()
        values = {**declared.optional, **self.override.variables, **given}
        for index, name in enumerate(declared.required):
            if name not in values:
                problem = f"The variable {name} has no value. Give it with --var {name}=VALUE, or in variables=."
                self.document.mistake(("variables", "required", index), problem)
        for name, value in given.items():
            if name not in self.variable_names:
                problem = f"A value was given for {name}, which is not a variable. {hint(name, self.variable_names)}"
                self.document.mistake(("variables",), problem)
            elif not isinstance(value, str):
                self.document.mistake(("variables",), f"The value of {name} must be text, not {type(value).__name__}.")
        return parts.fill(self.file.prompt, {name: str(values.get(name)) for name in declared.names})

    def _agents(self, variables: Mapping[str, str], model: Model | str | None) -> list[Any]:
        agents = []
        for location, member in self.members.items():
            own = {name: value for name, value in variables.items() if name in member.variable_names}
            with self.document.at(*location):
                if member.file.kind == "proxy":
                    raise ConfigurationError("A proxy has methods and takes no text, so it cannot work in a group.")
                agents.append(member.build(own, model, {}))
        return agents

    def _tuning(self, named: str | dict[str, str]) -> Any:
        if isinstance(named, str):
            return Tuning.load(self.document.folder / named)
        return {method: self._tuning(name) for method, name in named.items()}

    def _keeper(self, key: str, named: Any) -> Any:
        if not isinstance(named, str | Path):
            check_form(key, named)
            return named
        from codeagent import learning, memory

        if key == "prompts":
            return learning.Prompts(named, self.name)
        return memory.Memory(named) if key == "memory" else learning.Insights(named)

    def _tools(self) -> list[Any]:
        tools: list[Any] = []
        for index, entry in enumerate(self.file.tools):
            with self.document.at("tools", index):
                tools.append(entry.build())
        for index, server in enumerate(self.file.mcp_servers):
            with self.document.at("mcp_servers", index):
                tools.append(server.build(self.document.folder))
        return tools

    def _models(self, chosen: Model | str | None) -> dict[str, Model]:
        names = self.file.given("model", "fallback_model", "parser_model", "image_model", "row_model")
        names |= self.override.given("model", "fallback_model")
        # The file that names a model also says, through its project, what a backend's name means.
        namer = next((each for each in self._lineage if each.override.model or each.file.model), self)
        default = self.project.file.default_model or os.environ.get("CODEAGENT_MODEL")
        names["model"] = chosen or namer.override.model or namer.file.model or default
        models: dict[str, Model] = {}
        for key, name in names.items():
            project = namer.project if key == "model" and not chosen else self.project
            spec, options = project.model_options(name) if isinstance(name, str) else (name, {})
            if key == "model" and self.base_url not in (None, options.get("base_url")):
                # A backend's key must not go to another address.
                options |= {"base_url": self.base_url, "api_key": None}
            with self.document.at(key):
                if key == "image_model":
                    from codeagent.models.images import get_image_model

                    models[key] = get_image_model(spec, **options)
                else:
                    models[key] = spec if isinstance(spec, Model) else get_model(spec, **options, **self.sampling)
        return models


def _known_provider(name: str) -> str:
    if name not in PROVIDERS:
        raise ValueError(f"Unknown provider. {hint(name, PROVIDERS)}")
    return name


class Backend(Section):
    """A server and how to call it. Its models are written `BACKEND:NAME`."""

    provider: Annotated[str, AfterValidator(_known_provider), Field(json_schema_extra={"enum": list(PROVIDERS)})]
    base_url: Url | None = None
    api_key_env: parts.VariableName | None = None
    """The environment variable that holds the key."""
    timeout: Seconds | None = None
    context_window: Size | None = None
    retries: Count | None = None
    concurrency: Size | None = None
    requests_per_minute: Annotated[float, Field(gt=0)] | None = None


class Override(Section):
    """Takes the place of what an agent's file says. Sampling, limits and variables are merged key by key."""

    model: ModelName | None = None
    fallback_model: ModelName | None = None
    sampling: Sampling = Field(default_factory=Sampling)
    limits: RunLimits = Field(default_factory=RunLimits)
    variables: dict[str, str] = Field(default_factory=dict)


class ProjectFile(Section):
    """A codeagent project."""

    version: parts.Version
    backends: dict[str, Backend] = Field(default_factory=dict)
    default_model: ModelName | None = None
    """For agents that name none."""
    agents: dict[str, Override] = Field(default_factory=dict)
    """By the agent's name, which by default is its file's name without the suffix."""


class Project:
    """A project file. Only one that the user named, and not one that was found, may say where keys or prompts go."""

    def __init__(self, path: Path | None, *, is_named: bool) -> None:
        self._is_named = is_named
        self.document = Document(path) if path else Document(Path(PROJECT_FILE), "version: 1")
        data = self.document.data
        backends = data.get("backends") if isinstance(data, dict) else None
        names = tuple(backends) if isinstance(backends, dict) else ()
        for name in names:
            if name.lower() in PROVIDERS or ":" in name:
                self.document.mistake(("backends", name), "A backend needs a name of its own, with no colon.")
        self.file = ProjectFile.read(self.document, FileContext(self.document.folder, names))

    @classmethod
    def above(cls, agent_file: Path) -> Self:
        candidates = (folder / PROJECT_FILE for folder in agent_file.resolve().parents)
        path = next(filter(os.path.isfile, candidates), None)
        if path and (doubt := _doubt_about_owner(path, agent_file.resolve())):
            raise ConfigurationError(f"{path} {doubt}, so it is not used. {_how_to_trust(path)}")
        return cls(path, is_named=False)

    def model_options(self, name: str) -> tuple[str, dict[str, Any]]:
        """The name and the options for `get_model`, with a backend replaced by its provider and settings."""
        prefix, _, rest = name.partition(":")
        if (backend := self.file.backends.get(prefix := prefix.strip())) is None:
            return name, {}
        options = backend.given()
        if not self._is_named and (key := _needing_trust(backend)):
            problem = "A project file that was found, and not named, may not say where keys or prompts are sent."
            self.document.mistake(("backends", prefix, key), f"{problem} {_how_to_trust(self.document.path)}")
            raise self.document.error()
        with self.document.at("backends", prefix, "api_key_env"):
            if variable := options.pop("api_key_env", None):
                options["api_key"] = parts.from_environment(variable)
        self.document.check()
        return f"{options.pop('provider')}:{rest}", options


def _doubt_about_owner(found: Path, agent_file: Path) -> str | None:
    if sys.platform == "win32":  # `stat` gives no owner there.
        own_folders = agent_file.parent, os.curdir, os.path.expanduser("~")
        is_own = any(found.is_relative_to(os.path.realpath(folder)) for folder in own_folders)
        return None if is_own else "is outside the agent's folder, the current folder and your user folder"
    return None if found.stat().st_uid in (0, os.getuid(), agent_file.stat().st_uid) else "belongs to another user"


def _needing_trust(backend: Backend) -> str | None:
    """The setting, if any, that sends a key anywhere or sends prompts off this machine."""
    if backend.api_key_env:
        return "api_key_env"
    # The SDKs behind instructor find keys by themselves, and would send them even to a local address.
    is_harmless = backend.provider != "instructor" and urlsplit(backend.base_url or "").hostname in _THIS_MACHINE
    return "base_url" if backend.base_url and not is_harmless else None


def _how_to_trust(path: Path) -> str:
    return f"If you trust it, name it: with `project:` in the agent's file, or with --project {path}."
