"""What a CodeAgent gives."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode
from codeagent.core.execution import Artifact, ExecutionError, Opaque
from codeagent.core.jsonable import jsonable
from codeagent.core.text import clip
from codeagent.core.usage import NO_USAGE, Usage

if TYPE_CHECKING:
    from pathlib import Path

    from codeagent.agents.code.program import Program

T = TypeVar("T")


class CodeStatus(StrEnum):
    CODING = "CODING"  # Written, and not the answer: only compiled, or a look at the data.
    CORRECTING = "CORRECTING"  # Failed, and went back to the model.
    SUCCESS = "SUCCESS"  # Ran, and gave the answer.
    FAILURE = "FAILURE"  # Failed, with no attempt left.


@dataclass(frozen=True, slots=True)
class Attempt:
    """One reply of the model and what came of it. `code` is empty if the reply held none that could run."""

    status: CodeStatus
    reply: str
    code: str = ""
    stdout: str = ""
    error: ExecutionError | None = None


@dataclass(frozen=True, slots=True, repr=False)
class CodeResult(Generic[T]):
    """`code` is one script that gives `value` again; `stdout` and `artifacts` are that script's.

    The fields from `question` on are for a report: `files` were read with these `notes`, and `duration` is in seconds.
    """

    status: CodeStatus
    code: str
    attempts: tuple[Attempt, ...]
    stdout: str = ""
    artifacts: tuple[Artifact, ...] = ()
    question: str = field(default="", kw_only=True, compare=False)
    files: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    notes: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    model: str = field(default="", kw_only=True, compare=False)
    usage: Usage = field(default=NO_USAGE, kw_only=True, compare=False)
    duration: float = field(default=0.0, kw_only=True, compare=False)
    _value: T | None = field(default=None, kw_only=True)
    _program: Program[T] | None = field(default=None, kw_only=True)

    @property
    def value(self) -> T:
        if self.status is CodeStatus.CODING:
            raise ConfigurationError(
                "There is no value: with auto_evaluate=False the code is not run. Use .program.run()."
            )
        if self.status is not CodeStatus.SUCCESS:
            raise CodeFailed(self)
        return cast("T", self._value)

    @property
    def answer(self) -> Any:
        """What to show a person: `value` or, where untyped code gave no data, what its last piece printed."""
        value: Any = self.value
        if self.program.output:
            return value
        if self.artifacts and (isinstance(value, Opaque) or (_holds_opaque(value) and not self.program.reads_result)):
            value = None  # What a last `plt.plot` or `plt.hist` happens to give.
        if not isinstance(value, Opaque | None):
            return value
        return self.attempts[-1].stdout.strip("\n") or (value.text if value else None)

    @property
    def program(self) -> Program[T]:
        if self._program is None:
            raise CodeFailed(self)
        return self._program

    @property
    def error(self) -> ExecutionError | None:
        return self.attempts[-1].error

    @property
    def rendered_response(self) -> str:
        """The code, its output and its value or error, as Markdown."""
        sections = [fenced(self.code, "python")] if self.code else []
        if self.stdout:
            sections.append(f"Output:\n{fenced(self.stdout.rstrip())}")
        if self.error:
            sections.append(f"Error:\n{fenced(self.error.traceback or self.error.message)}")
        elif self.status is CodeStatus.SUCCESS:
            sections.append(f"Result:\n{fenced(str(self._value))}")
        return "\n\n".join(sections)

    def save_report(self, path: str | Path) -> Path:
        """Write it as one self-contained HTML page, to a new file."""
        from codeagent.agents.code.report import save_report

        return save_report(self, path)

    def _repr_html_(self) -> str:
        from codeagent.agents.code.report import notebook_html

        return notebook_html(self)

    def to_dict(self) -> dict[str, Any]:
        return {
            "status": self.status.value,
            "value": jsonable(self._value),
            "code": self.code,
            "stdout": self.stdout,
            "artifacts": jsonable(self.artifacts),
            "attempts": jsonable(self.attempts),
        }

    def __repr__(self) -> str:
        value = f", value={clip(repr(self._value), 200)}" if self.status is CodeStatus.SUCCESS else ""
        return f"CodeResult(status={self.status}{value}, attempts={len(self.attempts)})"


class CodeFailed(AgentError):
    """No code gave the answer. `code` is that of the last failure, and `result.attempts` holds them all."""

    def __init__(self, result: CodeResult[Any]) -> None:
        error, count = result.error, len(result.attempts)
        cause = f"{error.type}: {clip(error.message, 1000)}" if error else "unknown"
        lead = f"The code still failed after {count} attempts. The last failure:" if count > 1 else "The code failed."
        super().__init__(f"{lead} {cause}", code=error.code if error else ErrorCode.SANDBOX_EXECUTION_FAILED)
        self.result = result


def _holds_opaque(value: Any) -> bool:
    return any(map(_holds_opaque, value)) if isinstance(value, list | tuple) else isinstance(value, Opaque)


def fenced(text: str, label: str = "") -> str:
    """A Markdown block that the text cannot break out of."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{label}\n{text}\n{fence}"
