from dataclasses import dataclass
from decimal import Decimal
from enum import Enum

import pandas as pd
import pytest
from pydantic import BaseModel, computed_field

from codeagent import CodeAgent, CodeRequest, ErrorCode, ModelError, tool
from codeagent.sandbox import default_runtime
from codeagent.store import pause
from codeagent.testing import ScriptedModel


class State(Enum):
    OPEN = "open"


class Price(BaseModel):
    net: Decimal

    @computed_field
    def gross(self) -> Decimal:
        return self.net * 2


@dataclass
class Order:
    price: Price
    state: State


class NoRuntime:
    """The default runtime, but for opening a sandbox."""

    open = open_async = None

    def __getattr__(self, name):
        return getattr(default_runtime(), name)


def coder(store, *scripts, **options):
    replies = [f"```python\n{each}\n```" if isinstance(each, str) else each for each in scripts]
    return CodeAgent(ScriptedModel(replies), store=store, **options)


def test_a_replay_opens_no_sandbox(store, driver):
    frame = pd.DataFrame({"fare": [1.5, 2.5], "day": pd.to_datetime(["2024-01-01", "2024-01-02"])})
    live = driver.run(
        coder(store, "1 / 0", "print('hi')\ndf.tail(1)"), CodeRequest("Last?", fix_iterations=1), symbols={"df": frame}
    )
    again = driver.call(coder(store, runtime=NoRuntime()), "replay", live.run_id, symbols={"df": frame}).unwrap()
    pd.testing.assert_frame_equal(again.value, frame.tail(1))
    assert (again.stdout, again.attempts) == ("hi\n", live.unwrap().attempts)


def test_a_resume_reruns_code_but_no_host_call(store, driver):
    made = []

    def order(tags: set[str]):
        made.append(tags)
        return Order(Price(net="1.25"), State.OPEN)

    options = {"output_type": str, "symbols": {"order": order}}
    look = "import random\nit = order({'a', 'b', 'c'})\nluck = random.random()\nprint(luck, object())"
    first = coder(store, look, ModelError("Down."), **options)
    assert not driver.run(first, "Order.", run_id="r").success
    second = coder(store, "result = f'{it.price.gross} {it.state.name} {luck}'", **options)
    total, state, luck = driver.call(second, "resume", "r").unwrap().value.split()
    assert (total, state, len(made)) == ("2.50", "OPEN", 1)
    assert second.model.requests == first.model.requests[1:]
    assert luck in second.model.requests[0].messages[-1].text


@pytest.mark.parametrize(
    ("look", "said"),
    [
        ("import time\nlog(time.time_ns())", "called log in another way"),
        ("import uuid\noid = str(uuid.uuid4())\nlog(1)", "oid came out differently"),
        ("import time\nprint(time.time_ns())\nlog(1)", "printed something else"),
    ],
)
def test_code_that_runs_differently_on_resume_is_told_to_the_model(store, driver, look, said):
    logged = []
    options = {"output_type": int, "symbols": {"log": lambda moment: logged.append(moment)}}
    coder(store, look, ModelError("Down."), **options).run("Log.", run_id="r")
    agent = coder(store, "result = 1", "result = 2", **options)
    assert driver.call(agent, "resume", "r").unwrap().value == agent.replay("r").unwrap().value == 2
    told = agent.model.requests[-1].messages[-1].text
    assert said in told and f"log({logged[0]}) -> None" in told and len(logged) == 1


@pytest.mark.parametrize("approved", [True, False])
def test_code_that_paused_in_a_host_call_goes_on_from_there(store, driver, approved):
    made = []
    note, pay = tool(lambda: made.append("note"), name="note"), tool(lambda: made.append("pay"), name="pay")
    options = {"tools": [note, pay.with_options(requires_approval=True)], "approver": pause}
    code = "note()\ntry: pay()\nexcept PermissionError: result = 'denied'\nelse: result = 'paid'"
    (waiting,) = driver.run(coder(store, code, **options), "Pay.", run_id="r").error.pending
    (store.approve if approved else store.deny)("r", waiting.step)
    value = driver.call(coder(store, **options), "resume", "r").unwrap().value
    assert (value, made) == (("paid", ["note", "pay"]) if approved else ("denied", ["note"]))


def test_an_id_drawn_before_a_pause_is_never_swapped_for_another(store):
    orders = []
    create = tool(lambda oid: orders.append(oid), name="create", requires_approval=True)
    code = "import uuid\nresult = str(uuid.uuid4())\ncreate(result)"
    (waiting,) = coder(store, code, tools=[create], approver=pause).run("Order.", run_id="r").error.pending
    store.approve("r", waiting.step)
    oid = waiting.effect["arguments"]["oid"]
    agent = coder(store, f"result = {oid!r}\ncreate(result)", tools=[create], approver=pause)
    assert [agent.resume("r").unwrap().value] == orders == [oid]
    assert f"create({oid!r}) -> None" in agent.model.requests[0].messages[-1].text


def test_code_waits_for_approval(store, driver):
    error = driver.run(coder(store, "6 * 7", approve=True, approver=pause), "Answer.", run_id="r").error
    assert [each.asked for each in error.pending] == ["6 * 7"]
    store.approve("r", error.pending[0].step)
    assert driver.call(coder(store, approve=True), "resume", "r").unwrap().value == 42


def test_a_fork_draws_the_same_numbers_and_takes_a_table_as_a_result(store):
    def prices():
        return pd.DataFrame({"price": [1, 2]})

    code = "import random\n[random.random(), int(prices().price.sum())]"
    agent = coder(store, code, symbols={"prices": prices})
    source = agent.run("Sum.")
    luck, _ = source.unwrap().value
    (call,) = (step.step for step in store.steps(source.run_id) if step.kind == "CallTool")
    assert agent.fork(source.run_id, call, result=pd.DataFrame({"price": [10, 20]})).unwrap().value == [luck, 30]
    fork = coder(store, code, symbols={"prices": prices}).fork(source.run_id, 1).unwrap()
    assert fork.value == fork.program.run(prices=prices).value == [luck, 3]


def test_a_code_agent_continues_a_thread(store, driver):
    agent = coder(store, "six * 7", "six * 7 * 2", symbols={"six": 6})
    first, second = (driver.run(agent, text, thread="t") for text in ("Answer?", "Twice that?"))
    *asked, answer, _ = agent.model.requests[1].messages
    assert (tuple(asked), answer.text) == (first.messages[:-1], f"{first.messages[-1].text}\nIt gave:\n42")
    assert list(first.messages[:-1]) == agent.chat_messages("Answer?")
    assert [agent.replay(each.run_id).unwrap().value for each in (first, second)] == [42, 84]


def test_a_private_thread_does_not_show_its_answers(store):
    agent = coder(store, "six * 7007", "six", symbols={"six": 6}, private=True)
    assert [agent.answer(text, thread="t").value for text in ("Answer?", "Again?")] == [42042, 6]
    assert "42042" not in "".join(message.text for message in agent.model.requests[1].messages)


def test_a_number_copied_from_a_threads_earlier_answer_is_not_reusable(store):
    agent = coder(store, "six * 7007", "42042 + six", "six * 7007 + six", symbols={"six": 6}, reusable=True)
    *_, second = (agent.answer(text, thread="t") for text in ("Answer?", "Plus six?"))
    assert second.program.run(six=1).value == 7008


def test_a_run_id_is_not_answered_from_the_record_for_other_data(store):
    table = pd.DataFrame({"n": range(1000)})
    agent = coder(store, "int(df.n.sum())")
    assert agent.answer("Sum.", run_id="r", symbols={"df": table}).value == 499_500
    assert agent.answer("Sum.", run_id="r", symbols={"df": table.copy()}).value == 499_500
    assert agent.run("Sum.", run_id="r", symbols={"df": table.replace(500, 0)}).error.code == ErrorCode.RUN_CONFLICT
