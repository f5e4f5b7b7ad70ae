import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, Field

from codeagent import ConfigurationError, InputError, ModelError, RunPaused, Store
from codeagent.core.events import Intervened, TextDelta
from codeagent.store import pause, tables
from codeagent.teams import Intervention, Interventions, Trigger, interventions
from codeagent.testing import ScriptedModel, calls
from tests.support.model_server import ModelServer, Stall
from tests.support.teams import Visit

ASSIST = Trigger("assist", when=lambda state: state.friction >= 0.65, fallback="Need a hand?")
ESCALATE = Trigger(
    "escalate", lambda state: state.is_stuck, "A person will help.", rationale=lambda s: f"At {s.friction}"
)
CONFIRM = Trigger("confirm", lambda state: True, "Delete it all?")


def test_by_default_nothing_happens_and_no_model_is_asked(driver):
    model = ScriptedModel([])
    assert driver.answer(Interventions([ASSIST], model=model), Visit(0.64)) is None
    assert Interventions([]).answer(Visit(1)) is None and model.requests == []


def test_the_highest_priority_steps_in(driver, monkeypatch):
    with ModelServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        given = driver.answer(Interventions([ASSIST, ESCALATE]).replace(cooldown=1), Visit(0.7, True))
    assert given == Intervention("escalate", "A person will help.", "critical", "At 0.7") and server.requests == []
    humble = Trigger("escalate", lambda state: True, "Hm.", priority="low")
    assert Interventions([humble, ASSIST]).answer(SimpleNamespace(friction=1)).priority == "normal"


def test_a_cooldown_is_for_one_scope_and_yields_to_a_higher_priority(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(interventions, "time", clock)
    agent = Interventions([ASSIST, ESCALATE], cooldown=60)

    def kind(now, *state, scope="ada"):
        clock.now = now
        return getattr(agent.answer(Visit(*state), scope=scope), "kind", None)

    assert [kind(0, 1), kind(1, 1), kind(2, 1, scope="bob")] == ["assist", None, "assist"]
    assert [kind(3, 1, True), kind(62, 1, True), kind(63, 1)] == ["escalate", None, "assist"]


def test_a_store_keeps_cooldowns_for_every_process(driver, store):
    def kind(*state, triggers=(ASSIST, ESCALATE), **options):
        return getattr(driver.answer(Interventions(triggers, store=store), Visit(*state), **options), "kind", None)

    assert [kind(1), kind(1), kind(1, True), kind(1, True), kind(1)] == ["assist", None, "escalate", None, None]
    assert [kind(1, scope="bob"), kind(1, thread="t"), kind(1, triggers=[ASSIST])] == ["assist"] * 3
    with store.database.connect() as connection:
        connection.execute(tables.states.update().values(tickets=tables.states.c.tickets - 60_001))
    with ThreadPoolExecutor(4) as pool:
        assert [each for each in pool.map(kind, [1] * 8) if each] == ["assist"]


def test_the_state_may_name_its_user():
    agent = Interventions([Trigger("nudge", bool, "Hi.")], user=lambda state: state["user"])
    responses = agent.run_many([{"user": each} for each in ("ada", "bob", "ada")], concurrency=1)
    assert [each.content is not None for each in responses] == [True, True, False]


def test_a_long_thread_is_not_summarised_by_the_model():
    model = ScriptedModel(lambda request: "A summary.")
    model.context_window = 2000
    agent = Interventions([ASSIST], model, store=":memory:")
    assert [agent.answer(Visit(), thread="t") for _ in range(50)] == [None] * 50 and model.requests == []


def test_of_many_calls_at_once_one_steps_in():
    agent = Interventions([ASSIST])
    with ThreadPoolExecutor(8) as pool:
        assert sum(each is not None for each in pool.map(agent.answer, [Visit(1)] * 40)) == 1


def test_the_model_words_the_message_and_sees_no_hidden_field(driver):
    class State(BaseModel):
        friction: float
        card: str = Field(exclude=True)

    model, events = ScriptedModel(["Stuck on the form?"]), []
    given = driver.answer(Interventions([ASSIST], model, on_event=events.append), State(friction=0.7, card="4111"))
    assert (given.message, given.by_model) == ("Stuck on the form?", True)
    assert "0.7" in str(model.requests) and "Need a hand?" in str(model.requests) and "4111" not in str(model.requests)
    assert [each.message for each in events if isinstance(each, Intervened | TextDelta)] == [given.message]


@pytest.mark.parametrize("reply", [ModelError("Down."), OSError(), calls(("look", {})), " ", "Far too long. " * 50])
def test_the_fallback_stands_in_for_a_bad_reply(driver, reply):
    given = driver.answer(Interventions([ASSIST], ScriptedModel([reply, "A second try."])), Visit(1))
    assert (given.message, given.by_model) == ("Need a hand?", False)


def test_the_fallback_stands_in_for_a_model_that_ignores_the_deadline(driver, tmp_path):
    released = threading.Event()
    model = ScriptedModel(lambda request: released.wait(30) and "Late.")
    with Store(tmp_path / "runs.db") as store:
        agent = Interventions([ASSIST], model, timeout=0.02, store=store)
        response = driver.run(agent, Visit(1))
        released.set()
        assert response.content.message == "Need a hand?" and agent.replay(response.run_id).content == response.content


def test_a_late_request_is_hung_up():
    with ModelServer(Stall()) as server:
        model = server.model()
        assert Interventions([ASSIST], model, timeout=0.5).answer(Visit(1)).message == "Need a hand?"
        server.wait_for_hangups(len(server.requests))


def test_a_confirmation_is_never_skipped_for_a_cooldown(driver):
    answers = iter([True, False])
    agent = Interventions([CONFIRM], approver=lambda request: next(answers))
    assert [driver.answer(agent, {}).approved for _ in range(2)] == [True, False]
    assert Interventions([CONFIRM]).answer({}).approved is False


def test_a_confirmation_pauses_and_resumes_without_the_state(driver, tmp_path):
    trigger = Trigger("escalate", lambda state: state.is_stuck, "Call a person?", needs_confirmation=True)
    with Store(tmp_path / "runs.db") as store:
        agent = Interventions([trigger], ScriptedModel(["Shall I call Ada?"]), store=store, approver=pause)
        paused = driver.run(agent, Visit(is_stuck=True))
        assert isinstance(paused.error, RunPaused) and "Shall I call Ada?" in paused.error.message
        store.approve(paused.run_id, paused.error.pending[0].step)
        given = driver.call(agent, "resume", paused.run_id).unwrap()
    assert (given.message, given.approved) == ("Shall I call Ada?", True)


def test_a_stored_decision_goes_only_to_its_own_state(tmp_path):
    with Store(tmp_path / "runs.db") as store:
        agent = Interventions([ASSIST], store=store)
        assert agent.answer(Visit(1), run_id="r") == agent.answer(Visit(1), run_id="r")
        assert agent.run(Visit(0), run_id="r").error.code == "RUN_CONFLICT"


def test_a_state_is_validated_and_a_condition_may_be_async():
    async def is_stuck(state):
        return state.is_stuck

    agent = Interventions([Trigger("nudge", is_stuck, "Try this.", rationale=is_stuck)], state_type=Visit)
    assert agent.answer({}) is None and agent.answer({"is_stuck": True}).priority == "low"
    assert agent.answer({"is_stuck": True}, scope="bob").rationale == "True"
    with pytest.raises(InputError, match="friction"):
        agent.answer({"friction": "much"})


@pytest.mark.parametrize(
    "option", [{"kind": "nag"}, {"priority": "top"}, {"fallback": ""}, {"when": True}, {"when": None}]
)
def test_a_bad_trigger(option):
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        Trigger(**{"kind": "assist", "when": bool, "fallback": "Hi."} | option)
