"""Words that were written for earlier data. A rerun computes the figures anew, but "fell" stays "fell"."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from codeagent.agents.code.findings import Findings, texts_in
from codeagent.agents.code.syntax import parents_in, parse_quietly

WITHHELD = (
    "The written findings are left out, because their words were chosen for earlier data. "
    "The figures, tables and charts are computed from the present data. Ask the question again to have them explained."
)
OLD_TITLES = "The titles of the tables and charts were written for earlier data, and may no longer fit."
OLD_WORDS = "The words of this answer were written for earlier data, and may no longer fit. Only its figures are new."

_PHRASE = re.compile(r"[^\W\d]{2,}[ ,]+[^\W\d]{2,}|^\W*[^\W\d]{2,} [$€£]?$")  # Or one word before a figure.
_VERDICT = re.compile(
    r"(?i)\b(?:r[io]s(?:e[ns]?|ing)|f[ae]ll(?:en|s|ing)?|gr[eo]w(?:n|s|ing)?|up|down|flat|stable|unchanged|better|worse"
    r"|higher|lower|more|less|fewer|above|below|dropped|shr[ai]nk|(?:increas|decreas|declin|improv|doubl|halv)(?:e[ds]?|ing))"
    r"\b(?! *[:=])"
)


def without_old_words(findings: Findings, code: str) -> dict[str, Any]:
    """Findings keep their tables, and of their text only the figures, each beside the expression that gave it."""
    templates = (node for node in ast.walk(parse_quietly(code) or ast.Pass()) if isinstance(node, ast.JoinedStr))
    in_order = sorted(templates, key=lambda node: (node.lineno, node.col_offset))
    figures = dict(each for template in in_order for each in _filled_in(template, f"\n{findings.text}\n"))
    rows = [{"computed as": expression, "value": text} for expression, text in figures.items()]
    return {"findings": WITHHELD, "tables": ({"Figures of the findings": rows} if rows else {}) | findings.tables}


def has_old_words(answer: Any, printed: str, code: str) -> bool:
    """Whether the answer or the output has the code's own words around a figure, or a verdict that no test chose."""
    whole = "\n".join([*texts_in(answer), printed])
    parents = parents_in(parse_quietly(code) or ast.Pass()) if whole else {}
    for node in (each for each in parents if isinstance(each, ast.Constant)):
        for piece in (each for each in re.split("{.*?}|%[.0-9]*[dsf]", _words(node)) if each.strip() in whole):
            # Such words end or begin where a figure goes. A label that is merely passed on does not.
            if _PHRASE.search(piece) and piece != piece.strip(" $€£%"):
                return True
            if _VERDICT.search(piece) and not _depends_on_the_data(node, parents):
                return True
    return False


def _depends_on_the_data(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """Whether the text is chosen by a test, or is a label or a key."""
    while parent := parents.get(node):
        is_chosen = isinstance(parent, ast.If | ast.IfExp | ast.Match | ast.Compare | ast.Subscript)
        method = getattr(parent.func, "attr", "") if isinstance(parent, ast.Call) and node is not parent.func else ""
        if is_chosen or method not in ("", "format", "join", "append") or node in getattr(parent, "keys", ()):
            return True
        node = parent
    return False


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
