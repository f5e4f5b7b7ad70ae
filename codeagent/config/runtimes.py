"""A runtime, by the name that files and commands use."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codeagent.sandbox import Runtime, SandboxLimits


class RuntimeKind(StrEnum):
    LANDLOCK = "landlock"
    DOCKER = "docker"
    RESTRICTED = "restricted"


class LanguageName(StrEnum):
    PYTHON = "python"
    JAVASCRIPT = "javascript"
    SQL = "sql"


_CLASS_NAMES = {
    RuntimeKind.LANDLOCK: "LandlockRuntime",
    RuntimeKind.DOCKER: "DockerRuntime",
    RuntimeKind.RESTRICTED: "RestrictedPythonRuntime",
}


def runtime_named(
    kind: RuntimeKind | None, limits: SandboxLimits, language: LanguageName | None = None, **options: Any
) -> Runtime:
    """With no kind, the runtime has the same class as the default one."""
    from codeagent import sandbox

    if language in (LanguageName.JAVASCRIPT, LanguageName.SQL):
        engine = sandbox.SqlRuntime if language is LanguageName.SQL else sandbox.JavaScriptRuntime
        return engine(runtime_named(kind, limits, **options) if kind else None, limits=limits)
    if kind is None and limits == sandbox.SandboxLimits():
        return sandbox.default_runtime()
    runtime_class: type[Runtime] = getattr(sandbox, _CLASS_NAMES[kind]) if kind else type(sandbox.default_runtime())
    return runtime_class(limits=limits, **options)
