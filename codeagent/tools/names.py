"""Names that every provider accepts for a tool, and that code can call."""

import keyword
import re
import zlib
from collections.abc import Iterable

LONGEST_NAME = 64
_PORTABLE = re.compile(rf"[A-Za-z_][\w-]{{0,{LONGEST_NAME - 1}}}", re.ASCII)


def is_portable(name: str) -> bool:
    return _PORTABLE.fullmatch(name) is not None


def identifier(name: str) -> str:
    """The nearest name that is both portable and a Python identifier."""
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    if not plain.isidentifier():
        plain = f"_{plain}"
    if keyword.iskeyword(plain):
        plain += "_"
    return plain[:LONGEST_NAME]


def identifiers(names: Iterable[str], prefix: str = "") -> dict[str, str]:
    """A distinct identifier for each name, mapped to that name. A name that is valid already keeps its spelling."""
    names = list(dict.fromkeys(names))
    unchanged = {prefix + name for name in names}
    originals: dict[str, str] = {}
    for name in names:
        new = identifier(prefix + name)
        if new != prefix + name and (new in unchanged or new in originals):
            new = f"{new[: LONGEST_NAME - 9]}_{zlib.crc32(ascii(name).encode()):08x}"
        originals[new] = name
    return originals
