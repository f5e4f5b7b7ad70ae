"""Reads one JSON value despite the syntax slips that models make. Data that was cut off is never completed."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from typing import Any

from codeagent.core.errors import ParseError
from codeagent.typed.context import STRICT_FORMAT, has_rules_of
from codeagent.typed.problems import brief

MAX_DEPTH = 64

_BLANK = re.compile(r"[\s\ufeff\u200b]*")
_COMMENT = re.compile(r"(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_BARE_KEY = re.compile(r"[\w$][\w$ -]{0,80}")
_BARE_VALUE = re.compile(r""".*?(?=[,{}\[\]()"'\n]|(?<=[\s\d])//|(?<=\s)#|/\*|\Z)""")
_GOES_ON = re.compile(r"(?<=\d)(?:,\d{3}|//)|[ \t]*+#\S")  # As in $1,200, a URL, and Room #4.
_ELISION = re.compile(r"[/*#\s]*+(?:\.\.\.|…)")
_MORE_ITEMS = re.compile(r"\b(?:omitted|truncated|brevity|and so on|(?:\d|and) more|rest of the)\b", re.IGNORECASE)
_GROUPED_NUMBER = re.compile(r"-?[$£€¥]?\d++(?:,\d++)+(?:\.\d++)?(?=\s*[,}\n])")
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9](?:_?[0-9])*)(\.[0-9]*+)?|(\.[0-9]++))([eE][-+]?[0-9]++)?")
_PLACEHOLDER = re.compile(r"\.\.|…|<|(?:str|string|int|integer|float|number|bool|boolean|list|object)\b")
_WORDS = {"true": True, "false": False, "null": None, "none": None, "nil": None, "undefined": None}


_OPENING_QUOTES = "\"'`“”‘«"

_QUOTE_OR_ESCAPE = {
    opener: re.compile(rf"\\.|[{closers}]", re.DOTALL)
    for opener, closers in {'"': '"', "'": "'", "“": '“”"', "”": '”"', "‘": "’", "`": "`", "«": "»"}.items()
}
# A bare key needs a space or comma before it: in `"say("Name: ")"`, Name is quoted text and not a key.
_KEY_PATTERN = r"""(?:["'“”‘][^"\n]{0,200}?["'”’]|(?<=[\s,])[\w$-]{1,80})\s*+:"""
_COMMENT_START = r"//|/\*|\#\s"
# What may follow a closing quote, by the bracket that closes the container (":" for a key, "" at the top level).
_AFTER_A_STRING = {
    ":": re.compile(r""),
    "": re.compile(r"\s*+\Z"),
    "}": re.compile(
        rf"""\s*+(?:\Z|\}}|{_COMMENT_START}|{_KEY_PATTERN}|,\s*+(?:\Z|[,}}"'“”‘\#]|{_COMMENT_START}|{_KEY_PATTERN}))"""
    ),
    **dict.fromkeys("])", re.compile(rf"""\s*+(?:\Z|[,\])]|{_COMMENT_START})|\s++["'“‘{{]""")),
}
_INCH_MARK = re.compile(r'(?<=\d).(?: [^\W\d]|"\s*+[,}])')
_COLON = re.compile(r"\s*+:")
_CONTROL = re.compile(r"[\x00-\x1f]")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_SIMPLE_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_WINDOWS_PATH = re.compile(r"[A-Za-z]:(?:\\[^\\\n]++)+\\?")


class Number(float):
    """A float that keeps its text, since a string or Decimal field must get 1.10 and not 1.1."""

    __slots__ = ("text",)
    text: str


class CutOff(Exception):
    """The text ends inside a value."""


class Malformed(Exception):
    """The text cannot be read as JSON at `position`."""

    def __init__(self, problem: str, position: int) -> None:
        super().__init__(problem)
        self.position = position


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


def lenient_json(text: str) -> Any:
    """The value that is all of the text. Other text raises `Malformed` or `CutOff`."""
    reader = Reader(text)
    value = reader.value()
    if reader.position < len(text):
        raise Malformed("expected the end", reader.position)
    return value


class Reader:
    """Reads from `position` on. `is_data` turns true once the text is clearly JSON, and not a bracket in prose."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position
        self.repairs: dict[str, None] = {}
        self.is_data = False
        self._closers: list[str] = []

    def value(self) -> Any:
        first = self._peek()
        if first in "{[(":
            return self._container(first)
        if first in _OPENING_QUOTES:
            self.is_data = True
            return self._string(self._closers[-1] if self._closers else "")
        return self._bare_value()

    def _container(self, opener: str) -> Any:
        if len(self._closers) == MAX_DEPTH:
            raise _too_deep()
        self._closers.append({"{": "}", "[": "]", "(": ")"}[opener])
        self.is_data |= self._closers[-2:] == ["]", "}"]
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
            self.is_data |= len(items) > 1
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
        if self._peek() in _OPENING_QUOTES:
            key = self._string(":")
            self.is_data = True
        elif bare := _BARE_KEY.match(self.text, self.position):
            key, self.position = bare[0].rstrip(), bare.end()
            self.is_data |= self.text.startswith(('":', "':"), self.position)
            self._note("quoted a bare key")
        else:
            raise self._unexpected("a key")
        if self._peek() != ":":
            raise Malformed("expected ':'", self.position)
        self.position += 1
        self.is_data = True
        return key

    def _string(self, closer: str) -> str:
        value, self.position = _read_string(self.text, self.position, closer, self._note)
        return value

    def _bare_value(self) -> Any:
        in_object = self._closers[-1:] == ["}"]
        found = (in_object and _GROUPED_NUMBER.match(self.text, self.position)) or _BARE_VALUE.match(
            self.text, self.position
        )
        assert found
        word = found[0].rstrip()
        if found.end() == len(self.text) and self._closers and (self.is_data or " " not in word):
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
            # A text field needs its plus.
            may_be_a_phone = word[0] == "+" and len(word) > 7 and has_rules_of(STRICT_FORMAT)
            return _float(word) if number.lastindex or may_be_a_phone else self._integer(word)
        if word.lower().lstrip("+-") in ("nan", "inf", "infinity"):
            return _float(word)
        # Unquoted text is accepted only where its end is certain. In a list, 1,000 would read as 1 and 000.
        in_list = self._closers[-1:] != ["}"]
        unclear = before not in ",}]\n/#" or ": " in word or (in_list and word[:1] == "0")
        unclear |= has_rules_of(STRICT_FORMAT) and bool(_GOES_ON.match(self.text, self.position + len(word)))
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
            self.is_data |= self.text[self.position] in ".…"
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
            # The "#" of a citation such as "[#12]" does not start a comment.
            may_be_comment = upcoming == "/" or (upcoming == "#" and (self.is_data or bool(blank[0])))
            if not (comment := may_be_comment and _COMMENT.match(self.text, self.position)):
                return upcoming
            if _ELISION.match(comment[0]) or (self._closers[-1:] == ["]"] and _MORE_ITEMS.search(comment[0])):
                self.is_data = True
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


def _read_string(text: str, start: int, closer: str, note: Callable[[str], None]) -> tuple[str, int]:
    """The string whose opening quote is at `start`, and the position after it."""
    opener = text[start]
    width = 3 if opener in "\"'" and text.startswith(opener * 3, start) else 1
    end = _triple_quoted_end(text, start) if width == 3 else _string_end(text, start, closer, note)
    if opener != '"' or width == 3:
        note("replaced other quotes with double quotes")
    body = text[start + width : end]
    if _CONTROL.search(body):
        note("escaped a raw line break or tab")
    if "\\" in body:
        # Python puts a string that holds an apostrophe in double quotes, among its single-quoted neighbours.
        body = _unescape(body, start, note, python=opener == "'" or text.endswith(("': ", "', "), 0, start))
    return body, end + width


def _triple_quoted_end(text: str, start: int) -> int:
    for stop in _QUOTE_OR_ESCAPE[text[start]].finditer(text, start + 3):
        if text.startswith(text[start] * 3, stop.start()):
            return stop.start()
    raise CutOff


def _string_end(text: str, start: int, closer: str, note: Callable[[str], None]) -> int:
    """Unescaped quotes count as text only as an apostrophe, an inch mark or a pair around some words."""
    in_quotation = False
    for stop in _QUOTE_OR_ESCAPE[text[start]].finditer(text, start + 1):
        at = stop.start()
        if text[at] == "\\":
            continue
        if not in_quotation and _AFTER_A_STRING[closer].match(text, at + 1):
            return at
        before, after = text[at - 1], text[at + 1 : at + 2]
        if _COLON.match(text, at + 1):
            raise Malformed("a quote is missing or not escaped", at)
        note("escaped a quote inside a string")
        if text[at] in "'’" and before.isalnum() and (after.isalpha() or (not in_quotation and before == "s")):
            continue
        if in_quotation or (not before.isalnum() and after not in ' \t\r\n,;+|"'):
            in_quotation = not in_quotation
        elif not _INCH_MARK.match(text, at):
            raise Malformed("a quote is not escaped, or a comma is missing", at)
    raise CutOff


def _unescape(body: str, start: int, note: Callable[[str], None], *, python: bool) -> str:
    def meaning(code: str) -> str | None:
        if len(code) == 1:
            return _SIMPLE_ESCAPES.get(code)
        return chr(int(code[1:], 16)) if python or code[0] == "u" else None

    codes = set(_ESCAPE.findall(body))
    literal = {code for code in codes if meaning(code) is None}
    if "'" in codes and not python:
        note("removed a needless backslash")
    if literal:
        note("kept a lone backslash")
        if _WINDOWS_PATH.fullmatch(body):
            return body
        # Beside \d, \t may be a tab or the start of \theta. With an apostrophe, \xa0 may be Python's escape.
        if codes & {"n", "r", "t"} or ("'" in body and any(len(code) > 1 for code in literal)):
            raise Malformed("some backslashes in this string are not escaped", start)
        literal |= {"b", "f"}
    decoded = _ESCAPE.sub(lambda found: found[0] if found[1] in literal else meaning(found[1]) or "", body)
    return decoded.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # Joins surrogate pairs.


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=_float, parse_constant=_float)
