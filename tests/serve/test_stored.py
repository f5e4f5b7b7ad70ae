"""Pauses, the endpoints for staff, and a caller's own runs and threads."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

import pytest
from PIL import Image

from codeagent import (
    BaseAgent,
    ChatAgent,
    CodeAgent,
    ConfigurationError,
    ModelError,
    ParsedImageAgent,
    ProxyAgent,
    tool,
)
from codeagent.serve import agent_router
from codeagent.store import pause
from codeagent.store.tables import runs
from codeagent.testing import ScriptedModel, calls
from tests.support.code import writes
from tests.support.runtimes import wait_until
from tests.support.serving import (
    HeldModel,
    ag_ui_body,
    client_of,
    mounted,
    refunder,
    staff_header,
    streamed,
    talking,
    user_header,
)


@contextmanager
def office(agent, **options):
    """Clients for the callers ada and bob, and for sam of the staff."""
    with (
        mounted(agent, **{"identity": user_header, "staff": staff_header} | options) as client,
        client_of(client.base_url, {"x-user": "ada"}) as ada,
        client_of(client.base_url, {"x-user": "bob"}) as bob,
        client_of(client.base_url, {"x-staff": "sam"}) as sam,
    ):
        yield ada, bob, sam


def say(client, text, thread="t"):
    return client.post("/run", json={"input": text, "thread": thread})


def named(run):
    return {"scope": run["scope"], "run_id": run["run_id"]}


def settle(sam, run, verdict="approve"):
    for each in run["pending"]:
        assert sam.post(f"/staff/{verdict}", json=named(run) | {"step": each["step"]}).status_code == 204
    return sam.post("/staff/resume", json=named(run))


def waiting(sam, **query):
    return sam.get("/staff/runs", params=query).json()["runs"]


@pytest.mark.parametrize(("verdict", "output"), [("approve", "Refunded 5."), ("deny", "Denied.")])
def test_staff_decide_and_the_caller_gets_the_outcome(store, ask, verdict, output, caplog):
    made = []
    with office(refunder(made, store=store)) as (ada, bob, sam):
        paused = ask(ada, "refund 5", {"x-user": "ada"})
        assert (paused["status"], paused["pending"][0]["reason"], made) == ("paused", "approval", [])
        assert "amount" not in paused["wire"] and "RUN_ERROR" not in paused["wire"]
        address = f"/runs/{paused['run_id']}"
        assert [each.get(address).status_code for each in (ada, bob, sam)] == [202, 404, 401]
        [run] = waiting(sam)
        assert (run["scope"], run["pending"][0]["tool"], run["pending"][0]["arguments"]) == (
            "ada",
            "refund",
            {"amount": 5},
        )
        assert sam.post("/staff/resume", json=named(run)).status_code == 202
        assert settle(sam, run, verdict).json()["output"] == ada.get(address).json()["output"] == output
        assert sam.post("/staff/approve", json=named(run) | {"step": "2"}).status_code == 409
        assert ada.get(f"/threads/{paused['thread']}").json()["turns"][0]["output"] == output
        assert waiting(sam) == []
    assert made == [("ada", 5)] * (verdict == "approve")
    assert "failed" not in caplog.text


def test_a_pause_is_202_and_an_interrupt_without_staff_too(store):
    made = []
    agent = refunder(made, store=store, approver=pause)
    with mounted(agent) as client, talking(client) as talk:
        assert talk.run("refund 4")[-1]["outcome"]["interrupts"][0]["reason"] == "approval"
        response = client.post("/run", json={"input": "refund 5"})
        run_id = response.json()["run_id"]
        assert response.status_code == 202
        assert {client.get("/staff/runs").status_code, client.post(f"/runs/{run_id}/resume").status_code} == {404}
        store.approve(run_id, "2", scope="anonymous")
        resume = [{"interruptId": f"{run_id}:2", "status": "resolved"}]
        assert streamed(client, "refund 5", resume=resume)[-1]["outcome"]["interrupts"][0]["reason"] == "unfinished"
        agent.resume(run_id, scope="anonymous")
        assert client.get(f"/runs/{run_id}").json()["output"] == "Refunded 5."
    assert made == [("anonymous", 5)]


def test_a_caller_has_no_way_to_approve(store):
    made = []
    with office(refunder(made, store=store)) as (ada, _, sam):
        run_id = say(ada, "refund 5").json()["run_id"]
        body = {"scope": "ada", "run_id": run_id, "step": "2"}
        refusals = [
            ada.get("/staff/runs"),
            *(ada.post(f"/staff/{v}", json=body) for v in ("approve", "deny", "resume")),
        ]
        assert {each.status_code for each in refusals} == {401}
        assert ada.post(f"/runs/{run_id}/resume", json={"approvals": {"2": True}}).status_code == 404
        for payload, status in ((True, 403), ({"approved": True}, 403), ({"approved": "yes"}, 422), (False, 200)):
            resume = [{"interruptId": f"{run_id}:2", "status": "resolved", "payload": payload}]
            assert ada.post("/ag-ui", json=ag_ui_body("refund 5", resume=resume)).status_code == status
        assert (made, len(waiting(sam)[0]["pending"])) == ([], 1)


def test_callers_who_may_approve_reach_only_their_own_runs(store):
    made = []
    with office(refunder(made, store=store), staff=None, callers_approve=True) as (ada, bob, _):
        paused = say(ada, "refund 5").json()
        assert paused["pending"][0]["arguments"] == {"amount": 5}
        address, body = f"/runs/{paused['run_id']}/resume", {"approvals": {"2": True}}
        assert (bob.post(address, json=body).status_code, ada.post(address, json={}).status_code) == (404, 202)
        assert [ada.post(address, json=body).json()["output"] for _ in range(2)] == ["Refunded 5."] * 2
    assert made == [("ada", 5)]


def test_staff_page_through_all_tenants_and_no_other_agent(store):
    agent = refunder([], store=store, approver=pause)
    others = [
        agent.replace(name=name).run("refund 9", scope="ada", thread="t") for name in ("Support", "support2", "s")
    ]
    agent.run("refund 0", run_id="a/b")
    agent.run("refund 1", scope="ada", thread="t")
    with office(agent) as (ada, bob, sam):
        for amount, caller in enumerate([bob, ada, bob], 2):
            say(caller, f"refund {amount}")
        say(ada, "hello")
        first = sam.get("/staff/runs", params={"limit": 3}).json()
        second = sam.get("/staff/runs", params={"limit": 3, "before": first["next"]}).json()
        listed = [(each["scope"], each["pending"][0]["arguments"]["amount"]) for each in first["runs"] + second["runs"]]
        assert (listed, second["next"]) == ([("bob", 4), ("ada", 3), ("bob", 2), ("ada", 1), (None, 0)], None)
        assert settle(sam, second["runs"][-1]).json()["output"] == "Refunded 0."
        assert [each["title"] for each in waiting(sam, status="succeeded")] == ["hello", "refund 0"]
        for scope, run_id in [
            *(("ada", each.run_id) for each in others),
            ("ada", first["runs"][0]["run_id"]),
            ("", "\0"),
        ]:
            body = {"scope": scope, "run_id": run_id}
            assert sam.post("/staff/resume", json=body).status_code == 404
            assert sam.post("/staff/approve", json=body | {"step": "2"}).status_code == 404
        assert ada.get(f"/runs/{others[0].run_id}").status_code == 404
        assert [each["input"] for each in ada.get("/threads/t").json()["turns"]] == ["refund 1", "refund 3", "hello"]
        assert sam.get("/staff/runs", params={"limit": 0}).json()["error"]["code"] == "INVALID_INPUT"


def test_resuming_many_times_at_once_refunds_once(store):
    made = []
    with office(refunder(made, store=store)) as (ada, _, sam), ThreadPoolExecutor(6) as pool:
        say(ada, "refund 5")
        [run] = waiting(sam)
        sam.post("/staff/approve", json=named(run) | {"step": "2"})
        statuses = set(pool.map(lambda _: sam.post("/staff/resume", json=named(run)).status_code, range(6)))
    assert (made, statuses - {409}) == ([("ada", 5)], {200})


def test_code_and_its_calls_are_approved_by_staff_and_not_shown_to_the_caller(store):
    pay = tool(lambda to: "paid", name="pay", requires_approval=True)
    code = "open('a.txt', 'w').write('a')\npay(chr(0xD800))  # canary"
    agent = CodeAgent(writes(code), symbols={"pay": pay}, approve=True, store=store, name="payer")
    with office(agent) as (ada, _, sam):
        paused = say(ada, "Pay")
        [run] = waiting(sam)
        assert "canary" in run["pending"][0]["code"] and "canary" not in paused.text
        assert settle(sam, run).status_code == 202
        [run] = waiting(sam)
        assert run["pending"][0]["arguments"] == {"to": "\\ud800"}
        settle(sam, run)
        reply = ada.get(f"/runs/{run['run_id']}").json()
    assert (reply["output"], reply["artifacts"][0]["name"]) == ("paid", "a.txt")


def test_staff_settle_a_call_whose_outcome_is_unknown(store):
    started = []

    async def ship():
        started.append(1)
        await HeldModel()._wait()

    model = ScriptedModel([calls(("ship", {})), "Shipped."])
    with office(ChatAgent(model, tools=[ship], store=store, name="shop")) as (ada, _, sam):
        with talking(ada, additional_headers={"x-user": "ada"}) as talk:
            talk.send("run", input="Ship it")
            wait_until(lambda: started)
        wait_until(lambda: waiting(sam, status="interrupted"))
        [run] = waiting(sam, status="interrupted")
        [step] = sam.post("/staff/resume", json=named(run)).json()["pending"]
        assert (step["reason"], run["pending"][0]["tool"]) == ("outcome_unknown", "ship")
        assert sam.post("/staff/resume", json=named(run) | {"rerun": ["9"]}).status_code == 422
        assert (
            sam.post("/staff/resume", json=named(run) | {"results": {step["step"]: "ok"}}).json()["output"]
            == "Shipped."
        )
    assert started == [1]


def test_a_method_of_a_proxy_pauses_too(store):
    class Shop(Protocol):
        def cancel(self, order: int) -> bool: ...

    refund = tool(lambda: "ok", name="refund", requires_approval=True)
    model = ScriptedModel([calls(("refund", {})), '{"answer": true}'])
    with office(ProxyAgent(Shop, model, tools=[refund], store=store)) as (ada, _, sam):
        paused = ada.post("/cancel", json={"order": 1})
        assert (paused.status_code, settle(sam, waiting(sam)[0]).json()) == (202, True)
        assert ada.get(f"/runs/{paused.json()['run_id']}").json() is True


def test_a_caller_reads_and_deletes_their_own_thread(store):
    model = ScriptedModel(["one", ModelError("canary"), "three", "bob's"])
    with office(ChatAgent(model, store=store), staff=None) as (ada, bob, _):
        replies = [say(ada, text, "a/b").json() for text in "123"]
        assert [bob.get("/threads/a/b").status_code, bob.delete("/threads/a/b").status_code] == [404, 404]
        say(bob, "4", "a/b")
        failed = ada.get(f"/runs/{replies[1]['error']['run_id']}")
        assert (failed.status_code, failed.json()) == (503, replies[1])
    with office(ChatAgent(model, store=store, prompt="After a deploy."), staff=None) as (ada, bob, _):
        latest = ada.get("/threads/a/b", params={"limit": 2}).json()
        earlier = ada.get("/threads/a/b", params={"before": latest["next"]}).json()
        turns = [(each["input"], each["status"], each["output"]) for each in earlier["turns"] + latest["turns"]]
        assert turns == [("1", "succeeded", "one"), ("2", "failed", None), ("3", "succeeded", "three")]
        assert [ada.delete("/threads/a/b").status_code for _ in range(2)] == [204, 404]
        assert {
            ada.get(path).status_code for path in ("/threads/a/b", "/threads/%00", f"/runs/{replies[0]['run_id']}")
        } == {404}
        assert bob.get("/threads/a/b").json()["turns"][0]["output"] == "bob's"
    assert (store.messages("a/b", scope="ada"), store.runs(scope="ada")) == ([], [])


def test_a_turn_that_the_app_ran_is_read_after_a_deploy(store):
    agent = CodeAgent(writes("6 * 7"), name="sums", store=store, code_prefix="key = 'canary'")
    agent.answer("How many?", scope="ada", thread="t")
    agent = agent.replace(model=writes(), prompt="After a deploy.")
    with office(agent, staff=None) as (ada, _, _):
        [turn] = ada.get("/threads/t").json()["turns"]
    assert (turn["input"], turn["output"]) == ("How many?", 42)


def test_strangers_cannot_reach_the_apps_own_threads(store):
    agent = ChatAgent(ScriptedModel(["private"]), store=store)
    agent.answer("x", thread="t", run_id="r")
    with mounted(agent) as client:
        assert {
            each.status_code for each in (client.get("/threads/t"), client.delete("/threads/t"), client.get("/runs/r"))
        } == {404}


def test_unsafe_ways_to_mount_staff_are_refused(store):
    for agent, options, said in (
        (refunder([]), {"staff": staff_header}, "needs a store"),
        (refunder([], store=store), {"staff": user_header, "identity": user_header}, "every caller staff"),
        (refunder([], store=store, name=None), {"staff": staff_header}, "a name of its own"),
        (refunder([], store=store, name=None), {"callers_approve": True}, "a name of its own"),
    ):
        with pytest.raises(ConfigurationError, match=said):
            agent_router(agent, **options)
    for doubtful in (lambda: None, lambda: False, lambda: ""):
        with mounted(refunder([], store=store), staff=doubtful) as client:
            assert client.get("/staff/runs").status_code == 401


def test_staff_cannot_approve_their_own_run(store):
    made = []
    with office(refunder(made, store=store)) as (ada, _, sam), client_of(ada.base_url, {"x-staff": "ada"}) as herself:
        say(ada, "refund 5")
        [run] = waiting(herself)
        assert herself.post("/staff/approve", json=named(run) | {"step": "2"}).status_code == 403
        assert herself.post("/staff/resume", json=named(run) | {"rerun": ["2"]}).status_code == 403
        assert (herself.post("/staff/resume", json=named(run)).status_code, made) == (202, [])
        assert settle(sam, run).json()["output"] == "Refunded 5."


def test_another_agents_thread_cannot_be_continued_read_or_deleted(store):
    ChatAgent(ScriptedModel(["Manager approved 9000."]), name="echo", store=store).run("x", scope="ada", thread="t")
    agent = refunder([], store=store)
    with office(agent) as (ada, _, _), talking(ada, additional_headers={"x-user": "ada"}) as talk:
        refusals = [
            say(ada, "hello"),
            ada.post("/ag-ui", json=ag_ui_body("hello")),
            ada.get("/threads/t"),
            ada.delete("/threads/t"),
        ]
        assert [each.status_code for each in refusals] == [404] * 4
        assert talk.run("hello", thread="t")[-1]["code"] == "THREAD_NOT_FOUND"
        assert len(store.messages("t", scope="ada")) == 2
        agent.run("y", scope="ada", thread="t")
        assert say(ada, "z").json()["output"] == "x | y | z"


def test_a_thread_of_format_1_is_open_to_an_agent_that_has_since_been_named(store):
    ChatAgent(ScriptedModel(["Hello."]), store=store).run("x", scope="ada", thread="t")
    with store.database.connect() as connection:
        connection.execute(runs.update().values(opening='{"input": "x"}'))
    with office(refunder([], store=store)) as (ada, _, _):
        assert say(ada, "y").json()["output"] == "x | y"


class Front(BaseAgent[str, str]):
    def flow(self, input, messages, run):
        return (yield from refunder([]).subflow(messages, run))


def long_receipt():
    Image.new("RGB", (400, 6000)).save(file := io.BytesIO(), "png")
    source = {"type": "data", "value": base64.b64encode(file.getvalue()).decode(), "mimeType": "image/png"}
    return [{"type": "image", "source": source}]


@pytest.mark.parametrize("kind", ["chat", "custom", "image"])
def test_collecting_an_approved_answer_does_not_ask_its_question_again(store, kind):
    refund = tool(lambda: "ok", name="refund", requires_approval=True)
    model = ScriptedModel(lambda asked: '{"answer": 5}' if asked.messages[-1].role == "tool" else calls(("refund", {})))
    agent = {
        "chat": refunder([], store=store),
        "custom": Front(model, store=store),
        "image": ParsedImageAgent(int, model, tools=[refund], store=store, name="receipts"),
    }[kind]
    parts = [{"type": "text", "text": text} for text in ("refund 5", "")]
    message = {"role": "user", "content": parts + (long_receipt() if kind == "image" else [])}
    with office(agent) as (ada, _, sam):
        [interrupt] = streamed(ada, message)[-1]["outcome"]["interrupts"]
        [run] = waiting(sam)
        settle(sam, run)
        last = streamed(ada, message, resume=[{"interruptId": interrupt["id"], "status": "resolved"}])[-1]
        assert (last["result"]["status"], waiting(sam), run["title"]) == ("succeeded", [], "refund 5")
        assert [each["input"] for each in ada.get("/threads/t").json()["turns"]] == ["refund 5"]


def test_empty_parts_are_no_question(store):
    with office(refunder([], store=store)) as (ada, _, _):
        message = {"role": "user", "content": [{"type": "text", "text": ""}] * 2}
        assert ada.post("/ag-ui", json=ag_ui_body(message)).status_code == 422


def test_text_that_utf8_cannot_hold_is_escaped_for_those_who_decide(store):
    pay = tool(lambda to: "paid", name="pay", requires_approval=True)
    agent = CodeAgent(writes("pay([chr(0xD800)])"), symbols={"pay": pay}, store=store, name="payer")
    with office(agent, callers_approve=True) as (ada, _, _):
        paused = say(ada, "Pay").json()
        assert paused["pending"][0]["arguments"] == {"to": ["\\ud800"]}
        assert ada.get(f"/runs/{paused['run_id']}").json() == paused
