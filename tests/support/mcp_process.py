"""The test MCP server, as a child process."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


@contextmanager
def http_process(listener):
    process = subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
    try:
        yield url_of(listener)
    finally:
        process.kill()
        process.wait()


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
