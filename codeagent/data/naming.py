"""Names for the variables that hold a user's data."""

from __future__ import annotations

import builtins
import keyword
import re
import sys
import unicodedata
from collections.abc import Container
from itertools import count

_USUAL = "db df dt matplotlib mpl np numpy pa pandas pd plt px pyarrow result scipy seaborn sklearn sm smf sns sp stats"
_RESERVED = frozenset((*_USUAL.split(), *keyword.kwlist, *dir(builtins), *sys.stdlib_module_names, "exit", "quit"))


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
