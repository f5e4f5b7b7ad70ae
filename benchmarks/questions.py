"""The first prompt's size beside smolagents', and a small real model's score on questions.jsonl."""

import sys

import pandas as pd
import smolagents

from benchmarks.measure import CASES, compare, read_cases, report
from codeagent import ChatAgent, CodeAgent, Message, get_model
from codeagent.learning import evaluate
from codeagent.testing import ScriptedModel

MODEL = "local:HuggingFaceTB/SmolLM2-360M-Instruct"
MOST_REPLY_TOKENS = 256
TABLES = CASES / "dabench/da-dev-tables"
TYPES = {"float": float, "int": int, "str": str}


class Listening(smolagents.Model):
    def generate(self, messages, **_):
        self.prompt = ["".join(part["text"] for part in message.content) for message in messages]
        return smolagents.ChatMessage(role="assistant", content="<code>final_answer(1)</code>")


def prompt_sizes(case, table):
    """Counted by the real model's own tokenizer."""
    counter = ChatAgent(get_model(MODEL, max_tokens=1))
    ours = CodeAgent(ScriptedModel([]), output_type=TYPES[case["type"]], symbols={"df": table})
    peer = smolagents.CodeAgent([], model := Listening(), additional_authorized_imports=["pandas"], verbosity_level=-1)
    peer.run(case["question"], additional_args={"df": table})
    theirs = [Message.system(model.prompt[0]), *map(Message.user, model.prompt[1:])]
    return [counter.run(messages).usage.input_tokens for messages in (ours.chat_messages(case["question"]), theirs)]


def show(case, outcome):
    """An outcome is a score, or the error that kept the case from getting one."""
    print(case.id, getattr(outcome, "verdict", outcome), repr(case.question[:80]), file=sys.stderr, flush=True)


def main():
    cases = read_cases("questions.jsonl")
    tables = {case["table"]: pd.read_csv(TABLES / case["table"]) for case in cases}
    widest = max(cases, key=lambda case: tables[case["table"]].shape[1])
    for case in (cases[0], widest):
        ours, theirs = prompt_sizes(case, table := tables[case["table"]])
        compare(f"First prompt, a table of {table.shape[1]} columns", "tokens", ours, {"smolagents": theirs})

    model = get_model(MODEL, max_tokens=MOST_REPLY_TOKENS)
    board = evaluate(CASES / "questions.jsonl", model, tables=TABLES, concurrency=1, on_case=show)
    report("questions.jsonl with SmolLM2-360M", board)


if __name__ == "__main__":
    main()
