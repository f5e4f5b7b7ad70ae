"""One reply, as each dialect's server would write it: whole, or as the events of a stream."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Say:
    """`calls` holds (name, arguments) pairs. `finish` is one of the library's own: stop, length, refusal, filtered."""

    text: str = ""
    reasoning: str = ""
    calls: tuple = ()
    finish: str = "stop"


# Every reply reports 100 tokens in, 40 of them cached, and 20 out, 5 of them reasoning.
SIGNATURE = "c2lnbmF0dXJl"


def pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def chat(say, model):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(say.calls)
    ]
    field = "refusal" if say.finish == "refusal" else "content"
    finish = {"length": "length", "filtered": "content_filter"}.get(say.finish, "tool_calls" if calls else "stop")
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 20,
        "total_tokens": 120,
        "prompt_tokens_details": {"cached_tokens": 40},
        "completion_tokens_details": {"reasoning_tokens": 5},
    }
    head = {"id": "c1", "created": 1, "model": model}
    message = {"role": "assistant", field: say.text, "reasoning_content": say.reasoning, "tool_calls": calls or None}
    choice = {"index": 0, "message": message, "finish_reason": finish}

    deltas = [{"role": "assistant"}, *({"reasoning_content": piece} for piece in pieces(say.reasoning))]
    deltas += [{field: piece} for piece in pieces(say.text)]
    for n, call in enumerate(calls):
        function = call["function"]
        deltas.append({"tool_calls": [{**call, "index": n, "function": {**function, "arguments": ""}}]})
        deltas += [{"tool_calls": [{"index": n, "function": {"arguments": p}}]} for p in pieces(function["arguments"])]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": finish})
    events = [{**head, "object": "chat.completion.chunk", "choices": [each]} for each in choices]
    events.append({**head, "object": "chat.completion.chunk", "choices": [], "usage": usage})
    return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}, events


def ollama(say, model):
    calls = [
        {"id": f"call_{n}", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(say.calls)
    ]

    def event(done=False, **message):
        end = {"done_reason": say.finish, "prompt_eval_count": 100, "eval_count": 20} if done else {}
        return {"model": model, "message": {"role": "assistant", "content": "", **message}, "done": done, **end}

    events = [event(thinking=piece) for piece in pieces(say.reasoning)]
    events += [*(event(content=piece) for piece in pieces(say.text)), event(tool_calls=calls), event(done=True)]
    return event(done=True, content=say.text, thinking=say.reasoning, tool_calls=calls), events


def responses(say, model):
    items, events = [], []

    def add(item, opening, *inner):
        place = {"output_index": len(items)}
        events.append({"type": "response.output_item.added", "item": {**item, **opening}, **place})
        events.extend({**event, "item_id": item["id"], **place} for event in inner)
        events.append({"type": "response.output_item.done", "item": item, **place})
        items.append(item)

    if say.reasoning:
        summary = [{"type": "summary_text", "text": say.reasoning}]
        delta = {"type": "response.reasoning_summary_text.delta", "summary_index": 0}
        item = {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SIGNATURE}
        add(item, {"summary": [], "encrypted_content": "c2ln"}, *({**delta, "delta": p} for p in pieces(say.reasoning)))
    if say.text:
        kind, field = ("refusal", "refusal") if say.finish == "refusal" else ("output_text", "text")
        part = {"type": kind, field: say.text, "annotations": []}
        item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "phase": "final_answer"}
        opened = {"type": "response.content_part.added", "content_index": 0, "part": {**part, field: ""}}
        delta = {"type": f"response.{kind}.delta", "content_index": 0, "logprobs": []}
        add({**item, "content": [part]}, {"content": []}, opened, *({**delta, "delta": p} for p in pieces(say.text)))
    for n, (name, arguments) in enumerate(say.calls):
        item = {"type": "function_call", "id": f"fc_{n}", "call_id": f"call_{n}", "name": name}
        delta = {"type": "response.function_call_arguments.delta", "delta": json.dumps(arguments)}
        add({**item, "arguments": json.dumps(arguments)}, {"arguments": ""}, delta)

    reason = {"length": "max_output_tokens", "filtered": "content_filter"}.get(say.finish)
    whole = {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": model,
        "error": None,
        "output": items,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "usage": {
            "input_tokens": 100,
            "output_tokens": 20,
            "total_tokens": 120,
            "input_tokens_details": {"cached_tokens": 40, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 5},
        },
    }
    created = {"type": "response.created", "response": {**whole, "status": "in_progress", "output": [], "usage": None}}
    events = [created, *events, {"type": f"response.{whole['status']}", "response": whole}]
    return whole, [{**event, "sequence_number": n} for n, event in enumerate(events)]


def anthropic(say, model):
    blocks, events = [], []

    def add(block, opening, *deltas):
        index = {"index": len(blocks)}
        events.append({"type": "content_block_start", "content_block": {**block, **opening}, **index})
        events.extend({"type": "content_block_delta", "delta": delta, **index} for delta in deltas)
        events.append({"type": "content_block_stop", **index})
        blocks.append(block)

    if say.reasoning:
        block = {"type": "thinking", "thinking": say.reasoning, "signature": SIGNATURE}
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(say.reasoning)]
        add(block, {"thinking": "", "signature": ""}, *deltas, {"type": "signature_delta", "signature": SIGNATURE})
    if say.text:
        add(
            {"type": "text", "text": say.text},
            {"text": ""},
            *({"type": "text_delta", "text": p} for p in pieces(say.text)),
        )
    for n, (name, arguments) in enumerate(say.calls):
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(json.dumps(arguments))]
        add({"type": "tool_use", "id": f"call_{n}", "name": name, "input": arguments}, {"input": {}}, *deltas)

    ended = "tool_use" if say.calls else "end_turn"
    stop = {"stop_reason": {"length": "max_tokens", "refusal": "refusal"}.get(say.finish, ended)}
    read = {"input_tokens": 60, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 0}
    written = {"output_tokens": 20, "output_tokens_details": {"thinking_tokens": 5}}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": model}
    return {**head, "content": blocks, **stop, "usage": read | written}, [
        {"type": "message_start", "message": {**head, "content": [], "usage": {**read, "output_tokens": 1}}},
        {"type": "ping"},
        *events,
        {"type": "message_delta", "delta": stop, "usage": {**written, "input_tokens": None}},
        {"type": "message_stop"},
    ]


def gemini(say, model):
    calls = [{"functionCall": {"name": name, "args": arguments}} for name, arguments in say.calls]
    if calls:
        calls[0]["thoughtSignature"] = SIGNATURE
    usage = {
        "promptTokenCount": 100,
        "cachedContentTokenCount": 40,
        "candidatesTokenCount": 15,
        "thoughtsTokenCount": 5,
    }
    finish = {"length": "MAX_TOKENS", "filtered": "SAFETY"}.get(say.finish, "STOP")

    def event(parts, **end):
        candidate = {"content": {"role": "model", "parts": parts}, **end}
        return {"candidates": [candidate], "modelVersion": model, "usageMetadata": usage}

    def parts(split):
        thoughts = [{"text": piece, "thought": True} for piece in split(say.reasoning)]
        return [*thoughts, *({"text": piece} for piece in split(say.text)), *calls]

    events = [*(event([part]) for part in parts(pieces)), event([{"text": ""}], finishReason=finish)]
    return event(parts(lambda text: [text] if text else []), finishReason=finish), events
