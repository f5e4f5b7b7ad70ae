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
from codeagent.core.errors import ConfigurationError, needs_extra


def serve(
    files: Annotated[
        list[str], Argument(metavar="FILES...", help="Agent files, or agents in Python as module:name or file.py:name.")
    ],
    overrides: o.AgentFileOptions,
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
        agents = _load(files, overrides)
        app = agents_app(agents, access, max_runs=max_runs, max_body_bytes=max_body_bytes)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        paths = "".join(f"\n  POST {path}" for path in app.openapi()["paths"])
        stderr.print(f"Serving on {url}{paths}\nOpenAPI: {url}{app.docs_url or app.openapi_url}")
        logging.basicConfig(format="%(asctime)s %(message)s")
        run(app, listener, max_body_bytes)


def _load(files: list[str], overrides: o.AgentFileOptions) -> dict[str, Any]:
    """By the name that each is served under: its file's, or its variable's. Each takes the variables that it lists."""
    from codeagent.config.building import Builder

    variables, model, base_url, project = (
        overrides.by_name(),
        overrides.model_name,
        overrides.base_url,
        overrides.project,
    )
    builders = {
        file: Builder(Path(file), project, base_url) for file in files if ":" not in file or Path(file).exists()
    }
    if not builders and (model or base_url or project):
        raise ConfigurationError(
            "--model, --base-url and --project are for agent files. An agent in Python has its own model."
        )
    if unknown := variables.keys() - {name for each in builders.values() for name in each.file.variables.names}:
        raise ConfigurationError(f"A value was given for {min(unknown)}, which is no variable of these agent files.")
    agents: dict[str, Any] = {}
    for file in files:
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", Path(file).stem if file in builders else file.rpartition(":")[2])
        if name in agents:
            raise ConfigurationError(f"Two agents would be served at /{name}. Rename {file}.")
        if builder := builders.get(file):
            own = {key: value for key, value in variables.items() if key in builder.file.variables.names}
            agents[name] = builder.build(own, model, {})
        else:
            agents[name] = load_object(file)
        if its_model := getattr(agents[name], "model", None):
            o.load_if_local(its_model)
    return agents
