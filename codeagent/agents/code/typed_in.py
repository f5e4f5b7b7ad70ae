"""Answers that are typed in where they should be computed, and so would be wrong for any other data."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal, DecimalTuple

from codeagent.agents.code.dependence import sources_of_answer
from codeagent.agents.code.syntax import parse_quietly

_NUMBER = re.compile(r"(?<![\w.])\d{1,30}(?:,\d{3}(?!\d))*(?:\.\d{1,30})?(?:e[-+]?\d\d?)?(?!\w)")
_ROW_COUNT = re.compile(r" of (\d{2,}) rows")
_LINE_NUMBER = re.compile(r"\b(line|step) \d+")
_MOST_PROMINENT = 4
_WELL_KNOWN = {0, 0.5, 1, 2, 7, 10, 12, 24, 60, 100, 1000, 1.96, 252, 255, 365, 365.25, 1024, 1440, 86400}


def why_typed_in(code: str, inputs: Collection[str], copied: Collection[float], *, reads_result: bool) -> str:
    """Empty if the answer is computed from the inputs, with none of the `copied` numbers."""
    if not inputs or (tree := parse_quietly(code)) is None:
        return ""
    sources = sources_of_answer(tree, inputs, reads_result=reads_result)
    if not sources.uses_inputs:
        return f"The answer is typed in: it is not computed from {', '.join(inputs)}."
    if found := sorted({number for number in _literals(sources.statements) if number in copied}):
        return f"The answer uses {', '.join(f'{number:.15g}' for number in found)}, typed in from earlier output."
    return ""


class ShownNumbers:
    """Finds the numbers that a model first read in the data's output and then wrote into its code."""

    def __init__(self) -> None:
        self.copied: set[float] = set()
        self._own: set[float] = set(_WELL_KNOWN)
        self._shown: set[float] = set()
        self._prominent: set[float] = set()

    def asked(self, text: str) -> None:
        """The user's numbers are part of the question."""
        self._own.update(_numbers_in(text))

    def described(self, text: str) -> None:
        self._shown.update(_numbers_in(text))
        self._prominent.update(map(float, _ROW_COUNT.findall(text)))

    def shown(self, text: str) -> None:
        self._shown.update(numbers := _numbers_in(_LINE_NUMBER.sub("", text)))
        if len(set(numbers) - self._own) <= _MOST_PROMINENT:
            self._prominent.update(numbers)

    def written(self, code: str) -> None:
        tree = parse_quietly(code)
        for number in set(_literals(tree.body if tree else ())) - self._own:
            (self.copied if self._was_shown(number) else self._own).add(number)

    def _was_shown(self, number: float) -> bool:
        """A short number turns up by chance in any table, so it counts only if it was shown nearly alone."""
        if not _is_distinctive(number):
            return number in self._prominent
        last_digit = 10.0 ** min(0, int(_digits(number).exponent))
        return any(abs(shown - number) < last_digit * 0.999 for shown in self._shown)


def _numbers_in(text: str) -> list[float]:
    return [float(found.replace(",", "")) for found in _NUMBER.findall(text)]


def _digits(number: float) -> DecimalTuple:
    return Decimal(repr(number)).normalize().as_tuple()


def _is_distinctive(number: float) -> bool:
    return len(_digits(number).digits) >= 3


def _literals(statements: Iterable[ast.stmt]) -> Iterator[float]:
    """The numbers that may be figures. The 3 of `head(3)` is a setting, and the 404 of `== 404` a label."""
    for parent in (node for statement in statements for node in ast.walk(statement)):
        is_setting = isinstance(parent, ast.Call | ast.keyword | ast.Subscript | ast.Slice)
        is_label = isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Eq | ast.NotEq)
        for node in ast.iter_child_nodes(parent):
            match node:
                case ast.Constant(str(text)):
                    yield from (number for number in _numbers_in(text) if number % 1 and _is_distinctive(number))
                case ast.Constant(int(number) | float(number)) if number < 1e300 and not isinstance(number, bool):
                    if number % 1 or not (is_label or is_setting) or (is_setting and _is_distinctive(float(number))):
                        yield float(number)
