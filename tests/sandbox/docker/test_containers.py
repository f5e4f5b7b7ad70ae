"""DockerRuntime's containers, shared and one each. Every attempt aims at something that the test made."""

import asyncio
import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from codeagent.core.errors import ErrorCode, ForkUnsafe, SandboxError
from codeagent.sandbox import DockerRuntime, SandboxLimits
from codeagent.sandbox.docker.container import SHARED_CAPACITY
from codeagent.sandbox.docker.engine import LABEL
from tests.support.docker_engine import NO_LANDLOCK, ROOT_IMAGE, Engine, docker_runtime
from tests.support.runtimes import run, value_of, wait_until

LIMITS = SandboxLimits(memory_mb=64, disk_mb=8, threads=8)
CONTAINER = "import os\nos.uname().nodename"  # The engine names the machine after the container.
FOREVER = "\nimport time\nwhile True: time.sleep(0.01)"


@pytest.fixture(scope="module")
def shared():
    with docker_runtime(image="slim", limits=LIMITS, cpus=1) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def alone():
    with docker_runtime(image="slim", limits=LIMITS, cpus=1, oci_runtime=NO_LANDLOCK) as runtime:
        yield runtime


@pytest.fixture(params=["shared", "alone"])
def either(request):
    return request.getfixturevalue(request.param)


def exists(client, name):
    return bool(client.api.containers(all=True, filters={"id": name}))


def test_sandboxes_share_a_container_only_where_they_are_confined(shared, alone, client):
    assert (shared.shares_containers, alone.shares_containers) == (True, False)
    assert value_of(shared, CONTAINER) == value_of(shared, CONTAINER)
    with alone.open() as sandbox:
        first = sandbox.run("open('/codeagent/mark', 'w').close()\n" + CONTAINER).value
        second, sees_mark = value_of(alone, CONTAINER + ", os.path.exists('/codeagent/mark')")
    assert first != second and not sees_mark
    wait_until(lambda: not exists(client, first) and not exists(client, second))


def test_a_container_of_ones_own_was_started_ahead(alone, client):
    value_of(alone, "1")
    wait_until(lambda: all(container._is_ready.is_set() for container in alone._pool._containers))
    ahead = {container["Id"][:12] for container in client.api.containers()}
    assert value_of(alone, CONTAINER) in ahead


def test_the_container_is_locked_down(either, client):
    with either.open() as sandbox:
        facts = client.api.inspect_container(sandbox.run(CONTAINER).value)
        relay = Path(f"/proc/{facts['State']['Pid']}")
        status = dict(line.split(":\t", 1) for line in (relay / "status").read_text().splitlines())
        mounts = {line.split()[1]: line.split()[3] for line in (relay / "mounts").read_text().splitlines()}
        interfaces = [line.split(":")[0].strip() for line in (relay / "net/dev").read_text().splitlines()[2:]]
    assert (status["Uid"].split()[0], int(status["CapBnd"], 16), status["NoNewPrivs"]) == ("65534", 0, "1")
    assert mounts["/"].startswith("ro,") and "size=" in mounts["/codeagent"] and "/dev/shm" not in mounts
    settings = facts["HostConfig"]
    assert (facts["Mounts"], settings["LogConfig"]["Type"], settings["NetworkMode"]) == ([], "none", "none")
    assert "eth0" not in interfaces and settings["NanoCpus"] == 10**9
    assert settings["Memory"] == settings["MemorySwap"] > 0 and settings["PidsLimit"] > 0


def test_the_container_alone_keeps_the_host_out_of_reach(alone, tmp_path, monkeypatch):
    (canary := tmp_path / "canary").write_text("secret")
    monkeypatch.setenv("API_KEY", "secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        symbols = {"canary": str(canary), "copy": canary, "address": listener.getsockname()}
        with alone.open(symbols) as sandbox:
            assert "secret" not in sandbox.run("import os, socket\nrepr(os.environ)").value
            assert sandbox.run("open(canary)").error.type == "FileNotFoundError"
            assert sandbox.run("socket.create_connection(address)").error.type == "ConnectionRefusedError"
            assert "Read-only" in sandbox.run("open('/tmp/new', 'w')").error.message
            assert sandbox.run("os.readlink('/proc/self/ns/pid')").value != os.readlink("/proc/self/ns/pid")
            assert sandbox.run("copy.write_text('changed')").error is None
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert canary.read_text() == "secret"


def test_a_sandbox_alone_in_its_container_has_a_fingerprint_but_no_fork(alone):
    with alone.open({"x": 1}) as sandbox:
        with pytest.raises(ForkUnsafe, match="container to itself"):
            sandbox.fork()
        assert set(sandbox.fingerprint()) == {"x"}


def test_code_alone_in_a_container_cannot_reach_the_relay(alone):
    with alone.open() as sandbox:
        for code in ("open('/proc/1/fd/1', 'wb')", "open('/proc/1/mem', 'r+b')"):
            assert sandbox.run(code).error.type == "PermissionError"
        assert sandbox.run("import os\nfor number in (2, 9, 15, 19): os.kill(1, number)\n5").value == 5
        assert sandbox.run("6").value == 6


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("bytearray(200 * 2**20)", ErrorCode.SANDBOX_OOM),
        ("for n in range(9): open(f'{n}', 'wb').write(bytes(2**20))" + FOREVER, ErrorCode.SANDBOX_LIMIT_EXCEEDED),
        ("for n in range(99): open(f'../{n}x', 'wb').write(bytes(2**22))", ErrorCode.SANDBOX_LIMIT_EXCEEDED),
    ],
    ids=["memory", "its folder", "the rest of the scratch space"],
)
def test_limits_hold_in_a_container_of_ones_own(alone, client, code, expected):
    with alone.open() as sandbox:
        container = sandbox.run(CONTAINER).value
        assert sandbox.run(code).error.code == expected
    wait_until(lambda: not exists(client, container))


def test_a_timeout_takes_the_codes_processes_along_with_its_container(client):
    with docker_runtime(image="slim", limits=SandboxLimits(seconds=1), oci_runtime=NO_LANDLOCK) as runtime:
        done = run(runtime, "import os\nprint(os.uname().nodename)\nos.fork()" + FOREVER)
        assert done.error.code == ErrorCode.SANDBOX_TIMEOUT
        wait_until(lambda: not exists(client, done.stdout.strip()))
        assert value_of(runtime, "1") == 1


def test_the_containers_caps_stop_what_the_workers_limits_miss():
    processes = """
import subprocess
started = []
try:
    while len(started) < 500: started.append(subprocess.Popen(["sleep", "99"]))
except BlockingIOError:
    pass
len(started)
"""
    hoard = """
import mmap
kept = []
for _ in range(200):
    kept.append(shared := mmap.mmap(-1, 2**22))
    shared.write(bytes(2**22))
    shared.resize(4096)
"""
    limits = SandboxLimits(memory_mb=16, disk_mb=4, threads=8)
    with docker_runtime(image="slim", limits=limits, oci_runtime=NO_LANDLOCK) as runtime:
        assert 10 < value_of(runtime, processes) < 40
        assert run(runtime, hoard).error.code == ErrorCode.SANDBOX_OOM
        assert value_of(runtime, "1") == 1


def test_a_killed_container_is_an_error_and_the_next_run_works(either, client):
    with either.open() as sandbox:
        container = sandbox.run(CONTAINER).value
        sandbox.start("print('going')" + FOREVER)
        sandbox.advance()
        client.api.kill(container)
        done = sandbox.advance()
    assert (done.error.code, done.stdout) == (ErrorCode.SANDBOX_CRASHED, "going\n")
    assert "container was killed" in done.error.message
    assert value_of(either, CONTAINER) != container


def test_a_dead_template_is_replaced(shared, client):
    container = value_of(shared, CONTAINER)
    for template in psutil.Process(client.api.inspect_container(container)["State"]["Pid"]).children():
        template.kill()
        template.wait(30)
    assert value_of(shared, CONTAINER) == container


def test_a_restarted_engine_is_an_error_and_the_next_run_works():
    with tempfile.TemporaryDirectory() as folder:  # pytest's folders are too long for a socket's name.
        engine = Engine(Path(folder))
        engine.start()
        try:
            engine.import_root_image()
            shared, alone = (
                DockerRuntime(image=ROOT_IMAGE, engine=engine.address, oci_runtime=name) for name in (None, NO_LANDLOCK)
            )
            with shared, alone, shared.open() as first, alone.open() as second:
                assert [sandbox.run("1").value for sandbox in (first, second)] == [1, 1]
                engine.stop(alone=True)
                for sandbox in (first, second):
                    error = sandbox.run("1").error
                    assert error.code == ErrorCode.SANDBOX_CRASHED and "engine stopped" in error.message
                with pytest.raises(SandboxError, match="Docker engine"):
                    run(shared, "1")
                engine.start()
                assert [value_of(runtime, "2") for runtime in (shared, alone)] == [2, 2]
            wait_until(lambda: not engine.client.api.containers(all=True))
        finally:
            engine.stop(alone=True)


def test_no_container_outlives_a_killed_host_though_its_fork_lives_on(shared, client):
    script = f"""
import os, sys
from codeagent.sandbox import DockerRuntime
runtimes = [DockerRuntime(image=sys.argv[1], engine=sys.argv[2], oci_runtime=name) for name in (None, {NO_LANDLOCK!r})]
sandboxes = [runtime.open() for runtime in runtimes]
names = [sandbox.run({CONTAINER!r}).value for sandbox in sandboxes]
for sandbox in sandboxes:
    sandbox.start("print('going')\\nwhile True: pass")
    sandbox.advance()
if os.fork() == 0:
    print(*names, flush=True)
sys.stdin.read()
os._exit(0)
"""
    command = [sys.executable, "-W", "ignore", "-c", script, ROOT_IMAGE, shared.engine]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as host:
        names = host.stdout.readline().split()
        assert [exists(client, name) for name in names] == [True, True]
        host.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(exists(client, name) for name in names))


def test_a_container_that_was_never_started_is_swept_when_old(client, monkeypatch):
    def created(**options):
        return client.api.create_container(ROOT_IMAGE, ["true"], **options)["Id"]

    label = f"{LABEL}.{os.getpid()}"  # So that the containers of other tests are not swept.
    ours, others = created(labels=[label]), created()
    monkeypatch.setattr("codeagent.sandbox.docker.engine.LABEL", label)
    for seconds, remains in ((600, True), (-5, False)):
        monkeypatch.setattr("codeagent.sandbox.docker.engine._ABANDONED_SECONDS", seconds)
        with docker_runtime(image="slim") as runtime:
            runtime.open().close()
        assert (exists(client, ours), exists(client, others)) == (remains, True)
    client.api.remove_container(others)


def test_a_dropped_runtime_removes_its_container(client):
    runtime = docker_runtime(image="slim")
    container = value_of(runtime, CONTAINER)
    del runtime
    gc.collect()
    assert not exists(client, container)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_host_gets_its_own_container_and_leaves_its_parents_alone(shared):
    with shared.open({"x": 5}) as inherited:
        container = inherited.run(CONTAINER).value

        def in_child():
            assert value_of(shared, CONTAINER) != container
            shared.close()

        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join(60)
        assert (child.exitcode, inherited.run("x").value) == (0, 5)


def test_a_burst_spills_into_more_containers_and_waits_without_a_thread_each(client):
    count = 2 * SHARED_CAPACITY + 1

    async def main(runtime):
        everyone = asyncio.Barrier(count)

        async def meet():
            await everyone.wait()

        async def one():
            async with await runtime.open_async({"meet": meet}) as sandbox:
                return (await sandbox.run_async("meet()\n" + CONTAINER)).value

        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        return set(await asyncio.gather(*(one() for _ in range(count))))

    threads = set(threading.enumerate())
    with docker_runtime(image="slim") as runtime:
        containers = asyncio.run(main(runtime))
        assert len(containers) == 3 and value_of(runtime, "1") == 1
        wait_until(lambda: sum(exists(client, name) for name in containers) == 2)
    assert not any(exists(client, name) for name in containers)
    wait_until(lambda: {thread.name for thread in set(threading.enumerate()) - threads} <= {"codeagent-watchdog"})


def test_sandboxes_in_turn_leak_nothing(shared, client, tmp_path):
    (file := tmp_path / "file").write_text("x")
    relay = psutil.Process(client.api.inspect_container(value_of(shared, CONTAINER))["State"]["Pid"])
    scratch = Path(f"/proc/{relay.pid}/root/codeagent")

    def churn(count):
        for n in range(count):
            assert value_of(shared, "open('f', 'w').write(file.read_text()); n", n=n, file=file, pad="x" * 50_000) == n
        wait_until(lambda: len(relay.children(recursive=True)) == 3 and not os.listdir(scratch / "shared"))
        return relay.num_fds(), relay.memory_info().rss

    (descriptors, memory), (later_descriptors, later_memory) = churn(20), churn(200)
    assert later_descriptors <= descriptors and later_memory - memory < 5 * 2**20


def test_a_sandbox_that_floods_fills_no_memory_and_holds_up_no_other():
    with docker_runtime(image="slim") as runtime, runtime.open() as flooder:
        flooder.start("while True: print('x' * 60_000)")
        flooder.advance()
        inbox = flooder._watch.worker._inbox
        wait_until(lambda: len(inbox) > 2**19)
        assert [value_of(runtime, "len(data)", data=bytes(2**23)) for _ in range(3)] == [2**23] * 3
        assert len(inbox) < 2**21
