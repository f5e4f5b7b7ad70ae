"""Whether a process has threads that its fork would miss. A fork has only the thread that made it."""

from __future__ import annotations

import _thread
import ctypes
import os
import sys
import time
from collections.abc import Callable
from functools import cache

from codeagent_guest.forks import Unforkable
from codeagent_guest.libraries import when_imported
from codeagent_guest.linux import kernel

assert sys.platform == "linux"

_GRACE_SECONDS = 0.1  # For a thread that is just ending, such as the one that sends gathered output.
_OPENMP, _ARROW = b"/libgomp", b"/libarrow.so"
_ARROW_POOLS = ("_ZN5arrow8internal16GetCpuThreadPoolEv", "_ZN5arrow2io8internal15GetIOThreadPoolEv")
_ARROW_POOL_SIZE = "_ZN5arrow8internal10ThreadPool17GetActualCapacityEv"
_PAUSE_SOFTLY = 1


def check_before_fork(maps: bytes) -> None:
    if not soon(lambda: _thread._count() == 0):
        raise Unforkable("a thread that the code started is still running")
    if kernel.thread_count() > 1:
        for library in _loaded(_OPENMP, maps):  # GNU OpenMP hangs in a fork, unless its pool was ended first.
            if hasattr(library, "omp_pause_resource_all"):
                library.omp_pause_resource_all(_PAUSE_SOFTLY)


def check_after_fork(maps: bytes) -> None:
    """In the parent. By now OpenBLAS has ended its threads. Arrow keeps its own, and starts new ones in the fork."""
    if kernel.thread_count() > 1:
        expected = 1 + sum(map(_arrow_threads, _loaded(_ARROW, maps)))
        if not soon(lambda: kernel.thread_count() <= expected):
            raise Unforkable("a library such as polars or DuckDB has threads running, which a fork would wait for")


def soon(condition: Callable[[], bool], seconds: float = _GRACE_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def _loaded(name: bytes, maps: bytes) -> list[ctypes.CDLL]:
    return [_library(path) for path in {line.split(None, 5)[5] for line in maps.splitlines() if name in line}]


@cache
def _library(path: bytes) -> ctypes.CDLL:
    return ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)


def _arrow_threads(arrow: ctypes.CDLL) -> int:
    """pyarrow tells only how large its pools may grow. If these names change, its threads count as unsafe."""
    if not all(hasattr(arrow, name) for name in (*_ARROW_POOLS, _ARROW_POOL_SIZE)):
        return 0
    pools = [ctypes.CFUNCTYPE(ctypes.c_void_p)((name, arrow))() for name in _ARROW_POOLS]
    return sum(getattr(arrow, _ARROW_POOL_SIZE)(ctypes.c_void_p(pool)) for pool in pools)


# To notice Ctrl-C, which never reaches a sandbox, pyarrow would keep a thread and a pipe.
when_imported("pyarrow", lambda pyarrow: pyarrow.enable_signal_handlers(False))
