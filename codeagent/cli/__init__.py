"""The `codeagent` command. A command's module imports heavy things inside its functions, to keep `--help` quick."""

from __future__ import annotations

import atexit
import gc
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Annotated

import typer

from codeagent.cli.console import stdout
from codeagent.cli.exits import reporting_errors
from codeagent.cli.groups import with_groups_spread

# Each command, in the order of `--help`, and its function or Typer group in this package.
COMMANDS = {
    "ask": "ask:ask",
    "chat": "chat:chat",
    "rerun": "rerun:rerun",
    "run": "run:run",
    "extract": "extract:extract",
    "eval": "eval:score_cases",
    "exec": "exec:execute",
    "runs": "runs:app",
    "serve": "serve:serve",
    "mcp": "mcp:mcp",
    "doctor": "doctor:doctor",
}
_OTHER_SANDBOX = re.compile(r"--(runtime|timeout|memory|show-prompt|help)|-h")


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Ask questions of your data. A model writes the code, and a sandbox runs it.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_before_any_command)
    for name, home in COMMANDS.items():
        module, _, attribute = home.partition(":")
        command: typer.Typer | Callable[..., None] = getattr(import_module(f"{__name__}.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(with_groups_spread(command))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit with its code."""
    atexit.register(gc.freeze)  # Spares the interpreter a last, slow sweep through pandas.
    arguments = sys.argv[1:] if arguments is None else arguments
    with reporting_errors():
        _start_sandbox_early(arguments)
        build_app()(arguments, prog_name="codeagent")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        stdout.print(f"codeagent {version('codeagent')}")
        raise typer.Exit


def _before_any_command(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _start_sandbox_early(arguments: Sequence[str]) -> None:
    """The sandbox can be loading pandas while the arguments are parsed. A wrong guess costs only time."""
    if arguments and arguments[0] in ("ask", "chat", "rerun") and not any(map(_OTHER_SANDBOX.match, arguments)):
        from codeagent.analysis.source import start_for

        # This process only reads the files. OpenBLAS's idle threads would spin on the core that the sandbox needs.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        start_for(list(filter(os.path.isfile, arguments)), None)
