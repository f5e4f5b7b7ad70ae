"""The runtimes that the conformance suite runs against, and helpers for tests of sandboxes."""

import time
from pathlib import Path

import psutil
import pytest

from codeagent.core.errors import SandboxError
from codeagent.sandbox import LandlockRuntime, RestrictedPythonRuntime
from tests.support.windows import skip_on_windows_for_lack_of


def _docker(limits):
    from tests.support.docker_engine import docker_runtime

    return docker_runtime(limits=limits)


def _restricted(limits):
    """With the policy opened to what the suite's attempts import, so that they reach the kernel's walls."""
    imports = "codeagent_guest ctypes fcntl gc json mmap os pickle pydantic resource signal socket subprocess sys types"
    return RestrictedPythonRuntime(limits=limits, confined=True, imports=imports.split())


def _unconfined(limits):
    return RestrictedPythonRuntime(limits=limits, confined=False)


class _Forking(LandlockRuntime):
    """Every sandbox is the fork of a fork, with a folder of its own. Its ancestors stay open."""

    def open(self, symbols=None, *, seed=None):
        first = super().open({name: path for name, path in (symbols or {}).items() if isinstance(path, Path)})
        second = first.fork()
        third = second.fork(symbols=symbols, seed=seed)
        third.ancestors = first, second
        return third


# Each is called with `limits=`.
RUNTIMES = {"landlock": LandlockRuntime, "docker": _docker, "restricted": _restricted, "unconfined": _unconfined}


def started(name, limits=None):
    """The named runtime, or a skip where this machine cannot run it."""
    if name not in ("docker", "unconfined"):
        skip_on_windows_for_lack_of("Landlock")
    runtime = (_Forking if name == "fork" else RUNTIMES[name])(limits=limits)
    try:
        runtime.open().close()
    except SandboxError as error:
        pytest.skip(error.message)
    return runtime


def run(runtime, code, **symbols):
    with runtime.open(symbols) as sandbox:
        return sandbox.run(code)


def value_of(runtime, code, **symbols):
    done = run(runtime, code, **symbols)
    assert done.error is None, done.error.traceback or done.error.message
    return done.value


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
