"""What becomes of flawed replies and real schemas, beside instructor and pydantic-ai: one request and no retry."""

import json
import logging
import statistics
import time
from collections import Counter
from functools import partial

import httpx2
import instructor
import openai
from pydantic import BaseModel, TypeAdapter, create_model
from pydantic_ai import Agent, PromptedOutput
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from benchmarks.measure import compare, median_ms, read_cases, report
from codeagent import ParsedAgent, ParseError, parse
from codeagent.core.messages import Message
from codeagent.core.model import ModelRequest
from codeagent.models import schemas
from codeagent.testing import ScriptedModel
from codeagent.typed import output_type, parse_with_repairs
from codeagent.typed.envelope import envelope_of
from tests.typed.fixtures.reply_types import TYPES, read_replies

DIALECTS = {
    "OpenAI": schemas.OPENAI,
    "Anthropic": schemas.ANTHROPIC,
    "Gemini": schemas.GEMINI,
    "local": schemas.GRAMMAR,
}


def with_agent(reply, target):
    return ParsedAgent(target, ScriptedModel([reply]), retries=0).answer("Extract.").obj


def with_instructor(reply, target):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": reply}}
    body = {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}
    http = httpx2.Client(transport=httpx2.MockTransport(lambda request: httpx2.Response(200, json=body)))
    client = instructor.from_openai(openai.OpenAI(api_key="none", http_client=http), mode=instructor.Mode.MD_JSON)
    messages = [{"role": "user", "content": "Extract."}]
    return client.create(model="m", messages=messages, response_model=target, max_retries=0)


def with_pydantic_ai(reply, target):
    model = FunctionModel(lambda messages, info: ModelResponse([TextPart(reply)]))
    return Agent(model, output_type=PromptedOutput(target), retries=0).run_sync("Extract.").output


def score(read, cases):
    tally = Counter()
    for case in cases:
        target = TYPES[case["type"]]
        try:
            value = read(case["reply"], target)
        except Exception:
            continue
        is_right = TypeAdapter(target).dump_python(value, mode="json", warnings=False) == case["expect"]
        tally["wrong" if not is_right else "optional" if case.get("refusal_ok") else "recovered"] += 1
    return tally


def replies(title, cases):
    recoverable = sum(case["expect"] is not None and not case.get("refusal_ok") for case in cases)
    alone, ours = score(parse, cases), score(with_agent, cases)
    peers = {"instructor": score(with_instructor, cases), "pydantic-ai": score(with_pydantic_ai, cases)}
    for what, key, total in (("recovered", "recovered", recoverable), ("silently wrong", "wrong", len(cases))):
        beside = "; ".join(f"{name} {tally[key]}" for name, tally in peers.items())
        report(f"{title} {what}, of {total}", f"{ours[key]} (`parse` alone {alone[key]})", beside)


def real_schemas():
    cases, tally, ours, theirs = read_cases("schemas.jsonl"), Counter(), [], []
    for case in cases:
        output = output_type(case["schema"])
        ours.append(len(output.describe()))
        theirs.append(len(json.dumps(case["schema"], indent=2, ensure_ascii=False)))  # As instructor writes it.
        request = ModelRequest((Message.user("Extract."),), output=envelope_of(output).schema)
        tally.update(name for name, rules in DIALECTS.items() if schemas.native_schema(request, rules))
        tally.update((test["valid"], outcome(test["data"], output)) for test in case["tests"])
    compare(
        f"Injected schema, mean of {len(cases)}",
        "characters",
        statistics.mean(ours),
        {"instructor": statistics.mean(theirs)},
    )
    report("Schemas at most half of instructor's size", sum(2 * a <= b for a, b in zip(ours, theirs, strict=True)))
    report("Schemas enforced natively", "; ".join(f"{name} {tally[name]}" for name in DIALECTS), "the rest by prompt")
    for valid, title in ((True, "Valid instances"), (False, "Invalid instances")):
        report(title, "; ".join(f"{tally[valid, end]} {end}" for end in ("unchanged", "repaired", "refused")))


def outcome(data, output):
    try:
        parsed = parse_with_repairs(json.dumps(data), output)
    except ParseError:
        return "refused"
    return "unchanged" if output.validate(parsed.value) == data and not parsed.repairs else "repaired"


def speed():
    atlas = create_model("Atlas", __base__=BaseModel, cities=(TYPES["Cities"], ...))
    for count in (3, 10_000):
        data = atlas_data(count)
        floor = median_ms(partial(atlas.model_validate_json, json.dumps(data)), 5)
        for form, text in (("valid JSON", json.dumps(data)), ("a Python literal in prose", f"Here: {data!r}")):
            ours = median_ms(partial(parse, text, atlas), 5)
            report(f"`parse`, {count:,} objects as {form}", f"{ours:.3g} ms", f"pydantic on valid JSON {floor:.3g}")
    for count, repeats in ((10, 30), (100, 3)):
        text = json.dumps(atlas_data(count))
        chunks = [text[start : start + 4] for start in range(0, len(text), 4)]
        theirs = median_ms(lambda chunks=chunks: list(instructor.Partial[atlas].model_from_chunks(chunks)), repeats)
        ours = median_ms(partial(stream, text, atlas), repeats)
        compare(f"Stream {len(text):,} characters", "ms", ours, {"instructor": theirs})
    for count in (1_000, 10_000):
        text, started = json.dumps(atlas_data(count)), time.perf_counter()
        stream(text, atlas)
        report(f"Stream {len(text):,} characters", f"{(time.perf_counter() - started) * 1000:,.0f} ms")


def atlas_data(count):
    return {"cities": [{"name": f"Town {n}", "population": 37 * n, "capital": n == 0} for n in range(count)]}


def stream(text, target):
    *_, finished = ParsedAgent(target, ScriptedModel([text])).stream("Extract.")
    assert finished.response.success


if __name__ == "__main__":
    logging.disable()  # instructor logs every failure.
    all_replies = read_replies()
    replies("Replies", all_replies)
    # The peers ask for lists and unions inside wrappers of their own, which these replies do not use.
    replies("Replies for plain models", [case for case in all_replies if isinstance(TYPES[case["type"]], type)])
    real_schemas()
    speed()
