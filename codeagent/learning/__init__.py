"""Scoring a model on questions with known answers."""

from codeagent.learning.cases import Case, read_cases
from codeagent.learning.evaluation import evaluate
from codeagent.learning.scores import Score, Scoreboard, Verdict

__all__ = ["Case", "Score", "Scoreboard", "Verdict", "evaluate", "read_cases"]
