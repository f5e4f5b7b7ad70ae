"""All that a report shows of one question, as bounded plain data. A conversation keeps these, and saves them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any

from codeagent.agents.code.attempts import Account, Attempt, CodeStatus
from codeagent.agents.code.report.answers import MOST_CHARACTERS, Block, blocks_of, figures_and_files
from codeagent.core.errors import AgentError, ErrorCode, NeedsClarification
from codeagent.core.messages import Message
from codeagent.core.response import Response
from codeagent.core.text import clip


@dataclass(frozen=True)
class Spend:
    model: str
    input_tokens: int
    output_tokens: int
    cost: float | None
    seconds: float


@dataclass(frozen=True)
class Entry:
    """`failure` says why there is no `answer`, and `asked_back` is the model's own question.

    `rivals` are the samples that had no majority. `made` are the names and sizes of the files that are not shown.
    """

    question: str = ""
    answer: tuple[Block, ...] = ()
    figures: tuple[Block, ...] = ()
    failure: str = ""
    asked_back: str = ""
    warnings: tuple[str, ...] = ()
    explanation: str = ""
    agreement: tuple[int, int] = (1, 1)
    rivals: tuple[Entry, ...] = ()
    files: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    made: tuple[tuple[str, int], ...] = ()
    code: str = ""
    has_run: bool = True
    output: str = ""
    attempts: tuple[Attempt, ...] = ()
    transcript: tuple[tuple[str, str], ...] = ()
    spend: Spend | None = None


def entry_of(outcome: Account | Response[Any]) -> Entry:
    if isinstance(outcome, Account):
        return _of_account(outcome)
    entry = entry_of_error(outcome.error, outcome.messages) if outcome.error else _of_account(outcome.unwrap())
    return replace(entry, spend=_spend(outcome))


def entry_of_error(error: AgentError, messages: Sequence[Message] = ()) -> Entry:
    """`messages` stand in for the attempts when something other than the code ended the run."""
    if isinstance(error, NeedsClarification):
        return Entry(asked_back=error.question)
    if account := getattr(error, "result", None):  # A `CodeFailed`.
        return _of_account(account)
    if rivals := tuple(map(_of_account, getattr(error, "results", ()))):  # A `Disagreement`.
        failure = f"The question was worked out {len(rivals)} times independently, and no answer had a majority."
        return Entry(rivals[0].question, failure=failure, rivals=rivals)
    replies = dropwhile(lambda message: message.role != "assistant", messages)
    return Entry(failure=error.message, transcript=tuple((each.role, each.text) for each in replies))


def _of_account(result: Account) -> Entry:
    answer = result.answer if result.status is CodeStatus.SUCCESS else None
    has_answer = result.status is CodeStatus.SUCCESS and (answer is not None or not result.artifacts)
    text, printed = answer if isinstance(answer, str) else None, result.stdout.strip("\n")
    is_prose = text is not None and not result.attempts[-1].code
    figures, files = figures_and_files(result.artifacts)
    return Entry(
        question=result.question,
        answer=(Block("markdown", text=str(answer)),) if is_prose else tuple(blocks_of(answer) if has_answer else ()),
        figures=tuple(figures),
        failure=_failure(result),
        warnings=result.warnings,
        explanation="" if result.explanation == text else result.explanation,
        agreement=result.agreement,
        files=result.files,
        notes=result.notes,
        made=tuple((each.name, len(each.data)) for each in files),
        code=result.code,
        has_run=result.status is not CodeStatus.CODING and not _was_stopped(result),
        output="" if printed == text else clip(printed, MOST_CHARACTERS),
        attempts=() if _was_stopped(result) else result.attempts,
        spend=_spend(result),
    )


def _was_stopped(result: Account) -> bool:
    """Whether it is a program that refused its data."""
    return result.error is not None and result.error.code is ErrorCode.INVALID_INPUT


def _failure(result: Account) -> str:
    if result.error and _was_stopped(result):
        return f"The analysis was not run, because the data has changed.\n{result.error.message}"
    return result.failure if result.status is CodeStatus.FAILURE else ""


def _spend(outcome: Account | Response[Any]) -> Spend | None:
    usage = outcome.usage
    spend = Spend(outcome.model, usage.input_tokens, usage.output_tokens, usage.cost, outcome.duration)
    return spend if outcome.model else None
