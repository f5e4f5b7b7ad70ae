"""The commands that use the sandbox with no model: `exec` for a script, and `mcp` for an MCP client."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from importlib.util import decode_source
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from codeagent.cli import options as o
from codeagent.cli.console import Exit, stderr, stdout
from codeagent.config.runtimes import LanguageName
from codeagent.core.errors import ConfigurationError, ErrorCode, InputError, needs_extra

if TYPE_CHECKING:
    from codeagent.sandbox import Execution, Runtime, Sandbox

MOST_OUTPUT = 10_000_000
_BY_SUFFIX = {".js": LanguageName.JAVASCRIPT, ".sql": LanguageName.SQL}
_SET_ARGUMENTS = """
import os.path, sys
__file__, sys.argv[:] = os.path.basename(script), [script, *map(str, files)]
del os, sys, script
"""


def execute(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A .py, .js or .sql file, or - for stdin.")],
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="FILES",
            help="Files and folders that the script may read. Python finds them in sys.argv[1:]. "
            "JavaScript and SQL get tables as in ask: df, or the files' names if there are several.",
        ),
    ] = None,
    folder: o.Folder = o.DEFAULT_FOLDER,
    *,
    sandboxes: o.SandboxOptions,
    disk_mb: Annotated[
        int | None, Option("--disk", metavar="MB", help="How much the script may write to files. Default: 1024.")
    ] = None,
) -> None:
    """Run a script in a sandbox, with no model."""
    from codeagent.data import save_new

    code, paths = _source(script), files or []
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"{missing[0]} does not exist. After the script, name the files and folders that it may read.")
    sandboxes.language = sandboxes.language or _BY_SUFFIX.get(Path(script).suffix.lower())
    with sandboxes.chosen(disk_mb=disk_mb, output_chars=MOST_OUTPUT) as runtime:
        is_python = runtime.language == "python"
        sandbox = runtime.open({"script": script, "files": paths} if is_python else _tables(paths, runtime))
        prepared = sandbox.run(_SET_ARGUMENTS if is_python else "")
        code += "\n-- look" * (runtime.language == "sql")  # So that the last query's rows are printed too.
        done, shown = (prepared, 0) if prepared.error else _run_showing_output(sandbox, code)
    for artifact in done.artifacts:
        stderr.saved(save_new(folder, artifact.name, artifact.data))
    status = _report(done, script)
    if shown < len(done.stdout):
        stderr.error(f"The output was cut after {MOST_OUTPUT:,} characters. Have the script write it to a file.")
        status = status or Exit.FAILED
    raise SystemExit(status)


def _tables(paths: list[Path], runtime: Runtime) -> Mapping[str, Any]:
    from codeagent.agents.code.language import LANGUAGES, LARGE_TABLE
    from codeagent.data.inputs import Inputs, load_inputs

    inputs = load_inputs(paths, memory_mb=runtime.limits.memory_mb) if paths else Inputs()
    LANGUAGES[runtime.language].refuse({LARGE_TABLE: inputs.reading_code})
    stderr.note(*inputs.notes)
    return inputs.symbols


def _source(script: str) -> str:
    try:
        return decode_source(sys.stdin.buffer.read() if script == "-" else Path(script).read_bytes())
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"The script {script} cannot be read: {error}") from None


def _run_showing_output(sandbox: Sandbox, code: str) -> tuple[Execution, int]:
    """Run the code, printing its output as it comes. Gives the execution and the number of characters printed."""
    from codeagent.core.execution import HostCall, Output

    shown, held = 0, ""
    sandbox.start(code, preview=True)  # The last expression is no result here, so it stays in the sandbox.
    while isinstance(progress := sandbox.advance(), Output):
        text = held + progress.text
        held = "\r" * text.endswith("\r")  # Wait for its "\n": a lone "\r" is printed as an escape.
        stdout.print(text.removesuffix(held), end="")
        shown += len(progress.text)
    stdout.print(held, end="")
    assert not isinstance(progress, HostCall)  # There is no host function to call.
    return progress, shown


def _report(done: Execution, script: str) -> int:
    """Print the failure, if any, and give the exit code, as Python would."""
    if (error := done.error) is None:
        return 0
    if error.type == "SystemExit" and re.fullmatch(r"-?[0-9]{1,18}", error.message):
        return int(error.message) % 256 or Exit.FAILED
    if error.type == "SystemExit":
        stderr.print(error.message.removesuffix("\n"))
    elif error.code == ErrorCode.SANDBOX_EXECUTION_FAILED:
        stderr.print(error.traceback.replace("<step 2>", script), end="")
        if error.type == "FileNotFoundError":
            stderr.note("The script starts in an empty folder. Name its files after it, and take them from sys.argv.")
    else:
        stderr.error(error.message)
    return Exit.FAILED


def mcp(
    files: Annotated[
        list[str] | None,
        Argument(metavar="FILES", help="The data: files, folders, patterns such as *.csv, or database URLs."),
    ] = None,
    *,
    sandbox: o.SandboxOptions,
    reader: o.ReaderOptions,
) -> None:
    """Let an MCP client run code on your data in a sandbox."""
    from codeagent.analysis.source import open_source
    from codeagent.data.finding import STDIN

    files = files or []
    if sandbox.language not in (None, LanguageName.PYTHON):
        raise ConfigurationError("codeagent mcp runs only Python. Leave out --language.")
    if STDIN in files:
        raise InputError("Standard input carries the MCP messages, so it cannot also be data. Name a file.")
    with needs_extra("mcp", "codeagent mcp"):
        from codeagent.serve.mcp import sandbox_server

    options, chosen = reader.chosen(), sandbox.chosen()
    source, fitted = open_source(files, options, chosen)
    stderr.note(*source.warnings)
    with fitted or chosen as sandboxes:
        sandbox_server(sandboxes, source).run("stdio")
