"""One run of an agent that has a store: how it begins, who holds it, and how it ends."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from codeagent.core.actions import Steps, sleep
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, InputError, RunPaused, StoreError
from codeagent.core.history import History, Summary, Turn, Window
from codeagent.core.interpreter import take_step
from codeagent.core.messages import Message, encodes_as_png
from codeagent.core.run import Run
from codeagent.core.summaries import announce_cuts, condensed
from codeagent.core.text import clip
from codeagent.core.usage import NO_USAGE, Usage
from codeagent.identity import agent_marks, fingerprint
from codeagent.sandbox import values
from codeagent.sandbox.symbols import symbol_kind
from codeagent.store import rewind
from codeagent.store.codec import Codec, error_to_json, from_json, to_json
from codeagent.store.journal import Journal
from codeagent.store.recorder import Recorder, in_time
from codeagent.store.records import Json, RunStatus, StepRecord
from codeagent.store.replayer import Replayer
from codeagent.store.runs import Lease, StoredRun, questions_in
from codeagent.store.store import Store
from codeagent.store.turns import UNFINISHED, Journallable, asked_turn, room_for, unanswered
from codeagent.typed.context import as_in_format

I = TypeVar("I")  # noqa: E741
R = TypeVar("R")

JOURNAL_FORMAT = 5  # Raised when a flow's steps change. A run keeps the steps of the format that it began under.
LONGEST_TITLE = 200
POLLS_PER_LEASE = 40


@dataclass(frozen=True, slots=True)
class Opening:
    """What a run starts from. The input is in `input` if JSON gives it back exactly, and else in `asked`.

    `messages` are those given to `respond`. `window` and `summary` are what the run is shown of its thread, and
    `usage` is what that summary cost. `seed` is that of the run which it was forked from. `symbols` is a fingerprint of
    the data that the sandbox gets copies of, and `context` the type of the run's context. Two openings are equal if
    they have the same input.
    """

    input: Any = None
    asked: list[Message] | None = None
    messages: list[Message] | None = None
    window: Window | None = field(default=None, compare=False)
    summary: Summary = field(default=Summary(), compare=False)
    usage: Usage = field(default=NO_USAGE, compare=False)
    seed: int | None = None
    symbols: str | None = field(default=None, compare=False)
    context: str | None = field(default=None, compare=False)
    format: int = field(default=1, compare=False)
    data: str | None = field(default=None, compare=False)  # Format 1's fingerprint, which cannot be made again.


class JournalledRun(Generic[I, R]):
    def __init__(self, agent: Journallable[I, R], input_type: Any, store: Store, run: Run) -> None:
        self._agent = agent
        self._input_type = input_type
        self._run = run
        self._run_id, self._scope, self._thread_name = run.session.run_id, run.session.scope, run.session.thread
        self._runs, self._threads, self._database = store.run_rows, store.thread_rows, store.database
        self._codec = Codec(values.dumps_for_guest, values.loads_for_guest)

    # The four ways to begin.

    def start(self, input: I, messages: list[Message] | None) -> Steps[R]:
        lease, opening, thread = yield from in_time(self._run, self._create, input, messages)
        if thread is not None:
            opening = yield from self._with_summary_kept(opening, thread)
            lease = yield from in_time(self._run, self._insert, input, opening, thread, None, [])
        if lease:
            return (yield from self._live(lease, input, opening, thread, adds_turn=True))
        stored = yield from self._get(self._run_id)
        recorded = from_json(stored.opening, Opening)
        has_other_data = recorded.symbols not in (None, opening.symbols)
        is_own = (stored.record.agent, stored.record.thread) == (self._agent.name, self._thread_name)
        if recorded != opening and recorded.asked:
            asked = yield from in_time(self._run, self._asked_as_then, input, recorded.format)
            opening = replace(opening, asked=asked)
        if recorded != opening or has_other_data or not is_own:
            raise StoreError(
                f"Run {self._run_id} exists already, with another input, data, thread or agent. Use another run_id.",
                code=ErrorCode.RUN_CONFLICT,
            )
        return (yield from self._go_on(stored, input, {}, ()))

    def replay(self) -> Steps[R]:
        stored = yield from self._get(self._run_id)
        return (yield from self._replay(stored, self._input_of(from_json(stored.opening, Opening)), strict=True))

    def resume(self, results: Mapping[str, Any] = MappingProxyType({}), rerun: Collection[str] = ()) -> Steps[R]:
        stored = yield from self._get(self._run_id)
        if results or rerun:
            steps = yield from in_time(self._run, self._runs.steps, stored.key)
            in_flight = [step.step for step in steps if step.kind == "CallTool" and step.outcome is None]
            for step in {*results, *rerun}.difference(in_flight):
                raise InputError(f"No call is in flight at step {step!r}. In flight: {', '.join(in_flight) or 'none'}.")
        return (yield from self._go_on(stored, self._input_of(from_json(stored.opening, Opening)), results, rerun))

    def fork(self, source_id: str, path: str, **changes: Any) -> Steps[R]:
        source = yield from self._get(source_id)
        steps = yield from in_time(self._run, self._runs.steps, source.key)
        kept = rewind.before(steps, path)
        if "result" in changes:
            kept.append(rewind.with_result(steps, path, changes["result"], self._codec))
        kept = rewind.without_spent_approvals(kept, steps)
        opening = from_json(source.opening, Opening)
        self._require_what_it_had(source_id, opening)
        input = changes["input"] if "input" in changes else self._input_of(opening)
        if "input" in changes:
            given = self._opening_of(input)
            opening = replace(opening, input=given.input, asked=given.asked, messages=None)
        seeds = (step.effect["seed"] for step in steps if step.kind == "OpenSandbox")
        opening = replace(opening, seed=next(seeds, None))
        lease = yield from in_time(self._run, self._insert, input, opening, source.thread, source_id, kept)
        assert lease, "a fork has a new id"
        self._take_place(source.record.thread, is_fork=True)
        return (yield from self._live(lease, input, opening, source.thread, kept, adds_turn=False))

    def history_for(self, input: I) -> History:
        thread = self._threads.find(self._thread_name or "", self._scope)
        if thread is None:
            return History()
        return self._threads.history(thread, *self._fit(thread, input), private=self._agent.private)

    # The opening.

    def _opening_of(self, input: I) -> Opening:
        with suppress(Exception):  # An input may be anything, and its type may be one that pydantic cannot handle.
            data = to_json(input, self._input_type)
            if type(restored := self._read_input(data)) is type(input) and restored == input:
                return Opening(input=data)
        return Opening(asked=self._agent.input_messages(input, self._run))

    def _asked_as_then(self, input: I, format: int) -> list[Message] | None:
        context = copy_context()
        context.run(encodes_as_png.set, True)
        return context.run(as_in_format, format, self._opening_of, input).asked

    def _read_input(self, data: Any) -> Any:
        """Fields are written by name. Where the type is only that of the class, stored runs rely on aliases failing."""
        return from_json(data, self._input_type, by_name=True if self._agent.input_type else None)

    def _input_of(self, opening: Opening) -> Any:
        if opening.asked is not None:
            return self._agent.input_from(opening.asked)
        try:
            return self._read_input(opening.input)
        except (TypeError, ValueError):
            raise InputError(
                f"The run's input, {clip(repr(opening.input), 200)}, is not one for {self._agent.name}."
            ) from None

    def _data_symbols(self) -> dict[str, Any]:
        return {name: each for name, each in sorted(self._run.symbols.items()) if symbol_kind(each) in ("data", "path")}

    def _data_fingerprint(self) -> str | None:
        data = self._data_symbols()
        with suppress(Exception):  # What cannot be walked is not data, and the sandbox will say so.
            return fingerprint(data).hex() if data else None
        return None

    def _fit(self, thread: int, input: I, asked: list[Message] | None = None) -> tuple[Window, Summary]:
        return self._threads.fit(thread, room_for(self._agent, input, self._run, asked), private=self._agent.private)

    def _create(self, input: I, messages: list[Message] | None) -> tuple[Lease | None, Opening, int | None]:
        """A run in a thread is inserted later, once its history is known."""
        context = self._run.session.context
        opening = replace(
            self._opening_of(input),
            messages=messages,
            symbols=self._data_fingerprint(),
            context=None if context is None else type(context).__name__,
            format=JOURNAL_FORMAT,
        )
        if self._thread_name is None:
            return self._insert(input, opening, None, None, []), opening, None
        thread = self._threads.open(self._thread_name, self._scope)
        if messages is None:
            window, summary = self._fit(thread, input, opening.asked)
            opening = replace(opening, window=window, summary=summary)
        return None, opening, thread

    def _with_summary_kept(self, opening: Opening, thread: int) -> Steps[Opening]:
        if not (opening.window and opening.summary.through):
            return opening
        summary = yield from condensed(opening.summary, opening.window.room, self._run, take_step)
        yield from in_time(
            self._run, self._threads.keep_summary, thread, opening.summary, summary, private=self._agent.private
        )
        return replace(opening, summary=summary, usage=self._run.budget.usage)

    def _insert(
        self, input: I, opening: Opening, thread: int | None, source: str | None, kept: list[StepRecord]
    ) -> Lease | None:
        stored = to_json(opening, Opening)
        if (title := self._agent.own_words(input)) is None:
            title = (questions_in(stored["asked"] or stored["input"]) or [str(input)])[-1]
        label = {"agent": self._agent.name, "title": title[:LONGEST_TITLE], "forked_from": source}
        label |= agent_marks(self._agent)
        return self._runs.create(self._run_id, self._scope, thread, label, stored, kept)

    # Taking over a run that exists.

    def _get(self, run_id: str) -> Steps[StoredRun]:
        return in_time(self._run, self._runs.get, run_id, self._scope)

    def _take_place(self, thread: str | None, *, is_fork: bool) -> None:
        self._run = self._run.child(session=replace(self._run.session, thread=thread, is_fork=is_fork))

    def _require_what_it_had(self, run_id: str, opening: Opening) -> None:
        """Checked before any step, or an approved call would fail for want of it and spend its approval."""
        if opening.context and self._run.session.context is None:
            raise ConfigurationError(f"Run {run_id} had a context ({opening.context}). Pass it again as context=.")
        if opening.symbols and not self._data_symbols():
            raise ConfigurationError(f"Run {run_id} had data among its symbols. Pass it again as symbols=.")

    def _go_on(self, stored: StoredRun, input: I, results: Mapping[str, Any], rerun: Collection[str]) -> Steps[R]:
        """Wait for the lease to run out, and take it. If it is renewed meanwhile, its holder is still alive."""
        opening, adds_turn = from_json(stored.opening, Opening), stored.record.forked_from is None
        self._take_place(stored.record.thread, is_fork=not adds_turn)
        while stored.record.status != "succeeded":
            self._require_what_it_had(self._run_id, opening)
            if lease := (yield from in_time(self._run, self._runs.claim, stored)):
                kept = yield from in_time(self._run, self._reopen, lease, stored, results, rerun)
                return (yield from self._live(lease, input, opening, stored.thread, kept, adds_turn=adds_turn))
            yield from sleep(self._runs.lease_seconds / POLLS_PER_LEASE, self._run.session.cancel)
            seen, stored = stored.lease_until, (yield from self._get(self._run_id))
            if stored.lease_until not in (seen, None):
                raise StoreError(
                    f"Run {self._run_id} is running elsewhere.", code=ErrorCode.RUN_CONFLICT, retryable=True
                )
        return (yield from self._replay(stored, input))

    def _reopen(
        self, lease: Lease, stored: StoredRun, results: Mapping[str, Any], rerun: Collection[str]
    ) -> list[StepRecord]:
        steps = self._runs.steps(lease.key)
        in_flight = {step.step for step in steps if step.outcome is None}
        for path in in_flight.intersection(results):
            self._runs.write_steps(lease, ended=[rewind.with_result(steps, path, results[path], self._codec)])
        again = in_flight.intersection(rerun).difference(results)
        self._runs.reopen(lease, again | rewind.to_try_again(steps, stored.record.error))
        return self._runs.steps(lease.key)

    # The run itself.

    def _replay(self, stored: StoredRun, input: I, *, strict: bool = False) -> Steps[R]:
        self._run.log.is_replayed = True
        steps = yield from in_time(self._run, self._runs.steps, stored.key)
        opening, prompt = from_json(stored.opening, Opening), self._agent.prompt.strip() if strict else None
        journal = Replayer(stored.record, steps, self._codec, prompt, is_latest=opening.format == JOURNAL_FORMAT)
        run = yield from self._journalled(journal, opening, stored.thread, steps)
        return (yield from self._through(journal, input, opening, run))

    def _live(
        self,
        lease: Lease,
        input: I,
        opening: Opening,
        thread: int | None,
        kept: Sequence[StepRecord] = (),
        *,
        adds_turn: bool,
    ) -> Steps[R]:
        own_thread = thread if adds_turn else None

        def before_effect() -> Steps[None]:
            """Should the process die now, the thread still says that the call was begun."""
            assert own_thread is not None
            yield from in_time(self._run, self._note_unfinished, lease, own_thread, input, opening)

        journal = Recorder(self._runs, lease, kept, self._codec, None if own_thread is None else before_effect)
        with self._runs.renewing(lease):
            try:
                run = yield from self._journalled(journal, opening, thread, kept)
                result = yield from self._through(journal, input, opening, run)
            except GeneratorExit:
                raise
            except BaseException as error:
                # The thread changes only if the run took a step, and got past all the steps that it had recorded.
                has_news = own_thread is not None and journal.has_steps and journal.is_caught_up
                turn = unanswered(self._asked(input, opening), error) if has_news else None
                with suppress(StoreError):  # The first error is the one to tell, and the lease runs out by itself.
                    yield from in_time(self._run, self._end, journal, *_ending(error), own_thread, turn)
                raise
            turn = None if own_thread is None else self._agent.turn(self._asked(input, opening), result, run)
            yield from in_time(self._run, self._end, journal, "succeeded", None, own_thread, turn)
        return result

    def _asked(self, input: I, opening: Opening) -> Turn:
        return asked_turn(self._agent, input, self._run, opening.asked)

    def _journalled(
        self, journal: Journal, opening: Opening, thread: int | None, recorded: Sequence[StepRecord]
    ) -> Steps[Run]:
        """The run with the journal among its layers, and with the history and seed that it was started with."""
        run, history = self._run, self._run.history
        if run.budget.usage == NO_USAGE:  # If not, the summary was made just now and is counted already.
            run.budget.spend(opening.usage)
        if thread is not None and opening.window:
            read = partial(self._threads.history, thread, opening.window, opening.summary, private=self._agent.private)
            history = yield from in_time(run, read)
            self._codec.note_history(history.messages)
            yield from announce_cuts(run.child(history=history))
        session = replace(
            run.session,
            seed=opening.seed,
            journal_format=opening.format,
            outermost=journal.outermost,
            recorded_tools=frozenset(step.effect["name"] for step in recorded if step.kind == "CallTool"),
            was_denied=journal.was_denied if any(step.outcome == {"result": False} for step in recorded) else None,
        )
        # Tracing goes inside, so that a step which the journal answers is not counted as a call and its tokens.
        tracing = [layer for layer in run.layers if layer is self._agent.tracing]
        layers = (*(layer for layer in run.layers if layer not in tracing), journal, *tracing)
        return run.child(session=session, layers=layers, history=history)

    def _through(self, journal: Journal, input: I, opening: Opening, run: Run) -> Steps[R]:
        try:
            result = yield from self._agent.result_steps(input, run, opening.messages, opening.asked)
        except RunPaused:
            yield from journal.end(run)  # Raises the error again, now with all that is pending.
            raise
        yield from journal.end(run)
        return result

    def _note_unfinished(self, lease: Lease, thread: int, input: I, opening: Opening) -> None:
        """Parallel calls take turns here, so that the run has one note and the last to be written lists them all."""
        with self._database.transaction() as connection:
            self._runs.lock(connection, lease)
            self._threads.put_turn(connection, thread, lease.key, self._asked(input, opening).answered(UNFINISHED))

    def _end(
        self, journal: Recorder, status: RunStatus, error: Json | None, thread: int | None, turn: Turn | None
    ) -> None:
        """One transaction, so that a thread gets each run's turn exactly once."""
        lease = journal.lease
        journal.writer.flush()  # Cancelled branches may have left steps there.
        with self._database.transaction() if turn else self._database.connect() as connection:
            self._runs.release(connection, lease, status, {"usage": asdict(self._run.budget.usage), "error": error})
            if turn and thread is not None:
                self._threads.put_turn(connection, thread, lease.key, turn)


def _ending(error: BaseException) -> tuple[RunStatus, Json | None]:
    if isinstance(error, AgentError):
        return "paused" if isinstance(error, RunPaused) else "failed", error_to_json(error)
    if isinstance(error, Exception):  # Its text is not ours, and may hold a secret.
        message = f"The run raised {type(error).__name__}."
        return "failed", error_to_json(AgentError(message, code=ErrorCode.UNEXPECTED_ERROR))
    return "interrupted", None
