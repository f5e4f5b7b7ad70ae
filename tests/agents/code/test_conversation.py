import asyncio

import pytest

from codeagent import CodeAgent, ConfigurationError, ErrorCode, Limits
from codeagent.agents.code.conversation import MOST_HISTORY
from codeagent.core.events import CodeStarted, Finished, SandboxOutput, Summarised
from codeagent.testing import ScriptedModel
from tests.support.code import everything_sent, writes
from tests.support.runtimes import has_ended, wait_until

SPIN = "x = 'lost'\nprint('spinning', flush=True)\nwhile True: pass"


def talk(*replies, **settings):
    return CodeAgent(writes(*replies), fix_iterations=0, fix_retries=0, **settings).conversation()


def test_variables_history_and_the_process_stay(driver, df):
    pid = "import os\nprint(os.getpid())"
    with talk(f"{pid}\ndf['tip'] = df.fare / 2\nlen(df)", f"{pid}\ndf.tip.sum()", symbols={"df": df}) as chat:
        first, second = driver.answer(chat, "Add tips"), driver.answer(chat, "Their sum?")
    assert (second.value, second.stdout) == (4.5, first.stdout)
    asked, answered = chat.agent.model.requests[1].messages[1:3]
    assert asked.text == "Add tips" and answered.text.endswith("It gave:\n3")
    assert second.program.run(df=df.head(1)).value == 0.5
    wait_until(lambda: has_ended(int(first.stdout)))
    assert "closed" in driver.run(chat, "More?").error.message


def test_an_earlier_result_is_not_the_next_answer(driver):
    with talk("result = 1", "y = 2", "result = y", output_type=int) as chat:
        assert [driver.call(chat, "ask", "Q").value for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("ending", ["1 / 0", "raise NoAnswer('no')", "import os\nos._exit(1)"])
def test_a_failed_question_leaves_nothing(driver, ending):
    with talk("x = result = 1", "x = 2", f"x = 3\n{ending}", "result = x", output_type=int) as chat:
        driver.answer(chat, "First")
        assert not driver.run(chat, "Doomed").success
        assert driver.answer(chat, "Third").value == 1
    assert "Doomed" not in str(chat.agent.model.requests[-1])


def test_a_timed_out_question_leaves_nothing(driver):
    with talk("x = 1", SPIN, "x") as chat:
        chat.ask("First")
        assert driver.run(chat, "Slow", limits=Limits(seconds=0.5)).error.code == ErrorCode.AGENT_TIMEOUT
        assert chat.ask("Third").value == 1


def test_a_dropped_stream_leaves_nothing_but_a_finished_one_counts():
    with talk("x = 1", SPIN, "x") as chat:
        finished = chat.stream("First")
        next(event for event in finished if isinstance(event, Finished))
        spinning = chat.stream("Slow")
        next(event for event in spinning if isinstance(event, SandboxOutput))
        with pytest.raises(ConfigurationError, match="another question"):
            chat.ask("Too soon")
        spinning.close()
        assert chat.ask("Third").value == 1


def test_a_cancelled_task_leaves_nothing():
    async def main():
        spinning = asyncio.Event()

        def notice(event):
            if isinstance(event, CodeStarted) and event.code == SPIN:
                spinning.set()

        async with talk("x = 1", SPIN, "x", on_event=notice) as chat:
            await chat.ask_async("First")
            task = asyncio.create_task(chat.ask_async("Slow"))
            await spinning.wait()
            task.cancel()
            await asyncio.wait([task])
            return (await chat.ask_async("Third")).value

    assert asyncio.run(main()) == 1


@pytest.mark.parametrize("first", [["charge(5)\n1 / 0", "1 / 0"], ["charge(5)\n1 / 0", "0"], ["charge(5)"]])
def test_a_later_question_makes_its_own_host_calls_and_repeats_none(driver, first):
    charges = []

    def charge(amount: int) -> int:
        charges.append(amount)
        return len(charges)

    model = writes(*first, "1 / 0", "charge(5)")
    with CodeAgent(model, symbols={"charge": charge}, fix_iterations=1, fix_retries=0).conversation() as chat:
        driver.run(chat, "Charge")
        assert (driver.answer(chat, "Charge again").value, charges) == (2, [5, 5])


def test_the_history_is_bounded_and_old_names_are_not_forgotten():
    model = ScriptedModel(lambda _: f"```python\nv{len(model.requests)} = 'x' * 9999\nv1\n```")
    with CodeAgent(model).conversation() as chat:
        for number in range(40):
            chat.ask(f"Question {number}")
    sizes = [sum(len(message.text) for message in request.messages) for request in model.requests]
    last = "\n".join(message.text for message in model.requests[-1].messages)
    assert max(sizes) < MOST_HISTORY + 2000
    assert "Question 38" in last and "still applies:\nQuestion 0" in last and "v2," in last
    assert "Question 3" not in [message.text for message in model.requests[-1].messages]


def test_the_prefix_runs_once_and_stays_private():
    with talk("next(count)", "next(count)", code_prefix="count = iter(range(7770, 7779))", private=True) as chat:
        assert [chat.ask("Next?").value for _ in range(2)] == [7770, 7771]
    assert "777" not in everything_sent(chat.agent.model)


def test_an_earlier_answer_that_is_copied_does_not_pass_for_new_data(df):
    with talk("df.fare.sum()", "9.0 / len(df)", symbols={"df": df}) as chat:
        chat.ask("Sum?")
        assert "uses 9" in chat.ask("Mean?").program.why_typed_in


@pytest.mark.parametrize("option", [{"symbols": {"x": 1}}, {"thread": "t"}])
def test_options_that_could_not_apply_are_refused(option):
    with talk() as chat, pytest.raises(ConfigurationError, match="conversation"):
        chat.ask("Q", **option)


def test_questions_are_journalled(tmp_path):
    with talk("x = 1", "x + 1", store=tmp_path / "runs.db") as chat:
        assert [chat.ask("Q").value for _ in range(2)] == [None, 2]
        assert len(chat.agent.store.runs()) == 2


def test_a_rule_in_the_first_question_holds_at_the_fiftieth(driver):
    model, events = ScriptedModel(lambda _: "```python\n'x' * 900\n```"), []
    with CodeAgent(model, on_event=events.append).conversation() as chat:
        for question in ["From now on, give amounts in euros.", *(f"Question {number}" for number in range(49))]:
            driver.answer(chat, question)
    assert "give amounts in euros" in "".join(message.text for message in model.requests[-1].messages)
    assert [event.turns for event in events if isinstance(event, Summarised)][-1] > 30


def test_a_failed_question_leaves_its_side_effects_in_the_history(driver):
    with talk("refund(40)\n1 / 0", "1", symbols={"refund": lambda amount: "refunded"}) as chat:
        driver.run(chat, "Refund me")
        driver.answer(chat, "Well?")
    asked, note = chat.agent.model.requests[-1].messages[1:3]
    assert asked.text == "Refund me" and "refund(40) -> 'refunded'" in note.text
