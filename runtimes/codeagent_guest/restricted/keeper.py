"""Outlives the host by a moment, to kill its unconfined workers and remove their folders.

A worker cannot be trusted to notice the host's death: its code may be in a C loop that lets no other thread run.
"""

import os
import signal
import sys
from contextlib import suppress
from typing import Any

from codeagent_guest.resources import remove_once_free


def main(settings: dict[str, Any]) -> None:
    """Each line of input is a worker's pid when it starts, or that number negated before the host reaps it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    workers: set[int] = set()
    for pid in map(int, sys.stdin):
        workers = workers | {pid} if pid > 0 else workers - {-pid}
    for pid in workers:
        with suppress(OSError):
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    remove_once_free(settings["root"], seconds=5)
