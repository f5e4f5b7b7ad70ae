"""One sandbox: the host's side of the protocol, over any `Worker`."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path, PurePath, PurePosixPath
from typing import TYPE_CHECKING, Any, Self

from codeagent.core.errors import ConfigurationError, ErrorCode, SandboxError
from codeagent.core.execution import NO_CALL, CallOutcome, Execution, ExecutionError, HostCall, Output, Progress
from codeagent.core.text import clip, printable
from codeagent.sandbox.limits import MB, SandboxLimits, Watch
from codeagent.sandbox.machine import Slot, Slots
from codeagent.sandbox.replies import Printed, read_execution, read_fingerprint, read_host_call
from codeagent.sandbox.symbols import Symbols, by_position, result_name
from codeagent.sandbox.values import BYTES_PER_ITEM, Malformed, TooLarge, dumps_for_guest, encode_outcome, loads
from codeagent.sandbox.worker import Outgoing, Worker, crashed, over_limit, unforkable
from codeagent_guest.wire.frames import TICKET, FrameKind, FrameReader, frame

if TYPE_CHECKING:
    from codeagent.core.actions import Steps
    from codeagent.core.cancel import CancelSignal
    from codeagent.sandbox.iterators import Iterators

_SLOW_TO_DECODE = 2**18
_ROOM_FOR_AN_ERROR = 2**17
_CHECK_IN_SECONDS = 10


class Sandbox:
    """A private process whose variables last from one `run` to the next. Get one from `Runtime.open`.

    It runs one piece of code at a time. The worker is chosen at the first run, by the libraries that are needed.
    """

    def __init__(
        self,
        symbols: Symbols,
        seed: int | None,
        limits: SandboxLimits,
        new_worker: Callable[..., Worker | None],
        path_outside: Callable[[str], PurePosixPath],
        register: Callable[[Sandbox], None],
        slots: Slots,
        language: str,
    ) -> None:
        if not isinstance(seed, int | None):
            raise ConfigurationError(f"seed must be an integer, not {seed!r}.")
        self._new_worker = new_worker
        self._register = register
        self._slots = slots
        self._language = language
        self._slot: Slot | None = None
        self._paths = symbols.paths
        self._asking = threading.RLock()  # Held for a fork or a fingerprint, which any number of threads may ask for.
        self._limits = limits
        self._functions = symbols.functions
        self._path_outside = path_outside
        self._symbols: Symbols | None = symbols
        self._preloads: tuple[str, ...] = ()
        self._watch: Watch | None = None
        self._ending: ExecutionError | None = None
        self._running = False
        self._awaits_answer = False
        self._open_tickets: dict[int, None] = {}
        self._iterators: Iterators | None = None
        self._max_bytes = self._limits.result_mb * MB
        self._incoming = FrameReader(self._max_bytes + _ROOM_FOR_AN_ERROR)
        self._outgoing: Outgoing = deque()
        settings = {"paths": list(symbols.paths), "seed": seed, "result_bytes": self._max_bytes, "language": language}
        self._queue(FrameKind.OPEN, dumps_for_guest(settings | {"functions": self._offered(symbols)}))
        self._queue(FrameKind.SYMBOLS, symbols.data)

    def run(self, code: str, *, checks: bool = False) -> Execution:
        """Failures of the code are returned, not raised. This raises only if no worker can be started."""
        self.start(code, checks=checks)
        try:
            while not isinstance(progress := self.advance(), Execution):
                if isinstance(progress, HostCall):
                    from codeagent.core.sync_driver import finish

                    return finish(*self._serving(progress))
        except BaseException:
            self.close()
            raise
        return progress

    async def run_async(self, code: str, *, checks: bool = False) -> Execution:
        self.start(code, checks=checks)
        try:
            while not isinstance(progress := await self.advance_async(), Execution):
                if isinstance(progress, HostCall):
                    from codeagent.core.async_driver import finish

                    return await finish(*self._serving(progress))
        except BaseException:
            self.close()
            raise
        return progress

    def start(self, code: str, *, variable: str | None = None, preview: bool = False, checks: bool = False) -> None:
        if not isinstance(code, str):
            raise TypeError(f"The code must be a str, not a {type(code).__name__}.")
        if checks and self._language != "python":
            raise ConfigurationError(f"The checks watch pandas, so there are none for {self._language}.")
        with self._turn():
            self._request(FrameKind.RUN, [code, variable, preview, checks], code)
            if not (self._slot or self._ending):
                self.hold(self._slots.request(waits=self._watch is None))
            if self._slot:
                self._slot.enter()

    def hold(self, slot: Slot) -> None:
        """Count under this place from `Runtime.queue`, and ask for no other. It comes before the first run."""
        self._slot = slot
        weakref.finalize(self, slot.release)

    def advance(self) -> Progress:
        try:
            while (progress := self._progress()) is None:
                if self._watch is None:
                    if self._slot:
                        self._slot.wait()
                    self._acquire(wait=True)
                else:
                    self._resume(self._watch)
                    self._receive(self._watch.worker.exchange(self._outgoing))
        except BaseException:
            self.close()
            raise
        return progress

    async def advance_async(self) -> Progress:
        from asyncio import to_thread

        try:
            while (
                progress := await to_thread(self._progress) if self._has_large_reply() else self._progress()
            ) is None:
                if self._watch is None:
                    if self._slot:
                        await self._slot.wait_async()
                    _ = self._acquire(wait=False) or await to_thread(self._acquire, wait=True)
                else:
                    self._resume(self._watch)
                    self._receive(await self._watch.worker.exchange_async(self._outgoing))
        except BaseException:
            self.close()
            raise
        return progress

    def answer(self, outcome: CallOutcome | None, ticket: int | None = None) -> None:
        """Answer the latest call, or an earlier one by its ticket. None leaves calls with tickets open."""
        ticket = next(reversed(self._open_tickets), 0) if ticket is None else ticket
        if not self._awaits_answer or (outcome and ticket not in self._open_tickets):
            raise ConfigurationError("No host call is waiting for an answer.")
        self._awaits_answer = False
        if outcome is None:
            self._queue(FrameKind.ANSWER, b"")
            return
        del self._open_tickets[ticket]
        self._queue(FrameKind.ANSWER, encode_outcome(outcome), TICKET.pack(ticket))

    def fork(self, *, seed: int | None = None, symbols: Mapping[str, Any] | None = None) -> Sandbox:
        """A sandbox with the same variables, files, host functions and random state, independent from here on.

        `seed` reseeds it, and `symbols` adds or replaces data and functions. Where it would not be a true copy, this
        raises `ForkUnsafe`, and this sandbox goes on as it was.
        """
        added = Symbols.of(symbols, self._already_shared)
        fork = Sandbox(
            added, seed, self._limits, self._new_worker, self._path_outside, self._register, self._slots, self._language
        )
        kept = {name: tool for name, tool in self._functions.items() if name.partition(".")[0] not in (symbols or ())}
        fork._functions, fork._paths = kept | added.functions, self._paths
        with self._turn():
            fork._adopt(self._fork_worker())
            fork._iterators = self._iterators and self._iterators.shared()
        self._register(fork)
        return fork

    def set_aside(self) -> None:
        """Stop counting towards the runtime's cap until the next run. For a sandbox that is kept in reserve."""
        if slot := self._slot:
            self._slot = None
            slot.release()

    def add(self, symbols: Mapping[str, Any], seed: int | None) -> None:
        """Give a sandbox that was kept in reserve further data and functions, and its seed."""
        added = Symbols.of(symbols, self._already_shared)
        self._functions = {**self._functions, **added.functions}
        self._queue(FrameKind.ASK, dumps_for_guest({"functions": self._offered(added), "seed": seed}))
        self._queue(FrameKind.SYMBOLS, added.data)

    @property
    def has_ended(self) -> bool:
        return bool(self._ending or (self._watch and (self._watch.kill_reason or self._watch.is_inherited)))

    async def fork_async(self, *, seed: int | None = None, symbols: Mapping[str, Any] | None = None) -> Sandbox:
        from asyncio import to_thread

        # If this is cancelled, the fork is dropped, which closes it. Others may be using the parent, so that goes on.
        return await to_thread(self.fork, seed=seed, symbols=symbols)

    def fingerprint(self) -> dict[str, str]:
        """A short hash of each global variable, and of the working folder as "(files)". Equal data hashes alike."""
        with self._turn():
            done = self._ask({"fingerprint": self._limits.seconds / 2})
        try:
            if not (failure := done.error):
                return read_fingerprint(done.value)
        except Malformed as error:
            self._end(failure := _unreadable(error))
        raise SandboxError(f"No fingerprint could be taken. {failure.message}")

    async def fingerprint_async(self) -> dict[str, str]:
        from asyncio import to_thread

        return await to_thread(self.fingerprint)

    def close(self) -> None:
        """Kill the code and delete its folder. Any thread may call this, at any time."""
        self._end(crashed("The sandbox was closed."))
        if self._iterators:
            self._iterators.wait_unless_on_a_loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
        if self._iterators:
            await self._iterators.wait_async()

    def _offered(self, symbols: Symbols) -> dict[str, str]:
        """Each function's name, and that of its result's type. Only SQL must know that before a call."""
        return {name: result_name(each) if self._language == "sql" else "" for name, each in symbols.functions.items()}

    def _serving(self, call: HostCall) -> tuple[Steps[Execution], CancelSignal]:
        # These bring in asyncio and pydantic, which a sandbox with only data does without.
        from codeagent.core.cancel import CancelSignal
        from codeagent.sandbox.host_calls import serve
        from codeagent.sandbox.iterators import Iterators

        self._iterators, cancel = self._iterators or Iterators(keeps_items=False), CancelSignal()
        return serve(self, call, self._functions, self._iterators, cancel), cancel

    def _request(self, kind: FrameKind, message: Any, code: str) -> None:
        self._check_idle()
        if ending := self._ending or (self._watch and self._watch.kill_reason):
            self._end(ending)
            self._ending = replace(ending, message=_already_ended(ending.message), traceback="", line=None)
        else:
            self._queue(kind, dumps_for_guest(message))
        if self._symbols:
            self._preloads = self._symbols.preloads_for(code)
        self._running, self._awaits_answer = True, False
        self._printed = Printed(self._limits.output_chars)
        self._line_count = code.count("\n") + 1

    def _check_idle(self) -> None:
        if self._running and not self._ending:
            raise ConfigurationError("This sandbox is still running other code. Wait for that, or open another.")

    def _queue(self, kind: FrameKind, payload: bytes, prefix: bytes = b"") -> None:
        self._outgoing.extend(map(memoryview, frame(kind, payload, prefix)))

    def _acquire(self, *, wait: bool) -> bool:
        symbols = self._symbols
        worker = self._new_worker(self._preloads, symbols.paths, wait=wait) if symbols else None
        if worker:
            self._adopt(worker)
        return worker is not None

    def _adopt(self, worker: Worker) -> None:
        self._symbols, self._watch = None, Watch(worker, self._limits)
        weakref.finalize(self, self._watch.close)
        if self._ending:  # Another thread closed the sandbox while the worker was starting.
            self._watch.close()

    def _resume(self, watch: Watch) -> None:
        watch.resume()
        if self._slot:
            self._slot.idle_since = None

    def _turn(self) -> threading.RLock:
        if self._watch and self._watch.is_inherited:
            self._ending, self._running = crashed("It belongs to the process that this one was forked from."), False
            self._asking = threading.RLock()
        return self._asking

    def _ask(self, question: dict[str, Any]) -> Execution:
        self._request(FrameKind.ASK, question, "")
        while not isinstance(progress := self.advance(), Execution):
            if isinstance(progress, HostCall):
                self._awaits_answer = False
                self._end(_unreadable("it made a host call between runs"))
        return progress

    def _fork_worker(self) -> Worker:
        self._check_idle()
        if self._symbols:
            self._preloads = self._symbols.preloads_for("")
            self._acquire(wait=True)
        if ending := self._ending or (self._watch and self._watch.kill_reason):
            raise unforkable(f"it has ended. {ending.message}")
        assert self._watch
        worker = self._watch.worker.expect_fork(ticket := int.from_bytes(os.urandom(7)))
        try:
            done = self._ask({"fork": ticket})
            if done.error:
                raise unforkable(f"it has ended. {done.error.message}")
            if done.value is not None:
                raise unforkable(printable(clip(done.value if type(done.value) is str else "it refused", 500)))
            if not worker.is_born(min(_CHECK_IN_SECONDS, self._limits.seconds)):
                self._end(crashed("Its fork did not check in."))
                raise unforkable("its fork did not check in, so both were ended")
        except BaseException:
            worker.close()
            raise
        return worker

    def _already_shared(self, path: Path) -> PurePath:
        for inside, source in self._paths.items():
            if source == path:
                return PurePosixPath(inside)
        raise unforkable(f"a fork can read no more than its parent, and {path} was not shared with that")

    def _receive(self, data: bytes) -> None:
        if data:
            self._incoming.feed(data)
        elif self._watch:
            self._end(self._watch.kill_reason or self._ending or self._watch.worker.cause_of_death())

    def _end(self, reason: ExecutionError) -> None:
        self._ending = self._ending or reason
        self._symbols = None
        if self._watch:
            self._watch.close()
        if self._slot:
            self._slot.release()
        if self._iterators:
            self._iterators.close()

    def _has_large_reply(self) -> bool:
        return self._incoming.holds_frame_over(_SLOW_TO_DECODE)

    def _progress(self) -> Progress | None:
        """The next output, host call or result in the frames received, or None if more bytes are needed."""
        if not self._running or self._awaits_answer:
            raise ConfigurationError("There is nothing to advance: start some code, or answer the open host call.")
        try:
            kind = None if self._ending else self._take_output()
            if text := self._printed.take_new(whole_lines=kind is None and not self._ending):
                return Output(text)
            if not self._ending:
                return self._reply(kind) if kind else None
        except TooLarge as error:
            self._end(over_limit(f"What the code sent to the host is too large: {error}."))
        except Malformed as error:
            self._end(_unreadable(error))
        self._running, self._outgoing, self._incoming = False, deque(), FrameReader(0)
        return Execution(stdout=self._printed.whole(), error=self._ending)

    def _take_output(self) -> FrameKind | None:
        """Move the leading OUTPUT frames to `_printed`, and return the kind of the frame after them."""
        output = bytearray()
        try:
            while (kind := self._incoming.peek()) is FrameKind.OUTPUT:
                output += self._incoming.pop()
        finally:
            self._printed.add(output)
        return kind

    def _reply(self, kind: FrameKind) -> Progress | None:
        assert self._watch
        if kind not in (FrameKind.CALL, FrameKind.DONE):
            raise Malformed(f"only the host sends {kind.name}")
        if self._outgoing and kind is FrameKind.CALL:
            raise Malformed("it made a host call before reading what it had been sent")
        self._watch.pause()
        if self._slot:
            self._slot.idle_since, self._slot.calls_the_host = time.monotonic(), kind is FrameKind.CALL
        message = loads(self._incoming.pop(), max_items=self._max_bytes // BYTES_PER_ITEM, path=self._path_outside)
        if kind is FrameKind.DONE:
            self._watch.reset()
            done = read_execution(message, self._printed.whole(), self._line_count)
            return self._finish(replace(done, stdout_alone=self._printed.without_stderr()))
        if self._watch.kill_reason:  # The worker was killed at a limit, so the call that it sent is not made.
            self._end(self._watch.kill_reason)
            return self._progress()
        call = read_host_call(message, self._functions, self._open_tickets)
        if self._language != "python" and call.name in self._functions:
            call = by_position(call, self._functions[call.name])
        if call is not NO_CALL:
            self._open_tickets[call.ticket] = None
        self._awaits_answer = True
        return call

    def _finish(self, done: Execution) -> Execution:
        self._running, self._open_tickets = False, {}
        if done.error and done.error.code is ErrorCode.SANDBOX_OOM:
            message = f"The code needed more than its {self._limits.memory_mb:,} MB of memory. {done.error.message}"
            self._end(error := replace(done.error, message=message.strip()))
            return replace(done, error=error)
        return done


def _unreadable(problem: object) -> ExecutionError:
    return crashed(f"The sandbox sent a message that the host cannot read: {problem}.")


def _already_ended(reason: str) -> str:
    opening = "This sandbox has ended; open a new one."
    return reason if reason.startswith(opening) else f"{opening} {reason}"
