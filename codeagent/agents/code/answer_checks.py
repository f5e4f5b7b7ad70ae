"""What an answer of the right type must pass as well. A check raises `ParseError` to send it back to the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from codeagent.agents.code.findings import Findings
from codeagent.agents.code.program import Program
from codeagent.agents.code.provenance import why_typed_in
from codeagent.agents.code.typed_figures import typed_figures
from codeagent.core.effects import Flow
from codeagent.core.errors import ErrorCode, ParseError
from codeagent.core.run import Run

AnswerCheck = Callable[[Program[Any], Any, Run], Flow[None]]

ANALYSIS_FORMAT = 3  # Runs of earlier journal formats keep the rules that they began under, so that they replay.


def require_reusable(program: Program[Any], value: Any, run: Run) -> Flow[None]:
    rules = {"reads_result": program.reads_result, "thresholds_too": run.session.began_before(ANALYSIS_FORMAT)}
    if reason := why_typed_in(program.outline, program.inputs, program.copied, **rules):
        raise ParseError(f"{reason} Compute it, so that it holds for other data.", code=ErrorCode.LLM_BAD_REPLY)
    yield from ()


def require_computed_figures(asked: str, program: Program[Any], value: Any, run: Run) -> Flow[None]:
    """For an answer in words. The numbers in `asked` are the user's own, as are those of the question."""
    findings = Findings.of(value)
    text = findings.text if findings else value
    if program.output or not program.inputs or not isinstance(text, str) or run.session.began_before(ANALYSIS_FORMAT):
        return
    if typed := typed_figures(text, program.outline, f"{asked}\n{program.question}"):
        advice = (
            f"Compute each figure, and let {'an f-string' if program.language == 'python' else 'the code'} fill it in."
        )
        raise ParseError(f"The text has {listed(typed)} typed in. {advice}", code=ErrorCode.LLM_BAD_REPLY)
    if findings:
        yield from require_reusable(program, value, run)


def listed(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.15g}" for number in sorted(numbers)[:20])
