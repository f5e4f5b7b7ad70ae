"""`{{name}}` in a prompt, replaced by text. Nothing is evaluated, and a value is never searched again."""

from __future__ import annotations

import re
from collections.abc import Mapping

_PLACEHOLDER = re.compile(r"\\(?P<escaped>\{\{)|\{\{ *(?P<name>[^\W\d][^{}\n]*)\}\}")


def names_in(prompt: str) -> list[str]:
    return list(dict.fromkeys(found["name"].strip() for found in _PLACEHOLDER.finditer(prompt) if found["name"]))


def fill(prompt: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: found["escaped"] or values[found["name"].strip()], prompt)
