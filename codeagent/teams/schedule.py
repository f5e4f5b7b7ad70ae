"""Which of a plan's tasks may run now. Their branches are threads or asyncio tasks, which wait here for their turn."""

from __future__ import annotations

import asyncio
import heapq
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from codeagent.core.actions import Io, Steps
from codeagent.core.cancel import CancelSignal
from codeagent.core.events import TaskStatus

T = TypeVar("T")


class Signal(Generic[T]):
    """A value that one branch sets, and another waits for with `Join`."""

    def __init__(self, cancel: CancelSignal) -> None:
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()  # So that a waiter who is cancelled does not cancel it too.
        self._cancel = cancel

    def result(self) -> Steps[T]:
        if not self.future.done():
            yield from Io(lambda: self._cancel.wait(or_until=self.future), lambda: asyncio.wrap_future(self.future))
        return self.future.result()


@dataclass(slots=True, eq=False)
class Ticket:
    """`ready` is set once every task before this one has ended: to "scheduled", or to "cancelled" or "blocked" if one
    of them failed or paused. `turn` is set when it may run."""

    rank: tuple[int, int]
    unended: int
    ready: Signal[TaskStatus]
    turn: Signal[None]
    dependents: list[Ticket] = field(default_factory=list)
    outlook: TaskStatus = "scheduled"


class Schedule:
    def __init__(self, limit: int, cancel: CancelSignal) -> None:
        self.size = 0
        self._limit = limit
        self._cancel = cancel
        self._lock = threading.Lock()
        self._queue: list[tuple[tuple[int, int], Ticket]] = []
        self._running: set[Ticket] = set()

    def add(self, tasks: Mapping[str, tuple[Sequence[str], int]], spawner: Ticket | None) -> dict[str, Ticket]:
        """Takes each task's dependencies and priority. A task that spawns these gives up its place to them."""
        with self._lock:
            tickets = {}
            for name, (after, priority) in tasks.items():
                self.size += 1
                tickets[name] = Ticket((-priority, self.size), len(after), Signal(self._cancel), Signal(self._cancel))
            for name, (after, _) in tasks.items():
                for each in after:
                    tickets[each].dependents.append(tickets[name])
            self._running -= {spawner}
            self._admit(list(tickets.values()))
        return tickets

    def end(self, ticket: Ticket, status: TaskStatus) -> None:
        with self._lock:
            self._running.discard(ticket)
            for each in ticket.dependents:
                each.unended -= 1
                if status != "completed" and each.outlook != "cancelled":
                    each.outlook = "blocked" if status == "blocked" else "cancelled"
            self._admit(ticket.dependents)

    def _admit(self, candidates: Sequence[Ticket]) -> None:
        for ticket in candidates:
            if not ticket.unended:
                ticket.ready.future.set_result(ticket.outlook)
                if ticket.outlook == "scheduled":
                    heapq.heappush(self._queue, (ticket.rank, ticket))
        while self._queue and len(self._running) < self._limit:
            _, ticket = heapq.heappop(self._queue)
            self._running.add(ticket)
            ticket.turn.future.set_result(None)
