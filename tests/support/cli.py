"""The command line, called in this process or as a child of it."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

from codeagent.cli import main
from tests.support.model_server import ModelServer
from tests.support.windows import ON_WINDOWS, OWN_CONSOLE

COMMAND = [sys.executable, "-m", "codeagent"]
OUT_OF_REACH = "FileNotFoundError" if ON_WINDOWS else "PermissionError"  # A host's file, in Docker or under Landlock.


@dataclass
class Ended:
    code: int
    out: str
    err: str
    requests: list

    @property
    def sent(self):
        """All that reached the model."""
        return "\n".join(str(request.body) for request in self.requests)


def coding_server(*replies):
    """Each string is sent as a Python block, and anything else as the server's step that it is."""
    return ModelServer(*(f"```python\n{each}\n```" if isinstance(each, str) else each for each in replies))


def codeagent(*arguments, replies=(), stdin=""):
    """Run a command in this process, with a loopback server as the default model if there are `replies`."""
    out, err = io.StringIO(), io.StringIO()
    with (
        coding_server(*replies) as server,
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()))),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        model = ["--model", "compatible:test", "--base-url", f"{server.url}/v1"] if replies else []
        try:
            main([*map(str, arguments), *model])
        except SystemExit as end:
            return Ended(end.code or 0, out.getvalue(), err.getvalue(), server.requests)


def start(server, *arguments, **streams):
    streams = (
        {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | OWN_CONSOLE | streams
    )
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=os.environ | server.env, encoding="utf-8", **streams)
