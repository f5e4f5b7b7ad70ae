"""Checks of the settings that teams and trees share."""

from __future__ import annotations

from collections.abc import Mapping

from codeagent.core.errors import ConfigurationError
from codeagent.core.run import RunTool


def checked_size(name: str, size: int) -> int:
    if type(size) is not int or size < 1:
        raise ConfigurationError(f"{name}={size!r} is not a size; give a whole number, 1 or more.")
    return size


def check_choice(name: str, choice: str, known: tuple[str, ...]) -> None:
    if choice not in known:
        raise ConfigurationError(f"There is no {name} {choice!r}. Choose from: {', '.join(known)}.")


def require_only_reading(tools: Mapping[str, RunTool], caller: str) -> None:
    for name in (name for name, tool in tools.items() if tool.side_effects):
        raise ConfigurationError(
            f"{caller} could call {name}, which may have side effects. "
            "If it only reads, mark it with @tool(side_effects=False)."
        )
