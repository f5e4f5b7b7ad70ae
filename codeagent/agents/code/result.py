"""What a CodeAgent gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from codeagent.agents.code.attempts import Account, CodeStatus, fenced
from codeagent.agents.code.findings import Findings
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode
from codeagent.core.execution import Opaque
from codeagent.core.history import Turn
from codeagent.core.jsonable import is_for_a_model, jsonable, leaves
from codeagent.core.messages import Text
from codeagent.core.text import clip, paragraphs
from codeagent.typed.context import STRICT_FORMAT, has_rules_of

if TYPE_CHECKING:
    from pathlib import Path

    from codeagent.agents.code.program import Program

T = TypeVar("T")

MOST_OF_AN_ANSWER = 1000  # Characters that a later question is shown.
MOST_OF_A_RIVAL = 200


@dataclass(frozen=True, slots=True, repr=False)
class CodeResult(Account, Generic[T]):
    """`code` gives `value` again. `written` is the part of it that the model wrote for this question."""

    written: str = field(default="", kw_only=True, compare=False)
    _stdout_alone: str | None = field(default=None, kw_only=True, compare=False)
    is_open: bool = field(default=False, kw_only=True, compare=False)  # Its agent is known not to be private.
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
        """What to show a person: `value` or, where untyped code gave no data, what its last piece printed.

        Warnings, and all else that went to standard error, are no part of it.
        """
        value: Any = self.value
        if self.program.output:
            return value
        if findings := Findings.of(value):
            return findings
        if self.artifacts and True in (opaque := {isinstance(each, Opaque) for each in leaves(value)}):
            # The charts themselves, or what a last `plt.hist` happens to give.
            value = value if False in opaque and self.program.reads_result else None
        if not isinstance(value, Opaque | None):
            return value
        printed = self.attempts[-1].stdout if self._stdout_alone is None else self._stdout_alone
        return printed.strip("\n") or (value.text if value else None)

    @property
    def shared_answer(self) -> Any:
        """What a client or a team gets: `answer`, but nothing that a private agent's code printed."""
        if self.is_open:
            return self.answer
        return None if isinstance(self.value, Opaque) else replace(self, _stdout_alone="").answer

    @property
    def passed_on(self) -> Any:
        """What another agent gets: `value` or, where that is no data, the `answer` of an agent that is not private."""
        return self.answer if self.is_open and isinstance(self.value, Opaque | None) else self.value

    @property
    def caveats_for_a_model(self) -> str:
        """What a calling model must know beside the answer. It may quote the data."""
        return self._caveats if self.is_open else ""

    @property
    def _caveats(self) -> str:
        return paragraphs(self.explanation, *(f"Warning: {each}" for each in self.warnings))

    @property
    def program(self) -> Program[T]:
        if self._program is None:
            raise CodeFailed(self)
        return self._program

    def as_turn(self, turn: Turn) -> Turn:
        """`turn` with this code, and with the answer after its last reply so that the next question can refer to it."""
        if turn.private or self.status is not CodeStatus.SUCCESS:
            return replace(turn, code=self.written)
        answer = clip(str(self.answer), MOST_OF_AN_ANSWER)
        *earlier, reply = turn.messages
        reply = replace(reply, parts=(*reply.parts, Text(f"\nIt gave:\n{answer}")))
        return replace(turn, messages=(*earlier, reply), code=self.written, answer=answer)

    @property
    def rendered_response(self) -> str:
        """The code, its output and its value or error, as Markdown."""
        sections = [fenced(self.code, self.language)] if self.code else []
        if self.stdout:
            sections.append(f"Output:\n{fenced(self.stdout.rstrip())}")
        if self.error:
            sections.append(f"Error:\n{fenced(self.error.traceback or self.error.message)}")
        elif self.status is CodeStatus.SUCCESS:
            sections.append(f"Result:\n{fenced(str(self._value))}")
        return paragraphs(*sections, self._caveats)

    def save_report(self, path: str | Path) -> Path:
        """Write it as one self-contained HTML page, to a new file."""
        from codeagent.agents.code.report import save_report

        return save_report(self, path)

    def _repr_html_(self) -> str:
        from codeagent.agents.code.report import report_html

        return report_html(self, standalone=False)

    def to_dict(self) -> dict[str, Any]:
        if is_for_a_model.get() and not self.is_open and has_rules_of(STRICT_FORMAT):
            return {"status": self.status.value, "value": jsonable(self._value)}
        return {
            "status": self.status.value,
            "value": jsonable(self._value),
            "explanation": self.explanation,
            "warnings": list(self.warnings),
            "agreement": list(self.agreement),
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
        super().__init__(result.failure, code=result.error.code if result.error else ErrorCode.SANDBOX_EXECUTION_FAILED)
        self.result = result

    def for_calling_model(self, agent: str) -> str:
        """The message may quote data that is to be kept from models."""
        return f"The code that {agent} wrote kept failing ({self.code})."


class Disagreement(AgentError):
    """No answer was given by most of the samples. `results` holds them all, those that failed too."""

    code = ErrorCode.SWARM_CONSENSUS_FAILED

    def __init__(self, results: Sequence[CodeResult[Any]]) -> None:
        rivals = "; ".join(map(_as_a_rival, results))
        super().__init__(f"No answer had a majority of the {len(results)} samples. They gave: {rivals}")
        self.results = tuple(results)

    def for_calling_model(self, agent: str) -> str:
        return f"The attempts of {agent} disagreed, so it has no answer."


def _as_a_rival(result: CodeResult[Any]) -> str:
    if result.status is not CodeStatus.SUCCESS:
        return "(no answer)"
    return "(a chart)" if result.answer is None and result.artifacts else clip(str(result.answer), MOST_OF_A_RIVAL)
