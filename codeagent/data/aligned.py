"""Columns that are set apart by spaces."""

from __future__ import annotations

import re
from itertools import pairwise

from codeagent.data.header import cell_type

_RULE = re.compile(r"[-=+ ]{4,}")
_WIDE_GAP = re.compile(r"\s{2,}")
_TITLE_LINES = 6


def aligned_rows(lines: list[str]) -> list[list[str]] | None:
    """The cells of each line, or None if the lines may be one column of text, such as names or addresses."""
    # Comments, and what stands above an early empty line, are titles.
    titles = (at + 1 for at, line in enumerate(lines[:-2][:_TITLE_LINES]) if line.startswith("#") or not line.strip())
    start = max(titles, default=0)
    while lines[start : start + 1] and lines[start].startswith("#"):
        start += 1
    body = {at: line for at, line in enumerate(lines[start:], start) if line.strip() and not _RULE.fullmatch(line)}
    cells = _split(list(body.values())) if len(body) > 1 else None
    if cells is None:
        return None
    rows = dict(zip(body, cells, strict=True))
    return [rows.get(at, [line] if at < start else []) for at, line in enumerate(lines)]


def _split(lines: list[str]) -> list[list[str]] | None:
    if any('"' in line for line in lines[:2]):
        return None
    has_wide_gaps = sum(_WIDE_GAP.search(line) is not None for line in lines) * 2 >= len(lines)
    wide, words = [_WIDE_GAP.split(line.strip()) for line in lines], [line.split() for line in lines]
    if _is_even(words):
        typed = [all(cell_type(cell) != "text" for cell in cells) for cells in zip(*words[1:50], strict=True)]
        if (has_wide_gaps and not _is_even(wide)) or all(typed) or (any(typed) and len(typed) > 2):
            return words
    if not has_wide_gaps:
        return None
    return wide if _is_even(wide) else _cut_at_blanks(lines)


def _is_even(rows: list[list[str]]) -> bool:
    return len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows)


def _cut_at_blanks(lines: list[str]) -> list[list[str]] | None:
    """Cut where every line has two spaces, which also places empty cells."""
    inked = bytearray(max(map(len, lines)))
    for line in lines:
        for word in re.finditer(r"\S+", line):
            inked[word.start() : word.end()] = b"\1" * len(word[0])
    cuts = [0, *(gap.end() for gap in re.finditer(b"(?<=\1)\0{2,}(?=\1)", inked)), len(inked)]
    rows = [[line[left:right].strip() for left, right in pairwise(cuts)] for line in lines]
    return rows if 2 < len(cuts) < 1000 and not any("  " in cell for row in rows for cell in row) else None
