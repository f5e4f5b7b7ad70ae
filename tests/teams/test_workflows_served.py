"""Workflows and plans over HTTP."""

import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
from pydantic import BaseModel, Field, field_serializer

from codeagent import CodeResult, ConfigurationError, ParsedAgent, ParsedResponse, Store
from codeagent.agents.code.attempts import CodeStatus
from codeagent.serve import agent_router
from codeagent.teams import AskApproval, Flow, Plan, Run, Task, Team, wait, workflow
from codeagent.testing import ScriptedModel
from tests.support.serving import ag_ui_body, mounted, streamed
from tests.support.workflows import located, shouter


class Order(BaseModel):
    item: str
    count: int


def test_a_typed_workflow_pauses_for_an_approval_and_a_wait(monkeypatch):
    @workflow(store=Store(":memory:"))
    def double(order: Order, run: Run) -> Flow[Order]:
        if (yield from AskApproval("double")):
            yield from wait(3600)
        return Order(item=order.item, count=2 * order.count)

    with mounted(double, callers_approve=True) as client:
        assert client.post("/run", json={"input": {"item": "tea"}}).status_code == 422
        assert client.post("/ag-ui", json=ag_ui_body("tea")).status_code == 422
        assert streamed(client, '{"item": "tea", "count": 1}')[-1]["outcome"]["type"] == "interrupt"
        reply = client.get("/openapi.json").json()["components"]["schemas"]["doubleReply"]
        assert reply["properties"]["output"]["$ref"].endswith("/Order")

        paused = client.post("/run", json={"input": {"item": "tea", "count": 2}}).json()
        resume = f"/runs/{paused['run_id']}/resume"
        (waiting,) = client.post(resume, json={"approvals": {"1": True}}).json()["pending"]
        assert waiting["reason"] == "wait" and waiting["until"].endswith("+00:00")
        later = time.time() + 3600
        monkeypatch.setattr(time, "time", lambda: later)
        assert client.post(resume, json={}).json()["output"] == {"item": "tea", "count": 4}


def test_a_text_workflow_gets_text():
    with mounted(located) as client:
        assert client.post("/run", json={"input": "a"}).json()["output"][0] == "A"
        assert streamed(client, "b")[-1]["result"]["output"][0] == "B"


def test_a_client_gets_answers_without_drafts_and_may_follow_the_tasks():
    counter = ParsedAgent(int, ScriptedModel(lambda _: "<think>hunter2</think>3"))

    @workflow
    def count(text: str, run: Run) -> Flow[ParsedResponse[int]]:
        return (yield from counter.subflow(text, run))

    with mounted(count) as client:
        assert client.post("/run", json={"input": "a"}).json()["output"] == 3
        assert "repairs" not in client.get("/openapi.json").text
    with mounted(Plan([Task("n", counter), Task("b", shouter, ["n"])]), show=["tools"]) as client:
        events = streamed(client, "x")
    assert events[-1]["result"]["output"] == {"n": 3, "b": "RESULT OF N:\n3"}
    assert {"task": "b", "status": "completed"} in [each["value"] for each in events if each.get("name") == "task"]


def test_an_input_that_names_a_file_cannot_be_served():
    @workflow
    def read(path: Path, run: Run):
        yield from ()

    with pytest.raises(ConfigurationError, match="read cannot be served: it takes a path"):
        agent_router(read)


class CostedOrder(Order):
    cost: int = 77


@dataclass(frozen=True, slots=True)
class Parcel:
    order: Order


@dataclass(frozen=True)
class RoutedParcel(Parcel):
    depot: str = "north"


@dataclass
class Tally:
    counts: Counter[str]

    def to_dict(self):
        return dict(self.counts.most_common(1))


class Payment(BaseModel):
    held: object = Field(serialization_alias="Held")
    card: str = Field("1234", serialization_alias="Card")

    @field_serializer("card")
    def masked(self, card):
        return "****"


class Audited(BaseModel):
    held: object = Field(repr=False)


READ = ParsedAgent(int, ScriptedModel(["3"])).answer("x")
COSTED, SENT = CostedOrder(item="tea", count=1), {"item": "tea", "count": 1}


def giving(annotation, value):
    def give(text, run) -> Flow[annotation]:
        yield from ()
        return value

    return workflow(give)


def order(text) -> Order:
    return COSTED


@pytest.mark.parametrize(
    ("agent", "output"),
    [
        (giving(Order, COSTED), SENT),
        (giving(dict[str, list[Order | None]], {"a": [COSTED, None]}), {"a": [SENT, None]}),
        (giving(Parcel, RoutedParcel(COSTED)), {"order": SENT}),
        (giving(tuple[Order, pd.DataFrame], (COSTED, pd.DataFrame({"n": [1]}))), [SENT, [{"n": 1}]]),
        (giving(Order | CostedOrder, COSTED), SENT | {"cost": 77}),
        (giving(BaseModel, COSTED), SENT | {"cost": 77}),
        (Plan([Task("a", giving(Order, COSTED)), Task("b", order)]), {"a": SENT, "b": SENT}),
        (giving(Tally, Tally(Counter("aab"))), {"a": 2}),
        (giving(Payment, Payment(held=READ)), {"Held": 3, "Card": "****"}),
        (giving(Audited, Audited(held=READ)), {}),
        (giving(object, Parcel(CodeResult(CodeStatus.FAILURE, "", (), written="x = 1"))), {"order": None}),
        (Team([giving(Order, COSTED), shouter]), SENT),
    ],
)
def test_a_client_gets_only_the_fields_of_the_declared_class(agent, output):
    with mounted(agent) as client:
        assert client.post("/run", json={"input": "a"}).json()["output"] == output
