from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from PIL import Image

from codeagent import (
    ChatAgent,
    CodeAgent,
    ConfigurationError,
    ErrorCode,
    ImageAndText,
    Message,
    ModelError,
    ParsedAgent,
    ParsedImageAgent,
)
from codeagent.core.errors import StoreError
from codeagent.core.history import Turn, estimate_tokens
from codeagent.store import Store, pause
from codeagent.testing import ScriptedModel, calls
from codeagent.tools import tool
from tests.support.code import writes
from tests.support.threads import add_turns, kept_in
from tests.support.windows import PROCESSES


def texts(messages):
    return [message.text for message in messages]


def echo(request):
    return f"re: {request.messages[-1].text}"


def test_a_thread_continues(keeper, driver):
    agent = ChatAgent(ScriptedModel(echo), prompt="Be brief.", examples=[("x", "y")], **kept_in(keeper))
    driver.run(agent, "one", thread="t")
    driver.run(agent, "elsewhere", thread="u")
    expected = ["Be brief.", "x", "y", "one", "re: one", "two"]
    assert texts(agent.chat_messages("two", thread="t")) == expected
    driver.run(agent, "two", thread="t")
    assert texts(agent.model.requests[-1].messages) == expected
    assert texts(driver.call(keeper, "messages", "t")) == ["one", "re: one", "two", "re: two"]
    assert [(each.name, each.turns) for each in driver.call(keeper, "threads")] == [("t", 2), ("u", 1)]


@pytest.mark.parametrize("stages", [1, 2])
def test_a_typed_agent_continues_a_thread(keeper, driver, stages):
    replies = [reply for value in ("[1]", "[2]") for reply in ("a draft", value)[-stages:]]
    agent = ParsedAgent(list[int], ScriptedModel(replies), single_stage=stages == 1, **kept_in(keeper))
    assert [driver.answer(agent, text, thread="t").obj for text in ("one", "two")] == [[1], [2]]
    assert texts(agent.model.requests[stages].messages[1:]) == ["one", "[1]", "two"]


def test_a_failed_run_leaves_its_question_and_gets_its_answer_once_it_has_succeeded(store):
    agent = ChatAgent(ScriptedModel([ModelError("Down."), "Hello."]), store=store)
    agent.run("Hi", thread="t", run_id="r")
    question, note = texts(store.messages("t"))
    assert question == "Hi" and "failed" in note
    for _ in range(2):
        agent.resume("r")
    assert texts(store.messages("t")) == ["Hi", "Hello."]


def test_replays_and_forks_see_the_history_as_it_was_and_add_nothing(store):
    agent = ChatAgent(ScriptedModel(echo), store=store)
    _, second, _ = (agent.run(text, thread="t") for text in ("one", "two", "three"))
    assert agent.replay(second.run_id).messages == second.messages
    assert texts(agent.fork(second.run_id, 1, input="2").messages) == ["one", "re: one", "2", "re: 2"]
    assert len(store.messages("t")) == 6
    assert "re: one" not in repr(store.steps(second.run_id))


@pytest.mark.parametrize("window", [50, 300, 700, 1500])
def test_history_is_trimmed_without_orphaning_a_call(window):
    def look():
        return "found " * 100

    model = ScriptedModel(lambda request: "seen" if request.messages[-1].role == "tool" else calls(("look", {})))
    model.context_window = window
    agent = ChatAgent(model, tools=[look], store=Store(":memory:"))
    last = [agent.run(f"question {number}", thread="t") for number in range(8)][-1]
    (sent,) = (each.messages for each in model.requests if each.messages[-1].text == "question 7")
    assert estimate_tokens(sent) <= window // 2
    assert sent[0].role == "user"
    assert [bool(each.tool_calls) for each in sent[:-1]] == [each.role == "tool" for each in sent[1:]]
    # A turn that is too long for the window still leaves its question and answer.
    assert ("question 6" in texts(sent)) == (window > 50)
    assert "question 0" not in texts(sent)
    assert agent.replay(last.run_id).messages == last.messages


def test_a_long_thread_is_shown_from_its_end(keeper):
    add_turns(keeper, [Turn((Message.user(f"{number:<126}"), Message.assistant("." * 126))) for number in range(400)])
    shown = ChatAgent(ScriptedModel([]), **kept_in(keeper)).chat_messages("Next.", thread="t")
    # Each turn counts as 100 tokens. A little under 16,000 are free, of which the summary takes a quarter.
    assert [int(text) for text in texts(shown[2:-1:2])] == list(range(281, 400))
    assert "applies:\n0 " in shown[0].text and "User: 280 " in shown[0].text


def test_a_thread_outlives_a_context_window_that_nobody_named(keeper, driver):
    def small_model(request):
        if sum(map(len, texts(request.messages))) > 100:
            return ModelError("Too long.", code=ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED)
        return echo(request)

    agent = ChatAgent(ScriptedModel(small_model), **kept_in(keeper))
    responses = [driver.run(agent, f"question {number}", thread="t") for number in range(10)]
    assert [each.content for each in responses] == [f"re: question {number}" for number in range(10)]
    assert texts(agent.model.requests[-1].messages[-3:]) == ["question 8", "re: question 8", "question 9"]
    assert not agent.store or agent.replay(responses[-1].run_id).success
    assert driver.run(agent, "x" * 101, thread="t").error.code == ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED


def test_a_run_that_cannot_record_its_end_adds_no_turn(store):
    class Unlucky(ChatAgent):
        def flow(self, input, messages, run):
            answer = yield from super().flow(input, messages, run)
            store.delete_run("r")
            return answer

    response = Unlucky(ScriptedModel(echo), store=store).run("Hi", thread="t", run_id="r")
    assert (response.error.code, store.messages("t"), store.threads()[0].turns) == (ErrorCode.RUN_CONFLICT, [], 0)


def write_turns(keeper, writer):
    agent = ChatAgent(ScriptedModel(echo), **kept_in(keeper))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda number: agent.answer(f"{writer}.{number}", thread="t"), range(12)))


def test_concurrent_writers_lose_nothing(keeper):
    with ProcessPoolExecutor(2, PROCESSES) as pool:
        others = [pool.submit(write_turns, keeper, writer) for writer in "ab"]
        write_turns(keeper, "c")
        assert [each.result() for each in others] == [None, None]
    said = texts(keeper.messages("t"))
    assert sorted(said[::2]) == sorted(f"{writer}.{number}" for writer in "abc" for number in range(12))
    assert said[1::2] == [f"re: {text}" for text in said[::2]]


def test_deleting(store, driver):
    agent = ChatAgent(ScriptedModel(echo), store=store)
    for run_id, thread in (("a", "t"), ("b", "t"), ("c", None)):
        agent.run("Hi", run_id=run_id, thread=thread)
    assert [run.run_id for run in driver.call(store, "runs", thread="t")] == ["b", "a"]
    assert [driver.call(store, "delete_run", "a") for _ in range(2)] == [True, False]
    assert len(store.messages("t")) == 4
    assert [driver.call(store, "delete_thread", "t") for _ in range(2)] == [True, False]
    assert ([run.run_id for run in store.runs()], store.threads(), store.messages("t")) == (["c"], [], [])


@pytest.mark.parametrize("other", [None, "globex", "ACME", "acme ", "%", "acme' OR '1'='1"])
def test_nothing_is_reached_from_another_scope(store, other):
    def pay():
        return "paid"

    agent = ChatAgent(
        ScriptedModel(["secret", calls(("pay", {})), "own"]), tools=[tool(pay, requires_approval=True)], store=store
    )
    agent.run("Hi", thread="t", run_id="done", scope="acme")
    (waiting,) = agent.run("Pay.", run_id="r", scope="acme", approver=pause).error.pending

    assert store.runs(scope=other) == store.threads(scope=other) == store.messages("t", scope=other) == []
    assert (store.delete_run("r", scope=other), store.delete_thread("t", scope=other)) == (False, False)
    for response in (agent.replay("r", scope=other), agent.resume("r", scope=other), agent.fork("r", 1, scope=other)):
        assert response.error.code == ErrorCode.RUN_NOT_FOUND
    for method, *more in ((store.run,), (store.steps,), (store.diff, "r"), (store.approve, waiting.step)):
        with pytest.raises(StoreError, match="no run"):
            method("r", *more, scope=other)
    assert texts(agent.run("Hi", thread="t", run_id="done", scope=other).messages) == ["Hi", "own"]
    assert texts(store.messages("t", scope="acme")) == ["Hi", "secret"]


@pytest.mark.parametrize("name", ["", "a\0b", "x" * 256, 7])
@pytest.mark.parametrize("option", ["thread", "scope"])
def test_unusable_names_are_refused(option, name):
    agent = ChatAgent(ScriptedModel([]), store=Store(":memory:"))
    assert f"{option}=" in agent.run("Hi", **{option: name}).error.message
    assert agent.store.runs() == []


def test_threads_and_replays_need_a_store():
    agent = ChatAgent(ScriptedModel([]))
    with pytest.raises(ConfigurationError, match="thread= needs a store"):
        agent.run("Hi", thread="t")
    with pytest.raises(ConfigurationError, match="needs a store"):
        agent.replay("r")


@pytest.mark.parametrize(
    ("agent", "input"),
    [
        (ChatAgent(ScriptedModel(echo)), "Why?"),
        (ChatAgent(ScriptedModel(echo)), Message.user("Why?")),
        (ChatAgent(ScriptedModel(echo)), ["Hello.", Message.assistant("Hi."), Message.user("Why?")]),
        (ChatAgent(ScriptedModel(echo)), [{"role": "user", "content": "Why?"}, Message.assistant("Because")]),
        (ChatAgent(ScriptedModel(echo)), ({"role": "user", "content": "Why?"},)),
        (CodeAgent(writes("1"), auto_evaluate=False, code_prefix="key = 1"), ("Hello.", "Why?")),
        (ParsedImageAgent(int, ScriptedModel(["1"])), ImageAndText("Why?", Image.new("RGB", (400, 6000)))),
    ],
)
def test_a_runs_title_is_its_last_question(agent, input):
    store = Store(":memory:")
    assert store.run(agent.replace(store=store).run(input).run_id).title == "Why?"
