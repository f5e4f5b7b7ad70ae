"""The vendors' SDKs judge the codecs: their types must accept our requests, and they must read replies as we do."""

import json
import typing
from collections.abc import Iterable, Sequence
from types import UnionType

import pytest
import typing_extensions

from codeagent.core.messages import Image, Message, Pdf, ToolResult
from codeagent.core.model import ModelRequest
from codeagent.core.usage import Usage
from tests.models.calling import CITY, WEATHER, complete, stream
from tests.support.model_server import ModelServer, Say

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")
genai = pytest.importorskip("google.genai")

SAY = Say("Grüße 😀", "Let me look.", (("weather", {"city": "Köln"}), ("weather", {"city": "Rome"})))
OPENING = (Message.system("Be brief."), Message.user("Where is this?", Image("aGVsbG8="), Pdf("JVBERi0=", "map")))
HI = [{"role": "user", "content": "Hi"}]
both_ways = pytest.mark.parametrize("streaming", [False, True], ids=["whole", "streamed"])


def conforms(value, kind):
    """Whether JSON fits an SDK's TypedDict. Unlike pydantic, this refuses unknown keys and looks inside iterables."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        required = {key for key, hint in hints.items() if typing.get_origin(hint) is typing.Required}
        has_keys = isinstance(value, dict) and required <= value.keys() <= hints.keys()
        return has_keys and all(conforms(value[key], hints[key]) for key in value)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return conforms(value, arguments[0])
    if origin in (typing.Union, UnionType):
        return any(conforms(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in (list, Iterable, Sequence) or "SequenceNotStr" in str(origin):
        return isinstance(value, list) and all(conforms(item, arguments[0]) for item in value)
    return isinstance(value, int | float if kind is float else origin or kind)


def second_turn(server, provider, streaming, tools=(WEATHER,), **options):
    """The reply to a first turn, and the request that sends it back with every feature in use."""
    model = server.model(
        provider, api_key="test-key", max_tokens=50, reasoning_effort="low", reads_pdfs=True, **options
    )
    call = stream if streaming else complete
    reply = call(model, ModelRequest(OPENING))
    results = (ToolResult(each.id, each.name, "No", is_error=True) for each in reply.message.tool_calls)
    later = (Message("tool", (*results, Image("aGk="))), Message.assistant("Sorry."), Message.user("Again"))
    call(model, ModelRequest((*OPENING, reply.message, *later), tools, CITY))
    return reply, server.requests[-1]


def calls_in(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.message.tool_calls]


def assert_same_route(ours, theirs, *headers):
    assert ours.path == theirs.path
    assert [ours.headers[name] for name in headers] == [theirs.headers[name] for name in headers]


@both_ways
@pytest.mark.parametrize("tools", [(), (WEATHER,)])
def test_chat_completions(streaming, tools):
    from openai.types.chat import completion_create_params as params

    with ModelServer(SAY) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="test-key") as client:
        reply, request = second_turn(server, "compatible", streaming, tools, temperature=1, seed=1, stop="x")
        if streaming:
            with client.chat.completions.stream(model="test", messages=HI) as events:
                theirs = events.get_final_completion()
        else:
            theirs = client.chat.completions.create(model="test", messages=HI)
    assert request.body["messages"][2].pop("reasoning_content") == SAY.reasoning  # Not OpenAI's own field.
    kind = params.CompletionCreateParamsStreaming if streaming else params.CompletionCreateParamsNonStreaming
    assert conforms(request.body, kind)
    assert not conforms({**request.body, "messages": [{"role": "user", "contents": "Hi"}]}, kind)
    assert_same_route(request, server.requests[-1], "authorization")

    message, usage = theirs.choices[0].message, theirs.usage
    assert reply.text == message.content
    assert calls_in(reply) == [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    cached, reasoning = usage.prompt_tokens_details.cached_tokens, usage.completion_tokens_details.reasoning_tokens
    assert reply.usage == Usage(usage.prompt_tokens, usage.completion_tokens, cached, 0, reasoning)


@both_ways
def test_openai_responses(streaming):
    from openai.types.responses import Response
    from openai.types.responses import response_create_params as params

    with ModelServer(SAY) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="test-key") as client:
        reply, request = second_turn(server, "openai", streaming, temperature=1, top_p=1)
        if streaming:
            with client.responses.stream(model="test", input="Hi") as events:
                theirs = events.get_final_response()
        else:
            theirs = Response.model_validate(client.responses.create(model="test", input="Hi").to_dict())
    kind = params.ResponseCreateParamsStreaming if streaming else params.ResponseCreateParamsNonStreaming
    assert conforms(request.body, kind)
    assert request.body["store"] is False
    assert request.body["input"][1] == theirs.output[0].to_dict()
    assert request.body["input"][2]["phase"] == theirs.output[1].phase
    assert_same_route(request, server.requests[-1], "authorization")

    assert reply.text == theirs.output_text
    assert calls_in(reply) == [(item.name, json.loads(item.arguments)) for item in theirs.output[2:]]
    usage = theirs.usage
    cached, reasoning = usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens
    assert reply.usage == Usage(usage.input_tokens, usage.output_tokens, cached, 0, reasoning)


@both_ways
def test_anthropic_messages(streaming):
    from anthropic.types import message_create_params as params

    with ModelServer(SAY) as server, anthropic.Anthropic(base_url=server.url, api_key="test-key") as client:
        reply, request = second_turn(server, "anthropic", streaming, stop="x")
        if streaming:
            with client.messages.stream(model="test", max_tokens=50, messages=HI) as events:
                theirs = events.get_final_message()
        else:
            theirs = client.messages.create(model="test", max_tokens=50, messages=HI)
    kind = params.MessageCreateParamsStreaming if streaming else params.MessageCreateParamsNonStreaming
    assert conforms(request.body, kind)
    assert request.body["messages"][1]["content"] == [block.to_dict(exclude_none=True) for block in theirs.content]
    assert_same_route(request, server.requests[-1], "authorization", "anthropic-version")

    usage = theirs.usage
    cached, reasoning = usage.cache_read_input_tokens, usage.output_tokens_details.thinking_tokens
    assert reply.usage == Usage(usage.input_tokens + cached, usage.output_tokens, cached, 0, reasoning)


@both_ways
@pytest.mark.parametrize("tools", [(), (WEATHER,)])
def test_gemini(streaming, tools):
    types = genai.types
    with ModelServer(SAY) as server, genai.Client(api_key="test-key", http_options={"base_url": server.url}) as client:
        reply, request = second_turn(server, "google", streaming, tools, temperature=1, top_p=1, seed=1, stop="x")
        body = request.body
        # The SDK's types refuse unknown keys, and what it makes of our request must be that request again.
        config = {
            **body["generationConfig"],
            "systemInstruction": body["systemInstruction"],
            "tools": body.get("tools"),
        }
        arguments = {
            "model": "test",
            "contents": [types.Content.model_validate_json(json.dumps(turn)) for turn in body["contents"]],
            "config": types.GenerateContentConfig.model_validate(config),
        }
        models = client.models
        chunks = (
            list(models.generate_content_stream(**arguments)) if streaming else [models.generate_content(**arguments)]
        )
    assert spelt_alike(body) == spelt_alike(server.requests[-1].body)
    assert_same_route(request, server.requests[-1], "x-goog-api-key")

    assert reply.text == "".join(chunk.text or "" for chunk in chunks)
    assert calls_in(reply) == [(call.name, call.args) for chunk in chunks for call in chunk.function_calls or ()]
    usage = chunks[-1].usage_metadata
    thoughts = usage.thoughts_token_count
    written = usage.candidates_token_count + thoughts
    assert reply.usage == Usage(usage.prompt_token_count, written, usage.cached_content_token_count, 0, thoughts)


def spelt_alike(value):
    """Google's API takes a key in camel case or snake case, and its SDK mixes the two."""
    if isinstance(value, dict):
        return {key.replace("_", "").lower(): spelt_alike(item) for key, item in value.items()}
    return [spelt_alike(item) for item in value] if isinstance(value, list) else value
