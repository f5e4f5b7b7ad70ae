import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import make_dataclass
from functools import partial, wraps
from pathlib import Path

import pandas as pd
import pytest

from codeagent import ChatAgent, CodeAgent, ConfigurationError, Limits, ModelError, ParsedAgent, get_model, tool
from codeagent.agents.batch.identity import RunIds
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
    before = driver.call(ChatAgent(first, store=store), "run_many", ["a", "b", "a", "c"])
    assert asked(first) == ["a", "a", "b", "c"]
    broken.clear()
    after = driver.call(ChatAgent(second, store=store), "run_many", ["new", "c", "a", "b", "a", "a"])
    assert [response.content for response in after] == ["NEW", "C", "A", "B", "A", "A"]
    assert asked(second) == ["a", "b", "new"]
    assert after[1].run_id == before[3].run_id


def test_a_rerun_of_a_code_agent_sees_that_the_table_changed(store):
    model = ScriptedModel(lambda _: "```python\nresult = df.x.sum()\n```")
    agent = CodeAgent(model, output_type=int, store=store)

    def total(last):  # The change is too deep in the table for the prompt to show it.
        table = pd.DataFrame({"x": [*range(100), last, 0]})
        return agent.run_many(["Sum?"], symbols={"df": table})[0].unwrap().value

    assert ([total(1), total(1), total(2)], len(model.requests)) == ([4951, 4951, 4952], 2)


def test_a_context_that_cannot_be_compared_needs_a_named_batch(store):
    model = ScriptedModel(lambda _: "Hi")
    agent = ChatAgent(model, store=store)
    with pytest.raises(ConfigurationError, match=r"its context cannot be compared.*batch="):
        agent.run_many(["a"], context=threading.Lock())
    for name in ("monday", "monday", "tuesday"):
        assert agent.run_many(["a"], context=threading.Lock(), batch=name)[0].content == "Hi"
    assert len(model.requests) == 2


def lookup_for(tenant):
    def lookup():
        return tenant

    return lookup


class Crm:
    def __init__(self, tenant, connection=None):
        self.tenant, self.connection, self.lock = tenant, connection, threading.Lock()
        self.again = self.lookup

    def lookup(self):
        return self.tenant

    def __call__(self):
        return self.tenant.upper()


def from_script(rate=1, helper="rate"):
    source = f"rate = {rate}\ndef helper(): return [{helper} for _ in 'a'] or price()\ndef price(): return helper()"
    exec(source, names := {"__name__": "script"})
    return names["price"]


def logged(function):
    return wraps(function)(lambda: function())


def tools_that_differ():
    for tenant in "ab":
        yield from (Crm(tenant).lookup, Crm(tenant), partial(Crm.lookup, self=Crm(tenant)), logged(lookup_for(tenant)))
        yield from (lookup_for({"tenant": tenant}), lookup_for(Path(tenant)), lambda *, tenant=tenant: tenant)
    yield from (from_script(), from_script(rate=2), from_script(helper="-rate"))


def variants():
    """Agents and run options, no two of which may share a result."""
    model = ScriptedModel([])
    agents = [
        ChatAgent(model),
        ChatAgent(ScriptedModel([], name="other")),
        *(ChatAgent(get_model("compatible:m", base_url=f"http://127.0.0.1:{port}/v1")) for port in (1, 2)),
        *(ChatAgent(model, tools=[tool(each, name="held")]) for each in tools_that_differ()),
        ChatAgent(model, prompt="Be brief."),
        ChatAgent(model, temperature=0.5),
        ChatAgent(model, examples=[("a", "b")]),
        *(ChatAgent(model, tools=[lookup_for(tenant)]) for tenant in "ab"),
        *(ChatAgent(model, tools=[tool(rule, name="f")]) for rule in (lambda: 1, lambda: 2)),
        *(ChatAgent(model, tools=[ChatAgent(model, temperature=heat).as_tool()]) for heat in (0, 1)),
        *(ParsedAgent(make_dataclass("Row", [("x", kind)]), model=model) for kind in (int, str)),
        *(CodeAgent(model, code_prefix=prefix) for prefix in ("", "import re")),
        *(CodeAgent(model, symbols={"df": pd.DataFrame({"x": [x], "y": ["text"]})}) for x in (1, 2)),
    ]
    options = [
        *({"context": value} for value in (1, True, "1", {"a", "b", "c"}, {"a", "b"})),
        *({"symbols": {"f": lookup_for(tenant)}} for tenant in "ab"),
        {"scope": "acme"},
    ]
    return [(agent, {}) for agent in agents] + [(agents[0], each) for each in options]


def ids_of(variants):
    return [RunIds(agent, options, None)("input") for agent, options in variants]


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
        return {RunIds(ChatAgent(ScriptedModel([])), {}, None)(path) for path in (tmp_path, tmp_path / "a.txt")}

    assert len(ids("one") | ids("three")) == 4


def relaying(name):
    """Calls the tool, and answers with what it gave."""

    def reply(request):
        last = request.messages[-1]
        return last.parts[0].content if last.role == "tool" else calls((name, {}))

    return ScriptedModel(reply)


def test_a_tool_that_holds_a_connection_needs_a_named_batch_and_still_keeps_tenants_apart(store):
    model = relaying("lookup")
    with closing(sqlite3.connect(":memory:")) as connection:
        agents = [ChatAgent(model, tools=[Crm(tenant, connection).lookup], store=store) for tenant in "aba"]
        with pytest.raises(ConfigurationError, match=r"its tools cannot be compared.*batch="):
            agents[0].run_many(["Who?"])
        assert [agent.run_many(["Who?"], batch="monday")[0].content for agent in agents] == ["a", "b", "a"]
    assert len(model.requests) == 4


def test_what_a_tool_changes_in_itself_is_no_reason_to_run_again_but_what_the_user_changes_is(driver, store):
    log, prices, count = [], {"tea": 3}, 0

    def price():
        nonlocal count
        count += 1
        log.append("tea")
        return prices["tea"]

    def batch(*inputs):
        agent = ChatAgent(relaying("price"), tools=[price], store=store)
        return [response.content for response in driver.call(agent, "run_many", inputs)]

    assert (batch("a"), batch("a", "b"), batch("b", "a"), count) == (["3"], ["3", "3"], ["3", "3"], 2)
    prices["tea"] = 4
    assert batch("a") == ["4"]


def test_a_batch_in_a_thread_sees_its_new_turns(store):
    agent = ChatAgent(ScriptedModel(lambda request: str(len(request.messages))), store=store)
    answers = [agent.run_many(["Count?"], thread="t", batch=name)[0].content for name in (None, None, "x", "x")]
    assert answers == ["1", "3", "5", "5"]
