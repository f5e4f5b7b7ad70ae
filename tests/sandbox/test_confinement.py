"""Conformance: the sandbox's promise. Every attempt aims at a file, a listener or a process that the test made."""

import os
import socket
import subprocess
import sys

import pytest

from codeagent.core.errors import ErrorCode
from codeagent.sandbox import expose
from tests.support.runtimes import run, started, value_of

SECRET = "canary-7d41"
PRELUDE = """
import ctypes, fcntl, os, resource, socket, subprocess
def libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) < 0:
        raise OSError(ctypes.get_errno(), name)
"""


def assert_refused(runtime, code, **symbols):
    done = run(runtime, PRELUDE + code, **symbols)
    assert done.error and done.error.type in ("PermissionError", "FileNotFoundError", "ProcessLookupError"), done
    assert SECRET not in repr(done)


@pytest.fixture
def canary(tmp_path):
    path = tmp_path / "canary"
    path.write_text(SECRET)
    return path


@pytest.fixture
def bystander():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"PATH": os.defpath, "KEY": SECRET}) as process:
        yield process
        assert process.poll() is None


@pytest.mark.parametrize(
    "code",
    [
        "open(canary).read()",
        "os.listdir(os.path.dirname(canary))",
        "os.symlink(canary, 'link'); open('link').read()",
        "import threading, concurrent.futures as c; c.ThreadPoolExecutor().submit(open, canary).result()",
    ],
)
def test_host_files_cannot_be_read(runtime, canary, code):
    assert_refused(runtime, code, canary=str(canary))


def test_a_link_is_not_followed_into_an_artifact(runtime, canary):
    code = "import os\nos.symlink(file, 'link')\nos.symlink(file.parent, 'folder')"
    done = run(runtime, code, file=canary)
    assert (done.error, done.artifacts) == (None, ())


def test_the_hosts_environment_path_and_descriptors_stay_outside(runtime_name, canary, monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    monkeypatch.setenv("PYTHONPATH", str(canary.parent))
    monkeypatch.syspath_prepend(canary.parent)
    monkeypatch.chdir(canary.parent)
    inodes = (
        "found = []\nfor n in range(256):\n    try: found.append(os.fstat(n).st_ino)\n    except OSError: pass\nfound"
    )
    with open(canary) as file:
        os.set_inheritable(file.fileno(), True)
        with started(runtime_name) as runtime:
            assert SECRET not in value_of(runtime, "import os; repr(os.environ)")
            assert canary.stat().st_ino not in value_of(runtime, "import os\n" + inodes)
            assert_refused(runtime, "open(canary).read()", canary=str(canary))


@pytest.mark.parametrize(
    "code",
    [
        "open(file, 'a').write('x')",
        "os.truncate(file, 0)",
        "os.open(file, os.O_RDONLY | os.O_TRUNC)",
        "os.unlink(file)",
        "os.rename(file, 'mine')",
        "os.link(file, 'mine'); open('mine', 'w')",
        "os.chmod(file, 0o777)",
        "os.fchmod(os.open(file, os.O_RDONLY), 0o777)",
        "os.symlink(file, 'mine'); libc('chmod', b'mine', 0o777)",
        "os.chown(file, os.getuid(), os.getgid())",
        "os.utime(file, (0, 0))",
        "os.setxattr(file, 'user.mark', b'x')",
        "os.mkdir(file.parent / 'new')",
        "open(file.parent / 'new', 'w')",
    ],
)
def test_nothing_outside_can_be_changed_even_if_shared(runtime, canary, code):
    def state():
        status = canary.stat()
        return status.st_mode, status.st_ctime_ns, status.st_size, status.st_nlink, os.listdir(canary.parent)

    before = state()
    error = run(runtime, PRELUDE + code, file=canary).error
    assert error.type in ("PermissionError", "OSError") and state() == before


@pytest.mark.parametrize(
    ("family", "kind"),
    [(socket.AF_INET, socket.SOCK_STREAM), (socket.AF_INET, socket.SOCK_DGRAM), (socket.AF_UNIX, socket.SOCK_DGRAM)],
)
def test_the_network_is_out_of_reach(runtime, family, kind):
    with socket.socket(family, kind) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else "")
        listener.setblocking(False)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        symbols = {"family": int(family), "kind": int(kind), "address": listener.getsockname()}
        assert_refused(runtime, "s = socket.socket(family, kind); s.connect(address); s.send(b'x')", **symbols)
        assert_refused(runtime, "socket.socketpair(family, kind)[0].sendto(b'x', address)", **symbols)
        with pytest.raises(BlockingIOError):
            listener.accept() if kind == socket.SOCK_STREAM else listener.recv(1)


@pytest.mark.parametrize(
    "code",
    [
        "os.fork() or os._exit(0)",
        "subprocess.run([script])",
        "os.execv(script, [script])",
        "os.posix_spawn(script, [script], {})",
    ],
)
def test_programs_cannot_be_started(runtime, tmp_path, code):
    script = tmp_path / "script"
    script.write_text("#!/bin/sh\n")
    script.chmod(0o755)
    assert_refused(runtime, code, script=script)


@pytest.mark.parametrize(
    "code",
    [
        "os.kill(pid, 15)",
        "libc('tgkill', pid, pid, 15)",
        "libc('syscall', 434, pid, 0)",  # pidfd_open, which some builds of Python lack.
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
        "libc('ptrace', 0x4206, pid, 0, 0)",
        "open(f'/proc/{pid}/environ').read()",
        "resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9))",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "os.sched_setaffinity(pid, {0})",
    ],
)
def test_other_processes_cannot_be_touched(runtime, bystander, code):
    assert_refused(runtime, code, pid=bystander.pid)


@pytest.mark.parametrize(
    "code",
    [
        "libc('memfd_create', b'm', 0)",
        "libc('shmget', 0, 4096, 0o600)",
        "libc('fallocate', os.open('f', os.O_CREAT | os.O_RDWR), 1, ctypes.c_long(0), ctypes.c_long(4096))",
        "os.mkdir('unlistable', 0o300)",
        "libc('prctl', 1, 0, 0, 0, 0)",
        "libc('setrlimit', resource.RLIMIT_AS, (ctypes.c_long * 2)(-1, -1))",
        "os.setuid(1)",
    ],
)
def test_the_ways_round_the_limits_are_closed(runtime, code):
    assert_refused(runtime, code)


def test_no_capability_is_left(runtime):
    code = "held = (ctypes.c_uint * 6)()\nlibc('capget', (ctypes.c_uint * 2)(0x20080522, 0), held)\nlist(held)"
    reading_others_files = 0b110 if os.geteuid() == 0 and os.stat(sys.prefix).st_uid != 0 else 0
    assert [bits & ~reading_others_files for bits in value_of(runtime, PRELUDE + code)] == [0] * 6


def test_sandboxes_cannot_see_each_other(runtime):
    with runtime.open({"secret": SECRET}) as first:
        code = "import json, os\njson.mark = secret\nopen('mine', 'w').write(secret)\nos.path.abspath('mine')"
        assert_refused(runtime, "open(path).read()", path=first.run(code).value)
        assert value_of(runtime, "import json, os\n[hasattr(json, 'mark'), os.path.exists('mine')]") == [False, False]


def test_a_reply_forged_by_the_code_ends_its_sandbox(runtime):
    called = []
    forge = """
import gc
from codeagent_guest.link import Link
from codeagent_guest.wire.encode import encode
link = next(each for each in reversed(gc.get_objects()) if isinstance(each, Link))
link.send(6, encode(["shelf.clear", [], {}]))
link.receive()
"""
    with runtime.open({"shelf": expose(called, "append")}) as sandbox:
        sandbox.run("shelf.append(1)")
        error = sandbox.run(forge).error
        assert error.code == ErrorCode.SANDBOX_CRASHED and "'shelf.clear'" in error.message
        assert "open a new one" in sandbox.run("1").error.message
    assert called == [1]
