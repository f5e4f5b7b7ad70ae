"""Conformance: code cannot outlast or exhaust the host."""

import time

import pytest

from codeagent.core.errors import ConfigurationError, ErrorCode
from codeagent.sandbox import SandboxLimits
from tests.support.runtimes import run, value_of
from tests.support.windows import windows_lacks

FOREVER = "\nimport time\nwhile True: time.sleep(0.01)"


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "sum(range(10**15))",
        "import signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ntime.sleep(999)",
        "while True: ping()",
    ],
)
def test_a_timeout_kills_and_keeps_the_output(limited, code):
    with limited(seconds=0.4).open({"ping": lambda: None}) as sandbox:
        done = sandbox.run(f"print('started')\n{code}")
        assert (done.error.code, done.stdout) == (ErrorCode.SANDBOX_TIMEOUT, "started\n")
        assert "open a new one" in sandbox.run("1").error.message


def test_the_clock_stops_during_a_host_call(limited):
    assert value_of(limited(seconds=1), "slow() or 5", slow=lambda: time.sleep(1.2)) == 5


def test_the_deadline_holds_while_nobody_advances(limited):
    with limited(seconds=0.4).open({"act": lambda: None}) as sandbox:
        sandbox.start("import time\nprint('a')\ntime.sleep(0.5)\nact()")
        sandbox.advance()
        time.sleep(1)
        assert sandbox.advance().error.code == ErrorCode.SANDBOX_TIMEOUT


def test_a_thread_left_spinning_ends_the_sandbox(limited):
    with limited(seconds=0.3).open() as sandbox:
        sandbox.run("import threading\ndef spin():\n    while True: pass\nthreading.Timer(0.05, spin).start()")
        for pause in (0.6, 2, 8, 20):
            time.sleep(pause)
            if error := sandbox.run("1").error:
                break
        assert "in the background" in error.message


@pytest.mark.parametrize(
    "code",
    [
        "kept = bytearray(200 * 2**20)",
        "kept = []\nwhile True: kept.append([len(kept)])",
        "import mmap\nshared = mmap.mmap(-1, 200 * 2**20)\nfor _ in range(200): shared.write(bytes(2**20))",
        "import mmap\nkept = []\nfor _ in range(9):\n    kept.append(shared := mmap.mmap(-1, 2**24))\n"
        "    shared.write(bytes(2**24))\n    shared.resize(4096)",
        "import numpy\nnumpy.ones(10**8).sum()",
    ],
)
def test_memory_is_capped(limited, code):
    with limited(memory_mb=64).open() as sandbox:
        assert sandbox.run(code).error.code == ErrorCode.SANDBOX_OOM
        assert "open a new one" in sandbox.run("1").error.message


def test_a_library_too_large_for_memory_is_out_of_memory(limited):
    assert run(limited(memory_mb=16), "__import__('pyarrow')").error.code == ErrorCode.SANDBOX_OOM


def test_symbols_too_large_for_memory_are_out_of_memory(limited):
    assert run(limited(memory_mb=16), "1", big=bytes(40 * 2**20)).error.code == ErrorCode.SANDBOX_OOM


@pytest.mark.parametrize(
    "code",
    [
        "open('one', 'wb').write(bytes(9 * 2**20))",
        "for n in range(9): open(f'{n}', 'wb').write(bytes(2**20))",
        "for n in range(3000): open(f'{n}', 'wb').close()",
        "import tempfile\nheld = [tempfile.TemporaryFile() for _ in range(9)]\nfor f in held: f.write(bytes(2**20))",
        "import os\nfor _ in range(1500): os.mkdir('deep'); os.chdir('deep')",
    ],
    ids=["one file", "many files", "empty files", "deleted files", "deep folders"],
)
def test_disk_is_capped(limited, code):
    assert run(limited(disk_mb=4, seconds=20), code + FOREVER).error.code == ErrorCode.SANDBOX_LIMIT_EXCEEDED


@windows_lacks("a quick way to make 10,000 files, since Wine reads the whole folder for each")
def test_the_number_of_files_is_capped(limited):
    code = "for n in range(10_001): open(f'{n}', 'wb').close()"
    assert run(limited(seconds=60), code + FOREVER).error.code == ErrorCode.SANDBOX_LIMIT_EXCEEDED


def test_threads_are_capped(limited):
    code = "import threading, time\nfor _ in range(20): threading.Thread(target=time.sleep, args=(99,)).start()"
    assert "more than 8 threads" in run(limited(threads=8, seconds=20), code + FOREVER).error.message


def test_descriptors_are_capped(runtime):
    assert "Too many open files" in run(runtime, "import os\nfor _ in range(5000): os.pipe()").error.message


def test_output_keeps_its_head_and_tail(limited):
    stdout = run(limited(output_chars=100), "print('head', 'x' * 10**6, 'tail')").stdout
    assert stdout == f"head {'x' * 45} ...[999,911 characters left out]... {'x' * 44} tail\n"


@pytest.mark.parametrize("code", ["bytes(2**21)", "open('big', 'wb').write(bytes(2**21))", "take(bytes(2**21))"])
def test_too_large_a_result_is_an_error_that_the_sandbox_survives(limited, code):
    with limited(result_mb=1).open({"take": len}) as sandbox:
        assert sandbox.run(code).error.code == ErrorCode.SANDBOX_LIMIT_EXCEEDED
        assert sandbox.run("1").value == 1


@pytest.mark.parametrize("code", ["range(10**15)", "[[]] * 300_000", "1 << 3_000_000"])
def test_a_small_result_that_would_expand_is_refused(limited, code):
    assert run(limited(result_mb=1), code).error.code == ErrorCode.SANDBOX_LIMIT_EXCEEDED


@pytest.mark.parametrize("setting", [{"seconds": 0}, {"seconds": float("nan")}, {"memory_mb": 0.5}, {"threads": None}])
def test_a_senseless_limit_is_refused(setting):
    with pytest.raises(ConfigurationError, match=next(iter(setting))):
        SandboxLimits(**setting)
