"""What is particular to LandlockRuntime: templates, forks, users and cleaning up."""

import asyncio
import gc
import multiprocessing
import os
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import tempfile
import threading
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from codeagent.core.errors import ErrorCode, SandboxError
from codeagent.sandbox import LandlockRuntime, SandboxLimits, default_runtime
from tests.support.runtimes import has_ended, run, started, value_of, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

CHECKOUT = Path(__file__).resolve().parents[2]
WHERE = "import os\nos.getpid(), os.getppid(), os.getcwd()"
NOBODY = 65534
SPARES = 3


@pytest.fixture
def landlock():
    with started("landlock") as runtime:
        yield runtime


def copy_packages(folder):
    for package in (CHECKOUT / "codeagent", CHECKOUT / "runtimes" / "codeagent_guest"):
        shutil.copytree(package, folder / package.name)


def test_a_thousand_sandboxes_in_turn_leak_nothing(landlock):
    _, template_pid, folder = value_of(landlock, WHERE)
    host, template, root = psutil.Process(), psutil.Process(template_pid), Path(folder).parent

    def churn(count):
        for n in range(count):
            assert value_of(landlock, "open('f', 'w').write('x'); n", n=n, padding="x" * 50_000) == n
        wait_until(lambda: len(template.children()) == SPARES and len(list(root.glob("[0-9]*"))) == SPARES)
        gc.collect()
        return host.num_fds() + template.num_fds(), host.memory_info().rss + template.memory_info().rss

    (descriptors, memory), (later_descriptors, later_memory) = churn(50), churn(1000)
    assert later_descriptors <= descriptors and later_memory - memory < 5 * 2**20
    spares = [child.pid for child in template.children()]
    landlock.close()
    assert not root.exists() and not any(map(psutil.pid_exists, [template_pid, *spares]))


def test_fifty_at_once_wait_without_a_thread_each(landlock):
    async def main():
        everyone, threads = asyncio.Barrier(50), []

        async def meet():
            await everyone.wait()
            threads.append(threading.active_count())

        async def one(n):
            async with await landlock.open_async({"meet": meet, "n": n}) as sandbox:
                return (await sandbox.run_async("import os, time\nmeet(); time.sleep(0.1); n, os.getpid()")).value

        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        return await asyncio.gather(*map(one, range(50))), max(threads)

    threads_before, descriptors = threading.active_count(), psutil.Process().num_fds()
    results, threads = asyncio.run(main())
    assert [n for n, _ in results] == list(range(50)) and threads - threads_before <= 3
    wait_until(lambda: not any(psutil.pid_exists(pid) for _, pid in results))
    assert psutil.Process().num_fds() <= descriptors


def test_many_threads_share_one_runtime_from_its_first_use():
    started("landlock").close()
    with LandlockRuntime() as runtime, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda n: value_of(runtime, "n", n=n), range(100))) == list(range(100))


def test_a_dropped_sandbox_is_killed_and_its_deep_folder_removed(landlock):
    sandbox = landlock.open()
    pid, _, folder = sandbox.run(WHERE).value
    sandbox.run("for _ in range(1500): os.mkdir('d'); os.chdir('d')")
    del sandbox
    wait_until(lambda: has_ended(pid) and not os.path.exists(folder))


def test_a_dead_template_takes_its_workers_along_and_is_replaced(landlock):
    with landlock.open() as sandbox:
        pid, template_pid, folder = sandbox.run(WHERE).value
        os.kill(template_pid, signal.SIGKILL)
        wait_until(lambda: has_ended(pid))
        assert sandbox.run("1").error.code == ErrorCode.SANDBOX_CRASHED
    assert value_of(landlock, WHERE)[1] != template_pid
    assert not Path(folder).parent.exists()


def test_dead_spares_and_a_swept_temporary_folder_are_survived(landlock):
    pid, template_pid, folder = value_of(landlock, WHERE)
    template = psutil.Process(template_pid)
    wait_until(lambda: not psutil.pid_exists(pid) and len(template.children()) == SPARES)
    for spare in template.children():
        spare.kill()
        wait_until(lambda spare=spare: has_ended(spare.pid))
    assert value_of(landlock, "1") == 1
    wait_until(lambda: shutil.rmtree(Path(folder).parent, ignore_errors=True) or not Path(folder).parent.exists())
    assert [run(landlock, "open('f', 'w').write('x')").value for _ in range(4)] == [1] * 4


def test_a_crash_names_its_signal(landlock):
    assert "signal 11" in run(landlock, "import ctypes; ctypes.string_at(0)").error.message


def test_a_file_kept_only_by_a_mapping_counts_against_the_disk():
    code = """
import ctypes, os, time
with open("f", "w+b") as file:
    file.write(bytes(2**20))
    ctypes.CDLL(None).mmap(None, ctypes.c_long(4096), 1, 1, file.fileno(), ctypes.c_long(0))
os.unlink("f")
while True: pass
"""
    with started("landlock", SandboxLimits(seconds=20)) as runtime:
        assert run(runtime, code).error.code == ErrorCode.SANDBOX_LIMIT_EXCEEDED


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_host_gets_its_own_template_and_leaves_its_parents_alone():
    with started("landlock", SandboxLimits(seconds=1)) as runtime, runtime.open({"x": 5}) as inherited:
        template_pid = inherited.run(WHERE).value[1]

        def in_child():
            assert "forked" in inherited.run("x").error.message
            assert value_of(runtime, WHERE)[1] != template_pid
            assert run(runtime, "while True: pass").error.code == ErrorCode.SANDBOX_TIMEOUT
            runtime.close()

        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join(60)
        assert (child.exitcode, inherited.run("x").value, value_of(runtime, WHERE)[1]) == (0, 5, template_pid)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_everything_goes_when_the_host_is_stopped(landlock, ending):
    script = f"""
import signal, threading
from codeagent.sandbox import default_runtime
signal.signal(signal.SIGINT, signal.default_int_handler)
starter = threading.Thread(target=default_runtime)
starter.start(), starter.join()
sandbox = default_runtime().open()
print(*sandbox.run({WHERE!r}).value, flush=True)
sandbox.run("while True: pass")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as host:
        pid, template_pid, folder = host.stdout.readline().decode().split()
        host.send_signal(ending)
    wait_until(lambda: has_ended(int(pid)) and has_ended(int(template_pid)) and not Path(folder).parent.exists())


def test_warming_up_starts_the_one_template_that_is_needed(landlock):
    host = psutil.Process()
    others = set(host.children())
    with LandlockRuntime() as runtime:
        runtime.warm_up("pandas")
        (template,) = set(host.children()) - others
        assert value_of(runtime, "import os, gc, pandas\nos.getppid(), gc.isenabled()") == (template.pid, True)
        assert set(host.children()) - others == {template}


def test_a_library_that_fails_to_load_fails_only_the_code(landlock, tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "numpy.py").write_text("raise ValueError('built for another Python')")
    monkeypatch.syspath_prepend(packages)
    assert run(landlock, "import numpy").error.message == "built for another Python"


def test_the_default_runtime_is_shared(landlock):
    assert default_runtime() is default_runtime() and value_of(default_runtime(), "1") == 1


def test_a_template_that_fails_its_proof_refuses_to_serve(landlock, tmp_path, monkeypatch):
    readable = tmp_path / "site-packages"
    readable.mkdir()
    monkeypatch.syspath_prepend(readable)
    monkeypatch.setattr(tempfile, "tempdir", str(readable))
    (runtime := LandlockRuntime()).warm_up()
    with pytest.raises(SandboxError, match=r"could still read .*canary"):
        runtime.open()
    assert not list(readable.iterdir())


def test_a_project_stays_closed_though_it_holds_the_venv_and_the_guest(landlock, tmp_path):
    tmp_path.chmod(0o700)
    copy_packages(tmp_path)
    venv.create(tmp_path / ".venv", symlinks=True)
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    (packages / "library.py").write_text("NAME = 'library'")
    (packages / "editable.pth").write_text(
        "\n".join([str(tmp_path), *(p for p in sys.path if p.endswith("-packages"))])
    )
    (tmp_path / ".env").write_text("KEY=canary")
    script = f"""
from codeagent.sandbox import default_runtime
with default_runtime().open() as sandbox:
    print(sandbox.run("import library; library.NAME").value, sandbox.run("open('{tmp_path}/.env')").error.type)
"""
    output = subprocess.check_output([tmp_path / ".venv/bin/python", "-c", script], cwd=tmp_path, text=True)
    assert output == "library PermissionError\n"


needs_root = pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root")


@needs_root
def test_root_can_share_another_users_private_file_and_no_other(landlock, tmp_path):
    for name in ("shared", "beside"):
        (tmp_path / name).write_text(name)
        (tmp_path / name).chmod(0o600)
        os.chown(tmp_path / name, NOBODY, NOBODY)
    with landlock.open({"file": tmp_path / "shared"}) as sandbox:
        assert sandbox.run("file.read_text()").value == "shared"
        assert sandbox.run("file.with_name('beside').read_text()").error.type == "PermissionError"


def python_for_nobody(folder):
    """An interpreter that an ordinary user can run, and the path that gives it this environment's packages."""

    def is_reachable(path):
        return all(parent.stat().st_mode & 0o001 for parent in path.parents)

    python, packages = Path(sys.executable).resolve(), Path(sysconfig.get_path("purelib")).resolve()
    if not is_reachable(python):
        pytest.skip(f"an ordinary user cannot run {python}")
    if not is_reachable(packages):
        copy = os.link if packages.stat().st_dev == folder.stat().st_dev else shutil.copy
        packages = shutil.copytree(packages, folder / "site-packages", copy_function=copy)
    return python, f"{folder}{os.pathsep}{packages}"


@needs_root
def test_the_promise_holds_for_an_ordinary_user(landlock):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        copy_packages(folder)
        shutil.copytree(CHECKOUT / "tests", folder / "tests", ignore=shutil.ignore_patterns("__pycache__"))
        os.chown(folder, NOBODY, NOBODY)
        tests = ["tests/sandbox/test_confinement.py", "tests/sandbox/test_limits.py"]
        options = ["-q", "--import-mode=importlib", "--confcutdir=tests/sandbox", f"--basetemp={folder}/temporary"]
        chosen = "landlock and (test_confinement or disk or threads)"
        python, path = python_for_nobody(folder)
        environment = {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            [python, "-m", "pytest", *options, "-k", chosen, *tests],
            cwd=folder,
            env=environment,
            user=NOBODY,
            group=NOBODY,
            extra_groups=[],
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def verdict(program, architecture, number, *arguments):
    """Interpret a seccomp filter, so that the one for the other architecture is tested too."""
    data = struct.pack("<IIQ6Q", number, architecture, 0, *arguments, *[0] * (6 - len(arguments)))
    steps, at, held = list(struct.iter_unpack("HBBI", program)), 0, 0
    while True:
        operation, if_true, if_false, constant = steps[at]
        at += 1
        if operation == 0x06:
            return {0x7FFF0000: "allow", 0x80000000: "kill"}.get(constant, "deny")
        if operation in (0x20, 0x54):
            held = struct.unpack_from("<I", data, constant)[0] if operation == 0x20 else held & constant
        else:
            at += if_true if (held == constant if operation == 0x15 else held >= constant) else if_false


@pytest.mark.parametrize(
    ("machine", "read", "clone", "execve", "connect"), [("x86_64", 0, 56, 59, 42), ("aarch64", 63, 220, 221, 203)]
)
def test_the_filter_allows_its_list_and_nothing_else(machine, read, clone, execve, connect):
    from codeagent_guest.linux.seccomp import ARCHITECTURES, GUARDED, HARMLESS, build_filter

    program, (column, architecture) = build_filter(machine), ARCHITECTURES[machine]
    harmless, guarded = ({numbers[column] for numbers in table.values()} - {None} for table in (HARMLESS, GUARDED))
    numbers = {*range(600), 0x40000000 + read, 2**32 - 1} - guarded
    assert {number for number in numbers if verdict(program, architecture, number) == "allow"} == harmless
    assert read in harmless and {execve, connect}.isdisjoint(harmless | guarded)
    assert [verdict(program, architecture, clone, flags) for flags in (0x3D0F00, signal.SIGCHLD)] == ["allow", "deny"]
    assert verdict(program, 0x40000003, read) == "kill"


def test_pandas_is_loaded_ahead_for_a_host_function_that_gives_a_table(landlock):
    def orders() -> "pd.DataFrame": ...  # noqa: F821

    def count() -> int: ...

    for function, is_loaded in ((orders, True), (count, False)):
        with landlock.open({"fetch": function}) as sandbox:
            assert sandbox.run("import sys\n'pandas' in sys.modules").value is is_loaded
