"""The ways of calling an agent, and one run from its options to its response."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, Unpack, cast

from codeagent.agents.definition import AgentDefinition
from codeagent.agents.delegation import AgentTool, Transferred
from codeagent.agents.dialogue import to_messages
from codeagent.agents.hooks import C, written_prompt
from codeagent.agents.options import (
    BatchOptions,
    ForkOptions,
    ResumeChoices,
    ResumeOptions,
    RunOptions,
    reject_unknown,
)
from codeagent.agents.remembering import (
    chosen_version,
    ending_system_prompt,
    learn_from,
    note_experience,
    note_outcome,
    remember,
    with_recalled,
)
from codeagent.batch import DEFAULT_CONCURRENCY, READ_AHEAD, Batch, Job, failed_response
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps
from codeagent.core.cancel import CancelSignal
from codeagent.core.effects import Compute, Delegate, Flow, Within
from codeagent.core.errors import RUN_STOPPERS, AgentError, ConfigurationError
from codeagent.core.events import Finished, StreamEvent
from codeagent.core.history import Turn
from codeagent.core.interpreter import intercept, interpret, take_step
from codeagent.core.jsonable import json_digest
from codeagent.core.limits import Budget, require_price
from codeagent.core.messages import Message
from codeagent.core.notes import noted
from codeagent.core.response import Response
from codeagent.core.run import NOTHING_RECALLED, Run, Session, Step, new_id, on_result
from codeagent.core.text import paragraphs
from codeagent.tools import Tool
from codeagent.tools.calls import with_toolsets_loaded

if TYPE_CHECKING:
    from codeagent.store import Difference, Store
    from codeagent.store.journalled import JournalledRun

I = TypeVar("I")  # noqa: E741
R = TypeVar("R")


class BaseAgent(AgentDefinition[I, R, C]):
    """An agent from inputs `I` to results `R`, with a context `C`. A subclass writes `flow`.

    Agents are immutable and hold no run state, so one instance serves many threads and tasks.
    """

    input_type: Any = None  # The annotation by which a client or a model writes the input. None: text or messages.
    notes_subagents: ClassVar[bool] = False  # See `Run`.

    # One input.

    def answer(self, input: I, **options: Unpack[RunOptions[C]]) -> R:
        """The result; a failure is raised."""
        return self.run(input, **options).unwrap()

    async def answer_async(self, input: I, **options: Unpack[RunOptions[C]]) -> R:
        return (await self.run_async(input, **options)).unwrap()

    def run(self, input: I, **options: Unpack[RunOptions[C]]) -> Response[R]:
        """The result with its transcript and spend; a failure is returned."""
        run = self.new_run(options)
        return sync_driver.finish(self.steps(input, run), run.session.cancel)

    async def run_async(self, input: I, **options: Unpack[RunOptions[C]]) -> Response[R]:
        run = self.new_run(options)
        return await async_driver.finish(self.steps(input, run), run.session.cancel)

    def stream(self, input: I, **options: Unpack[RunOptions[C]]) -> Generator[StreamEvent[R], None, Response[R]]:
        """Events as they happen; the last is `Finished`. Dropping the stream cancels the run."""
        run = self.new_run(options, streaming=True)
        return cast(
            "Generator[StreamEvent[R], None, Response[R]]",
            sync_driver.stream(self.steps(input, run), run.session.cancel),
        )

    def stream_async(self, input: I, **options: Unpack[RunOptions[C]]) -> AsyncGenerator[StreamEvent[R], None]:
        run = self.new_run(options, streaming=True)
        return cast(
            "AsyncGenerator[StreamEvent[R], None]", async_driver.stream(self.steps(input, run), run.session.cancel)
        )

    def chat_messages(self, input: I, **options: Unpack[RunOptions[C]]) -> list[Message]:
        """The messages that a run would open with."""
        run = self.new_run(options)
        if run.session.thread is not None:
            keeper = self.thread_keeper
            history = keeper.history_for(self, input, run) if keeper else self._journalled(run).history_for(input)
            run = run.child(history=history)
        run = run.child(session=replace(run.session, is_fork=True))  # So that it counts as no run of a version.
        return sync_driver.finish(interpret(self._opening(input, run), run))[1]

    def respond(self, input: I, messages: Sequence[Message], **options: Unpack[RunOptions[C]]) -> R:
        """Like `answer`, but opening with your messages in place of `chat_messages(input)`."""
        run = self.new_run(options)
        return sync_driver.finish(self.steps(input, run, messages), run.session.cancel).unwrap()

    async def respond_async(self, input: I, messages: Sequence[Message], **options: Unpack[RunOptions[C]]) -> R:
        run = self.new_run(options)
        return (await async_driver.finish(self.steps(input, run, messages), run.session.cancel)).unwrap()

    def subflow(self, input: I, parent: Run, *, symbols: Mapping[str, Any] | None = None) -> Flow[R]:
        """This agent as a part of another's flow: `result = yield from agent.subflow(input, run)`."""
        run = self.new_run({"symbols": symbols or {}}, parent=parent)
        flow = self.whole_flow(input, run)
        return (yield from Delegate(run, noted(flow, self.name, input, parent) if parent.notes_subagents else flow))

    def as_tool(
        self, name: str | None = None, description: str | None = None, *, input_type: object = None
    ) -> Tool[..., Any]:
        """A tool that hands a task to this agent, whose spend counts towards the caller's run.

        The task is validated as `input_type`, which by default is the agent's own.
        """
        return AgentTool(self, input_type, name=name, description=description)

    # Many inputs.

    def run_many(self, inputs: Iterable[I], **options: Unpack[BatchOptions[C]]) -> list[Response[R]]:
        """A response for each input, in order. A failure of one input is its failed response."""
        return list(self._batch(inputs, options, math.inf).responses())

    async def run_many_async(
        self, inputs: Iterable[I] | AsyncIterable[I], **options: Unpack[BatchOptions[C]]
    ) -> list[Response[R]]:
        return [response async for response in self._batch(inputs, options, math.inf).responses_async()]

    def iter_many(self, inputs: Iterable[I], **options: Unpack[BatchOptions[C]]) -> Generator[Response[R], None, None]:
        """Like `run_many`, but one at a time and in flat memory. Dropping the iterator cancels what is running."""
        return self._batch(inputs, options, READ_AHEAD).responses()

    def iter_many_async(
        self, inputs: Iterable[I] | AsyncIterable[I], **options: Unpack[BatchOptions[C]]
    ) -> AsyncGenerator[Response[R], None]:
        return self._batch(inputs, options, READ_AHEAD).responses_async()

    def batch_steps(self, options: RunOptions, input: I, run_id: str, cancel: CancelSignal) -> Steps[Response[R]]:
        run = self.new_run(options | {"run_id": run_id}, cancel=cancel)
        try:
            return (yield from self.steps(input, run))
        except Exception as error:
            return failed_response(error, self._model_id, run_id, run.budget.usage)

    def _batch(self, inputs: Any, options: BatchOptions, read_ahead: float) -> Batch:
        reject_unknown(options, BatchOptions, f"A batch of {self.name}")
        if options.get("run_id"):
            raise ConfigurationError("Each input of a batch gets a run_id of its own. Name the batch with batch=.")
        concurrency, progress = options.pop("concurrency", DEFAULT_CONCURRENCY), options.pop("progress", None)
        executor, name = options.pop("executor", None), options.pop("batch", None)
        ids = (lambda _: new_id()) if name is None else self._batch_ids(name, options)
        job = Job(partial(self.batch_steps, options), self._model_id)
        return Batch(job, inputs, concurrency, read_ahead, True, ids, executor, self.name, progress)

    def _batch_ids(self, name: str, options: RunOptions) -> Callable[[Any], str]:
        from codeagent.identity import BatchIds

        if self.store is None:
            raise ConfigurationError(f"batch={name!r} names results to reuse, but {self.name} has no store=.")
        run = self.new_run(options)
        place: dict[str, Any] = {"batch": (name, run.session.scope, run.session.thread, type(self))}
        symbols = {f"symbol {name}": value for name, value in sorted(run.symbols.items())}
        tools = {"tools": [tool.name for tool in self.tools]}
        if self.prompts:
            place["version"] = self.prompts.in_force(run.session.scope)
        return BatchIds(self.deciding_settings() | place | symbols | tools, run.session.context)

    # Stored runs.

    def replay(self, run_id: str, **options: Unpack[ResumeOptions[C]]) -> Response[R]:
        """The run again, from its journal, with no model, tool or sandbox. It diverges if your prompt has changed."""
        return sync_driver.finish(*self._stored(run_id, options, ResumeOptions, "replay"))

    async def replay_async(self, run_id: str, **options: Unpack[ResumeOptions[C]]) -> Response[R]:
        return await async_driver.finish(*self._stored(run_id, options, ResumeOptions, "replay"))

    def resume(self, run_id: str, **options: Unpack[ResumeChoices[C]]) -> Response[R]:
        """Go on with a run that paused, failed or lost its process. No finished call is made again."""
        return sync_driver.finish(*self._stored(run_id, options, ResumeChoices, "resume"))

    async def resume_async(self, run_id: str, **options: Unpack[ResumeChoices[C]]) -> Response[R]:
        return await async_driver.finish(*self._stored(run_id, options, ResumeChoices, "resume"))

    def fork(self, run_id: str, step: str | int, **options: Unpack[ForkOptions[C]]) -> Response[R]:
        """A new run that takes over the steps before `step`, and is live from there."""
        return sync_driver.finish(*self._stored(None, options, ForkOptions, "fork", run_id, str(step)))

    async def fork_async(self, run_id: str, step: str | int, **options: Unpack[ForkOptions[C]]) -> Response[R]:
        return await async_driver.finish(*self._stored(None, options, ForkOptions, "fork", run_id, str(step)))

    def diff(self, left: str, right: str, *, scope: str | None = None) -> list[Difference]:
        return self._require_store("diff").diff(left, right, scope=scope)

    async def diff_async(self, left: str, right: str, *, scope: str | None = None) -> list[Difference]:
        return await self._require_store("diff").diff_async(left, right, scope=scope)

    def _stored(
        self, run_id: str | None, options: Mapping[str, Any], known: type, method: str, *args: str
    ) -> tuple[Steps[Response[R]], CancelSignal]:
        """The work of that method of `JournalledRun`, which gets the options that are not those of any run."""
        reject_unknown(options, known, method)
        own = {name: value for name, value in options.items() if name not in ResumeOptions.__annotations__}
        shared = {name: value for name, value in options.items() if name not in own}
        run = self.new_run(cast("RunOptions", shared | {"run_id": run_id}))
        return self.response_to(getattr(self._journalled(run), method)(*args, **own), run), run.session.cancel

    def _journalled(self, run: Run) -> JournalledRun[I, R]:
        store = self._require_store("A stored run")
        from codeagent.store.codec import type_argument
        from codeagent.store.journalled import JournalledRun

        return JournalledRun(self, self.input_type or type_argument(type(self), BaseAgent), store, run)

    def _require_store(self, purpose: str) -> Store:
        if self.store is None:
            raise ConfigurationError(
                f'{purpose} needs a store, and {self.name} has none. Build it with store=Store("codeagent.db").'
            )
        return self.store

    # One run, from its options to its response.

    def new_run(
        self,
        options: RunOptions,
        *,
        streaming: bool = False,
        parent: Run | None = None,
        cancel: CancelSignal | None = None,
    ) -> Run:
        reject_unknown(options, RunOptions, f"A run of {self.name}")
        if options.get("thread") is not None and self.thread_keeper is None:
            self._require_store("thread=")
        interceptors = [partial(intercept, interceptor) for interceptor in self.interceptors]
        # A sub-agent inherits its caller's layers and listeners, and none of them must act twice.
        layers, listeners = (parent.layers, parent.listeners) if parent else ((), ())
        is_traced = any(type(layer) is type(self.tracing) for layer in layers)
        return Run(
            session=parent.session if parent else _new_session(options, streaming, cancel or CancelSignal()),
            agent=self.name,
            budget=Budget(self.limits.tightened(options.get("limits")), parent.budget if parent else None),
            models=MappingProxyType({role: model for role, model in self.models_by_role().items() if model}),
            depth=parent.depth + 1 if parent else 0,
            temperature=self.temperature,
            layers=(*interceptors, *([self.tracing] if self.tracing and not is_traced else []), *layers),
            listeners=(self.on_event, *listeners) if self.on_event and self.on_event not in listeners else listeners,
            approver=options.get("approver") or self.approver or (parent.approver if parent else None),
            tools=MappingProxyType({tool.name: tool for tool in self.tools}),
            toolsets=self.toolsets,
            symbols=MappingProxyType({**self.symbols, **(options.get("symbols") or {})}),
            notes_subagents=self.notes_subagents,
            recalled=parent.recalled if parent and parent.notes_subagents and not self.private else NOTHING_RECALLED,
        )

    def steps(self, input: I, run: Run, messages: Sequence[Message] | None = None) -> Steps[Response[R]]:
        return self.response_to(self.stored_steps(input, run, messages), run)

    def stored_steps(self, input: I, run: Run, messages: Sequence[Message] | None = None) -> Steps[R]:
        """`result_steps`, through the journal if there is a store."""
        if self.thread_keeper and run.session.thread is not None:
            result: R = yield from self.thread_keeper.steps(self, input, run, messages)
            return result
        if self.store is None:
            return (yield from self.result_steps(input, run, messages))
        return (yield from self._journalled(run).start(input, None if messages is None else to_messages(messages)))

    def result_steps(
        self, input: I, run: Run, messages: Sequence[Message] | None = None, asked: list[Message] | None = None
    ) -> Steps[R]:
        """`messages` stand for the whole opening, and `asked` for `input_messages(input)`."""
        result: R = yield from take_step(Step("", Delegate(run, self.whole_flow(input, run, messages, asked)), run))
        return result

    def response_to(self, work: Steps[R], run: Run) -> Steps[Response[R]]:
        started = time.monotonic()
        content, error = None, None
        try:
            content = yield from work
        except AgentError as failure:
            error = failure
        response: Response[R] = Response(
            content,
            error,
            run.budget.usage,
            tuple(run.log.transcript),
            tuple(run.log.tool_uses),
            time.monotonic() - started,
            run.log.answered_by or self._model_id,
            run.session.run_id,
            run.log.is_replayed,
        )
        if error:
            error.response = response
        yield from run.announce(Finished(response))
        return response

    def whole_flow(
        self, input: I, run: Run, messages: Sequence[Message] | None = None, asked: list[Message] | None = None
    ) -> Flow[R]:
        """The opening and then `flow`, in a run that `new_run` made."""
        if run.budget.counts_dollars:
            for model in run.models.values():
                require_price(model)
        if self.private:
            run.session.private_agents.add(run.agent)
        complete, given = run, tuple[Message, ...]()
        try:
            complete, opening = yield from self._opening(input, run, messages, asked)
            given = tuple(opening)  # The flow adds to its messages.
            flow = self.flow(input, opening, complete)
            result = yield from flow if complete is run else Within(complete, flow)
            if self.long_term_memory:
                question = self._question(input, given, run)
                yield from remember(self.long_term_memory, question, self.turn(question, result, complete), run)
        except RUN_STOPPERS:
            raise
        except Exception as error:
            yield from self._learn(input, given, complete, None if isinstance(error, Transferred) else error)
            raise
        yield from self._learn(input, given, complete, None)
        if run.depth:
            on_result.get()(self, result)
        return result

    def _learn(self, input: I, opening: Sequence[Message], run: Run, error: Exception | None) -> Flow[None]:
        if self.prompts:
            note_outcome(self.prompts, run, error)
        if self.insights and opening:
            note_experience(self.insights, self._topic(), self._question(input, opening, run), opening, run, error)
        if run.session.afterwards and not run.depth:
            yield from learn_from(run, error)

    def _topic(self) -> str:
        return json_digest([self.name, self.subject()]) if self.insights else ""

    def _with_recalled(self, input: I, opening: Sequence[Message], run: Run) -> Flow[Run]:
        if not (self.long_term_memory or self.insights):
            return run
        question = self._question(input, opening, run)
        return (yield from with_recalled(self.long_term_memory, self.insights, self._topic(), question, run))

    def _question(self, input: I, opening: Sequence[Message], run: Run) -> Turn:
        last = next((each for each in reversed(opening) if each.role == "user"), Message.user(""))
        return Turn((last,), self.own_words(input), private=self.private, speaker=run.log.speaker)

    def _opening(
        self, input: I, run: Run, messages: Sequence[Message] | None = None, asked: list[Message] | None = None
    ) -> Flow[tuple[Run, list[Message]]]:
        loaded = yield from with_toolsets_loaded(run)
        chosen = (yield from chosen_version(self.prompts, run)) if self.prompts and messages is None else None
        if tuning := chosen or self.tuning:
            loaded = loaded.child(written_prompt=paragraphs(tuning.instructions, loaded.written_prompt))
        if self.prompt_function and messages is None:
            written = yield from written_prompt(self.prompt_function, loaded)
            loaded = loaded.child(written_prompt=paragraphs(written, loaded.written_prompt))

        def write() -> tuple[Run, list[Message]]:
            run = self.complete_run(loaded)
            if messages is not None:
                return run, to_messages(messages)
            # What differs from run to run comes last, so that providers can cache the rest.
            text = paragraphs(self.instructions_for(input, run), run.written_prompt)
            system = [Message.system(text)] if text else []
            nearest = tuning.turns_for(self, input, run) if tuning else ()
            earlier = [*system, *self.example_messages(), *nearest, *run.history.messages]
            return run, [*earlier, *(asked or self.input_messages(input, run))]

        complete, opening = (yield from Compute(write)) if self.opens_slowly else write()
        if messages is None and (complete := (yield from self._with_recalled(input, opening, complete))).recalled.text:
            opening = ending_system_prompt(opening, complete.recalled.text)
        return complete, opening


def _new_session(options: RunOptions, streaming: bool, cancel: CancelSignal) -> Session:
    return Session(
        run_id=options.get("run_id") or new_id(),
        cancel=cancel,
        streaming=streaming,
        context=options.get("context"),
        scope=options.get("scope"),
        thread=options.get("thread"),
        correlation_id=options.get("correlation_id"),
    )
