import time
from dataclasses import replace
from email.utils import formatdate

import pytest

from codeagent.agents.chat import ChatAgent
from codeagent.core.errors import ModelError
from tests.models.calling import CITY, HELLO, complete, stream
from tests.support.model_server import HTML, Cut, Events, ModelServer, Reset, Status


def error_from(step, provider="compatible", call=complete):
    with ModelServer(step) as server, pytest.raises(ModelError) as caught:
        call(server.model(provider))
    return caught.value


@pytest.mark.parametrize(
    ("status", "error", "code", "retryable"),
    [
        (429, {"code": "rate_limit_exceeded", "message": "Reduce the prompt; see billing"}, "RATE_LIMITED", True),
        (429, {"type": "insufficient_quota"}, "BILLING", False),
        (429, {"code": "project_spend_limit_exceeded"}, "BILLING", False),
        (429, {"code": "organization_usage_limit_exceeded"}, "BILLING", False),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, "BILLING", False),
        (400, {"message": "Your credit balance is too low"}, "BILLING", False),
        (402, "Pay", "BILLING", False),
        (400, {"details": [{"reason": "API_KEY_INVALID"}]}, "AUTHENTICATION_FAILED", False),
        (400, {"code": "context_length_exceeded"}, "CONTEXT_LENGTH_EXCEEDED", False),
        (400, {"message": "prompt is too long: 9 tokens > 8 maximum"}, "CONTEXT_LENGTH_EXCEEDED", False),
        (400, {"message": "The input token count (9) exceeds the maximum"}, "CONTEXT_LENGTH_EXCEEDED", False),
        (500, {"type": "exceed_context_size_error"}, "CONTEXT_LENGTH_EXCEEDED", False),
        (400, {"code": "content_filter"}, "CONTENT_FILTERED", False),
        (404, "model not found", "BAD_REQUEST", False),
        (408, "slow", "TIMEOUT", True),
        (529, {"type": "overloaded_error"}, "UNAVAILABLE", True),
        (200, {"code": 401, "message": "No credentials"}, "AUTHENTICATION_FAILED", False),
    ],
)
def test_errors_are_sorted_by_who_can_fix_them(status, error, code, retryable):
    failure = error_from(Status(status, {"error": error}))
    assert (failure.code, failure.retryable) == (f"LLM_{code}", retryable)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0),
        ({"Retry-After": "nan"}, None),
        ({"Retry-After": "soon"}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert error_from(Status(429, headers=headers)).retry_after == seconds


def test_retry_after_as_a_date_and_in_googles_body():
    later = {"retry-after": formatdate(time.time() + 100, usegmt=True)}
    assert 40 < error_from(Status(503, headers=later)).retry_after <= 100
    assert error_from(Status(429, {"error": {"details": [{"retryDelay": "34s"}]}})).retry_after == 34


def test_the_server_can_forbid_a_retry_but_not_ask_for_one_of_a_billing_error():
    assert not error_from(Status(500, headers={"x-should-retry": "false"})).retryable
    assert not error_from(Status(402, headers={"x-should-retry": "true"})).retryable


def test_a_servers_words_are_bounded_and_inert():
    message = error_from(Status(500, b"\x1b[2J" + b"x" * 10**6)).message
    assert len(message) < 1000
    assert "\x1b" not in message


@pytest.mark.parametrize(
    ("provider", "event", "code"),
    [
        ("compatible", {"error": {"message": "Oops"}}, "UNAVAILABLE"),
        ("compatible", {"choices": [{"delta": {}, "finish_reason": "error"}]}, "UNAVAILABLE"),
        ("ollama", {"error": "the runner crashed"}, "UNAVAILABLE"),
        ("openai", {"type": "error", "code": "rate_limit_exceeded", "message": "Oops"}, "RATE_LIMITED"),
        (
            "openai",
            {"type": "response.failed", "response": {"status": "failed", "error": {"code": "bio_policy"}}},
            "CONTENT_FILTERED",
        ),
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error"}}, "UNAVAILABLE"),
        ("anthropic", {"type": "error", "error": {"type": "invalid_request_error"}}, "BAD_REQUEST"),
        ("anthropic", {"type": "message", "content": [], "stop_reason": "schema_enforcement_failed"}, "UNAVAILABLE"),
        ("google", {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}, "UNAVAILABLE"),
    ],
)
def test_an_error_inside_a_stream(provider, event, code):
    assert error_from(Events([event]), provider, stream).code == f"LLM_{code}"


def test_an_agent_gets_through_every_passing_fault(provider, driver):
    faults = [Status(429, headers={"retry-after": "0"}), Status(500), Reset(), Cut(), HTML]
    with ModelServer(*faults, "Hello") as server:
        assert driver.run(ChatAgent(model=server.model(provider, retries=5)), "Hi").unwrap() == "Hello"


def test_an_agent_does_not_repeat_a_billing_error_and_falls_back(driver):
    with ModelServer(Status(429, {"error": {"type": "insufficient_quota"}})) as broke, ModelServer() as spare:
        agent = ChatAgent(model=broke.model("openai"), fallback_model=spare.model("anthropic", "claude-haiku-4-5"))
        response = driver.run(agent, "Hi")
    assert (response.unwrap(), len(broke.requests)) == ("Hello", 1)
    assert response.usage.cost == pytest.approx(60e-6 + 40 * 0.1e-6 + 20 * 5e-6)


@pytest.mark.parametrize("status", [400, 422])
def test_a_plain_server_is_asked_again_without_the_fields_that_it_refuses(call, status):
    def plain(request):
        unknown = [name for name in ("response_format", "stream_options") if name in request.body]
        return Status(status, {"error": {"message": f"Unknown field: {unknown[0]}"}}) if unknown else "Oslo"

    with ModelServer(plain) as server:
        model = server.model(retries=0)
        assert call(model, replace(HELLO, output=CITY)).text == "Oslo"
        asked = len(server.requests)
        assert call(model, replace(HELLO, output=CITY)).text == "Oslo"
    assert len(server.requests) == asked + 1


def test_a_refused_field_of_the_users_own_is_an_error():
    with ModelServer(Status(400, {"error": "Unknown field: response_format"})) as server:
        model = server.model(extra_body={"response_format": {"type": "json_object"}})
        with pytest.raises(ModelError, match="Unknown field"):
            complete(model, replace(HELLO, output=CITY))


@pytest.mark.parametrize("echo", ["sk/canary+1", r"sk\/canary+1", "sk%2Fcanary%2B1"])
def test_an_escaped_key_is_hidden_too(echo):
    with ModelServer(Status(400, f'{{"detail": "{echo}"}}'.encode())) as server, pytest.raises(ModelError) as caught:
        complete(server.model(api_key="sk/canary+1"))
    assert '"[hidden]"' in str(caught.value)


@pytest.mark.parametrize(("reason", "finish"), [("MAX_TOKENS", "length"), ("SAFETY", "filtered"), ("eos", "stop")])
def test_a_gateway_may_end_a_reply_in_its_vendors_words(reason, finish):
    with ModelServer(Status(200, {"choices": [{"message": {"content": "The"}, "finish_reason": reason}]})) as server:
        assert complete(server.model()).finish == finish
