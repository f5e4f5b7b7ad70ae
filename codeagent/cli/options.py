"""The options that choose a model, a sandbox, a type or an agent file's settings, and what they turn into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from codeagent.cli.groups import OptionGroup
from codeagent.config.runtimes import RuntimeKind, runtime_named
from codeagent.core.errors import ConfigurationError

if TYPE_CHECKING:
    from codeagent.core.model import Model
    from codeagent.sandbox import Runtime

BaseUrl = Annotated[str | None, Option("--base-url", metavar="URL", help="The address of the model's server.")]
TypeName = Annotated[
    str | None,
    Option("--type", metavar="TYPE", help="The answer's type: float, int, str, bool, date, table, list[str], ..."),
]
Schema = Annotated[
    str | None,
    Option("--schema", metavar="FILE|MODULE:TYPE", help="The answer's type, as a JSON Schema file or a Python type."),
]


@dataclass
class ModelOptions(OptionGroup):
    model_name: Annotated[
        str | None,
        Option(
            "--model", "-m", metavar="PROVIDER:NAME", help="Such as local or ollama:NAME. Default: $CODEAGENT_MODEL."
        ),
    ] = None
    base_url: BaseUrl = None

    def chosen(self) -> Model:
        from codeagent.models import get_model

        return get_model(self.model_name, base_url=self.base_url)


@dataclass
class SandboxOptions(OptionGroup):
    runtime: Annotated[
        RuntimeKind | None, Option(help="The sandbox. Default: landlock where it works, else docker.")
    ] = None
    seconds: Annotated[
        float | None,
        Option("--timeout", metavar="SECONDS", help="The time limit of each piece of code in the sandbox."),
    ] = None
    memory_mb: Annotated[int | None, Option("--memory", metavar="MB", help="The sandbox's memory limit.")] = None

    def chosen(self, **more_limits: int | None) -> Runtime:
        from codeagent.sandbox import SandboxLimits

        given: dict[str, Any] = {"seconds": self.seconds, "memory_mb": self.memory_mb, **more_limits}
        limits = SandboxLimits(**{name: value for name, value in given.items() if value is not None})
        return runtime_named(self.runtime, limits)

    def started_for(self, files: Sequence[str]) -> Runtime | None:
        """The chosen runtime, or None for the default, loading pandas meanwhile. Call it before any heavy import."""
        from codeagent.analysis.source import start_for

        runtime = None if self == SandboxOptions() else self.chosen()
        start_for(files, runtime)
        return runtime


@dataclass
class AgentFileOptions(OptionGroup):
    variables: Annotated[list[str] | None, Option("--var", metavar="NAME=VALUE", help="A variable of the prompt.")] = (
        None
    )
    model_name: Annotated[
        str | None, Option("--model", "-m", metavar="PROVIDER:NAME", help="In place of the file's model.")
    ] = None
    base_url: BaseUrl = None
    project: Annotated[Path | None, Option(metavar="FILE", help="The project file.")] = None

    def by_name(self) -> dict[str, str]:
        values: dict[str, str] = {}
        for name, equals, value in (each.partition("=") for each in self.variables or ()):
            if not equals or name in values:
                raise ConfigurationError(f"--var {name} must be given once, as {name}=VALUE.")
            values[name] = value
        return values


def load_if_local(model: Model) -> None:
    """Fetch and load a local model's weights now, so that this does not count against a run's time."""
    if model.provider == "local":
        from codeagent.models.local import LocalModel

        if isinstance(model, LocalModel):
            model.load()


def chosen_type(type_name: str | None, schema: str | None) -> Any:
    """What `--type` or `--schema` names, as an `output_type`; None with neither."""
    if type_name is not None and schema is not None:
        raise ConfigurationError("--type and --schema both give the answer's type. Leave one out.")
    if type_name is not None:
        from codeagent.typed.type_names import type_named

        return type_named(type_name)
    if schema is None:
        return None
    from codeagent.config.schemas import load_schema

    return load_schema(schema)
