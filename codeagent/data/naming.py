"""Names for the variables that hold a user's data, and for the files that a note is about."""

from __future__ import annotations

import builtins
import keyword
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import count

_USUAL = "db df dt matplotlib mpl np numpy pa pandas pd plt px pyarrow result scipy seaborn sklearn sm smf sns sp stats"
_RESERVED = frozenset((*_USUAL.split(), *keyword.kwlist, *dir(builtins), *sys.stdlib_module_names, "exit", "quit"))
_ABOUT_A_COLUMN = re.compile(r"Column ('[^']*') (.*)")


def free_name(label: str, taken: Container[str]) -> str:
    """A variable name that is not in use: `Q1 Sales (final)` becomes `q1_sales_final`."""
    letters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", label).casefold())
    letters = unicodedata.normalize("NFKC", letters)  # As Python does to the identifiers in code.
    words = "".join(letter if f"a{letter}".isidentifier() else " " for letter in letters.replace("_", " ")).split()
    name = "_".join(words)[:48].rstrip("_") or "table"
    if not name.isidentifier():
        name = f"table_{name}"
    if name in _RESERVED:
        name += "_table"
    return unused(name, taken)


def unused(name: str, taken: Container[str]) -> str:
    return next(free for number in count(1) if (free := f"{name}_{number}" if number > 1 else name) not in taken)


def merged_lines(lines_by_place: Iterable[tuple[str, Iterable[str]]], *, of: int = 0) -> list[str]:
    """Each line once, after the places that it is about. A line about all `of` them needs no place."""
    places: dict[str, list[str]] = defaultdict(list)
    for place, lines in lines_by_place:
        for line in _by_columns(dict.fromkeys(lines)):
            places[line].append(place)
    return [line if len(where) == of else f"{listed(where, 2)}: {line}" for line, where in places.items()]


def _by_columns(lines: Iterable[str]) -> list[str]:
    """Lines that say the same of several columns become one."""
    columns: dict[str, list[str]] = {}
    for line in lines:
        found = _ABOUT_A_COLUMN.fullmatch(line)
        columns.setdefault(found[2] if found else line, []).extend([found[1]] if found else [])
    return [
        f"Each of the columns {listed(names, 20)} {said}"
        if names[1:]
        else f"Column {names[0]} {said}"
        if names
        else said
        for said, names in columns.items()
    ]


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")
