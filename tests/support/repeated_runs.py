"""The agents behind fixtures/format_1_repeats.sql. Run as a script under the first release, it writes that fixture."""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Protocol

from codeagent import ChatAgent, ProxyAgent, tool
from codeagent.store import pause
from codeagent.testing import ScriptedModel, calls


class Counter(Protocol):
    def add(self, count: int) -> int: ...


def payer(store, paid, *replies, asks=False):
    def pay(amount: int) -> int:
        paid.append(amount)
        return amount

    return ChatAgent(ScriptedModel(replies), tools=[tool(pay, requires_approval=asks)], store=store, approver=pause)


def adder(store, *replies):
    return ProxyAgent(Counter, ScriptedModel(replies), stateful=True, store=store).method_agents()["add"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path, twice = Path(folder, "runs.db"), calls(*[("pay", {"amount": 5})] * 2)
        payer(path, [], twice, "Paid.").answer("Pay.", run_id="paid")
        payer(path, [], twice, asks=True).run("Pay.", run_id="paused")
        adder(path, "3").answer({"count": 3}, run_id="added")
        with closing(sqlite3.connect(path)) as file:
            sys.stdout.write("\n".join(file.iterdump()) + "\n")
