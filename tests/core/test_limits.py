import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from codeagent import ChatAgent, ConfigurationError, ErrorCode, Limits, ModelError
from codeagent.core import limits
from codeagent.core.events import Retry
from codeagent.core.gate import CallPolicy
from codeagent.core.history import BYTES_PER_TOKEN
from codeagent.core.model import Reply
from codeagent.core.usage import Usage
from codeagent.testing import ScriptedModel, calls


def ping():
    return "pong"


def forever(request):
    return calls(("ping", {}))


class Priced(ScriptedModel):
    def cost(self, usage):
        return 0.25


def with_policy(model, **policy):
    model.policy = CallPolicy(**{"backoff": 0, **policy})
    return model


def busy(**details):
    return ModelError("busy", retryable=True, **details)


def test_a_model_that_never_stops_is_stopped_by_default(driver):
    response = driver.run(ChatAgent(ScriptedModel(forever), tools=[ping]), "?")
    assert (response.error.code, response.usage.model_calls) == (ErrorCode.AGENT_MAX_ITERATIONS, 50)


@pytest.mark.parametrize(
    ("limits", "model_calls"),
    [({"model_calls": 3}, 3), ({"tool_calls": 2}, 3), ({"tokens": 6}, 2), ({"dollars": 0.6}, 3), ({"dollars": 0.5}, 2)],
)
def test_each_limit_ends_the_run_and_names_itself(driver, limits, model_calls):
    response = driver.run(ChatAgent(Priced(forever), tools=[ping], limits=Limits(**limits)), "?")
    assert f"{next(iter(limits))}=" in str(response.error)
    assert (response.usage.model_calls, response.usage.cost) == (model_calls, 0.25 * model_calls)


@pytest.mark.parametrize("limits", [{"tokens": 2500}, {"dollars": 2.5}])
def test_a_server_that_reports_no_usage_is_held_to_the_limits(driver, limits):
    class Silent(ScriptedModel):
        def cost(self, usage):
            return usage.total_tokens / 1000 or None

    model = Silent(lambda request: Reply(forever(request), "stop", Usage(), "silent"))
    response = driver.run(ChatAgent(model, tools=[ping], limits=Limits(**limits)), "?" * 1000 * BYTES_PER_TOKEN)
    assert f"{next(iter(limits))}=" in str(response.error)
    assert (response.usage.model_calls, response.usage.total_tokens) == (3, 0)


def test_a_run_can_tighten_limits_but_not_loosen_them():
    agent = ChatAgent(ScriptedModel(forever), tools=[ping], limits=Limits(model_calls=60))
    assert agent.run("?", limits=Limits(model_calls=2)).usage.model_calls == 2
    assert agent.run("?", limits=Limits(model_calls=99)).usage.model_calls == 60
    assert agent.run("?", limits=Limits(tokens=10**6)).usage.model_calls == 60


def test_a_dollar_limit_needs_a_price_for_every_model():
    with pytest.raises(ConfigurationError, match="price"):
        ChatAgent(ScriptedModel([]), limits=Limits(dollars=1))
    agent = ChatAgent(Priced(["a"]), fallback_model=ScriptedModel([]))
    assert isinstance(agent.run("?", limits=Limits(dollars=1)).error, ConfigurationError)
    assert not agent.model.requests


@pytest.mark.parametrize("value", [-1, float("nan"), "5"])
def test_a_limit_must_be_a_number(value):
    with pytest.raises(ConfigurationError, match="seconds"):
        Limits(seconds=value)


def test_the_time_limit_ends_a_run_whose_tool_hangs(driver):
    release = threading.Event()
    agent = ChatAgent(ScriptedModel([calls(("wait", {})), "late"]), tools=[release.wait], limits=Limits(seconds=0.2))
    try:
        assert driver.run(agent, "?").error.code == ErrorCode.AGENT_TIMEOUT
    finally:
        release.set()


def test_transient_failures_are_retried_and_announced(driver):
    heard = []
    model = ScriptedModel([busy(), busy(retry_after=0.01), "at last"])
    assert driver.answer(ChatAgent(model, on_event=heard.append), "?") == "at last"
    first, second = (event for event in heard if isinstance(event, Retry))
    assert first.reset
    assert second.delay >= 0.01


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(busy(), 4), (ModelError("no money", code=ErrorCode.LLM_BILLING), 1), (busy(retry_after=999), 1)],
)
def test_retries_are_bounded(driver, error, attempts):
    model = ScriptedModel([error] * 9)
    assert driver.run(ChatAgent(model), "?").error is error
    assert len(model.requests) == attempts


def test_the_fallback_takes_over_for_the_rest_of_the_run(driver):
    main, spare = ScriptedModel([busy()] * 4), ScriptedModel([calls(("ping", {})), "done"], name="spare")
    response = driver.run(ChatAgent(main, fallback_model=spare, tools=[ping]), "?")
    assert (response.content, response.model, len(main.requests)) == ("done", "scripted:spare", 4)


def test_the_breaker_opens_and_lets_one_call_probe_later():
    model = with_policy(ScriptedModel([busy(), busy(), "up", "up"]), retries=0, breaker_failures=2, breaker_seconds=600)
    agent = ChatAgent(model)
    errors = [agent.run("?").error for _ in range(3)]
    assert (len(model.requests), errors[2].retryable) == (2, True)
    assert "2 times in a row" in str(errors[2])
    model.gate._open_until = 0
    assert [agent.answer("?"), agent.answer("?")] == ["up", "up"]


class Crowded(ScriptedModel):
    """Notes how many calls were in flight at once."""

    def __init__(self):
        super().__init__(lambda request: "ok")
        self.inside, self.crowds = [], []

    def complete(self, request, options):
        self.inside.append(1)
        self.crowds.append(len(self.inside))
        time.sleep(0.01)
        self.inside.pop()
        return super().complete(request, options)

    async def complete_async(self, request, options):
        return await asyncio.to_thread(self.complete, request, options)


def test_concurrency_is_capped_across_threads_and_loops(driver):
    agent = ChatAgent(with_policy(Crowded(), concurrency=2))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: driver.answer(agent, "?"), range(16))) == ["ok"] * 16
    assert max(agent.model.crowds) <= 2


def test_a_caller_that_gives_up_waiting_leaves_no_slot_taken(driver):
    model = with_policy(ScriptedModel(["ok"]), concurrency=1)
    held = model.gate.request_slot()
    assert driver.run(ChatAgent(model), "?", limits=Limits(seconds=0.05)).error.code == ErrorCode.AGENT_TIMEOUT
    model.gate.release(held)
    assert driver.answer(ChatAgent(model), "?") == "ok"


def test_requests_are_paced(driver):
    agent = ChatAgent(with_policy(ScriptedModel(["ok"] * 3), requests_per_minute=1200))
    started = time.monotonic()
    assert [driver.answer(agent, "?") for _ in range(3)] == ["ok"] * 3
    assert time.monotonic() - started >= 0.1 - 2 * time.get_clock_info("monotonic").resolution


def test_a_coarse_clock_that_shows_a_last_tick_counts_as_out_of_time(monkeypatch):
    monkeypatch.setattr(limits, "_CLOCK_ERROR", 1000)
    assert ChatAgent(ScriptedModel(["ok"]), limits=Limits(seconds=2000)).run("?").success
    assert ChatAgent(ScriptedModel(["ok"]), limits=Limits(seconds=500)).run("?").error.code == ErrorCode.AGENT_TIMEOUT
