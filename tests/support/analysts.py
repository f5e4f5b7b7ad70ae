"""A small table, and the agents whose runs tests/analysis/fixtures/format_2.sql holds."""

from pathlib import Path

from codeagent import Analyst
from tests.support.code import writes

RIDES = "city,price,rating\nOslo,1.5,5\nLima,2.5,4\nOslo,8,5\nLima,4,3\n"


def analyst(*replies, **settings):
    """An analyst of rides.csv in the current folder."""
    if not Path("rides.csv").exists():
        Path("rides.csv").write_text(RIDES)
    return Analyst("rides.csv", model=settings.pop("model", None) or writes(*replies), **settings)
