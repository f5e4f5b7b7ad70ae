"""A stateful proxy whose state is in the store."""

import json
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa

from codeagent import (
    ChatAgent,
    ConfigurationError,
    ErrorCode,
    LimitExceeded,
    Limits,
    ModelError,
    NoAnswer,
    StoreError,
    tool,
)
from codeagent.store import pause, tables
from codeagent.testing import ScriptedModel, calls
from tests.support.proxies import answer
from tests.support.stock import simulate, stock


@contextmanager
def process(mode, url):
    command, pipe = [sys.executable, "-m", "tests.support.stock", mode, url], subprocess.PIPE
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def post(port, method, user="ann", **arguments):
    headers = {"content-type": "application/json", "x-user": user}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{method}", json.dumps(arguments).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
        return json.load(reply)


def test_workers_take_turns_and_the_state_outlives_them(store, store_url):
    with process("serve", store_url) as one, process("serve", store_url) as other:
        ports = [int(each.stdout.readline()) for each in (one, other)]
        assert (post(ports[0], "receive", count=15), post(ports[1], "receive", "bob", count=2)) == (15, 2)
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda port: post(port, "take"), ports * 10))
    assert sorted(found) == [0] * 5 + list(range(1, 16))
    restarted = stock(store)
    assert [restarted.state(scope=user).create().take() for user in ("ann", "bob", "bob", "cat")] == [0, 2, 1, 0]


def test_a_slow_call_keeps_its_turn_and_a_dead_one_loses_it(store, store_url):
    state = stock(store).state()
    state.create().receive(1)
    with process("stall", store_url) as slow:
        assert slow.stdout.readline() == "asked\n"
        with pytest.raises(LimitExceeded):  # This is longer than the lease.
            state.method_agents()["take"].answer({}, limits=Limits(seconds=1.5))
    assert [state.create().take() for _ in range(2)] == [1, 0]


def test_a_call_that_lost_its_turn_does_not_count(store):
    def overtaken(request):
        with store.database.connect() as connection:
            connection.execute(tables.state_calls.update().values(lease_until=None))
        with ThreadPoolExecutor(1) as pool, type(store)(str(store.database.url.render_as_string(False))) as other:
            assert pool.submit(stock(other).state().create().take).result() == 1
        return simulate(request)

    stock(store).state().create().receive(1)
    with pytest.raises(StoreError, match="does not count"):
        stock(store, overtaken).state().create().take()
    assert stock(store).state().create().receive(3) == 3


def test_only_objects_of_a_named_state_share_it(store, driver):
    agent = stock(store)
    apart = [agent.create(), agent.create(), agent.state("a").create(), agent.state("b").create()]
    apart += [agent.state("a", scope="acme").create(), stock(store, name="Other").state("a").create()]
    assert [each.receive(2) for each in apart] == [2] * 6
    take = stock(store).state("a").method_agents()["take"]
    assert [driver.answer(take, {}), driver.answer(take, {}), driver.answer(take, {}, scope="acme")] == [2, 1, 2]
    with pytest.raises(ConfigurationError, match="cannot use a state in the scope 'acme'"):
        agent.state("a", scope="acme").method_agents()["take"].answer({}, scope="rival")
    with pytest.raises(ConfigurationError, match="no state to share"):
        stock(None).state()
    assert store.threads() == []


def test_deleting_takes_the_runs_too(store, driver):
    state, kept = stock(store).state(scope="ann"), stock(store).state(scope="bob")
    assert (state.create().receive(7), kept.create().receive(1)) == (7, 1)
    with pytest.raises(NoAnswer):
        stock(store, [answer({"no_answer": "Closed"})]).state(scope="ann").create().take()
    assert len(store.runs(scope="ann")) == 2
    assert [driver.call(state, "delete") for _ in range(2)] == [True, False]
    with store.database.connect() as connection:
        assert connection.scalar(sa.select(sa.func.count()).select_from(tables.state_calls)) == 1
    assert (store.runs(scope="ann"), len(store.runs(scope="bob"))) == ([], 1)
    assert (state.create().take(), kept.create().take()) == (0, 1)


def test_a_run_gone_through_again_changes_nothing(store, driver):
    state = stock(store).state()
    state.create().receive(3)
    take = state.method_agents()["take"]
    assert [driver.answer(take, {}, run_id=name) for name in "aba"] == [3, 2, 3]
    assert [driver.call(take, how, "a").unwrap() for how in ("replay", "resume")] == [3, 3]
    with pytest.raises(ConfigurationError, match="A fork cannot"):
        driver.call(take, "fork", "a", "1/1/1").unwrap()
    assert state.create().take() == 1


def test_a_paused_call_goes_on_only_if_the_state_is_as_it_was(store):
    rung = []

    @tool(requires_approval=True)
    def ring() -> None:
        rung.append(1)

    def rings_first(request):
        return simulate(request) if request.messages[-1].role == "tool" else calls(("ring", {}))

    stock(store).state().create().receive(1)
    take = stock(store, rings_first, tools=[ring], approver=pause).state().method_agents()["take"]
    for name in "ab":
        assert take.run({}, run_id=name).error.code == ErrorCode.APPROVAL_PENDING
        store.approve(name, store.pending(name)[0].step)
    assert take.resume("a").unwrap() == 1
    assert (take.resume("b").error.code, rung) == (ErrorCode.RUN_CONFLICT, [1])


def test_as_tools_of_another_agent_calls_take_turns_and_replay(store, driver):
    state = stock(store).state()
    tools = [state.method_agents()["take"].as_tool().with_options(side_effects=False)]
    state.create().receive(3)
    clerk = ChatAgent(ScriptedModel([calls(("take", {}), ("take", {})), "Done."]), tools=tools, store=store)
    for response in (driver.run(clerk, "Take two", run_id="clerk"), clerk.replay("clerk")):
        assert sorted(use.outcome.value for use in response.tool_calls) == ["2", "3"]
    assert state.create().take() == 1
    assert state.delete() and [run.run_id for run in store.runs()] == ["clerk"]


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_long_state_is_sent_whole_or_refused(tmp_path, is_stored):
    def reply(request):
        if len(request.messages) > 120:
            raise ModelError("Too long.", code=ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED)
        return simulate(request)

    agent = stock(tmp_path / "store.db" if is_stored else None, reply)
    agent.model.context_window = 1000
    counter = (agent.state() if is_stored else agent).create()
    assert [counter.receive(1) for _ in range(60)] == list(range(1, 61))
    with pytest.raises(ModelError, match="and the 60 before it do not fit"):
        counter.take()


def test_a_deleted_state_cannot_be_read_in_the_files(tmp_path):
    state = stock(tmp_path / "store.db").state()
    state.create().receive(918273645)
    assert any(b"918273645" in path.read_bytes() for path in tmp_path.iterdir())
    state.delete()
    assert not any(b"918273645" in path.read_bytes() for path in tmp_path.iterdir())
