"""Ten intents of Banking77 on a small local model: as it is, optimised, and beside DSPy and a plain search.

Each contender takes minutes, so its record is kept in a file. Name those to run again; with none, the rows are printed.
Ours resume from codeagent-output/banking77.jsonl; delete it to measure afresh.
`dspy` needs DSPy installed, and `instructions` loads a reflector that takes 8 GB of memory.
"""

import argparse
import csv
import json
import random
import threading
from collections import Counter
from pathlib import Path
from typing import Literal

from benchmarks.measure import CASES, report
from codeagent import ChatAgent, Message, ParsedAgent, get_model
from codeagent.core.cancel import CancelSignal
from codeagent.core.model import CallOptions, ModelRequest, OutputSchema
from codeagent.learning import optimize
from codeagent.search import Index

RECORDS = Path(__file__).with_name("optimizing-results")
MODEL, REFLECTOR = "local:HuggingFaceTB/SmolLM2-360M-Instruct", "local:HuggingFaceTB/SmolLM3-3B"
PROMPT = "Give the intent of a bank customer's request."
INTENTS = sorted(random.Random(0).sample(json.loads((CASES / "banking77/categories.json").read_text()), 10))
Intent = Literal[tuple(INTENTS)]


def requests(name, each=None):
    """Pairs of a request and its intent, in a seeded order, with at most `each` for an intent."""
    with (CASES / f"banking77/{name}.csv").open(encoding="utf-8", newline="") as file:
        pairs = [(row["text"], row["category"]) for row in csv.DictReader(file) if row["category"] in INTENTS]
    random.Random(0).shuffle(pairs)
    seen = Counter()
    return [pair for pair in pairs if seen.update([pair[1]]) or each is None or seen[pair[1]] <= each]


TRAIN, TEST = requests("train"), requests("test", 6)
SETTINGS = {"held_out": TEST, "results": "codeagent-output/banking77.jsonl", "concurrency": 1, "progress": True}


def record_of(answers, **more):
    right = sum(answer == intent for answer, (_, intent) in zip(answers, TEST, strict=True))
    return {"right": right, "of": len(TEST), **more, "answers": answers}


def nearest_label():
    index = Index(dict(enumerate(text for text, _ in TRAIN)))
    found = [index.search(text, 1) for text, _ in TEST]
    return {"nearest_label": record_of([TRAIN[best[0][0]][1] if best else None for best in found])}


def examples():
    tuned = optimize(ParsedAgent(Intent, MODEL, prompt=PROMPT), TRAIN, **SETTINGS)
    return {name: _record_of_board(board) for name, board in zip(("before", "examples"), tuned.boards, strict=True)}


def instructions():
    agent = ParsedAgent(Intent, MODEL, prompt=PROMPT)
    reflector = ChatAgent(get_model(REFLECTOR, max_tokens=400), prompt="/no_think")
    tuned = optimize(agent, requests("train", 4), "instructions", reflector=reflector, rounds=2, **SETTINGS)
    return {"instructions": _record_of_board(tuned.boards[-1], found=tuned.candidate.instructions, said=str(tuned))}


def _record_of_board(board, **more):
    return record_of([score and score.answer for _, score in board.by_case], tokens=board.usage.total_tokens, **more)


def dspy():
    """BootstrapFewShot with its defaults. As for us, the engine holds each reply to the schema."""
    import dspy
    from dspy import lm15

    model, tokens = get_model(MODEL), []
    properties = {"intent": {"type": "string", "enum": INTENTS}}
    schema = {"type": "object", "properties": properties, "required": ["intent"], "additionalProperties": False}

    class SameModel:
        def complete(self, request):
            turns = [getattr(Message, each.role)("".join(p.text for p in each.parts)) for each in request.messages]
            asked = ModelRequest((Message.system(request.system), *turns), output=OutputSchema("reply", schema))
            reply = model.complete(asked, CallOptions(threading.TIMEOUT_MAX / 2, CancelSignal()))
            tokens.append(reply.usage.total_tokens)
            message = lm15.Message.assistant([lm15.TextPart(reply.text)])
            return lm15.Response(id=None, model=MODEL, message=message, finish_reason="stop", usage=lm15.Usage())

    dspy.configure(lm=dspy.BaseLM(MODEL, engine=SameModel(), cache=False), adapter=dspy.JSONAdapter())
    signature = dspy.Signature({"request": (str, dspy.InputField()), "intent": (Intent, dspy.OutputField())}, PROMPT)
    train = [dspy.Example(request=text, intent=intent).with_inputs("request") for text, intent in TRAIN]
    optimizer = dspy.BootstrapFewShot(metric=lambda case, answer, trace=None: case.intent == answer.intent)
    program = optimizer.compile(dspy.Predict(signature), trainset=train)
    tokens.clear()
    answers = [program(request=text).intent for text, _ in TEST]
    return {"dspy": record_of(answers, tokens=sum(tokens), examples=len(program.demos), version=dspy.__version__)}


def main():
    contenders = {each.__name__: each for each in (nearest_label, examples, instructions, dspy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(contenders)}")
    if names := parser.parse_args().names:
        RECORDS.mkdir(exist_ok=True)
        for contender in names:
            for name, record in contenders[contender]().items():
                (RECORDS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
        return
    records = {path.stem: json.loads(path.read_text()) for path in RECORDS.glob("*.json")}
    share = {name: f"{each['right'] / each['of']:.0%}" for name, each in records.items()}
    work = f"Ten intents of Banking77, {len(TEST)} requests, SmolLM2-360M"
    peers = f"DSPy's BootstrapFewShot {share['dspy']}; the nearest example's label, no model, {share['nearest_label']}"
    report(f"{work}: `examples`", f"{share['before']} to {share['examples']} right", peers)
    report(f"{work}: `instructions` by SmolLM3-3B", f"{share['before']} to {share['instructions']} right")


if __name__ == "__main__":
    main()
