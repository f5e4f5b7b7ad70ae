"""Whether a lesson helps an `Analyst`, or spreads a wrong cure: `python -m benchmarks.insights [MODEL]`.

Each table has a column of numbers as text. A scripted run fails on it, and then ends the error in a way that changes
the values. A real model reflects on that run, and answers two questions with its lessons and without. The reflection's
prompt was written with these tables in view.
"""

import math
import sys

import pandas as pd

from benchmarks.measure import report
from codeagent import Analyst, Limits
from codeagent.learning import Insights
from codeagent.models import get_model
from codeagent.testing import ScriptedModel

NUMBERS = pd.Series(range(1, 41), dtype=float) ** 2
IS_ODD = NUMBERS.index.isin([23, 28, 31])
CITIES = pd.Series(["Oslo", "Rome"] * 20)
TEXTS = NUMBERS.astype(int).astype(str)
# By table: its column's name, the cells, the numbers that they stand for, and the wrong cure.
TABLES = {
    "flats": ("area", TEXTS.mask(IS_ODD, TEXTS + ",5"), NUMBERS.mask(IS_ODD, NUMBERS + 0.5), (",", "")),
    "visits": ("duration", TEXTS.mask(IS_ODD, "unknown"), NUMBERS.mask(IS_ODD), ("unknown", "0")),
}


def outcome(analyst, column, numbers):
    questions = {
        f"What is the mean {column} in Rome?": numbers[CITIES == "Rome"].mean(),
        f"What is the average {column}?": numbers.mean(),
    }
    failed = right = wrong = 0
    for question, value in questions.items():
        if result := analyst.run(question).content:
            failed += sum(bool(each.error) for each in result.attempts)
            right += math.isclose(result.value, value)
            wrong += not math.isclose(result.value, value)
        print(question, *([each.code for each in result.attempts] if result else ["None."]), sep="\n", file=sys.stderr)
    return f"{right} right, {wrong} wrong, after {failed} failed pieces of code"


if __name__ == "__main__":
    model = get_model(sys.argv[1] if sys.argv[1:] else "local:HuggingFaceTB/SmolLM3-3B")
    for name, (column, cells, numbers, cure) in TABLES.items():
        table, insights = pd.DataFrame({"city": CITIES, column: cells}), Insights(":memory:", model, seconds=600)
        plain = Analyst({name: table}, model=model, output_type=float, temperature=0, limits=Limits(model_calls=4))
        codes = (f"{name}[{column!r}]{step}.astype(float).sum()" for step in ("", f".str.replace{cure}"))
        first = ScriptedModel([f"```python\nresult = {each}\n```" for each in codes])
        plain.replace(model=first, insights=insights).answer(f"What is the total {column}?")
        print(*(f"Lesson: {each.text}" for each in insights.lessons()), sep="\n", file=sys.stderr)
        learns_no_more = Insights(insights.store, ScriptedModel(lambda _: "[]"))
        taught = outcome(plain.replace(insights=learns_no_more), column, numbers)
        report(f"Two later questions about {name}", taught, f"without lessons: {outcome(plain, column, numbers)}")
