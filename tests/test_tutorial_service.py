"""Follows docs/tutorial-service.md in an empty folder: saves its files, types its commands and checks their output."""

import doctest
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.model_replies import Say
from tests.support.model_server import ModelServer

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial-service.md").read_text(encoding="utf-8")
LATE = '{"answer": {"order": 1002, "problem": "late"}}'
REFUND = Say(calls=(("refund", {"order": 1001}),))
REFUNDED = "Order 1001 has been refunded."
REPLIES = (
    '{"answer": {"order": 1001, "problem": "damaged"}}',
    '{"answer": {"no_answer": "It is no complaint."}}',
    LATE,
    REFUND,
    lambda request: REFUNDED if "Refunded 40 euros." in str(request.body) else "The tool did not run.",
    "Hello Ada! How can I assist you today?",
    lambda request: "Your name is Ada." if "my name is Ada" in str(request.body) else "I do not know.",
    LATE,
    REFUND,
    lambda request: REFUNDED if "Refunded 40 euros." in str(request.body) else "The tool did not run.",
)


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


@contextmanager
def uvicorn(**options):
    """Starts the page's server on a free port, and gives its address."""
    (command,) = (block for block in blocks("sh") if block.startswith("uvicorn"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = [sys.executable, "-m", *shlex.split(command), "--fd", str(listener.fileno())]
        server = subprocess.Popen(words, pass_fds=[listener.fileno()], **options)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    with server:
        try:
            yield address
        finally:
            server.terminate()


def test_each_command_prints_what_the_page_shows(tmp_path):
    for code in blocks("python"):
        (tmp_path / re.match(r"# (\w+\.py)\n", code)[1]).write_text(code)
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks("console")), re.MULTILINE)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run_id = ""
    with ModelServer(*REPLIES) as model:
        options = {"cwd": tmp_path, "env": os.environ | model.env | {"PATH": path, "no_proxy": "127.0.0.1"}}
        with uvicorn(**options) as address:
            for command, shown in steps:
                typed = command.replace("localhost:8000", address).replace("RUN_ID", run_id)
                done = subprocess.run(typed, shell=True, input="y\n", capture_output=True, text=True, **options)
                assert done.returncode == 0, done.stdout + done.stderr
                if found := re.search(r'"run_id":"(\w+)"', done.stdout):
                    run_id = found[1]
                # A terminal echoes the "y", and a pipe does not.
                expected = shown.replace("? y\n", "? ").replace("RUN_ID", run_id)
                flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
                assert doctest.OutputChecker().check_output(expected, done.stdout, flags), (command, done.stdout)
    assert len(model.requests) == len(REPLIES)
