"""Untyped code has no output type to refuse it. These are the cases in which a clean run is still no answer."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from codeagent.core.errors import ErrorCode, ParseError
from codeagent.core.execution import Artifact, Opaque
from codeagent.core.jsonable import library_of
from codeagent.typed.convert import LAZY_TABLES

NO_CHART = (
    "The code gave no chart. Draw it with matplotlib and call plt.show() before any plt.close(). pyplot starts a new "
    "figure after each show and each piece of code, so draw the whole chart at once. With plotly, call fig.show()."
)

# Narrow on purpose: a plot may be land or a story, and a graph may be a network.
_CHART = r"(?:(?:bar|line|pie|area|scatter|box|violin)[ -]?(?:chart|plot|graph)|chart|histogram|heat ?map)s?\b"
_ASKS_FOR_A_CHART = re.compile(
    rf"""
    (?:^|[.?!,;:]\s+|\b(?:please|now|then|also|you)\s+)
        (?:visuali[sz]e\b | (?:plot|chart|graph)\s+(?:the|an?|it|this|that|these|them|each|all|my|our|how)\b)
    | (?:^|[.?!]\s+) plot\s+[a-z_]+(?:\s+[a-z_]+)?\s+(?:by|per|over|against|vs|versus)\b
    | \b(?:make|draw|create|show|give|generate|produce|display|want|as)\s+(?:me\s+|us\s+)?(?:an?|two|three)\s+
        (?:\w+\s+){{0,2}}?(?:{_CHART}|plots?\b|visuali[sz]ation)(?!\s+of\s+(?:accounts|land))
    | ^(?:an?\s+)?{_CHART}(?:,|\s+(?:of|for|showing)\b)(?!\s+accounts)
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DRAWS = re.compile(
    r"\b(?:(?:plt|sns|px)\.(?!close|rc|style|set|load_|get_|color_)\w+|alt\.Chart|go\.Figure|so\.Plot)\("
    r"|\.(?:plot(?:\.\w+)?|boxplot|savefig)\("
)
_PICTURE_AS_TEXT = re.compile(r"iVBORw0KGgo|data:image/|<svg\b|<html\b|\"layout\"\s*:|vega-lite")


def asks_for_a_chart(question: str) -> bool:
    return bool(_ASKS_FOR_A_CHART.search(question.strip()))


def require_an_answer(question: str, code: str, value: Any, artifacts: Iterable[Artifact]) -> None:
    """Raises `ParseError`. Its message holds nothing of the data."""
    if isinstance(value, Opaque) and value.type in LAZY_TABLES:
        raise ParseError(f"The result is a query. {LAZY_TABLES[value.type]}", code=ErrorCode.LLM_BAD_REPLY)
    gives_no_data = isinstance(value, Opaque | str | None) or library_of(value) == "pathlib"
    wants_a_chart = asks_for_a_chart(question) or (gives_no_data and _DRAWS.search(code))
    if wants_a_chart and not (any(map(_may_hold_a_chart, artifacts)) or _is_picture(value)):
        raise ParseError(NO_CHART, code=ErrorCode.LLM_BAD_REPLY)


def _may_hold_a_chart(artifact: Artifact) -> bool:
    is_document = artifact.name.lower().endswith((".html", ".htm", ".pdf", ".eps", ".xlsx", ".docx", ".pptx", ".zip"))
    return bool(artifact.data) and (is_document or artifact.media_type.startswith(("image/", "video/")))


def _is_picture(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_is_picture, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return bool(_PICTURE_AS_TEXT.search(value))
    return library_of(value) == "PIL" or (isinstance(value, bytes) and bool(value))
