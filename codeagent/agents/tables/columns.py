"""What one column holds. A long column is sampled, and whatever is said of it is still true of all its rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import filterfalse, islice
from numbers import Real
from typing import Any

from codeagent.agents.tables.cells import cells_of
from codeagent.core.hidden import SafeRepr

SAMPLE_ROWS = 2000
MOST_ROWS_COUNTED = 100_000  # Beyond this, distinct values are counted only for labels and keys.
MOST_LABELS = 12
MOST_LABELS_IN_AMPLE_ROOM = 100
MOST_BRIEF_LABELS = 5
MOST_CODES = 8
MOST_EXAMPLES = 3

KEY_NAME = re.compile(r"(?i:(?:^|[\W_])(?:id|key|code|no|nr|number|sku|ref))$|[a-z](?:Id|ID|Key|Code|No)$")

_KINDS = {
    "text": str,
    "truth": bool,
    "number": Real | Decimal,
    "time": date | time | timedelta,
}
_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?"
_GROUPED_NUMBER = r"-?[0-9]{1,3}(?:,[0-9]{3})*(?:\.[0-9]+)?"
_ISO_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[ T][0-9:.]+Z?)?"
_FORMS = {
    _NUMBER: "numbers as text",
    _GROUPED_NUMBER: "numbers as text, with commas",
    rf"-?[$€£](?:{_GROUPED_NUMBER}|{_NUMBER})": "amounts as text",
    _ISO_DATE: "dates as text",
}
_PIECE = re.compile(r"([0-9]+)|([A-Za-z]+)|(.)", re.DOTALL)
_PLACEHOLDERS = ("", "-", "--", "?", "n/a", "na", "nan", "none", "null", "unknown", "missing", "tbd", "#n/a")
_short = SafeRepr()
_short.maxstring, _short.maxother = 100, 60
_short.maxlevel = 2


class Column:
    """`counts` holds the commonest values, or those of a sample. `distinct` is None where they were not counted."""

    def __init__(self, name: Any, series: Any) -> None:
        self.name = name
        self.cells = cells = cells_of(series)
        self.missing = len(series) - len(cells)
        self._sample = sample = cells.spread(1 if cells.are_times else SAMPLE_ROWS)  # Times are slow to convert.
        self._by_type = {type(each): each for each in (*cells.one_of_each_type(), *reversed(sample))}
        self._types = set(self._by_type)
        kinds = {next((kind for kind, base in _KINDS.items() if issubclass(each, base)), "") for each in self._types}
        kinds = kinds if cells.are_countable else set()
        self.kind = "" if "" in kinds or not kinds else kinds.pop() if len(kinds) == 1 else "mixed"
        self.counts: dict[Any, int] = {}
        self.distinct: int | None = None
        try:
            self._count()
        except (TypeError, ArithmeticError):  # A cell that the sample missed cannot be hashed.
            self.kind = ""

    def _count(self) -> None:
        if not self.kind:
            return
        self.counts = Counter(self._sample)
        if len(self._sample) == len(self.cells):
            self.distinct = len(self.counts)
        elif self.cells.are_times:
            self.counts = {}
            self.distinct = self.cells.tally(0)[0] if len(self.cells) <= MOST_ROWS_COUNTED else None
        elif len(self.cells) <= MOST_ROWS_COUNTED or self._repeats or KEY_NAME.search(str(self.name)):
            self.count_exactly()

    def count_exactly(self) -> None:
        if self.distinct is None:
            self.distinct, self.counts = self.cells.tally(SAMPLE_ROWS)

    @property
    def is_unique(self) -> bool:
        return self.distinct == len(self.cells)

    @property
    def is_complete(self) -> bool:
        """Whether `counts` holds every value."""
        return self.distinct == len(self.counts)

    @property
    def _repeats(self) -> bool:
        return len(self.counts) < 0.75 * len(self._sample)

    @cached_property
    def wordings(self) -> tuple[str, str, str]:
        """Only what is easily tripped over; that and the gist; and everything."""
        missing = f"{self.missing} missing" if self.missing else ""
        if not self._sample:
            return ("all missing" if missing else "",) * 3
        traps = _joined(self._oddities(), missing)
        brief = _joined(self._gist(1), traps)
        if not self._is_listed(MOST_CODES if self.kind == "number" else MOST_LABELS):
            return traps, brief, _joined(self._gist(MOST_EXAMPLES), self._distinct(), traps)
        full = _joined(self._all_labels(), missing)
        return traps, min(full, brief, key=len) if len(self.counts) > MOST_BRIEF_LABELS else full, full

    @property
    def ample_wording(self) -> str:
        """A longer list of labels, for a model that has room to spare."""
        are_many_labels = self.kind == "text" and self._pattern not in _FORMS and len(self.counts) > MOST_LABELS
        if are_many_labels and self._is_listed(MOST_LABELS_IN_AMPLE_ROOM):
            return _joined(self._all_labels(), self._distinct(), self.wordings[0])
        return self.wordings[-1]

    def _all_labels(self) -> str:
        return f"one of {_listed(sorted(self.counts, key=lambda value: (type(value).__name__, value)))}"

    def _is_listed(self, most: int) -> bool:
        is_label = self.kind in ("text", "truth", "mixed") or self._types == {int}
        return is_label and self.is_complete and len(self.counts) <= most

    def _gist(self, most: int) -> str:
        if (self.kind in ("number", "time") or self._pattern == _ISO_DATE) and self._span:
            return self._span
        if not self.kind or self.distinct is None or max(self.counts.values(), default=1) == 1:
            return f"such as {_listed(self._sample[:1])}"
        commonest = sorted(self.counts, key=self.counts.__getitem__, reverse=True)[:most]
        return f"commonest {', '.join(f'{shown(value)} ({self.counts[value]})' for value in commonest)}"

    @cached_property
    def _span(self) -> str:
        try:
            if self.kind == "text" and self._misfits:
                return ""
            low, high = (min(self.counts), max(self.counts)) if self.is_complete else self.cells.extremes()
        except (TypeError, ArithmeticError):  # Python cannot order them, as with dates among datetimes.
            return ""
        return f"{shown(low)} to {shown(high)}" if low != high else f"always {shown(low)}"

    def _distinct(self) -> str:
        if self.distinct is None:
            return f"at least {len(self.counts)} distinct" if len(self.counts) > 1 else ""
        return "" if self.distinct == 1 else "all distinct" if self.is_unique else f"{self.distinct} distinct"

    def _oddities(self) -> str:
        if self.kind == "mixed":
            return f"mixed types as in {_listed(islice(self._by_type.values(), MOST_EXAMPLES))}"
        if self.kind != "text":
            return ""
        what = _FORMS.get(self._pattern, "")
        odd = self._misfits or [self._folded[each] for each in _PLACEHOLDERS if each in self._folded]
        some = "odd ones such as" if len(odd) > MOST_EXAMPLES else "odd ones"
        return _joined(what, f"{some} {_listed(odd[:MOST_EXAMPLES])}" if odd else "", self._spellings())

    @cached_property
    def _labels(self) -> list[str]:
        return [each for each in self.counts if isinstance(each, str)]

    @cached_property
    def _folded(self) -> dict[str, str]:
        return dict(zip(map(str.lower, map(str.strip, self._labels)), self._labels, strict=True))

    def _spellings(self) -> str:
        if len(self._folded) < len(self._labels):
            pairs = ((each, self._folded[each.strip().lower()]) for each in self._labels)
            twins = islice((pair for pair in pairs if pair[0] != pair[1]), 2)
            return "variants " + ", ".join(f"{shown(one)}/{shown(other)}" for one, other in twins)
        padded = next((each for each in self._labels if each != each.strip() and each.strip()), None)
        return f"stray spaces as in {shown(padded)}" if padded and padded not in self._misfits else ""

    @cached_property
    def _pattern(self) -> str:
        """A regular expression that most of the cells fit, if they are numbers, dates or codes."""
        if self.kind != "text":
            return ""
        some = self._sample[:: len(self._sample) // 24 + 1]
        with_digits = list(filter(re.compile("[0-9]").search, some))
        if 2 * len(with_digits) <= len(some):
            return ""
        pattern, count = Counter(map(_shape, with_digits)).most_common(1)[0]
        return pattern if count > len(some) * (0.5 if pattern in _FORMS else 0.7) else ""

    @cached_property
    def _misfits(self) -> list[str]:
        """One of each other shape comes first. All rows are searched, since one such cell spoils a conversion."""
        if not self._pattern:
            return []
        found: Collection[Any] = self._labels if self.is_complete else self.cells.unlike(self._pattern).spread(200)
        misfits = list(islice(filterfalse(re.compile(self._pattern).fullmatch, map(str, found)), 200))
        examples: dict[str, str] = {}
        for each in misfits:
            examples.setdefault(_shape(each), each)
        return list(dict.fromkeys([*examples.values(), *misfits]))


def _shape(text: str) -> str:
    """A pattern for texts like this one, which Python, Arrow and polars all read alike."""
    for known in _FORMS:
        if re.fullmatch(known, text):
            return known
    if len(text) > 30 or not text.isascii():
        return ""
    pieces = _PIECE.findall(text)
    return "".join("[0-9]+" if digits else "[A-Za-z]+" if word else f"\\x{ord(c):02x}" for digits, word, c in pieces)


def shown(value: Any) -> str:
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, date | time | timedelta | Decimal):
        return str(value)[:60]
    if isinstance(value, Real) and not isinstance(value, int):  # The repr() of a NumPy number names its type.
        text = str(value).removesuffix(".0")
        return text if len(text) <= 12 or text.lstrip("-").isdigit() else f"~{float(value):.6g}"
    return _short.repr(value)


def _listed(values: Iterable[Any]) -> str:
    return ", ".join(map(shown, values))


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))
