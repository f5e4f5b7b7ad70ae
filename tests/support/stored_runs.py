"""The agents behind fixtures/format_N_runs.sql. Run as a script under a release, it writes that format's fixture."""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pandas as pd

from codeagent import ChatAgent, CodeAgent, ModelError, ParsedAgent, tool
from codeagent.store import pause
from codeagent.testing import ScriptedModel, calls

FARES = pd.DataFrame({"fare": [1000.25, 234.25]})


class Shop:
    def __init__(self, store):
        self.store, self.charged = store, []

    def charge(self, amount: int) -> int:
        """Charge the card."""
        self.charged.append(amount)
        return 70 + len(self.charged)

    def coder(self, *scripts, **options):
        replies = [f"```python\n{each}\n```" if isinstance(each, str) else each for each in scripts]
        symbols = {"df": FARES, "charge": self.charge}
        return CodeAgent(ScriptedModel(replies), output_type=float, symbols=symbols, store=self.store, **options)

    def untyped(self, *scripts):
        return CodeAgent(ScriptedModel([f"```python\n{each}\n```" for each in scripts]), store=self.store)

    def clerk(self, *replies, counted=(), **options):
        counter = ParsedAgent(int, ScriptedModel(counted), name="counter").as_tool()
        tools = [tool(self.charge, requires_approval=True), counter]
        return ChatAgent(ScriptedModel(replies), tools=tools, store=self.store, approver=pause, **options)


def record(shop):
    look, typo = "receipt = charge(5)\nprint(receipt)", "charge(6)\nresult = reciept"
    shop.coder(look, typo, "result = receipt + charge(6)").answer("Charge twice.", run_id="fixed")
    shop.coder("result = df.fare.sum()").answer("Total?", thread="sums", run_id="total")
    shop.coder("result = df.fare.max()").answer("Highest?", thread="sums", run_id="highest")
    shop.coder(look, typo, ModelError("Down.")).run("Charge twice.", run_id="down")
    asking = calls(("counter", {"task": "One and one?"})), calls(("charge", {"amount": 2}))
    shop.clerk(*asking, counted=["2"]).run("Charge me.", thread="desk", run_id="paused")
    shop.untyped("3", "import matplotlib.pyplot as plt\nplt.figure(figsize=(0.5, 0.5)).text(0, 0, 1)\n3").answer(
        "Plot the fares.", run_id="no chart"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Shop(path := Path(folder, "runs.db")))
        with closing(sqlite3.connect(path)) as file:
            sys.stdout.write("\n".join(file.iterdump()) + "\n")
