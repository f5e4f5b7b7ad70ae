"""Scoring agents on cases with known answers, and improving them."""

from typing import TYPE_CHECKING

import lazy_loader  # type: ignore[import-untyped]

from codeagent.agents.tuning import Tuning
from codeagent.learning.cases import Case, read_cases
from codeagent.learning.evaluation import evaluate
from codeagent.learning.metrics import Judge
from codeagent.learning.optimization import Optimized, optimize
from codeagent.learning.scores import Comparison, Score, Scoreboard, Verdict

if TYPE_CHECKING:
    from codeagent.learning.insights import Insights as Insights
    from codeagent.learning.prompts import Prompts as Prompts
else:  # These need the store extra, so they load at first use.
    __getattr__ = lazy_loader.attach(__name__, submod_attrs={"insights": ["Insights"], "prompts": ["Prompts"]})[0]

__all__ = [
    "Case",
    "Comparison",
    "Judge",
    "Optimized",
    "Score",
    "Scoreboard",
    "Tuning",
    "Verdict",
    "evaluate",
    "optimize",
    "read_cases",
]
