import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from codeagent import ParsedAgent
from codeagent.core.errors import ConfigurationError, ModelError
from codeagent.core.messages import Message, Reasoning, ToolResult
from codeagent.core.model import ModelRequest
from codeagent.core.usage import Usage
from codeagent.models.dialects import anthropic, chat, gemini, ollama, responses
from codeagent.models.endpoint import HttpRequest, parse_address
from codeagent.models.receiver import JsonReceiver
from tests.models.calling import CITY, HELLO, WEATHER, complete, stream
from tests.support import model_replies
from tests.support.model_replies import SIGNATURE, Say
from tests.support.model_server import HTTP_PROVIDERS, Events, ModelServer

FULL = Say("Grüße 😀\u2028!", "Let me look.", (("weather", {"city": "Köln"}), ("weather", {})))
DIALECTS = [anthropic, chat, gemini, ollama, responses]


def sent(provider, request=HELLO, **options):
    with ModelServer() as server:
        complete(server.model(provider, **options), request)
    return server.requests[0]


def after_tools(reply):
    results = tuple(ToolResult(call.id, call.name, "Sunny") for call in reply.message.tool_calls)
    return ModelRequest((*HELLO.messages, reply.message, Message("tool", results)), tools=(WEATHER,))


def test_text_reasoning_calls_and_usage(provider, call):
    with ModelServer(FULL) as server:
        reply = call(server.model(provider))
    calls = reply.message.tool_calls
    assert (reply.text, reply.finish) == (FULL.text, "stop")
    assert [part.text for part in reply.message.parts if isinstance(part, Reasoning)] == [FULL.reasoning]
    assert tuple((each.name, json.loads(each.arguments)) for each in calls) == FULL.calls
    assert calls[0].id != calls[1].id
    assert reply.usage == (Usage(100, 20) if provider == "ollama" else Usage(100, 20, 40, 0, 5))


@pytest.mark.parametrize(
    ("provider", "finish"),
    [(provider, "length") for provider in HTTP_PROVIDERS]
    + [(provider, "refusal") for provider in ("compatible", "openai", "anthropic")]
    + [(provider, "filtered") for provider in ("compatible", "openai", "google")],
)
def test_finishes(provider, finish):
    with ModelServer(Say("No", finish=finish)) as server:
        assert complete(server.model(provider)).finish == stream(server.model(provider)).finish == finish


@pytest.mark.parametrize("first", ["openai", "anthropic", "google"])
def test_a_signature_goes_back_to_its_own_provider_only(first, provider):
    with ModelServer(FULL) as server:
        reply = stream(server.model(first))
    body = json.dumps(sent(provider, after_tools(reply)).body)
    assert (SIGNATURE in body) == (first == provider)
    assert ("skip_thought_signature_validator" in body) == (provider == "google" != first)
    assert body.count("Sunny") == 2


def test_sampling_is_sent_only_when_set_and_the_requests_temperature_wins(provider):
    assert "temperature" not in json.dumps(sent(provider).body)
    assert '"temperature": 0.25' in json.dumps(sent(provider, temperature=0.25).body)
    assert '"temperature": 0,' in json.dumps(sent(provider, replace(HELLO, temperature=0), temperature=1, top_p=1).body)


def test_anthropic_gets_the_version_that_takes_sampling_only_when_needed():
    assert sent("anthropic").headers["anthropic-version"] == "2026-10-21"
    assert sent("anthropic", temperature=0).headers["anthropic-version"] == "2023-06-01"


def test_anthropic_caches_the_prompt_and_conversations_but_not_a_lone_question():
    once = ModelRequest((Message.system("Be brief."), Message.user("Hi")))
    body = sent("anthropic", once).body
    assert "cache_control" in body["system"][0]
    assert "cache_control" not in body
    again = ModelRequest((*once.messages, Message.assistant("Yes?"), Message.user("Why?")))
    assert "cache_control" in sent("anthropic", again).body


def test_a_schema_goes_with_tools_only_where_both_work(provider):
    closed = '"additionalProperties": false'
    assert closed in json.dumps(sent(provider, replace(HELLO, output=CITY)).body)
    with_tools = json.dumps(sent(provider, replace(HELLO, output=CITY, tools=(WEATHER,))).body)
    assert (closed in with_tools) == (provider in ("openai", "anthropic"))


def test_extra_body_adds_merges_and_removes():
    extra = {"options": {"top_k": 3}, "format": None, "keep_alive": "1h"}
    body = sent("ollama", replace(HELLO, output=CITY), stop="END", extra_body=extra).body
    assert (body["options"], body["keep_alive"]) == ({"stop": ["END"], "top_k": 3}, "1h")
    assert "format" not in body


def test_chat_calls_without_an_index_keep_apart_and_keep_their_signature():
    signed = {"google": {"thought_signature": SIGNATURE}}
    pieces = [
        {"id": "a", "function": {"name": "weather", "arguments": '{"ci'}, "extra_content": signed},
        {"function": {"arguments": 'ty": "Rome"}'}},
        {"id": "b", "function": {"name": "weather", "arguments": {"city": "Oslo"}}},
    ]
    events = [{"choices": [{"delta": {"tool_calls": [piece]}}]} for piece in pieces]
    with ModelServer(Events([*events, {"choices": [{"delta": {}, "finish_reason": "stop"}]}])) as server:
        reply = stream(server.model())
    assert [call.arguments for call in reply.message.tool_calls] == ['{"city": "Rome"}', '{"city": "Oslo"}']
    assert sent("compatible", after_tools(reply)).body["messages"][1]["tool_calls"][0]["extra_content"] == signed


def receive(dialect, chunks):
    request = HttpRequest(parse_address("http://127.0.0.1"), "/", {}, b"", 1)
    receiver = JsonReceiver("test", request, dialect.Decoder("test"))
    receiver.begin(200, {"content-type": "text/event-stream"})
    return [*(item for chunk in chunks for item in receiver.feed(chunk)), *receiver.end()][-1]


def events_of(dialect, say):
    return getattr(model_replies, dialect.__name__.rpartition(".")[2])(say, "test")[1]


def framed(events, newline="\n"):
    frames = (f": ping\ndata: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)
    return "".join(frames).replace("\n", newline).encode()


@given(st.sampled_from(DIALECTS), st.text(min_size=1), st.integers(1, 50), st.sampled_from(["\n", "\r\n"]))
def test_where_the_network_splits_a_stream_does_not_matter(dialect, text, size, newline):
    data = framed(events_of(dialect, Say(text)), newline)
    assert receive(dialect, [data[start : start + size] for start in range(0, len(data), size)]).text == text


@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_cut_stream_gives_a_short_reply(dialect):
    data = framed(events_of(dialect, FULL))
    for length in range(0, len(data), 13):
        try:
            reply = receive(dialect, [data[:length]])
        except ModelError as error:
            assert error.retryable
        else:
            assert (reply.text, len(reply.message.tool_calls)) == (FULL.text, 2)


def damaged(value):
    """Copies of a JSON value, each with one place holding something else."""
    yield from (None, 7, "x", [], [7], {}, float("inf"))
    if isinstance(value, dict):
        yield from ({**value, key: other} for key in value for other in damaged(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:n], other, *value[n + 1 :]] for n in range(len(value)) for other in damaged(value[n]))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_malformed_event_gives_a_model_error_or_a_well_typed_reply(dialect):
    for events in damaged(events_of(dialect, Say("Hi", "Hm", (("f", {}),)))):
        try:
            reply = receive(dialect, [framed(events if isinstance(events, list) else [events])])
        except ModelError:
            continue
        assert isinstance(reply.text, str)
        assert all(isinstance(call.name + call.id + call.arguments, str) for call in reply.message.tool_calls)


def test_extra_body_that_is_not_json_is_refused():
    with pytest.raises(ConfigurationError, match="extra_body"):
        sent("compatible", extra_body={"seed": object()})


class Trip(BaseModel):
    city: str
    nights: int = 2


def test_a_typed_agent_has_its_type_enforced(provider, driver):
    with ModelServer('{"city": "Rome", "nights": null}') as server:
        assert driver.answer(ParsedAgent(Trip, model=server.model(provider)), "To Rome").obj == Trip(city="Rome")
    assert '"additionalProperties": false' in json.dumps(server.requests[0].body)
