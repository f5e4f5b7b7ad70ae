"""Starting another Python, and holding it to limits, on any system."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from codeagent.core.cancel import interruptibly


def start_python(arguments: list[str], environment: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    """`options` are Popen's. Killing the result kills Python itself."""
    python = sys.executable
    if sys.platform == "win32":
        # A venv's python.exe only starts the real one, which can outlive it. multiprocessing goes round it in this way.
        python, environment = vars(sys)["_base_executable"], {**environment, "__PYVENV_LAUNCHER__": python}
        options["creationflags"] = subprocess.DETACHED_PROCESS  # No window opens, and Ctrl-C is left to the host.
    return subprocess.Popen([python, *arguments], env=environment, **options)


def output_of(
    process: subprocess.Popen[bytes], memory: int, sent: bytes | None = None, seconds: float | None = None
) -> tuple[bytes, bytes]:
    """Like `communicate`, but it leaves no process behind.

    The process must cap its own `memory`. On Windows it cannot, so there it is watched, and fails with "MemoryError".
    """
    unsent = [sent]

    def outputs(timeout: float | None) -> tuple[bytes, bytes]:
        if memory_in_use(process) > memory:
            process.kill()
            return process.communicate()[0], b"MemoryError"
        return process.communicate(unsent.pop() if unsent else None, timeout)

    with process:
        try:
            return interruptibly(outputs, seconds, subprocess.TimeoutExpired)
        finally:
            process.kill()


def memory_in_use(process: subprocess.Popen[bytes]) -> int:
    """On Windows. Elsewhere this gives 0."""
    used = 0
    if sys.platform == "win32":
        import ctypes

        # PROCESS_MEMORY_COUNTERS: two 32-bit numbers, then eight sizes. The seventh is the committed memory.
        counters = (ctypes.c_size_t * (8 // ctypes.sizeof(ctypes.c_size_t) + 8))()
        handle = ctypes.c_void_p(vars(process)["_handle"])
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(handle, counters, ctypes.sizeof(counters))
        used = counters[-2]
    return used
