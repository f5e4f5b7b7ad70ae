"""A seeded sample of DABench, through `evaluate` and through smolagents, with one model and one scorer.

smolagents runs the model's code in this process, in its default restricted interpreter, from a scratch folder.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import smolagents

from benchmarks.measure import read_cases, report
from benchmarks.questions import MODEL, MOST_REPLY_TOKENS, TABLES, show
from codeagent import AgentError, ChatAgent, Limits, Message, Response, Usage, get_model, learning
from codeagent.data import read_table

DABENCH_TOLERANCE = 1e-6  # Its questions say how to round.


def adapted(level=None):
    """DABench as rows of a cases file, without the questions that lack their table or repeat an answer's name."""
    labels = {row["id"]: row["common_answers"] for row in read_cases("dabench/da-dev-labels.jsonl")}
    return [
        _row(question, dict(answers))
        for question in read_cases("dabench/da-dev-questions.jsonl")
        if len(dict(answers := labels[question["id"]])) == len(answers)
        and (TABLES / question["file_name"]).exists()
        and level in (None, question["level"])
    ]


def _row(question, answers):
    """An answer is a typed value here, where DABench has text such as `@mean_fare[34.65]`."""
    expect = {name: float(text) if re.fullmatch(r"-?[\d.]+(e-?\d+)?", text) else text for name, text in answers.items()}
    kind = " | ".join(sorted({type(value).__name__ for value in expect.values()}))
    if len(expect) == 1:
        [(name, expect)] = expect.items()
        wanted = f"Answer with {name} alone."
    else:
        kind, wanted = f"dict[str, {kind}]", f"Answer with a dict of exactly: {', '.join(sorted(expect))}."
    form = re.sub(r"@(\w+)\[([^\]]*)\]", r"\1 (\2)", question["format"])
    return {
        "id": question["id"],
        "table": question["file_name"],
        "question": "\n".join([question["question"], question["constraints"], form, wanted]),
        "type": kind,
        "expect": expect,
        "tolerance": DABENCH_TOLERANCE,
    }


class SameModel(smolagents.Model):
    """Hands smolagents' requests to the model that codeagent uses."""

    def __init__(self, name, options):
        super().__init__(model_id=name)
        self.options, self.usage = options, Usage()

    def generate(self, messages, stop_sequences=None, **_):
        roles = smolagents.models.tool_role_conversions
        turns = smolagents.get_clean_message_list(messages, roles, flatten_messages_as_text=True)
        agent = ChatAgent(get_model(self.model_id, stop=stop_sequences, **self.options))
        response = agent.run([getattr(Message, turn["role"].value)(turn["content"]) for turn in turns])
        self.usage += response.usage
        if response.error and response.error.code != "LLM_REPLY_CUT_OFF":
            raise response.error
        return smolagents.ChatMessage(role="assistant", content=response.messages[-1].text)


def peer_score(case, model, calls):
    peer = smolagents.CodeAgent(
        [], model, additional_authorized_imports=["pandas", "numpy"], max_steps=calls, verbosity_level=-1
    )
    table, started = read_table(case.tables[0]), time.monotonic()
    run = peer.run(case.question, additional_args={"df": table}, return_full_result=True)
    answer = _leniently(run.output, case.expect)
    # Out of steps, it asks the model once more, for an answer in prose. That counts if it is right.
    error = None if run.state == "success" or case.accepts(answer) else AgentError("It ran out of steps.")
    response = Response(answer, error, model.usage, duration=time.monotonic() - started, model=model.model_id)
    return learning.Score.of(case, response)


def _leniently(value, expected):
    """smolagents has no output type, so "34.65" will do for a number."""
    if isinstance(value, dict) and isinstance(expected, dict):
        return {name: _leniently(value.get(name), item) for name, item in expected.items()}
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
    with suppress(TypeError, ValueError):
        return type(expected)(value)
    return value


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int, nargs="?", default=2, help="how many questions")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--level", choices=["easy", "medium", "hard"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=3, help="replies with code that each agent may ask for")
    parser.add_argument("--reply-tokens", type=int, default=MOST_REPLY_TOKENS)
    given = parser.parse_args(arguments)
    rows = adapted(given.level)
    sample = random.Random(given.seed).sample(rows, len(rows))[: given.size]  # A larger one holds the smaller.
    options = {"max_tokens": given.reply_tokens}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        (file := Path("dabench.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in sample))
        model, limits = get_model(given.model, **options), Limits(model_calls=given.calls)
        ours = learning.evaluate(file, model, tables=TABLES, concurrency=1, on_case=show, limits=limits)
        print(f"codeagent: {ours}", file=sys.stderr)
        theirs = []
        for case in learning.read_cases(file, TABLES):
            theirs.append(peer_score(case, SameModel(given.model, options), given.calls))
            show(case, theirs[-1])
    work = f"DABench, {len(sample)} of {len(rows)} {given.level or 'usable'} questions, {given.calls} calls, {model.id}"
    report(work, ours, f"smolagents {learning.Scoreboard(tuple(theirs))}")


if __name__ == "__main__":
    main()
