"""What an answer of the right type must pass as well. A check raises `ParseError` to send it back to the model."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

from codeagent.agents.code.findings import Findings, texts_in
from codeagent.agents.code.language import LANGUAGES
from codeagent.agents.code.program import Program
from codeagent.agents.code.provenance import why_typed_in
from codeagent.agents.code.typed_figures import typed_figures, words_on_charts
from codeagent.core.effects import Flow
from codeagent.core.errors import ErrorCode, ParseError
from codeagent.core.run import Run
from codeagent.core.text import paragraphs
from codeagent.typed.context import STRICT_FORMAT

AnswerCheck = Callable[[Program[Any], Any, Run], Flow[None]]

ANALYSIS_FORMAT = 3  # Runs of earlier journal formats keep the rules that they began under, so that they replay.


def require_reusable(program: Program[Any], value: Any, run: Run) -> Flow[None]:
    rules = {"reads_result": program.reads_result, "thresholds_too": run.session.began_before(ANALYSIS_FORMAT)}
    if reason := why_typed_in(program.outline, program.inputs, program.copied, **rules):
        raise ParseError(f"{reason} Compute it, so that it holds for other data.", code=ErrorCode.LLM_BAD_REPLY)
    yield from ()


def require_computed_findings(definitions: str, program: Program[Any], value: Any, run: Run) -> Flow[None]:
    """Findings must hold for other data. Journal format 3 looked for typed figures only here, in an untyped text."""
    findings = Findings.of(value)
    text = findings.text if findings else value
    if program.output or not program.inputs or not isinstance(text, str) or run.session.began_before(ANALYSIS_FORMAT):
        return
    asked, is_format_3 = f"{definitions}\n{program.question}", run.session.began_before(STRICT_FORMAT)
    if is_format_3 and (typed := typed_figures(text, program.outline, asked, as_in_format_3=True)):
        raise _refusal(f"The text has {listed(typed)}", program)
    if findings:
        yield from require_reusable(program, value, run)


def require_computed_figures(program: Program[Any], answer: Any, drawing: str, asked: str, *, private: bool) -> None:
    """For the texts and titles of an answer, and the charts of the code `drawing`. The user wrote `asked`."""
    findings = answer if isinstance(answer, Findings) else Findings.of(answer)
    words = "\n".join([*texts_in(answer), *(findings.tables if findings else ()), *words_on_charts(drawing)])
    if not words:
        return
    schema = json.dumps(program.output.json_schema, ensure_ascii=False, default=str) if program.output else ""
    settings = LANGUAGES[program.language].settings_in(program.code)
    if typed := typed_figures(words, program.outline, paragraphs(asked, schema), settings):
        # Which of the code's numbers are in the answer may depend on the data.
        raise _refusal(f"A text or a title has {'a figure' if private else listed(typed)}", program)


def _refusal(fault: str, program: Program[Any]) -> ParseError:
    filler = "an f-string" if program.language == "python" else "the code"
    message = f"{fault} typed in. Compute each figure, and let {filler} fill it in."
    return ParseError(message, code=ErrorCode.LLM_BAD_REPLY)


def listed(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.15g}" for number in sorted(numbers)[:20])
