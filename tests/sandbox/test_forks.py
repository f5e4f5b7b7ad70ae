"""Conformance: a fork is a true copy, and independent from then on."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codeagent.core.errors import ConfigurationError, ErrorCode, ForkUnsafe
from codeagent.sandbox import SandboxLimits, expose
from tests.support.runtimes import has_ended, started, wait_until

WHERE = "import os\nos.getpid(), os.getppid(), os.getcwd()"


def value(sandbox, code):
    done = sandbox.run(code)
    assert done.error is None, done.error.traceback or done.error.message
    return done.value


def roll_back(live, snapshot):
    live.close()
    return snapshot.fork()


@pytest.fixture
def landlock():
    with started("landlock") as runtime:
        yield runtime


def test_a_fork_has_the_variables_files_and_functions_and_outlives_its_parent(runtime, tmp_path):
    (shared := tmp_path / "shared").write_text("given")
    with runtime.open({"double": lambda n: 2 * n, "shared": shared}) as parent:
        value(parent, "import os\nrows = [1]\nos.mkdir('d')\nopen('d/a', 'w').write('one')")
        fork = parent.fork()
        value(parent, "rows.append(2)\nopen('d/a', 'w').write('two')")
    with fork:
        done = fork.run("double(rows), open('d/a').read(), shared.read_text()")
        assert (done.value, done.artifacts) == (([1, 1], "one", "given"), ())
        assert [each.name for each in fork.run("open('d/a', 'w').write('new')").artifacts] == ["d/a"]


def test_an_iterator_from_the_host_goes_on_in_both(runtime):
    with runtime.open({"numbers": lambda: iter(range(4))}) as parent:
        value(parent, "items = numbers(); next(items)")
        with parent.fork() as fork:
            assert value(parent, "list(items)") == [1, 2, 3]
            assert parent.fingerprint() != fork.fingerprint()
            parent.close()
            assert value(fork, "list(items)") == [1, 2, 3]


def test_the_async_twins(runtime):
    async def main():
        async with await runtime.open_async({"x": 1}) as parent, await parent.fork_async(symbols={"y": 2}) as fork:
            return (await fork.run_async("x + y")).value, set(await fork.fingerprint_async())

    assert asyncio.run(main()) == (3, {"x", "y"})


def test_random_state_is_kept_unless_a_seed_is_given(runtime):
    draw = "import random, numpy\nrandom.random(), numpy.random.random()"
    with runtime.open() as parent, runtime.open(seed=7) as seeded:
        value(parent, draw)
        with parent.fork() as same, parent.fork(seed=7) as reseeded, reseeded.fork() as later:
            assert value(same, draw) == value(parent, draw)
            assert value(reseeded, draw) == value(seeded, draw) == value(later, draw)


def test_symbols_add_and_replace(runtime, tmp_path):
    symbols = {"n": 1, "f": lambda: "old", "stock": expose({"a": 1}, "get"), "folder": tmp_path}
    with runtime.open(symbols) as parent:
        with parent.fork(symbols={"n": 2, "f": lambda: "new", "stock": 5, "again": tmp_path}) as fork:
            assert value(fork, "n, f(), stock, again == folder") == (2, "new", 5, True)
        with pytest.raises(ForkUnsafe, match="was not shared"):
            parent.fork(symbols={"other": tmp_path.parent})
        with pytest.raises(ConfigurationError, match="seed"):
            parent.fork(seed="1")
        assert value(parent, "n, f(), stock.get('a')") == (1, "old", 1)


def test_paths_hold_through_many_rollbacks(runtime):
    live = runtime.open()
    value(live, "import pathlib, tempfile\nfile = pathlib.Path.cwd() / 'n'\ntemporary = tempfile.mkdtemp()")
    for number in range(40):
        value(live, f"file.write_text('{number}')")
        with live.fork() as snapshot:
            value(live, "file.write_text('spoilt'); pathlib.Path(temporary, 'junk').write_text('x')")
            live = roll_back(live, snapshot)
        assert value(live, "file.read_text(), list(pathlib.Path(temporary).iterdir())") == (str(number), [])
    live.close()


def test_links_modes_open_files_and_the_current_directory_are_copied(runtime, tmp_path):
    (shared := tmp_path / "shared").write_text("abcdef")
    setup = """
import os
os.mkdir('d'); os.chdir('d')
os.close(os.open('kept', os.O_CREAT | os.O_WRONLY, 0o400))
log = open('log', 'w'); log.write('1')
os.link('log', 'hard'); os.symlink('log', 'soft')
reader = open(shared, 'rb', 0); reader.read(2)
"""
    check = "log.write('{}'); log.flush()\nopen('hard').read(), os.readlink('soft'), reader.read(2), os.stat('kept')[0]"
    with runtime.open({"shared": shared}) as parent:
        value(parent, setup)
        with parent.fork() as snapshot, snapshot.fork() as fork:
            assert value(fork, check.format(2)) == ("12", "log", b"cd", 0o100400)
            assert value(parent, check.format(3)) == ("13", "log", b"cd", 0o100400)


@pytest.mark.parametrize("parent_is_closed", [False, True])
def test_siblings_cannot_reach_each_other(runtime, parent_is_closed):
    with runtime.open() as parent, parent.fork() as first, parent.fork() as second:
        if parent_is_closed:
            parent.close()
        places = [value(each, f"open('mine', 'w').write('secret')\n{WHERE}") for each in (first, second)]
        for sandbox, (pid, _, folder) in zip((second, first), places, strict=True):
            for code in (
                f"open('{folder}/mine').read()",
                f"open('/proc/{pid}/cwd/mine').read()",
                "os.listdir('..')",
                f"os.kill({pid}, 0)",
            ):
                assert sandbox.run(code).error.type == "PermissionError", code


def test_a_fork_cannot_touch_its_parent_but_can_signal_itself(runtime):
    with runtime.open() as parent:
        pid, _, folder = value(parent, f"open('a', 'w').write('one')\n{WHERE}")
        with parent.fork() as fork:
            for code in (f"open('{folder}/a', 'w')", f"os.kill({pid}, 9)", "os.kill(0, 0)", "os.fork()"):
                assert fork.run(code).error.type == "PermissionError", code
            own = "import signal\ngot = []\nsignal.signal(10, lambda *_: got.append(1))\nos.kill(os.getpid(), 10)\ngot"
            assert value(fork, own) == [1]
            assert fork.run("os.abort()").error.code == ErrorCode.SANDBOX_CRASHED
        assert value(parent, "open('a').read()") == "one"
        assert parent.run("os.fork()").error.type == "PermissionError"


def test_many_threads_fork_one_sandbox(runtime):
    def ask(number):
        with parent.fork(symbols={"n": number}) as fork:
            return value(fork, "rows.append(n)\nopen('f', 'a').write(str(n))\nrows, open('f').read()")

    with runtime.open({"rows": [0]}) as parent, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(40))) == [([0, n], str(n)) for n in range(40)]


@pytest.mark.parametrize(
    ("code", "undo", "reason"),
    [
        (
            "import threading\nstop = threading.Event()\n(t := threading.Thread(target=stop.wait)).start()",
            "stop.set(); t.join()",
            "thread that the code started",
        ),
        ("import os\nends = os.pipe()", "for end in ends: os.close(end)", "a pipe"),
        ("import tempfile\nf = tempfile.TemporaryFile()", "f.close()", "unnamed file"),
        ("import sqlite3\ndb = sqlite3.connect('a.db'); db.execute('create table t(a)')", "db.close()", "a.db"),
        ("import numpy\nm = numpy.memmap('m', mode='w+', shape=9)", "del m", "mapped a file"),
        ("import signal\nsignal.alarm(500)", "signal.alarm(0)", "timer"),
    ],
    ids=["thread", "pipe", "unnamed file", "database", "mapping", "timer"],
)
def test_what_cannot_be_copied_is_refused_and_the_parent_goes_on(runtime, code, undo, reason):
    with runtime.open() as parent:
        value(parent, code + "\nNone")
        with pytest.raises(ForkUnsafe, match=reason):
            parent.fork()
        value(parent, undo)
        with parent.fork() as fork:
            assert value(fork, "1") == 1


def test_a_librarys_own_thread_is_refused_and_leaves_no_process(landlock):
    code = "import ctypes\nc = ctypes.CDLL(None)\nc.pthread_create(ctypes.byref(ctypes.c_long()), None, c.pause, None)"
    with landlock.open() as parent:
        pid, _, _ = value(parent, f"{code}\n{WHERE}")
        with pytest.raises(ForkUnsafe, match="has threads running"):
            parent.fork()
        wait_until(lambda: not psutil.Process(pid).children())
        assert value(parent, "1") == 1


def test_an_ended_a_busy_and_an_unconfined_sandbox_are_refused(landlock):
    with landlock.open() as sandbox:
        sandbox.start("1")
        with pytest.raises(ConfigurationError, match="still running"):
            sandbox.fork()
    with pytest.raises(ForkUnsafe, match="has ended"):
        sandbox.fork()
    with started("unconfined") as runtime, runtime.open({"x": 1}) as sandbox:
        with pytest.raises(ForkUnsafe, match="does not confine"):
            sandbox.fork()
        assert value(sandbox, "x") == 1


def test_where_the_one_listener_is_taken_sandboxes_work_and_forks_are_refused(landlock):
    script = """
import ctypes, os, struct
from codeagent.core.errors import ForkUnsafe
from codeagent.sandbox import LandlockRuntime
from codeagent_guest.linux import kernel
kernel.forbid_new_privileges()
allow_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
seccomp = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
kernel.call("syscall", seccomp, 1, 8, struct.pack("HP", 1, ctypes.addressof(allow_all)))
with LandlockRuntime() as runtime, runtime.open() as sandbox:
    try:
        sandbox.fork()
    except ForkUnsafe as error:
        print(error)
    print(sandbox.run("import os; os.kill(os.getpid(), 0)").error, sandbox.run("os.fork()").error.type)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.endswith("have a supervisor.\nNone PermissionError\n")


def test_forks_that_run_side_by_side_nest_as_deep_as_landlock_allows(landlock):
    with ExitStack() as stack, pytest.raises(ForkUnsafe, match="16 layers"):
        sandbox = stack.enter_context(landlock.open({"depth": 0}))
        for depth in range(1, 17):
            sandbox = stack.enter_context(sandbox.fork())
            assert value(sandbox, "depth += 1; depth") == depth
    assert depth == 16


ANALYSIS = """
import numpy as np, pandas as pd, matplotlib.pyplot as plt, pyarrow.csv
from sklearn.cluster import KMeans
def work():
    df.to_csv('a.csv'); df.to_parquet('a.parquet')
    rows = len(pd.read_csv('a.csv', engine='pyarrow')) + len(pd.read_parquet('a.parquet'))
    square = np.ones((400, 400))
    return rows + pyarrow.csv.read_csv('a.csv').num_rows, (square @ square)[0, 0], len(KMeans(2).fit(df).labels_)
plt.plot([1, 2]); plt.title('chart'); plt.savefig('chart.png')
work()
"""


def test_ordinary_analysis_stays_forkable(runtime):
    with runtime.open({"df": pd.DataFrame({"a": range(2000), "b": 1.5})}) as parent:
        expected = value(parent, ANALYSIS)
        with parent.fork() as fork:
            assert ((done := fork.run("1")).error, done.artifacts) == (None, ())
            assert value(fork, "work()") == expected
            with fork.fork() as second:
                assert value(second, "plt.title('other'); plt.savefig('b.png'); work()") == expected
        assert value(parent, "work()") == expected


def test_a_fork_can_import_scikit_learn(landlock):
    with landlock.open() as parent, parent.fork() as fork:
        assert value(fork, "import numpy, threadpoolctl\nlen(threadpoolctl.threadpool_info())") >= 1


_ACTIONS = st.tuples(st.sampled_from(["fork", "fork", "write", "write", "delete", "close"]), st.integers(0, 99))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(actions=st.lists(_ACTIONS, min_size=8, max_size=20))
def test_every_fork_follows_its_own_history(runtime, actions):
    read = "log, {name: open(name).read() for name in os.listdir() if name[0] != '.'}"
    with ExitStack() as stack:
        alive = [(stack.enter_context(runtime.open()), [], {})]
        value(alive[0][0], "import os\nlog = []")
        for action, number in actions:
            sandbox, log, files = alive[number % len(alive)]
            name = f"file{number % 3}"
            if action == "fork":
                alive.append((stack.enter_context(sandbox.fork()), log.copy(), files.copy()))
            elif action == "write":
                value(sandbox, f"log.append({number})\nopen('{name}', 'a').write('{number},')")
                log.append(number)
                files[name] = f"{files.get(name, '')}{number},"
            elif action == "delete" and files:
                value(sandbox, f"os.unlink('{files.popitem()[0]}')")
            elif action == "close" and len(alive) > 1:
                alive.pop(number % len(alive))[0].close()
        for sandbox, log, files in alive:
            assert value(sandbox, read) == (log, files)


def test_a_thousand_forks_leak_nothing(landlock):
    live = landlock.open()
    _, template_pid, folder = value(live, f"open('f', 'w').write('x')\n{WHERE}")
    host, template, root = psutil.Process(), psutil.Process(template_pid), Path(folder).parent

    def held():
        gc.collect()
        return len(template.children(recursive=True)), host.num_fds(), template.num_fds(), len(list(root.rglob("*")))

    def churn(live, rounds):
        for _ in range(rounds):
            with live.fork() as snapshot, snapshot.fork() as sibling:
                value(sibling, "1")
                live = roll_back(live, snapshot)
            assert value(live, "open('f').read()") == "x"
        return live

    live = churn(live, 20)
    before = held()
    live = churn(live, 334)
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    live.close()
    wait_until(lambda: len(template.children(recursive=True)) == 3 and not list(root.glob("f*")))


def test_nothing_can_be_kept_in_the_folder_for_forks():
    with started("landlock", SandboxLimits(disk_mb=1, seconds=20)) as runtime:
        with runtime.open() as sandbox:
            pid, _, _ = value(sandbox, WHERE)
            fill = f"for n in range(3): open(f'../nest-{pid}/{{n}}', 'wb').write(bytes(2**19))\nwhile True: pass"
            assert sandbox.run(fill).error.code == ErrorCode.SANDBOX_LIMIT_EXCEEDED
        with runtime.open() as parent, parent.fork() as fork:
            stray = Path(value(fork, WHERE)[2]).with_name("stray")
            value(parent, f"open('{stray}', 'w').write('x')")
            wait_until(lambda: not stray.exists())


def test_a_fork_that_hides_is_killed_with_its_parent_and_no_other():
    hide = "import os, time\nos.register_at_fork(after_in_child=lambda: time.sleep(999))"
    with started("landlock", SandboxLimits(seconds=1)) as runtime, runtime.open() as base, base.fork() as parent:
        pid, base_pid, _ = value(parent, f"{hide}\n{WHERE}")
        with ThreadPoolExecutor(1) as pool:
            forking = pool.submit(parent.fork)
            wait_until(psutil.Process(pid).children)
            (hidden,) = psutil.Process(pid).children()
            with pytest.raises(ForkUnsafe, match="did not check in"):
                forking.result()
        wait_until(lambda: not psutil.pid_exists(hidden.pid) and not psutil.pid_exists(pid))
        assert value(base, WHERE)[0] == base_pid


@pytest.mark.parametrize("victim", ["host", "template"])
def test_forks_end_with_their_host_or_template(landlock, victim):
    script = f"""
from codeagent.sandbox import default_runtime
with default_runtime().open() as parent:
    template = parent.run({WHERE!r}).value[1]
    fork = parent.fork()
print(template, *fork.run({WHERE!r}).value, flush=True)
fork.run("while True: pass")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as host:
        template_pid, pid, _, folder = host.stdout.readline().decode().split()
        os.kill(host.pid if victim == "host" else int(template_pid), signal.SIGKILL)
        wait_until(lambda: has_ended(int(pid)))
    wait_until(lambda: not Path(folder).parent.exists())


def test_closing_the_runtime_ends_its_forks(landlock):
    fork = landlock.open().fork()
    pid, _, folder = value(fork, WHERE)
    landlock.close()
    assert has_ended(pid) and not os.path.exists(folder) and "was closed" in fork.run("1").error.message


def test_a_fingerprint_of_an_idle_fork_is_its_parents_and_leaves_it_the_folder(runtime):
    with runtime.open() as parent:
        _, _, folder = value(parent, f"import os\nos.mkdir('d'); open('d/a', 'w').write('x')\nx = os.getcwd()\n{WHERE}")
        with parent.fork() as fork:
            assert fork.fingerprint() == parent.fingerprint()
            parent.close()
            assert value(fork, WHERE)[2] == folder
