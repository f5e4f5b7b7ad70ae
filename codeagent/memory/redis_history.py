"""Threads in Redis, for a service that has no SQL store."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from codeagent.core.actions import Steps
from codeagent.core.effects import CallTool, Delegate, Parallel
from codeagent.core.errors import ConfigurationError, ErrorCode, StoreError, needs_extra
from codeagent.core.history import History, Summary, Turn, Window
from codeagent.core.interpreter import take_step
from codeagent.core.messages import Message
from codeagent.core.run import Perform, Run, Step, new_id
from codeagent.core.summaries import announce_cuts, condensed
from codeagent.identity import agent_marks

with needs_extra("redis", "RedisHistory"):
    import redis
    import sqlalchemy  # noqa: F401  The store's package, which has the rules of threads, cannot be loaded without it.

from codeagent.core.settings import checked_count
from codeagent.store.codec import from_json, to_json
from codeagent.store.recorder import in_time
from codeagent.store.records import ThreadRecord
from codeagent.store.store import off_the_loop
from codeagent.store.tables import checked, scope_key
from codeagent.store.turns import (
    UNFINISHED,
    Journallable,
    asked_turn,
    extended,
    fitted,
    room_for,
    turn_row,
    turns_from_rows,
    unanswered,
)

I = TypeVar("I")  # noqa: E741
R = TypeVar("R")

FORMAT = 1
WEEK = 7 * 86400
SILENT_SECONDS = 10


class RedisHistory:
    """As an agent's `history=`. A thread expires `expiry_seconds` after its last use, or never if that is None.

    Each method sees one `scope` only. Applications that share a server each need their own `prefix`.
    """

    def __init__(self, url: str, *, expiry_seconds: float | None = WEEK, prefix: str = "codeagent") -> None:
        if expiry_seconds is not None and not (isinstance(expiry_seconds, int | float) and 0 < expiry_seconds < 1e10):
            raise ConfigurationError(f"expiry_seconds={expiry_seconds!r} is no length of time. Give seconds, or None.")
        try:
            self.client: Any = redis.Redis.from_url(url, decode_responses=True, socket_timeout=SILENT_SECONDS)
        except (AttributeError, TypeError, ValueError):  # The URL is not repeated, since it may hold a password.
            raise ConfigurationError(
                "The URL cannot be used. Give redis://[:PASSWORD@]HOST[:PORT][/DB], or rediss://."
            ) from None
        self._url, self.expiry_seconds, self._prefix = url, expiry_seconds, checked(prefix, "prefix")

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), expiry_seconds=self.expiry_seconds, prefix=self._prefix), (self._url,)

    def close(self) -> None:
        """Close the connections. Further use opens new ones."""
        self.client.close()

    def threads(self, *, scope: str | None = None, limit: int | None = None) -> list[ThreadRecord]:
        """The most recently continued first. It scans the server's keys."""
        start, found = self._start_of_keys(scope), []
        with _talking():
            for key in set(self.client.scan_iter(f"{start}*", count=1000)):
                turns, updated = self.client.hmget(key, "turns", "updated")
                if updated:
                    name = unquote(key.removeprefix(start))
                    found.append(ThreadRecord(name, int(turns or 0), datetime.fromtimestamp(float(updated), UTC)))
        found.sort(key=lambda each: each.updated, reverse=True)
        return found if limit is None else found[: checked_count("limit", limit)]

    def messages(self, thread: str, *, scope: str | None = None) -> list[Message]:
        stored = self._thread(thread, scope)
        with _talking():
            return [each for turn in stored.turns(1, stored.head()[0]) for each in turn.messages]

    def delete_thread(self, thread: str, *, scope: str | None = None) -> bool:
        """False if there was no such thread."""
        with _talking():
            return bool(self.client.delete(self._thread(thread, scope).key))

    threads_async = off_the_loop(threads)
    messages_async = off_the_loop(messages)
    delete_thread_async = off_the_loop(delete_thread)

    # What an agent and a server call.

    def is_of(self, agent: Any, thread: str, scope: str | None) -> bool | None:
        with _talking():
            stored = self.client.hget(self._thread(thread, scope).key, "agent")
        return None if stored is None else not set(json.loads(stored)).isdisjoint(_marks(agent, is_served=True))

    def history_for(self, agent: Journallable[I, Any], input: I, run: Run) -> History:
        thread = self._thread(run.session.thread or "", run.session.scope, agent.private)
        return thread.history(*thread.fit(room_for(agent, input, run)))

    def steps(self, agent: Journallable[I, R], input: I, run: Run, messages: Sequence[Message] | None) -> Steps[R]:
        thread = self._thread(run.session.thread or "", run.session.scope, agent.private)
        yield from in_time(run, thread.open, _marks(agent))
        asked = yield from in_time(run, agent.input_messages, input, run)
        if messages is None:
            window, source = yield from in_time(run, thread.fit, room_for(agent, input, run, asked))
            summary = yield from condensed(source, window.room, run, take_step)
            if summary.through:
                yield from in_time(run, thread.keep_summary, source, summary)
            run = run.child(history=(yield from in_time(run, thread.history, window, summary)))
            yield from announce_cuts(run)
        so_far, has_steps = partial(asked_turn, agent, input, run, asked), False

        def watch(step: Step, perform: Perform) -> Steps[Any]:
            """It is inside the interceptors, so a message that they refuse leaves no turn."""
            nonlocal has_steps
            has_steps |= not isinstance(step.effect, Parallel | Delegate)
            if isinstance(step.effect, CallTool) and step.run.has_side_effects(step.effect.name):
                # Should the process die now, the thread still says that the call was begun.
                yield from in_time(run, thread.put_turn, lambda: so_far().answered(UNFINISHED))
            return (yield from perform(step))

        try:
            result = yield from agent.result_steps(input, run.child(layers=(*run.layers, watch)), messages, asked)
        except GeneratorExit:
            raise
        except BaseException as error:
            if has_steps:
                with suppress(StoreError):  # The first error is the one to tell.
                    yield from in_time(run, thread.put_turn, partial(unanswered, so_far(), error), is_last=True)
            raise
        yield from in_time(run, thread.put_turn, partial(agent.turn, so_far(), result, run), is_last=True)
        return result

    def _start_of_keys(self, scope: str | None) -> str:
        return f"{quote(self._prefix, safe='')}:thread:{quote(scope_key(scope), safe='')}:"

    def _thread(self, name: str, scope: str | None, private: bool = False) -> _Thread:
        key = self._start_of_keys(scope) + quote(checked(name, "thread"), safe="")
        return _Thread(self.client, key, self.expiry_seconds, private)


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        is_passing = type(error) in (redis.ConnectionError, redis.TimeoutError)
        raise StoreError(f"Redis failed: {error}", retryable=is_passing) from None


class _Thread:
    """One run's view of a thread, which is one hash, so that it expires whole.

    Its fields are `format`, a random `id`, `agent`, `turns`, `updated`, the two summaries, and for each turn N those of
    a row in the store: `tokens:N`, `messages:N` and `facts:N`. A random `writer:N` tells a run which turn is its own.
    """

    def __init__(self, client: Any, key: str, expiry: float | None, private: bool) -> None:
        self._client, self.key, self._expiry, self._private = client, key, expiry, private
        self._id = ""
        self._writer = new_id()
        self._number = 0  # Of this run's turn, once it has one.
        self._has_ended = False
        self._writing = threading.Lock()

    @_talking()
    def open(self, marks: list[str]) -> None:
        self.head()
        with self._client.pipeline() as pipe:
            for field, value in {"id": new_id(), "format": FORMAT, "updated": time.time()}.items():
                pipe.hsetnx(self.key, field, value)
            self._write(pipe, {"agent": json.dumps(marks)})
            self._id = pipe.hget(self.key, "id").execute()[-1]

    def head(self, private: bool | None = None) -> tuple[int, Summary]:
        """The number of the last turn, and the summary."""
        field = _summary_field(self._private if private is None else private)
        format, last, summary = self._client.hmget(self.key, "format", "turns", field)
        if int(format or 0) > FORMAT:
            raise StoreError(
                f"The thread has format {format}, and this codeagent reads up to {FORMAT}. Upgrade codeagent."
            )
        return int(last or 0), from_json(json.loads(summary or "{}"), Summary)

    def turns(self, first: int, last: int) -> list[Turn]:
        columns = (self._column(name, first, last) for name in ("messages", "facts"))
        return turns_from_rows(zip(range(first, last + 1), *columns, strict=True), self._private)

    @_talking()
    def fit(self, room: int) -> tuple[Window, Summary]:
        return fitted(*self.head(), lambda *span: list(map(int, self._column("tokens", *span))), self.turns, room)

    @_talking()
    def history(self, window: Window, summary: Summary) -> History:
        return window.history(self.turns(window.first, window.last), summary)

    def keep_summary(self, source: Summary, summary: Summary) -> None:
        """Nothing is kept if another run has changed what it was made of."""

        def changes() -> dict[str, Any]:
            is_current = extended(self.head()[1], source.through, self.turns) == source
            return _summary_fields(summary, self._private) if is_current else {}

        self._change(changes)

    def put_turn(self, make_turn: Callable[[], Turn], *, is_last: bool = False) -> None:
        """Add the run's turn, or replace it. Parallel calls queue here, so that the last to write lists them all."""

        def changes() -> dict[str, Any]:
            # Redis is asked, since a write whose reply was lost is tried again.
            has_turn = self._client.hget(self.key, f"writer:{self._number}") == self._writer
            number = self._number = self._number if has_turn else self.head()[0] + 1
            fields = {f"{name}:{number}": "" if value is None else value for name, value in turn_row(turn).items()}
            if not has_turn:
                return fields | {f"writer:{number}": self._writer, "turns": number, "updated": time.time()}
            for private in (False, True):
                if (summary := self.head(private)[1]).through >= number:
                    fields |= _summary_fields(summary.amended(turn.for_private_agent() if private else turn), private)
            return fields

        with self._writing:
            if not self._has_ended:
                turn, self._has_ended = make_turn(), is_last
                self._change(changes)

    @_talking()
    def _change(self, changes: Callable[[], dict[str, Any]]) -> None:
        """Redis refuses the write if another came after `changes` began to read, and it is then tried again."""

        def attempt(pipe: Any) -> None:
            if pipe.hget(self.key, "id") != self._id:
                raise _gone()
            fields = changes()
            pipe.multi()
            self._write(pipe, fields)

        self._client.transaction(attempt, self.key)

    def _write(self, pipe: Any, fields: dict[str, Any]) -> None:
        if fields:
            pipe.hset(self.key, mapping=fields)
        if self._expiry is None:
            pipe.persist(self.key)
        else:
            pipe.pexpire(self.key, math.ceil(self._expiry * 1000))

    def _column(self, name: str, first: int, last: int) -> list[str]:
        fields = [f"{name}:{number}" for number in range(first, last + 1)]
        if None in (values := self._client.hmget(self.key, fields) if fields else []):
            raise _gone()
        return values


def _gone() -> StoreError:
    return StoreError("The thread was deleted, or expired, while it was in use.", code=ErrorCode.RUN_CONFLICT)


def _summary_field(private: bool) -> str:
    return "private_summary" if private else "summary"


def _summary_fields(summary: Summary, private: bool) -> dict[str, Any]:
    return {_summary_field(private): json.dumps(to_json(summary, Summary))}


def _marks(agent: Any, *, is_served: bool = False) -> list[str]:
    """As in the store, two agents with one of these in common are the same."""
    return [f"{agent.name} {mark}" for mark in agent_marks(agent, is_served=is_served).values()] or [agent.name]
