"""`codeagent doctor`: what works on this machine, and how to get the rest."""

from __future__ import annotations

import shutil
import sys
import textwrap
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from codeagent.cli.console import stdout
from codeagent.core.errors import AgentError, SandboxError
from codeagent.core.text import printable

if TYPE_CHECKING:
    from codeagent.sandbox import Runtime

# Each extra, and the packages that it brings, by import name.
EXTRAS = {
    "data": (
        *("duckdb", "lxml", "matplotlib", "pandas", "pdfplumber", "pyarrow", "pyreadstat", "python_calamine", "scipy"),
        *("webencodings", "xlsxwriter"),
    ),
    "local": ("huggingface_hub", "mistralrs"),
    "store": ("alembic", "sqlalchemy"),
    "postgres": ("alembic", "psycopg", "sqlalchemy"),
    "mysql": ("pymysql", "sqlalchemy"),
    "memory": ("alembic", "numpy", "sqlalchemy"),
    "embeddings": ("huggingface_hub", "onnxruntime", "tokenizers"),
    "redis": ("redis", "sqlalchemy"),
    "optimize": ("gepa",),
    "serve": ("ag_ui", "fastapi", "uvicorn", "websockets"),
    "mcp": ("mcp",),
    "otel": ("opentelemetry",),
    "dask": ("dask", "distributed"),
}
_MARGIN = 18  # The column at which the details start.
_KERNEL = "no host files, network or programs; time, memory, disk and threads are capped"


class Finding(NamedTuple):
    name: str
    works: bool
    detail: str


def doctor() -> None:
    """Show which sandboxes, models and extras work here, and how to get the rest."""
    from codeagent.models import provider_statuses

    sandboxes = [_tried("landlock", _landlock), _tried("docker", _docker), _tried("restricted", _restricted)]
    default = next((finding.name for finding in sandboxes[:2] if finding.works), None)
    _show(f"Sandboxes (the default: {default or 'none'})", sandboxes)
    providers = {each.name: Finding(each.name, each.configured, each.detail) for each in provider_statuses()}
    _show("Models (no server was contacted)", [_default_model(providers), *providers.values()])
    _show("Extras", [_extra(name, packages) for name, packages in EXTRAS.items()])
    if default is None:
        raise SandboxError("No sandbox that isolates code can run here. Start Docker, or pass --runtime restricted.")


def _show(title: str, findings: list[Finding]) -> None:
    stdout.print(title, "bold cyan")
    room = max(shutil.get_terminal_size().columns - _MARGIN, 1) if stdout.is_terminal else sys.maxsize
    for name, works, detail in findings:
        lines = [part for line in printable(detail).split("\n") for part in textwrap.wrap(line, room)]
        stdout.print("  yes " if works else "  no  ", "green" if works else "yellow", end="")
        stdout.print(f"{name:<12}" + f"\n{' ' * _MARGIN}".join(lines))
    stdout.print()


def _tried(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, check())
    except AgentError as error:
        return Finding(name, False, error.message)


def _run_test_code(runtime: Runtime) -> str:
    """Raise unless the runtime runs code. Gives a sentence that lists its data libraries."""
    if error := runtime.open().run("1 + 1").error:
        raise SandboxError(f"It started, but could not run code. {error.message}")
    return f"Data libraries: {', '.join(runtime.libraries) or 'none'}."


def _landlock() -> str:
    from codeagent.sandbox import LandlockRuntime

    with LandlockRuntime() as runtime:
        return f"Confined by the kernel: {_KERNEL}.\n{_run_test_code(runtime)}"


def _docker() -> str:
    from codeagent.sandbox import DockerRuntime

    with DockerRuntime() as runtime:
        if not runtime.has_image():  # Building it would contact a registry.
            return (
                "The engine answers. No code was run, since the sandbox's image is built at first use.\n"
                "To build it now: echo pass | codeagent exec --runtime docker -"
            )
        libraries = _run_test_code(runtime)
        if runtime.shares_containers:
            return f"In a container, and confined by its kernel: {_KERNEL}.\n{libraries}"
        return f"A container each: no host files or network; time, memory, disk and processes are capped.\n{libraries}"


def _restricted() -> str:
    from codeagent.sandbox import RestrictedPythonRuntime

    with warnings.catch_warnings(action="ignore"), RestrictedPythonRuntime() as runtime:
        libraries = _run_test_code(runtime)
        if runtime.is_confined:
            return f"Vetted syntax, attributes and imports, inside the confinement of landlock.\n{libraries}"
    capped = (
        "Time, memory and disk are capped" if sys.platform != "darwin" else "Time and disk are capped, but not memory"
    )
    return f"Only a language policy, which is weaker than a kernel's confinement. {capped}.\n{libraries}"


def _default_model(providers: dict[str, Finding]) -> Finding:
    from codeagent.models import get_model

    try:
        model = get_model()
    except AgentError:  # Its message would repeat the value, which may be a key pasted into the wrong variable.
        return Finding(
            "default", False, "Set CODEAGENT_MODEL to PROVIDER:NAME, with a provider below, or pass --model."
        )
    works = providers[model.provider].works or model.provider == "instructor"
    return Finding("default", works, f"{model.provider}:{model.name}{'' if works else ', whose provider is not ready'}")


def _extra(name: str, packages: tuple[str, ...]) -> Finding:
    if missing := [package for package in packages if find_spec(package) is None]:
        return Finding(
            name, False, f'Lacks {", ".join(missing)}. In your clone of codeagent, run: pip install ".[{name}]"'
        )
    return Finding(name, True, ", ".join(packages))
