import itertools
import threading
from pathlib import Path

import pandas as pd
import pytest

from codeagent import CodeAgent, CodeFailed, ConfigurationError, Disagreement, Limits, NoAnswer, Store, tool
from codeagent.agents.code import samples
from codeagent.testing import ScriptedModel
from tests.support.analysts import analyst
from tests.support.cli import codeagent
from tests.support.code import writes

MEAN, SUM = "result = df.price.mean()", "result = df.price.sum()"


def sampling(*scripts):
    """A model that follows one script for each sample. A sample is known by the comment in its first reply."""
    turns, lock = itertools.cycle(range(len(scripts))), threading.Lock()

    def reply(request):
        own = [message.text for message in request.messages[::-1] if message.role == "assistant"]
        if not own:
            with lock:
                number, step = next(turns), 0
        else:
            number, step = map(int, own[0].split("# ")[1].split()[:2])
        return f"```python\n# {number} {step + 1}\n{scripts[number][step]}\n```"

    return ScriptedModel(reply)


def test_the_majority_is_the_answer(driver):
    model = writes(SUM, MEAN, "result = sum(df.price) / len(df) * (1 + 1e-13)")
    response = driver.run(analyst(model=model, samples=3), "Mean?")
    result = response.unwrap()
    assert (result.value, result.agreement, result.program.run().value) == (pytest.approx(4), (2, 3), result.value)
    assert sorted(request.temperature or 0 for request in model.requests) == [0, 0.7, 0.7]
    assert len(response.messages) == 9 and result.usage == response.usage


def test_no_majority_is_a_refusal_that_holds_the_rivals(driver):
    error = driver.run(analyst(SUM, MEAN, "raise NoAnswer('no prices')", samples=3), "Mean?").error
    assert isinstance(error, Disagreement) and error.code == "SWARM_CONSENSUS_FAILED"
    assert {each.code: each.value for each in error.results if not each.error} == {SUM: 16, MEAN: 4}
    assert [each.error.type for each in error.results if each.error] == ["NoAnswer"]
    assert isinstance(driver.run(analyst(SUM, MEAN, samples=2), "?").error, Disagreement)


def test_a_majority_may_refuse_and_all_may_fail():
    with pytest.raises(NoAnswer):
        analyst("raise NoAnswer('a')", MEAN, "raise NoAnswer('b')", samples=3).answer("?")
    with pytest.raises(CodeFailed, match="ZeroDivisionError"):
        analyst("1/0", "1/0", samples=2, fix_iterations=0, fix_retries=0).answer("?")


def test_samples_start_from_one_snapshot_and_never_meet(driver, runtime, runtime_name):
    script = ["rows.append(1)\nprint(rows)", "rows.append(2)\n1 / 0", "result = [*rows, stamp]"]
    can_fork = runtime_name != "unconfined"  # Without forks the prefix runs again, so it has to be repeatable.
    prefix = f"import random, time\nstamp = {'time.time_ns()' if can_fork else 'random.getrandbits(32)'}"
    settings = {"symbols": {"rows": [0]}, "code_prefix": prefix, "output_type": list[int], "runtime": runtime}
    response = driver.run(CodeAgent(sampling(script, script, script), samples=3, **settings), "?")
    assert (response.unwrap().value[:-1], response.unwrap().agreement) == ([0, 1], (3, 3))


@pytest.mark.parametrize(
    ("left", "right", "agree"),
    [
        ("df.groupby('city').price.sum()", "df.groupby('city').price.sum().iloc[::-1].rename('x').reset_index()", True),
        ("df.groupby('city').price.sum()", "{'Oslo': 9.5, 'Lima': 6.5}", True),
        (
            "df.groupby('city').sum()",
            "df.groupby('city', as_index=False).sum().iloc[::-1].reset_index(drop=True)",
            True,
        ),
        ("df.groupby('city').price.sum()", "{'Oslo': 6.5, 'Lima': 9.5}", False),
        ("['Oslo', 'Lima']", "['Lima', 'Oslo']", False),
        ("df.groupby('city').price.sum()", "df.groupby('city').price.sum().head(1)", False),
        ("df.assign(a=1, b=2)[['a', 'b']]", "df.assign(a=1, b=2)[['b', 'a']]", True),
        ("df.assign(a=1, b=2)[['a', 'b']]", "df.assign(b=1, a=2)[['b', 'a']]", False),
        ("{'findings': f'It is {len(df)}.'}", "{'findings': f'It is {df.shape[0]}.'}", True),
        ("{'findings': f'It rose {len(df)}%.'}", "{'findings': f'It fell {len(df)}%.'}", False),
        (
            "{'findings': f'It is {len(df)}.', 'tables': {'Rides': df}}",
            "{'findings': f'It is {len(df)}.', 'tables': {'Rides': df.head(1)}}",
            False,
        ),
        ("{'findings': f'It is {len(df)}.'}", "{'findings': f'It is {df.size}.'}", False),
        ("True", "1", False),
        ("10**17", "10**17 + 1", False),
        ("4.0", "4.0001", False),
    ],
)
def test_answers_are_compared_by_value(left, right, agree):
    assert (analyst(f"result = {left}", f"result = {right}", samples=2).run("?").error is None) is agree


def test_one_sample_that_keeps_looking_starves_no_other():
    model = sampling([f"print({n})" for n in range(9)], ["print(1)", MEAN], ["print(2)", MEAN])
    assert analyst(model=model, samples=3, limits=Limits(model_calls=9)).answer("?").agreement == (2, 3)


def test_a_chat_goes_on_with_the_variables_of_the_majority():
    replies = ["x = 1\nresult = 1", "x = 5\nresult = 2", "x = 5\nresult = 2"]
    replies += ["x = 0\nresult = 1", "x = 0\nresult = 2", "x = 0\nresult = 3", *["result = x"] * 3]
    with analyst(*replies, samples=3).conversation() as chat:
        assert chat.ask("?").value == 2
        with pytest.raises(Disagreement):
            chat.ask("?")
        assert chat.ask("?").value == 5
        assert len(chat._sandboxes.open) == 3  # Of nine samples: the live one, and the last two snapshots.


def test_a_stored_run_of_samples_replays_and_keeps_one_turn(driver):
    with Store("runs.db") as store:
        model = sampling(["print(1)", SUM], ["print(2)", MEAN], ["1 / 0", MEAN])
        driver.answer(analyst(model=model, samples=3, store=store), "Mean?", run_id="r", thread="t")
        again = analyst(samples=3, store=store)
        assert driver.call(again, "replay", "r").unwrap().agreement == (2, 3)
        history = "".join(message.text for message in again.chat_messages("And?", thread="t"))
        assert history.count(MEAN) == 1 and SUM not in history


def test_a_function_with_side_effects_cannot_be_sampled():
    def charge() -> int:
        return 1

    with pytest.raises(ConfigurationError, match="charge"):
        CodeAgent(writes(), tools=[charge], samples=2)
    with pytest.raises(ConfigurationError, match="charge"):
        CodeAgent(writes(), samples=2).answer("?", symbols={"charge": charge})
    reads = tool(charge, side_effects=False)
    assert CodeAgent(writes("charge()", "charge()"), tools=[reads], samples=2).answer("?").agreement == (2, 2)


def test_the_command_shows_the_agreement_or_the_rivals():
    analyst()
    assert "2 of 3 samples" in codeagent("ask", "?", "rides.csv", "--samples", 3, replies=[SUM, MEAN, MEAN]).out
    ended = codeagent("ask", "?", "rides.csv", "--samples", 2, "--json", "--report", "a.html", replies=[SUM, MEAN])
    assert (ended.code, ended.out) == (1, "")
    assert f"{SUM}\nIt gave:\n16.0" in ended.err and f"{MEAN}\nIt gave:\n4.0" in ended.err
    assert Path("a.html").exists()


def test_equal_tables_and_tables_of_other_lengths_are_not_taken_apart(monkeypatch):
    table = pd.DataFrame({"city": ["Oslo", "Lima"], "fare": [1.5, None], "paid": [True, False]})
    assert samples.largest_group([table.assign(paid=[1, 0]), table, table[::-1].reset_index(drop=True)]) == [1, 2]
    monkeypatch.delattr(samples, "_rows")
    assert samples.largest_group([table[:1], table, table[["paid", "fare", "city"]]]) == [1, 2]
