"""Writes a run's steps. Those that arrive during one commit share the next, and each waits until its own is on disk."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property

from codeagent.core.background import in_thread
from codeagent.store.records import StepRecord
from codeagent.store.runs import Lease, Runs

IDLE_SECONDS = 0.05  # How long the thread that writes for an event loop waits for more.


class _Commit:
    def __init__(self) -> None:
        self.added: list[StepRecord] = []
        self.ended: list[StepRecord] = []
        self.done: Future[None] = Future()

    @cached_property
    def done_on_the_loop(self) -> asyncio.Event:
        """One for all the branches, so that the event loop is woken once."""
        loop, event = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The run was cancelled, and its loop has closed.
                loop.call_soon_threadsafe(event.set)

        self.done.add_done_callback(wake)
        return event


class StepWriter:
    """A step that `is_written` already has its row, and now gets its outcome."""

    def __init__(self, runs: Runs, lease: Lease) -> None:
        self._runs = runs
        self._lease = lease
        self._next: _Commit | None = None
        self._has_thread = False
        self._news = threading.Condition(threading.Lock())  # Guards those two.
        self._committing = threading.Lock()

    def write(self, step: StepRecord, is_written: bool) -> None:
        with self._news:
            is_first = self._next is None
            commit = self._add(step, is_written)
        if is_first:  # It makes the commit for those that join it meanwhile.
            self.flush()
        commit.done.result()

    async def write_async(self, step: StepRecord, is_written: bool) -> None:
        with self._news:
            commit = self._add(step, is_written)
            self._news.notify()
            if not self._has_thread:
                in_thread(self._keep_writing)
                self._has_thread = True
        await commit.done_on_the_loop.wait()
        commit.done.result()

    def flush(self) -> None:
        """Wait for the commit that is under way, and make the next one."""
        with self._committing:
            with self._news:
                commit, self._next = self._next, None
            if commit is None:
                return
            try:
                self._runs.write_steps(self._lease, commit.added, commit.ended)
            except BaseException as error:
                commit.done.set_exception(error)
                if not isinstance(error, Exception):
                    raise
            else:
                commit.done.set_result(None)

    def _add(self, step: StepRecord, is_written: bool) -> _Commit:
        commit = self._next = self._next or _Commit()
        (commit.ended if is_written else commit.added).append(step)
        return commit

    def _keep_writing(self) -> None:
        while True:
            self.flush()
            with self._news:
                if not self._news.wait_for(lambda: self._next, IDLE_SECONDS):
                    self._has_thread = False
                    return
