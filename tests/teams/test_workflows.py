"""Workflows and their steps, with and without a store."""

import asyncio
import enum
import pickle
import random
import threading
import time
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Literal
from zoneinfo import ZoneInfo

import pandas as pd
import pytest
from pydantic import BaseModel, Field

from codeagent import (
    AgentError,
    ChatAgent,
    CodeAgent,
    CodeResult,
    ConfigurationError,
    ErrorCode,
    InputError,
    LimitExceeded,
    Limits,
    ModelError,
    ParsedAgent,
    ParsedResponse,
    ParseError,
    RunContext,
    Store,
    ToolError,
)
from codeagent.core.effects import Wait
from codeagent.core.events import Retry, TextDelta, ToolCalled
from codeagent.store import pause
from codeagent.teams import AskApproval, Flow, Parallel, Run, now, step, wait, workflow
from codeagent.testing import ScriptedModel, calls
from tests.support.code import writes
from tests.support.drivers import DRIVERS
from tests.support.workflows import CALLS, EXPECTED, Works, echo, finished_calls, is_killed_at_random, located


@pytest.fixture
def store():
    return Store(":memory:", lease_seconds=5)


@pytest.fixture
def made():
    return []


@pytest.fixture
def record(made):
    @step
    def record(what: str) -> str:
        made.append(what)
        return what

    return record


class Order(BaseModel):
    item: str
    count: int = Field(1, alias="n")


class Size(enum.Enum):
    SMALL = 1


@dataclass
class Parcel:
    order: Order
    size: Size
    sent: date


class Client:
    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()


def test_agents_in_branches_run_stream_and_replay(driver, store):
    classifier = ParsedAgent(Literal["bug", "bill"], ScriptedModel(lambda _: '"bill"'))
    writers, editor = {"bill": [echo("a"), echo("b")]}, echo("editor")

    @workflow(store=store)
    def triage(ticket: str, run: Run) -> Flow[str]:
        kind = yield from classifier.subflow(ticket, run)
        drafts = yield from Parallel([each.subflow(ticket, run) for each in writers[kind.obj]], limit=8)
        return (yield from editor.subflow(drafts, run))

    response = driver.run(triage, "late")
    assert response.unwrap() == "editor(b(late))" and response.usage.total_tokens > 0
    assert [each.text for each in editor.model.requests[0].messages] == ["a(late)", "b(late)"]
    replayed = driver.call(triage, "replay", response.run_id)
    assert (replayed.content, replayed.usage, len(editor.model.requests)) == (response.content, response.usage, 1)
    streamed = [each for each in driver.events(triage, "x") if isinstance(each, TextDelta) and each.agent == "editor"]
    assert "".join(each.text for each in streamed) == "editor(b(x))"


def test_the_signature_types_the_input_and_the_result(driver, store):
    @workflow(store=store)
    def count(order: Order, run: Run) -> Flow[list[int]]:
        yield from ()
        return [order.count or "none"]

    response = driver.run(count, {"item": "tea", "n": 2})
    assert response.unwrap() == [2] == count.replay(response.run_id).unwrap()
    error = driver.run(count, {"n": 2}).error
    assert isinstance(error, InputError) and "item: Field required" in error.message
    with pytest.raises(TypeError, match="The result of count, a list, does not fit"):
        driver.run(count, Order(item="tea", n=0))


def test_a_model_calls_a_workflow_with_its_type_and_gets_only_answers():
    counter = ParsedAgent(int, ScriptedModel(["3"]))

    @workflow
    def check(order: Order, run: Run) -> Flow[dict[str, ParsedResponse[int]]]:
        """Count the stock."""
        return {order.item: (yield from counter.subflow(order.item, run))}

    model = ScriptedModel([calls(("check", {"task": {"item": "tea"}})), "done"])
    ChatAgent(model, tools=[check.as_tool()]).answer("Go")
    assert "Count the stock." in model.requests[0].tools[0].description
    assert model.requests[1].messages[-1].parts[0].content == '{"tea": 3}'


def test_an_input_that_is_not_json_is_given_again_to_resume(store):
    @workflow(store=store, approver=pause)
    def total(frame: pd.DataFrame, run: Run):
        yield from AskApproval("sum")
        return int(frame.a.sum())

    total.run(pd.DataFrame({"a": range(100)}), run_id="r")
    store.approve("r", "1")
    assert "Give it again" in total.resume("r").error.message
    other = pd.DataFrame({"a": [*range(50), 0, *range(51, 100)]})
    assert total.run(other, run_id="r").error.code == ErrorCode.RUN_CONFLICT
    assert total.answer(pd.DataFrame({"a": range(100)}), run_id="r") == 4950


def test_mistakes_in_writing_one_are_named():
    async def coroutine(input, run): ...

    def lone(input):
        yield

    def forgetful(input, run):
        yield echo("a").subflow(input, run)

    def eager(input, run):
        yield from Parallel([echo("a").answer(input)])

    for function, words in ((coroutine, "plain `def`"), (lambda input, run: 1, "yield from"), (lone, "input, run")):
        with pytest.raises(ConfigurationError, match=words):
            workflow(function)
    for function, words in ((forgetful, "Use `yield from`"), (eager, "takes flows")):
        with pytest.raises(TypeError, match=words):
            workflow(function).answer("x")
    with pytest.raises(TypeError, match="no option 'tools'"):
        workflow(forgetful, tools=[print])


# Functions.


def only(function, *args, **options):
    return workflow(lambda _, run: (yield from function(*args)), name="only", **options)


@pytest.mark.parametrize("is_async", [False, True])
def test_retries_share_one_idempotency_key(driver, is_async):
    keys = []

    def flaky(context: RunContext) -> int:
        keys.append(context.idempotency_key)
        if len(keys) < 3:
            raise ConnectionError("hunter2")
        return 7

    async def flaky_async(context: RunContext) -> int:
        return flaky(context)

    events = driver.events(only(step(flaky_async if is_async else flaky, retries=2, delay=0.001)), "")
    assert events[-1].response.unwrap() == 7 and len(keys) == 3 and len(set(keys)) == 1
    assert [each.delay for each in events if isinstance(each, Retry)] == [0.001, 0.002]
    assert sum(isinstance(each, ToolCalled) for each in events) == 1


def test_a_failed_step_keeps_its_secret_and_alone_is_tried_again(driver, store, record, made):
    problems = [ToolError("Declined."), OSError("hunter2"), OSError("hunter2")]

    @step(retries=1, delay=0)
    def send() -> str:
        if problems:
            raise problems.pop()
        return "sent"

    @workflow(store=store)
    def job(_, run):
        return [(yield from record("first")), (yield from send())]

    error = driver.run(job, "", run_id="r").error
    assert (type(error), error.message, str(error.__cause__)) == (ToolError, "send raised OSError.", "hunter2")
    assert "hunter2" not in repr([store.steps("r"), store.run("r")])
    assert driver.call(job, "resume", "r").error.message == "Declined."
    assert driver.call(job, "resume", "r").unwrap() == ["first", "sent"] and made == ["first"]


def test_a_failure_that_was_caught_stays_one(store, made):
    class Declined(ToolError): ...

    @step
    def charge():
        made.append("charge")
        raise Declined("No funds.")

    def safely():
        try:
            yield from charge()
        except ToolError as error:
            return error.message

    @workflow(store=store, approver=pause)
    def job(_, run):
        return (yield from Parallel([safely(), AskApproval("ship")]))

    store.approve("r", job.run("", run_id="r").error.pending[0].step)
    assert job.resume("r").unwrap() == ["No funds.", True] and made == ["charge"]


@pytest.mark.parametrize("by", ["a branch", "a workflow"])
def test_a_caught_failure_is_not_tried_again_with_one_beside_it(driver, store, made, by):
    outages, helper = [OSError()], ChatAgent(ScriptedModel([ModelError("down"), "up"]))

    @step
    def charge():
        made.append("charge")
        raise ToolError("No funds.")

    @step
    def ship():
        if outages:
            raise outages.pop()

    def safely(flow, run):
        try:
            return (yield from flow)
        except AgentError as error:
            return error.message

    @workflow(store=store)
    def job(text, run):
        catching = safely if by == "a branch" else workflow(safely).subflow
        return (yield from Parallel([catching(charge(), run), catching(helper.subflow(text, run), run), ship()]))

    assert driver.run(job, "x", run_id="r").error.message == "ship raised OSError."
    assert driver.call(job, "resume", "r").unwrap() == ["No funds.", "down", None] == job.replay("r").unwrap()
    assert made == ["charge"]


def test_the_run_s_limit_of_time_is_no_failure_of_a_step(driver, store):
    @step(side_effects=False, retries=2)
    async def slow():
        await asyncio.sleep(60)

    @workflow(store=store, limits=Limits(seconds=30))
    def job(_, run):
        run.budget._deadline = time.monotonic() + 0.1  # From here, however long the run took to begin.
        try:
            yield from Parallel([slow(), slow()], limit=1)
        except LimitExceeded:
            return "gave up"

    assert driver.answer(job, "") == "gave up"


def test_a_method_is_a_step():
    class Mailer:
        sender = "me"

        @step(retries=1)
        def send(self, to: str) -> str:
            return f"{self.sender} to {to}"

    assert only(Mailer().send, "you").answer("") == "me to you"


def test_a_step_that_is_never_taken_warns(record):
    with pytest.warns(RuntimeWarning, match="record.* did not run"):
        record("x")


def test_a_call_that_was_taken_does_not_give_none_the_second_time(record):
    @workflow
    def twice(of_an_agent, run):
        branches = [echo("a").subflow("x", run) if of_an_agent else record("x")]
        return (yield from Parallel(branches)), (yield from Parallel(branches))

    for of_an_agent in (True, False):
        with pytest.raises(TypeError, match="taken already"):
            twice.answer(of_an_agent)


class Strict(BaseModel, strict=True):
    size: Size
    file: Path


PARCEL = Parcel(Order(item="tea", n=2), Size.SMALL, date(2026, 1, 2))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Parcel, PARCEL),
        (dict[int, list[Parcel]], {1: [PARCEL]}),
        (Order | None, None),
        (None, None),
        (Path, Path("a/b.txt")),
        (Strict, Strict(size=Size.SMALL, file=Path("a"))),
        (object, (1, {2}, b"x", Decimal("1.10"), datetime(2026, 1, 1, tzinfo=UTC), float("inf"), 2**70, "\ud800")),
        (pd.DataFrame, pd.DataFrame({"a": [1, 2], "b": ["x", None]})),
    ],
)
def test_a_result_comes_back_as_it_was(store, annotation, value):
    def give():
        return value

    give.__annotations__["return"] = annotation
    job = only(step(give), store=store)
    results = job.answer("", run_id="r"), job.replay("r").unwrap()
    assert [(type(each), repr(each)) for each in results] == [(type(value), repr(value))] * 2


@pytest.mark.parametrize("value", [PARCEL, [Size.SMALL], threading.Lock(), iter([1])], ids=type)
def test_a_result_that_would_come_back_changed_is_refused_and_its_call_is_not_repeated(store, made, value):
    job = only(step(lambda: made.append(1) or value, name="give"), store=store)
    with pytest.raises(TypeError, match="would not come back"):
        job.answer("", run_id="r")
    assert job.resume("r").error.code == ErrorCode.TOOL_OUTCOME_UNKNOWN and made == [1]


def test_a_result_of_a_declared_class_that_is_not_data_is_refused(store):
    def connect() -> Client:
        return Client("a")

    with pytest.raises(TypeError, match="would not come back"):
        only(step(connect), store=store).answer("")


def test_a_step_takes_the_results_of_agents(store):
    coder, parser = CodeAgent(writes("6 * 7")), ParsedAgent(Order, ScriptedModel(['{"item": "tea"}']))

    @step
    def save(computed: CodeResult[int], parsed: ParsedResponse[Order]) -> str:
        return f"{computed.value} {parsed.obj.item}"

    @workflow(store=store)
    def job(text, run):
        return (yield from save((yield from coder.subflow(text, run)), (yield from parser.subflow(text, run))))

    assert job.answer("x", run_id="r") == "42 tea" == job.replay("r").unwrap()


def test_a_timeout_is_retried_only_if_the_step_has_no_side_effects(driver, store, made):
    async def slow() -> Order:
        made.append(1)
        await asyncio.sleep(60)

    options = {"timeout": 0.05, "retries": 1, "delay": 0}
    events = driver.events(only(step(slow, side_effects=False, **options)), "")
    assert "did not end" in events[-1].response.error.message and sum(isinstance(e, Retry) for e in events) == 1
    job = only(step(slow, **options), store=store)
    assert driver.run(job, "", run_id="r").error.code == ErrorCode.TOOL_OUTCOME_UNKNOWN and len(made) <= 3
    assert job.resume("r", results={"1": PARCEL.order}).unwrap() == PARCEL.order


# Approvals and waits.


@pytest.mark.parametrize("approved", [0, 1])
def test_two_equal_approvals_pending_at_once_stay_distinct(driver, store, record, made, approved):
    @workflow
    def refund(name: str, run: Run):
        return (yield from AskApproval("refund", {"amount": 5})) and (yield from record(name))

    @workflow(store=store, approver=pause)
    def both(_, run):
        return (yield from Parallel([refund.subflow(name, run) for name in "ab"]))

    pending = driver.run(both, "", run_id="r").error.pending
    store.approve("r", pending[approved].step)
    assert driver.call(both, "resume", "r").error.pending == (pending[1 - approved],) and made == ["ab"[approved]]
    store.deny("r", pending[1 - approved].step)
    assert driver.call(both, "resume", "r").unwrap() == [["a", False], [False, "b"]][approved] and len(made) == 1


def test_a_step_that_needs_approval(store, made):
    job = only(step(made.append, name="send", requires_approval=True), "x", store=store)
    assert job.run("").error.code == ErrorCode.APPROVAL_DENIED and not made
    job.run("", run_id="r", approver=pause)
    store.approve("r", "1")
    assert job.resume("r").success and made == ["x"]


def test_catching_a_pause_does_not_get_past_it(driver, store, record, made):
    @workflow(store=store, approver=pause)
    def careless(_, run):
        try:
            yield from Parallel([AskApproval("ship")])
        except AgentError:
            yield from record("cancel the order")
        return (yield from record("ship"))

    assert driver.run(careless, "", run_id="r").error.code == ErrorCode.APPROVAL_PENDING and not made
    store.approve("r", "1/1/1")
    assert careless.resume("r").success and made == ["ship"]


def test_a_loop_that_catches_everything_still_pauses(driver, store, record, made):
    @workflow(store=store, approver=pause)
    def stubborn(_, run):
        try:
            for _ in range(3):
                try:
                    return (yield from AskApproval("ship"))
                except Exception:
                    made.append("caught")
            raise RuntimeError("It failed three times.")
        finally:
            yield from record("tidy up")

    assert driver.run(stubborn, "", run_id="r").error.code == ErrorCode.APPROVAL_PENDING and not made
    store.approve("r", "1")
    assert driver.call(stubborn, "resume", "r").unwrap() is True and made == ["tidy up"]


def test_the_effect_for_waiting_holds_no_process_either(store):
    assert only(Parallel, [Wait(86400)], store=store).run("").error.code == ErrorCode.RUN_WAITING


def test_a_long_wait_holds_no_process(driver, store, record, made, monkeypatch):
    @workflow(store=store)
    def remind(_, run):
        began = yield from now()
        yield from wait(0.001)
        yield from record("before")
        yield from wait(timedelta(days=3))
        return ((yield from now()) - began).days

    started = time.time()
    assert driver.run(remind, "", run_id="r", scope="s").error.code == ErrorCode.RUN_WAITING
    monkeypatch.setattr(time, "time", lambda: started + 2.9 * 86400)
    assert driver.call(remind, "resume", "r", scope="s").error.code == ErrorCode.RUN_WAITING
    assert store.due(scope="s") == []
    monkeypatch.setattr(time, "time", lambda: started + 3.5 * 86400)
    assert store.due() == [] and [each.run_id for each in store.due(every_scope=True)] == ["r"]
    assert driver.call(remind, "resume", "r", scope="s").unwrap() == 3 == remind.replay("r", scope="s").unwrap()
    assert store.due(scope="s") == [] and made == ["before"]


@pytest.mark.parametrize("until", [-1, float("nan"), float("inf"), "soon", datetime(2030, 1, 1)])
def test_a_wait_needs_a_time(until):
    assert isinstance(only(wait, until).run("").error, ConfigurationError)


def test_without_a_store_a_wait_is_bound_by_the_limit_of_time():
    assert only(wait, timedelta(days=1)).run("").error.code == ErrorCode.AGENT_TIMEOUT
    assert only(wait, datetime(2020, 1, 1, tzinfo=UTC)).run("").success


# Resuming.


@pytest.mark.parametrize("failure", ["not a number", ModelError("down")], ids=["bad reply", "outage"])
def test_only_the_agent_that_failed_is_asked_again(driver, store, failure):
    first, beside = echo("first"), echo("beside")
    counter = ParsedAgent(int, ScriptedModel([failure, "3"]), retries=0)

    @workflow
    def inner(text, run):
        return (yield from Parallel([counter.subflow(text, run), beside.subflow(text, run)]))

    @workflow(store=store)
    def outer(text, run):
        count, said = yield from inner.subflow((yield from first.subflow(text, run)), run)
        return count.obj, said

    assert isinstance(driver.run(outer, "x", run_id="r").error, ParseError | ModelError)
    assert isinstance(outer.replay("r").error, ParseError | ModelError)
    assert driver.call(outer, "resume", "r").unwrap() == (3, "beside(first(x))")
    assert len(first.model.requests) == len(beside.model.requests) == 1


def test_an_agent_that_ran_out_of_time_between_steps_does_so_again(store):
    def dawdle():
        time.sleep(5)

    model = ScriptedModel([calls(("dawdle", {})), "too late"])
    slow = ChatAgent(model, tools=[dawdle], limits=Limits(seconds=0.5))

    @workflow(store=store, approver=pause)
    def job(text, run):
        try:
            return (yield from slow.subflow(text, run))
        except LimitExceeded:
            return (yield from AskApproval("give up"))

    store.approve("r", job.run("x", run_id="r").error.pending[0].step)
    assert job.resume("r").unwrap() is True and job.replay("r").unwrap() is True


@pytest.mark.parametrize(("name", "text"), [("other", "x"), ("a", "other")])
def test_a_recorded_reply_goes_to_no_other_agent_or_input(store, name, text):
    def deployed(name, text):
        def job(_, run):
            return (yield from echo(name).subflow(text, run)), (yield from AskApproval("send"))

        return workflow(job, store=store, approver=pause)

    deployed("a", "x").run("", run_id="r")
    assert deployed(name, text).resume("r").error.code == ErrorCode.RUN_DIVERGED


@pytest.mark.parametrize("taker", ["step", "workflow"])
@pytest.mark.parametrize(
    "make",
    [
        lambda text: Order(item=text),
        lambda text: ({text, "x", "y"}, Path("a")),
        lambda text: pd.DataFrame({"a": [text]}),
        lambda text: {"to": text, "through": threading.Lock()},
        Client,
    ],
    ids=["model", "set", "table", "mixed", "object"],
)
def test_a_recorded_result_goes_to_no_other_argument_of_any_type(store, make, taker):
    look = step(lambda _: "seen", name="look")

    def deployed(text):
        def job(_, run):
            value = make(text)
            seen = yield from look(value) if taker == "step" else only(look, 1).subflow(value, run)
            return seen, (yield from AskApproval("send"))

        return workflow(job, store=store, approver=pause)

    store.approve("r", deployed("a").run("", run_id="r").error.pending[0].step)
    assert deployed("b").resume("r").error.code == ErrorCode.RUN_DIVERGED
    assert deployed("a").resume("r").unwrap() == ("seen", True)


def test_what_the_journal_gives_back_is_the_same_input_to_the_next_agent(store):
    @dataclass
    class Booking:
        price: float
        at: datetime

    coder = CodeAgent(writes("import pandas as pd\npd.DataFrame({'a': [1.5, None], 'b': ['x', 'y']})"))
    loop = []
    loop += [loop] * 9

    @workflow(store=store, approver=pause)
    def job(booking: Booking, run):
        computed = yield from coder.subflow("x", run)
        return (yield from only(AskApproval, "go").subflow([booking, computed, computed.value, loop], run))

    paused = job.run(Booking(3, datetime(2026, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))), run_id="r")
    store.approve("r", paused.error.pending[0].step)
    assert job.resume("r").unwrap() is True


def test_a_named_batch_is_reused_until_an_agent_within_changes(store, record):
    def reused(prompt):
        writer = ChatAgent(ScriptedModel(["done"]), prompt=prompt)

        @workflow(store=store)
        def job(text, run):
            yield from step(len)(text)
            return (yield from writer.subflow(text, run))

        return job.run_many(["x"], batch="b")[0].reused

    assert [reused("Be brief."), reused("Be brief."), reused("Be kind.")] == [False, True, False]


def test_a_thread_keeps_the_input_and_the_answer(store):
    located.replace(store=store).answer("hi", thread="t")
    assert [each.text[:5] for each in store.messages("t")] == ["hi", '["HI"']


def test_a_decorated_workflow_is_pickled_after_use():
    assert located.answer("a") == pickle.loads(pickle.dumps(located)).answer("a")


@pytest.mark.timeout(300)
def test_killed_at_a_hundred_random_points_no_finished_step_runs_again(tmp_path):
    """Each run is killed again and again, until it gets to its end."""
    chance, drivers, points = random.Random(0), list(DRIVERS.values()), []
    with Store(tmp_path / "store.db", lease_seconds=0.01) as store:
        works = Works(tmp_path / "warm-up")
        agent = works.agent(store)
        assert {each.answer(agent, "go") for each in drivers} == {EXPECTED}  # So that no child has to import anything.
        while len(points) < 100:
            works.log = tmp_path / (run_id := f"run-{len(points)}-{chance.getrandbits(32)}")
            finished, is_killed = set(), True
            while is_killed:
                earlier = len(works.lines())
                if is_killed := is_killed_at_random(works, agent, run_id, chance.choice(drivers), chance):
                    points.append(len(store.steps(run_id)))
                assert not finished.intersection(works.lines()[earlier:])
                finished = finished_calls(works, store, run_id)
            payments = [name for name in works.lines() if name.startswith("pay")]
            assert len(finished) == CALLS and len(payments) == len(set(payments))
            assert agent.replay(run_id).unwrap() == EXPECTED
    assert len(set(points)) > 20


def test_a_thread_keeps_no_hidden_field_of_the_input(tmp_path):
    class User(BaseModel):
        name: str
        password: str = Field(exclude=True)

    @workflow(store=tmp_path / "runs.db")
    def greet(user, run):
        return (yield from step(lambda name: f"Hello, {name}.")(user.name))

    greet.answer(User(name="ada", password="canary"), thread="t")
    model = ScriptedModel(["Yes."])
    ChatAgent(model, store=greet.store).answer("Was I greeted?", thread="t")
    assert "User(name='ada')" in model.requests[0].messages[0].text
    assert "canary" not in str([model.requests, greet.store.runs()])


def returning(make):
    @workflow
    def forgetful(text, run):
        yield from ()
        return make(run)

    return forgetful


@pytest.mark.parametrize(
    "make",
    [
        lambda run: returning(str).subflow("a", run),
        lambda run: [returning(str).subflow("a", run)],
        lambda run: {"a": Parallel([])},
        lambda run: wait(1),
    ],
)
def test_a_step_is_no_answer(make):
    with pytest.raises(TypeError, match="forgetful returned a step that it did not take"):
        returning(make).answer("x")


def test_a_generator_of_data_is_an_answer():
    assert list(returning(lambda run: (run.agent for _ in "a")).answer("x")) == ["forgetful"]
