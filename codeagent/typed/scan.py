"""Finds the objects and lists in a reply, among prose, code fences and reasoning."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from codeagent.core.errors import ParseError
from codeagent.typed.lenient import CutOff, Malformed, Placeholder, Reader, strict_json
from codeagent.typed.problems import brief
from codeagent.typed.shape import Shape

_TAG = r"(?:(?:seed:)?think|thinking|thought|thoughts|reasoning|reflection|analysis|scratchpad)"
REASONING_START = re.compile(rf"<{_TAG}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel\|>analysis", re.IGNORECASE)
REASONING_END = re.compile(
    rf"</{_TAG}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<\|channel\|>final(?:<\|message\|>)?", re.IGNORECASE
)
_TAG_OR_BRACKET = re.compile(rf"(?P<start>{REASONING_START.pattern})|(?P<end>{REASONING_END.pattern})|[{{}}\[\]]", re.I)
# Some chat templates open the reasoning themselves, so the reply only closes it.
_LONE_REASONING_END = re.compile(rf'(?:{REASONING_END.pattern})[ \t\r]*+(?:\n|\Z|(?=```|\{{"\w))', re.IGNORECASE)
_LEADING_REASONING = re.compile(rf"\s*+(?:{REASONING_START.pattern})", re.IGNORECASE)
_CLOSED_FENCE = r"```(?>[\s\S]*?```)(?!\w)"  # Backticks with a label after them open a fence, and close none.
_ONE_LINE_STRING = r'(?<![\w\\])"[^"\\\n]*+(?:\\.[^"\\\n]*+)*"(?!\w)'
_BRACKET = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*"?|[{}\[\]]', re.DOTALL)
_KEY_BEFORE = re.compile(r'"\s*:\s*\Z')
_MORE_FIELDS = re.compile(r"""\s*+,\s*+(?:\Z|["'][^"'\n]*+(?:\Z|["']\s*+:))""")
_RETRACTION = re.compile(
    r"^[ \t*]*+(?:wait|no,|actually,|correction|oops|scratch that|hmm+|on second thought)(?!\w)"
    r"|\b(?:I made (?:a mistake|an error)|my mistake|let me (?:correct|fix|redo|try again)|the above (?:is|was) wrong)",
    re.IGNORECASE | re.MULTILINE,
)
_ANNOUNCES_MORE = re.compile(r"(?::\s*+(?:```)?|```json|\A[\s,]*+(?:\.\.\.|…))\s*+\Z", re.IGNORECASE)
_BETWEEN_ITEMS = re.compile(r"\s*+(?:,|[-*]|\d++[.)]|```\s*+```(?:json)?)?\s*+")
_SENTENCE = re.compile(r'\s*+(?:```\s*+)?[A-Z][a-z]*+[:,]? [a-z][^"]*+')
_BLANK_REST = re.compile(r"\s*+\Z")
_LINE_END = re.compile(r"[ \t\r`*.]*+$", re.MULTILINE)
_ESCAPED = re.compile(r'[\s{\[]++\\"')
_FENCED = re.compile(r"\s*+```(?:json)?\s*+(?=[{\[])", re.IGNORECASE)

CUT_OFF = "The reply is cut off: it ends before the JSON does."


@dataclass(frozen=True, slots=True)
class Found:
    """A value in a reply. An `aside`, such as the citation in "see [2]", can contradict an answer but cannot be one.

    `follows_directly` means that only a separator stands between this value and the one before.
    """

    value: Any
    repairs: tuple[str, ...] = ()
    aside: bool = False
    follows_directly: bool = False


def scan(text: str, shape: Shape) -> list[Found]:
    """Every object and list in the text. A broken or cut-off one raises `ParseError`, as it may be the answer."""
    if fence := _FENCED.match(text):
        with suppress(ValueError):
            return [Found(strict_json(text[fence.end() :].rstrip().removesuffix("```")), ("removed a code fence",))]
    if _ESCAPED.match(text):
        with suppress(ValueError):
            return [Found(strict_json(f'"{text.strip()}"'))]
    try:
        return _Scanner(text, shape).run()
    except ParseError:
        if not (end := _LONE_REASONING_END.search(text)):
            raise
    return _Scanner(text, shape, end.end()).run()


def without_reasoning(text: str) -> str:
    """A reply, be it JSON, code or prose, without the model's reasoning. Empty if the reasoning never ends.

    A tag inside a code fence or a quoted string is content, and neither opens nor closes reasoning.
    """
    position = 0
    while start := _LEADING_REASONING.match(text, position):
        if not (end := _unquoted(REASONING_END, text, start.end())):
            return ""
        position = end.end()
    if position:
        return text[position:]
    end = _unquoted(_LONE_REASONING_END, text)
    if not end or text.count("```", 0, end.start()) % 2:
        return text
    start = _unquoted(REASONING_START, text[: end.start()])
    before, after = text[: start.start() if start else 0], text[end.end() :]
    follows_the_answer = not after.strip() or ("```" in before and "```" not in after)
    return before if follows_the_answer else after


def require_finished_reasoning(text: str) -> None:
    """Raises `ParseError` if the text starts with reasoning that never ends."""
    if start := _LEADING_REASONING.match(text):
        _reasoning_end(text, start.end())


def _reasoning_end(text: str, position: int) -> int:
    if end := _unquoted(REASONING_END, text, position):
        return end.end()
    raise ParseError("The reply is cut off: it ends inside its reasoning.")


def _unquoted(tag: re.Pattern[str], text: str, position: int = 0) -> re.Match[str] | None:
    """The first match of the tag that is outside code fences and strings."""
    if not tag.search(text, position):
        return None
    tokens = re.compile(f"{_CLOSED_FENCE}|{_ONE_LINE_STRING}|(?P<tag>{tag.pattern})", re.IGNORECASE)
    return next((token for token in tokens.finditer(text, position) if token["tag"]), None)


class _Scanner:
    def __init__(self, text: str, shape: Shape, position: int = 0) -> None:
        self._shape = shape
        self._text = text
        self._position = position
        self._found: list[Found] = []
        self._answer_end = 0
        self._prose_start = position
        self._prose_brackets: list[int] = []

    def run(self) -> list[Found]:
        while mark := _TAG_OR_BRACKET.search(self._text, self._position):
            self._position = mark.end()
            if mark["start"]:
                self._position = _reasoning_end(self._text, mark.end())
            elif mark["end"]:
                self._found, self._answer_end, self._prose_brackets, self._prose_start = [], 0, [], mark.end()
            elif mark[0] in "{[":
                self._read(mark.start())
            else:
                self._close(mark.start())
        if self._answer_end:
            self._check_tail(self._text[self._answer_end :])
        return self._found

    def _read(self, start: int) -> None:
        reader = Reader(self._text, start)
        try:
            value = reader.value()
        except CutOff:
            raise ParseError(CUT_OFF) from None
        except Malformed as fault:
            if reader.is_data:
                self._skip_broken(start, fault)
            else:
                self._prose_brackets.append(start)
                self._position = fault.position
        else:
            self._keep(value, start, reader)

    def _skip_broken(self, start: int, fault: Malformed) -> None:
        """Skip broken JSON that is a template before the answer, or names no field of the type. Refuse any other."""
        end = self._closing_of(start)
        is_template = isinstance(fault, Placeholder) and not self._answer_end
        if end is None or end < fault.position or (not is_template and self._shape.is_named_in(self._text[start:end])):
            raise self._broken(str(fault), fault.position) from None
        self._position = end

    def _keep(self, value: Any, start: int, reader: Reader) -> None:
        before, end = self._text[self._prose_start : start], reader.position
        if _KEY_BEFORE.search(before[-40:]) or _MORE_FIELDS.match(self._text, end):
            raise self._broken("this is only a part of the JSON", start)
        repairs = list(reader.repairs)
        if self._prose_start or before.strip() or not _BLANK_REST.match(self._text, end):
            repairs.insert(0, "removed the text around the JSON")
        aside = self._is_aside(value, before, start, end)
        self._found.append(Found(value, tuple(repairs), aside, follows_directly=bool(_BETWEEN_ITEMS.fullmatch(before))))
        if not aside:
            self._answer_end = end
        self._position = self._prose_start = end

    def _is_aside(self, value: Any, before: str, start: int, end: int) -> bool:
        _, line_break, lead = before.rpartition("\n")
        if self._prose_brackets and self._prose_brackets[-1] >= start - len(lead):
            return True
        if value and not (isinstance(value, list) and len(value) == 1 and isinstance(value[0], int)):
            return False
        lead = lead.strip(" \t`*")  # Only `{}`, `[]` and the like of `[2]` get here, and prose uses those too.
        starts_line = not lead and (bool(line_break) or self._prose_start == 0)
        return not (lead.endswith((":", ">", "json")) or (starts_line and _LINE_END.match(self._text, end)))

    def _close(self, at: int) -> None:
        if self._prose_brackets:
            self._prose_brackets.pop()
        elif self._found:
            ends_a_series = len(self._found) > 1 and self._found[-1].follows_directly
            before = self._text[self._prose_start : at]
            if ends_a_series or (before.strip() and not _SENTENCE.fullmatch(before)):  # The value was closed too early.
                raise self._broken("this bracket closes nothing", at)
            self._prose_start = at + 1

    def _closing_of(self, start: int) -> int | None:
        depth = 0
        for token in _BRACKET.finditer(self._text, start):
            depth += (token[0] in "{[") - (token[0] in "}]")
            if depth == 0:
                return token.end()
        return None

    def _check_tail(self, tail: str) -> None:
        if _RETRACTION.search(tail) or _ANNOUNCES_MORE.search(tail):
            raise ParseError(f"The reply takes its answer back or is cut off: it ends with {brief(tail.strip())}.")

    def _broken(self, problem: str, at: int) -> ParseError:
        line = self._text.count("\n", 0, at) + 1
        return ParseError(
            f"Broken JSON on line {line}, near {brief(self._text[max(at - 20, 0) : at + 25])}: {problem}."
        )
