"""Runs whose first reply was accepted in journal format 3, and is refused since."""

import json

from pydantic import BaseModel, Field

from codeagent import Cited, CodeAgent, Message, ParsedAgent
from codeagent.core.messages import Pdf
from codeagent.teams import workflow
from codeagent.testing import ScriptedModel
from tests.support.pdfs import reader

BILL = Message.user(Pdf("", "bill.pdf", 1, ("The fee is 12.50 a month.",)))
LOG = "\n".join(
    ["Alarm at gate 1", *(f"Reading {n} was taken at the north gate." for n in range(200)), "Alarm at gate 1"]
)


class Order(BaseModel):
    item: str
    margin: int = Field(exclude=True)


def runs(store):
    """By run id: the agent and its input."""

    def replying(*answers):
        return ScriptedModel([json.dumps({"answer": each}) for each in answers])

    @workflow(store=store)
    def pack(order: Order, run):
        yield from ()
        return order.item

    fees = ({"value": fee, "page": 1, "quote": "The fee is 12.50"} for fee in (1250, 12.5))
    powers = ScriptedModel([f"```python\nresult = {base} ** 35\n```" for base in ("3.0", "3")])
    alarms = reader(1500, lambda text: 1 if "Alarm at" in text else None)
    return {
        "dashed": (ParsedAgent(list[int], replying(["- 5"], [5]), name="dashed", store=store), "Which?"),
        "cited": (ParsedAgent(Cited[float], replying(*fees), name="cited", store=store), BILL),
        "counted": (ParsedAgent(int, alarms, name="counted", store=store), LOG),
        "rounded": (CodeAgent(model=powers, output_type=int, name="rounded", store=store), "3 ** 35?"),
        "hidden": (pack, Order(item="Tea", margin=77)),
    }
