import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import make_dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import pandas as pd
import pytest

from codeagent import ChatAgent, CodeAgent, Limits, ModelError, ParsedAgent, get_model, tool
from codeagent.store import Store
from codeagent.testing import ScriptedModel, calls


@pytest.fixture
def store(tmp_path):
    return Store(f"sqlite:///{tmp_path}/runs.db")


def asked(model):
    return sorted(request.messages[-1].text for request in model.requests)


def test_a_rerun_does_only_what_failed_or_is_new(driver, store):
    def reply(request):
        text = request.messages[-1].text
        return ModelError("Down.") if text in broken else text.upper()

    broken, first, second = {"b"}, ScriptedModel(reply), ScriptedModel(reply)
    before = driver.call(ChatAgent(first, store=store), "run_many", ["a", "b", "a", "c"], batch="x")
    assert asked(first) == ["a", "a", "b", "c"]
    broken.clear()
    after = driver.call(ChatAgent(second, store=store), "run_many", ["new", "c", "a", "b", "a", "a"], batch="x")
    assert [response.content for response in after] == ["NEW", "C", "A", "B", "A", "A"]
    assert asked(second) == ["a", "b", "new"]
    assert after[1].run_id == before[3].run_id
    assert [response.reused for response in after] == [False, True, True, False, True, False]
    assert not any(response.reused for response in before)


def test_a_batch_with_no_name_reuses_nothing(driver, store):
    owed = iter([100, 0])
    agent = ChatAgent(relaying("balance"), tools=[tool(lambda: next(owed), name="balance")], store=store)
    nights = [driver.call(agent, "run_many", ["What is owed?"])[0] for _ in range(2)]
    assert [(each.content, each.reused) for each in nights] == [("100", False), ("0", False)]


def test_a_rerun_of_a_code_agent_sees_that_the_table_changed(store):
    model = ScriptedModel(lambda _: "```python\nresult = df.x.sum()\n```")
    agent = CodeAgent(model, output_type=int, store=store)

    def total(last):  # The change is too deep in the table for the prompt to show it.
        table = pd.DataFrame({"x": [*range(100), last, 0]})
        return agent.run_many(["Sum?"], symbols={"df": table}, batch="x")[0].unwrap().value

    assert ([total(1), total(1), total(2)], len(model.requests)) == ([4951, 4951, 4952], 2)


def test_a_context_that_cannot_be_compared_counts_by_its_type(store):
    model = ScriptedModel(lambda _: "Hi")
    agent = ChatAgent(model, store=store)
    for name in ("monday", "monday", "tuesday"):
        assert agent.run_many(["a"], context=threading.Lock(), batch=name)[0].content == "Hi"
    assert len(model.requests) == 2


@pytest.mark.parametrize(
    "context",
    [
        lambda lock, n: {"db": lock, "tenant": UUID(int=n)},
        lambda lock, n: (lock, n),
        lambda lock, n: make_dataclass("Deps", ["db", "user"], slots=True)(lock, str(n)),
        lambda lock, n: SimpleNamespace(db=lock, user=SimpleNamespace(id=n)),
        lambda lock, n: SimpleNamespace(account={"db": lock, "id": n}),
    ],
)
def test_tenants_whose_contexts_hold_a_connection_share_no_result(store, context):
    agent = ChatAgent(ScriptedModel(["First.", "Second."]), store=store)
    runs = [agent.run_many(["a"], context=context(threading.Lock(), n), batch="b")[0] for n in (1, 2, 1)]
    assert [each.content for each in runs] == ["First.", "Second.", "First."]


def variants():
    """Agents and run options, no two of which may share a result."""
    model = ScriptedModel([])
    agents = [
        ChatAgent(model),
        ChatAgent(ScriptedModel([], name="other")),
        *(ChatAgent(get_model("compatible:m", base_url=f"http://127.0.0.1:{port}/v1")) for port in (1, 2)),
        *(ChatAgent(model, tools=[tool(print, name=name)]) for name in "fg"),
        ChatAgent(model, prompt="Be brief."),
        ChatAgent(model, temperature=0.5),
        ChatAgent(model, examples=[("a", "b")]),
        *(ParsedAgent(make_dataclass("Row", [("x", kind)]), model=model) for kind in (int, str)),
        *(CodeAgent(model, code_prefix=prefix) for prefix in ("", "import re")),
        *(CodeAgent(model, symbols={"df": pd.DataFrame({"x": [x], "y": ["text"]})}) for x in (1, 2)),
    ]
    options = [
        *({"context": value} for value in (1, True, "1", {"a", "b", "c"}, {"a", "b"})),
        *({"symbols": {"x": value}} for value in "ab"),
        {"scope": "acme"},
    ]
    return [(agent, {}) for agent in agents] + [(agents[0], each) for each in options]


def ids_for(agent, options):
    return agent.replace(store=":memory:")._batch_ids("name", options)


def ids_of(variants):
    return [ids_for(agent, options)("input") for agent, options in variants]


def test_whatever_determines_a_result_changes_its_id_and_ids_are_the_same_in_another_process():
    used = variants()
    ids = ids_of(used)
    assert len(set(ids)) == len(ids)
    for agent, options in used:
        agent.chat_messages("Fill the caches", symbols=options.get("symbols"))
    assert ids_of(used) == ids
    script = "from tests.agents.test_batch_reruns import *; print(*ids_of(variants()))"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    elsewhere = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=Path(__file__).parents[2])
    assert elsewhere.decode().split() == ids


def test_limits_and_observers_leave_the_id_alone():
    model = ScriptedModel([])
    watched = ChatAgent(model, limits=Limits(seconds=9), on_event=print)
    assert ids_of([(watched, {"correlation_id": "x"})]) == ids_of([(ChatAgent(model), {})])


def test_what_tools_write_to_a_folder_in_the_context_leaves_the_id_alone(tmp_path):
    variant = [(ChatAgent(ScriptedModel([])), {"context": {"out": tmp_path}})]
    before = ids_of(variant)
    (tmp_path / "a.txt").write_text("Written by a tool.")
    assert ids_of(variant) == before


def test_a_changed_file_is_a_new_input(tmp_path):
    def ids(text):
        (tmp_path / "a.txt").write_text(text)
        return {ids_for(ChatAgent(ScriptedModel([])), {})(path) for path in (tmp_path, tmp_path / "a.txt")}

    assert len(ids("one") | ids("three")) == 4


def relaying(name):
    """Calls the tool, and answers with what it gave."""

    def reply(request):
        last = request.messages[-1]
        return last.parts[0].content if last.role == "tool" else calls((name, {}))

    return ScriptedModel(reply)


def test_what_a_tool_holds_or_changes_is_no_reason_to_run_again_but_another_scope_is(driver, store):
    log = []

    def price(connection):
        log.append("tea")
        return len(log)

    def batch(*inputs, scope="acme"):
        with closing(sqlite3.connect(":memory:")) as connection:
            agent = ChatAgent(relaying("price"), tools=[partial(price, connection)], store=store)
            return [each.content for each in driver.call(agent, "run_many", inputs, batch="x", scope=scope)]

    assert (batch("a"), batch("a", "b"), batch("b", "a")) == (["1"], ["1", "2"], ["2", "1"])
    assert batch("a", scope="globex") == ["3"]


def test_a_batch_in_a_thread_sees_its_new_turns(store):
    agent = ChatAgent(ScriptedModel(lambda request: str(len(request.messages))), store=store)
    answers = [agent.run_many(["Count?"], thread="t", batch=name)[0].content for name in (None, None, "x", "x")]
    assert answers == ["1", "3", "5", "5"]


def test_a_batch_keeps_the_ids_that_earlier_releases_stored(store):
    def run_id(**settings):
        agent = CodeAgent(ScriptedModel(lambda _: "result = 1"), output_type=int, store=store, **settings)
        return agent.run_many(["?"], batch="b")[0].run_id

    assert run_id() == "1e555d0879668f35a3da8bdb6eef1e53" != run_id(samples=2) != run_id(checks=False)
