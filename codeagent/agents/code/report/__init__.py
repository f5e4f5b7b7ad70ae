"""A run of a CodeAgent as HTML: a page that stands alone, or a notebook's output.

Only the template writes markup, and it escapes every value.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib import resources
from itertools import dropwhile
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template
from pygments.lexers.python import PythonLexer
from pygments.token import Token

from codeagent.agents.code.attempts import Account, CodeStatus
from codeagent.agents.code.report.answers import blocks_of, figures_and_files
from codeagent.core.messages import Message
from codeagent.core.response import Response
from codeagent.core.text import clip, printable
from codeagent.data import Inputs
from codeagent.data.saving import write_file

_LIMITS = {"MOST_CHARACTERS": 20_000, "MOST_OF_AN_ATTEMPT": 4000, "MOST_OF_A_CELL": 300, "MOST_NAMES": 50}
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
    failure, transcript = "", []
    if isinstance(outcome, Response):
        error, spent = outcome.error, {"model": outcome.model, "usage": outcome.usage, "duration": outcome.duration}
        account: Any = getattr(error, "result", None) if error else outcome.unwrap()  # `CodeFailed` has the attempts.
        if error and account is None:
            account, failure = Account(CodeStatus.FAILURE, "", ()), error.message
            transcript = list(dropwhile(lambda message: message.role != "assistant", outcome.messages))
        outcome = replace(account, **spent)
    result = replace(outcome, question=question or outcome.question)
    if inputs:
        result = replace(result, files=inputs.file_names, notes=tuple(inputs.notes))
    return write_file(path, report_html(result, failure, transcript, standalone=True).encode())


def report_html(result: Account, failure: str = "", transcript: Sequence[Message] = (), *, standalone: bool) -> str:
    """`failure` and `transcript` stand in for the attempts when something other than the code ended the run."""
    style = _resource("report.css") + (_resource("page.css") if standalone else "")
    has_answer = result.status is CodeStatus.SUCCESS and (result.answer is not None or not result.artifacts)
    printed = result.stdout.strip("\n")
    printed_the_answer = has_answer and isinstance(result.answer, str) and result.answer == printed
    figures, files = figures_and_files(result.artifacts)
    return _template().render(
        standalone=standalone,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        style=style,
        result=result,
        failure=failure or (result.failure if result.status is CodeStatus.FAILURE else ""),
        transcript=transcript,
        answer=blocks_of(result.answer) if has_answer else [],
        output="" if printed_the_answer else printed,
        figures=figures,
        files=files,
    )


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
    return environment.from_string(_resource("report.html"), _LIMITS)


@cache
def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
