"""The commands that take agent files: `run` for one input, and `serve` over HTTP."""

from __future__ import annotations

import json
import logging
import os
import re
import sys
from base64 import b64decode
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from codeagent.cli import options as o
from codeagent.cli.console import piped_text, stderr, stdout
from codeagent.config.imports import load_object
from codeagent.core.errors import ConfigurationError, InputError, needs_extra

if TYPE_CHECKING:
    from codeagent.agents.base import BaseAgent
    from codeagent.core.effects import AskApproval


def run(
    file: Annotated[Path, Argument(metavar="AGENT.yaml", help="The agent file.")],
    text: Annotated[str | None, Argument(metavar="INPUT", help="What the agent is asked, or - for stdin.")] = None,
    files: Annotated[
        list[str] | None,
        Argument(metavar="FILES", help="Data for an agent of the kind code, in place of its own files."),
    ] = None,
    *,
    overrides: o.AgentFileOptions,
    images: Annotated[
        list[Path] | None, Option("--image", metavar="FILE", help="An image for an image agent. Repeat it for each.")
    ] = None,
    method: Annotated[str | None, Option(metavar="NAME", help="Which method of a proxy agent to call.")] = None,
    output: o.OutputOptions,
    reader: o.ReaderOptions,
) -> None:
    """Run the agent that a YAML file describes."""
    from codeagent.agents.code.agent import CodeAgent
    from codeagent.analysis.analyst import Analyst
    from codeagent.cli.answers import answer_question, spend_line
    from codeagent.config.building import Builder
    from codeagent.config.kinds import CodeFile

    variables, builder = overrides.by_name(), Builder(file, overrides.project, overrides.base_url)
    if isinstance(builder.file, CodeFile):
        builder.file = builder.file.on_command_line(files, reader.chosen(), reusable=output.save is not None)
    elif files or output.save or output.report or reader != o.ReaderOptions():
        raise ConfigurationError("Files, their options, --save and --report are for the kind code.")
    output.check()
    loaded = builder.build(variables, overrides.model_name, {"approver": _ask_approval})
    agent, input = _agent_and_input(loaded, "" if text is None and images else _input_text(text), images or [], method)
    if isinstance(agent, CodeAgent):
        stderr.note(*agent.source.warnings if isinstance(agent, Analyst) else ())
        # The progress spinner would overwrite a request for approval, so such an agent runs without it.
        may_ask = agent.approve or agent.toolsets or any(tool.requires_approval for tool in agent.tools)
        answer_question(agent, input, output, None if may_ask else stderr)
        return
    o.load_if_local(*agent.models_by_role().values())
    response = agent.run(input)
    _deliver(agent, response.unwrap(), output)
    stderr.print(spend_line(response), "dim")


def _input_text(given: str | None) -> str:
    if given == "-" or (given is None and not sys.stdin.isatty()):
        return piped_text(sys.stdin.buffer.read())
    return given or ""


def _agent_and_input(agent: Any, text: str, images: list[Path], method: str | None) -> tuple[BaseAgent[Any, Any], Any]:
    from codeagent.agents.images.input import ImageAndText, ImageInputAgent

    if images and not isinstance(agent, ImageInputAgent):
        raise ConfigurationError("--image is for the kinds parsed_image and image_processing.")
    if (chosen := _or_its_method(agent, method, "--method")) is not agent:
        return chosen, _arguments(text)
    if not (images or text.strip()):
        raise InputError("There is no input. Give it after the file's name, or pipe it in.")
    return agent, [*(ImageAndText("", image) for image in images), text] if images else text


def _or_its_method(agent: Any, method: str | None, option: str) -> Any:
    from codeagent.agents.proxy.agent import ProxyAgent

    if not isinstance(agent, ProxyAgent):
        if method:
            raise ConfigurationError(f"{option} is for the kind proxy.")
        return agent
    methods = agent.method_agents()
    if (name := method or (min(methods) if len(methods) == 1 else "")) not in methods:
        raise ConfigurationError(f"Choose a method with {option}: {', '.join(methods)}.")
    return methods[name]


def agent_named(file: str, overrides: o.AgentFileOptions, proxy_method: str | None) -> BaseAgent[Any, Any]:
    """The agent to score, from an agent file or from Python."""
    from codeagent.learning.evaluation import as_agent

    [agent] = _agents_by_name([file], overrides, None).values()
    return as_agent(_or_its_method(agent, proxy_method, "--proxy-method"), {})[0]


def _arguments(text: str) -> Any:
    try:
        return json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        raise InputError('The input of a method is a JSON object of its arguments: {"name": "value"}.') from None


def _ask_approval(request: AskApproval) -> bool:
    action = request.code if request.code is not None else f"{request.tool}({request.arguments})"
    if not sys.stdin.isatty():
        stderr.note(f"Denied, since there is no terminal to ask on: {action}")
        return False
    stderr.print(f"{action}\nAllow this? [y/N] ", end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _deliver(agent: BaseAgent[Any, Any], result: Any, output: o.OutputOptions) -> None:
    from codeagent.agents.code.result import CodeResult
    from codeagent.agents.images.input import ImageResponse
    from codeagent.agents.parsed import BaseParsedAgent
    from codeagent.cli.answers import deliver
    from codeagent.core.jsonable import jsonable
    from codeagent.data import save_new, write_table

    if isinstance(result, CodeResult):  # That of a team's member.
        deliver(result, folder=output.folder, as_json=output.as_json, out=output.out, asides=stderr)
        return
    if isinstance(result, ImageResponse):
        if result.generated:
            stderr.saved(save_new(output.folder, "image.png", b64decode(result.to_dict()["image"])))
        result = result.text
    value = agent.output.dump(result.obj) if isinstance(agent, BaseParsedAgent) else jsonable(agent.plain_value(result))
    if isinstance(value, str) and not output.as_json:
        stdout.print(value)
    else:
        stdout.json(value, indent=2 if stdout.is_terminal else None)
    if output.out:
        stderr.saved(write_table(value, output.out))


def serve(
    files: Annotated[
        list[str], Argument(metavar="AGENTS", help="Agent files, or agents in Python as module:name or file.py:name.")
    ],
    overrides: o.AgentFileOptions,
    host: Annotated[
        str,
        Option(metavar="ADDRESS", help="The address to listen on. To serve other machines, set $CODEAGENT_TOKENS too."),
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="The port to listen on, or 0 for any free one.")
    ] = 8000,
    hosts: Annotated[
        list[str] | None, Option("--allow-host", metavar="NAME", help="A DNS name that clients use for this server.")
    ] = None,
    origins: Annotated[
        list[str] | None, Option("--allow-origin", metavar="URL", help="A site whose pages may call this server.")
    ] = None,
    show: Annotated[
        list[str] | None,
        Option(metavar="WHAT", help="Let callers see more than the answer: tools, code, reasoning or drafts."),
    ] = None,
    callers_approve: Annotated[
        bool, Option("--callers-approve", help="Let callers approve their own runs' tools and code.")
    ] = False,
    store: Annotated[
        str | None,
        Option(metavar="URL", help="Where to keep conversations and runs: a SQLite file or a postgresql:// URL."),
    ] = None,
    max_runs: Annotated[
        int | None, Option(min=1, metavar="N", help="How many runs each agent may have at once.")
    ] = None,
    max_body_bytes: Annotated[
        int | None, Option(min=1, metavar="N", help="The largest request to accept, in bytes.")
    ] = None,
) -> None:
    """Serve agents over HTTP, as JSON endpoints, AG-UI streams and WebSockets."""
    with needs_extra("serve", "codeagent serve"):
        from codeagent.serve.app import STAFF_TOKENS_VARIABLE, TOKENS_VARIABLE, Access, agents_app, listen, run

    tokens, staff = (
        os.environ.get(name, "").replace(",", " ").split() for name in (TOKENS_VARIABLE, STAFF_TOKENS_VARIABLE)
    )
    access = Access(tokens, hosts or (), origins or (), staff)
    with listen(host, port, access) as listener:
        agents = _agents_by_name(files, overrides, store)
        shown = ",".join(show or ()).replace(",", " ").split()
        app = agents_app(
            agents,
            access,
            show=shown,
            callers_approve=callers_approve,
            max_runs=max_runs,
            max_body_bytes=max_body_bytes,
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        paths = "".join(
            f"\n  {verb.upper()} {path}" for path, verbs in app.openapi()["paths"].items() for verb in verbs
        )
        stderr.print(f"Serving on {url}{paths}\nOpenAPI: {url}{app.docs_url or app.openapi_url}")
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("codeagent.serve").setLevel(logging.INFO)  # The decisions of staff.
        run(app, listener, max_body_bytes)


def _agents_by_name(files: list[str], overrides: o.AgentFileOptions, store: str | None) -> dict[str, Any]:
    """An agent is served under the name of its file or variable. An agent file gets the `--var`s that it lists."""
    from codeagent.agents.options import as_store
    from codeagent.config.building import Builder

    variables = overrides.by_name()
    model, base_url, project = overrides.model_name, overrides.base_url, overrides.project
    builders = {
        file: Builder(Path(file), project, base_url) for file in files if ":" not in file or Path(file).exists()
    }
    if not builders and (model or base_url or project or store):
        raise ConfigurationError(
            "--model, --base-url, --project and --store are for agent files. An agent in Python has its own settings."
        )
    if unknown := variables.keys() - {name for each in builders.values() for name in each.variable_names}:
        raise ConfigurationError(f"A value was given for {min(unknown)}, which is no variable of these agent files.")
    agents: dict[str, Any] = {}
    shared = as_store(store)
    for file in files:
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", Path(file).stem if file in builders else file.rpartition(":")[2])
        if name in agents:
            raise ConfigurationError(f"Two agents would be served at /{name}. Rename {file}.")
        if builder := builders.get(file):
            own = {key: value for key, value in variables.items() if key in builder.variable_names}
            agents[name] = builder.build(own, model, {"store": shared} if shared else {})
        else:
            agents[name] = load_object(file)
        if hasattr(agent := agents[name], "models_by_role"):
            o.load_if_local(*agent.models_by_role().values())
        else:
            o.load_if_local(getattr(agent, "model", None))
    return agents
