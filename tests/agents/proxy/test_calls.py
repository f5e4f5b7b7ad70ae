from __future__ import annotations

import asyncio
import base64
import inspect
import io
import math
import pickle
from collections.abc import Awaitable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path
from typing import Any, Literal, Protocol

import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from codeagent import ConfigurationError, ErrorCode, LimitExceeded, Limits, NoAnswer, ParseError, ProxyAgent, tool
from codeagent.agents.images.input import ImageAndText
from codeagent.core.events import Finished
from codeagent.core.messages import Image
from codeagent.store import pause
from codeagent.testing import ScriptedModel, calls
from tests.support.model_server import ModelServer
from tests.support.proxies import answer, answers, sent


class Mood(BaseModel):
    label: Literal["good", "bad"]


class Order(BaseModel):
    cents: int = Field(description="With tax.")
    day: date


class Reviews(Protocol):
    """Reads reviews of kettles."""

    def mood(self, text: str) -> Mood:
        """How the writer feels."""

    async def mood_async(self, text: str) -> Mood: ...

    def later(self, text: str) -> Awaitable[int]: ...

    def every_kind(self, a: int, /, b: str = "x", *rest: int, key: bool, limit: int = ..., **more: float) -> int: ...

    def total(self, orders: Iterable[Order]) -> int: ...

    def nested(self, rows: list[Iterable[int]] | None) -> Iterable[int] | None: ...

    def anything(self, value: Any) -> int: ...

    def look(self, photo: PIL.Image.Image, others: Sequence[ImageAndText | bytes] = ()) -> int: ...


GOOD = {"label": "good"}


def test_a_call_sends_its_arguments_and_docstrings_and_returns_the_type():
    model = answers(GOOD)
    assert ProxyAgent(Reviews, model, prompt="Be fair.").create().mood("Boils “fast”") == Mood(label="good")
    assert sent(model) == {"text": "Boils “fast”"}
    system = model.requests[0].messages[0].text
    for words in ("Be fair.", "Reads reviews of kettles.", "How the writer feels.", "Do not make up facts"):
        assert words in system
    assert "every_kind" not in system


def test_async_methods_are_coroutine_functions_with_their_signatures():
    proxy = ProxyAgent(Reviews, answers(GOOD, 3)).create()
    assert inspect.iscoroutinefunction(proxy.mood_async)
    assert list(inspect.signature(proxy.mood_async).parameters) == ["text"]
    assert asyncio.run(proxy.mood_async("Fine")) == Mood(label="good")
    assert asyncio.run(proxy.later("Fine")) == 3


def test_every_kind_of_parameter_is_bound():
    model = answers(1, 2)
    proxy = ProxyAgent(Reviews, model).create()
    proxy.every_kind(1, key=True)
    assert sent(model) == {"a": 1, "b": "x", "rest": [], "key": True, "more": {}}
    proxy.every_kind(1, "y", 2, 3, key=False, limit=9, a=0.5, self=1.5)
    assert sent(model) == {"a": 1, "b": "y", "rest": [2, 3], "key": False, "limit": 9, "more": {"a": 0.5, "self": 1.5}}


def test_a_generator_of_records_is_sent_whole_with_the_meaning_of_its_fields():
    model = answers(5)
    ProxyAgent(Reviews, model).create().total(Order(cents=5, day=date(2024, 1, day)) for day in (1, 2))
    assert sent(model) == {"orders": [{"cents": 5, "day": "2024-01-01"}, {"cents": 5, "day": "2024-01-02"}]}
    assert "With tax." in model.requests[0].messages[0].text


@given(
    st.recursive(
        st.none() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=6,
    )
)
def test_json_data_arrives_unchanged(value):
    model = answers(1)
    ProxyAgent(Reviews, model).create().anything(value)
    assert sent(model) == {"value": value}


def test_a_path_is_only_a_name_and_infinity_is_not_null():
    model = answers(1)
    ProxyAgent(Reviews, model).create().anything([Path("photo.png"), math.inf, b"abc", {2, 1}])
    assert sent(model) == {"value": ["photo.png", math.inf, "YWJj", [1, 2]]}


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda p: p.mood(), "missing a required argument: 'text'"),
        (lambda p: p.mood("a", "b"), "too many positional"),
        (lambda p: p.mood("a", txet="b"), "txet"),
        (lambda p: p.mood(3), "text: Input should be a valid string"),
        (lambda p: p.every_kind(1, "b", "c", key=True), "rest.0"),
        (lambda p: p.total([3]), "orders.0"),
        (lambda p: p.anything(object()), "cannot be written as JSON"),
        (lambda p: p.anything({1: "a", "1": "b"}), "two keys"),
        (lambda p: p.anything(iter("ab")), "pass a list"),
        (lambda p: p.nested([["x"]]), r"rows\[0\]\[0\]"),
        (lambda p: p.look("photo.png"), "photo"),
        (lambda p: asyncio.run(p.mood_async()), "missing"),
    ],
)
def test_wrong_arguments_raise_type_error_before_any_call(call, complaint):
    model = answers()
    with pytest.raises(TypeError, match=complaint):
        call(ProxyAgent(Reviews, model).create())
    assert not model.requests


def test_images_go_beside_the_json_in_their_order_and_are_encoded_once(tmp_path):
    red, green, blue = (PIL.Image.new("RGB", (4, 4), colour) for colour in ("red", "lime", "blue"))
    green.save(tmp_path / "green.png")
    blue.save(tmp_path / "blue.png")
    model = answers("many", 3)
    others = [ImageAndText("Lid", tmp_path / "green.png"), (tmp_path / "blue.png").read_bytes()]
    assert ProxyAgent(Reviews, model).create().look(red, others) == 3
    assert sent(model, 0) == {"photo": "<image 1>", "others": [{"text": "Lid", "image": "<image 2>"}, "<image 3>"]}
    first, second = (request.messages[1] for request in model.requests)
    images = [PIL.Image.open(io.BytesIO(base64.b64decode(p.base64))) for p in first.parts if isinstance(p, Image)]
    assert [image.getpixel((0, 0)) for image in images] == [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    assert first is second


def test_the_model_can_say_that_there_is_no_answer():
    with pytest.raises(NoAnswer, match="It is blank"):
        ProxyAgent(Reviews, answers({"no_answer": "It is blank"})).create().mood("")


def test_examples_come_before_calls_of_their_own_method_and_create_takes_a_snapshot():
    model = answers(GOOD, GOOD, 1)
    agent = ProxyAgent(Reviews, model)
    before = agent.create()
    after = agent.add_example(Mood(label="bad"), lambda p: p.mood("It leaks")).create()
    before.mood("Fine"), after.mood("Fine"), after.anything(1)
    assert [len(request.messages) for request in model.requests] == [2, 4, 2]
    call, reply = model.requests[1].messages[1:3]
    assert ("It leaks" in call.text, reply.text) == (True, answer({"label": "bad"}))


@pytest.mark.parametrize(
    ("result", "call", "error", "complaint"),
    [
        ("sad", lambda p: p.mood("x"), ConfigurationError, "does not fit"),
        (GOOD, lambda p: p.moood("x"), ConfigurationError, "moood"),
        (GOOD, lambda p: None, ConfigurationError, "0 calls"),
        (GOOD, lambda p: (p.mood("x"), p.mood("y")), ConfigurationError, "2 calls"),
        (lambda p: p.mood("x"), GOOD, ConfigurationError, "result first"),
        (GOOD, lambda p: p.mood(), TypeError, "missing"),
    ],
)
def test_a_bad_example_is_refused(result, call, error, complaint):
    with pytest.raises(error, match=complaint):
        ProxyAgent(Reviews, answers()).add_example(result, call)


@pytest.mark.parametrize(
    ("start", "expected"), [(None, [None] * 3), (0, [0, 0.2, 0.4]), (0.9, [0.9, 1, 1]), (1.5, [1.5] * 3)]
)
def test_retries_raise_only_a_temperature_that_was_set(start, expected):
    model = answers("a", "b", "c")
    with pytest.raises(ParseError):
        ProxyAgent(Reviews, model, temperature=start).create().anything(1)
    assert [request.temperature for request in model.requests] == expected


def test_a_temperature_set_on_the_model_is_raised_too():
    with ModelServer(answer("a"), answer(1)) as server:
        ProxyAgent(Reviews, server.model(temperature=0.1)).create().anything(1)
    assert [request.body["temperature"] for request in server.requests] == [0.1, 0.3]


def test_metrics_add_up_across_threads():
    model = ScriptedModel(lambda request: answer("no" if "13" in request.messages[1].text else 1))
    agent = ProxyAgent(Reviews, model, retries=1)
    method = agent.method_agents()["anything"]
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda value: method.run({"value": value}), [1, 2, 3, 13] * 50))
    metrics = agent.metrics["anything"]
    assert (metrics.requests, metrics.attempts, metrics.failures) == (200, 250, 50)
    assert metrics.tokens == sum(each.usage.total_tokens for each in responses)
    assert 0 < metrics.seconds <= sum(each.duration for each in responses)
    assert agent.metrics["mood"].requests == 0


def test_a_paused_call_is_no_failure():
    order = tool(lambda: "ordered", name="order", requires_approval=True)
    agent = ProxyAgent(Reviews, ScriptedModel([calls(("order", {}))]), tools=[order], store=":memory:", approver=pause)
    assert agent.method_agents()["anything"].run({"value": 1}).error.code == ErrorCode.APPROVAL_PENDING
    assert (agent.metrics["anything"].requests, agent.metrics["anything"].failures) == (1, 0)


def test_the_shared_options_apply():
    def stock(item: str) -> int:
        return 7

    events = []
    fallback = ScriptedModel([calls(("stock", {"item": "lid"})), answer(7)])
    options = {"fallback_model": fallback, "tools": [stock], "on_event": events.append}
    assert ProxyAgent(Reviews, answers("bad"), retries=0, **options).create().anything("lid") == 7
    assert isinstance(events[-1], Finished) and events[-1].agent == "Reviews.anything"
    assert events[-1].response.tool_calls[0].outcome.value == "7"
    with pytest.raises(LimitExceeded):
        ProxyAgent(Reviews, answers("bad", 1), limits=Limits(model_calls=1)).create().anything(1)
    with pytest.raises(TypeError, match="retrys"):
        ProxyAgent(Reviews, answers(), retrys=1)


def test_a_method_is_an_agent_over_json_arguments(driver):
    agent = ProxyAgent(Reviews, answers(5)).method_agents()["total"]
    assert driver.answer(agent, {"orders": [{"cents": 5, "day": "2024-01-01"}]}) == 5
    for wrong in ({"orders": 1}, {"orders": [], "extra": 1}, {}, "text"):
        assert driver.run(agent, wrong).error.code == ErrorCode.INVALID_INPUT
    assert agent.method.signature.parameters["orders"].annotation == Iterable[Order]
    assert agent.method.parameters.json_schema({})["required"] == ["orders"]


def test_a_stored_call_keeps_its_iterables_and_replays(tmp_path):
    model = answers(["x"], [3])
    agent = ProxyAgent(Reviews, model, store=tmp_path / "runs.db")
    assert agent.create().nested([iter([1, 2])]) == [3]
    assert sent(model, 0) == {"rows": [[1, 2]]}
    method = agent.method_agents()["nested"]
    (run,) = method.store.runs()
    assert method.replay(run.run_id).unwrap() == [3]


def test_the_builder_and_its_method_agents_pickle():
    agent = ProxyAgent(Reviews, answers(1, 2)).add_example(0, lambda p: p.anything(""))
    assert pickle.loads(pickle.dumps(agent)).create().anything("a") == 1
    assert pickle.loads(pickle.dumps(agent.method_agents()["anything"])).answer({"value": "a"}) == 1
