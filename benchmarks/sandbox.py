"""LandlockRuntime: how much ordinary Python it gets right, and how fast, beside Monty and plain processes."""

import gzip
import json
import multiprocessing
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pydantic_monty

from benchmarks.measure import CASES, compare, median_ms, report
from codeagent.sandbox import LandlockRuntime, SandboxLimits
from codeagent.sandbox.libraries import GUEST_ENVIRONMENT
from tests.support.cases import ordinary_programs
from tests.support.runtimes import wait_until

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


def sales(rows):
    random = np.random.default_rng(0)
    return pd.DataFrame({"shop": random.choice(["north", "south"], rows), "amount": random.random(rows)})


def forks(runtime):
    def question(parent):
        with parent.fork() as fork:
            assert fork.run("df.amount.iloc[0]").error is None

    times = {}
    for rows in (1000, 1_000_000):
        with runtime.open({"df": sales(rows)}) as parent:
            times[rows] = median_ms(lambda parent=parent: question(parent), 60, pause=0.03)
    beside = f"with a thousand rows {times[1000]:.1f} ms"
    report("A fork and its first run, with a million-row frame", f"{times[1_000_000]:.1f} ms", beside)


def large_snapshot(_):
    """The frames come as symbols, from the host, or are made by the code."""
    frames = {f"df{n}": pd.DataFrame(np.random.default_rng(n).random((2**20, 16))) for n in range(8)}
    made = "import numpy as np, pandas as pd\n" + "".join(
        f"{name} = pd.DataFrame(np.random.random((2**20, 16)))\n" for name in frames
    )
    with LandlockRuntime(limits=SandboxLimits(memory_mb=4096)) as runtime:
        for origin, symbols, code in [("given", frames, ""), ("made by the code", {}, made)]:
            with runtime.open(symbols) as live:
                process = psutil.Process(live.run(f"{code}import os; os.getpid()").value)
                taken = median_ms(lambda live=live: live.fork().close(), 20, pause=0.1)
                report(f"A snapshot with 1 GB of frames, {origin}", f"{taken:.1f} ms")
                wait_until(lambda process=process: not process.children())
                before = process.memory_full_info().pss
                with live.fork():
                    (snapshot,) = process.children()
                    grown = []
                    for step in ("pass", "df0.iloc[:, :] = 1.0"):
                        assert live.run(step).error is None
                        grown.append(
                            (process.memory_full_info().pss + snapshot.memory_full_info().pss - before) / 2**20
                        )
                report("Memory that it adds", f"{grown[0]:.0f} MB", f"{grown[1]:.0f} MB once 128 MB are overwritten")
                report("A fingerprint of those frames", f"{median_ms(live.fingerprint, 3):,.0f} ms")


if __name__ == "__main__":
    with LandlockRuntime() as landlock:
        for part in (correctness, small_work, groupby, large_frame, forks, large_snapshot):
            part(landlock)
