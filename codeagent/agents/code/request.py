"""A task for a CodeAgent, with the settings that one run may change."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from codeagent.agents.dialogue import TextInput
from codeagent.core.errors import ConfigurationError


@dataclass(frozen=True, slots=True)
class CodeRequest:
    """A setting left as None is the agent's."""

    messages: TextInput
    code_prefix: str | None = None
    fix_iterations: int | None = None
    fix_retries: int | None = None
    auto_evaluate: bool | None = None


@dataclass(frozen=True, slots=True)
class CodeSettings:
    code_prefix: str
    fix_iterations: int
    fix_retries: int
    auto_evaluate: bool

    def __post_init__(self) -> None:
        for name in ("fix_iterations", "fix_retries"):
            if not isinstance(count := getattr(self, name), int) or count < 0:
                raise ConfigurationError(f"{name}={count!r} is not a count; give a whole number, 0 or more.")

    def for_input(self, input: object) -> CodeSettings:
        if not isinstance(input, CodeRequest):
            return self
        given: dict[str, Any] = {each.name: getattr(input, each.name) for each in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})
