"""How each case went, and the totals."""

from __future__ import annotations

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from codeagent.core.errors import AgentError
from codeagent.core.jsonable import jsonable
from codeagent.core.response import Response
from codeagent.core.text import clip
from codeagent.core.usage import NO_USAGE, Usage
from codeagent.learning.cases import Case

_MOST_KEPT = 10_000  # Characters of an answer or an error.


class Verdict(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"  # An answer, and not the expected one.
    FAILED = "failed"  # No answer.


@dataclass(frozen=True)
class Score:
    """`answer` and `expect` are in their JSON form."""

    id: str
    question: str
    verdict: Verdict
    answer: Any
    expect: Any
    error: str
    code: str
    model: str
    usage: Usage
    seconds: float

    @classmethod
    def of(cls, case: Case, response: Response[Any], code: str = "") -> Score:
        """The response's content is the plain answer, so that any kind of agent can be scored."""
        answer, error = response.content, response.error
        verdict = Verdict.FAILED if error else Verdict.RIGHT if case.accepts(answer) else Verdict.WRONG
        reason = clip(error.message, _MOST_KEPT) if error else ""
        spent = response.model, response.usage, response.duration
        return cls(case.id, case.question, verdict, _kept(answer), jsonable(case.expect), reason, code, *spent)


@dataclass(frozen=True)
class Scoreboard:
    """`reused` of the scores are from earlier runs. `unscored` cases met a fault that was not the model's."""

    scores: tuple[Score, ...]
    reused: int = 0
    unscored: tuple[tuple[Case, AgentError], ...] = ()

    def count(self, verdict: Verdict | str) -> int:
        return sum(score.verdict is Verdict(verdict) for score in self.scores)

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


def _kept(answer: Any) -> Any:
    try:
        text = json.dumps(data := jsonable(answer))
    except ValueError:
        return clip(repr(answer), _MOST_KEPT)
    return data if len(text) <= _MOST_KEPT else clip(text, _MOST_KEPT)
