"""Conformance: the same code gives the same fingerprint, and other data gives another."""

import pytest

from codeagent.core.errors import SandboxError
from codeagent.sandbox import LandlockRuntime, expose

PLAIN = """
import dataclasses, datetime, os, pathlib, random, re, uuid
@dataclasses.dataclass
class Point:
    x: float
class Slim:
    __slots__ = ("x", "me")
    def __init__(self, x):
        self.x, self.me = x, self
class Rows(list):
    pass
def scaled(by):
    return lambda n: n * by
def counting(n):
    yield n
def make(n):
    ring = [n]
    ring.append(ring)
    return {
        "point": Point(n), "slim": Slim(n), "rows": Rows([n]), "closure": scaled(n), "ring": ring,
        "members": {Slim(n), Slim(0), Slim(-1), None}, "generator": counting(n), "random": random.Random(n),
        "pattern": re.compile(str(n)), "path": pathlib.Path.cwd() / str(n), "id": uuid.UUID(int=n),
        "time": datetime.datetime(2020, 1, n), "keys": {n: 0}.keys(), "beside a file": [open("file", "w"), n],
    }
"""
LIBRARIES = """
import numpy as np, pandas as pd, matplotlib.pyplot as plt
from sklearn.tree import DecisionTreeRegressor
def make(n):
    frame = pd.DataFrame({"a": np.arange(200_000.0), "text": "x", "when": pd.Timestamp("2020-01-01")})
    cell, text, mixed = frame.copy(), frame.copy(), frame.astype({"text": object})
    cell.loc[150_000, "a"], text.loc[150_000, "text"], mixed.loc[150_000, "text"] = n, str(n), n
    return {
        "cell": cell, "text": text, "mixed": mixed, "strided": cell.a.to_numpy()[::2], "rng": np.random.default_rng(n),
        "fields": np.array([(1, n)], np.dtype("i1,f8", align=True)), "beside a figure": [plt.subplots(), n],
        "model": DecisionTreeRegressor(random_state=0).fit([[0], [1]], [0, n]), "scalar": np.float32(n),
    }
"""


def fingerprint(runtime, *steps, **symbols):
    with runtime.open(symbols, seed=1) as sandbox:
        for code in steps:
            done = sandbox.run(code)
            assert done.error is None, done.error
        return sandbox.fingerprint()


@pytest.mark.parametrize(("code", "count"), [(PLAIN, 14), (LIBRARIES, 9)], ids=["plain", "numpy"])
def test_equal_data_hashes_alike_and_other_data_does_not(runtime, code, count):
    names = [f"v{index}" for index in range(count)]
    first, again, other = (
        fingerprint(runtime, *lead, code, f"{', '.join(names)} = make({n}).values()")
        for n, lead in [(1, []), (1, ["pass"]), (2, [])]
    )
    assert first == again
    assert {name for name in first if first[name] != other[name]} == set(names)


def test_it_covers_variables_and_files_but_no_module_or_host_function(runtime, tmp_path):
    symbols = {"f": len, "g": len, "stock": expose({}, "get"), "folder": tmp_path}
    first, again = (fingerprint(runtime, "import math\ng = 1", **symbols) for _ in range(2))
    assert set(first) == {"g", "folder"} and first == again
    files = [fingerprint(runtime, f"open({n!r}, 'w').write({text!r})") for n, text in ["ax", "ax", "ay", "bx"]]
    assert files[0] == files[1] and len({each["(files)"] for each in files}) == 3


def test_it_changes_nothing_and_runs_none_of_the_codes_hooks(runtime):
    code = """
import random
calls = []
class Nosy:
    def __getstate__(self):
        calls.append(1)
    def __repr__(self):
        calls.append(2)
nosy, items, lazy = Nosy(), iter([1, 2]), (n for n in [3, 4])
"""
    with runtime.open(seed=1) as sandbox, runtime.open(seed=1) as untouched:
        sandbox.run(code), untouched.run(code)
        assert sandbox.fingerprint() == sandbox.fingerprint()
        check = "calls, next(items), next(lazy), random.random()"
        assert sandbox.run(check).value == untouched.run(check).value
        assert sandbox.run("calls").value == []


def test_a_value_too_large_to_walk_counts_by_its_type(limited):
    code = "huge = ()\nfor _ in range(60): huge = (huge, huge)\nsmall = {}"
    runtime = limited(seconds=1)
    first, second = (fingerprint(runtime, code.format(n)) for n in (1, 2))
    assert first["huge"] == second["huge"] and first["small"] != second["small"]


def test_an_ended_sandbox_has_none(runtime):
    (sandbox := runtime.open()).close()
    with pytest.raises(SandboxError, match="has ended"):
        sandbox.fingerprint()


HIDDEN_STATE = """
import duckdb, sqlite3, matplotlib.pyplot as plt
from matplotlib.figure import Figure
line, bar, dots, image, pie = (plt.subplots()[1] for _ in range(5))
line.plot([0, n]), bar.bar(["a"], [n]), dots.scatter([0], [n]), image.imshow([[0, n]]), pie.pie([1, n])
titled = Figure()
titled.subplots().set_title(str(n))
lite, duck = sqlite3.connect(":memory:"), duckdb.connect()
for each in (lite, duck, duckdb):
    each.execute(f'CREATE TABLE "a b" AS SELECT {n} AS n')
del each
duck.execute("SELECT 5")
"""


def test_figures_and_connections_count_by_what_they_hold():
    with LandlockRuntime() as runtime:
        first, again, other = (fingerprint(runtime, HIDDEN_STATE, n=n) for n in (1, 1, 2))
        assert first == again
        assert {name for name in first if first[name] == other[name]} == {"Figure"}
        with runtime.open({"n": 1}) as sandbox:
            sandbox.run(HIDDEN_STATE)
            assert sandbox.fingerprint() == first
            done = sandbox.run("duck.fetchall()")
            assert (done.value, done.artifacts) == ([(5,)], ())
