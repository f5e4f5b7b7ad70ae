"""`codeagent run`: an agent file, on one input."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from codeagent.cli import files as f
from codeagent.cli import options as o
from codeagent.cli.console import stderr, stdout
from codeagent.core.errors import ConfigurationError, InputError

if TYPE_CHECKING:
    from codeagent.agents.base import BaseAgent
    from codeagent.core.effects import AskApproval


def run(
    file: Annotated[Path, Argument(metavar="AGENT.yaml", help="The agent file.")],
    text: Annotated[str | None, Argument(metavar="[INPUT]", help="What the agent is asked, or - for stdin.")] = None,
    *,
    overrides: o.AgentFileOptions,
    images: Annotated[list[Path] | None, Option("--image", metavar="FILE", help="For an image agent.")] = None,
    method: Annotated[str | None, Option(metavar="NAME", help="The method to call, for a proxy.")] = None,
    as_json: f.AsJson = False,
    folder: f.Folder = f.DEFAULT_FOLDER,
) -> None:
    """Run the agent that a YAML file describes."""
    from codeagent.agents.code.agent import CodeAgent
    from codeagent.cli.progress import follow, spend_line
    from codeagent.config.building import Builder

    variables, builder = overrides.by_name(), Builder(file, overrides.project, overrides.base_url)
    loaded = builder.build(variables, overrides.model_name, {"approver": _ask})
    agent, input = _call(loaded, "" if text is None and images else _text(text), images or [], method)
    o.load_if_local(agent.model)
    # While code is followed, a spinner has the line on which approval would be asked.
    may_ask = agent.toolsets or any(tool.requires_approval for tool in agent.tools)
    is_followed = isinstance(agent, CodeAgent) and not (agent.approve or may_ask)
    response = follow(agent.stream(input), stderr) if is_followed else agent.run(input)
    _deliver(agent, response.unwrap(), folder, as_json)
    stderr.print(spend_line(response), "dim")


def _text(given: str | None) -> str:
    if given == "-" or (given is None and not sys.stdin.isatty()):
        try:
            return sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError("Standard input is not UTF-8 text.") from None
    return given or ""


def _call(agent: Any, text: str, images: list[Path], method: str | None) -> tuple[BaseAgent[Any, Any], Any]:
    """The agent to run, and its input."""
    from codeagent.agents.images.input import ImageAndText, ImageInputAgent
    from codeagent.agents.proxy.agent import ProxyAgent

    if images and not isinstance(agent, ImageInputAgent):
        raise ConfigurationError("--image is for the kinds parsed_image and image_processing.")
    if isinstance(agent, ProxyAgent):
        methods = agent.method_agents()
        if (name := method or (min(methods) if len(methods) == 1 else "")) not in methods:
            raise ConfigurationError(f"Choose a method with --method: {', '.join(methods)}.")
        return methods[name], _arguments(text)
    if method:
        raise ConfigurationError("--method is for the kind proxy.")
    if not (images or text.strip()):
        raise InputError("There is no input. Give it after the file's name, or pipe it in.")
    return agent, [*(ImageAndText("", image) for image in images), text] if images else text


def _arguments(text: str) -> Any:
    try:
        return json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        raise InputError('The input of a method is a JSON object of its arguments: {"name": "value"}.') from None


def _ask(request: AskApproval) -> bool:
    action = request.code if request.code is not None else f"{request.tool}({request.arguments})"
    if not sys.stdin.isatty():
        stderr.note(f"Denied, since there is no terminal to ask on: {action}")
        return False
    stderr.print(f"{action}\nAllow this? [y/N] ", end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _deliver(agent: BaseAgent[Any, Any], result: Any, folder: Path, as_json: bool) -> None:
    from codeagent.agents.code.result import CodeResult
    from codeagent.agents.images.response import ImageResponse
    from codeagent.agents.parsed import BaseParsedAgent
    from codeagent.core.jsonable import jsonable

    if isinstance(result, CodeResult):
        from codeagent.cli.answers import deliver

        deliver(result, folder=folder, as_json=as_json)
        return
    if isinstance(result, ImageResponse):
        _save_image(result, folder)
        result = result.text
    value = agent.output.dump(result.obj) if isinstance(agent, BaseParsedAgent) else jsonable(result)
    if isinstance(value, str) and not as_json:
        stdout.print(value)
    else:
        stdout.json(value, indent=2 if stdout.is_terminal else None)


def _save_image(result: Any, folder: Path) -> None:
    from base64 import b64decode

    from codeagent.cli.answers import announce_saved
    from codeagent.data import save_new

    if result.generated:
        announce_saved(save_new(folder, "image.png", b64decode(result.to_dict()["image"])), stderr)
