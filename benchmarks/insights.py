"""Whether an `Analyst` on a real model stops repeating a mistake: `python -m benchmarks.insights [MODEL]`.

Each table has a column of numbers as text. Three questions are asked about it in turn, with and without `insights=`.
The reflection's prompt was written with these tables in view.
"""

import math
import sys

import pandas as pd

from benchmarks.measure import report
from codeagent import Analyst, Limits
from codeagent.learning import Insights
from codeagent.models import get_model

NUMBERS = pd.Series(range(1, 41), dtype=float) ** 2
IS_ODD = NUMBERS.index.isin([23, 28, 31])
CITIES = pd.Series(["Oslo", "Rome"] * 20)
TEXTS = NUMBERS.astype(int).astype(str)
# By table: its column's name, the cells, and the numbers that they stand for.
TABLES = {
    "visits": ("duration", TEXTS.mask(IS_ODD, "unknown"), NUMBERS.mask(IS_ODD)),
    "flats": ("area", TEXTS.mask(IS_ODD, TEXTS + ",5"), NUMBERS.mask(IS_ODD, NUMBERS + 0.5)),
    "orders": ("weight", TEXTS.mask(IS_ODD, TEXTS + " kg"), NUMBERS),
}


def outcome(analyst, column, numbers):
    """A wrong cure, such as 0 for "unknown" or 5765 for "576,5", changes both answers."""
    questions = {
        f"What is the mean {column} in Rome?": numbers[CITIES == "Rome"].mean(),
        f"What is the average {column}?": numbers.mean(),
    }
    at_once = right = wrong = 0
    for question, value in questions.items():
        result = analyst.run(question).content
        at_once += result is not None and not any(each.error for each in result.attempts)
        right += result is not None and math.isclose(result.value, value)
        wrong += result is not None and not math.isclose(result.value, value)
        print(
            question,
            *([each.code for each in result.attempts] if result else ["No answer."]),
            sep="\n",
            file=sys.stderr,
        )
    return f"{at_once} with no failed code, {right} right, {wrong} wrong"


if __name__ == "__main__":
    model = get_model(sys.argv[1] if sys.argv[1:] else "local:HuggingFaceTB/SmolLM3-3B")
    for name, (column, cells, numbers) in TABLES.items():
        table, insights = pd.DataFrame({"city": CITIES, column: cells}), Insights(":memory:", seconds=600)
        plain = Analyst({name: table}, model=model, output_type=float, temperature=0, limits=Limits(model_calls=6))
        (learner := plain.replace(insights=insights)).run(f"What is the total {column}?")
        print(*(f"Lesson: {each.text}" for each in insights.lessons()), sep="\n", file=sys.stderr)
        taught = outcome(learner, column, numbers)
        report(f"Two later questions about {name}", taught, f"without lessons: {outcome(plain, column, numbers)}")
