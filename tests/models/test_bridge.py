import pickle
from dataclasses import replace

import pytest

from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ConfigurationError, ErrorCode, ModelError
from codeagent.core.usage import Usage
from codeagent.models import get_model
from tests.models.calling import HELLO, WEATHER, complete, stream
from tests.support.model_server import HTML, Cut, ModelServer, Reset, Say, Stall, Status

KEY = "sk-very-secret-key"


def bridged(server, **options):
    return server.model("instructor", "deepseek/deepseek-chat", **options)


def test_text_calls_and_usage(call):
    with ModelServer(Say("Hello there", calls=(("weather", {"city": "Rome"}),))) as server:
        model = bridged(server, temperature=0.5, extra_body={"top_k": 3})
        reply = call(model, replace(HELLO, tools=(WEATHER,)))
    assert (reply.text, reply.usage) == ("Hello there", Usage(100, 20, 40, 0, 5))
    assert reply.message.tool_calls[0].arguments == '{"city": "Rome"}'
    body = server.requests[0].body
    assert (body["model"], body["temperature"], body["top_k"], len(body["tools"])) == ("deepseek-chat", 0.5, 3, 1)
    assert pickle.loads(pickle.dumps(model)).id == model.id


@pytest.mark.parametrize("call", [complete, stream])
@pytest.mark.parametrize("fault", [Status(429), Status(500), Reset(), Cut(), HTML])
def test_a_fault_is_retryable_and_the_sdk_does_not_retry_it(call, fault):
    with ModelServer(fault) as server, pytest.raises(ModelError) as caught:
        call(bridged(server))
    assert caught.value.retryable
    assert len(server.requests) == 1


def test_the_timeout_option_reaches_the_sdk(call):
    with ModelServer(Stall()) as server, pytest.raises(ModelError, match="Timeout") as caught:
        call(bridged(server, timeout=0.1))
    assert (caught.value.code, caught.value.retryable) == (ErrorCode.LLM_TIMEOUT, True)


def test_keys_stay_where_they_belong(monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", KEY)
    with ModelServer(Status(401, {"error": f"Wrong key {KEY}"})) as server, pytest.raises(ModelError) as caught:
        complete(bridged(server))
    assert caught.value.code == ErrorCode.LLM_AUTHENTICATION_FAILED
    assert KEY not in str(caught.value) + repr(server.requests)


def test_cancelling_hangs_up(call):
    cancel = CancelSignal()
    with ModelServer(lambda _: cancel.set() or Stall()) as server:
        with pytest.raises(ModelError, match="cancelled"):
            call(bridged(server), cancel=cancel)
        server.wait_for_hangups()


def test_a_vendor_with_shapes_of_its_own(monkeypatch):
    with ModelServer(Say(calls=(("Reply", {"text": "Hello"}),)), Status(529)) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        model = get_model("instructor:anthropic/claude-haiku-4-5", api_key=KEY)
        reply = complete(model)
        assert (reply.text, reply.usage.output_tokens) == ("Hello", 20)
        with pytest.raises(ModelError) as caught:
            complete(model)
        assert caught.value.retryable
        with pytest.raises(ConfigurationError, match="cannot call tools"):
            complete(model, replace(HELLO, tools=(WEATHER,)))


def test_an_unknown_vendor_names_the_known_ones():
    with pytest.raises(ConfigurationError, match="deepseek"):
        complete(get_model("instructor:nobody/x"))


def test_a_reply_that_the_server_gave_up_on_says_so():
    reply = {"choices": [{"message": {"content": "Half"}, "finish_reason": "insufficient_system_resource"}]}
    with ModelServer(Status(200, reply)) as server, pytest.raises(ModelError, match="gave up on the reply") as caught:
        complete(bridged(server))
    assert caught.value.retryable
