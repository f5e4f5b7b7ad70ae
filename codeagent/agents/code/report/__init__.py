"""A run of a CodeAgent as HTML: a page that stands alone, or a notebook's output.

Only the template writes markup, and it escapes every value.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template
from pygments.lexers.python import PythonLexer
from pygments.token import Token

from codeagent.agents.code.attempts import Account, CodeStatus
from codeagent.agents.code.report.answers import Block, blocks_of, sort_artifacts
from codeagent.core.messages import Message
from codeagent.core.response import Response
from codeagent.core.text import clip, printable
from codeagent.data import Inputs
from codeagent.data.saving import write_file

MOST_CHARACTERS, MOST_OF_AN_ATTEMPT = 20_000, 4000

_STYLES = {
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.String: "string",
    Token.Number: "number",
    Token.Comment: "comment",
}


def save_report(
    outcome: Account | Response[Any],
    path: str | Path,
    *,
    question: str = "",
    inputs: Inputs | None = None,
) -> Path:
    """Write a new file. A run that failed may not know its `question` and `inputs`, so they can be given."""
    report = _Report.of(outcome)
    result = replace(report.result, question=question or report.result.question)
    if inputs:
        result = replace(result, files=inputs.file_names, notes=tuple(inputs.notes))
    return write_file(path, replace(report, result=result).html(standalone=True).encode())


def notebook_html(result: Account) -> str:
    return _Report.of(result).html(standalone=False)


@dataclass(frozen=True)
class _Report:
    """`transcript` stands in for the attempts when something other than the code ended the run."""

    result: Account
    failure: str = ""
    transcript: Sequence[Message] = ()

    @classmethod
    def of(cls, outcome: Account | Response[Any]) -> _Report:
        if isinstance(outcome, Account):
            return cls(outcome, outcome.failure if outcome.status is CodeStatus.FAILURE else "")
        spent: dict[str, Any] = {"model": outcome.model, "usage": outcome.usage, "duration": outcome.duration}
        error = outcome.error
        if error is None or hasattr(error, "result"):  # `CodeFailed` holds the attempts.
            return cls.of(replace(outcome.unwrap() if error is None else vars(error)["result"], **spent))
        replies = (place for place, message in enumerate(outcome.messages) if message.role == "assistant")
        transcript = outcome.messages[next(replies, len(outcome.messages)) :]
        return cls(Account(CodeStatus.FAILURE, "", (), **spent), error.message, transcript)

    def html(self, *, standalone: bool) -> str:
        style = _resource("report.css") + (_resource("page.css") if standalone else "")
        return _template().render(
            standalone=standalone,
            style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
            style=style,
            result=self.result,
            failure=self.failure,
            transcript=self.transcript,
            answer=self._answer(),
            output=self._output(),
            artifacts=sort_artifacts(self.result.artifacts),
            spend=dict(self._spend()),
        )

    def _answer(self) -> list[Block]:
        result = self.result
        if result.status is not CodeStatus.SUCCESS or (result.answer is None and result.artifacts):
            return []
        return blocks_of(result.answer)

    def _output(self) -> str:
        """What the code printed, unless that is the answer."""
        result, printed = self.result, self.result.stdout.strip("\n")
        is_answer = result.status is CodeStatus.SUCCESS and isinstance(result.answer, str) and result.answer == printed
        return "" if is_answer else printed

    def _spend(self) -> Iterator[tuple[str, str]]:
        result, usage = self.result, self.result.usage
        if not result.model:
            return
        yield "Model", result.model
        yield "Tokens", f"{usage.input_tokens:,} in, {usage.output_tokens:,} out"
        yield "Cost", "not known" if usage.cost is None else f"${usage.cost:.4f}"
        yield "Time", f"{result.duration:.1f} s"


def _highlighted(code: str) -> Iterator[tuple[str, str]]:
    for token, text in PythonLexer(ensurenl=False).get_tokens(code):
        yield next((_STYLES[kind] for kind in token.split() if kind in _STYLES), ""), text


@cache
def _template() -> Template:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Control characters and bidirectional overrides could make code read as other code.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"clip": clip, "highlighted": _highlighted, "grouped": "{:,}".format}
    limits = {"MOST_CHARACTERS": MOST_CHARACTERS, "MOST_OF_AN_ATTEMPT": MOST_OF_AN_ATTEMPT}
    return environment.from_string(_resource("report.html"), limits)


@cache
def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
