"""Reads one JSON value as models misspell it. It mends syntax only, and never closes what was left open."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from codeagent.core.errors import ParseError
from codeagent.typed.problems import brief
from codeagent.typed.quoting import OPENING_QUOTES, CutOff, Malformed, read_string

MAX_DEPTH = 64

_BLANK = re.compile(r"[\s\ufeff\u200b]*")
_COMMENT = re.compile(r"(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_BARE_KEY = re.compile(r"[\w$][\w$ -]{0,80}")
_BARE_VALUE = re.compile(r""".*?(?=[,{}\[\]()"'\n]|(?<=[\s\d])//|(?<=\s)#|/\*|\Z)""")
_ELISION = re.compile(r"[/*#\s]*+(?:\.\.\.|…)")
_MORE_ITEMS = re.compile(r"\b(?:omitted|truncated|brevity|and so on|(?:\d|and) more|rest of the)\b", re.IGNORECASE)
_GROUPED_NUMBER = re.compile(r"-?[$£€¥]?\d++(?:,\d++)+(?:\.\d++)?(?=\s*[,}\n])")
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9](?:_?[0-9])*)(\.[0-9]*+)?|(\.[0-9]++))([eE][-+]?[0-9]++)?")
_PLACEHOLDER = re.compile(r"\.\.|…|<|(?:str|string|int|integer|float|number|bool|boolean|list|object)\b")
_WORDS = {"true": True, "false": False, "null": None, "none": None, "nil": None, "undefined": None}


class Number(float):
    """A float that remembers its spelling, since 1.10 is not 1.1 to a string or a Decimal."""

    __slots__ = ("text",)
    text: str


class Placeholder(Malformed):
    """`...` or `<name>` stands where data should be."""


def strict_json(text: str) -> Any:
    """The value of valid JSON. Other text raises `ValueError`."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise _too_deep() from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        _check_depth(value)
    return value


class Reader:
    """`committed` turns true once the text is clearly data, and not a bracket in a sentence."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position
        self.repairs: dict[str, None] = {}
        self.committed = False
        self._closers: list[str] = []

    def value(self) -> Any:
        first = self._peek()
        if first in "{[(":
            return self._container(first)
        if first in OPENING_QUOTES:
            self.committed = True
            return self._string(self._closers[-1] if self._closers else "")
        return self._bare_value()

    def _container(self, opener: str) -> Any:
        if len(self._closers) == MAX_DEPTH:
            raise _too_deep()
        self._closers.append({"{": "}", "[": "]", "(": ")"}[opener])
        self.committed |= self._closers[-2:] == ["]", "}"]
        self.position += 1
        value = self._object() if opener == "{" else self._array()
        if opener == "(":
            self._note("read a tuple as a list")
        self._closers.pop()
        self.position += 1
        return value

    def _object(self) -> Any:
        if self._peek() == "{":
            self._note("removed doubled braces")
            inner = self._container("{")
            if self._peek() != "}":
                raise Malformed("expected '}'", self.position)
            return inner
        pairs: list[tuple[str, Any]] = []
        while self._has_more(after_item=bool(pairs), may_have_gaps=False):
            pairs.append((self._key(), self.value()))
        return _unique_keys(pairs)

    def _array(self) -> list[Any]:
        items: list[Any] = []
        while self._has_more(after_item=bool(items), may_have_gaps=not items or type(items[-1]) is not dict):
            self.committed |= len(items) > 1
            items.append(self.value())
        return items

    def _has_more(self, *, after_item: bool, may_have_gaps: bool) -> bool:
        commas = 0
        while (upcoming := self._peek()) == ",":
            commas += 1
            self.position += 1
        more = upcoming != self._closers[-1]
        if more and upcoming in "}])":
            raise Malformed(f"expected '{self._closers[-1]}'", self.position)
        if commas != (expected := int(more and after_item)):
            if more and commas > expected and may_have_gaps:
                raise Malformed("an item is missing between commas", self.position)
            self._note("removed a stray comma" if commas else "added a missing comma")
        return more

    def _key(self) -> str:
        if self._peek() in OPENING_QUOTES:
            key = self._string(":")
            self.committed = True
        elif bare := _BARE_KEY.match(self.text, self.position):
            key, self.position = bare[0].rstrip(), bare.end()
            self.committed |= self.text.startswith(('":', "':"), self.position)
            self._note("quoted a bare key")
        else:
            raise self._unexpected("a key")
        if self._peek() != ":":
            raise Malformed("expected ':'", self.position)
        self.position += 1
        self.committed = True
        return key

    def _string(self, closer: str) -> str:
        value, self.position = read_string(self.text, self.position, closer, self._note)
        return value

    def _bare_value(self) -> Any:
        in_object = self._closers[-1:] == ["}"]
        found = (in_object and _GROUPED_NUMBER.match(self.text, self.position)) or _BARE_VALUE.match(
            self.text, self.position
        )
        assert found
        word = found[0].rstrip()
        if found.end() == len(self.text) and self._closers and (self.committed or " " not in word):
            raise CutOff
        value = self._read_word(word, before=self.text[found.end() : found.end() + 1])
        self.position += len(word)
        return value

    def _read_word(self, word: str, before: str) -> Any:
        if word.lower() in _WORDS:
            if word not in ("true", "false", "null"):
                self._note(f"read {word} as {json.dumps(_WORDS[word.lower()])}")
            return _WORDS[word.lower()]
        if number := _NUMBER.fullmatch(word):
            if "_" in word or word[0] in "+." or word[-1] == ".":
                self._note("respelt a number")
            return _float(word) if number.lastindex else self._integer(word)
        if word.lower().lstrip("+-") in ("nan", "inf", "infinity"):
            return _float(word)
        # Unquoted text is taken only where its end is certain. In a list, 1,000 would read as two items.
        in_list = self._closers[-1:] != ["}"]
        unclear = before not in ",}]\n/#" or ": " in word or (in_list and word[:1] == "0")
        if not word or unclear or "}" not in self._closers or _PLACEHOLDER.match(word):
            raise self._unexpected("a value")
        self._note("quoted a bare value")
        return word

    def _integer(self, word: str) -> int:
        try:
            return int(word)
        except ValueError:
            raise Malformed("the number is too long", self.position) from None

    def _unexpected(self, expected: str) -> Malformed:
        if _PLACEHOLDER.match(self.text, self.position):
            self.committed |= self.text[self.position] in ".…"
            return Placeholder("a placeholder stands for the data", self.position)
        return Malformed(f"expected {expected}", self.position)

    def _peek(self) -> str:
        """The next character that is neither blank nor in a comment."""
        while True:
            blank = _BLANK.match(self.text, self.position)
            assert blank
            self.position = blank.end()
            if self.position == len(self.text):
                raise CutOff
            upcoming = self.text[self.position]
            # "[#12]" in a sentence is no comment.
            may_be_comment = upcoming == "/" or (upcoming == "#" and (self.committed or bool(blank[0])))
            if not (comment := may_be_comment and _COMMENT.match(self.text, self.position)):
                return upcoming
            if _ELISION.match(comment[0]) or (self._closers[-1:] == ["]"] and _MORE_ITEMS.search(comment[0])):
                self.committed = True
                raise Placeholder("a comment stands for data that was left out", self.position)
            self.position = comment.end()
            self._note("removed a comment")

    def _note(self, repair: str) -> None:
        self.repairs[repair] = None


def _float(text: str) -> Number:
    number = Number(text)
    if not math.isfinite(number):
        raise ParseError(f"{brief(text)} is not a finite number.")
    number.text = text
    return number


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs):
        for key, value in pairs:
            if value != merged[key]:
                raise ParseError(f"The key {brief(key)} has two values: {brief(value)} and {brief(merged[key])}.")
    return merged


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent if type(parent) is list else ())
            if type(child) in (dict, list)
        ]
    if level:
        raise _too_deep()


def _too_deep() -> ParseError:
    return ParseError(f"The reply is nested more than {MAX_DEPTH} levels deep.")


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=_float, parse_constant=_float)
