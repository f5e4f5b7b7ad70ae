"""Which model is good enough for your own data? Score each on questions whose answers you know.

Run: python analyst_choose_model.py ollama:NAME openai:NAME. With no model named, it scores $CODEAGENT_MODEL.
A second run asks only what has no score yet, so adding a model or a question costs only that.
"""

import sys
from pathlib import Path

from codeagent import evaluate, get_model

CASES = Path(__file__).with_name("rides_cases.jsonl")

for model in map(get_model, sys.argv[1:] or [None]):
    board = evaluate(CASES, model, results="rides_scores.jsonl")
    print(f"{model.id}: {board}")
    for score in board.scores:
        if score.verdict != "right":
            print(f"  {score.question} Expected {score.expect!r}, got {score.error or score.answer!r}.")
