"""A seeded sample of DABench, with one model and one scorer for every agent.

A question takes minutes on a small machine, so each score is added to a file as it comes, and a run goes on from there.
To score an earlier commit, put its checkout first on PYTHONPATH and give --name. smolagents runs the model's code in
this process, in its default restricted interpreter, from a scratch folder.

A server that batches requests is several times faster: give --model compatible:NAME, --jobs and --results, with its
address in CODEAGENT_BASE_URL.

A score's seconds are those since the score before it, so they add up to the whole run. With a local model they are
processor time, which holds the model's work and not that of other programs.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from pathlib import Path

import smolagents

import codeagent
from benchmarks.measure import CASES, read_cases, report
from codeagent import AgentError, ChatAgent, Limits, Message, Response, Usage, get_model
from codeagent.data import read_table
from codeagent.sandbox import LandlockRuntime, SandboxLimits

TABLES = CASES / "dabench/da-dev-tables"
RESULTS = Path(__file__).with_name("dabench-results")
DABENCH_TOLERANCE = 1e-6  # Its questions say how to round.
NO_THINKING = "/no_think"
PEER_IMPORTS = ["pandas", "numpy", "scipy.*", "sklearn.*", "statsmodels.*", "matplotlib.*"]
A_DAY = 86_400  # Time limits are out of the way, so that a busy machine changes no verdict.


def adapted():
    """DABench as rows of a cases file, without the questions that lack their table or repeat an answer's name."""
    labels = {row["id"]: row["common_answers"] for row in read_cases("dabench/da-dev-labels.jsonl")}
    return [
        _row(question, dict(answers))
        for question in read_cases("dabench/da-dev-questions.jsonl")
        if len(dict(answers := labels[question["id"]])) == len(answers) and (TABLES / question["file_name"]).exists()
    ]


def _row(question, answers):
    """An answer is a typed value here, where DABench has text such as `@mean_fare[34.65]`."""
    expect = {
        name: float(text) if re.fullmatch(r"-?[\d.]+(e-?\d+)?", text) else text.strip('"')  # Some labels are quoted.
        for name, text in answers.items()
    }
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
        agent = ChatAgent(get_model(self.model_id, stop=stop_sequences, **self.options), limits=Limits(seconds=A_DAY))
        response = agent.run([getattr(Message, turn["role"].value)(turn["content"]) for turn in turns])
        self.usage += response.usage
        if response.error and response.error.code != "LLM_REPLY_CUT_OFF":
            raise response.error
        return smolagents.ChatMessage(role="assistant", content=response.messages[-1].text)


def our_score(file, given):
    settings = {"samples": given.samples} if given.samples > 1 else {}
    board = codeagent.evaluate(
        file,
        get_model(given.model, **given.options),
        tables=TABLES,
        prompt=NO_THINKING,
        limits=Limits(model_calls=given.calls * given.samples, seconds=A_DAY),
        runtime=given.runtime,
        **settings,
    )
    if board.unscored:
        raise board.unscored[0][1]
    return board.scores[0]


def peer_score(file, given):
    from codeagent.learning import Score, read_cases

    [case], model = read_cases(file, TABLES), SameModel(given.model, given.options)
    peer = smolagents.CodeAgent(
        [],
        model,
        instructions=NO_THINKING,
        additional_authorized_imports=PEER_IMPORTS,
        executor_kwargs={"timeout_seconds": None},
        max_steps=given.calls,
        verbosity_level=-1,
    )
    run = peer.run(case.question, additional_args={"df": read_table(case.tables[0])}, return_full_result=True)
    answer = _leniently(run.output, case.expect)
    # Out of steps, it asks the model once more, for an answer in prose. That counts if it is right.
    error = None if run.state == "success" or case.accepts(answer) else AgentError("It ran out of steps.")
    return Score.of(case, Response(answer, error, model.usage))


def _leniently(value, expected):
    """smolagents has no output type, so "34.65" will do for a number."""
    if isinstance(value, dict) and isinstance(expected, dict):
        return {name: _leniently(value.get(name), item) for name, item in expected.items()}
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
    with suppress(TypeError, ValueError):
        return type(expected)(value)
    return value


def measured(row, given):
    (file := Path(f"{row['id']}.jsonl")).write_text(json.dumps(row))
    score = (peer_score if given.agent == "smolagents" else our_score)(file, given)
    before, given.scored_at = given.scored_at, given.clock()
    seconds = round(given.scored_at - before, 1)
    print(row["id"], score.verdict, seconds, score.answer, score.error, score.code, file=sys.stderr, flush=True)
    return {"id": row["id"], "verdict": score.verdict, "tokens": score.usage.total_tokens, "seconds": seconds}


def add_score(file, score):
    with file.open("a") as scores:
        scores.write(json.dumps(score) + "\n")


def recorded(file):
    return {row["id"]: row for row in map(json.loads, file.read_text().splitlines())} if file.exists() else {}


def summary(rows):
    counts = Counter(row["verdict"] for row in rows)
    tokens, seconds = sum(row["tokens"] for row in rows), sum(row["seconds"] or 0 for row in rows)
    text = f"{counts['right']} right, {counts['wrong']} wrong, {counts['failed']} failed; {tokens:,} tokens"
    each = f", {seconds / counts['right']:.0f} s a right answer" if counts["right"] else ""
    return f"{text}; {seconds:,.0f} s{each}" if seconds else text


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", nargs="?", choices=["codeagent", "smolagents"], help="without it, show the scores")
    parser.add_argument("--name", help="of the file of scores; by default the agent's")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--model", default="local:HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--size", type=int, default=40, help="how many questions")
    parser.add_argument("--skip", type=int, default=0, help="try prompts on the questions after the first 40")
    parser.add_argument("--seed", type=int, default=2027)
    parser.add_argument("--samples", type=int, default=1)
    parser.add_argument("--calls", type=int, default=6, help="replies with code that each agent may ask for")
    parser.add_argument("--reply-tokens", type=int, default=1024)
    parser.add_argument("--jobs", type=int, default=1, help="questions at a time")
    given = parser.parse_args(arguments)
    rows = adapted()
    sample = random.Random(given.seed).sample(rows, len(rows))[given.skip :][: given.size]
    if given.agent:
        given.runtime = LandlockRuntime(limits=SandboxLimits(seconds=A_DAY))
        given.options = {"max_tokens": given.reply_tokens}
        if is_local := hasattr(model := get_model(given.model), "load"):
            model.load()
        else:
            given.options |= {"temperature": 0, "timeout": A_DAY}
        given.clock = time.process_time if is_local else time.monotonic
        given.scored_at = given.clock()
        given.results.mkdir(exist_ok=True)
        file = given.results.resolve() / f"{given.name or given.agent}.jsonl"
        rows = [row for row in sample if row["id"] not in recorded(file)]
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch), ThreadPoolExecutor(given.jobs) as pool:
            list(pool.map(lambda row: add_score(file, measured(row, given)), rows))
    for file in sorted(given.results.glob("*.jsonl")):
        scores = [score for row in sample if (score := recorded(file).get(row["id"]))]
        report(f"DABench, {len(scores)} of {len(sample)} questions: {file.stem}", summary(scores))


if __name__ == "__main__":
    main()
