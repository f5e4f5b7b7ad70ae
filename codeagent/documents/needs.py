"""Whether a call needs the rest of this package, which most calls never load."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from codeagent.core.history import text_tokens
from codeagent.core.messages import Image, Message, Pdf, Text, input_start

if TYPE_CHECKING:
    from codeagent.documents.long_input import LongInput
    from codeagent.typed.output import OutputType

QUOTE = "a few words that show the value, copied exactly from that page"  # It marks a `Cited` in a schema.
SHORTEST_TEXT = 600  # In tokens. A shorter one is never cut.


@lru_cache(maxsize=512)
def cites(output: OutputType[Any]) -> bool:
    return QUOTE in output.describe()


@lru_cache(maxsize=512)
def has_lists(output: OutputType[Any]) -> bool:
    """Whether a longer input may make for a longer answer."""
    return '"array"' in json.dumps(output.normal_schema)


def long_input_in(messages: Sequence[Message]) -> LongInput | None:
    """None if the input has images or several PDFs, since each part would repeat what those hold."""
    places = range(input_start(messages), len(messages))
    parts = [(part, at, position) for at in places for position, part in enumerate(messages[at].parts)]
    if files := [each for each in parts if isinstance(each[0], Pdf | Image)]:
        part, at, position = files[0]
        may_be_cut = len(files) == 1 and isinstance(part, Pdf) and bool(part.texts)
    else:
        texts = [(text_tokens(part.text), at, position) for part, at, position in parts if isinstance(part, Text)]
        size, at, position = max(texts, default=(0, 0, 0))
        may_be_cut = size > SHORTEST_TEXT
    if not may_be_cut:
        return None
    from codeagent.documents.long_input import LongInput

    return LongInput(tuple(messages), at, position)
