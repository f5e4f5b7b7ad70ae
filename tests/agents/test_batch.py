import asyncio
import gc
import itertools
import os
import pty
import signal
import sqlite3
import subprocess
import sys
import threading
import weakref
from contextlib import aclosing

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codeagent import ChatAgent, ConfigurationError, ErrorCode, InputError, Limits
from codeagent.batch import READ_AHEAD
from codeagent.testing import ScriptedModel, calls
from tests.support.drivers import DRIVERS
from tests.support.model_server import PATIENCE, ModelServer, Stall


def batch(driver, agent, inputs, **options):
    if not driver.streams:
        return driver.call(agent, "run_many", inputs, **options)
    if not driver.is_async:
        return list(agent.iter_many(inputs, **options))

    async def collect():
        return [response async for response in agent.iter_many_async(inputs, **options)]

    return asyncio.run(collect())


def contents(responses):
    return [response.unwrap() for response in responses]


def shout(request):
    return request.messages[-1].text.upper()


def passing_through(visit):
    """An agent that answers with its input, after a tool has called `visit` with it."""

    def work(text: str):
        visit(text)

    def reply(request):
        text = request.messages[0].text
        return text if len(request.messages) > 1 else calls(("work", {"text": text}))

    return ChatAgent(ScriptedModel(reply), tools=[work])


@settings(max_examples=25)
@given(st.sampled_from(list(DRIVERS.values())), st.lists(st.integers(0, 3), max_size=12), st.integers(1, 5))
def test_order_is_kept_and_concurrency_is_a_cap(driver, delays, concurrency):
    running, peaks = set(), [0]

    def visit(text):
        running.add(text)
        peaks.append(len(running))
        threading.Event().wait(delays[int(text)] / 1000)
        running.remove(text)

    inputs = [str(position) for position in range(len(delays))]
    responses = batch(driver, passing_through(visit), iter(inputs), concurrency=concurrency)
    assert contents(responses) == inputs and max(peaks) <= concurrency
    assert len({response.run_id for response in responses}) == len(inputs)


def test_a_slow_input_holds_up_others_only_as_far_as_flat_memory_needs(driver):
    held = 2 * READ_AHEAD if driver.streams else 200
    read, read_when_released, others_done = [], [], threading.Semaphore(0)

    def visit(text):
        if text != "0":
            others_done.release()
        elif all(others_done.acquire(timeout=PATIENCE) for _ in range(held - 1)):
            threading.Event().wait(0.05)
            read_when_released.append(len(read))

    inputs = (read.append(number) or str(number) for number in range(200))
    assert len(contents(batch(driver, passing_through(visit), inputs, concurrency=2))) == 200
    assert read_when_released == [held]


def test_any_failure_is_that_inputs_response(driver):
    def reply(request):
        return 1 / 0 if request.messages[-1].text == "bug" else shout(request)

    good, bug, bad, last = batch(driver, ChatAgent(ScriptedModel(reply)), ["a", "bug", 3, "b"])
    assert (good.content, last.content, bad.error.code) == ("A", "B", ErrorCode.INVALID_INPUT)
    assert (bug.error.code, bug.error.message) == (ErrorCode.UNEXPECTED_ERROR, "ZeroDivisionError: division by zero")
    assert isinstance(bug.error.__cause__, ZeroDivisionError) and bug.to_dict()["run_id"]


def test_run_options_apply_to_each_input_and_nothing_is_printed(driver, capfd):
    agent = passing_through(len)
    assert contents(batch(driver, agent, ["a", "b"], limits=Limits(model_calls=2))) == ["a", "b"]
    assert not any(each.success for each in batch(driver, agent, ["a", "b"], limits=Limits(model_calls=1)))
    assert capfd.readouterr() == ("", "")


def test_a_cursor_and_a_column_are_inputs(driver):
    agent = ChatAgent(ScriptedModel(shout))
    rows = sqlite3.connect(":memory:").execute("VALUES ('a'), ('b')")
    assert contents(batch(driver, agent, rows)) == contents(batch(driver, agent, pd.Series(["a", "b"]))) == ["A", "B"]


@pytest.mark.parametrize(
    ("inputs", "options", "error"),
    [
        ("text", {}, InputError),
        (None, {}, InputError),
        (pd.DataFrame({"text": ["a"]}), {}, InputError),
        (["a"], {"concurrency": 0}, ConfigurationError),
        (["a"], {"run_id": "x"}, ConfigurationError),
        (["a"], {"batch": "no store"}, ConfigurationError),
        (["a"], {"workers": 2}, TypeError),
    ],
)
def test_mistakes_are_raised_at_the_call(inputs, options, error):
    with pytest.raises(error):
        ChatAgent(ScriptedModel(shout)).iter_many(inputs, **options)


def test_a_source_that_breaks_first_hands_over_what_it_gave():
    def lines():
        yield from "ab"
        raise OSError("The disk is gone.")

    responses = ChatAgent(ScriptedModel(shout)).iter_many(lines())
    assert contents(itertools.islice(responses, 2)) == ["A", "B"]
    with pytest.raises(OSError, match="disk"):
        next(responses)


def test_an_async_source_may_wait_for_the_last_response():
    async def main():
        answers = asyncio.Queue()

        async def source():
            yield "a"
            yield await answers.get() + "b"

        async for response in ChatAgent(ScriptedModel(shout)).iter_many_async(source()):
            answers.put_nowait(response.content)
        return answers.get_nowait()

    assert asyncio.run(main()) == "AB"


def test_an_endless_source_is_read_as_needed_and_nothing_is_kept():
    class Text(str): ...

    alive = weakref.WeakValueDictionary()
    agent = ChatAgent(ScriptedModel(shout))
    responses = agent.iter_many((alive.setdefault(number, Text("a")) for number in itertools.count()), concurrency=2)
    assert sum(response.success for response in itertools.islice(responses, 1000)) == 1000
    agent.model.requests.clear()
    gc.collect()
    assert len(alive) <= 2 * READ_AHEAD


def stalling_server():
    """Answers only "first", once three requests are in. A batch starts no more while its caller holds a response."""

    def reply(request):
        if request.body["messages"][-1]["content"] != "first":
            return Stall()
        server.wait_for_requests(3)
        return "Hello"

    server = ModelServer(reply)
    return server


def test_dropping_the_iterator_cancels_what_is_running():
    with stalling_server() as server:
        responses = ChatAgent(server.model()).iter_many(["first", "b", "c", "d"], concurrency=3)
        assert next(responses).content == "Hello"
        server.wait_for_requests(3)
        del responses
        server.wait_for_hangups(2)
        assert len(server.requests) == 3


def test_closing_the_async_iterator_cancels_what_is_running():
    async def main(server):
        async with aclosing(ChatAgent(server.model()).iter_many_async(["first", "b", "c"])) as responses:
            await anext(responses)
            await asyncio.to_thread(server.wait_for_requests, 3)
        await asyncio.to_thread(server.wait_for_hangups, 2)

    with stalling_server() as server:
        asyncio.run(main(server))


@pytest.mark.parametrize("call", ["agent.run_many(inputs)", "asyncio.run(agent.run_many_async(inputs))"])
def test_ctrl_c_cancels_what_is_running(call):
    script = (
        "import asyncio, signal; from codeagent import ChatAgent\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler); agent, inputs = ChatAgent(), ['a'] * 100\n"
        f"try: {call}\nexcept KeyboardInterrupt: input()"
    )
    with ModelServer(Stall()) as server:
        with subprocess.Popen(
            [sys.executable, "-c", script], env=os.environ | server.env, stdin=subprocess.PIPE
        ) as child:
            server.wait_for_requests(8)
            child.send_signal(signal.SIGINT)
            server.wait_for_hangups(8)
            child.communicate(b"\n")
        assert (child.returncode, len(server.requests)) == (0, 8)


def test_progress_shows_on_a_terminal_and_leaves_piped_output_alone():
    script = (
        "from codeagent import ChatAgent; from codeagent.testing import ScriptedModel\n"
        "for each in ChatAgent(ScriptedModel(lambda _: 'Hi'), name='[/x]').iter_many(['a', 3]): print(each.content)"
    )
    screen, terminal = pty.openpty()
    try:
        printed = subprocess.check_output([sys.executable, "-c", script], stderr=terminal, text=True)
        shown = os.read(screen, 100_000).decode()
    finally:
        os.close(screen), os.close(terminal)
    assert printed == "Hi\nNone\n"
    assert "[/x]" in shown and "2/2" in shown and "1 failed" in shown
