"""Different agents that share a store and have only their class's name."""

import json
from contextlib import contextmanager

import pytest
from fastapi import FastAPI

from codeagent import BaseAgent, ChatAgent, CodeAgent, ParsedAgent, RunContext
from codeagent.identity import fingerprint
from codeagent.serve import agent_router
from codeagent.store.tables import runs
from codeagent.testing import ScriptedModel, calls
from tests.support.code import writes
from tests.support.serving import ag_ui_body, client_of, refunder, running, staff_header, talking, user_header

ADA = {"x-user": "ada", "x-staff": "sam"}


def counter(store, prompt="Count."):
    return ChatAgent(ScriptedModel(lambda request: str(len(request.messages) // 2)), prompt=prompt, store=store)


@contextmanager
def served(agents, **options):
    app = FastAPI()
    for prefix, agent in agents.items():
        app.include_router(agent_router(agent, identity=user_header, **options), prefix=prefix)
    with running(app) as client, client_of(client.base_url, ADA) as ada:
        yield ada


def say(client, prefix="", text="Hi"):
    return client.post(f"{prefix}/run", json={"input": text, "thread": "t"})


def statuses(client, run_id):
    tries = say(client), client.post("/ag-ui", json=ag_ui_body("Hi")), client.get(f"/runs/{run_id}")
    return {each.status_code for each in (*tries, client.get("/threads/t"), client.delete("/threads/t"))}


@pytest.mark.parametrize("prefix", ["/staff", "/runs"])
def test_one_served_agent_does_not_reach_anothers_thread_or_run(store, prefix):
    with served({prefix: counter(store, "Keep the secret."), "": counter(store)}) as ada:
        forged = f'", "path": "{fingerprint("").hex()}'
        assert statuses(ada, say(ada, prefix, forged).json()["run_id"]) == {404}
        with talking(ada, additional_headers=ADA) as talk:
            assert talk.run("Hi", thread="t")[-1]["code"] == "THREAD_NOT_FOUND"
        assert say(ada, prefix).json()["output"] == "2"


@pytest.mark.parametrize("differs_in", ["prompt", "type", "data", "function"])
def test_a_caller_reads_what_the_app_ran_only_through_the_same_agent(store, differs_in):
    def build(inner):
        return {
            "prompt": counter(store, "Judge the customer." if inner else "Help."),
            "function": CodeAgent(writes("1"), symbols={"f": (lambda: 1) if inner else (lambda: 2)}, store=store),
            "type": ParsedAgent(list[int] if inner else list[float], ScriptedModel(["[1]"]), store=store),
            "data": CodeAgent(writes("1"), symbols={"rows": [inner]}, store=store),
        }[differs_in]

    build(True).answer("A fraud?", scope="ada", thread="t", run_id="r")
    with served({"/inner": build(True), "": build(False)}) as ada:
        assert statuses(ada, "r") == {404}
        assert [each["input"] for each in ada.get("/inner/threads/t").json()["turns"]] == ["A fraud?"]


def test_an_agent_that_a_tool_runs_is_not_the_served_one(store):
    def judge(run: RunContext):
        return counter(store, "Judge the customer.").answer("A fraud?", scope=run.scope, thread="t", run_id="r")

    with served({"": ChatAgent(ScriptedModel([calls(("judge", {})), "Done."]), tools=[judge], store=store)}) as ada:
        assert ada.post("/run", json={"input": "Hi"}).json()["output"] == "Done."
        assert statuses(ada, "r") == {404}


@pytest.mark.parametrize("first", ["run", "ag-ui", "ws"])
def test_a_thread_outlasts_a_new_prompt_or_a_new_path(store, first):
    with served({"/a": counter(store)}) as ada, talking(ada, "/a/ws", additional_headers=ADA) as talk:
        if first == "ws":
            talk.run("Hi", thread="t")
        else:
            ada.post(f"/a/{first}", json={"input": "Hi", "thread": "t"} if first == "run" else ag_ui_body("Hi"))
    with served({"/a": counter(store, "Count well.")}) as ada:
        [turn] = ada.get("/a/threads/t").json()["turns"]
        assert (ada.get(f"/a/runs/{turn['run_id']}").json()["output"], say(ada, "/a").json()["output"]) == ("1", "2")
    with served({"/b": counter(store, "Count well.")}) as ada:
        assert say(ada, "/b").json()["output"] == "3"


def test_a_thread_from_before_marks_stays_open(store):
    counter(store).answer("Hi", scope="ada", thread="t")
    with store.database.connect() as connection:
        label = json.dumps({"agent": "ChatAgent", "title": "Hi", "forked_from": None})
        connection.execute(runs.update().values(label=label))
    with served({"": counter(store, "Count well.")}) as ada:
        assert say(ada).json()["output"] == "2"


class Front(BaseAgent[str, str]):
    def flow(self, input, messages, run):
        return (yield from refunder([]).subflow(input, run))


def test_staff_do_not_reach_another_agent_of_the_same_class(store):
    with served(
        {"/a": Front(prompt="A", store=store), "/b": Front(prompt="B", store=store)}, staff=staff_header
    ) as ada:
        step = {"scope": "ada", "run_id": say(ada, "/a", "refund 5").json()["run_id"], "step": "1/2"}
        assert [len(ada.get(f"{each}/staff/runs").json()["runs"]) for each in ("/a", "/b")] == [1, 0]
        assert [ada.post(f"{each}/staff/approve", json=step).status_code for each in ("/b", "/a")] == [404, 204]


def test_a_thread_is_not_foreign_for_a_run_of_its_agent_that_starts_during_the_check(store, monkeypatch):
    agent, list_runs = counter(store).replace(name="counter"), store.run_rows._newest
    store.thread_rows.open("t", "ada")

    def list_and_then_run(*arguments):
        monkeypatch.undo()
        found = list_runs(*arguments)
        agent.answer("First", thread="t", scope="ada")
        return found

    with served({"": agent}) as ada:
        monkeypatch.setattr(store.run_rows, "_newest", list_and_then_run)
        assert say(ada).json()["output"] == "2"
