"""Cutting a PDF or a text into overlapping parts."""

from __future__ import annotations

import base64
import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from codeagent.core.history import TOKENS_PER_PART, text_tokens
from codeagent.core.messages import Pdf, Text

Pages = Mapping[int, str]  # One document's text, by page number.

LONGEST_LINE = 400  # In characters. A longer one may be cut within, after a sentence if it has one.
SMALLEST_PART = 150  # In tokens.
OVERLAP = 5  # Neighbours share this fraction of a part.

_SENTENCE_ENDS = re.compile(r"(?<=[.!?;。}]\s)|(?<=。)")
_WORDS = re.compile(rf".{{1,{LONGEST_LINE}}}(?:\s|\Z)|.{{1,{LONGEST_LINE}}}", re.DOTALL)


class Span(NamedTuple):
    """The pieces from `start` up to, and without, `end`."""

    start: int
    end: int


class Passages:
    """A source as the pieces between which it may be cut: its lines, or its pages if the model is to see them."""

    def __init__(self, source: Pdf | str, *, by_page: bool) -> None:
        self.source = source
        self.by_page = by_page
        pages = pages_of(source).items()
        self._pieces = [(number, line) for number, text in pages for line in ([text] if by_page else _lines(text))]
        self.whole = Span(0, len(self._pieces))
        self._page_starts = [
            0,
            *(at for at in range(1, len(self._pieces)) if self._pieces[at - 1][0] != self._pieces[at][0]),
        ]
        self._sizes = [1 if by_page else text_tokens(text) + 1 for _, text in self._pieces]
        for at in [] if by_page else self._page_starts:
            self._sizes[at] += TOKENS_PER_PART  # For the page's label.

    def cut(self, span: Span, room: int) -> list[Span]:
        """Spans of at most `room` tokens, or pages if it is cut by page. Each shares at least a piece with the next."""
        ends = [0, *itertools.accumulate(self._sizes)]
        spans = []
        start = end = span.start
        while True:
            previous = end
            end = min(max(bisect_right(ends, ends[start] + room) - 1, start + 2, previous + 1), span.end)
            spans.append(Span(start, end))
            if end == span.end:
                return spans
            earliest = max(previous, start + 1)  # So no piece is in three parts.
            start = min(max(bisect_left(ends, ends[end] - room // OVERLAP), earliest), end - 1)
            # The top of a page tends to say what its columns are.
            top = self._page_starts[bisect_right(self._page_starts, start) - 1]
            if top >= earliest and ends[end] - ends[top] <= 2 * room // OVERLAP:
                start = top

    def smaller(self, span: Span) -> list[Span]:
        """Two or three spans, or just `span` if it is too short to cut."""
        size = sum(self._sizes[span.start : span.end])
        return self.cut(span, size * 2 // 3) if self.by_page or size > 2 * SMALLEST_PART else [span]

    def pages(self, span: Span) -> Pages:
        by_page = itertools.groupby(self._pieces[span.start : span.end], key=lambda piece: piece[0])
        return {number: "".join(text for _, text in pieces) for number, pieces in by_page}

    def where(self, span: Span) -> str:
        if isinstance(self.source, str):
            start, end = (sum(len(text) for _, text in self._pieces[:at]) for at in span)
            return f"characters {start + 1:,} to {end:,}"
        first, last = self._pieces[span.start][0], self._pieces[span.end - 1][0]
        return f"page {first}" if first == last else f"pages {first} to {last}"

    def part(self, span: Span) -> Pdf | Text:
        """This is slow where it cuts pages out of a file."""
        pages, source = self.pages(span), self.source
        if isinstance(source, str):
            return Text(f"<document>\n{pages[1].rstrip()}\n</document>\n")
        data = ""
        if self.by_page:
            from codeagent.core.pdfs import pdf_excerpt

            data = pdf_excerpt(base64.b64decode(source.base64), range(*span), source.name)
        scans = tuple(number for number in source.scans if number in pages)
        return Pdf(data, source.name, len(pages), tuple(pages.values()), scans, min(pages))


def pages_of(source: Pdf | str) -> Pages:
    return {1: source} if isinstance(source, str) else dict(enumerate(source.texts, source.first_page))


def _lines(page: str) -> Iterator[str]:
    for line in page.splitlines(keepends=True) or [""]:
        if len(line) <= LONGEST_LINE:
            yield line
        else:
            yield from (words for sentence in _SENTENCE_ENDS.split(line) for words in _WORDS.findall(sentence))
