"""A question about a CSV file, answered with a table and a chart, as a page to pass on.

Set CODEAGENT_MODEL, such as to ollama:NAME, and run this file. In a notebook, end a cell with `result` to see the page.
"""

from datetime import datetime
from pathlib import Path

import pandas as pd

from codeagent import ask

RIDES = Path(__file__).with_name("rides.csv")

result = ask(
    "How many rides and how much revenue did each city have? Also chart the revenue by week and city.",
    RIDES,
    output_type=pd.DataFrame,
)
print(result.value)
print("Saved", result.save_report(f"revenue-{datetime.now():%Y%m%d-%H%M%S}.html"))
