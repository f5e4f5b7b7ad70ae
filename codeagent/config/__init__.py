"""Agents as YAML files."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

if TYPE_CHECKING:
    from codeagent.agents.options import AgentOptions
    from codeagent.core.model import Model

__all__ = ["load_agent"]


def load_agent(
    path: str | PathLike[str],
    *,
    variables: Mapping[str, str] | None = None,
    model: Model | str | None = None,
    project: str | PathLike[str] | None = None,
    **options: Unpack[AgentOptions],
) -> Any:
    """The agent that a file describes: a `BaseAgent`, or for the kind `proxy` a `ProxyAgent`.

    `model` and `options`, such as `store` or `approver`, take the place of what the files say.
    Loading imports the Python that the file names, so trust an agent file as you would a script.
    """
    from codeagent.config.building import Builder  # Imported late, to keep the CLI's start fast.

    return Builder(Path(path), None if project is None else Path(project)).build(variables or {}, model, options)
