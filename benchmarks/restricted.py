"""RestrictedPythonRuntime: how much ordinary Python it gets right, and how fast, beside smolagents' interpreter."""

import gzip
import json
import warnings
from collections import Counter

from RestrictedPython import compile_restricted_exec
from smolagents.local_python_executor import LocalPythonExecutor

from benchmarks.measure import CASES, compare, median_ms, report
from benchmarks.sandbox import DICT_LOOP, run
from codeagent.sandbox import LandlockRuntime, RestrictedPythonRuntime
from tests.support.cases import ordinary_programs

METHOD_LOOP = """
class Tally:
    def __init__(self):
        self._total = 0
    def add(self, n):
        self._total = self._total + n
        return self._total
tally = Tally()
for step in range(20_000):
    last = tally.add(step)
last
"""


def outcomes(runtime, programs):
    counts = Counter()
    for code, expected in programs:
        with runtime.open() as sandbox:
            done = sandbox.run(code)
        counts["refused" if done.error else "right" if done.value == expected else "wrong"] += 1
    return f"{counts['right']} of {len(programs)} right, {counts['wrong']} silently wrong"


def correctness(runtimes):
    ordinary = [(case["code"], case["expect"]) for case in ordinary_programs()]
    with gzip.open(CASES / "humaneval" / "HumanEval.jsonl.gz") as lines:
        template = "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})\n'passed'"
        humaneval = [(template.format_map(json.loads(line)), "passed") for line in lines]
    for work, programs in [("Ordinary programs", ordinary), ("HumanEval", humaneval)]:
        with warnings.catch_warnings(action="ignore"):
            compiled = sum(not compile_restricted_exec(code).errors for code, _ in programs)
        for name, runtime in runtimes.items():
            report(f"{work}, {name}", outcomes(runtime, programs), f"stock RestrictedPython compiles {compiled}")


def interpret(code):
    executor = LocalPythonExecutor([])
    executor.send_tools({})
    return executor(code).output


def speed(runtimes, plain):
    for work, code in [
        ("A 100,000-step dict loop", DICT_LOOP),
        ("20,000 calls that use a _private field", METHOD_LOOP),
    ]:
        expected = interpret(code)
        peer = median_ms(lambda code=code: interpret(code), 3, warmups=0)
        for name, runtime in runtimes.items():
            assert run(runtime, code) == expected
            ours = median_ms(lambda runtime=runtime, code=code: run(runtime, code), 9, pause=0.2)
            compare(f"{work} in a fresh sandbox, {name}", "ms", ours, {"smolagents": peer})
        floor = median_ms(lambda code=code: run(plain, code), 9, pause=0.2)
        report(f"{work}, with no policy (LandlockRuntime)", f"{floor:.3g} ms")
    for name, runtime in runtimes.items():
        back_to_back = median_ms(lambda runtime=runtime: run(runtime, "1 + 1"), 20)
        report(f"Trivial code in a fresh sandbox, back to back, {name}", f"{back_to_back:.3g} ms")


if __name__ == "__main__":
    with (
        RestrictedPythonRuntime(confined=True) as confined,
        RestrictedPythonRuntime(confined=False) as unconfined,
        LandlockRuntime() as landlock,
    ):
        both = {"confined": confined, "unconfined": unconfined}
        correctness(both)
        speed(both, landlock)
