"""The `codeagent` command. Commands import heavy modules inside their functions, to keep `--help` quick."""

from __future__ import annotations

import atexit
import gc
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from codeagent.cli.console import Exit, exit_code, print_in_utf8, stderr, stdout
from codeagent.core.errors import AgentError

_NO_DEFAULT_SANDBOX = re.compile(r"--(runtime|language|timeout|memory|show-prompt|help)|-h")


def build_app() -> typer.Typer:
    # Imported here, so that `main` can start a sandbox first.
    from codeagent.cli import agents, ask, batch, chat, doctor, optimize, prompts, rerun, runs, sandbox
    from codeagent.cli.options import with_groups_spread

    commands: dict[str, Callable[..., None]] = {
        "ask": ask.ask,
        "chat": chat.chat,
        "rerun": rerun.rerun,
        "run": agents.run,
        "extract": batch.extract,
        "eval": batch.score_cases,
        "optimize": optimize.optimize,
        "exec": sandbox.execute,
        "serve": agents.serve,
        "mcp": sandbox.mcp,
        "doctor": doctor.doctor,
    }
    app = typer.Typer(
        help="Ask questions of your data. A model writes the code, and a sandbox runs it.",
        epilog='To start: codeagent ask "QUESTION" FILE --model MODEL. Add --help to a command to see its options.',
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_before_any_command)
    for name, command in commands.items():
        app.command(name)(with_groups_spread(command))
    app.add_typer(runs.app, name="runs")
    app.add_typer(prompts.app, name="prompts")
    _list_descriptions_whole(app)
    return app


def _list_descriptions_whole(app: typer.Typer) -> None:
    """In a list of commands, Typer cuts each description to one line unless it is given as `short_help`."""
    for command in app.registered_commands:
        command.short_help = command.callback.__doc__
    for group in app.registered_groups:
        if group.typer_instance:
            group.short_help = group.typer_instance.info.help
            _list_descriptions_whole(group.typer_instance)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. An error that the command raises becomes a message and an exit code."""
    atexit.register(gc.freeze)  # Skips the garbage collection at exit, which is slow once pandas is loaded.
    arguments = sys.argv[1:] if arguments is None else arguments
    print_in_utf8()
    try:
        _start_sandbox_early(arguments)
        build_app()(arguments, prog_name="codeagent")
    except AgentError as error:
        stderr.error(error.message)
        raise SystemExit(exit_code(error)) from None
    except OSError as error:
        stderr.error(str(error))
        raise SystemExit(Exit.FAILED) from None
    except KeyboardInterrupt:
        raise SystemExit(Exit.INTERRUPTED) from None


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
    """Let the default sandbox load pandas while the arguments are parsed. If it goes unused, only time is lost."""
    if arguments and arguments[0] in ("ask", "chat", "rerun") and not any(map(_NO_DEFAULT_SANDBOX.match, arguments)):
        from codeagent.analysis.source import start_for

        # This process only reads the files. OpenBLAS's idle threads would spin on the core that the sandbox needs.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        start_for([each for each in arguments if os.path.isfile(each)], None)
