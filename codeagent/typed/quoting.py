"""Where a string ends and what its escapes mean, when the model has not escaped it properly."""

import re
from collections.abc import Callable

OPENING_QUOTES = "\"'`“”‘«"

_STOPS = {
    opener: re.compile(rf"\\.|[{closers}]", re.DOTALL)
    for opener, closers in {'"': '"', "'": "'", "“": '“”"', "”": '”"', "‘": "’", "`": "`", "«": "»"}.items()
}
# A bare key does not touch the quote before it: in `"say("Name: ")"` that quote opens a quotation.
_KEY = r"""(?:["'“”‘][^"\n]{0,200}?["'”’]|(?<=[\s,])[\w$-]{1,80})\s*+:"""
_COMMENT = r"//|/\*|\#\s"
# What follows the true end of a string, by the closer of what holds it (":" for a key, "" for nothing).
_ENDINGS = {
    ":": re.compile(r""),
    "": re.compile(r"\s*+\Z"),
    "}": re.compile(rf"""\s*+(?:\Z|\}}|{_COMMENT}|{_KEY}|,\s*+(?:\Z|[,}}"'“”‘\#]|{_COMMENT}|{_KEY}))"""),
    **dict.fromkeys("])", re.compile(rf"""\s*+(?:\Z|[,\])]|{_COMMENT})|\s++["'“‘{{]""")),
}
_INCH_MARK = re.compile(r'(?<=\d).(?: [^\W\d]|"\s*+[,}])')
_COLON = re.compile(r"\s*+:")
_CONTROL = re.compile(r"[\x00-\x1f]")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_SIMPLE_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_WINDOWS_PATH = re.compile(r"[A-Za-z]:(?:\\[^\\\n]++)+\\?")


class CutOff(Exception):
    """The text ends inside a value."""


class Malformed(Exception):
    def __init__(self, problem: str, position: int) -> None:
        super().__init__(problem)
        self.position = position


def read_string(text: str, start: int, closer: str, note: Callable[[str], None]) -> tuple[str, int]:
    """The string whose opening quote is at `start`, and the position after it."""
    opener = text[start]
    width = 3 if opener in "\"'" and text.startswith(opener * 3, start) else 1
    end = _triple_end(text, start) if width == 3 else _end(text, start, closer, note)
    if opener != '"' or width == 3:
        note("replaced other quotes with double quotes")
    body = text[start + width : end]
    if _CONTROL.search(body):
        note("escaped a raw line break or tab")
    if "\\" in body:
        # Python puts a string that holds an apostrophe in double quotes, among its single-quoted neighbours.
        body = _unescape(body, start, note, python=opener == "'" or text.endswith(("': ", "', "), 0, start))
    return body, end + width


def _triple_end(text: str, start: int) -> int:
    for stop in _STOPS[text[start]].finditer(text, start + 3):
        if text.startswith(text[start] * 3, stop.start()):
            return stop.start()
    raise CutOff


def _end(text: str, start: int, closer: str, note: Callable[[str], None]) -> int:
    """Unescaped quotes count as text only as an apostrophe, an inch mark or a pair around some words."""
    in_quotation = False
    for stop in _STOPS[text[start]].finditer(text, start + 1):
        at = stop.start()
        if text[at] == "\\":
            continue
        if not in_quotation and _ENDINGS[closer].match(text, at + 1):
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
