"""What tests do differently on Windows. One is left out there only if it needs something that is not to be had."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

ON_WINDOWS = sys.platform == "win32"
EXCUSE = "Not to be had on Windows or under Wine:"

PROCESSES = multiprocessing.get_context("spawn" if ON_WINDOWS else "fork")
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if ON_WINDOWS else {}

_PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
assert kernel.SetConsoleCtrlHandler(None, True) and kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def windows_lacks(what):
    return pytest.mark.skipif(ON_WINDOWS, reason=f"{EXCUSE} {what}")


def skip_on_windows_for_lack_of(what):
    if ON_WINDOWS:
        pytest.skip(f"{EXCUSE} {what}")


def from_linux(server):
    """The address of a server that wine.py has started."""
    return os.environ.get(f"LINUX_{server}") or pytest.skip("needs the servers that .ci/windows starts")


def press_ctrl_c(process):
    """It must have been started with `OWN_CONSOLE`, since on Windows the key goes to all who share a console."""
    if ON_WINDOWS:
        subprocess.run([sys.executable, "-S", "-c", _PRESS_CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)
