"""The options that several commands share, each with the function that turns it into an object."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from codeagent.core.errors import ConfigurationError

if TYPE_CHECKING:
    from codeagent.core.model import Model
    from codeagent.sandbox import Runtime


class RuntimeKind(StrEnum):
    LANDLOCK = "landlock"
    DOCKER = "docker"
    RESTRICTED = "restricted"


RUNTIME_CLASSES = {
    RuntimeKind.LANDLOCK: "LandlockRuntime",
    RuntimeKind.DOCKER: "DockerRuntime",
    RuntimeKind.RESTRICTED: "RestrictedPythonRuntime",
}

ModelName = Annotated[
    str | None,
    Option("--model", "-m", metavar="PROVIDER:NAME", help="Such as local or ollama:NAME. Default: $CODEAGENT_MODEL."),
]
BaseUrl = Annotated[str | None, Option("--base-url", metavar="URL", help="The address of the model's server.")]
RuntimeName = Annotated[
    RuntimeKind | None, Option("--runtime", help="The sandbox. Default: landlock where it works, else docker.")
]
Seconds = Annotated[
    float | None, Option("--timeout", metavar="SECONDS", help="The time limit of each piece of code in the sandbox.")
]
MemoryMb = Annotated[int | None, Option("--memory", metavar="MB", help="The sandbox's memory limit.")]
TypeName = Annotated[
    str | None,
    Option("--type", metavar="TYPE", help="The answer's type: float, int, str, bool, date, table, list[str], ..."),
]
Schema = Annotated[
    str | None,
    Option("--schema", metavar="FILE|MODULE:TYPE", help="The answer's type, as a JSON Schema file or a Python type."),
]


def chosen_model(name: str | None, base_url: str | None = None) -> Model:
    from codeagent.models import get_model

    return get_model(name, base_url=base_url)


def load_if_local(model: Model) -> None:
    """Fetch and load a local model's weights now, so that this does not count against a run's time."""
    if model.provider == "local":
        from codeagent.models.local import LocalModel

        if isinstance(model, LocalModel):
            model.load()


def chosen_runtime(
    kind: RuntimeKind | None, seconds: float | None = None, memory_mb: int | None = None, **more_limits: int | None
) -> Runtime:
    from codeagent import sandbox

    given: dict[str, Any] = {"seconds": seconds, "memory_mb": memory_mb, **more_limits}
    limits = sandbox.SandboxLimits(**{name: value for name, value in given.items() if value is not None})
    if kind is None and limits == sandbox.SandboxLimits():
        return sandbox.default_runtime()
    runtime_class: type[Runtime] = getattr(sandbox, RUNTIME_CLASSES[kind]) if kind else type(sandbox.default_runtime())
    return runtime_class(limits=limits)


def started_runtime(
    files: Sequence[str], kind: RuntimeKind | None, seconds: float | None, memory_mb: int | None
) -> Runtime | None:
    """The chosen runtime, or None for the default, loading pandas meanwhile. Call it before any heavy import."""
    from codeagent.agents.code.fitting import start_for

    runtime = None if (kind, seconds, memory_mb) == (None, None, None) else chosen_runtime(kind, seconds, memory_mb)
    start_for(files, runtime)
    return runtime


def chosen_type(type_name: str | None, schema: str | None) -> Any:
    """What `--type` or `--schema` names, as an `output_type`; None with neither."""
    if type_name is not None and schema is not None:
        raise ConfigurationError("--type and --schema both give the answer's type. Leave one out.")
    if type_name is not None:
        from codeagent.agents.code.type_names import type_named

        return type_named(type_name)
    return None if schema is None else load_schema(schema)


def load_schema(reference: str) -> Any:
    """A JSON Schema from a JSON or YAML file, or the type that `module:Type` or `file.py:Type` names."""
    if Path(reference).exists() and not reference.endswith(".py"):
        return _schema_in(Path(reference))
    if ":" not in reference:
        raise ConfigurationError(f"--schema {reference} is neither a JSON Schema file nor of the form module:Type.")
    return load_object(reference)


def load_object(reference: str) -> Any:
    """Import the user's own `module:name` or `file.py:name`. The current folder is searched, as by `python -m`."""
    home, _, name = reference.rpartition(":")
    folder, module = (str(Path(home).parent), Path(home).stem) if home.endswith(".py") else ("", home)
    sys.path.insert(0, folder := os.path.abspath(folder))
    try:
        found: Any = import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise ConfigurationError(f"Cannot load {reference} ({type(error).__name__}: {error}).") from error
    finally:
        sys.path.remove(folder)
    return found


def _schema_in(path: Path) -> dict[str, Any]:
    import yaml

    try:
        schema = (yaml.safe_load if path.suffix.lower() in (".yaml", ".yml") else json.loads)(path.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigurationError(f"The schema {path} cannot be read: {error}") from error
    if not isinstance(schema, dict):
        raise ConfigurationError(f'{path} is not a JSON Schema, which is an object such as {{"type": "number"}}.')
    return schema
