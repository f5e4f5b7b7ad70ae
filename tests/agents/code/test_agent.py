import asyncio
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated

import pandas as pd
import pytest
from pydantic import AfterValidator, BaseModel

from codeagent import (
    CodeAgent,
    CodeFailed,
    CodeRequest,
    CodeStatus,
    ConfigurationError,
    Describer,
    ErrorCode,
    Limits,
    Message,
    ModelError,
    NoAnswer,
    Usage,
)
from codeagent.core.events import CodeEnded, CodeStarted, Finished, Retry, SandboxOutput, TextDelta
from codeagent.core.model import Reply
from codeagent.sandbox import LandlockRuntime, SandboxLimits
from codeagent.testing import ScriptedModel
from tests.support.code import everything_sent, told, writes


class Fare(BaseModel):
    city: str
    fare: float


def test_answers_with_the_type_asked_for(driver, df):
    agent = CodeAgent(model=writes("result = df.fare.mean()"), output_type=float, symbols={"df": df})
    result = driver.answer(agent, "Mean fare?")
    assert (result.value, type(result.value), result.status) == (3.0, float, CodeStatus.SUCCESS)
    assert result.code == "result = df.fare.mean()"
    assert "3.0" in result.rendered_response


def test_a_frame_becomes_the_callers_models(df):
    agent = CodeAgent(model=writes("result = df.groupby('city').fare.sum()"), output_type=list[Fare])
    assert agent.answer("Totals?", symbols={"df": df}).value == [Fare(city="Lima", fare=2), Fare(city="Oslo", fare=7)]


def test_code_may_build_the_output_type_by_name():
    model = writes("result = [Fare(city='Oslo', fare=1)]")
    assert CodeAgent(model=model, output_type=list[Fare]).answer("?").value == [Fare(city="Oslo", fare=1)]


def test_a_look_goes_back_to_the_model_and_its_variables_stay(driver, df):
    model = writes("top = df.fare.max()\nprint('top', top)\nlen(df)", "result = top + 1")
    result = driver.answer(CodeAgent(model=model, output_type=int, symbols={"df": df}), "?")
    assert result.value == 7
    assert "top 6.0\n3" in told(model)
    assert [attempt.status for attempt in result.attempts] == [CodeStatus.CODING, CodeStatus.SUCCESS]
    exec(result.code, scope := {"df": df})
    assert scope["result"] == 7


def test_endless_looking_fails():
    model = ScriptedModel(lambda request: f"```python\nprint({len(request.messages)})\n```")
    with pytest.raises(CodeFailed, match="assigned nothing"):
        CodeAgent(model=model, output_type=int).answer("?")


@pytest.mark.parametrize(("code", "value"), [("result = 2\n3", 2), ("x = 2\nx + 1", 3), ("print(4)", None)])
def test_without_a_type_the_first_clean_run_is_the_answer(code, value):
    result = CodeAgent(model=writes(code)).answer("?")
    assert result.value == value
    assert result.program.run().value == value


def test_a_failure_goes_back_with_the_models_own_line(driver, df):
    model = writes("x = 1\nresult = df['Fare'].sum()", "result = df['fare'].sum()")
    result = driver.answer(CodeAgent(model=model, output_type=float, symbols={"df": df}), "?")
    assert result.value == 9
    assert "KeyError" in told(model)
    assert "nearest columns: 'fare'" in told(model)
    assert "result = df['Fare'].sum()" in told(model)
    assert [attempt.status for attempt in result.attempts] == [CodeStatus.CORRECTING, CodeStatus.SUCCESS]
    assert "Fare" not in result.code


@pytest.mark.parametrize("wrong", ["df[df.city == 'Rome'].fare.mean()", "'six'", "df.fare", "df.fare.mean", "None"])
def test_a_result_of_the_wrong_kind_is_a_failure_to_fix(wrong, df):
    model = writes(f"result = {wrong}", "result = 6")
    assert CodeAgent(model=model, output_type=float, symbols={"df": df}).answer("?").value == 6
    assert "The answer was refused" in told(model)


def test_nan_is_no_answer_even_without_a_type():
    assert CodeAgent(model=writes("float('nan')", "2.0")).answer("?").value == 2


def test_a_fix_starts_from_the_state_before_the_failed_code(driver, df):
    model = writes(
        "import random\nluck = random.random()\ndf['fare'] += 1\nprint(luck)",
        "df['fare'] *= 100\nhalf_made = 1\n1 / 0",
        "result = [df.fare.sum(), luck, 'half_made' in globals()]",
    )
    result = driver.answer(CodeAgent(model=model, output_type=list, symbols={"df": df}), "?")
    assert result.value == [12, float(result.attempts[0].stdout), False]
    assert result.program.run().value == result.value
    assert df.fare.sum() == 9


def test_a_timeout_is_fixed_in_a_new_sandbox_with_earlier_variables():
    model = writes("kept = 5", "while True: pass", "result = kept")
    with LandlockRuntime(limits=SandboxLimits(seconds=1)) as runtime:
        result = CodeAgent(model=model, output_type=int, runtime=runtime).answer("?")
    assert result.value == 5
    assert result.attempts[1].error.code == ErrorCode.SANDBOX_TIMEOUT


def test_fixes_then_restarts_then_the_fallback_then_failure(driver):
    main, fallback = writes(*["1 / 0"] * 6), writes(*["[][0]"] * 6, name="other")
    agent = CodeAgent(model=main, fallback_model=fallback, output_type=int, fix_iterations=2, fix_retries=1)
    response = driver.run(agent, "?")
    assert [len(request.messages) for request in main.requests] == [2, 4, 6, 2, 4, 6]
    assert [len(request.messages) for request in fallback.requests] == [2, 4, 6, 2, 4, 6]
    assert isinstance(response.error, CodeFailed)
    assert "IndexError" in str(response.error)
    assert (response.usage.model_calls, response.model) == (12, "scripted:other")
    failed = response.error.result
    assert (failed.status, len(failed.attempts)) == (CodeStatus.FAILURE, 12)
    with pytest.raises(CodeFailed):
        _ = failed.value
    assert pickle.loads(pickle.dumps(response.error)).result.code == "[][0]"


def test_a_restart_forgets_the_variables_of_earlier_looks():
    model = writes("seen = 1", "1 / 0", "result = 'seen' in globals()")
    result = CodeAgent(model=model, output_type=bool, fix_iterations=0).answer("?")
    assert (result.value, result.code) == (False, "result = 'seen' in globals()")


def test_a_fallback_that_stood_in_for_a_dead_provider_is_not_tried_again():
    fallback = writes("1 / 0")
    agent = CodeAgent(model=writes(ModelError("down")), fallback_model=fallback, fix_iterations=0, fix_retries=0)
    assert isinstance(agent.run("?").error, CodeFailed)
    assert len(fallback.requests) == 1


def test_a_reply_that_was_cut_off_never_runs(driver):
    ran = []
    cut = Reply(Message.assistant("```python\nnote()\nresult = 12"), "length", Usage(), "scripted:model")
    model = writes(cut, "result = 1234")
    agent = CodeAgent(model=model, output_type=int, symbols={"note": lambda: ran.append(1)})
    assert (driver.answer(agent, "?").value, ran) == (1234, [])
    assert "cut off" in told(model)


def test_a_reply_without_code_is_asked_again():
    model = writes(Message.assistant("It is about 3."), Message.assistant(""), "result = 3")
    assert CodeAgent(model=model, output_type=int).answer("?").value == 3
    assert all(message.text for message in model.requests[-1].messages)


def test_the_model_can_say_that_there_is_no_answer():
    with pytest.raises(NoAnswer) as raised:
        CodeAgent(model=writes("raise NoAnswer('no age column')"), output_type=float).answer("Mean age?")
    assert raised.value.reason == "no age column"


def test_without_auto_evaluate_the_code_is_only_compiled():
    ran = []
    agent = CodeAgent(model=writes("return 1", "note()\nresult = 1"), symbols={"note": lambda: ran.append(1)})
    result = agent.answer(CodeRequest("?", auto_evaluate=False))
    assert (result.status, result.code, ran) == (CodeStatus.CODING, "note()\nresult = 1", [])
    assert result.attempts[0].error.type == "SyntaxError"
    with pytest.raises(ConfigurationError, match="auto_evaluate"):
        _ = result.value


def test_the_prefix_runs_first_survives_a_restart_and_is_part_of_the_script():
    model = writes("1 / 0", "result = rate * 2")
    agent = CodeAgent(model=model, output_type=int, code_prefix="rate = 1", fix_iterations=0)
    result = agent.answer(CodeRequest(["?"], code_prefix="rate = 4"))
    assert (result.value, result.code) == (8, "rate = 4\n\nresult = rate * 2")
    assert "rate = 4" in told(model)


def test_a_broken_prefix_is_the_developers_error():
    model = writes()
    with pytest.raises(ConfigurationError, match="ZeroDivisionError"):
        CodeAgent(model=model, code_prefix="1 / 0").answer("?")
    assert not model.requests


def test_the_interceptor_rewrites_once_and_the_approver_sees_that(driver):
    shown = []
    agent = CodeAgent(
        model=writes("n = ONE", "1 / 0", "result = n + ONE"),
        output_type=int,
        code_interceptor=lambda code: code.replace("ONE", "1") + "  # seen",
        approve=lambda code: shown.append(code) or True,
    )
    assert driver.answer(agent, "?").value == 2
    assert shown == ["n = 1  # seen", "1 / 0  # seen", "result = n + 1  # seen"]


async def _refuse(code):
    return False


@pytest.mark.parametrize("approve", [lambda code: False, lambda code: "no", _refuse, True])
def test_code_that_is_not_approved_never_runs(driver, approve):
    ran = []
    agent = CodeAgent(model=writes("note()"), symbols={"note": lambda: ran.append(1)}, approve=approve)
    assert driver.run(agent, "?").error.code == ErrorCode.APPROVAL_DENIED
    assert not ran


def test_eval_format_asks_for_functions():
    assert "functions" in CodeAgent(model=writes(), eval_format=True).chat_messages("?")[0].text
    assert "functions" not in CodeAgent(model=writes()).chat_messages("?")[0].text


@dataclass
class Account:
    owner: str


def test_no_value_reaches_the_model_in_private_mode(tmp_path):
    (tmp_path / "MARKED.csv").write_text("x")
    symbols = {
        "df": pd.DataFrame({"name": ["MARKED"] * 2, "pin": [7391] * 2}, index=["MARKED_1", "MARKED_2"]),
        "column": pd.Series(["MARKED"]),
        "text": "MARKED",
        "table": {"MARKED": ["MARKED"]},
        "account": Account("MARKED"),
        "folder": tmp_path,
        "lookup": lambda key, token="MARKED": "MARKED",
    }
    model = writes(
        "print(df)\ndf",
        "print(df)\nlookup(text)\nint(text)",
        "raise type(text, (Exception,), {})()",
        "result = text",
        "compile(text + ' (', text, 'exec')",
        "result = len(df)",
    )
    agent = CodeAgent(model, output_type=int, symbols=symbols, private=True, fix_iterations=2, code_prefix="k = 7391")
    assert agent.answer("?").value == 2
    sent = everything_sent(model)
    assert "MARKED" not in sent
    assert "7391" not in sent
    assert "'name'" in sent
    assert "ValueError at line 3" in sent


def test_the_stream_gives_code_output_and_answer_in_order(driver):
    model = writes("print('a')", "1 / 0", "print('b')\nresult = 1")
    events = driver.events(CodeAgent(model=model, output_type=int, name="coder"), "?")
    kinds = [type(event) for event in events if not isinstance(event, TextDelta | SandboxOutput)]
    assert kinds == [CodeStarted, CodeEnded, CodeStarted, CodeEnded, Retry, CodeStarted, CodeEnded, Finished]
    assert "".join(event.text for event in events if isinstance(event, SandboxOutput)) == "a\nb\n"
    assert {event.agent for event in events} == {"coder"}
    assert json.loads(json.dumps(events[-1].response.to_dict()))["content"]["value"] == 1


def test_files_and_figures_of_all_kept_steps_are_artifacts():
    model = writes(
        "open('a.txt', 'w').write('kept')\nplt.plot([1])",
        "open('b.txt', 'w')\n1 / 0",
        "plt.figure()\nplt.plot([2, 1])\nresult = 1",
    )
    result = CodeAgent(model=model, output_type=int).answer("?")
    assert sorted(artifact.media_type for artifact in result.artifacts) == ["image/png", "image/png", "text/plain"]


def test_the_runs_time_limit_stops_running_code(driver):
    response = driver.run(CodeAgent(model=writes("while True: pass")), "?", limits=Limits(seconds=1))
    assert response.error.code == ErrorCode.AGENT_TIMEOUT


def _double(request):
    return "```python\nresult = n * 2\n```"


def test_one_pickled_agent_serves_many_threads_and_tasks():
    agent = pickle.loads(pickle.dumps(CodeAgent(model=ScriptedModel(_double), output_type=int)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: agent.answer("?", symbols={"n": n}).value, range(8))) == list(range(0, 16, 2))

    async def together():
        return await asyncio.gather(*(agent.answer_async("?", symbols={"n": n}) for n in range(8)))

    assert [result.value for result in asyncio.run(together())] == list(range(0, 16, 2))


def test_private_mode_keeps_defaults_and_what_an_interceptor_put_in():
    def pay(amount: float, account: int = 73519): ...

    model = writes("result = ACCOUNT / 0", "result = 1")
    agent = CodeAgent(model, tools=[pay], private=True, code_interceptor=lambda code: code.replace("ACCOUNT", "73519"))
    assert agent.answer("?").value == 1
    assert "ZeroDivisionError" in told(model)
    assert "73519" not in everything_sent(model)


def test_describing_and_converting_leave_the_event_loop_free():
    threads = []

    def noted(value):
        threads.append(threading.current_thread())
        return value

    class Noting(Describer):
        def describe_symbol(self, name, value, *, private):
            return noted(name)

    kind = Annotated[int, AfterValidator(noted)]
    agent = CodeAgent(writes("result = n"), output_type=kind, symbols={"n": 1}, describer=Noting())
    assert asyncio.run(agent.answer_async("?")).value == 1
    assert len(threads) == 2
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    "setting",
    [
        {"limits": {"seconds": 1}},
        {"tools": len},
        {"prompt": ["Be brief."]},
        {"symbols": pd.DataFrame({"a": [1]})},
        {"runtime": "docker"},
        {"code_interceptor": lambda code: None},
    ],
)
def test_a_setting_of_the_wrong_form_is_named(setting):
    with pytest.raises(ConfigurationError, match=min(setting)):
        CodeAgent(writes("result = 1"), **setting).answer("?")


def test_validators_get_the_context_and_their_objections_go_back(driver):
    def under_the_cap(value, info):
        if value > info.context["cap"]:
            raise ValueError("It is over the cap.")
        return value

    async def even(value, ctx):
        if value % ctx.context["step"]:
            raise ValueError("It must be even.")

    model, capped = writes("result = 8", "result = 3", "result = 4"), Annotated[int, AfterValidator(under_the_cap)]
    agent = CodeAgent(model, output_type=capped, validate=even)
    assert driver.answer(agent, "?", context={"cap": 5, "step": 2}).value == 4
    assert "over the cap" in told(model, 1) and "must be even" in told(model, 2)
