"""Scoring a model on questions with known answers."""

from codeagent.agents.evaluation.cases import Case, read_cases
from codeagent.agents.evaluation.runner import evaluate
from codeagent.agents.evaluation.scores import Score, Scoreboard, Verdict

__all__ = ["Case", "Score", "Scoreboard", "Verdict", "evaluate", "read_cases"]
