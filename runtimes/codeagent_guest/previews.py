"""Bounded text for any value."""

import reprlib
from itertools import islice
from typing import Any

_MAX_PREVIEW = 4000


class _Bounded(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 4
        self.maxlist = self.maxtuple = self.maxset = self.maxfrozenset = self.maxdeque = self.maxdict = 100
        self.maxstring = self.maxother = self.maxlong = _MAX_PREVIEW
        self._items_left = 2000

    def repr1(self, x: Any, level: int) -> str:
        self._items_left -= 1
        return super().repr1(x, level) if self._items_left > 0 else "..."

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        """In the dict's own order, which reprlib would sort."""
        pairs = islice(x.items(), self.maxdict if level > 0 else 0)
        shown = [f"{self.repr1(key, level - 1)}: {self.repr1(item, level - 1)}" for key, item in pairs]
        return "{" + ", ".join(shown + ["..."] * (len(shown) < len(x))) + "}"

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() < 10_000 else f"<an integer of {x.bit_length():,} bits>"


def preview(value: Any) -> str:
    return shorten(_Bounded().repr(value), _MAX_PREVIEW)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
