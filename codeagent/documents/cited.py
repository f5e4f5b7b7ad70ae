"""A value with the page and the words that it comes from, and the check that those words are there."""

from __future__ import annotations

import re
import unicodedata
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeGuard, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from codeagent.core.attachments import pdfs_in
from codeagent.core.errors import InputError, ParseError
from codeagent.core.messages import Message
from codeagent.core.records import field_values, is_record
from codeagent.core.text import clip, printable
from codeagent.documents.cutting import Pages, pages_of
from codeagent.documents.needs import QUOTE, input_start

T = TypeVar("T")

MOST_LISTED = 10
_PLAIN = str.maketrans("‘’“”‐‑–—−", "''\"\"-----", "\u00ad\u200b")
_NEEDLESS = re.compile(r"(?<!\d) | (?!\d)")
_HYPHEN_IN_WORD = re.compile(r"(?<=[^\W\d])-(?=[^\W\d])")


def _undescribed(schema: dict[str, Any]) -> None:
    schema.pop("description", None)
    schema.pop("title", None)


class Cited(BaseModel, Generic[T]):
    """A `value`, with a `quote` that the agent has found to begin on `page`. Pages count from 1, as in a viewer."""

    model_config = ConfigDict(frozen=True, json_schema_extra=_undescribed)

    value: T
    page: int = Field(description="the number of the page on which the quote begins, or 1 if there are no pages")
    quote: str = Field(description=QUOTE)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle finds a class by its name, and `Cited[float]` is not one."""
        return _blank_citation, self.__pydantic_generic_metadata__["args"], self.__getstate__()


def _blank_citation(*value_type: Any) -> Any:
    kind: Any = Cited.__class_getitem__(value_type) if value_type else Cited
    return kind.__new__(kind)


def is_cited_schema(schema: Any) -> bool:
    quote = schema.get("properties", {}).get("quote")
    return isinstance(quote, dict) and quote.get("description") == QUOTE


def is_citation(data: Any) -> TypeGuard[dict[str, Any]]:
    """Whether this is a `Cited` as JSON data."""
    return isinstance(data, dict) and data.keys() == {"value", "page", "quote"} and isinstance(data["quote"], str)


def sources_in(messages: Sequence[Message]) -> list[Pages]:
    """What may be quoted: the latest documents, or else the text of the input."""
    asked = messages[input_start(messages) :]
    pdfs = pdfs_in(asked) or pdfs_in(messages)
    sources = [pages_of(pdf) for pdf in pdfs] or [pages_of(each.text) for each in asked]
    if not any(text.strip() for pages in sources for text in pages.values()):
        raise InputError(
            f"{pdfs[0].name if pdfs else 'The input'} has no text against which a quote could be checked. "
            "Add text to it with OCR, or ask for a type without Cited."
        )
    return sources


def squeezed(text: str) -> str:
    """Without what differs between a page and an honest copy: spacing, ligatures, kinds of quotes, broken words."""
    text = " ".join(unicodedata.normalize("NFKC", text).translate(_PLAIN).split())
    return _HYPHEN_IN_WORD.sub("", _NEEDLESS.sub("", text))


def require_quotes(value: Any, sources: Sequence[Pages]) -> None:
    """Raises a `ParseError`, for the model, that lists the quotes which are not where they are said to be."""
    plain = [{number: squeezed(text) for number, text in pages.items()} for pages in sources]
    problems = []
    for page, quote in _citations(value):
        wanted = squeezed(quote)
        if any(_begins_on(wanted, page, pages) for pages in plain):
            continue
        found = [number for pages in plain for number in pages if _begins_on(wanted, number, pages)]
        if found:
            reason = f"It is on page {', '.join(map(str, found[:5]))}."
        elif any(pages.get(page) == "" for pages in plain):
            reason = "That page has no text against which to check it."
        else:
            reason = "Copy a few words exactly as they stand there, from one line."
        problems.append(f"The quote {printable(clip(quote, 200))!r} is not on page {page}. {reason}")
        if len(problems) == MOST_LISTED:
            break
    if problems:
        raise ParseError("\n".join(problems))


def _begins_on(quote: str, page: int, pages: Pages) -> bool:
    """A quote may run on to the next page. It may not begin or end within a number: "10" is not in "100" or "10.5"."""
    own, following = pages.get(page, ""), pages.get(page + 1, "")
    text = own + " " * (own[-1:].isdigit() and following[:1].isdigit()) + following
    at = text.find(quote) if quote else -1
    while 0 <= at < len(own):
        before, after = text[max(at - 2, 0) : at], text[at + len(quote) : at + len(quote) + 2]
        begins_within = quote[0].isdigit() and re.search(r"\d[.,]?$", before)
        if not begins_within and not (quote[-1].isdigit() and re.match(r"[.,]?\d", after)):
            return True
        at = text.find(quote, at + 1)
    return False


def _citations(value: Any) -> Iterator[tuple[Any, str]]:
    if is_record(value):
        value = field_values(value)
    if is_citation(value):
        yield value["page"], value["quote"]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset | deque):
        for each in value:
            yield from _citations(each)
