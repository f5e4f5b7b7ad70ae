"""A CodeAgent's settings, and a task that changes some of them for one run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from codeagent.agents.dialogue import TextInput
from codeagent.agents.options import AgentOptions
from codeagent.core.errors import ConfigurationError
from codeagent.sandbox import Runtime

CodeApprover = Callable[[str], bool | Awaitable[bool]]


class CodeOptions(AgentOptions, total=False):
    symbols: Mapping[str, Any] | None
    runtime: Runtime | None
    code_interceptor: Callable[[str], str] | None
    eval_format: bool
    approve: CodeApprover | bool | None
    private: bool
    show_figures: bool
    reusable: bool
    code_prefix: str
    fix_iterations: int
    fix_retries: int
    auto_evaluate: bool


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
