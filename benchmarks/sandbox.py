"""LandlockRuntime: how much ordinary Python it gets right, and how fast, beside Monty and plain processes."""

import gzip
import json
import multiprocessing
import subprocess
import sys

import numpy as np
import pandas as pd
import pydantic_monty

from benchmarks.measure import CASES, compare, median_ms, report
from codeagent.sandbox import LandlockRuntime
from codeagent.sandbox.libraries import GUEST_ENVIRONMENT
from tests.support.cases import ordinary_programs

DICT_LOOP = """
counts = {}
for step in range(100_000):
    key = step % 1000
    counts[key] = counts.get(key, 0) + step
len(counts)
"""
GROUPBY = """
import pandas as pd
sales = pd.DataFrame({"shop": ["north", "south", "east", "west"] * 25, "amount": range(100)})
sales.groupby("shop")["amount"].mean().to_dict()
"""


# The least that a fresh process can cost: forks of a warm one, on every core, with no confinement, folder or reply.
BARE_FORKS = """
import gc, os, sys, time
for _ in range(10):
    exec(sys.argv[1], {})
gc.freeze()
started, cores = time.perf_counter(), len(os.sched_getaffinity(0))
for number in range(200 + cores):
    if number >= cores:
        os.wait()
    if number < 200 and not os.fork():
        exec(sys.argv[1], {})
        os._exit(0)
print((time.perf_counter() - started) / 200 * 1000)
"""


def bare_fork_ms(code):
    return float(subprocess.check_output([sys.executable, "-c", BARE_FORKS, code], env=GUEST_ENVIRONMENT))


def run(runtime, code, symbols=None):
    with runtime.open(symbols) as sandbox:
        done = sandbox.run(code)
    assert done.error is None, done.error
    return done.value


def count_right(runtime, programs):
    right = 0
    for code, expected in programs:
        with runtime.open() as sandbox:
            done = sandbox.run(code)
        right += done.error is None and done.value == expected
    return f"{right} of {len(programs)} right"


def correctness(runtime):
    programs = [(case["code"], case["expect"]) for case in ordinary_programs()]
    report("Ordinary programs", count_right(runtime, programs))
    with gzip.open(CASES / "humaneval" / "HumanEval.jsonl.gz") as lines:
        template = "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})\n'passed'"
        programs = [(template.format_map(json.loads(line)), "passed") for line in lines]
    report("HumanEval's solutions and tests", count_right(runtime, programs))


def small_work(runtime):
    with pydantic_monty.Monty() as pool:

        def monty(code):
            with pool.checkout() as session:
                return session.feed_run(code)

        for work, code, repeats, pause in [
            ("Trivial code in a fresh sandbox, forked ahead", "1 + 1", 200, 0.01),
            ("Trivial code in a fresh sandbox, back to back", "1 + 1", 300, 0),
            ("A 100,000-step dict loop in a fresh sandbox", DICT_LOOP, 40, 0.01),
        ]:
            assert run(runtime, code) == monty(code)
            ours = median_ms(lambda code=code: run(runtime, code), repeats, pause=pause)
            compare(work, "ms", ours, {"Monty": median_ms(lambda code=code: monty(code), repeats, pause=pause)})
    report("Floor: trivial code in bare forks, back to back", f"{bare_fork_ms('1 + 1'):.2f} ms")
    report("Floor: the dict loop in this process", f"{median_ms(lambda: exec(DICT_LOOP, {}), 40, pause=0.01):.2f} ms")


def groupby(runtime):
    fresh = median_ms(lambda: subprocess.run([sys.executable, "-c", GROUPBY], check=True), 5)
    for pace, pause in [("forked ahead", 0.03), ("back to back", 0)]:
        ours = median_ms(lambda: run(runtime, GROUPBY), 100, pause=pause)
        compare(f"A pandas groupby in a fresh sandbox, {pace}", "ms", ours, {"a new Python process": fresh})
    compare("Floor: that in bare forks, back to back", "ms", bare_fork_ms(GROUPBY), {"a new Python process": fresh})


def echo(pipe):
    while (value := pipe.recv()) is not None:
        pipe.send(value)


def large_frame(runtime, rows=1_000_000):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": np.arange(rows),
            "price": random.random(rows),
            "city": random.choice(["Lisbon", "Oslo", "Nairobi", "São Paulo"], rows),
            "when": pd.date_range("2020-01-01", periods=rows, freq="s"),
            "paid": random.random(rows) > 0.5,
        }
    )
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    child = context.Process(target=echo, args=(far_end,), daemon=True)
    child.start()
    for text, table in [("text", frame), ("object", frame.astype({"city": object}))]:
        pd.testing.assert_frame_equal(run(runtime, "df", {"df": table}), table)
        ours = median_ms(lambda table=table: run(runtime, "df", {"df": table}), 5)
        pickled = median_ms(lambda table=table: (pipe.send(table), pipe.recv()), 5)
        work = f"A million-row frame in and out, with one {text} column"
        compare(work, "ms", ours, {"pickled to a running child and back": pickled})
    pipe.send(None)
    child.join()


if __name__ == "__main__":
    with LandlockRuntime() as landlock:
        for part in (correctness, small_work, groupby, large_frame):
            part(landlock)
