"""The thread pools that the host cannot fit to a sandbox through environment variables alone."""

from __future__ import annotations

import os
import threading
from functools import partial
from types import SimpleNamespace
from typing import Any

from codeagent_guest.libraries import when_imported

_LEAST_POOL = 4  # Threads mostly wait, as on host functions, so a few help even on one core.


def adapt_thread_pools() -> None:
    when_imported("multiprocessing.pool", _without_semaphores)
    when_imported("duckdb", _with_few_waiting_threads)


def _without_semaphores(pool: Any) -> None:
    """`ThreadPool` starts no process, but it guards a queue with locks made for processes, which live in /dev/shm."""
    from multiprocessing.queues import SimpleQueue

    context = SimpleNamespace(SimpleQueue=partial(SimpleQueue, ctx=SimpleNamespace(Lock=threading.Lock)))

    def start(self: Any, processes: int | None = None, initializer: Any = None, initargs: Any = ()) -> None:
        if processes is None:  # One for each of the machine's cores could pass the limit on threads.
            processes = max(int(os.environ.get("OMP_NUM_THREADS", 1)), _LEAST_POOL)
        pool.Pool.__init__(self, processes, initializer, initargs, context=context)

    pool.ThreadPool.__init__ = start


def _with_few_waiting_threads(duckdb: Any) -> None:
    """From version 2, each database also starts four threads for each core, and no variable can change that."""
    if int(duckdb.__version__.partition(".")[0]) < 2:
        return
    original = duckdb.connect

    def connect(database: Any = ":memory:", read_only: bool = False, config: Any = None) -> Any:
        defaults = {} if database == ":default:" else {"async_threads": 2}
        return original(database, read_only, defaults | dict(config or {}))

    duckdb.connect = connect
    duckdb.set_default_connection(connect())
