"""The project file: backends, the default model and overrides by agent."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from codeagent.config.document import Document
from codeagent.config.sections import (
    Count,
    RunLimits,
    Sampling,
    Seconds,
    Section,
    Size,
    Url,
    VariableName,
    Version,
    nearest,
    resolved,
)
from codeagent.core.errors import ConfigurationError
from codeagent.models.providers import PROVIDERS

FILE_NAME = "codeagent.yaml"
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Surroundings:
    """What the names in a file are resolved against."""

    folder: Path
    backends: tuple[str, ...]


def _known_model(name: str, around: Surroundings) -> str:
    prefix, known = name.partition(":")[0].strip(), [*around.backends, *PROVIDERS]
    if prefix not in known and prefix.lower() not in PROVIDERS:
        raise ConfigurationError(f"A model is written provider:name or backend:name. {nearest(prefix, known)}")
    return f"local:{around.folder / name.removeprefix('local:')}" if name.startswith("local:.") else name


def _known_provider(name: str) -> str:
    if name not in PROVIDERS:
        raise ValueError(f"Unknown provider. {nearest(name, PROVIDERS)}")
    return name


ModelName = Annotated[str, resolved(_known_model)]


class Backend(Section):
    """A server and how to call it. Its models are written `BACKEND:NAME`."""

    provider: Annotated[str, AfterValidator(_known_provider), Field(json_schema_extra={"enum": list(PROVIDERS)})]
    base_url: Url | None = None
    api_key_env: VariableName | None = None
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

    version: Version
    backends: dict[str, Backend] = Field(default_factory=dict)
    default_model: ModelName | None = None
    """For agents that name none."""
    agents: dict[str, Override] = Field(default_factory=dict)
    """By the agent's name, which by default is its file's name without the suffix."""


class Project:
    """A file that was only found, and that nobody named, is not trusted to say where a key or a prompt goes."""

    def __init__(self, path: Path | None, *, is_named: bool) -> None:
        self._is_named = is_named
        self.document = Document(path) if path else Document(Path(FILE_NAME), "version: 1")
        data = self.document.data
        backends = data.get("backends") if isinstance(data, dict) else None
        names = tuple(backends) if isinstance(backends, dict) else ()
        for name in names:
            if name.lower() in PROVIDERS or ":" in name:
                self.document.mistake(("backends", name), "A backend needs a name of its own, with no colon.")
        self.file = ProjectFile.read(self.document, Surroundings(self.document.folder, names))

    @classmethod
    def above(cls, agent_file: Path) -> Self:
        candidates = (folder / FILE_NAME for folder in agent_file.resolve().parents)
        path = next(filter(os.path.isfile, candidates), None)
        if sys.platform != "win32" and path and path.stat().st_uid not in (0, os.getuid(), agent_file.stat().st_uid):
            raise ConfigurationError(f"{path} belongs to another user, so it is not used. {_how_to_trust(path)}")
        return cls(path, is_named=False)

    def model_options(self, name: str) -> tuple[str, dict[str, Any]]:
        """What `get_model` takes for a name that may start with a backend's."""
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
                options["api_key"] = from_environment(variable)
        self.document.check()
        return f"{options.pop('provider')}:{rest}", options


def _needing_trust(backend: Backend) -> str | None:
    """The setting that moves a key, or sends prompts off this machine. instructor's SDKs find keys on their own."""
    if backend.api_key_env:
        return "api_key_env"
    is_harmless = backend.provider != "instructor" and urlsplit(backend.base_url or "").hostname in _THIS_MACHINE
    return "base_url" if backend.base_url and not is_harmless else None


def from_environment(variable: str) -> str:
    if not (value := os.environ.get(variable)):
        raise ConfigurationError(f"The environment variable {variable} is not set.")
    return value


def _how_to_trust(path: Path) -> str:
    return f"If you trust it, name it: with `project:` in the agent's file, or with --project {path}."
