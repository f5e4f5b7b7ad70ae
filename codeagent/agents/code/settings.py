"""A CodeAgent's settings, and a task that changes some of them for one run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Generic

from typing_extensions import TypeVar

from codeagent.agents.dialogue import TextInput
from codeagent.agents.hooks import C, Validator
from codeagent.agents.options import AgentOptions
from codeagent.core.errors import ConfigurationError
from codeagent.core.settings import checked_count
from codeagent.documents.needs import cites
from codeagent.sandbox import Runtime
from codeagent.typed.output import OutputType

T = TypeVar("T", default=Any)

CodeApprover = Callable[[str], bool | Awaitable[bool]]


class CodeOptions(AgentOptions[C], Generic[T, C], total=False):
    symbols: Mapping[str, Any] | None
    runtime: Runtime | None
    code_interceptor: Callable[[str], str] | None
    eval_format: bool
    approve: CodeApprover | bool | None
    private: bool
    show_figures: bool
    reusable: bool
    validate: Validator[T, C] | None
    checks: bool | None
    samples: int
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


@dataclass(frozen=True, kw_only=True)
class CodeSettings:
    """All that decides how one task goes. `setup` runs before `code_prefix`, and the model is not shown it.

    One that `explores` may look at the data even with no output type, and may give findings or ask the user back.
    """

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
    checks: bool = True
    samples: int = 1
    explores: bool = False

    def __post_init__(self) -> None:
        checked_count("fix_iterations", self.fix_iterations)
        checked_count("fix_retries", self.fix_retries)
        if self.output is not None and cites(self.output):
            raise ConfigurationError(
                "A Cited in a value that code computes would not be checked. Use a ParsedAgent, or a type without it."
            )
        if self.samples > 1 and not self.auto_evaluate:
            raise ConfigurationError("samples are compared by their values, so they need auto_evaluate=True.")
        if self.show_figures and not self.may_look:
            raise ConfigurationError(
                "show_figures needs an output_type: without one, the first clean run ends the task."
            )

    def __getstate__(self) -> list[Any]:
        """Stored batches know an agent by this, so the fields after `setup` count only if one is not at its default."""
        values, names = [getattr(self, each.name) for each in fields(self)], [each.name for each in fields(self)]
        first = names.index("setup") + 1
        return values[:first] if values[first:] == [each.default for each in fields(self)[first:]] else values

    def __setstate__(self, values: list[Any]) -> None:
        CodeSettings.__init__(self, **{each.name: value for each, value in zip(fields(self), values, strict=False)})

    @property
    def may_look(self) -> bool:
        return self.explores or self.output is not None

    def for_request(self, request: CodeRequest) -> CodeSettings:
        given: dict[str, Any] = {each.name: getattr(request, each.name) for each in fields(request)}
        return replace(
            self, **{name: value for name, value in given.items() if value is not None and name != "messages"}
        )
