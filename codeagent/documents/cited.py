"""A value with the page and the words that it comes from, and the check that those words are there."""

from __future__ import annotations

import re
import unicodedata
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import accumulate, islice
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from codeagent.core.attachments import pdfs_in
from codeagent.core.errors import InputError, ParseError
from codeagent.core.messages import Message, input_start
from codeagent.core.records import field_values, is_record
from codeagent.core.text import clip, printable
from codeagent.documents.cutting import Pages, pages_of
from codeagent.documents.needs import QUOTE
from codeagent.typed.context import STRICT_FORMAT, has_rules_of

T = TypeVar("T")

MOST_LISTED = 10
_PLAIN = str.maketrans("‘’“”‐‑–—−", "''\"\"-----", "\u00ad\u200b")
# A hyphen within a word, or a space that does not stand between two digits.
_GAP = re.compile(r"(?<=[^\W\d]) ?- ?(?=[^\W\d])|(?<!\d) | (?!\d)")
# As most write a number, with its thousands set apart, and as the year in 15.01.2024.
_NUMBERS = (r"\d[\d.,]*", r"\d{1,3}(?:[ ']\d{3})+(?:[.,]\d+)?", r"\d{4,}")
# What moves a number's decimal point. A point with no digit before it, as in ".5", counts too.
_SCALE = re.compile(
    r"[%‰万萬億亿千]|(?<![^\W\d])(per|pro|pour|euro)?[cz]ent(?!e?r|ur)|basis point|thousand|tausend|[mb]illi|trilli"
    r"|\bmil(le)?\b|lakh|crore|(?<![^ $(-])\.\d|\d ?(k|mm?|mn|bn?|bps?|mio|mrd|tsd|e[-+]?\d+)\b",
    re.IGNORECASE,
)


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
    return _GAP.sub("", _plain(text))


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).translate(_PLAIN).split())


def numbers_in(text: str) -> set[str]:
    """Each as its `digits`."""
    return set(map(digits, _as_written(text)))


def _as_written(text: str) -> list[str]:
    text = _plain(text)
    return [number for form in _NUMBERS for number in re.findall(form, text)]


def digits(number: object) -> str:
    """The same for 1,200.50 and 1200.5, and for 15% and 0.15."""
    written = str(number).lower().partition("e")[0]
    return "".join(str(int(each)) for each in written if each.isdecimal()).strip("0")


class _Page(NamedTuple):
    """A page's squeezed text, and the places in it where there was a gap."""

    text: str = ""
    gaps: Container[int] = ()

    @classmethod
    def of(cls, text: str) -> _Page:
        words = _GAP.split(_plain(text))
        return cls("".join(words), set(accumulate(map(len, words))))

    def is_within_word(self, at: int) -> bool:
        """Only scripts with capitals are taken to put spaces between their words."""
        if at in self.gaps or not 0 < at < len(self.text):
            return False
        return self.text[at - 1].lower().islower() and self.text[at].lower().islower()


def require_quotes(value: Any, sources: Sequence[Pages]) -> None:
    """Raises a `ParseError`, for the model, that lists the quotes which are not where they are said to be."""
    plain = [{number: _Page.of(text) for number, text in pages.items()} for pages in sources]
    problems = filter(None, (_problem(each, plain) for each in _citations(value)))
    if listed := list(islice(problems, MOST_LISTED)):
        raise ParseError("\n".join(listed))


def _problem(citation: Mapping[str, Any], sources: Sequence[Mapping[int, _Page]]) -> str | None:
    value, page, quote = citation["value"], citation["page"], citation["quote"]
    wanted, shown = squeezed(quote), f"The quote {printable(clip(quote, 200))!r}"
    if any(_begins_on(wanted, page, pages) for pages in sources):
        if _lacks_number(quote, value):
            return f"{shown} does not show {value}. Give the number as it is written, and include it in the quote."
        return None
    if found := [number for pages in sources for number in pages if _begins_on(wanted, number, pages)]:
        reason = f"It is on page {', '.join(map(str, found[:5]))}."
    elif any(page in pages and not pages[page].text for pages in sources):
        reason = "That page has no text against which to check it."
    else:
        reason = "Copy a few whole words exactly as they stand there, from one line."
    return f"{shown} is not on page {page}. {reason}"


def _lacks_number(quote: str, value: Any) -> bool:
    """Only a short or a round number is taken to be written in words."""
    if not re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]\d+)?", str(value)):
        return False
    if not (written := _as_written(quote)):
        return len(digits(value)) > 2
    alike = [number for number in written if digits(number) == digits(value)]
    if _SCALE.search(quote) or not has_rules_of(STRICT_FORMAT):
        return not alike
    return not any(abs(Decimal(str(value))) in _readings(number) for number in alike)


def _readings(number: str) -> set[Decimal]:
    """Its last mark may begin the decimals. Before three digits, it may also set thousands apart."""
    *groups, last = re.findall(r"\d+", number)
    whole = {Decimal("".join([*groups, last]))} if len(last) == 3 or not groups else set()
    return whole | {Decimal(f"{''.join(groups)}.{last}")} if groups else whole


def _begins_on(quote: str, page: int, pages: Mapping[int, _Page]) -> bool:
    """A quote may run on to the next page. Its ends may not cut a word or a number: "10" is not in "100" or "10.5"."""
    first = pages.get(page, _Page())
    own, following = first.text, pages.get(page + 1, _Page()).text
    text = own + " " * (own[-1:].isdigit() and following[:1].isdigit()) + following
    at = text.find(quote) if quote else -1
    while 0 <= at < len(own):
        before, after = text[max(at - 2, 0) : at], text[at + len(quote) : at + len(quote) + 2]
        cuts_word = first.is_within_word(at) or first.is_within_word(at + len(quote))
        begins_within = quote[0].isdigit() and re.search(r"\d[.,]?$", before)
        if not (cuts_word or begins_within or (quote[-1].isdigit() and re.match(r"[.,]?\d", after))):
            return True
        at = text.find(quote, at + 1)
    return False


def _citations(value: Any) -> Iterator[Mapping[str, Any]]:
    if is_record(value):
        value = field_values(value)
    # A subclass of Cited has further keys.
    if isinstance(value, dict) and is_citation({key: value[key] for key in Cited.model_fields if key in value}):
        yield value
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset | deque):
        for each in value:
            yield from _citations(each)
