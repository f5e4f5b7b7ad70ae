"""The workflow behind fixtures/format_3_workflows.sql. Run as a script under a release, it writes that fixture."""

import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

from codeagent import ChatAgent, ModelError, Store, ToolError
from codeagent.store import pause
from codeagent.teams import AskApproval, Parallel, Plan, Run, Task, now, step, wait, workflow
from codeagent.testing import ScriptedModel

DUE = datetime(2100, 1, 1, tzinfo=UTC)


class Order(BaseModel):
    item: str
    price: Decimal


class Till:
    """Not data, so only a digest of it is stored."""


def shipping(store, made, *replies):
    """`made` lists the functions that really ran, and `replies` are the writer's."""

    @step
    def charge(order: Order, till: Till) -> Order:
        made.append("charge")
        return Order(item=order.item, price=order.price * 2)

    @step
    def insure():
        made.append("insure")
        raise ToolError("Declined.")

    def weigh(order: Order) -> int:
        made.append("weigh")
        return 3

    def insured():
        with suppress(ToolError):
            yield from insure()

    writer = ChatAgent(ScriptedModel(replies), name="writer")
    papers = Plan([Task("weight", weigh), Task("label", writer, after="weight")])

    @workflow(store=store, approver=pause)
    def ship(order: Order, run: Run):
        began = yield from now()
        charged, _ = yield from Parallel([charge(order, Till()), insured()])
        written = yield from papers.subflow(charged, run)
        if order.item == "wine":
            yield from Parallel([AskApproval("ship", {"item": order.item}), wait(DUE)])
        return charged.price, written, began

    return ship


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Store(path := Path(folder, "runs.db")) as store:
        agent = shipping(store, [], "Tea, 3 kg", "Wine, 3 kg", ModelError("Down."))
        for run_id, item in {"done": "tea", "paused": "wine", "failed": "rice"}.items():
            agent.run(Order(item=item, price=Decimal("1.10")), run_id=run_id)
        with closing(sqlite3.connect(path)) as file:
            sys.stdout.write("\n".join(file.iterdump()) + "\n")
