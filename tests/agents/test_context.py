"""Prompt functions, `validate=` and pydantic's `info.context`: live, streamed, stored and in batches."""

import asyncio
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Protocol

import pytest
from pydantic import AfterValidator, BaseModel, ValidationInfo, field_validator

from codeagent import (
    ChatAgent,
    CodeAgent,
    ConfigurationError,
    ImageAndText,
    ImageGenerationAgent,
    LimitExceeded,
    Limits,
    ModelError,
    NoAnswer,
    ParsedAgent,
    ParsedImageAgent,
    ParseError,
    ProxyAgent,
    RunContext,
    RunPaused,
    Store,
    tool,
)
from codeagent.core.events import ListItem, PartialObject, Retry
from codeagent.store import pause
from codeagent.testing import ScriptedImageModel, ScriptedModel, calls


@dataclass
class Account:
    plan: str = "gold"
    document: str = "The sky is blue."
    key: str = "sk-canary-4417"


class Quote(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def is_in_the_document(cls, text: str, info: ValidationInfo) -> str:
        if text not in info.context.document:
            raise ValueError("That is not in the document")
        return text


FALSE, TRUE = '{"text": "green"}', '{"text": "blue"}'


def plan(ctx):
    return f"Plan: {ctx.context.plan}"


async def plan_async(ctx):
    await asyncio.sleep(0)
    return plan(ctx)


def even(value, ctx):
    if value % 2:
        raise ValueError(f"{value} is odd, on {ctx.context.plan}.")


async def even_async(value, ctx):
    await asyncio.sleep(0)
    even(value, ctx)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "runs.db")


BUILDERS = {
    "chat": (ChatAgent, "?"),
    "parsed": (lambda model, **options: ParsedAgent(int, model, **options), "?"),
    "parsed image": (lambda model, **options: ParsedImageAgent(int, model, **options), ImageAndText("?")),
    "drawing": (
        lambda model, **options: ImageGenerationAgent(
            model, image_model=ScriptedImageModel(["red"] * 2), width=8, height=8, **options
        ),
        "?",
    ),
}


@pytest.mark.parametrize("function", [plan, plan_async])
@pytest.mark.parametrize("kind", BUILDERS)
def test_each_run_gets_its_own_prompt(driver, kind, function):
    (build, input), model = BUILDERS[kind], ScriptedModel(["2", "2"])
    agent = build(model, prompt=function)
    for name in ("gold", "free"):
        driver.answer(agent, input, context=Account(name))
        assert model.requests[-1].messages[0].text.endswith(f"Plan: {name}")
    assert "gold" not in model.requests[-1].messages[0].text


def test_replace_swaps_text_and_functions():
    agent = ChatAgent(ScriptedModel([]), prompt=plan)
    assert agent.replace(temperature=0).chat_messages("?", context=Account())[0].text == "Plan: gold"
    assert agent.replace(prompt="Fixed.").chat_messages("?")[0].text == "Fixed."
    checked = ParsedAgent(int, ScriptedModel(["1", "2", "3"]), validate=even)
    assert checked.replace(retries=1).answer("?", context=Account()).obj == 2
    assert checked.replace(validate=None).answer("?").obj == 3


def test_a_sub_agent_shares_the_context():
    inner = ScriptedModel(["Fine."])
    helper = ChatAgent(inner, prompt=plan, name="helper").as_tool()
    ChatAgent(ScriptedModel([calls(("helper", {"task": "?"})), "Done."]), tools=[helper]).answer("?", context=Account())
    assert inner.requests[0].messages[0].text == "Plan: gold"


@pytest.mark.parametrize("check", [even, even_async])
def test_an_objection_goes_back_to_the_model(driver, check):
    model = ScriptedModel(["1", "2"])
    assert driver.answer(ParsedAgent(int, model, validate=check), "?", context=Account()).obj == 2
    assert "1 is odd, on gold." in model.requests[1].messages[-1].text


def test_objections_use_up_retries_and_then_the_fallback():
    agent = ParsedAgent(int, ScriptedModel(lambda _: "1"), validate=even, retries=1)
    with pytest.raises(ParseError, match="1 is odd"):
        agent.answer("?", context=Account())
    assert len(agent.model.requests) == 2
    assert agent.replace(fallback_model=ScriptedModel(["4"])).answer("?", context=Account()).obj == 4


def test_a_chat_reply_is_checked(driver):
    agent = ChatAgent(ScriptedModel(["1", "3", "4", "1", "1", "1"]), validate=lambda text, ctx: even(int(text), ctx))
    assert driver.answer(agent, "?", context=Account()) == "4"
    assert isinstance(driver.run(agent, "?", context=Account()).error, ParseError)


def test_mistakes_in_the_functions_are_the_developers():
    model = ScriptedModel(lambda _: "1")
    with pytest.raises(ConfigurationError, match=r"function of \(value, ctx\)"):
        ParsedAgent(int, model, validate=lambda value: None)
    with pytest.raises(ConfigurationError, match=r"function of \(ctx\)"):
        ChatAgent(model, prompt=lambda: "Hi.")
    with pytest.raises(ConfigurationError, match="must return text"):
        ChatAgent(model, prompt=lambda ctx: None).answer("?")
    for returned in (False, "It is odd."):
        with pytest.raises(ConfigurationError, match="raise ValueError"):
            ParsedAgent(int, model, validate=lambda value, ctx, returned=returned: returned).answer("?")
    with pytest.raises(KeyError):
        ParsedAgent(int, model, validate=lambda value, ctx: {}["key"]).answer("?")
    assert len(model.requests) == 3


def test_a_validator_that_hangs_meets_the_limit_of_time(driver):
    ended = threading.Event()

    def hang(value, ctx):
        ctx.cancel.wait(30)
        ended.set()

    agent = ParsedAgent(int, ScriptedModel(["1"]), validate=hang, limits=Limits(seconds=0.4))
    assert isinstance(driver.run(agent, "?").error, LimitExceeded)
    assert ended.wait(20)


def test_pydantic_validators_get_the_context(driver):
    model = ScriptedModel([FALSE, TRUE, '{"answer": {"no_answer": "No colour."}}'])
    agent = ParsedAgent(Quote, model)
    assert driver.answer(agent, "?", context=Account()).obj.text == "blue"
    assert "not in the document" in model.requests[1].messages[-1].text
    error = driver.run(agent, "?", context=Account()).error
    assert (type(error), error.reason) == (NoAnswer, "No colour.")


def test_concurrent_runs_keep_their_contexts_apart():
    agent = ParsedAgent(Quote, ScriptedModel(lambda request: f'{{"text": "{request.messages[-1].text}"}}'), retries=0)
    words = [f"<{n}>" for n in range(20)]

    async def ask_all():
        return await asyncio.gather(*(agent.answer_async(each, context=Account(document=each)) for each in words))

    assert [each.obj.text for each in asyncio.run(ask_all())] == words


def test_a_tools_arguments_are_validated_with_the_context(driver):
    def cite(quote: Quote) -> str:
        return "Cited."

    both = calls(("cite", {"quote": {"text": "green"}}), ("cite", {"quote": {"text": "blue"}}))
    model = ScriptedModel([both, "Done."])
    agent = ChatAgent(model, tools=[tool(cite, requires_approval=True)], approver=lambda _: True)
    driver.answer(agent, "?", context=Account())
    refused, made = model.requests[1].messages[-1].parts
    assert ("not in the document" in refused.content, made.content) == (True, "Cited.")


def test_a_stream_checks_items_with_the_context_and_takes_back_a_refused_list():
    def single(quotes, ctx):
        if len(quotes) > 1:
            raise ValueError("Give one.")

    model = ScriptedModel([f"[{FALSE}]", f"[{TRUE}, {TRUE}]", f"[{TRUE}]"])
    events = list(ParsedAgent(list[Quote], model, validate=single).stream("?", context=Account()))
    told = [
        each.reset if isinstance(each, Retry) else each.value.text for each in events if type(each) in (Retry, ListItem)
    ]
    assert told == [True, "blue", "blue", True, "blue"]
    assert [each for each in events if isinstance(each, PartialObject)][-1].value[0].text == "blue"


# Stored runs.


def test_a_replay_calls_neither_function_and_nothing_of_the_context_is_stored(driver, store, tmp_path):
    live = True

    def prompt(ctx):
        assert live
        return plan(ctx)

    def check(value, ctx):
        assert live
        even(value, ctx)

    agent = ParsedAgent(int, ScriptedModel(["1", "2"]), prompt=prompt, validate=check, store=store)
    first = driver.run(agent, "?", context=Account(), thread="t")
    live = False
    again = driver.call(agent, "replay", first.run_id)
    assert (again.unwrap().obj, again.messages) == (2, first.messages)
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert (b"Plan: gold" in stored, b"sk-canary" in stored) == (True, False)


def test_a_resumed_run_keeps_its_prompt_and_verdicts_when_the_context_has_changed(store):
    model = ScriptedModel([FALSE, calls(("pay", {})), '{"text": "grass"}'])
    pay = tool(lambda: "Paid.", name="pay", requires_approval=True)
    agent = ParsedAgent(Quote, model, prompt=plan, tools=[pay], approver=pause, store=store)
    paused = agent.run("?", context=Account())
    assert isinstance(paused.error, RunPaused)
    store.approve(paused.run_id, paused.error.pending[0].step)
    later = Account("free", "The grass is green.")
    assert agent.resume(paused.run_id, context=later).unwrap().obj.text == "grass"
    assert model.requests[-1].messages[0].text.endswith("Plan: gold")
    assert agent.replay(paused.run_id, context=later).unwrap().obj.text == "grass"
    with pytest.raises(ConfigurationError, match="Pass the context"):
        agent.replay(paused.run_id).unwrap()


def test_a_run_whose_validator_failed_resumes_without_asking_again(store):
    is_down = True

    def check(value, ctx):
        if is_down:
            raise ConnectionError("postgres://user:password@db")

    agent = ParsedAgent(int, ScriptedModel(["2"]), validate=check, store=store)
    with pytest.raises(ConnectionError):
        agent.run("?", run_id="r")
    is_down = False
    assert agent.resume("r").unwrap().obj == 2


@pytest.mark.parametrize("gains", [True, False])
def test_an_agent_may_gain_or_lose_the_functions_between_deploys(store, gains):
    hooks = {"prompt": plan, "validate": even}
    before, after = ({}, hooks) if gains else (hooks, {})
    model = ScriptedModel([calls(("look", {})), ModelError("Down."), "2", "4"])
    old = ParsedAgent(int, model, tools=[tool(lambda: 1, name="look")], store=store, **before)
    new = ParsedAgent(int, model, tools=old.tools, store=store, **after)
    failed, done = old.run("?", context=Account()), old.run("?", context=Account())
    assert new.resume(failed.run_id, context=Account()).unwrap().obj == 4
    assert [new.replay(each.run_id).unwrap().obj for each in (failed, done)] == [4, 2]


def test_a_named_batch_is_reused_only_with_the_same_functions_and_context(store):
    model = ScriptedModel(lambda _: "2")

    def calls_made(context=None, **options):
        before = len(model.requests)
        agent = ParsedAgent(int, model, store=store, **options)
        assert agent.run_many(["?"], batch="b", context=context or Account())[0].unwrap().obj == 2
        return len(model.requests) - before

    def saying(word):
        return lambda ctx: word

    different = [
        {},
        {"prompt": lambda ctx: "A"},
        {"prompt": lambda ctx: "B"},
        {"prompt": saying("A")},
        {"prompt": saying("B")},
        {"prompt": plan},
        {"prompt": plan, "context": Account("free")},
        {"validate": lambda value, ctx: even(value, ctx)},
        {"validate": lambda value, ctx: None},
    ]
    assert [calls_made(**each) for each in different] == [1] * len(different)
    assert [calls_made(**each) for each in [*different, {"prompt": saying("A")}]] == [0] * (len(different) + 1)


# Proxies.


class Counter(Protocol):
    def count(self, text: str) -> int: ...
    async def quote(self, about: Quote) -> Quote: ...


def test_a_proxys_calls_have_the_context_and_the_scope(store):
    model = ScriptedModel(["1", "2", FALSE, TRUE])
    agent = ProxyAgent(Counter, model, prompt=plan, validate={"count": even}, store=store)
    proxy = agent.create(context=Account(), scope="ada")
    assert proxy.count("?") == 2
    assert asyncio.run(proxy.quote({"text": "sky"})).text == "blue"
    assert all(request.messages[0].text.endswith("Plan: gold") for request in model.requests)
    assert [len(store.runs(scope=each)) for each in ("ada", None)] == [2, 0]
    with pytest.raises(ConfigurationError, match="not among the methods"):
        ProxyAgent(Counter, model, validate={"cuont": even})


def test_a_class_that_takes_a_context_still_gets_it():
    class Desk:
        def __init__(self, context, scope=()):
            self.given = context, scope

        def count(self) -> int: ...

    def prompt(ctx: RunContext[str]):
        return f"<{ctx.context} {ctx.scope}>"

    model = ScriptedModel(["1"])
    desk = ProxyAgent(Desk, model, prompt=prompt).create(context="sales", scope=["read"])
    assert (desk.given, desk.count()) == (("sales", ["read"]), 1)
    assert model.requests[0].messages[0].text.endswith("<sales None>")


def test_an_iterator_gives_no_item_of_a_refused_list():
    class Lister(Protocol):
        def numbers(self) -> Iterator[int]: ...

    agent = ProxyAgent(Lister, ScriptedModel(["[1, 2]", "[4, 2]"]), validate=lambda items, ctx: even(sum(items), ctx))
    assert list(agent.create(context=Account()).numbers()) == [4, 2]


def test_a_shared_state_takes_a_context_and_keeps_its_scope(store):
    state = ProxyAgent(Counter, ScriptedModel(["2"]), prompt=plan, stateful=True, store=store).state(scope="ada")
    assert state.create(context=Account()).count("?") == 2
    with pytest.raises(ConfigurationError, match="not in the scope 'bob'"):
        state.create(scope="bob")


def test_a_call_of_failed_code_is_known_again_although_its_validator_needs_the_context():
    paid = []

    def pay(amount: Annotated[int, AfterValidator(lambda amount, info: min(amount, info.context["most"]))]) -> int:
        paid.append(amount)
        return amount

    model = ScriptedModel(["```python\npay(5)\n1 / 0\n```", "```python\nresult = pay('5')\n```"])
    assert CodeAgent(model, tools=[pay]).answer("Pay.", context={"most": 9}).value == 5
    assert paid == [5]
