"""A first look at a file that is no table, so that a model can write code to read it."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from codeagent.core.text import clip, printable

_WHOLE_BYTES = 2**22
_FIRST_LINES, _LAST_LINES, _SHORT_FILE, _LONGEST_LINE = 20, 5, 4000, 300
_MOST_TABLES = 12


def first_look(path: Path) -> list[str]:
    """Lines that quote the file."""
    with path.open("rb") as file:
        data = file.read(_WHOLE_BYTES)
    is_whole = len(data) < _WHOLE_BYTES
    if path.suffix.lower() in (".html", ".htm") and is_whole and (outline := list(_page_outline(data))):
        return outline
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = data.decode(encoding, "backslashreplace")
    if "\0" in text:
        return [f"It is binary, and starts with {data[:16]!r}."]
    return excerpt(text, is_whole=is_whole)


def excerpt(text: str, *, is_whole: bool = True) -> list[str]:
    """With line numbers, since they are what code needs in order to skip a title or to cut out one table."""
    lines = text.splitlines()
    numbers = list(range(len(lines)))
    if len(text) > _SHORT_FILE:
        numbers = sorted({*numbers[:_FIRST_LINES], *(numbers[-_LAST_LINES:] if is_whole else ())})
    shown = [f"{number + 1}| {printable(clip(lines[number], _LONGEST_LINE))}" for number in numbers]
    if len(numbers) == len(lines):
        return ["Its text, by line:", *shown]
    return [f"Its first and last lines, of {len(lines):,}:" if is_whole else "Its first lines:", *shown]


def _page_outline(data: bytes) -> Iterator[str]:
    """A web page's first lines are all markup, so this gives its tables and the start of its text."""
    import lxml.etree
    import lxml.html

    with suppress(lxml.etree.LxmlError, ValueError):
        page = lxml.html.document_fromstring(data)
        lxml.etree.strip_elements(page, "script", "style", "nav", with_tail=False)
        yield f"Its text starts: {printable(' '.join(' '.join(page.itertext()).split())[:600])}"
        if tables := page.xpath("//table"):
            yield f"It has {len(tables)} table(s), which pd.read_html(path) reads. The largest, with their first rows:"
        for table in sorted(tables, key=lambda table: -len(table.xpath(".//tr")))[:_MOST_TABLES]:
            rows = table.xpath(".//tr")
            cells = ([" ".join(cell.text_content().split()) for cell in row.xpath("th|td")] for row in rows[:2])
            yield f"{len(rows)} rows: {printable(clip(' // '.join(map(' | '.join, cells)), _LONGEST_LINE))}"
