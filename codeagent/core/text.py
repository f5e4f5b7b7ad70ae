"""Small helpers for the text of messages and prompts."""

import re
from collections.abc import Iterable
from typing import TypeVar

Name = TypeVar("Name")

# C0 and C1 controls but tab and newline, bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def clip(text: str, limit: int) -> str:
    """Keep the head and the tail of a long text, and say how much is missing."""
    if len(text) <= limit:
        return text
    half = limit // 2
    clipped = f"{text[:half]} ...[{len(text) - 2 * half:,} characters left out]... {text[len(text) - half :]}"
    return min(text, clipped, key=len)


def nearest_names(name: str, known: Iterable[Name], *, most: int = 1, cutoff: float = 0.6) -> list[Name]:
    """The known names that `name` may be a misspelling of, best first, for a "did you mean" hint.

    Letter case is ignored, and a known name need not be a string. `cutoff` is the least likeness, from 0 to 1.
    """
    from difflib import get_close_matches

    originals = {str(each).lower(): each for each in known}
    return [originals[match] for match in get_close_matches(name[:100].lower(), originals, most, cutoff)]


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def printable(text: str) -> str:
    """Escape the control characters that a terminal would act on."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
