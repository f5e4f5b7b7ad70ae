"""How each case went, the totals, and how sure they are."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import variance
from typing import Any, NamedTuple

from codeagent.core.errors import AgentError, InputError
from codeagent.core.jsonable import jsonable, jsonable_for_a_model
from codeagent.core.response import Response
from codeagent.core.text import clip
from codeagent.core.usage import NO_USAGE, Usage
from codeagent.identity import fingerprint
from codeagent.learning.cases import Case

MOST_KEPT = 10_000  # Characters of an input, an answer or an error.
_Z = 1.96  # For 95% intervals.
_FEWEST_TO_TELL = 6  # Five cases all fall on one side by chance once in 16 times.


class Verdict(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"  # An answer, and not the expected one.
    FAILED = "failed"  # No answer.


class Grade(NamedTuple):
    value: float
    fields: dict[str, float] | None = None
    feedback: str = ""


@dataclass(frozen=True)
class Score:
    """`question`, `answer` and `expect` are in their JSON form. `value` is from 0 to 1, and only 1 is right."""

    id: str
    question: Any
    verdict: Verdict
    answer: Any
    expect: Any
    error: str
    code: str
    model: str
    usage: Usage
    seconds: float
    value: float
    fields: dict[str, float] = field(default_factory=dict)
    feedback: str = ""
    written: str = ""  # The model's own part of `code`, which is all of it that a model may be shown.
    private: bool = False  # Whether a private agent took part, so that no model may be shown the rest.

    @classmethod
    def of(cls, case: Case, response: Response[Any], code: str = "", grade: Grade | None = None) -> Score:
        """The response's content is the plain answer, so that any kind of agent can be scored."""
        answer, error = response.content, response.error
        value, fields, feedback = grade or Grade(float(not error and case.accepts(answer)))
        verdict = Verdict.FAILED if error else Verdict.RIGHT if value == 1 else Verdict.WRONG
        said = kept(answer), kept(case.expect), clip(error.message, MOST_KEPT) if error else "", code
        spent = response.model, response.usage, response.duration
        return cls(case.id, kept(case.question), verdict, *said, *spent, value, fields or {}, clip(feedback, MOST_KEPT))


@dataclass(frozen=True)
class Comparison:
    """One agent's mean less another's, with its 95% interval, and on how many cases it did `better` and `worse`."""

    difference: float
    interval: tuple[float, float]
    better: int
    worse: int

    @property
    def is_clear(self) -> bool:
        """Whether chance is an unlikely cause."""
        low, high = self.interval
        return self.better + self.worse >= _FEWEST_TO_TELL and not low <= 0 <= high

    def __str__(self) -> str:
        low, high = (f"{100 * each:+.0f}" for each in self.interval)
        return (
            f"{100 * self.difference:+.0f} points (95% interval {low} to {high}), better on {self.better} cases and "
            f"worse on {self.worse}. {'The difference is clear' if self.is_clear else 'This could be chance'}."
        )


@dataclass(frozen=True)
class Scoreboard:
    """`reused` of the scores are from earlier runs. `unscored` cases met a fault that was not the agent's.

    In every mean and interval, a case that failed or has no score counts as 0. `by_case` has each with any score.
    """

    scores: tuple[Score, ...]
    reused: int = 0
    unscored: tuple[tuple[Case, AgentError], ...] = ()
    by_case: tuple[tuple[Case, Score | None], ...] = field(default=(), repr=False, compare=False)

    def count(self, verdict: Verdict | str) -> int:
        return sum(score.verdict is Verdict(verdict) for score in self.scores)

    @property
    def total(self) -> int:
        return len(self.scores) + len(self.unscored)

    @property
    def mean(self) -> float:
        return math.fsum(score.value for score in self.scores) / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the mean. A case that is listed twice does not narrow it."""
        # Kish's effective size, since an input that is listed often also weighs more in the mean.
        size = self.total**2 / sum(len(each) ** 2 for each in self._trials().values())
        mean, pull = self.mean, _Z**2 / size
        half = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
        return max(0.0, (mean + pull / 2 - half) / (1 + pull)), min(1.0, (mean + pull / 2 + half) / (1 + pull))

    @property
    def fields(self) -> dict[str, float]:
        """The mean of each field, over the cases that have it and those that got no answer."""
        unanswered, values = self.count(Verdict.FAILED) + len(self.unscored), defaultdict(list)
        for score in self.scores:
            for name, value in score.fields.items():
                values[name].append(value)
        return {name: math.fsum(each) / (len(each) + unanswered) for name, each in values.items()}

    def compare(self, other: Scoreboard) -> Comparison:
        """This board against another of the same cases, case by case."""
        ours, theirs = self._trials(), other._trials()
        if ours.keys() != theirs.keys() or any(len(ours[key]) != len(theirs[key]) for key in ours):
            raise InputError("The two boards are of different cases. Evaluate both agents on the same ones.")
        gaps = [(math.fsum(ours[key]) - math.fsum(theirs[key])) * len(ours) / self.total for key in ours]
        # An imagined win and loss keep the interval honest for few cases (Bonett and Price).
        padded = [*gaps, 1.0, -1.0]
        middle, half = math.fsum(padded) / len(padded), _Z * math.sqrt(variance(padded) / len(padded))
        interval = max(-1.0, middle - half), min(1.0, middle + half)
        return Comparison(self.mean - other.mean, interval, sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps))

    def _trials(self) -> dict[bytes, list[float]]:
        values = defaultdict(list)
        for case, score in self.by_case:
            try:
                key = fingerprint((case.question, case.tables), reads_paths=False)
            except Exception:  # Pickling may raise anything.
                key = fingerprint(kept(case.question))
            values[key].append(score.value if score else 0.0)
        return values

    @property
    def usage(self) -> Usage:
        return sum((score.usage for score in self.scores), NO_USAGE)

    @property
    def seconds(self) -> float:
        """The sum of the cases' own times."""
        return sum(score.seconds for score in self.scores)

    def to_dict(self) -> dict[str, Any]:
        return {
            **{verdict.value: self.count(verdict) for verdict in Verdict},
            "mean": self.mean,
            "interval": list(self.interval),
            "fields": self.fields,
            "reused": self.reused,
            "usage": jsonable(self.usage),
            "seconds": self.seconds,
            "scores": jsonable(self.scores),
            "unscored": [{"id": case.id, "error": error.to_dict()} for case, error in self.unscored],
        }

    def __str__(self) -> str:
        counts = [f"{self.count(verdict)} {verdict}" for verdict in Verdict]
        counts += [f"{len(self.unscored)} not scored"] if self.unscored else []
        cost = "cost not known" if self.usage.cost is None else f"${self.usage.cost:.4f}"
        return f"{', '.join(counts)}; {self.usage.total_tokens:,} tokens, {cost}, {self.seconds:.1f} s"


def kept(value: Any) -> Any:
    """As JSON without hidden fields or images, or as clipped text if that is too long or it is not data."""
    try:
        data = jsonable_for_a_model(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
    except ValueError:
        return clip(repr(value), MOST_KEPT)
    text = data if isinstance(data, str) else json.dumps(data)
    return data if len(text) <= MOST_KEPT else clip(text, MOST_KEPT)
