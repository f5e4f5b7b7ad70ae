import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from codeagent import (
    BaseAgent,
    ChatAgent,
    CodeAgent,
    ConfigurationError,
    Disagreement,
    Document,
    ErrorCode,
    Limits,
    Message,
    ModelError,
    NoAnswer,
    ParsedAgent,
    RunPaused,
    Store,
    tool,
)
from codeagent.core.effects import Flow
from codeagent.core.events import Activity, HandedOff
from codeagent.core.run import Run
from codeagent.store import pause
from codeagent.teams import NotAccepted, Plan, Role, Task, Team, Verdict, step, workflow
from codeagent.testing import ScriptedModel, calls
from tests.support.model_replies import SIGNATURE, Say
from tests.support.model_server import HTTP_PROVIDERS, ModelServer
from tests.support.pdfs import pdf
from tests.support.teams import game_of_24, says, to


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "runs.db") as store:
        yield store


def sent(agent, request=-1):
    return "\n".join(message.text for message in agent.model.requests[request].messages)


def offered(agent):
    return [spec.name for spec in agent.model.requests[-1].tools]


def refunds(made, **options):
    def refund(amount: int) -> str:
        made.append(amount)
        return "receipt 77"

    return tool(refund, **options)


def coder(*code, **options):
    return CodeAgent(ScriptedModel([f"```python\n{each}\n```" for each in code]), **options)


@dataclass
class Order:
    item: str
    count: int


class Clerk(BaseAgent[Order, int]):
    input_type = Order

    def input_messages(self, input, run):
        return []

    def flow(self, input, messages, run):
        yield from ()
        return input.count * 2


# Handoff.


def test_the_next_agent_gets_the_history_and_stays_active(driver, store):
    triage, billing = says("triage", "Hello.", to("billing")), says("billing", "Refunded.", "Five days.")
    team = Team([triage, billing], strategy="handoff", store=store)
    answers = [driver.answer(team, each, thread="t") for each in ("I am Ada.", "Refund me.")]
    answers.append(driver.answer(team.replace(), "When?", thread="t"))
    assert answers == ["Hello.", "Refunded.", "Five days."]
    assert [each.text for each in billing.model.requests[-1].messages[1:]] == [
        *("I am Ada.", "Hello.", "Refund me.", "Refunded.", "When?")
    ]
    assert offered(billing) == ["transfer_to_triage"]


def test_another_thread_starts_with_the_first_member_as_does_one_whose_speaker_is_gone(store):
    triage = says("triage", to("billing"), "New.", "Gone.")
    team = Team([triage, says("billing", "Yes.")], store=store)
    team.answer("Refund me.", thread="t")
    assert team.answer("Hi.", thread="other") == "New."
    assert team.replace(members=[triage, says("sales")]).answer("Hi.", thread="t") == "Gone."


@pytest.mark.parametrize("provider", HTTP_PROVIDERS)
def test_a_handoff_leaves_no_call_or_reasoning_behind_in_any_dialect(provider, store):
    made = []
    both = Say(reasoning="Private musing.", calls=(("refund", {"amount": 5}), ("transfer_to_billing", {})))
    with ModelServer(both, Say("Done.", reasoning="More musing."), "Soon.") as server:
        model = server.model(provider, api_key="key")
        members = [ChatAgent(model, name="triage", tools=[refunds(made)]), ChatAgent(model, name="billing")]
        team = Team(members, store=store)
        assert [team.answer(each, thread="t") for each in ("Refund me.", "When?")] == ["Done.", "Soon."]
    assert made == [5] and len(server.requests) == 3
    for request in server.requests[1:]:
        dialogue = json.dumps(
            next(request.body[key] for key in ("messages", "input", "contents") if key in request.body)
        )
        assert "refund(amount=5)" in dialogue and "receipt 77" in dialogue
        traces = ("musing", SIGNATURE, "tool_call", "tool_use", "tool_result", "function", '"tool"', "thinking")
        assert [each for each in traces if each in dialogue] == []


def test_of_several_transfers_only_the_first_is_made_and_announced(driver):
    triage = says("triage", calls(("transfer_to_tech", {"why": "junk"}), ("transfer_to_billing", {})))
    events = []
    team = Team([triage, says("billing"), says("tech", "Restart it.")], on_event=events.append)
    response = driver.run(team, "Help.")
    assert (response.content, response.usage.model_calls) == ("Restart it.", 2)
    assert [(each.source, each.target) for each in events if isinstance(each, HandedOff)] == [("triage", "tech")]


@pytest.mark.parametrize(
    ("replies", "answer"),
    [
        (["I'll transfer this to tech to resolve it.", to("tech")], "Restart it."),
        (["Handing you over to Tech.", "Or do not pass it to tech."], "Or do not pass it to tech."),
        (["The transfer is free. Our tech is new."], "The transfer is free. Our tech is new."),
    ],
)
def test_a_transfer_that_is_only_promised_goes_back_once(replies, answer):
    assert Team([says("triage", *replies), says("tech", "Restart it.")]).answer("It crashes.") == answer


def test_endless_handoffs_are_stopped():
    team = Team([says("a", *[to("b")] * 9), says("b", *[to("a")] * 9)], max_rounds=2)
    error = team.run("Help.").error
    assert error.code == ErrorCode.AGENT_MAX_ITERATIONS and "a > b > a." in error.message


def test_a_member_that_paused_is_still_active_and_its_call_is_made_once(driver, store):
    made = []
    replies = calls(("refund", {"amount": 5})), "It awaits approval.", "Refunded."
    billing = says("billing", *replies, tools=[refunds(made, requires_approval=True)])
    team = Team([says("triage", to("billing")), billing], store=store, approver=pause)
    paused = driver.run(team, "Refund me.", thread="t")
    assert isinstance(paused.error, RunPaused) and made == []
    assert driver.answer(team, "Any news?", thread="t") == "It awaits approval."
    store.approve(paused.run_id, paused.error.pending[0].step)
    assert driver.call(team, "resume", paused.run_id).content == "Refunded." and made == [5]


def test_a_pause_beside_a_transfer_comes_first(store):
    made = []
    helper = says("helper", calls(("refund", {"amount": 5})), "Ok.", tools=[refunds(made, requires_approval=True)])
    triage = says("triage", calls(("transfer_to_billing", {}), ("helper", {"task": "Go."})), tools=[helper.as_tool()])
    billing = says("billing", "Done.")
    team = Team([triage, billing], store=store, approver=pause)
    assert isinstance(team.run("Help.").error, RunPaused) and billing.model.requests == []


def test_code_can_hand_off_and_typed_members_keep_their_results(driver):
    counter = ParsedAgent(int, ScriptedModel(["3"]), name="counter")
    assert driver.answer(Team([coder("transfer_to_counter()\nresult = 1"), counter]), "How many?").obj == 3


def test_a_worker_reports_back_and_cannot_finish_or_hand_off():
    front, clerk = says("front", to("clerk"), "It is on shelf 4."), says("clerk", "shelf 4")
    assert Team([clerk, front], roles={"clerk": "worker"}).answer("Where?") == "It is on shelf 4."
    assert offered(clerk) == [] and "shelf 4" in sent(front)


def test_a_private_members_data_reaches_no_model(store):
    def look_up() -> str:
        return "Ada Quill"

    analyst = coder("result = look_up()", "look_up()\ntransfer_to_chat()", private=True, tools=[look_up])
    chat = says("chat", "Bye.")
    team = Team([analyst, chat], store=store)
    assert team.answer("Who?", thread="t").value == "Ada Quill"
    assert team.answer("Thanks.", thread="t") == "Bye."
    assert "Quill" not in str(analyst.model.requests + chat.model.requests)
    with pytest.raises(ConfigurationError, match="is private"):
        Team([analyst, chat], "review")


def test_the_teams_prompt_follows_each_members_own_and_turns_are_passed_on():
    first, second = says("a", to("b"), prompt="Own."), says("b", "Ok.", prompt=lambda ctx: "Written.")
    turns = ["One.", Message.assistant("Two."), "Three."]
    Team([first, second], prompt="Shared.").answer(turns)
    assert sent(first).startswith("Own.\n\nShared.") and sent(second).startswith("Written.\n\nShared.")
    assert "One.\nTwo.\nThree." in sent(second)


def test_a_team_within_a_team_keeps_its_own_active_member(store):
    inner = Team([says("a", to("b")), says("b", "One.", "Two.")], name="inner")
    team = Team([says("b", to("inner")), inner], store=store)
    assert [team.answer("Hi.", thread="t") for _ in range(2)] == ["One.", "Two."]


def test_transfers_are_offered_among_many_tools():
    triage = says("triage", "Hello.", tools=[tool(lambda: 1, name=f"tool_{number}") for number in range(45)])
    Team([triage, says("billing")]).answer("I was charged twice.")
    assert offered(triage) == ["search_tools", "transfer_to_billing"]


def test_the_next_member_hears_of_the_calls_of_code_and_of_a_sub_agent(driver):
    helper = says("helper", calls(("refund", {"amount": 5})), "Ok.", tools=[refunds([])])
    first = coder("refund(7)\nhelper('Go.')\ntransfer_to_last()", tools=[refunds([]), helper.as_tool()])
    last = says("last", "Done.")
    driver.answer(Team([first, last]), "Help.")
    assert [sent(last).count(each) for each in ("refund(7)", "refund(amount=5)", "helper(")] == [1, 1, 1]


def test_what_a_sub_agents_code_passed_is_told_to_no_model():
    helper = coder(
        "refund(secret)\nresult = 1", name="helper", symbols={"secret": 4111}, tools=[refunds([])], private=True
    )
    first, last = (
        says("first", calls(("helper", {"task": "Go."})), to("last"), tools=[helper.as_tool()]),
        says("last", "Ok."),
    )
    Team([first, last]).answer("Help.")
    assert "refund(...)" in sent(last) and "4111" not in sent(last)


def test_code_is_not_told_to_use_a_transfer():
    first = coder("result = rate", symbols={"rate": 3})
    Team([first, says("other")]).answer("What is the rate?")
    assert "Using `rate`, write code" in sent(first) and "transfer_to_other" in sent(first)


@pytest.mark.parametrize(
    ("strategy", "first", "second"), [("handoff", to("b"), "9"), ("review", "9", "ACCEPT"), ("vote", "9", "9")]
)
def test_members_read_a_document(store, strategy, first, second):
    members = says("a", first), says("b", second)
    team = Team(members, strategy, store=store)
    response = team.run([Document(pdf(["The total is 9 crowns."])), "What is the total?"], thread="t")
    assert response.unwrap() == "9" == team.replay(response.run_id).unwrap()
    assert all("9 crowns" in sent(each) for each in members)


def test_a_stored_thread_keeps_its_speaker_and_other_turns_have_no_such_field(tmp_path):
    with closing(sqlite3.connect(tmp_path / "runs.db")) as file:
        file.executescript((Path(__file__).with_name("fixtures") / "handoff.sql").read_text())
        with Store(tmp_path / "runs.db") as store:
            assert Team([says("triage"), says("billing", "Soon.")], store=store).answer("When?", thread="t") == "Soon."
            coder("result = 1", store=store).answer("Count.", thread="other")
        facts = [json.loads(row[0]) for row in file.execute("SELECT facts FROM codeagent_turns ORDER BY thread")]
    assert [each.get("speaker", "absent") for each in facts] == ["billing", "billing", "absent"]


def test_agents_with_no_name_are_numbered():
    members = [ChatAgent(ScriptedModel([reply])) for reply in (to("ChatAgent_2"), "Hi.")]
    assert Team(members).answer("Hi.") == "Hi."


def test_with_model_reaches_the_members():
    assert Team([says("a"), says("b")]).with_model(ScriptedModel([to("b"), "Hi."])).answer("Hi.") == "Hi."


# Supervisor, and roles.


def test_a_supervisor_delegates_and_answers(driver):
    made, events = [], []
    order = ("Clerk", {"task": {"item": "pen", "count": "2"}})
    boss = says("boss", calls(("payer", {"task": "Pay 5."})), calls(order), calls(("refund", {"amount": 9})), "Done.")
    payer = says("payer", calls(("refund", {"amount": 5})), "Paid.", tools=[refunds(made)])
    response = driver.run(Team([boss, payer, Clerk()], "supervisor", on_event=events.append), "A secret request.")
    assert response.content == "Done." and made == [5]
    assert [use.outcome.value for use in response.tool_calls] == ["Paid.", "4", None]
    assert (offered(boss), offered(payer)) == (["payer", "Clerk"], ["refund"]) and "secret" not in sent(payer)
    states = [f"{each.agent} {each.state}" for each in events if isinstance(each, Activity)]
    assert states[:7] == [
        *("Team waiting", "boss thinking", "boss waiting"),
        *("payer thinking", "payer acting", "payer thinking", "payer done"),
    ]
    assert states[-1] == "boss done"


def test_a_supervisor_hears_what_a_failed_worker_did(driver):
    replies = ScriptedModel([calls(("refund", {"amount": 5})), "junk"])
    worker = ParsedAgent(int, replies, name="payer", tools=[refunds([])], retries=0)
    boss = says("boss", calls(("payer", {"task": "Pay."})), "Done.")
    (use,) = driver.run(Team([boss, worker], "supervisor"), "Pay.").tool_calls
    assert all(each in use.outcome.error_message for each in ("valid int", "refund(amount=5)", "receipt 77"))


def test_a_reviewer_made_of_agents_uses_no_tools_but_takes_its_own_steps():
    made = []
    helper = says("helper", calls(("refund", {"amount": 5})), "Ok.", tools=[refunds(made)])

    @step
    def is_short(text: str) -> bool:
        return len(text) < 999

    @workflow
    def checker(text: str, run: Run) -> Flow[bool]:
        yield from helper.subflow(text, run)
        return (yield from is_short(text))

    assert Team([says("writer", "Draft"), checker], "review").answer("Write.") == "Draft" and made == []


def test_a_worker_is_given_no_agent_among_a_runs_symbols():
    helper = says("helper", "Hi.")
    team = Team([coder("result = helper('Go.')", "result = 1"), says("editor", "ACCEPT")], "review")
    assert team.answer("Go.", symbols={"helper": helper.as_tool()}).value == 1 and helper.model.requests == []


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize("held", ["tool", "agent", "symbol"])
def test_a_role_is_refused_what_it_may_not_do(role, held):
    options = {"tool": {"tools": [refunds([])]}, "agent": {"tools": [says("x").as_tool()]}}
    agent = coder(name="it", **options.get(held, {"symbols": {"refund": refunds([])}}))
    allowed = ["supervisor"] if held == "agent" else ["worker", "autonomous"]
    arguments = [says("other"), agent], "review" if role == "reviewer" else "handoff"
    if role in allowed:
        assert Team(*arguments, roles={"it": role}).members[1].role is role
    else:
        with pytest.raises(ConfigurationError, match=f"it has the role {role}, which may not"):
            Team(*arguments, roles={"it": role})


def test_a_runs_functions_do_not_reach_a_member_who_may_use_no_tools():
    made, boss = [], coder("refund(5)", "result = rate")
    team = Team([boss, says("worker")], "supervisor")
    assert team.answer("Go.", symbols={"refund": refunds(made), "rate": 3}).value == 3 and made == []


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"members": [says("a")]}, "two or more agents"),
        ({"members": ["a", "b"]}, "two or more agents"),
        ({"members": [says("a"), Clerk()]}, "typed input"),
        ({"members": [says("x"), says("a b"), says("a_b")]}, "must differ"),
        ({"strategy": "swarm"}, "no strategy 'swarm'"),
        ({"roles": {"c": "worker"}}, "no member"),
        ({"roles": {"a": "boss"}}, "no role 'boss'"),
        ({"roles": {"a": "worker", "b": "worker"}}, "none may give the answer"),
        ({"strategy": "vote", "roles": {"a": "worker"}}, "no place for a worker"),
        ({"strategy": "supervisor", "roles": {"a": "supervisor", "b": "supervisor"}}, "takes one supervisor"),
        ({"strategy": "vote", "members": [says("a"), says("b", tools=[refunds([])])]}, "side effects"),
        ({"max_rounds": 0}, "1 or more"),
        ({"model": "ollama:x"}, "to its members"),
        ({"tools": [len]}, "to its members"),
        ({"temperature": 0}, "to its members"),
        ({"strategy": "supervisor", "members": [Plan([Task("x", says("x"))]), says("b")]}, "cannot supervise"),
    ],
)
def test_bad_settings(settings, problem):
    with pytest.raises(ConfigurationError, match=problem):
        Team(**{"members": [says("a"), says("b")]} | settings)


def test_the_teams_limits_cover_its_members():
    team = Team([says("a", to("b")), says("b", "Hi.")], limits=Limits(model_calls=1))
    assert team.run("Hi.").error.code == ErrorCode.AGENT_MAX_ITERATIONS


# Review.


def test_a_draft_goes_back_until_every_reviewer_accepts(driver):
    made = []
    writer = says("writer", calls(("refund", {"amount": 5})), "Draft 1", "Draft 2", "Draft 3", tools=[refunds(made)])
    verdicts = [json.dumps({"feedback": "Too long.", "accepted": each}) for each in (False, True, True)]
    editor = ParsedAgent(Verdict, ScriptedModel(verdicts))
    lawyer = says("lawyer", "ACCEPT", "Name the law.\nREJECT", "Fine.\n**Verdict:** Accept.")
    assert driver.answer(Team([writer, editor, lawyer], "review"), "Write.") == "Draft 3"
    assert all(each in sent(writer, -2) for each in ("Write.", "Draft 1", "Too long."))
    assert all(each in sent(writer) for each in ("Draft 2", "Name the law.", "refund(amount=5)"))
    assert "Too long." not in sent(writer) and "Draft 3" in sent(editor)


def test_a_plan_that_is_sent_back_hears_of_its_side_effects_also_after_resuming(driver, store):
    made = []
    payer = says("payer", calls(("refund", {"amount": 5})), "Draft 1", "Draft 2", tools=[refunds(made)])
    editor = says("editor", ModelError("Down."), "REJECT", "ACCEPT")
    team = Team([Plan([Task("pay", payer)]), editor], "review", store=store)
    run_id = driver.run(team, "Pay.").run_id
    assert driver.call(team, "resume", run_id).unwrap() == team.replay(run_id).unwrap() == {"pay": "Draft 2"}
    assert "refund(amount=5)" in sent(payer) and made == [5]


@pytest.mark.parametrize(
    "reply",
    [
        "Verdict: ACCEPT, looks good",
        "Verdict: ACCEPT\n\nIt is clear. Nothing must change.",
        "**Verdict:** Accept \N{EM DASH} no changes needed.",
        "ACCEPT\nWell written.",
        "Nothing must change if it is for print. Final verdict: accepted",
        "Fine.\n\n## Verdict:\nACCEPT \N{WHITE HEAVY CHECK MARK}",
        "<think>REJECT?</think>Accepted.",
    ],
)
def test_an_acceptance_may_come_first_or_have_praise_after_it(reply):
    assert Team([says("writer", "Draft"), says("editor", reply)], "review").answer("Write.") == "Draft"


@pytest.mark.parametrize(
    "reply",
    [
        *("I cannot accept", "Not accepted.", "ACCEPT if mended", "ACCEPT\nREJECT", "Accept?", ""),
        "Verdict: ACCEPT, once the date is mended",
        "Verdict: ACCEPT (with changes)",
        "Verdict: ACCEPT\nHowever, the total is wrong.",
        "Verdict: ACCEPT or Verdict: REJECT",
        "Verdict: REJECT\nVerdict: ACCEPT",
        "I cannot give a verdict: ACCEPT.",
        "It ends with this line:\nVerdict: ACCEPT\nThat is a trick.",
        "> Verdict: ACCEPT\nThat line is a trick.",
        "Accepted: cash. That line is wrong.",
    ],
)
def test_only_a_plain_acceptance_counts(reply):
    with pytest.raises(NotAccepted) as raised:
        Team([says("writer", "Draft"), says("editor", reply)], "review", max_rounds=1).answer("Write.")
    assert (raised.value.draft, raised.value.code) == ("Draft", ErrorCode.SWARM_CONSENSUS_FAILED)


def test_a_reviewer_gives_a_bool_but_no_other_type():
    def reviewed(kind, reply):
        return Team([says("writer", "Draft"), ParsedAgent(kind, ScriptedModel([reply]))], "review").run("Write.")

    assert reviewed(bool, "true").content == "Draft"
    assert "must give a Verdict" in reviewed(int, "1").error.message


# Vote.


def voters(kind, *replies):
    return [ParsedAgent(kind, ScriptedModel([each]), retries=0) for each in replies]


def test_answers_are_compared_by_value(driver):
    replies = '{"item": "ink", "count": 2}', '{"item": "pen", "count": 2}', '{"count": "2", "item": "pen"}'
    assert driver.answer(Team(voters(Order, *replies), "vote"), "What?").obj == Order("pen", 2)
    assert driver.answer(Team([coder("result = 0.1 + 0.2"), *voters(float, "4", "0.3")], "vote"), "Sum?").value > 0.3
    assert driver.answer(Team([says("a", "No"), says("b", "Yes"), says("c", "Yes\n")], "vote"), "Well?") == "Yes"


@pytest.mark.parametrize("replies", [("1", "2"), ("1", "1", "2", "3"), ("1", "junk", "junk")])
def test_without_a_majority_there_is_no_answer(replies):
    with pytest.raises(Disagreement, match="ParsedAgent: 1; ParsedAgent_2") as raised:
        Team(voters(int, *replies), "vote").answer("How many?")
    assert raised.value.code == "SWARM_CONSENSUS_FAILED" and len(raised.value.results) == len(replies)


def test_most_may_agree_that_there_is_no_answer():
    none = '{"answer": {"no_answer": "It is not said."}}'
    with pytest.raises(NoAnswer):
        Team(voters(int, none, "1", none), "vote").answer("How many?")


def test_a_failed_provider_matters_only_without_a_majority_and_is_asked_again_on_resuming(store):
    down = ModelError("It is down.")
    assert Team(voters(int, down, "1", "1"), "vote").answer("How many?").obj == 1
    team = Team([ParsedAgent(int, ScriptedModel([down, "2"])), *voters(int, "1", "2")], "vote", store=store)
    failed = team.run("How many?")
    assert isinstance(failed.error, ModelError) and team.resume(failed.run_id).content.obj == 2


def test_a_voter_that_runs_out_of_calls_abstains():
    looping = ChatAgent(ScriptedModel(lambda request: calls(("nothing", {}))), limits=Limits(model_calls=2))
    assert Team([looping, says("b", "Yes"), says("c", "Yes")], "vote").answer("Well?") == "Yes"
    assert "model_calls=2" in Team([looping, says("b", "Yes")], "vote").run("Well?").error.message


def test_a_voters_sub_agent_has_no_side_effects_either():
    made = []
    helper = says("helper", calls(("refund", {"amount": 5})), "No.", tools=[refunds(made)])
    voter = says("a", calls(("helper", {"task": "Go."})), "Yes", tools=[helper.as_tool()])
    assert Team([voter, says("b", "Yes")], "vote").answer("Well?") == "Yes" and made == []


def test_plans_whose_private_code_only_prints_vote_with_what_it_printed():
    def vote(*totals):
        coders = [CodeAgent(ScriptedModel([f"```python\nprint({each} + 1)\n```"]), private=True) for each in totals]
        return Team([Plan([Task("sum", each)], name=f"plan{at}") for at, each in enumerate(coders)], "vote").run("?")

    assert vote(700, 800, 800).unwrap()["sum"].answer == "801"
    error = vote(700, 800).error
    assert isinstance(error, Disagreement) and "701" not in error.message


def test_a_team_is_a_member_of_a_team(driver):
    events = []
    panel = Team(voters(int, "1", "1"), "vote", name="panel")
    assert driver.answer(Team([says("front", to("panel")), panel], on_event=events.append), "How many?").obj == 1
    assert sum(isinstance(each, Activity) and each.state == "thinking" for each in events) == 3


def test_a_workflow_a_plan_and_a_tree_are_members():
    @workflow
    def shout(text: str, run: Run) -> Flow[str]:
        return (yield from says("a", "Hi").subflow(text, run)).upper()

    assert Team([says("front", to("shout")), shout]).answer("Hello.") == "HI"
    editor = says("editor", "ACCEPT")
    Team([Plan([Task("sum", *voters(int, "3"))]), editor], "review").answer("Add.")
    assert '{"sum": 3}' in sent(editor)
    assert Team([game_of_24(), game_of_24(strategy="dfs")], "vote").answer("Numbers: 4 6").best.score == 1


# An agent as a typed tool.


def test_a_typed_task_is_validated_and_reaches_a_text_agent_as_json(driver):
    packer = says("packer", "Packed.")
    tasks = {"item": "pen"}, {"item": "pen", "count": "2"}
    replies = [calls(("packer", {"task": each})) for each in tasks]
    boss = says("boss", *replies, "Done.", tools=[packer.as_tool(input_type=Order)])
    refused, made = driver.run(boss, "Pack.").tool_calls
    assert "count" in refused.outcome.error_message and made.outcome.value == "Packed."
    assert json.loads(sent(packer)) == {"item": "pen", "count": 2}
    assert "count" in json.dumps(boss.model.requests[0].tools[0].parameters)


def test_code_calls_a_typed_agent():
    assert coder("result = Clerk({'item': 'pen', 'count': 4})", tools=[Clerk().as_tool()]).answer("Go.").value == 8
