"""`codeagent mcp`: the sandbox as a tool for any MCP client."""

from __future__ import annotations

from functools import partial
from typing import Annotated

from typer import Argument

from codeagent.cli import files as f
from codeagent.cli import options as o
from codeagent.cli.console import stderr
from codeagent.core.errors import InputError, needs_extra


def mcp(
    files: Annotated[
        list[str] | None, Argument(metavar="[FILES]...", help="Data files or folders. Each table becomes a variable.")
    ] = None,
    *,
    sandbox: o.SandboxOptions,
    reader: f.ReaderOptions,
) -> None:
    """Serve the sandbox to an MCP client, over stdin and stdout."""
    from codeagent.analysis.source import read_while_starting
    from codeagent.data import load_inputs
    from codeagent.data.reading import STDIN

    files = files or []
    if STDIN in files:
        raise InputError("Standard input carries the MCP messages, so it cannot also be data. Name a file.")
    with needs_extra("mcp", "codeagent mcp"):
        from codeagent.serve.mcp import sandbox_server

    options, chosen = reader.chosen(), sandbox.chosen()
    inputs, fitted = read_while_starting(partial(load_inputs, files, options), files, chosen)
    for note in inputs.notes:
        stderr.note(note)
    with fitted or chosen as sandboxes:
        sandbox_server(sandboxes, inputs).run("stdio")
