"""A CodeAgent's settings, and a task that changes some of them for one run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from codeagent.agents.dialogue import TextInput
from codeagent.agents.options import AgentOptions, checked_count
from codeagent.core.errors import ConfigurationError
from codeagent.sandbox import Runtime
from codeagent.typed.output import OutputType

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


@dataclass(frozen=True, slots=True, kw_only=True)
class CodeSettings:
    """All that decides how one task goes. `setup` runs before `code_prefix`, and the model is not shown it."""

    output: OutputType[Any] | None
    runtime: Runtime | None
    prompt: str
    code_interceptor: Callable[[str], str] | None
    eval_format: bool
    needs_approval: bool
    private: bool
    show_figures: bool
    code_prefix: str
    fix_iterations: int
    fix_retries: int
    auto_evaluate: bool
    setup: str = ""

    def __post_init__(self) -> None:
        checked_count("fix_iterations", self.fix_iterations)
        checked_count("fix_retries", self.fix_retries)
        if self.show_figures and self.output is None:
            raise ConfigurationError(
                "show_figures needs an output_type: without one, the first clean run ends the task."
            )

    def for_request(self, request: CodeRequest) -> CodeSettings:
        given: dict[str, Any] = {each.name: getattr(request, each.name) for each in fields(request)}
        return replace(
            self, **{name: value for name, value in given.items() if value is not None and name != "messages"}
        )
