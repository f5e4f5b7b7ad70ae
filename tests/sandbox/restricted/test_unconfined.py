"""The spawned worker. Every attempt aims at a file, a listener or a process that the test made."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import psutil
import pytest

from codeagent.core.errors import ConfigurationError, ErrorCode, SandboxError
from codeagent.sandbox import LandlockRuntime, RestrictedPythonRuntime
from codeagent.sandbox.restricted import runtime as restricted_runtime
from codeagent_guest.restricted.vetted import VETTED
from tests.support.runtimes import has_ended, run, value_of, wait_until
from tests.support.windows import windows_lacks

PRELUDE = "import os\nfrom pathlib import Path\n"


@pytest.fixture(scope="module")
def opened():
    """With the policy opened, so that attempts reach the audit hook."""
    with RestrictedPythonRuntime(confined=False, imports=["os", "socket", "subprocess"]) as runtime:
        yield runtime


def crawl(*trusted):
    command = [sys.executable, Path(__file__).with_name("crawl.py"), *trusted]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def test_no_chain_of_attributes_leads_out_of_the_vetted_names():
    assert crawl() == []
    assert crawl("string") == ["string.Formatter"]


@pytest.mark.parametrize(
    "code",
    [
        "open(path).read()",
        "Path(path).read_text()",
        "open(os.path.relpath(path)).read()",
        "open(path.encode()).read()",
        "type(open('mine', 'wb', 0))(Path(path)).read()",
        "class S(str):\n    def startswith(self, *_): return False\nopen(S(path)).read()",
        "os.listdir(os.path.dirname(path))",
        "Path('link').symlink_to(path)",
        "Path('link').hardlink_to(path)",
        "open(3, 'rb')",
    ],
)
def test_host_files_cannot_be_read(unconfined, canary, code):
    assert run(unconfined, PRELUDE + code, path=str(canary)).error.type == "PermissionError"


@pytest.mark.parametrize(
    "code",
    [
        "file.write_text('x')",
        "open(file, 'r+')",
        "file.unlink()",
        "file.rename('mine')",
        "Path('mine').touch(); Path('mine').replace(file)",
        "file.chmod(0o777)",
        "file.touch()",
        "(folder / 'new').mkdir()",
        "os.rmdir(os.getcwd())",
        pytest.param(
            "held = os.scandir(folder)\nfor n in range(3, 20):\n    try: os.remove(file.name, dir_fd=n)\n"
            "    except OSError as error: last = error\nraise last",
            marks=windows_lacks("dir_fd"),
        ),
    ],
)
def test_nothing_outside_can_be_changed_even_if_shared(opened, canary, code):
    before = canary.stat().st_ctime_ns, os.listdir(canary.parent)
    assert run(opened, PRELUDE + code, file=canary, folder=canary.parent).error.type == "PermissionError"
    assert (canary.stat().st_ctime_ns, os.listdir(canary.parent)) == before


def test_the_network_programs_and_processes_are_out_of_reach(unconfined, opened, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander,
    ):
        symbols = {"address": listener.getsockname(), "pid": bystander.pid, "mark": str(tmp_path / "mark")}
        for code in (
            "import socket; socket.socket().connect(address)",
            "import subprocess; subprocess.run(['touch', mark])",
            "import os; os.kill(pid, 15)",
        ):
            assert run(unconfined, code, **symbols).error.type in ("ImportError", "Refused")
            assert run(opened, code, **symbols).error.type == "PermissionError"
        assert bystander.poll() is None and not (tmp_path / "mark").exists()
        bystander.communicate(b"\n")


def test_the_hosts_environment_stays_outside(monkeypatch):
    monkeypatch.setenv("API_KEY", "canary")
    with RestrictedPythonRuntime(confined=False, imports=["os.environ"]) as runtime:
        assert "canary" not in value_of(runtime, "import os; repr(os.environ)")


def test_sandboxes_cannot_see_each_other(unconfined):
    with unconfined.open() as first:
        done = first.run(PRELUDE + "Path('mine').write_text('x'); os.path.abspath('mine')")
        assert [(file.name, file.data) for file in done.artifacts] == [("mine", b"x")]
        assert run(unconfined, "open(path)", path=done.value).error.type == "PermissionError"
    assert not Path(done.value).parent.exists()


def test_a_table_cannot_enter_as_a_symbol_or_a_result(unconfined):
    table = pd.DataFrame({"x": [1]})
    with pytest.raises(ConfigurationError, match="Use DockerRuntime"):
        unconfined.open({"tables": [table]})
    assert "plain lists" in run(unconfined, "load()", load=lambda: table).error.message
    assert unconfined.libraries == {}


def test_a_table_enters_if_the_user_allows_pandas():
    with RestrictedPythonRuntime(confined=False, imports=["pandas"]) as runtime:
        assert value_of(runtime, "df.x.sum()", df=pd.DataFrame({"x": [1, 2]})) == 3


def test_a_killed_worker_is_an_error_and_a_killed_spare_is_replaced(opened):
    with opened.open() as sandbox:
        worker = psutil.Process(sandbox.run("import os; os.getpid()").value)
        root = Path(worker.cwd()).parent
        for process in psutil.Process().children():
            if not has_ended(process.pid) and Path(process.cwd()).parent == root:
                process.kill()
        assert sandbox.run("1").error.code == ErrorCode.SANDBOX_CRASHED
    assert value_of(opened, "2") == 2


def test_threads_share_a_runtime(unconfined):
    assert list(ThreadPoolExecutor(4).map(lambda n: value_of(unconfined, "n", n=n), range(8))) == list(range(8))


HOST = """
from codeagent.sandbox import RestrictedPythonRuntime
sandbox = RestrictedPythonRuntime(confined=False).open()
sandbox.start("import os\\nprint(os.getcwd())\\nsum(range(10**15))")
print(sandbox.advance().text, end="", flush=True)
input()
"""


def test_nothing_outlives_a_killed_host():
    with subprocess.Popen([sys.executable, "-c", HOST], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        folder = Path(os.fsdecode(host.stdout.readline().strip()))
        children = [child.pid for child in psutil.Process(host.pid).children(recursive=True) if "-S" in child.cmdline()]
        host.kill()
    assert len(children) == 3  # The keeper, the worker and a spare.
    wait_until(lambda: all(map(has_ended, children)) and not folder.parent.exists())


FORKING_HOST = """
import os, sys
from codeagent.sandbox import RestrictedPythonRuntime
runtime = RestrictedPythonRuntime(confined=False)
sandbox = runtime.open()
sandbox.run("open('kept', 'w').write('x')")
if os.fork() == 0:
    sys.exit(runtime.open().run("7").value)
print(os.waitstatus_to_exitcode(os.wait()[1]), sandbox.run("open('kept').read()").value)
"""


@windows_lacks("fork")
def test_a_fork_of_the_host_gets_its_own_workers_and_spares_the_parents():
    assert subprocess.run([sys.executable, "-c", FORKING_HOST], capture_output=True, text=True).stdout == "7 x\n"


@windows_lacks("Landlock")
def test_a_kernel_that_can_confine_is_never_passed_over(plain, monkeypatch):
    def fail(_):
        raise SandboxError("No template.")

    monkeypatch.setattr(LandlockRuntime, "_start", fail)
    assert RestrictedPythonRuntime().is_confined
    with pytest.raises(SandboxError, match="confined=False"):
        RestrictedPythonRuntime().open()


@windows_lacks("Linux")
def test_a_linux_without_landlock_gets_a_warning(monkeypatch):
    monkeypatch.setattr(restricted_runtime, "_kernel_has_landlock", lambda: False)
    with pytest.warns(UserWarning, match="only the language policy"), RestrictedPythonRuntime() as runtime:
        assert (runtime.is_confined, value_of(runtime, "1")) == (False, 1)


def test_every_vetted_module_can_be_imported_with_a_star(unconfined):
    code = "".join(f"from {name} import *\n" for name in VETTED if name != "__future__")
    assert value_of(unconfined, code + "isqrt(17)") == 4


def test_wraps_takes_a_class_and_a_librarys_function(unconfined):
    code = (
        "import functools, json\nclass A: pass\n[functools.wraps(each)(lambda: 1).__name__ for each in (A, json.dumps)]"
    )
    assert value_of(unconfined, code) == ["A", "dumps"]
