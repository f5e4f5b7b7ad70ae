"""`codeagent serve`: agents over HTTP."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from codeagent.cli import options as o
from codeagent.cli.console import stderr
from codeagent.config.imports import load_object
from codeagent.core.errors import ConfigurationError
from codeagent.core.extras import needs_extra


def serve(
    files: Annotated[
        list[str], Argument(metavar="FILES...", help="Agent files, or agents in Python as module:name or file.py:name.")
    ],
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but a loopback address needs tokens in $CODEAGENT_TOKENS.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    hosts: Annotated[
        list[str] | None, Option("--allow-host", metavar="NAME", help="A DNS name that clients use for this server.")
    ] = None,
    origins: Annotated[
        list[str] | None, Option("--allow-origin", metavar="URL", help="A site whose pages may call this server.")
    ] = None,
    max_runs: Annotated[int | None, Option(min=1, metavar="N", help="Runs at a time, for each agent.")] = None,
    max_body_bytes: Annotated[int | None, Option(min=1, metavar="N", help="The size of a request.")] = None,
) -> None:
    """Serve agents as typed endpoints, AG-UI streams and WebSockets."""
    with needs_extra("serve", "codeagent serve"):
        from codeagent.serve.app import TOKENS_VARIABLE, Access, agents_app, listen, run

    access = Access(os.environ.get(TOKENS_VARIABLE, "").replace(",", " ").split(), hosts or (), origins or ())
    with listen(host, port, access) as listener:
        app = agents_app(_load(files), access, max_runs=max_runs, max_body_bytes=max_body_bytes)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        paths = "".join(f"\n  POST {path}" for path in app.openapi()["paths"])
        stderr.print(f"Serving on {url}{paths}\nOpenAPI: {url}{app.docs_url or app.openapi_url}")
        logging.basicConfig(format="%(asctime)s %(message)s")
        run(app, listener, max_body_bytes)


def _load(files: list[str]) -> dict[str, Any]:
    """By the name that each is served under: its file's, or its variable's."""
    agents: dict[str, Any] = {}
    for file in files:
        is_python = ":" in file and not Path(file).exists()
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", file.rpartition(":")[2] if is_python else Path(file).stem)
        if name in agents:
            raise ConfigurationError(f"Two agents would be served at /{name}. Rename {file}.")
        agents[name] = load_object(file) if is_python else _from_file(file)
        if model := getattr(agents[name], "model", None):
            o.load_if_local(model)
    return agents


def _from_file(file: str) -> Any:
    from codeagent.config import load_agent

    return load_agent(file)
