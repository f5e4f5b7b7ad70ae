"""What a stateful object remembers, in memory or in a store. Its calls take turns, so that each sees all before it."""

from __future__ import annotations

import asyncio
import itertools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from codeagent.core.actions import Io, Steps, sleep
from codeagent.core.effects import Flow, Parallel
from codeagent.core.errors import ConfigurationError, ErrorCode, StoreError
from codeagent.core.gate import CallPolicy, Gate
from codeagent.core.interpreter import interpret, perform
from codeagent.core.messages import Message
from codeagent.core.model_calls import wait_for_slot
from codeagent.core.run import Run, Step

if TYPE_CHECKING:
    from codeagent.store import Store
    from codeagent.store.states import StateRows

POLL_SECONDS = 0.02

# From the earlier calls to a result, and the messages by which later calls will know this one.
Answering = Callable[[Sequence[Message]], Flow[tuple[Any, list[Message]]]]


class State(ABC):
    scope: str | None = None

    def answer(self, answering: Answering) -> Flow[Any]:
        (result,) = yield from _InTurn((), self, answering)
        return result

    @abstractmethod
    def in_turn(self, answering: Answering, step: Step) -> Steps[Any]: ...


@dataclass(frozen=True, slots=True)
class _InTurn(Parallel[Any]):
    """To layers it is a `Parallel` with one branch: they see the steps inside it, and nothing of the state."""

    state: State
    answering: Answering


@perform.register(_InTurn)
def _in_turn(effect: _InTurn, step: Step) -> Steps[list[Any]]:
    return [(yield from effect.state.in_turn(effect.answering, step))]


def _answered(answering: Answering, past: Sequence[Message], step: Step) -> Steps[tuple[Any, list[Message]]]:
    if step.run.session.journal_format != 1:
        return interpret(answering(past), step.run, f"{step.path}/1")
    # A journal of format 1 has no step for the turn, so the steps inside it are numbered from its own number.
    parent, _, number = step.path.rpartition("/")
    return interpret(answering(past), step.run, parent, itertools.count(int(number)))


class _Queue:
    """The calls of one state in this process."""

    def __init__(self) -> None:
        self._gate = Gate("state", CallPolicy(concurrency=1))
        self._threads: list[int] = []  # One for each call that is running or waiting.

    @contextmanager
    def joined(self, run: Run) -> Iterator[Steps[None]]:
        """The block gets the steps that wait for its turn."""
        slot, thread = self._gate.request_slot(), threading.get_ident()
        assert slot

        def wait() -> Steps[None]:
            if not slot.done():
                yield from Io(self._refuse_deadlock, partial(asyncio.sleep, 0))  # Only a blocking call can deadlock.
                yield from wait_for_slot(slot, run)

        self._threads.append(thread)
        try:
            yield wait()
        finally:
            self._threads.remove(thread)
            self._gate.release(slot)

    def _refuse_deadlock(self) -> None:
        if self._threads.count(threading.get_ident()) > 1:
            raise ConfigurationError(
                "This thread has an unfinished call of the same stateful object, so this call would wait for "
                "ever. Let the other finish first."
            )


class MemoryState(State):
    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._queue = _Queue()
        self._process = os.getpid()

    def in_turn(self, answering: Answering, step: Step) -> Steps[Any]:
        if self._process != os.getpid():
            raise ConfigurationError(
                "This stateful object was made in another process, whose state a call here would not change. "
                "Make an object in this process, or share one through a store: agent.state(name).create()."
            )
        with self._queue.joined(step.run) as turn:
            yield from turn
            result, messages = yield from _answered(answering, self._messages, step)
            self._messages += messages
        return result


# Calls queue in their process first, so that only one of them at a time polls the store.
_queues: WeakValueDictionary[tuple[object, ...], _Queue] = WeakValueDictionary()


@dataclass(frozen=True)
class StoredState(State):
    """With no `scope` of its own, a call works on the state in the scope of its run."""

    store: Store
    proxy: str
    name: str
    scope: str | None = None

    def rows(self, scope: str | None = None) -> StateRows:
        from codeagent.store.states import StateRows

        if None not in (scope, self.scope) and scope != self.scope:
            raise ConfigurationError(f"A run in the scope {scope!r} cannot use a state in the scope {self.scope!r}.")
        return StateRows(self.store, self.scope if scope is None else scope, self.proxy, self.name)

    def in_turn(self, answering: Answering, step: Step) -> Steps[Any]:
        from codeagent.store.recorder import in_time
        from codeagent.store.states import StateCall

        run, rows = step.run, self.rows(step.run.session.scope)
        call = StateCall(rows, run.session.run_id, step.path)
        if run.log.is_replayed:
            return (yield from _answered(answering, (yield from in_time(run, call.past)), step))[0]
        yield from in_time(run, self._refuse_a_fork, run)
        queue = _queues.setdefault((os.getpid(), self.store, *rows.key.values()), _Queue())
        with queue.joined(run) as turn, call.renewing():
            yield from turn
            try:
                yield from in_time(run, call.join)
                while not (yield from in_time(run, call.is_first)):
                    run.budget.check_time()
                    yield from sleep(POLL_SECONDS, run.session.cancel)
                # A calling agent's run that is resumed also goes through the calls that failed long ago.
                yield from in_time(run, call.begin, unless_overtaken=not run.depth)
                result, messages = yield from _answered(answering, (yield from in_time(run, call.past)), step)
                yield from in_time(run, call.remember, messages)
            finally:
                with suppress(StoreError):  # The lease runs out by itself.
                    yield from in_time(run, call.leave)
        return result

    def _refuse_a_fork(self, run: Run) -> None:
        """A fork takes over answers that were given to another state, and would add them to this one again."""
        try:
            source = self.store.run(run.session.run_id, scope=run.session.scope).forked_from
        except StoreError as error:
            if error.code != ErrorCode.RUN_NOT_FOUND:
                raise
            return
        if source:
            raise ConfigurationError(f"A fork cannot call {self.proxy}, whose state is stored. Make a new run.")
