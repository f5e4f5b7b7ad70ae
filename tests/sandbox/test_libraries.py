import errno
import random
import socket
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal, assert_series_equal

from codeagent.core.errors import ConfigurationError, ErrorCode
from codeagent.sandbox import LandlockRuntime, RestrictedPythonRuntime, SandboxLimits, libraries
from codeagent.sandbox.values import Malformed, NotData, TooLarge, dumps, loads
from codeagent_guest import advice
from codeagent_guest.wire.types import PREFIX, VERSION
from tests.support.runtimes import run, value_of
from tests.support.windows import windows_lacks

COLUMNS = {
    "int": pl.Series([2**53 + 1, None, -1]),
    "small": pl.Series([1, 2, 255], dtype=pl.UInt8),
    "wide": pl.Series([2**100, None, 0], dtype=pl.Int128),
    "float": pl.Series([float("nan"), None, 0.5], dtype=pl.Float32),
    "bool": pl.Series([True, None, False]),
    "text": pl.Series(["é", None, ""]),
    "bytes": pl.Series([b"\xff", None, b""]),
    "null": pl.Series([None] * 3),
    "date": pl.Series([date(1, 1, 1), None, date(2024, 2, 29)]),
    "time": pl.Series([time(1, 2, 3, 4), None, time()]),
    "moment": pl.Series([1, None, 10**18 + 1]).cast(pl.Datetime("ns", "Europe/Oslo")),
    "span": pl.Series([timedelta(1), None, timedelta(0)]),
    "decimal": pl.Series([Decimal("1.10"), None, Decimal("-0.01")], dtype=pl.Decimal(10, 2)),
    "category": pl.Series(["b", None, "a"], dtype=pl.Categorical),
    "enum": pl.Series(["b", None, "a"], dtype=pl.Enum(["z", "b", "a"])),
    "list": pl.Series([[datetime(2020, 1, 1, tzinfo=UTC), None], None, []]),
    "array": pl.Series([[1, 2], None, [3, None]], dtype=pl.Array(pl.Int16, 2)),
    "struct": pl.Series([{"a": 1, "b": [date(2020, 1, 1)]}, None, {"a": None, "b": None}]),
}
EVERY_TYPE = pl.DataFrame(COLUMNS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    table = pl.DataFrame({"k": [n % 7 for n in range(20_000)], "n": range(20_000)})
    for number in range(40):
        table.write_parquet(folder / f"{number}.parquet")
        table.write_csv(folder / f"{number}.csv")
    return folder


TOTAL = sum(range(20_000))
SCANS = """
import polars as pl
def total(scan, engine): return scan.group_by("k").agg(pl.col("n").sum()).collect(engine=engine)["n"].sum()
scans = pl.scan_csv(files / "*.csv"), pl.scan_parquet(files / "*.parquet")
scans[1].sink_parquet("all.parquet")
totals = [total(scan, engine) for scan in scans for engine in ("in-memory", "streaming")]
"""


def test_duckdb_queries_frames_and_files(runtime, files):
    code = """
import duckdb
with duckdb.connect("own.db") as db:
    db.execute(f"create table t as from '{files}/0.csv'")
    stored = db.execute("select sum(n) from t").fetchall()
queries = ["select sum(n) from df", "select sum(n) from other", f"select sum(n) from '{files}/*.parquet'"]
[stored, *(duckdb.sql(query).fetchall() for query in queries)], duckdb.sql("from df").df(), duckdb.sql("from df").pl()
"""
    df, other = pd.DataFrame({"n": [1, 2]}), pl.DataFrame({"n": [3, 4]})
    sums, as_pandas, as_polars = value_of(runtime, code, df=df, other=other, files=files)
    assert sums == [[(TOTAL,)], [(3,)], [(7,)], [(40 * TOTAL,)]]
    assert as_pandas.equals(df) and as_polars["n"].to_list() == [1, 2]


def test_duckdb_spills_what_does_not_fit_and_leaves_no_artifact(limited):
    code = """
import duckdb
duckdb.execute("create table t as select range as n, hash(range) as h from range(25000000)")
duckdb.execute("select count(*), (select count(*) > 0 from duckdb_temporary_files()) from t").fetchall()
"""
    done = run(limited(memory_mb=512), code)
    assert (done.error, done.value, done.artifacts) == (None, [(25_000_000, True)], ())


def test_polars_scans(runtime, files):
    assert value_of(runtime, f"{SCANS}totals", files=files) == [40 * TOTAL] * 4


@pytest.mark.parametrize(("cores", "threads", "pool"), [(1, 64, 1), (256, 64, 8), (256, 39, 4)])
def test_all_libraries_fit_the_limits_on_any_machine(monkeypatch, files, cores, threads, pool):
    monkeypatch.setattr(libraries, "usable_cores", lambda: cores)
    code = f"""{SCANS}
import duckdb, time, pandas as pd
pd.read_parquet("all.parquet")
used = duckdb.sql("select current_setting('threads'), count(*) from 'all.parquet'").fetchall()[0][0]
time.sleep(0.1)
used, pl.thread_pool_size()
"""
    with LandlockRuntime(limits=SandboxLimits(threads=threads)) as runtime:
        assert value_of(runtime, code, files=files) == (pool, pool)


def test_numeric_libraries_use_the_cores_only_when_they_work(monkeypatch):
    monkeypatch.setattr(libraries, "usable_cores", lambda: 2)
    count = "os.stat('/proc/self/task').st_nlink - 2"
    work = "a = np.ones((500, 500)); (a @ a)[0, 0], len(KMeans(2).fit(np.eye(600)).cluster_centers_)"
    with LandlockRuntime() as runtime, runtime.open() as sandbox:
        assert sandbox.run(f"import os, numpy as np\n{count}").value == 1
        sandbox.run("from sklearn.cluster import KMeans")
        *results, threads = sandbox.run(f"{work}, {count}").value
        assert results == [500, 2] and threads > 1
        with sandbox.fork() as other:
            assert other.run(work).value == (500, 2)
            other.fork().close()


@pytest.mark.parametrize("table", [EVERY_TYPE, EVERY_TYPE[1:], EVERY_TYPE[:0], pl.DataFrame()], ids=len)
def test_polars_tables_cross_unchanged(runtime, table):
    def echo(frame: pl.DataFrame, column: pl.Series) -> list:
        return [frame, column]

    column = COLUMNS["moment"].alias("at")
    frame, series = value_of(runtime, "echo(table, column)", table=table, column=column, echo=echo)
    assert_frame_equal(frame, table)
    assert_series_equal(series, column)


def test_what_polars_holds_beyond_data_is_refused():
    with pytest.raises(NotData, match="Object"):
        dumps(pl.Series([object()]))
    with RestrictedPythonRuntime(confined=False) as runtime, pytest.raises(ConfigurationError, match="polars"):
        runtime.open({"table": pl.DataFrame({"a": ["x"]})})


def test_damaged_polars_tables_give_a_value_or_malformed():
    chance, whole = random.Random(1), dumps(EVERY_TYPE)
    refused = 0
    for _ in range(400):
        data = bytearray(whole)
        data[chance.randrange(len(data))] = chance.choice(b'0129-"aZ[n')
        try:
            assert isinstance(loads(data), pl.DataFrame | dict)
        except Malformed:
            refused += 1
    assert 100 < refused < 400
    text = b'{"$":["pl.series","",["List",["Array",["Int64"],1000000000]],[[null]],null]}'
    with pytest.raises(TooLarge):
        loads(PREFIX.pack(VERSION, len(text)) + text)


@pytest.mark.parametrize("pool", ["pool import ThreadPool as Pool", "dummy import Pool"])
def test_thread_pools_work(runtime, pool):
    code = f"from multiprocessing.{pool}\nwith Pool() as pool: doubled = pool.map(double, [1, 2])\ndoubled"
    assert value_of(runtime, code, double=lambda n: 2 * n) == [2, 4]


@pytest.mark.parametrize(
    "code",
    [
        "import subprocess; subprocess.run(['true'])",
        "import os; os.system('true')",
        "import os; os.popen('true')",
        pytest.param("import os; os.fork() or os._exit(0)", marks=windows_lacks("fork")),
        "import multiprocessing; multiprocessing.Pool(1)",
        "from multiprocessing import Process; Process(target=abs).start()",
        "from concurrent.futures import ProcessPoolExecutor as Pool; Pool(1).submit(abs, 1)",
    ],
)
def test_every_runtime_says_what_to_write_in_place_of_a_process(runtime, runtime_name, code):
    error = run(runtime, code).error
    is_not_importable = runtime_name == "unconfined" and "concurrent" in code
    assert ("Use only these" if is_not_importable else advice.PROCESSES) in error.message


def test_every_runtime_says_that_there_is_no_network_and_no_pip(runtime):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    for code in (
        f"import socket; socket.create_connection(('127.0.0.1', {port}))",
        f"import urllib.request; urllib.request.urlopen('http://127.0.0.1:{port}')",
    ):
        assert advice.NETWORK in run(runtime, code).error.traceback
    assert advice.INSTALLING in run(runtime, "import pip").error.traceback


def test_every_runtime_gives_no_advice_on_other_errors(runtime, tmp_path):
    (canary := tmp_path / "canary").touch()
    for code in (f"open({str(canary)!r})", "raise PermissionError('no')", "import no_such_module"):
        assert not any(text in run(runtime, code).error.traceback for text in advice.ALL)


@pytest.mark.parametrize("end", ["", "; del file"])
@windows_lacks("a limit on a file's size")
def test_every_runtime_fails_a_file_that_cannot_be_flushed(limited, end):
    with limited(disk_mb=1).open() as sandbox:
        done = sandbox.run(f"file = open('a', 'wb'); file.seek(2**20 - 9); file.write(b'x' * 10){end}")
        assert (done.error.code, done.artifacts) == (ErrorCode.SANDBOX_LIMIT_EXCEEDED, ())


@pytest.mark.parametrize("end", ["", "; del file"])
def test_a_file_left_open_on_a_full_disk_is_an_error(tmp_path, monkeypatch, end):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], check=False).returncode:
        pytest.skip("needs the right to mount")
    fill = "import os, tempfile\nfd, name = tempfile.mkstemp()\nos.write(fd, bytes(2**21))\n"
    try:
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        with LandlockRuntime() as runtime, runtime.open() as sandbox:
            done = sandbox.run(f"{fill}file = open('a.txt', 'w'); file.write('lost'){end}")
            assert (done.error.code, done.artifacts) == (ErrorCode.SANDBOX_LIMIT_EXCEEDED, ())
            assert "a.txt" in done.error.message
            done = sandbox.run("os.ftruncate(fd, 0); open('a.txt', 'w').write('kept')")
            assert [each.data for each in done.artifacts] == [b"kept"]
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_quick_ways_to_copy_fail_as_path_copy_expects(runtime):
    code = """
import fcntl, os
from pathlib import Path
Path("a").write_text("text")
numbers = []
with open("a") as a, open("b", "w") as b:
    a, b = a.fileno(), b.fileno()
    attempts = [lambda: fcntl.ioctl(b, 0x40049409, a), lambda: os.copy_file_range(a, b, 4)]
    for attempt in attempts[: 1 + hasattr(os, "copy_file_range")]:
        try: attempt()
        except OSError as error: numbers.append(error.errno)
numbers, Path("a").copy("b").read_text() if hasattr(Path, "copy") else "text", hasattr(os, "copy_file_range")
"""
    numbers, text, copies_ranges = value_of(runtime, code)  # conda's Python is built without that call.
    assert (numbers, text) == ([errno.EOPNOTSUPP, errno.EXDEV][: 1 + copies_ranges], "text")


@windows_lacks("ioctl")
def test_unconfined_code_is_refused_an_ioctl_as_path_copy_expects():
    with RestrictedPythonRuntime(confined=False, imports=["fcntl"]) as runtime:
        error = run(runtime, "import fcntl; fcntl.ioctl(open('a', 'w'), 0x40049409, 0)").error
    assert (error.type, error.message.split("]")[0]) == ("PermissionError", f"[Errno {errno.EOPNOTSUPP}")


ON_THE_FIRST_LANDLOCK = """
import errno, os, posix, sys
from pathlib import Path
from codeagent_guest.linux import fallbacks, kernel
call = kernel.call
kernel.call = lambda *arguments: 1 if arguments == ("syscall", 444, None, 0, 1) else call(*arguments)
rules = kernel.LandlockRuleset()
for path in filter(os.path.exists, [*sys.path, shared := sys.argv[1]]): rules.allow(path, kernel.READ)
rules.allow(os.getcwd(), kernel.WRITE)
kernel.forbid_new_privileges()
rules.enforce()
fallbacks.install()
def failure(move, *paths):
    try: move(*paths)
    except OSError as error: return error.errno
os.makedirs("a/inner"), os.makedirs("b/full/x")
Path("a/f").write_text("new"), Path("b/f").write_text("old"), Path("a/inner/g").write_text("g")
assert failure(posix.replace, "a/f", "b/f") == errno.EXDEV
assert failure(os.replace, "a/inner", "b/full") == errno.ENOTEMPTY
assert failure(os.replace, shared, "b/taken") and failure(os.replace, "a/f", shared)
os.replace("a/f", "b/f"), Path("a/inner").rename("b/inner")
"""


def test_files_move_between_folders_on_the_first_landlock(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (canary := tmp_path / "canary").write_text("kept")
    subprocess.run([sys.executable, "-c", ON_THE_FIRST_LANDLOCK, canary], cwd=folder, check=True)
    files = {path.relative_to(tmp_path).as_posix(): path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"canary": "kept", "folder/b/f": "new", "folder/b/inner/g": "g"}
