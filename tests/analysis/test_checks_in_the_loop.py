"""What becomes of a suspicion: the model hears of it once, and the user hears of it if it stands."""

from pathlib import Path

import pytest

from codeagent import ChatAgent, CodeAgent, Limits, Message
from codeagent.teams import Plan, Task
from codeagent.testing import ScriptedModel, calls
from tests.support.analysts import analyst
from tests.support.cli import codeagent
from tests.support.code import everything_sent, told, writes
from tests.support.runtimes import started

SLIP = "result = df[df.city == 'oslo'].price.sum()"
MENDED = "result = df[df.city == 'Oslo'].price.sum()"
FOUND = "No value of 'city' equals 'oslo'. The nearest is 'Oslo'"


def is_warned_of(result):
    return [each.startswith(FOUND) for each in result.warnings] == [True]


@pytest.mark.parametrize("name", ["landlock", "docker"])
def test_a_slip_goes_back_uses_up_no_fix_and_leaves_nothing_behind(name):
    with started(name) as runtime:
        agent = analyst(f"df['price'] *= 2\n{SLIP}", MENDED, fix_iterations=0, fix_retries=0, runtime=runtime)
        result = agent.answer("Revenue?")
    assert (result.answer, result.warnings, result.code) == (9.5, (), MENDED)
    assert f"Line 2: {FOUND}" in told(agent.model)


@pytest.mark.parametrize(
    ("defence", "explanation"),
    [
        (SLIP, ""),
        (Message.assistant("You asked for that spelling."), "You asked for that spelling."),
        (f"{SLIP} + 0", ""),
    ],
)
def test_code_that_the_model_stands_by_is_the_answer_with_a_warning(driver, defence, explanation):
    agent = analyst(SLIP, defence, MENDED)
    result = driver.answer(agent, "Revenue?")
    assert (result.answer, result.explanation, len(agent.model.requests)) == (0, explanation, 2)
    assert is_warned_of(result) and result.error is None


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_the_warning_is_on_the_terminal_and_in_the_report(options):
    analyst()
    ended = codeagent("ask", "Revenue?", "rides.csv", "--report", "out.html", *options, replies=[SLIP, SLIP])
    assert ended.code == 0 and f"Warning: {FOUND}" in ended.err
    assert "No value of &#39;city&#39;" in Path("out.html").read_text().partition("<h2>Warnings</h2>")[2]


@pytest.mark.parametrize("first", [SLIP, "print(df[df.city == 'oslo'])", "df[df.city == 'oslo'].iloc[0]"])
def test_a_private_model_hears_the_kind_and_line_and_the_user_hears_the_rest(first):
    agent = analyst(first, SLIP, SLIP, private=True)
    assert is_warned_of(agent.answer("Revenue?"))
    assert "A check found this in your code:\nLine 1: " in told(agent.model, 1)
    assert "Oslo" not in everything_sent(agent.model) and "Lima" not in everything_sent(agent.model)


@pytest.mark.parametrize(("answer", "rests_on_it"), [("result = len(chosen)", True), (MENDED, False)])
def test_a_slip_in_a_look_is_told_and_is_a_warning_only_if_the_answer_rests_on_it(driver, answer, rests_on_it):
    agent = analyst("chosen = df[df.city == 'oslo']\nprint(len(chosen))", answer, answer)
    result = driver.answer(agent, "Rides?")
    assert f"Line 1: {FOUND}" in told(agent.model, 1)
    assert is_warned_of(result) if rests_on_it else result.warnings == ()


def test_with_no_call_left_the_doubted_answer_stands_with_its_warning(driver):
    agent = analyst(SLIP, MENDED, limits=Limits(model_calls=1))
    result = driver.answer(agent, "Revenue?")
    assert (result.answer, len(agent.model.requests)) == (0, 1) and is_warned_of(result)


def test_a_chat_warns_again_of_an_earlier_slip_only_where_it_bears_on_the_answer():
    first = "chosen = df[df.city == 'oslo']\nresult = len(chosen)"
    with analyst(first, first, "result = len(df)", "result = len(chosen) / len(df)").conversation() as chat:
        assert [is_warned_of(chat.ask(question)) for question in ("Rides?", "All?", "Share?")] == [True, False, True]


def test_checks_can_be_turned_off():
    result = analyst(SLIP, checks=False).answer("Revenue?")
    assert (result.answer, result.warnings) == (0, ())


def test_another_slip_of_the_same_kind_goes_back_too_but_not_for_ever():
    slips = [SLIP.replace("oslo", label) for label in ("oslo", "OSLO", "Olso", "Osloo")]
    assert analyst(*slips[:2], MENDED).answer("Revenue?").answer == 9.5
    agent = analyst(*slips, MENDED)
    assert "Osloo" in agent.answer("Revenue?").warnings[0] and len(agent.model.requests) == 4


def test_a_look_that_makes_up_the_data_is_undone():
    made_up = "import pandas as pd\ndf = pd.DataFrame({'city': ['Oslo'], 'price': [1.0]})\nprint(df)"
    result = analyst(made_up, MENDED, fix_iterations=0, fix_retries=0).answer("Revenue?")
    assert (result.answer, result.warnings) == (9.5, ())


@pytest.mark.parametrize("private", [False, True])
def test_a_calling_model_and_the_next_task_read_the_warnings_unless_the_agent_is_private(private):
    def inner():
        return analyst(SLIP, Message.assistant("You asked for that spelling."), name="sales", private=private)

    caller, writer = ScriptedModel([calls(("sales", {"task": "Revenue?"})), "Done."]), ScriptedModel(["Done."])
    ChatAgent(caller, tools=[inner().as_tool()]).answer("Revenue?")
    Plan([Task("sum", inner()), Task("write", ChatAgent(writer), after=["sum"])]).answer("Revenue?")
    for sent in (repr(caller.requests[-1].messages[-1].parts), everything_sent(writer)):
        assert ("The nearest is" in sent, "that spelling" in sent) == (not private, not private)


@pytest.mark.parametrize("private", [False, True])
def test_another_agent_gets_what_the_code_printed_unless_the_agent_is_private(private):
    def inner():
        return CodeAgent(model=writes("print(6 * 7)"), private=private)

    writer = ScriptedModel(["Done."])
    Plan([Task("sum", inner()), Task("write", ChatAgent(writer), after=["sum"])]).answer("How much?")
    assert ("42" in everything_sent(writer)) is not private
    assert inner().as_tool()("How much?") == (None if private else "42")
