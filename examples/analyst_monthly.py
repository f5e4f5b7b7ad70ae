"""The same figures every month: a model writes the analysis once, and later files need no model.

Set CODEAGENT_MODEL, such as to ollama:NAME, and run this file. Next month: python analyst_monthly.py april.csv
"""

import sys
from pathlib import Path

from pydantic import BaseModel, Field

from codeagent import Program, ask
from codeagent.data import read_table

RIDES = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("rides.csv")
SCRIPT = Path("monthly_figures.py")  # Read it, and keep it under version control.


class Figures(BaseModel):
    rides: int = Field(gt=0)
    revenue: float = Field(description="The sum of the prices")
    busiest_city: str = Field(description="The city with the most rides")
    electric_share: float = Field(ge=0, le=1, description="The fraction of rides in electric vehicles")


if not SCRIPT.exists():
    # With `reusable`, a number that the model types in, and does not compute, goes back to it.
    ask("Work out this month's figures.", RIDES, output_type=Figures, reusable=True).program.save(SCRIPT)

figures = Program.load(SCRIPT, output_type=Figures).run(df=read_table(RIDES)).value
print(f"{figures.rides} rides brought in {figures.revenue:,.2f}.")
print(f"{figures.busiest_city} was the busiest city, and {figures.electric_share:.0%} of rides were electric.")
