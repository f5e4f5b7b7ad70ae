"""The options that several commands share, each with the function that turns it into an object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from codeagent.config.runtimes import RuntimeKind, runtime_named
from codeagent.core.errors import ConfigurationError

if TYPE_CHECKING:
    from codeagent.core.model import Model
    from codeagent.sandbox import Runtime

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
    return runtime_named(kind, limits)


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
    if schema is None:
        return None
    from codeagent.config.schemas import load_schema

    return load_schema(schema)
