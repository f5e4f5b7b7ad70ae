"""`codeagent exec`: a script, run in a sandbox."""

from __future__ import annotations

import re
import sys
from importlib.util import decode_source
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from codeagent.cli import files as f
from codeagent.cli import options as o
from codeagent.cli.console import stderr, stdout
from codeagent.cli.exits import Exit
from codeagent.core.errors import ErrorCode, InputError

if TYPE_CHECKING:
    from codeagent.sandbox import Execution, Sandbox

MOST_OUTPUT = 10_000_000
_SET_ARGUMENTS = """
import os.path, sys
__file__, sys.argv[:] = os.path.basename(script), [script, *map(str, files)]
del os, sys, script
"""


def execute(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A Python file, or - for stdin.")],
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILES]...", help="Files and folders that the script may read, as `files` or sys.argv[1:]."),
    ] = None,
    folder: f.Folder = f.DEFAULT_FOLDER,
    *,
    sandboxes: o.SandboxOptions,
    disk_mb: Annotated[int | None, Option("--disk", metavar="MB", help="The limit on the script's files.")] = None,
) -> None:
    """Run a Python script in a sandbox, with no model."""
    from codeagent.data import save_new

    code, paths = _source(script), files or []
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"{missing[0]} does not exist. After the script, name the files and folders that it may read.")
    with sandboxes.chosen(disk_mb=disk_mb, output_chars=MOST_OUTPUT) as runtime:
        sandbox = runtime.open({"script": script, "files": paths})
        prepared = sandbox.run(_SET_ARGUMENTS)
        done, shown = (prepared, 0) if prepared.error else _run_showing_output(sandbox, code)
    for artifact in done.artifacts:
        stderr.print(f"Saved {save_new(folder, artifact.name, artifact.data)}", "green")
    status = _report(done, script)
    if shown < len(done.stdout):
        stderr.error(f"The output was cut after {MOST_OUTPUT:,} characters. Have the script write it to a file.")
        status = status or Exit.FAILED
    raise SystemExit(status)


def _source(script: str) -> str:
    try:
        return decode_source(sys.stdin.buffer.read() if script == "-" else Path(script).read_bytes())
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"The script {script} cannot be read: {error}") from None


def _run_showing_output(sandbox: Sandbox, code: str) -> tuple[Execution, int]:
    """Also gives how many characters were shown."""
    from codeagent.core.execution import HostCall, Output

    shown, held = 0, ""
    sandbox.start(code, preview=True)  # The last expression is no result here, so it stays in the sandbox.
    while isinstance(progress := sandbox.advance(), Output):
        text = held + progress.text
        held = "\r" * text.endswith("\r")  # Apart from its "\n", it would be spelled out.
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
        stderr.print(error.traceback.replace('File "<step 2>"', f'File "{script}"'), end="")
        if error.type == "FileNotFoundError":
            stderr.note("The script starts in an empty folder. Name its files after it, and take them from sys.argv.")
    else:
        stderr.error(error.message)
    return Exit.FAILED
