"""A run of a CodeAgent as HTML: a page that stands alone, or a notebook's output.

Only the template and `inert_html` write markup, and both escape every value.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codeagent.agents.code.attempts import Account
from codeagent.agents.code.report.entries import Entry, entry_of
from codeagent.core.response import Response
from codeagent.core.text import clip, printable
from codeagent.data.saving import write_file

if TYPE_CHECKING:
    from jinja2 import Template
    from markdown_it import MarkdownIt

    from codeagent.data import Inputs

_LIMITS = {"MOST_CHARACTERS": 20_000, "MOST_OF_AN_ATTEMPT": 4000, "MOST_NAMES": 50}
_STYLES = {
    "Token.Keyword": "keyword",
    "Token.Operator.Word": "keyword",
    "Token.Literal.String": "string",
    "Token.Literal.Number": "number",
    "Token.Comment": "comment",
}


def save_report(
    outcome: Account | Response[Any],
    path: str | Path,
    *,
    question: str = "",
    inputs: Inputs | None = None,
) -> Path:
    """Write a new file. A run that failed may not know its `question` and `inputs`, so they can be given."""
    entry = entry_of(outcome)
    entry = replace(entry, question=question or entry.question)
    if inputs:
        entry = replace(entry, files=inputs.file_names, notes=tuple(inputs.notes))
    account = getattr(outcome.error, "result", None) or outcome.content if isinstance(outcome, Response) else outcome
    language = getattr(account, "language", "python")
    return write_file(path, entries_html([entry], standalone=True, language=language).encode())


def report_html(result: Account, *, standalone: bool) -> str:
    return entries_html([entry_of(result)], standalone=standalone, language=result.language)


def entries_html(entries: Sequence[Entry], *, standalone: bool, language: str = "python") -> str:
    """What all the entries say of the data is said once."""
    style = _resource("report.css") + (_resource("page.css") if standalone else "")
    notes = dict.fromkeys(note for entry in entries for note in entry.notes)
    return _template().render(
        standalone=standalone,
        language=language,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        style=style,
        entries=[replace(each, warnings=tuple(w for w in each.warnings if w not in notes)) for each in entries],
        files=list(dict.fromkeys(file for entry in entries for file in entry.files)),
        notes=list(notes),
    )


def inert_html(text: str) -> str:
    """A model's Markdown as HTML that can do nothing: raw HTML, images and links stay the text that they were.

    Its headings come below those of the page.
    """
    parser = _markdown_parser()
    tokens = parser.parse(printable(text))
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):
            token.tag = "h3" if token.tag <= "h2" else "h4"
        # The page's policy forbids the `style` that aligns a table's cells.
        if token.attrs.pop("style", "") == "text-align:right":
            token.attrSet("class", "numeric")
    return printable(parser.renderer.render(tokens, parser.options, {}))  # An entity may spell a control character.


@cache
def _markdown_parser() -> MarkdownIt:
    from markdown_it import MarkdownIt

    # The lines of a string in indented code are indented too, and are no block of code.
    off = ["image", "link", "autolink", "reference", "code"]
    return MarkdownIt("commonmark", {"html": False, "breaks": True}).enable("table").disable(off)


def _highlighted(code: str, language: str) -> Iterator[tuple[str, str]]:
    from pygments.lexers import get_lexer_by_name

    for token, text in get_lexer_by_name(language, ensurenl=False).get_tokens(code):
        yield next((_STYLES[kind] for kind in map(str, token.split()) if kind in _STYLES), ""), text


@cache
def _template() -> Template:
    """Its libraries are imported late, since every conversation makes entries and few are rendered."""
    from jinja2 import Environment, StrictUndefined

    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Control characters and bidirectional overrides could make code read as other code.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"clip": clip, "highlighted": _highlighted, "grouped": "{:,}".format, "inert": inert_html}
    return environment.from_string(_resource("report.html"), _LIMITS)


@cache
def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")
