"""Workflows and plans over HTTP."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import pandas as pd
import pytest
from pydantic import AfterValidator, BaseModel, Field, RootModel, SerializeAsAny, computed_field, field_serializer

from codeagent import CodeResult, ConfigurationError, ParsedAgent, ParsedResponse, Store
from codeagent.agents.code.attempts import CodeStatus
from codeagent.serve import agent_router
from codeagent.teams import AskApproval, Flow, Plan, Run, Task, Team, step, wait, workflow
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


class Basket(BaseModel):
    first: Order


class Open(BaseModel, extra="allow"):
    held: object = Field(None, repr=False)
    owner: object = Field(None, exclude=True)


class Masked(BaseModel):
    held: object

    @field_serializer("held")
    def masked(self, held):
        return "****"


class Whole(BaseModel):
    named: CostedOrder
    opened: SerializeAsAny[Order]
    read: Order

    @computed_field
    def cost(self) -> int:
        return self.read.cost


class Pair(BaseModel):
    both: tuple[Order, object]


def after(agent, then, annotation=object):
    def pass_on(text, run) -> Flow[annotation]:
        return then((yield from agent.subflow(text, run)))

    return workflow(pass_on)


def owned(results):
    record = Open(held=results["a"])
    record.owner = record
    return record


def whole_order(text) -> CostedOrder:
    return COSTED


@workflow
def stepping(text, run):
    return (yield from step(order)(text))


PLANNED, ALL = Plan([Task("a", order)]), SENT | {"cost": 77}
ENRICHED = Annotated[Order, AfterValidator(lambda each: COSTED)]
PASSED_ON = {
    "merged": (after(PLANNED, lambda each: {**each, "n": 1}), {"a": SENT, "n": 1}),
    "values": (after(PLANNED, dict.values), [SENT]),
    "items": (after(PLANNED, dict.items), [["a", SENT]]),
    "generated": (after(PLANNED, lambda each: (one for one in each.values())), [SENT]),
    "namespace": (after(PLANNED, lambda each: SimpleNamespace(**each)), {"a": SENT}),
    "extra": (after(PLANNED, lambda each: Open(**each)), {"held": None, "a": SENT}),
    "cyclic": (after(PLANNED, owned), {"held": SENT}),
    "root": (after(PLANNED, RootModel[dict]), {"a": SENT}),
    "dataclass in a model": (after(PLANNED, lambda each: Open(held=Parcel(each["a"]))), {"held": {"order": SENT}}),
    "masked": (after(PLANNED, lambda each: Masked(held=each)), {"held": "****"}),
    "item": (after(giving(list[Order], [COSTED]), lambda each: each[0]), SENT),
    "field": (after(giving(Basket, Basket(first=COSTED)), lambda each: each.first), SENT),
    "iterator": (after(after(PLANNED, lambda _: iter([COSTED.model_copy()]), Iterator[Order]), lambda x: x), [SENT]),
    "step": (stepping, SENT),
    "validator": (after(ParsedAgent(ENRICHED, ScriptedModel(lambda _: json.dumps(SENT))), lambda x: [x]), [SENT]),
    "beside a result": (giving(Pair, Pair(both=(COSTED, READ))), {"both": [SENT, 3]}),
    "a colleague's class": (Team([giving(Order, COSTED), giving(CostedOrder, COSTED)]), SENT),
    "narrowed later": (
        Plan(giving(list, [Task("a", after(giving(CostedOrder, COSTED), lambda x: x, Order))])),
        {"a": SENT},
    ),
    "named later": (
        after(Plan([Task("a", order), Task("b", giving(CostedOrder, COSTED), ["a"])]), lambda x: x["a"]),
        SENT,
    ),
    "read by the workflow": (after(PLANNED, lambda each: each["a"].cost), 77),
    "named by the workflow": (after(PLANNED, lambda each: each["a"], CostedOrder), ALL),
    "named by a task": (Plan([Task("a", order), Task("b", whole_order)]), {"a": SENT, "b": ALL}),
    "named by a model": (
        after(PLANNED, lambda each: Whole(named=each["a"], opened=each["a"], read=each["a"])),
        {"named": ALL, "opened": ALL, "read": SENT, "cost": 77},
    ),
}


@pytest.mark.parametrize(("agent", "output"), PASSED_ON.values(), ids=PASSED_ON.keys())
def test_a_record_keeps_its_declaration_wherever_it_is_put(agent, output):
    with mounted(agent) as client:
        assert client.post("/run", json={"input": "a"}).json()["output"] == output


def test_a_resumed_or_replayed_run_sends_the_same_and_python_gets_the_whole_record():
    @workflow(store=Store(":memory:"))
    def approved(text, run):
        results = yield from Plan([Task("a", giving(Order, COSTED))]).subflow(text, run)
        yield from AskApproval("send")
        return results["a"]

    with mounted(approved, callers_approve=True) as client:
        paused = client.post("/run", json={"input": "a"}).json()
        approvals = {each["step"]: True for each in paused["pending"]}
        assert client.post(f"/runs/{paused['run_id']}/resume", json={"approvals": approvals}).json()["output"] == SENT
        paused = client.post("/run", json={"input": "a"}).json()
        assert approved.resume(paused["run_id"], scope="anonymous", approver=lambda _: True).unwrap() is COSTED
        assert client.get(f"/runs/{paused['run_id']}").json()["output"] == SENT
