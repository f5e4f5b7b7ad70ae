import asyncio
import threading
from dataclasses import dataclass

import PIL.Image
import pytest
from pydantic import BaseModel

from codeagent import ChatAgent, ErrorCode, Limits, Message, ParsedAgent, RunContext, ToolError, tool
from codeagent.agents.images.input import ImageResponse
from codeagent.core.jsonable import jsonable
from codeagent.core.messages import ToolCall
from codeagent.testing import ScriptedModel, calls
from tests.support.model_replies import Say
from tests.support.model_server import HTTP_PROVIDERS, ModelServer
from tests.support.tool_runs import calling, results

PATIENCE = 60


def add(a: int, b: int = 1) -> int:
    return a + b


def test_calls_run_together_and_answer_in_the_models_order(driver):
    all_started = threading.Barrier(3, timeout=PATIENCE)

    def meet(name: str):
        all_started.wait()
        return name

    async def meet_async(name: str):
        return {"name": await asyncio.to_thread(meet, name)}

    wanted = [("meet", {"name": "a"}), ("meet_async", {"name": "é"}), ("meet", {"name": "c"})]
    response = driver.run(calling([meet, meet_async], *wanted), "Go")
    assert results(response) == ["a", '{"name": "é"}', "c"]
    assert [(use.name, use.kwargs) for use in response.tool_calls] == wanted


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("add", '{"a": "x"}', "add(a, b): a: Input should be a valid integer"),
        ("add", '{"a": 1.5}', "fractional"),
        ("add", "", "missing a required argument: 'a'"),
        ("add", '{"a": 1, "c": 2}', "unexpected keyword argument 'c'"),
        ("add", '{"a": 1', "no JSON object"),
        ("add", '{"a": NaN}', "no JSON object"),
        ("add", '{"a": "\ud800"}', "no JSON object"),
        pytest.param("add", "[" * 100_000, "no JSON object", id="deep"),
        ("sum", "{}", "There is no tool 'sum'. The tools are: add."),
    ],
)
def test_a_bad_call_goes_back_to_the_model(driver, name, arguments, told):
    model = ScriptedModel([Message.assistant(ToolCall("1", name, arguments)), calls(("add", {"a": 2})), "done"])
    response = driver.run(ChatAgent(model, tools=[add]), "Go")
    refused, retried = results(response)
    assert told in refused and retried == "3"
    assert model.requests[1].messages[-1].parts[0].is_error


def test_only_a_tool_errors_text_reaches_the_model(driver, caplog):
    def polite():
        raise ToolError("No such city.")

    async def leaky():
        raise KeyError("password=hunter2")

    def odd():
        return threading.Lock()

    told = results(driver.run(calling([polite, leaky, odd], ("polite", {}), ("leaky", {}), ("odd", {})), "Go"))
    assert told[:2] == ["ToolError: No such city.", "KeyError: leaky failed on the host."]
    assert "odd ran, but returned a lock" in told[2]
    assert "hunter2" in caplog.text


def test_a_long_result_is_cut_and_says_so(driver):
    (told,) = results(driver.run(calling([tool(lambda: "x" * 10**6, name="big")], ("big", {})), "Go"))
    assert len(told) < 101_000 and "900,000 characters left out" in told


def test_a_thread_that_times_out_is_told_to_stop_and_its_outcome_is_unknown(driver):
    told_to_stop = threading.Event()

    @tool(timeout=0.05)
    def slow(ctx: RunContext):
        if ctx.cancel.wait(PATIENCE):
            told_to_stop.set()

    assert results(driver.run(calling([slow], ("slow", {})), "Go")) == [
        "TimeoutError: slow did not end in 0.05 s. Whether it took effect is unknown."
    ]
    assert told_to_stop.wait(PATIENCE)


def test_the_runs_time_limit_cancels_an_async_tool(driver):
    cancelled = threading.Event()

    async def slow():
        try:
            await asyncio.sleep(PATIENCE * 2)
        finally:
            cancelled.set()

    assert tool(slow).spec
    response = driver.run(calling([slow], ("slow", {}), limits=Limits(seconds=1)), "Go")
    assert response.error.code == ErrorCode.AGENT_TIMEOUT
    assert cancelled.wait(PATIENCE)


def test_the_context_names_the_run_and_each_call(driver):
    seen = []

    def look(ctx: RunContext[dict] | None = None):
        seen.append(ctx)

    response = driver.run(
        calling([tool(look, side_effects=False)], ("look", {}), ("look", {})), "Go", context={"user": 7}, scope="acme"
    )
    assert [(ctx.context, ctx.run_id, ctx.scope) for ctx in seen] == [({"user": 7}, response.run_id, "acme")] * 2
    assert seen[0].idempotency_key != seen[1].idempotency_key


def paying(rule, *amounts, **options):
    paid = []

    @tool(requires_approval=rule)
    def pay(amount: int, to: str = "Ann"):
        paid.append(amount)
        return "paid"

    return calling([pay], *(("pay", {"amount": amount}) for amount in amounts), **options), paid


async def yes_later(request):
    await asyncio.sleep(0)
    return True


@pytest.mark.parametrize(
    ("approver", "approved"),
    [(None, False), (lambda _: False, False), (lambda _: "no", False), (lambda _: True, True), (yes_later, True)],
    ids=["nobody", "no", "truthy", "yes", "async"],
)
def test_only_a_yes_lets_the_call_run(driver, approver, approved):
    agent, paid = paying(True, 5)
    (told,) = results(driver.run(agent, "Go", approver=approver))
    assert (told, paid) == (("paid", [5]) if approved else ("PermissionError: This call of pay was not approved.", []))


def test_the_predicate_and_the_approver_see_validated_arguments_before_any_call_runs(driver):
    asked = []

    def approver(request):
        asked.append((request.tool, request.arguments, list(paid)))
        return request.arguments["amount"] == 300

    agent, paid = paying(lambda arguments: arguments["amount"] > 100, 5, "200", 300, "many", approver=approver)
    driver.answer(agent, "Go")
    assert asked == [("pay", {"amount": amount, "to": "Ann"}, []) for amount in (200, 300)]
    assert sorted(paid) == [5, 300]


def test_a_broken_predicate_lets_nothing_through(driver):
    agent, paid = paying(lambda arguments: arguments["amonut"] > 100, 5)
    assert (results(driver.run(agent, "Go")), paid) == (["KeyError: pay failed on the host."], [])


@dataclass
class Total:
    total: int


@pytest.mark.parametrize("provider", HTTP_PROVIDERS)
def test_tools_and_a_typed_output_work_together(driver, provider):
    with ModelServer(Say("", calls=[("add", {"a": 2, "b": 3})]), '{"total": 5}') as server:
        response = driver.run(ParsedAgent(Total, model=server.model(provider), tools=[add]), "2 + 3?")
    assert (results(response), response.content.obj) == (["5"], Total(5))
    assert all(request.body["tools"] for request in server.requests)


@dataclass
class Framed:
    image: object


class Page(BaseModel, arbitrary_types_allowed=True):
    scan: PIL.Image.Image


@pytest.mark.parametrize(
    "holding",
    [
        lambda image: {"all": [image]},
        Framed,
        lambda image: Page(scan=image),
        lambda image: [ImageResponse("", True, image)],
    ],
)
def test_an_image_within_a_result_is_told_by_its_size(holding, driver):
    value, png = holding(PIL.Image.new("RGB", (30, 20))), "iVBOR"
    driver.run(agent := calling([tool(lambda: value, name="draw")], ("draw", {})), "Go")
    (told,) = (part.content for part in agent.model.requests[-1].messages[-1].parts)
    assert "30 x 20 pixels" in told and "not shown" in told and png not in told
    assert png in str(jsonable(value))
