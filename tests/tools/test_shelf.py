"""Agents with more tools than a model is sent."""

import json

import pytest
from pydantic import BaseModel

from codeagent import ChatAgent, ParsedAgent, Store, tool
from codeagent.store import pause
from codeagent.testing import ScriptedModel, calls
from codeagent.tools import shelf


class Address(BaseModel):
    postcode: str


def refund(order: int) -> str:
    """Give a customer their money back."""
    return f"Refunded {order}."


def move(to: Address) -> str:
    """Change where a parcel goes."""
    return "Moved."


def filler(count):
    return [tool(lambda year=0: "Empty.", name=f"report_{n}", description="Read a report.") for n in range(count)]


def search(query):
    return calls(("search_tools", {"query": query}))


def offered(model):
    return [[each.name for each in request.tools] for request in model.requests]


def told(model):
    return model.requests[-1].messages[-1].parts[0].content


REFUND = calls(("refund", {"order": 7}))


def test_forty_are_all_sent():
    model = ScriptedModel(["Hello."])
    ChatAgent(model, tools=filler(40)).answer("?")
    assert len(offered(model)[0]) == 40


def test_a_found_tool_is_offered_and_called(driver):
    model = ScriptedModel([search("refunding money"), REFUND, "7"])
    assert driver.answer(ParsedAgent(int, model, tools=[*filler(40), refund]), "?").obj == 7
    assert offered(model) == [["search_tools"], ["search_tools", "refund"], ["search_tools", "refund"]]
    assert told(model) == "Refunded 7."


def test_the_users_words_are_a_search_and_the_tools_change_only_for_a_new_subject():
    model = ScriptedModel(lambda _: "Done.")
    agent = ChatAgent(model, tools=[*filler(40), move, refund], store=Store(":memory:"))
    for words in ("I want my money back.", "Refund it, and read me the amount of money.", "Send the parcel elsewhere."):
        agent.answer(words, thread="t")
    assert offered(model) == [["search_tools", "refund"]] * 2 + [["search_tools", "refund", "move"]]


@pytest.mark.parametrize(("query", "first"), [("postcode", "move"), ("report_73", "report_73"), ("zebra", None)])
def test_search_by_parameter_and_by_name(query, first):
    model = ScriptedModel([search(query), "Done."])
    ChatAgent(model, tools=[*filler(100), move]).answer("?")
    assert offered(model)[1][1:2] == ([first] if first else [])


def test_a_request_stays_small_however_many_tools_there_are_or_were_found():
    searches = [search(", ".join(f"report_{n + k}" for k in range(5))) for n in range(0, 50, 5)]
    model = ScriptedModel([*searches, calls(("reprot_7", {})), "Done."])
    ChatAgent(model, tools=filler(600)).answer("?")
    (searcher,) = model.requests[0].tools
    assert len(searcher.description + json.dumps(searcher.parameters)) < 4000
    assert offered(model)[-1] == ["search_tools", *(f"report_{n}" for n in range(10, 50))]
    assert "The nearest are: report_7," in told(model)
    assert len(told(model)) < 200


def test_a_tool_of_the_users_keeps_its_name():
    model = ScriptedModel([calls(("search_tools", {})), "Done."])
    ChatAgent(model, tools=[*filler(40), tool(lambda: "refund: mine", name="search_tools"), refund]).answer("?")
    assert offered(model) == [["search_tools_"], ["search_tools_", "search_tools"]]


def test_found_tools_last_through_a_thread_and_a_resume(tmp_path):
    store, model = (
        Store(tmp_path / "runs.db"),
        ScriptedModel([search("parcel"), "Where to?", search("money"), REFUND, "Done."]),
    )
    tools = [*filler(40), move, tool(refund, requires_approval=True)]
    agent = ChatAgent(model, tools=tools, store=store, approver=pause)
    agent.answer("?", thread="t")
    paused = agent.run("?", thread="t")
    store.approve(paused.run_id, paused.error.pending[0].step)
    assert agent.replace().resume(paused.run_id).unwrap() == agent.replay(paused.run_id).unwrap() == "Done."
    assert offered(model)[2::2] == [["search_tools", "move"], ["search_tools", "move", "refund"]]


def test_a_run_that_was_sent_all_its_tools_replays_and_resumes(tmp_path, monkeypatch):
    store, model = Store(tmp_path / "runs.db"), ScriptedModel([calls(("report_3", {})), "Empty.", REFUND, "Done."])
    agent = ChatAgent(model, tools=[*filler(60), tool(refund, requires_approval=True)], store=store, approver=pause)
    with monkeypatch.context() as release:
        release.setattr(shelf, "MOST_TOOLS_SENT", 1000)
        done, paused = agent.run("?"), agent.run("?")
    store.approve(paused.run_id, paused.error.pending[0].step)
    assert (agent.replay(done.run_id).unwrap(), agent.resume(paused.run_id).unwrap()) == ("Empty.", "Done.")
    assert (told(model), offered(model)[-1]) == ("Refunded 7.", ["search_tools", "refund"])
