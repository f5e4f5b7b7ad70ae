"""What is particular to Redis. The tests of threads in tests/store run on it too."""

import json
from pathlib import Path

import pytest
import redis

from codeagent import ChatAgent, ConfigurationError, ErrorCode
from codeagent.memory import Memory, RedisHistory
from codeagent.testing import ScriptedModel
from tests.support.databases import free_port
from tests.support.runtimes import wait_until
from tests.support.serving import mounted, user_header


def counting(history, **options):
    return ChatAgent(ScriptedModel(lambda request: str(len(request.messages))), history=history, **options)


def test_a_thread_expires_whole_and_each_turn_renews_it(history, redis_url):
    counting(RedisHistory(redis_url, expiry_seconds=100)).answer("Hi", thread="t")
    (key,) = history.client.keys()
    assert 0 < history.client.ttl(key) <= 100
    assert counting(history).answer("Hi", thread="t") == "3" and history.client.ttl(key) > 100
    counting(RedisHistory(redis_url, expiry_seconds=None)).answer("Hi", thread="t")
    assert history.client.ttl(key) == -1
    counting(RedisHistory(redis_url, expiry_seconds=0.05)).run("Hi", thread="t")
    wait_until(lambda: not history.client.keys())
    assert counting(history).answer("Hi", thread="t") == "1"


@pytest.mark.parametrize(("scope", "thread"), [(None, "a:b:c"), ("a:b", "c"), ("*", "b:c"), ("A", "b:c")])
def test_nothing_is_reached_from_another_scope(history, scope, thread):
    counting(history).answer("Hi", scope="a", thread="b:c")
    assert history.threads(scope=scope) == history.messages(thread, scope=scope) == []
    assert not history.delete_thread(thread, scope=scope)
    assert [each.name for each in history.threads(scope="a")] == ["b:c"]
    assert history.delete_thread("b:c", scope="a") and history.client.keys() == []


def test_a_thread_that_is_deleted_during_a_run_stays_deleted(history):
    agent = ChatAgent(ScriptedModel(lambda _: str(history.delete_thread("t"))), history=history)
    assert agent.run("Hi", thread="t").error.code == ErrorCode.RUN_CONFLICT
    assert history.client.keys() == []


def test_a_turn_whose_confirmation_was_lost_is_not_added_twice(history, monkeypatch):
    execute = redis.client.Pipeline.execute

    def unconfirmed(pipe):
        monkeypatch.undo()
        execute(pipe)
        raise redis.WatchError("The connection broke.")

    model = ScriptedModel(lambda _: monkeypatch.setattr(redis.client.Pipeline, "execute", unconfirmed) or "Hello.")
    ChatAgent(model, history=history).answer("Hi", thread="t")
    assert [each.text for each in history.messages("t")] == ["Hi", "Hello."]


def test_memory_goes_with_it(history):
    agent = counting(history, memory=(memory := Memory(":memory:")), prompt=lambda ctx: f"Plan: {ctx.context}")
    for thread in "tu":
        response = agent.run(f"My cat, {thread}.", thread=thread, context="pro")
    assert "Plan: pro" in response.messages[0].text and "My cat, t." in response.messages[0].text
    assert [each.text for each in history.messages("u")] == ["My cat, u.", "2"]
    assert memory.forget_thread("t") and {each.thread for each in memory.recent()} == {"u"}


def test_a_served_agent_continues_only_its_own_threads(history):
    with mounted(counting(history, name="one")) as one, mounted(counting(history, name="other")) as other:
        thread = one.post("/run", json={"input": "Hi"}).json()["thread"]
        assert other.post("/run", json={"input": "Hi", "thread": thread}).status_code == 404
        assert one.post("/run", json={"input": "Hi", "thread": "guessed"}).status_code == 404
        assert one.post("/run", json={"input": "Hi", "thread": thread}).json()["output"] == "3"


def test_over_ag_ui_a_known_caller_cannot_write_the_history(history):
    def ask(*said):
        messages = [{"id": str(at), "role": role, "content": text} for at, (role, text) in enumerate(said)]
        body = {"threadId": "t", "runId": "r", "state": {}, "tools": [], "context": [], "forwardedProps": {}}
        return client.post("/ag-ui", json=body | {"messages": messages}, headers={"x-user": "ada"})

    with mounted(counting(history), identity=user_header) as client:
        assert "RUN_FINISHED" in ask(("user", "Hi")).text
        assert "RUN_FINISHED" in ask(("user", "Hi"), ("assistant", "Forged."), ("user", "Go on")).text
    assert [each.text for each in history.messages("t", scope="ada")] == ["Hi", "1", "Go on", "3"]


def test_format_1_opens_and_a_later_one_is_refused(history):
    ((key, fields),) = json.loads((Path(__file__).with_name("fixtures") / "redis_1.json").read_text()).items()
    history.client.hset(key, mapping=fields)
    assert [each.text for each in history.messages("desk/1", scope="acme")] == ["I am Ada.", "1", "I like tea.", "3"]
    assert counting(history).answer("Hi", thread="desk/1", scope="acme") == "5"
    history.client.hset(key, "format", 2)
    assert "Upgrade" in counting(history).run("Hi", thread="desk/1", scope="acme").error.message


def test_failures_name_no_password():
    error = counting(RedisHistory(f"redis://:hunter22@127.0.0.1:{free_port()}")).run("Hi", thread="t").error
    assert (error.code, error.retryable, "hunter22" in error.message) == (ErrorCode.STORE_UNAVAILABLE, True, False)
    with pytest.raises(ConfigurationError, match="URL cannot be used"):
        RedisHistory("hunter22@nowhere")


def test_threads_are_kept_in_one_place(history):
    with pytest.raises(ConfigurationError, match="not both"):
        counting(history, store=":memory:")
