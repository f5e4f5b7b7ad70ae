"""Words that were written for earlier data. A rerun computes the figures anew, but "fell" stays "fell"."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from codeagent.agents.code.findings import Findings
from codeagent.agents.code.syntax import parse_quietly

WITHHELD = (
    "The written findings are left out, because their words were chosen for earlier data. "
    "The figures, tables and charts are computed from the present data. Ask the question again to have them explained."
)
OLD_TITLES = "The titles of the tables and charts were written for earlier data, and may no longer fit."
OLD_WORDS = "The words of this answer were written for earlier data, and may no longer fit. Only its figures are new."

_PHRASE = re.compile(r"[^\W\d]{2,}[ ,]+[^\W\d]{2,}")


def without_old_words(findings: Findings, code: str) -> dict[str, Any]:
    """Findings keep their tables, and of their text only the figures, each beside the expression that gave it."""
    templates = (node for node in ast.walk(parse_quietly(code) or ast.Pass()) if isinstance(node, ast.JoinedStr))
    in_order = sorted(templates, key=lambda node: (node.lineno, node.col_offset))
    figures = dict(each for template in in_order for each in _filled_in(template, f"\n{findings.text}\n"))
    rows = [{"computed as": expression, "value": text} for expression, text in figures.items()]
    return {"findings": WITHHELD, "tables": ({"Figures of the findings": rows} if rows else {}) | findings.tables}


def has_old_words(answer: Any, printed: str, code: str) -> bool:
    """Whether the answer or the output has a sentence that the code puts together from its own words and figures."""
    parts = answer.values() if isinstance(answer, dict) else answer if isinstance(answer, list | tuple) else [answer]
    texts = [part for part in (*parts, printed) if isinstance(part, str) and part]
    nodes = ast.walk(parse_quietly(code) or ast.Pass()) if texts else ()
    # Such words end or begin where a figure goes. A label that is merely passed on does not.
    pieces = (piece for node in nodes if isinstance(node, ast.Constant) for piece in re.split("{.*?}", _words(node)))
    phrases = {piece for piece in pieces if _PHRASE.search(piece) and piece != piece.strip(" $€£%")}
    whole = "\n".join(texts)
    return any(phrase.strip() in whole for phrase in phrases)


def _words(piece: ast.expr) -> str:
    return str(piece.value) if isinstance(piece, ast.Constant) else ""


def _filled_in(template: ast.JoinedStr, text: str) -> list[tuple[str, str]]:
    """What stands in `text` for each field of an f-string. Nothing, if the text is not made from it."""
    fields = [ast.unparse(piece.value) for piece in template.values if isinstance(piece, ast.FormattedValue)]
    between = "".join(_words(piece) or "\0" for piece in template.values).strip().split("\0")
    if (
        len(between) != len(fields) + 1
        or not re.search(r"\w", "".join(between))
        or not all(map(str.strip, between[1:-1]))
    ):
        return []
    found = list(_gaps(text, between))
    is_whole = len(found) == len(fields)
    # A long field is text that was put together elsewhere, and so holds old words itself.
    return [pair for pair in zip(fields, found, strict=True) if len(pair[1].split()) <= 3] if is_whole else []


def _gaps(text: str, between: list[str]) -> Iterator[str]:
    first, *rest = between
    at = text.find(first) if first else text.rfind("\n", 0, max(text.find(rest[0]), 0)) + 1
    if at < 0:
        return
    at += len(first)
    for words in rest:
        # The full stop after a figure is not its decimal point, nor the comma after it one between its thousands.
        ending = re.compile(rf"(?!(?<=\d)[.,:/-]\d){re.escape(words or chr(10))}").search(text, at + 1)
        if ending is None:
            return
        yield text[at : ending.start()]
        at = ending.end()
