"""A Mermaid flowchart whose labels may hold any text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from codeagent.core.text import printable

LONGEST_LABEL = 60
_STYLES = {"failed": "stroke:#d33,stroke-width:2px", "open": "stroke-dasharray:5 4"}


class Flowchart:
    def __init__(self) -> None:
        self._lines = ["flowchart TD"]
        self._links: list[str] = []
        self._ids = (f"n{number}" for number in itertools.count(1))
        self._depth = 1
        self._styles: set[str] = set()

    def node(self, *lines: str, style: str = "") -> str:
        """Gives its id. `style` is "failed", "open" or nothing."""
        id = next(self._ids)
        self._styles |= {style} - {""}
        label = "<br>".join(filter(None, map(_inert, lines))) or " "
        self._add(f'{id}["{label}"]' + (style and f":::{style}"))
        return id

    @contextmanager
    def box(self, title: str) -> Iterator[None]:
        self._add(f'subgraph {next(self._ids)}["{_inert(title)}"]')
        self._depth += 1
        yield
        self._depth -= 1
        self._add("end")

    def link(self, sources: Sequence[str], target: str) -> None:
        self._links += (f"    {source} --> {target}" for source in sources)

    def __str__(self) -> str:
        styles = (f"    classDef {name} {_STYLES[name]}" for name in sorted(self._styles))
        return "\n".join([*self._lines, *self._links, *styles])

    def _add(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)


def _inert(text: str) -> str:
    """One short line, in which nothing reads as Mermaid, Markdown, HTML or a formula."""
    line = printable(" ".join(text[: 10 * LONGEST_LABEL].split()))
    line = line if len(line) <= LONGEST_LABEL else f"{line[: LONGEST_LABEL - 1]}…"
    return re.sub(r"[^\w ,.()'=/?…→-]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"#{ord(found[0])};", line)
