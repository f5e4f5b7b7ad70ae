"""Partial objects and finished list items from a reply that is still arriving, in time linear in its length."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, get_args, get_origin

from pydantic_core import from_json

from codeagent.core.errors import ParseError
from codeagent.core.events import Event, ListItem, PartialObject, Retry
from codeagent.typed.align import Aligner
from codeagent.typed.context import with_context
from codeagent.typed.envelope import ANSWER, Envelope
from codeagent.typed.lenient import strict_json
from codeagent.typed.output import OutputType, output_type
from codeagent.typed.parser import MAX_CHARACTERS, Parsed, fit
from codeagent.typed.scan import REASONING_END, REASONING_START
from codeagent.typed.shape import Shape
from codeagent.typed.unfinished import so_far

# Each partial object costs a parse of all the text so far, so the text must grow by this share before the next.
_GROWTH_BETWEEN_PARTIALS = 1 / 24
_OPENING = re.compile(r"[ \t]*(?:```(?:json)?[ \t]*)?(?=[{\[])")
_SYNTAX = re.compile(r'\\.?|["{}\[\],]', re.DOTALL)
_ENVELOPE = re.compile(rf'\{{\s*"{ANSWER}"\s*:\s*')
_LONGEST_TAG = 16


class ReplyWatcher:
    """Follows one reply. It reads only well-formed JSON, and `finish` emits the items that it missed."""

    def __init__(self, envelope: Envelope[Any], context: Any = None) -> None:
        self._context = context
        self._envelope = envelope
        self._preamble = _Preamble()
        self._item_type = _item_type(envelope.output)
        self._splitter = _ItemSplitter()
        self._items: list[Parsed[Any]] = []
        self._pieces: list[str] = []
        self._length = 0
        self._next_partial_at = 0.0
        self._last_data: Any = None

    def __call__(self, text: str) -> list[Event]:
        return with_context(self._context, list, self._events(text))

    def _events(self, text: str) -> Iterator[Event]:
        text = self._preamble.skip(text)
        if not text or self._splitter.closed or self._length > MAX_CHARACTERS:
            return
        self._pieces.append(text)
        self._length += len(text)
        for item in self._splitter.feed(text):
            yield from self._item(item)
        if self._length >= self._next_partial_at or self._splitter.closed:
            self._next_partial_at = self._length * (1 + _GROWTH_BETWEEN_PARTIALS)
            with suppress(Exception):  # A preview must not end the run. The final parse reports any fault.
                yield from self._partial()

    def finish(self, final: Parsed[Any]) -> Iterator[Event]:
        """The events that bring the items announced so far in line with the validated value."""
        if not isinstance(final.value, list):
            return
        announced = [item.json_data for item in self._items]
        if announced and announced != final.json_data[: len(announced)]:
            yield Retry("The items streamed so far were not the answer.", reset=True)
            announced = []
        for index in range(len(announced), len(final.value)):
            yield ListItem(index, final.value[index])

    def _item(self, text: str) -> Iterator[Event]:
        if self._item_type is None:
            return
        try:
            data = strict_json(text)
            if isinstance(data, dict) and self._envelope.no_answer_key in data:
                raise ParseError("This is no item.")
            self._items.append(fit(self._item_type, data))
        except (ValueError, ParseError):
            self._item_type = None  # Later items would have the wrong index.
        else:
            yield ListItem(len(self._items) - 1, self._items[-1].value)

    def _partial(self) -> Iterator[Event]:
        text = "".join(self._pieces)
        self._pieces = [text]
        if not self._splitter.in_string:
            text = text.rstrip("0123456789.+-")  # 12 may be the start of 1200.
        shape = self._envelope.output.shape
        data = self._data(text, "trailing-strings")
        if self._splitter.in_string and not _ends_in_free_text(data, shape):
            data = self._data(text, "on")  # Half of a date or of a choice is of no use.
        if isinstance(data, dict) and (self._envelope.no_answer_key in data or not shape.objects):
            return
        if data and data != self._last_data:
            self._last_data = data
            aligned = Aligner(keep_unknown=True).align(data, shape)
            yield PartialObject(so_far(aligned, self._envelope.output))

    def _data(self, text: str, partial: Literal["on", "trailing-strings"]) -> Any:
        data = from_json(text, allow_partial=partial)
        wanted = dict | list if self._envelope.output.shape.objects else object
        return inner if _ENVELOPE.match(text) and isinstance(inner := data.get(ANSWER), wanted) else data


@lru_cache(maxsize=512)
def _item_type(output: OutputType[Any]) -> OutputType[Any] | None:
    """The type of a list's items, if each can be validated without the others."""
    annotation, schema = output.annotation, output.normal_schema
    if annotation is None:
        if schema.get("type") != "array" or not isinstance(schema.get("items"), dict) or "prefixItems" in schema:
            return None
        return output_type({**schema["items"], "$defs": schema.get("$defs", {})})
    if hasattr(annotation, "__metadata__"):
        if any(hasattr(note, "func") for note in annotation.__metadata__):  # A validator of the whole list.
            return None
        annotation = annotation.__origin__
    is_list = get_origin(annotation) in (list, Sequence) and get_args(annotation)
    return output_type(get_args(annotation)[0]) if is_list else None


class _Preamble:
    """Passes over prose and reasoning, up to a line that starts with JSON."""

    def __init__(self) -> None:
        self._line = ""
        self._reasoning = self._passed = False

    def skip(self, text: str) -> str:
        """What of this piece comes after the preamble."""
        if self._passed:
            return text
        self._line += text
        at = 0
        while True:
            if not self._reasoning and (opening := _OPENING.match(self._line, at)):
                self._passed = True
                return self._line[opening.end() :]
            line_end = self._line.find("\n", at) + 1
            tags = REASONING_END if self._reasoning else REASONING_START
            if tag := tags.search(self._line, at, line_end or len(self._line)):
                self._reasoning, at = not self._reasoning, tag.end()
            elif line_end:
                at = line_end
            else:
                rest = self._line[at:]
                self._line = rest if len(rest) <= 2 * _LONGEST_TAG else "…" + rest[-_LONGEST_TAG:]
                return ""


class _ItemSplitter:
    """Cuts the items out of `[...]` or `{"answer": [...]}`, looking at each character once."""

    def __init__(self) -> None:
        self.in_string = self.closed = False
        self._depth = 0
        self._list_depth: int | None = None
        self._pending: list[str] = []
        self._in_escape = False  # The last piece ended in the backslash of an escape.

    def feed(self, text: str) -> Iterator[str]:
        start = 0
        marks, self._in_escape = _SYNTAX.finditer(text, self._in_escape), False
        for mark in marks:
            sign = mark[0]
            if sign[0] == "\\":
                self._in_escape = len(sign) == 1
            elif sign == '"':
                self.in_string = not self.in_string
            elif self.in_string:
                continue
            elif sign in "{[":
                self._depth += 1
                if self._list_depth is None and sign == "[":
                    before = self._take(text[start : mark.start()])
                    self._list_depth = self._depth if not before or _ENVELOPE.fullmatch(before) else -1
                    start = mark.end()
            else:
                if self._depth == self._list_depth:
                    if item := self._take(text[start : mark.start()]):
                        yield item
                    start = mark.end()
                    if sign != ",":
                        self._list_depth = -1
                self._depth -= sign != ","
                if self._depth == 0:
                    self.closed = True
                    return
        self._pending.append(text[start:])

    def _take(self, last_piece: str) -> str:
        text, self._pending = "".join([*self._pending, last_piece]), []
        return text.strip()


def _ends_in_free_text(data: Any, shape: Shape) -> bool:
    """Whether the place of the last scalar in the data takes any string."""
    places = {shape}
    while data and isinstance(data, dict | list):
        if isinstance(data, list):
            data, places = data[-1], {array.items for place in places for array in place.arrays}
        else:
            key = next(reversed(data))
            options = [option for place in places for option in place.objects]
            fields = {option.fields[name] for option in options if (name := option.field_for(key))}
            data, places = data[key], fields or {option.others for option in options}
    return any(place.free_text for place in places)
