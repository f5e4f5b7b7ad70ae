import json

from codeagent import Store
from codeagent.store import pause
from codeagent.teams import Interventions, Trigger
from tests.support.serving import mounted, streamed
from tests.support.teams import EVERY_KIND


def custom(events):
    return [(each["name"], each["value"]) for each in events if each["type"] == "CUSTOM"]


def text_in(events):
    return "".join(each["delta"] for each in events if each["type"] == "TEXT_MESSAGE_CONTENT")


def events_of(kind, input=None, **policy):
    make, usual, _ = EVERY_KIND[kind]
    with mounted(make(), **policy) as client:
        return streamed(client, input or usual)


def test_a_teams_members_are_named_only_if_tools_are_shown():
    hidden, shown = events_of("handoff"), custom(events_of("handoff", show=["tools"]))
    assert (custom(hidden), text_in(hidden)) == ([], "Done.")
    assert ("handoff", {"source": "first", "target": "second"}) in shown
    assert shown[-1] == ("activity", {"agent": "second", "state": "done"})


def test_thoughts_are_drafts():
    assert custom(events_of("tree")) == []
    assert [each["score"] for _, each in custom(events_of("tree", show=["drafts"])) if each["status"] == "solved"] == [
        1
    ]


def test_an_intervention_is_an_event_and_a_message():
    events = events_of("interventions", json.dumps({"is_stuck": True}))
    given = {"kind": "assist", "message": "Stuck?", "priority": "normal", "approved": None}
    assert (custom(events), text_in(events)) == ([("intervention", given)], "Stuck?")
    assert [each["type"] for each in events_of("interventions", "{}")] == ["RUN_STARTED", "RUN_FINISHED"]


def test_one_visitors_cooldown_silences_no_other():
    with mounted(Interventions([Trigger("assist", bool, "Stuck?")])) as client:
        told = [text_in(streamed(client, '{"page": 1}', threadId=each)) for each in ("ada", "bob", "ada")]
        posted = [client.post("/run", json={"input": {"page": 1}}).json()["output"] for _ in range(2)]
    assert told == ["Stuck?", "Stuck?", ""] and all(posted)


def test_a_confirmation_is_an_interrupt(tmp_path):
    with Store(tmp_path / "runs.db") as store:
        agent = Interventions(
            [Trigger("confirm", lambda state: state["all"], "Sure?")], name="guard", store=store, approver=pause
        )
        with mounted(agent, callers_approve=True) as client:
            (interrupt,) = streamed(client, '{"all": true}')[-1]["outcome"]["interrupts"]
            assert interrupt["metadata"]["arguments"]["message"] == "Sure?"
            answer = {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}
            events = streamed(client, '{"all": true}', resume=[answer])
    assert events[-1]["result"]["output"]["approved"] is True
    assert [name for name, _ in custom(events)] == ["intervention"] and text_in(events) == "Sure?"
