"""Conformance: what running code gives."""

import asyncio
import gzip
import io
import json
import pickle
import sys
import threading
import time

import pytest
from PIL import Image

from codeagent.agents.code.language import PYTHON
from codeagent.core.errors import ConfigurationError, ErrorCode
from codeagent.core.execution import CallOutcome, Execution, HostCall, Opaque, Output
from tests.support.cases import CASES, needs_cases, ordinary_programs
from tests.support.runtimes import run, value_of


def step(sandbox, code, **options):
    sandbox.start(code, **options)
    while not isinstance(progress := sandbox.advance(), Execution):
        pass
    return progress


def test_ordinary_programs_give_what_cpython_gives(runtime):
    for case in ordinary_programs():
        assert value_of(runtime, case["code"]) == case["expect"], case["id"]


@needs_cases
def test_humaneval_passes(runtime):
    with gzip.open(CASES / "humaneval" / "HumanEval.jsonl.gz") as lines:
        for case in map(json.loads, lines):
            value_of(runtime, "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})".format_map(case))


def test_variables_last_within_a_sandbox_only(runtime):
    with runtime.open() as sandbox:
        assert sandbox.run("x = 20").value is None
        assert sandbox.run("1 / 0").error.type == "ZeroDivisionError"
        assert sandbox.run("print('hi'); x + 1") == Execution(21, "hi\n")
    assert run(runtime, "x").error.type == "NameError"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("", None),
        ("'a docstring'", "a docstring"),
        ("'doc'\nfor i in range(3): n: int = i\n[n, __doc__]", [2, "doc"]),
        *([("for i in range(3): n: int = i\nlist(__annotations__)", ["n"])] if sys.version_info < (3, 14) else []),
        ("from __future__ import annotations\nfor i in range(3): pass\ni", 2),
        ("x = 1\nfor i in range(2):\n    class C:\n        x = 5\n        y = x\n[C.y, x]", [5, 1]),
        ("for i in range(2): sum = i\ndel sum\nsum([1, 2])", 3),
        ("for i in range(2): kept = [last := j for j in range(3)]\nlast", 2),
        ("global i\nfor i in range(2): pass\ni", 1),
        ("import pickle\nclass P: x = 1\npickle.loads(pickle.dumps(P())).x", 1),
    ],
)
def test_top_level_code_behaves_as_in_a_script(runtime, code, expected):
    assert value_of(runtime, code) == expected


@pytest.mark.parametrize(
    ("code", "assigned"),
    [
        ("result = kept", True),
        ("result: dict = kept", True),
        ("other, result = 1, kept", True),
        ("result['k'] = 2", True),
        ("result['k'] += 1", True),
        ("result.update(k=2)", True),
        ("def f():\n    global result\n    result = kept\nf()", True),
        ("set_earlier()", True),
        ("for result in [kept]: pass", True),
        ("(result := kept)", True),
        ("globals()['result'] = 5", True),
        ("result = kept\nexit()", True),
        ("result", False),
        ("result.get('k')", False),
        ("result: dict", False),
        ("if False: result = 1", False),
        ("def f():\n    result = kept\nf()", False),
        ("class C:\n    result = kept", False),
        ("[result for result in [kept]]", False),
        ("try:\n    result = 1 / 0\nexcept ZeroDivisionError:\n    pass", False),
        ("del result", False),
    ],
)
def test_assigned_means_by_this_code(runtime, code, assigned):
    with runtime.open() as sandbox:
        first = "result = kept = {'k': 1}\ndef set_earlier():\n    global result\n    result = kept"
        assert step(sandbox, first, variable="result") == Execution({"k": 1}, assigned=True)
        done = step(sandbox, code, variable="result")
        assert (done.error, done.assigned) == (None, assigned)


def test_a_preview_is_bounded_text_in_place_of_the_value(runtime):
    with runtime.open() as sandbox:
        assert step(sandbox, "{'b': 1, 'a': 2}", preview=True) == Execution(preview="{'b': 1, 'a': 2}")
        assert len(step(sandbox, "[['x' * 999] * 999] * 999", preview=True).preview) < 5000
        assert step(sandbox, "result = 1\n2", variable="result", preview=True) == Execution(
            1, assigned=True, preview="2"
        )


def test_what_is_not_data_comes_back_opaque(runtime):
    first, second = value_of(runtime, "[1, iter([])]")
    assert (first, second.type) == (1, "list_iterator")
    assert isinstance(value_of(runtime, "loop = []; loop.append(loop); loop"), Opaque)
    assert value_of(runtime, "class D(dict):\n    def values(self): raise ValueError\nD(a=1)").type == "D"
    assert value_of(runtime, "class C:\n    def __repr__(self): raise ValueError\nC()").type == "C"


def test_a_traceback_shows_only_the_codes_own_lines(runtime):
    with runtime.open() as sandbox:
        sandbox.run("import json\ndef read(text):\n    return json.loads(text)")
        error = sandbox.run("x = 1\ntry:\n    read('{')\nexcept ValueError as e:\n    raise KeyError('k') from e").error
    assert (error.code, error.type, error.message, error.line) == ("SANDBOX_EXECUTION_FAILED", "KeyError", "'k'", 5)
    assert "return json.loads(text)" in error.traceback and "raise KeyError('k') from e" in error.traceback
    assert ".py" not in error.traceback


@pytest.mark.parametrize(
    ("code", "kind", "line"),
    [
        ("x = 1\nx +", "SyntaxError", 2),
        ("x = 1\nreturn x", "SyntaxError", 2),
        ("def f(): f()\nf()", "RecursionError", 1),
        ("raise SystemExit(2)", "SystemExit", 1),
        ("raise KeyboardInterrupt", "KeyboardInterrupt", 1),
        ("input()", "EOFError", 1),
        ("class E(Exception):\n    def __str__(self): return 1 / 0\nraise E", "E", 3),
        ("raise ValueError('\\ud800' * 10**6)", "ValueError", 1),
    ],
)
def test_a_failure_leaves_the_sandbox_usable(runtime, code, kind, line):
    with runtime.open() as sandbox:
        error = sandbox.run(code).error
        assert (error.type, error.line) == (kind, line)
        assert len((error.message + error.traceback).encode()) < 100_000
        assert sandbox.run("1").value == 1


@pytest.mark.parametrize("ending", ["exit()", "import sys; sys.exit(0)", "quit()"])
def test_a_zero_exit_is_a_clean_end(runtime, ending):
    assert run(runtime, f"print('a')\n{ending}\nprint('b')") == Execution(stdout="a\n")


def test_output_arrives_while_the_code_runs(runtime):
    with runtime.open() as sandbox:
        sandbox.start("for n in range(1000): print(n)\nwhile True: pass")
        seen = ""
        while not seen.endswith("999\n"):
            seen += sandbox.advance().text
    assert seen == "".join(f"{n}\n" for n in range(1000))


def test_a_print_loop_is_gathered_into_few_events(runtime):
    with runtime.open() as sandbox:
        sandbox.start("for n in range(10_000): print('é')")
        events = []
        while isinstance(progress := sandbox.advance(), Output):
            events.append(progress.text)
    assert "".join(events) == progress.stdout == "é\n" * 10_000
    assert len(events) < 2000


def test_all_ways_of_printing_are_captured(runtime):
    code = "import os, sys\nprint('a', file=sys.stderr)\nsys.stdout.buffer.write(b'b')\nos.write(1, b'c')"
    with runtime.open() as sandbox:
        assert sandbox.run(code).stdout == "a\nbc"
        sandbox.run("sys.stdout.close(); sys.stdout = None")
        assert sandbox.run("print('back')").stdout == "back\n"


def test_output_comes_before_the_host_call_that_follows_it(runtime):
    with runtime.open({"ask": lambda: 1}) as sandbox:
        sandbox.start("print('first', end=''); ask()")
        assert [sandbox.advance(), sandbox.advance()] == [Output("first"), HostCall("ask", (), {})]
        sandbox.answer(CallOutcome(7))
        assert sandbox.advance() == Execution(7, "first")


def test_artifacts_are_the_files_this_step_changed(runtime):
    with runtime.open() as sandbox:

        def files(code):
            return {artifact.name: artifact.data for artifact in sandbox.run(code).artifacts}

        sandbox.run("import os, shutil, tempfile\nfrom pathlib import Path\nos.mkdir('out')")
        assert files("Path('a.txt').write_text('1'); shutil.copy2('a.txt', 'out')") == {
            "a.txt": b"1",
            "out/a.txt": b"1",
        }
        assert files("Path('a.txt').write_text('2')") == {"a.txt": b"2"}
        assert files("Path('a.txt').read_text(); tempfile.mkstemp()") == {}
        assert files("Path('new').touch(); Path('a\\x1b:b').touch(); 1 / 0") == {"new": b"", "a__b": b""}


def test_a_file_left_open_is_whole(runtime):
    code = "import csv\nrows = csv.writer(open('a.csv', 'w', newline=''))\nrows.writerow([1, 2])"
    with runtime.open() as sandbox:
        assert [each.data for each in sandbox.run(code).artifacts] == [b"1,2\r\n"]
        assert [each.data for each in sandbox.run("rows.writerow([3])").artifacts] == [b"1,2\r\n3\r\n"]


def test_figures_are_artifacts_when_new_or_changed(runtime):
    with runtime.open() as sandbox:
        done = sandbox.run("import matplotlib.pyplot as plt\nplt.plot([1, 2])\nax = plt.gca()\nplt.show()")
        (figure,) = done.artifacts
        assert (figure.media_type, Image.open(io.BytesIO(figure.data)).format, done.stdout) == ("image/png", "PNG", "")
        assert sandbox.run("1").artifacts == ()
        assert [artifact.name for artifact in sandbox.run("ax.set_title('Now titled')").artifacts] == ["figure-2.png"]


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("plt.savefig('a.png', dpi=30, bbox_inches='tight'); plt.show()", ["a.png"]),
        ("plt.gcf().savefig('a'); plt.savefig('a.svg')", ["a.png", "a.svg"]),
        ("with open('a.png', 'wb') as file: plt.savefig(file, transparent=True)", ["a.png"]),
        ("plt.savefig('a.svg')", ["a.svg", "figure-1.png"]),
        ("plt.savefig('a.png'); plt.title('Later'); plt.draw()", ["a.png", "figure-1.png"]),
        ("plt.savefig('a.png'); plt.figure(figsize=(1, 1)).savefig('a.png')", ["a.png", "figure-1.png"]),
        ("import os; plt.savefig('a.png'); os.remove('a.png')", ["figure-1.png"]),
    ],
)
def test_figures_saved_as_png_come_once(runtime, code, names):
    with runtime.open() as sandbox:
        done = sandbox.run(f"import matplotlib.pyplot as plt\nplt.figure(figsize=(1, 1)).text(0, 0, 'x')\n{code}")
        assert (done.error, [artifact.name for artifact in done.artifacts]) == (None, names)
        assert sandbox.run("1").artifacts == ()
        assert len(sandbox.run("plt.suptitle('Changed')").artifacts) == 1


def test_figures_saved_come_once_where_matplotlib_is_imported_late(runtime):
    with runtime.open({"table": {"n": [1, 2]}}) as sandbox:
        sandbox.run("import pandas as pd")
        done = sandbox.run("pd.DataFrame(table).plot().figure.savefig('n.png')")
        assert (done.error, [artifact.name for artifact in done.artifacts]) == (None, ["n.png"])


@pytest.mark.parametrize("code", ["await f()", "async for x in f(): pass", "[x async for x in f()]"])
def test_top_level_await_fails_as_in_a_script_and_as_the_host_foresees(runtime, code):
    error, foreseen = run(runtime, code).error, PYTHON.syntax_error(code)
    assert (error.type, error.line) == (foreseen.type, foreseen.line) == ("SyntaxError", 1)


def test_a_runtime_serves_while_it_warms_up(runtime):
    runtime.warm_up("numpy", "no such library")
    assert value_of(runtime, "1 + 1") == 2


def test_the_scientific_libraries_work_quietly(runtime):
    code = """
import numpy as np, pandas as pd, scipy.stats, statsmodels.api as sm, sqlite3, zoneinfo
from concurrent.futures import ThreadPoolExecutor
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.ensemble import RandomForestRegressor
x = np.arange(20.0).reshape(-1, 1)
pd.DataFrame({"x": x[:, 0]}).to_parquet("x.parquet")
pd.read_parquet("x.parquet").to_excel("x.xlsx")
pd.read_excel("x.xlsx", engine="calamine").to_sql("t", database := sqlite3.connect("x.db"))
Image.new("RGB", (2, 2)).save("x.jpg")
[
    round(sm.OLS(2 * x, x).fit().params[0], 6),
    scipy.stats.norm.cdf(0),
    len(set(KMeans(2).fit_predict(x))),
    RandomForestRegressor(3, n_jobs=2).fit(x, x[:, 0]).n_outputs_,
    database.execute("select sum(x) from t").fetchone()[0],
    sum(ThreadPoolExecutor(4).map(abs, [-1, -2])),
    zoneinfo.ZoneInfo("Asia/Tokyo").key,
]
"""
    done = run(runtime, code)
    assert (done.error, done.stdout, done.value) == (None, "", [2, 0.5, 2, 1, 190, 3, "Asia/Tokyo"])
    assert {"pandas", "sklearn", "PIL"} <= runtime.libraries.keys()


@pytest.mark.parametrize("first_step", ["", "import numpy"], ids=["numpy imported later", "numpy preloaded"])
def test_a_seed_fixes_the_generators_and_none_varies_them(runtime, first_step):
    def draw(seed):
        with runtime.open(seed=seed) as sandbox:
            sandbox.run(first_step)
            return sandbox.run("import random, numpy as np\n[random.random(), np.random.rand(), hash('a')]").value

    assert draw(2**40) == draw(2**40)
    assert [left == right for left, right in zip(draw(None), draw(None), strict=True)] == [False, False, True]


def test_close_from_another_thread_ends_a_run(runtime):
    sandbox = runtime.open()
    sandbox.start("print('going')\nwhile True: pass")
    assert sandbox.advance() == Output("going\n")
    threading.Timer(0.05, sandbox.close).start()
    assert "closed" in sandbox.advance().error.message
    assert "open a new one" in sandbox.run("1").error.message


def test_ctrl_c_ends_the_sandbox(runtime):
    def interrupt():
        raise KeyboardInterrupt

    with runtime.open({"interrupt": interrupt}) as sandbox:
        with pytest.raises(KeyboardInterrupt):
            sandbox.run("interrupt()")
        assert "open a new one" in sandbox.run("1").error.message


def test_cancelling_ends_the_sandbox_and_the_loop_stays_free(runtime):
    async def main():
        running = asyncio.Event()

        async def announce():
            running.set()

        async with await runtime.open_async({"announce": announce}) as sandbox:
            task = asyncio.create_task(sandbox.run_async("announce()\nwhile True: print('x' * 1000)"))
            await running.wait()
            await asyncio.sleep(0.05)
            with pytest.raises(ConfigurationError, match="still running"):
                await sandbox.run_async("1")
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            return await sandbox.run_async("1")

    assert "open a new one" in asyncio.run(main()).error.message


def test_a_crash_is_an_error_with_the_output_so_far(runtime):
    with runtime.open() as sandbox:
        done = sandbox.run("import os\nprint('before', end='')\nos.abort()")
        assert (done.error.code, done.stdout) == (ErrorCode.SANDBOX_CRASHED, "before")
        assert "open a new one" in sandbox.run("1").error.message


def test_a_runtime_pickles_as_its_settings_and_starts_again_after_close(limited):
    runtime = limited(seconds=33)
    with pickle.loads(pickle.dumps(runtime)) as copy:
        assert (type(copy), copy.limits.seconds, value_of(copy, "1")) == (type(runtime), 33, 1)
    sandbox = runtime.open()
    runtime.close()
    assert sandbox.run("1").error.code == ErrorCode.SANDBOX_CRASHED
    assert value_of(runtime, "2") == 2


def test_a_finished_run_is_not_lost_to_a_slow_reader(limited):
    with limited(seconds=1).open() as sandbox:
        sandbox.start("import time\nprint('a')\ntime.sleep(0.05)\n5")
        assert sandbox.advance() == Output("a\n")
        time.sleep(1.2)
        assert sandbox.advance() == Execution(5, "a\n")
