"""Each server here enforces one vendor's rule, and refuses in that vendor's words."""

import json
import logging
import random
from dataclasses import replace

import jsonschema
import pytest
from pydantic import BaseModel

from codeagent import ChatAgent, ParsedAgent
from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.jsonable import json_digest
from codeagent.core.messages import Image, Message, Reasoning, ToolCall, ToolResult
from codeagent.core.model import ModelRequest, OutputSchema, ToolSpec
from codeagent.models import adjustments
from codeagent.models.flat_tools import flat_tool
from codeagent.store import Store
from tests.models.calling import CITY, HELLO, WEATHER, complete, stream
from tests.support import model_replies
from tests.support.model_server import Events, ModelServer, Say, Status

BRIDGED = ("instructor", "deepseek/deepseek-chat")


def refusal(message, status=400, **more):
    return Status(status, {"error": {"message": message, "type": "invalid_request_error", **more}})


def refusing(message, is_wrong):
    return lambda request: refusal(message) if is_wrong(request.body) else "Fine"


def accepted(call, rule, provider, request=HELLO, **options):
    """The body that the server took in the end. A second call must send it at once."""
    with ModelServer(rule) as server:
        model = server.model(*([provider] if isinstance(provider, str) else provider), retries=0, **options)
        assert call(model, request).text == "Fine"
        asked = len(server.requests)
        assert asked > 1
        assert call(model, request).text == "Fine"
    assert [each.body for each in server.requests[asked:]] == [server.requests[asked - 1].body]
    return server.requests[-1].body


def weather(city: str) -> str:
    """The weather in a city."""
    return "Sunny"


def answered(request, whole, events):
    return Events(events) if request.body.get("stream") else Status(200, whole)


# Anthropic.

STALE = "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different conversation."


def thoughts_in(request):
    return [block for turn in request.body["messages"] for block in turn["content"] if block["type"] == "thinking"]


def binding(request):
    """Signs its thinking with all that came before it, and checks every signature that comes back."""
    body, turns = request.body, request.body["messages"]

    def signature(at):
        return json_digest([body.get("system"), body.get("tools"), turns[:at]])

    for at, turn in enumerate(turns):
        if any(block.get("signature", signature(at)) != signature(at) for block in turn["content"]):
            return refusal(STALE)
    calls = (("weather", {"city": "Rome"}),) if turns[-1]["content"][-1].get("text") == "Weather?" else ()
    rendered = json.dumps(model_replies.anthropic(Say("Fine. " * 40, "Hm.", calls), "test"))
    return answered(request, *json.loads(rendered.replace(model_replies.SIGNATURE, signature(len(turns)))))


def test_a_stored_thread_outlives_a_change_of_prompt_and_keeps_its_later_thinking(driver, tmp_path):
    with ModelServer(binding) as server, Store(tmp_path / "store.db") as store:
        old = ChatAgent(model=server.model("anthropic"), prompt="Old.", tools=[weather], store=store)
        for _ in range(2):
            driver.answer(old, "Weather?", thread="t")
        assert (len(server.requests), len(thoughts_in(server.requests[-1]))) == (4, 3)

        new = ChatAgent(model=server.model("anthropic", retries=0), prompt="New.", tools=[weather], store=store)
        for _ in range(2):
            driver.answer(new, "Weather?", thread="t")
        assert [len(thoughts_in(each)) for each in server.requests[4:]] == [4, 0, 1, 2, 3]
        assert sum(isinstance(part, Reasoning) for each in store.messages("t") for part in each.parts) == 8


def test_a_thread_goes_on_as_its_window_is_trimmed(tmp_path):
    with ModelServer(binding) as server, Store(tmp_path / "store.db") as store:
        agent = ChatAgent(model=server.model("anthropic", context_window=1500, retries=0), store=store)
        for number in range(16):
            assert agent.answer(f"Question {number}", thread="t").startswith("Fine")
    assert len(server.requests[-1].body["messages"]) < 31
    assert sum(bool(thoughts_in(each)) for each in server.requests) > 10


@pytest.mark.parametrize(
    ("provider", "error"),
    [
        ("openai", refusal("The encrypted content could not be verified.", code="invalid_encrypted_content")),
        ("google", refusal("Corrupted thought signature.")),
    ],
)
def test_thinking_from_another_account_is_left_out(provider, error):
    with ModelServer(Say("", "Hm.", (("weather", {}),))) as server:
        called = complete(server.model(provider)).message
    result = Message("tool", (ToolResult(called.tool_calls[0].id, "weather", "Sunny"),))
    request = ModelRequest((*HELLO.messages, called, result), (WEATHER,))
    body = accepted(complete, lambda r: error if model_replies.SIGNATURE in str(r.body) else "Fine", provider, request)
    assert "Sunny" in str(body) and "fc_0" not in str(body)  # OpenAI refuses an item's id without its reasoning.


def test_only_so_much_is_remembered(monkeypatch):
    monkeypatch.setattr(adjustments, "MOST_REMEMBERED", 3)
    with ModelServer(binding) as server:
        model = server.model("anthropic")
        for number in range(6):
            thought = Reasoning("", {"anthropic": {"type": "thinking", "thinking": "", "signature": str(number)}})
            complete(model, ModelRequest((*HELLO.messages, Message.assistant(thought, "Hi"), *HELLO.messages)))
    assert [len(each) for each in model._lessons.values()] == [3]


def test_only_the_type_that_is_too_large_goes_in_the_prompt_alone(call):
    large = OutputSchema("Large", {"type": "object", "properties": {"huge": {"type": "string"}}})
    words = "The compiled grammar is too large, which would cause performance issues. Simplify your tool schemas."
    with ModelServer(refusing(words, lambda body: "huge" in str(body.get("output_config")))) as server:
        model = server.model("anthropic", retries=0)
        for output in (large, CITY, large):
            assert call(model, replace(HELLO, output=output)).text == "Fine"
    assert ["output_config" in each.body for each in server.requests] == [True, False, True, False]


BY_ID = {"properties": {"kind": {"const": "id"}, "id": {"type": "integer"}}, "required": ["kind", "id"]}
BY_NAME = {"properties": {"kind": {"const": "name"}, "name": {"type": "string"}}, "required": ["kind", "name"]}
FIND = ToolSpec("find", "Find one.", {"anyOf": [BY_ID, {"$ref": "#/$defs/name"}], "$defs": {"name": BY_NAME}})


def test_a_union_at_the_top_of_a_tool_is_never_sent_to_anthropic():
    words = "tools.1.custom.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level"
    with ModelServer(refusing(words, lambda body: "anyOf" in body["tools"][1]["input_schema"])) as server:
        complete(server.model("anthropic"), replace(HELLO, tools=(WEATHER, FIND)))
    (request,) = server.requests
    plain, flat = request.body["tools"]
    assert plain["input_schema"] == WEATHER.parameters
    assert (flat["input_schema"]["type"], flat["input_schema"]["required"]) == ("object", ["kind"])
    assert list(flat["input_schema"]["properties"]) == ["kind", "id", "name"]
    assert json.dumps(BY_ID) in flat["description"]


@pytest.mark.parametrize("provider", ["openai", "compatible"])
def test_others_get_it_flat_once_they_refuse_it(provider):
    words = "Invalid schema for function 'find': schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/"
    rule = refusing(words + "'enum'/'not' at the top level.", lambda body: "'parameters': {'anyOf'" in str(body))
    accepted(complete, rule, provider, replace(HELLO, tools=(FIND,)))


def test_a_flat_tool_allows_all_that_its_union_allowed():
    chance, values, allowed = random.Random(1), {"integer": 1, "string": "a", "null": None}, 0

    def branch(depth):
        if depth and chance.random() < 0.4:
            return {chance.choice(["anyOf", "oneOf", "allOf"]): [branch(depth - 1), branch(depth - 1)]}
        names = chance.sample("abcd", 2)
        properties = {name: {"type": chance.choice(list(values))} for name in names}
        return {"properties": properties, "required": names[:1], "additionalProperties": False}

    for _ in range(60):
        schema = {"anyOf": [branch(2), branch(2)]}
        flat = flat_tool(ToolSpec("t", "", schema)).parameters
        assert not flat.keys() & {"anyOf", "oneOf", "allOf"}
        for _ in range(20):
            value = {name: chance.choice([*values.values()]) for name in chance.sample("abcd", chance.choice([1, 2]))}
            if jsonschema.Draft202012Validator(schema).is_valid(value):
                allowed += jsonschema.Draft202012Validator(flat).validate(value) is None
    assert allowed > 50


def test_references_survive_flattening():
    second = {"properties": {"other": {"$ref": "#/anyOf/0/properties/id"}}}
    flat = flat_tool(ToolSpec("t", "", {"anyOf": [BY_ID, second, {"$ref": "#"}, {"$ref": "#/none"}]})).parameters
    assert [jsonschema.Draft202012Validator(flat).is_valid({"other": each}) for each in (1, "a")] == [True, False]
    doubling = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": BY_ID}
    assert flat_tool(ToolSpec("t", "", {"$ref": "#/$defs/0", "$defs": doubling})).parameters["required"] == [
        "id",
        "kind",
    ]


# Gateways.

TEXT = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
SEALED = {"type": "reasoning.encrypted", "index": 0, "id": "call_0", "data": "c2VhbGVk"}
DETAILS = [TEXT | {"text": "Let me look.", "signature": "c2ln"}, SEALED, SEALED | {"id": "call_1"}]


def openrouter_error(words, status=400):
    metadata = {"raw": json.dumps({"type": "error", "error": {"message": words}}), "provider_name": "Anthropic"}
    return Status(status, {"error": {"message": "Provider returned error", "code": 400, "metadata": metadata}})


def openrouter(request):
    earlier = [turn for turn in request.body["messages"] if turn["role"] == "assistant"]
    if any(turn.get("reasoning_details") != DETAILS for turn in earlier):
        return openrouter_error("Function call is missing a thought_signature.")
    calls = (("weather", {"city": "Rome"}),) if request.body["messages"][-1]["role"] == "user" else ()
    whole, events = model_replies.chat(Say("Fine", calls=calls), "test")
    whole["choices"][0]["message"]["reasoning_details"] = DETAILS
    pieces = [TEXT | {"text": "Let me ", "signature": ""}, TEXT | {"text": "look."}, TEXT | {"signature": "c2ln"}]
    first = [events[0] | {"choices": [{"delta": {"reasoning_details": [each]}}]} for each in pieces + DETAILS[1:]]
    return answered(request, whole, first + events)


def test_openrouters_reasoning_details_go_back_whole_even_from_a_store(driver, tmp_path):
    with ModelServer(openrouter) as server, Store(tmp_path / "store.db") as store:
        agent = ChatAgent(model=server.model(), tools=[weather], store=store)
        assert [driver.answer(agent, "Weather?", thread="t") for _ in range(2)] == ["Fine", "Fine"]
    assert len(server.requests) == 4


@pytest.mark.parametrize("status", [400, 200])
def test_openrouters_real_error_is_shown_and_acted_on(call, status):
    with ModelServer(openrouter_error("image exceeds 5 MB: sk-canary", status)) as server:
        with pytest.raises(ModelError, match=r"Anthropic said: image exceeds 5 MB: \[hidden\]") as caught:
            call(server.model(api_key="sk-canary"))
        assert not caught.value.retryable
    turn = Message.assistant(Reasoning("", {"reasoning_details": DETAILS}), "Hi")
    request = ModelRequest((*HELLO.messages, turn, *HELLO.messages))
    accepted(
        call, lambda r: openrouter_error(STALE, status) if "c2ln" in str(r.body) else "Fine", "compatible", request
    )


def deepseek(request):
    earlier = [turn for turn in request.body["messages"] if turn["role"] == "assistant"]
    if "tools" in request.body and not all(turn.get("reasoning_content") for turn in earlier):
        return refusal("The `reasoning_content` in the thinking mode must be passed back to the API.")
    return Say("Fine", "Hm.")


def test_deepseek_gets_the_reasoning_of_every_earlier_turn(driver, tmp_path):
    with ModelServer(deepseek) as server, Store(tmp_path / "store.db") as store:
        agent = ChatAgent(model=server.model(), tools=[weather], store=store)
        assert [driver.answer(agent, "Hi", thread="t") for _ in range(3)] == ["Fine"] * 3
    assert len(server.requests) == 3
    assert [turn.get("reasoning_content") for turn in server.requests[2].body["messages"]].count("Hm.") == 2


# The first is as the releases stored it.
THOUGHT, FOREIGN = Message.assistant(Reasoning("Hm.", {"chat": "reasoning_content"}), "Hi"), Message.assistant("Hi")
MIXED = ModelRequest((*HELLO.messages, THOUGHT, *HELLO.messages, FOREIGN, *HELLO.messages), (WEATHER,))


@pytest.mark.parametrize("provider", ["compatible", BRIDGED])
def test_deepseek_takes_over_a_thread_from_another_model(call, provider):
    turns = accepted(call, deepseek, provider, MIXED)["messages"]
    assert [turn.get("reasoning_content") for turn in turns] == [None, "Hm.", None, " ", None]


def test_groq_takes_over_a_thread_from_deepseek():
    words = "'messages.1' : for 'role:assistant' the following must be satisfied[(property 'reasoning_content' is "
    accepted(complete, refusing(words + "unsupported)]", lambda body: "Hm." in str(body)), "compatible", MIXED)


def bad_generation(code):
    words = "Tool call validation failed: additionalProperties 'temperature' not allowed"
    failed = refusal(words, code=code, failed_generation='{"note": "content_filter, prompt is too long"}')
    return replace(failed, headers={"x-should-retry": "false"})


@pytest.mark.parametrize("code", ["tool_use_failed", "json_validate_failed"])
@pytest.mark.parametrize("provider", [("compatible",), BRIDGED])
def test_groqs_bad_generation_is_retried_as_it_was(driver, provider, code):
    failed = bad_generation(code)
    begun = [{"choices": [{"delta": {"content": "Oops"}}]}, failed.body]
    with ModelServer(failed, Events(begun) if driver.streams else failed, "Fine") as server:
        assert driver.answer(ChatAgent(model=server.model(*provider, temperature=1)), "Hi") == "Fine"
    assert [each.body for each in server.requests] == [server.requests[0].body] * 3


class Place(BaseModel):
    city: str


class Trip(Place):
    nights: int = 2


def groq(request):
    described = request.body["response_format"]["json_schema"]
    schema = described["schema"]
    if not described.get("strict"):
        return bad_generation("json_validate_failed")
    if set(schema["required"]) != set(schema["properties"]) or schema["additionalProperties"] is not False:
        return refusal("invalid JSON schema for response_format: `required` must include every key in properties")
    return json.dumps(dict.fromkeys(schema["required"]) | {"city": "Rome"})


@pytest.mark.parametrize(("kind", "requests"), [(Place, 2), (Trip, 3)])
def test_groq_enforces_a_strict_schema(driver, kind, requests):
    with ModelServer(groq) as server:
        agent = ParsedAgent(kind, model=server.model(retries=0))
        assert [driver.answer(agent, "To Rome").obj for _ in range(2)] == [kind(city="Rome")] * 2
    assert len(server.requests) == requests


def test_what_was_streamed_is_not_followed_by_a_second_reply():
    request = replace(HELLO, output=OutputSchema("Trip", Trip.model_json_schema()))
    begun = Events([{"choices": [{"delta": {"content": "Oops"}}]}, bad_generation("json_validate_failed").body])
    with ModelServer(begun, groq) as server:
        model = server.model()
        with pytest.raises(ModelError) as caught:
            stream(model, request)
        assert (caught.value.code, caught.value.retryable) == (ErrorCode.LLM_BAD_REPLY, True)
        assert "Rome" in stream(model, request).text
    assert len(server.requests) == 2


def test_a_server_without_strict_still_gets_the_schema():
    rule = refusing("response_format.json_schema.strict: Extra inputs are not permitted", lambda b: "strict" in str(b))
    assert "response_format" in accepted(complete, rule, "compatible", replace(HELLO, output=CITY))


def azure(request):
    if "max_tokens" in request.body:
        words = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        return refusal(f"Unsupported parameter: {words}")
    if "temperature" in request.body:
        return refusal("Unsupported value: 'temperature' does not support 0.7 with this model.")
    if "top_p" in request.body:
        return refusal("Unsupported parameter: 'top_p' is not supported with this model.")
    return "Fine"


@pytest.mark.parametrize("provider", ["compatible", BRIDGED])
def test_a_reasoning_model_gets_max_completion_tokens_and_no_sampling(call, provider, caplog):
    body = accepted(call, azure, provider, replace(HELLO, temperature=0.7), max_tokens=50, top_p=0.9, temperature=0)
    assert body["max_completion_tokens"] == 50
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert [each.rpartition("asked ")[2] for each in warnings] == ["without a temperature.", "without top_p."]


@pytest.mark.parametrize(
    ("provider", "field", "words"),
    [
        ("anthropic", "temperature", "`temperature` is deprecated for this model."),
        ("anthropic", "temperature", "`temperature` may only be set to 1 when thinking is enabled."),
        ("anthropic", "top_p", "`temperature` and `top_p` cannot both be specified for this model."),
        ("compatible", "temperature", "invalid temperature: only 1 is allowed for this model"),
        ("openai", "temperature", "Unsupported parameter: 'temperature' is not supported with this model."),
        ("openai", "include", "Encrypted content is not supported with this model."),
    ],
)
def test_only_the_refused_field_is_left_out(provider, field, words):
    body = accepted(complete, refusing(words, lambda body: field in body), provider, temperature=0.7, top_p=0.9)
    assert body.keys() >= {"temperature", "top_p"} - {field}


def test_an_older_gemini_gets_a_tools_image_after_the_results():
    result = Message("tool", (ToolResult("a", "weather", "Map"), Image("bWFw")))
    request = ModelRequest((*HELLO.messages, Message.assistant(ToolCall("a", "weather", "{}")), result), (WEATHER,))
    words = "Multimodal function responses are not supported for this model."
    rule = refusing(words, lambda body: "parts" in body["contents"][-1]["parts"][0]["functionResponse"])
    assert accepted(complete, rule, "google", request)["contents"][-1]["parts"][-1]["inlineData"]["data"] == "bWFw"


# Thinking.

DISABLED = '"thinking.type.disabled" is not supported for this model. '
NO_NONE = "Unsupported value: 'none' is not supported with the 'x' model. Supported values are: "
NO_LEVEL, NO_ADAPTIVE = (
    "Thinking level is not supported for this model.",
    "adaptive thinking is not supported on this model",
)
NO_ZERO = "Budget 0 is invalid. This model only works in thinking mode."
BUDGET = {"type": "enabled", "budget_tokens": 2048}


def thinking_in(body):
    names = ("thinking", "output_config", "reasoning", "reasoning_effort", "think", "thinkingConfig")
    return [each[name] for each in (body, body.get("generationConfig", {})) for name in names if name in each]


@pytest.mark.parametrize(
    ("provider", "effort", "refusals", "sent"),
    [
        ("anthropic", "none", {"disabled": DISABLED}, [{"type": "adaptive"}, {"effort": "low"}]),
        (
            "anthropic",
            "none",
            {"disabled": DISABLED + 'Use "thinking.type.between_tools".'},
            [{"type": "between_tools"}],
        ),
        (
            "anthropic",
            "none",
            {
                "disabled": DISABLED + 'Use "between_tools".',
                "between": '"between_tools" is not supported for this model',
            },
            [{"type": "adaptive"}, {"effort": "low"}],
        ),
        ("anthropic", "low", {"adaptive": NO_ADAPTIVE}, [BUDGET]),
        (
            "anthropic",
            "max",
            {"effort": "This model does not support the effort parameter."},
            [BUDGET | {"budget_tokens": 8192}],
        ),
        ("openai", "none", {"none": NO_NONE + "'minimal', 'low', and 'high'."}, [{"effort": "minimal"}]),
        ("openai", "none", {"none": NO_NONE + "'low' and 'high'."}, [{"effort": "low"}]),
        ("openai", "none", {"none": NO_NONE + "'high'.", "low": NO_NONE.replace("none", "low") + "'high'."}, []),
        (
            "openai",
            "none",
            {"effort": "Unsupported parameter: 'reasoning.effort' is not supported with this model."},
            [],
        ),
        ("compatible", "none", {"none": "Reasoning is mandatory for this endpoint and cannot be disabled."}, ["low"]),
        ("compatible", "none", {"none": "`reasoning_effort` must be one of `low`, `medium`, or `high`"}, ["low"]),
        ("google", "none", {": 0": NO_ZERO}, [{"thinkingLevel": "LOW", "includeThoughts": True}]),
        ("google", "none", {": 0": NO_ZERO, "Level": NO_LEVEL}, [{"thinkingBudget": 2048, "includeThoughts": True}]),
        ("google", "high", {"Level": NO_LEVEL}, [{"thinkingBudget": 16_384, "includeThoughts": True}]),
        ("ollama", "high", {"high": 'think value "high" is not supported for this model'}, [True]),
    ],
)
def test_a_model_thinks_as_nearly_as_asked_as_it_can(provider, effort, refusals, sent):
    def rule(request):
        return next(
            (refusal(words) for sign, words in refusals.items() if sign in str(thinking_in(request.body))), "Fine"
        )

    assert thinking_in(accepted(complete, rule, provider, reasoning_effort=effort)) == sent


def test_a_budget_waits_for_the_end_of_a_turn_that_began_without_thinking():
    def rule(request):
        if "adaptive" in str(request.body):
            return refusal(NO_ADAPTIVE)
        is_mid_turn = "thinking" in request.body and "tool_result" in str(request.body["messages"][-1])
        return refusal("Expected `thinking` or `redacted_thinking`, but found `tool_use`.") if is_mid_turn else "Fine"

    called = Message.assistant(ToolCall("a", "weather", "{}")), Message("tool", (ToolResult("a", "weather", "Sun"),))
    with ModelServer(rule) as server:
        model = server.model("anthropic", reasoning_effort="low")
        complete(model, ModelRequest((*HELLO.messages, *called), (WEATHER,)))
        complete(model)
    assert [each.body.get("thinking") for each in server.requests] == [{"type": "adaptive"}, BUDGET, None, BUDGET]


def test_a_budget_keeps_the_type_and_the_cap():
    rule, request = refusing(NO_ADAPTIVE, lambda body: "adaptive" in str(body)), replace(HELLO, output=CITY)
    body = accepted(complete, rule, "anthropic", request, reasoning_effort="high", max_tokens=1000)
    assert ("thinking" in body, body["max_tokens"], list(body["output_config"])) == (False, 1000, ["format"])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"temperature": 9}, refusal("temperature: Input should be less than or equal to 2")),
        ({"reasoning_effort": "hihg"}, refusal("`reasoning_effort` must be one of `none`, `low`, or `high`")),
        ({"max_tokens": 10**6}, refusal("'max_tokens' or 'max_completion_tokens' is too large: 1000000")),
        ({"temperature": 1}, refusal("temperature is not supported on your plan", 403)),
    ],
)
def test_a_wrong_value_is_an_error_at_once(options, error):
    with ModelServer(error) as server, pytest.raises(ModelError):
        complete(server.model(**options))
    assert len(server.requests) == 1


def test_a_change_that_does_not_help_is_not_remembered():
    with ModelServer(*[refusal("Unsupported content: 'the temperature in Rome'")] * 2, "Fine") as server:
        model = server.model(temperature=0)
        with pytest.raises(ModelError, match="Unsupported content"):
            complete(model)
        complete(model)
    assert ["temperature" in each.body for each in server.requests] == [True, False, True]
