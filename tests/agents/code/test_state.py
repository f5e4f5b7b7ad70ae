"""What the model has seen never changes in silence, and no side effect is repeated."""

import os
import re
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pandas as pd
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codeagent import AgentError, Analyst, CodeAgent, ErrorCode, ModelError, Store, tool
from codeagent.core.effects import FingerprintSandbox, ForkSandbox, RunCode
from codeagent.core.errors import ForkUnsafe
from codeagent.sandbox import LandlockRuntime, Sandbox
from codeagent.testing import ScriptedModel
from tests.support.code import everything_sent, told, writes
from tests.support.runtimes import wait_until

DRAWS = {
    "a generator": "import numpy as np\nseen = int(np.random.default_rng().integers(2**60))",
    "an id": "import uuid\nseen = uuid.uuid4().int",
    "the time": "import time\nseen = time.time_ns()",
    "a file": "import os, pathlib\npath = pathlib.Path.cwd() / 'n'\n_ = path.write_text(str(hash(os.urandom(8))))",
}
ANSWER = "result = int(path.read_text()) if 'path' in dir() else seen"


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS.keys())
@pytest.mark.parametrize("failure", ["typo", "import os\nos._exit(1)"])
def test_what_a_look_drew_is_still_there_after_a_failure(driver, draw, failure):
    spoil = "seen = 0\nif 'path' in dir(): path.write_text('0')"
    model = writes(f"{draw}\nprint({ANSWER.removeprefix('result = ')})", *[f"{spoil}\n{failure}"] * 2, ANSWER)
    result = driver.answer(CodeAgent(model, output_type=int), "?")
    assert result.value == int(result.attempts[0].stdout)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS.keys())
def test_without_forks_the_model_is_told_that_it_is_gone(draw, no_forks):
    model = writes("kept = 5", draw, "typo", ANSWER, "result = kept")
    assert CodeAgent(model, output_type=int).answer("?").value == 5
    assert "came out differently, so what it made is gone" in told(model)


def test_code_that_cannot_be_forked_is_run_again_from_the_last_snapshot(driver):
    started = []
    threaded = (
        "import threading, time\nthreading.Thread(target=time.sleep, args=[60], daemon=True).start()\nn = seen + 1"
    )
    model = writes(DRAWS["an id"] + "\nprint(seen)", threaded, "typo", "result = n")

    def watch(step):
        if isinstance(step.effect, RunCode):
            started.append(step.effect.code)

    result = driver.answer(CodeAgent(model, output_type=int, interceptors=[watch]), "?")
    assert result.value == int(result.attempts[0].stdout) + 1
    assert started[1:] == [threaded, "typo", threaded, "result = n"]


def test_a_restart_and_a_failed_question_go_back_to_their_snapshots(driver):
    replies = ["print(seen)", "seen = 0", "typo", "seen = 1", "typo", "result = seen"]
    agent = CodeAgent(writes("result = 0", *replies), output_type=int, fix_iterations=0, code_prefix=DRAWS["an id"])
    with agent.conversation() as chat:
        driver.answer(chat, "First")
        printed = driver.run(chat, "Doomed").error.result.attempts[0].stdout
        assert driver.answer(chat, "Third").value == int(printed)


def test_a_fix_that_draws_a_new_key_does_not_charge_twice(driver):
    charges = []

    def charge(amount: int, key: str) -> int:
        charges.append(key)
        return len(charges)

    def reply(request):
        code = "import uuid\nreceipt = charge(5, str(uuid.uuid4()))\nresult = "
        if earlier := re.search(r"other arguments: (charge\(.*?\)) -> 1", request.messages[-1].text):
            return f"result = {earlier[1]}"
        return code + ("reciept" if len(request.messages) == 2 else "receipt")

    assert (
        driver.answer(CodeAgent(ScriptedModel(reply), output_type=int, tools=[charge]), "?").value == len(charges) == 1
    )


def test_a_long_conversation_holds_few_processes():
    model = ScriptedModel(lambda _: f"n += 1\nresult = n // {len(model.requests) % 2}")
    before = set(psutil.Process().children())  # Other runtimes' templates, which may still be forking spares.
    with LandlockRuntime() as runtime, CodeAgent(model, runtime=runtime, symbols={"n": 0}).conversation() as chat:
        assert [chat.ask("Next").value for _ in range(30)] == list(range(1, 31))
        # The template, its spares, the sandbox and one snapshot.
        own = set(psutil.Process().children()) - before
        wait_until(lambda: 0 < sum(1 + len(each.children(recursive=True)) for each in own) <= 7)


STATEMENTS = {
    "fixed": "got.append(('{name}', order('{name}')))",
    "drawn": "key = uuid.uuid4().hex\ngot.append((key, order(key)))",
    "read": "key = uuid.uuid4().hex[:6]\nassert price(key) == key.upper()",
    "plain": "got.append(got[-1]) if got else None",
}
ENDINGS = {"look": "print(got)", "typo": "typo", "killed": "os._exit(9)", "outage": "print(got)"}
PIECES = st.tuples(
    st.lists(st.tuples(st.sampled_from(list(STATEMENTS)), st.sampled_from("ab")), max_size=3),
    st.sampled_from(list(ENDINGS)),
)


@settings(max_examples=30)
@given(st.lists(PIECES, min_size=1, max_size=4), st.booleans())
def test_whatever_fails_every_result_belongs_to_its_call_and_no_order_is_made_unawares(pieces, forks):
    receipts, replies, times_told = [], [], []

    def order(key: str) -> int:
        receipts.append(key)
        times_told.append(len(model.requests))
        return len(receipts) - 1

    for number, (statements, ending) in enumerate(pieces):
        body = [STATEMENTS[kind].format(name=name) for kind, name in statements]
        replies.append(
            "\n".join([f"import os, uuid  # {number}", "got = globals().get('got', [])", *body, ENDINGS[ending]])
        )
        replies += [ModelError("Down.")] * (ending == "outage")
    model = writes(*replies, *["result = globals().get('got', [])"] * 3)
    tools = [order, tool(lambda key: key.upper(), name="price", side_effects=False)]
    agent = CodeAgent(model, output_type=list[tuple[str, int]], tools=tools, fix_iterations=9, store=Store(":memory:"))
    with patch.object(Sandbox, "fork", Sandbox.fork if forks else lambda _: (_ for _ in ()).throw(ForkUnsafe("No."))):
        while isinstance((response := agent.run("?", run_id="r")).error, ModelError):
            pass
    result = response.unwrap()
    assert all(receipts[receipt] == key for key, receipt in result.value)
    # What the latest look printed is the answer, unless the model was told that it is gone.
    looks = [at for at, each in enumerate(result.attempts) if each.status == "CODING"]
    if looks and not any(each.error and each.error.type == "StateLost" for each in result.attempts[looks[-1] :]):
        assert repr(result.value) == result.attempts[looks[-1]].stdout.strip()
    # The piece of code that made an order had first got back every earlier one.
    for receipt, request in enumerate(times_told):
        if request in _requests_of_looks(model, result):
            assert all(f", {earlier})" in _requests_of_looks(model, result)[request] for earlier in range(receipt))
    # An order that is not in the answer was told to the model.
    for receipt in set(range(len(receipts))) - {receipt for _, receipt in result.value}:
        assert f"order({receipts[receipt]!r}) -> {receipt}" in everything_sent(model)
    assert agent.replay("r").unwrap().value == result.value


def _requests_of_looks(model, result):
    """What each look printed, by the number of the request that it answered."""
    answered = [at for at, each in enumerate(model.requests, 1) if model.requests[at : at + 1] != [each]]
    return {at: each.stdout for at, each in zip(answered, result.attempts, strict=True) if each.status == "CODING"}


def test_an_analysts_questions_share_its_data_and_nothing_else(driver, tmp_path):
    pd.DataFrame({"fare": [1, 2]}).to_csv(path := tmp_path / "rides.csv", index=False)
    code = (
        "import os, random\n"
        "result = [int(df.fare.sum()) + extra, 'left' in dir(), os.path.exists('note'), random.random()]"
        "\ndf['fare'] = left = 0\nopen('note', 'w').close()"
    )
    analyst = Analyst(path, model=ScriptedModel(lambda _: code))
    answers = [driver.answer(analyst, "?", symbols={"extra": 10}).value]
    os.truncate(path, 0)  # It is not read again.
    with ThreadPoolExecutor(3) as pool:
        answers += pool.map(lambda _: driver.answer(analyst, "?", symbols={"extra": 10}).value, range(5))
    assert [answer[:3] for answer in answers] == [[13, False, False]] * 6
    assert len({answer[3] for answer in answers}) == 6


def test_an_analyst_outlives_the_sandbox_that_holds_its_data(tmp_path):
    (path := tmp_path / "rides.csv").write_text("fare\n1\n2\n")
    with LandlockRuntime() as runtime:
        analyst = Analyst(path, model=ScriptedModel(lambda _: "result = int(df.fare.sum())"), runtime=runtime)
        assert analyst.answer("?").value == 3
        runtime.close()
        assert analyst.answer("?").value == 3
        assert analyst.answer("?", symbols={"df": pd.DataFrame({"fare": [7]})}).value == 7


def test_a_question_that_gets_a_sandbox_forked_ahead_has_its_own_seed_symbols_and_names(tmp_path):
    (path := tmp_path / "rides.csv").write_text("city,fare\nOslo,1\nLima,2\n")
    code = "import random\nresult = [sorted(name for name in dir() if name[0] != '_'), twice(n), random.random()]"
    analyst = Analyst(path, model=ScriptedModel(lambda _: code))
    for n in range(4):
        symbols = {"n": n, "twice": lambda value: 2 * value}
        result = analyst.answer("?", symbols=symbols)
        assert result.value[:2] == [["df", "n", "random", "twice"], 2 * n]
        assert result.program.run(**symbols).value == result.value
        if n:
            wait_until(lambda: analyst._sandboxes._spare)


def test_a_look_that_was_lost_may_be_made_again(no_forks):
    look = "import uuid\nseen = uuid.uuid4().int\nprint(seen)"
    model = writes(look, "typo", look, look, "result = seen")
    result = CodeAgent(model, output_type=int, fix_iterations=1, fix_retries=0).answer("?")
    assert [each.error and each.error.type for each in result.attempts] == [None, "NameError", "StateLost", None, None]
    assert (result.value, result.code.count("uuid4")) == (int(result.attempts[3].stdout), 1)


def test_a_last_expression_that_the_model_saw_must_come_out_the_same(no_forks):
    look = "import os\nos.environ['ID'] = os.urandom(8).hex()\nos.environ['ID']"
    model = writes(look, "typo", "result = os.environ['ID']", "result = 'gone'")
    assert CodeAgent(model, output_type=str).answer("?").value == "gone"
    assert "it printed something else" in told(model)


@pytest.mark.parametrize("private", [False, True])
def test_later_questions_are_told_of_lost_code(no_forks, private):
    drawn = "import os\nrows.append(os.urandom(8).hex())\nresult = 1"
    model = writes(drawn, "typo", "result = 2", "result = 2", "result = len(rows)")
    with CodeAgent(model, output_type=int, symbols={"rows": []}, private=private).conversation() as chat:
        assert [chat.ask("?").value for _ in range(3)] == [1, 2, 0]
    assert "earlier questions was undone" in told(model)
    assert ("rows.append" in told(model)) != private


def test_a_failed_question_leaves_no_variables_though_earlier_ones_were_lost(no_forks):
    drawn = "import os\nseen = os.urandom(8)\nresult = 1"
    model = writes(drawn, "typo", "left = 1", "left = 1", ModelError("Down."), "result = int('left' in dir())")
    with CodeAgent(model, output_type=int).conversation() as chat:
        chat.ask("?")
        assert isinstance(chat.run("?").error, ModelError)
        assert chat.ask("?").value == 0


@pytest.mark.parametrize("during", [ForkSandbox, FingerprintSandbox, RunCode])
def test_a_question_that_is_stopped_costs_no_earlier_variables(no_forks, during):
    errors = []

    def stop_once(step):
        if isinstance(step.effect, during) and errors:
            raise errors.pop()

    model = writes("result = kept = 5", "result = kept = 6", "typo", "result = kept")
    with CodeAgent(model, output_type=int, interceptors=[stop_once]).conversation() as chat:
        chat.ask("?")
        errors.append(AgentError("Stopped.", code=ErrorCode.AGENT_TIMEOUT))
        assert chat.run("?").error.code is ErrorCode.AGENT_TIMEOUT
        assert chat.ask("?").value == 5


def test_a_failed_first_question_does_not_repeat_the_calls_of_the_prefix():
    logins = []
    agent = CodeAgent(writes(ModelError("Down."), "1"), symbols={"login": logins.append}, code_prefix="login('ada')")
    with agent.conversation() as chat:
        assert chat.run("?").error and chat.ask("?").value == 1
    assert logins == ["ada"]


def test_a_private_model_is_told_why_a_call_was_refused():
    charges = []
    fresh = "import uuid\ncharge(amount, str(uuid.uuid4()))\n"
    model = writes(f"{fresh}typo", f"{fresh}result = 1", "result = 1")
    symbols = {"amount": 4321, "charge": lambda amount, key: charges.append(key) or "receipt-77"}
    assert CodeAgent(model, output_type=int, symbols=symbols, private=True).answer("?").value == 1
    assert "with other arguments" in told(model) and "leave the call out" in told(model)
    (key,) = charges
    assert not any(secret in everything_sent(model) for secret in ("4321", "receipt-77", key))


def test_a_run_resumes_without_a_function_that_its_failed_code_called():
    store, charges = Store(":memory:"), []
    model = writes("charge(5)\ntypo", "charge(5)\ntypo", ModelError("Down."))
    symbols = {"charge": lambda amount: charges.append(amount)}
    assert CodeAgent(model, output_type=int, symbols=symbols, store=store).run("?", run_id="r").error
    resumed = CodeAgent(writes("result = 1"), output_type=int, store=store).resume("r")
    assert (resumed.unwrap().value, charges) == (1, [5])


def test_an_analyst_works_in_a_host_that_forked_during_a_question(tmp_path):
    (tmp_path / "rides.csv").write_text("fare\n1\n2\n")
    analyst = Analyst(tmp_path / "rides.csv", model=writes("result = len(df)", "result = len(df)"))
    inside, go_on, fork = threading.Event(), threading.Event(), Sandbox.fork

    def slow_fork(*args, **kwargs):
        inside.set()
        assert go_on.wait(60)
        return fork(*args, **kwargs)

    with ThreadPoolExecutor(1) as pool:
        with patch.object(Sandbox, "fork", slow_fork):
            asking = pool.submit(analyst.answer, "?")
            assert inside.wait(60)
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if not child:
            try:
                signal.alarm(60)
                os._exit(analyst.answer("?").value)
            finally:
                os._exit(1)
        go_on.set()
        assert asking.result().value == os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
