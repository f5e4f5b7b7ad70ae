"""Scoring agents on cases with known answers, and improving them."""

from codeagent.agents.tuning import Tuning
from codeagent.learning.cases import Case, read_cases
from codeagent.learning.evaluation import evaluate
from codeagent.learning.metrics import Judge
from codeagent.learning.scores import Comparison, Score, Scoreboard, Verdict

__all__ = ["Case", "Comparison", "Judge", "Score", "Scoreboard", "Tuning", "Verdict", "evaluate", "read_cases"]
