"""What all agents have in common: their settings, and the ways of calling them."""

from __future__ import annotations

import copy
import inspect
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, Unpack, cast

from codeagent.agents.delegation import AgentTool
from codeagent.agents.describer import Describer
from codeagent.agents.dialogue import to_messages
from codeagent.agents.options import (
    AgentOptions,
    BatchOptions,
    ForkOptions,
    ResumeChoices,
    ResumeOptions,
    RunOptions,
    as_store,
    reject_unknown,
)
from codeagent.batch import DEFAULT_CONCURRENCY, READ_AHEAD, Batch, Job, failed_response
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps
from codeagent.core.cancel import CancelSignal
from codeagent.core.effects import Compute, Delegate, Flow, Within
from codeagent.core.errors import AgentError, ConfigurationError, ToolError
from codeagent.core.events import Event, Finished
from codeagent.core.history import Turn
from codeagent.core.interpreter import intercept, interpret, take_step
from codeagent.core.limits import Budget, Limits, require_price
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.response import Response
from codeagent.core.run import Run, Session, Step, new_id
from codeagent.models.registry import NoModel, get_model, model_if_chosen
from codeagent.tools import Tool, Toolset, as_tool
from codeagent.tools.calls import by_name, with_toolsets_loaded
from codeagent.tools.tool import result_text

if TYPE_CHECKING:
    from codeagent.store import Difference, Store
    from codeagent.store.journalled import JournalledRun

I = TypeVar("I")  # noqa: E741
R = TypeVar("R")

# These decide whether a run succeeds, or who hears of it, but not what a successful one gives.
_NOT_DECIDING = {"limits", "store", "runtime", "approver", "approve", "on_event", "tracing", "_arguments"}


class BaseAgent(ABC, Generic[I, R]):
    """An agent from inputs `I` to results `R`. A subclass writes `flow`, and gets every way of calling from here.

    Agents are immutable and hold no run state, so one instance serves many threads and tasks.
    """

    needs_model: ClassVar[bool] = False  # Whether building it with no model is an error, and not only calling one.
    opens_slowly: ClassVar[bool] = False  # Whether its opening messages take too long to write on an event loop.
    private = False  # Whether its model may see no value of the data.
    symbols: Mapping[str, Any] = MappingProxyType({})
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        agent = super().__new__(cls)
        agent._arguments = args, kwargs  # For `replace`.
        return agent

    def __init__(self, model: Model | str | None = None, **options: Unpack[AgentOptions]) -> None:
        reject_unknown(options, AgentOptions, type(self).__name__)
        fallback, tools = options.get("fallback_model"), options.get("tools", ())
        self.model = get_model(model) if self.needs_model else model_if_chosen(model)
        self.fallback_model = None if fallback is None else get_model(fallback)
        self.prompt = options.get("prompt", "")
        self.name = options.get("name") or type(self).__name__
        self.temperature = options.get("temperature")
        self.tools = tuple(by_name(as_tool(each) for each in tools if not isinstance(each, Toolset)).values())
        self.toolsets = tuple(each for each in tools if isinstance(each, Toolset))
        self.limits = options.get("limits") or Limits()
        self.store = as_store(options.get("store"))
        self.describer = options.get("describer") or Describer()
        self.approver = options.get("approver")
        self.on_event = options.get("on_event")
        self.interceptors = tuple(options.get("interceptors", ()))
        self.tracing = options.get("tracing")
        if self.limits.dollars is not None:
            require_price(self.model)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            raise AttributeError(f"Agents are immutable, so {name!r} cannot be changed. Use agent.replace(...).")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<{self.name}>" if isinstance(self.model, NoModel) else f"<{self.name} on {self.model.id}>"

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings, which are any keywords of the constructor. It shares the model and the store."""
        args, kwargs = self._arguments
        parameters = inspect.signature(type(self).__init__).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        given |= {name: getattr(self, name) for name in ("fallback_model", "store") if name in given}
        if self._model_id and "model" in {*given, *(each.name for each in parameters)}:
            given["model"] = self.model
        given |= settings
        if further := args[len(names) :]:  # Those of a `*args`, which must follow the others by position.
            further = (*map(given.pop, names), *further)
        other = type(self)(*further, **given)
        return other if "model" in given or not self._model_id else other.with_model(self.model)

    def with_model(self, model: Model | str) -> Self:
        other = copy.copy(self)
        other.__dict__["model"] = get_model(model)
        return other

    def deciding_settings(self) -> dict[str, Any]:
        """The attributes that determine what a successful run gives."""
        return {
            name: value
            for name, value in sorted(vars(self).items())
            if name not in _NOT_DECIDING and not isinstance(getattr(type(self), name, None), cached_property)
        }

    # What a subclass writes.

    @abstractmethod
    def flow(self, input: I, messages: list[Message], run: Run) -> Flow[R]:
        """The agent's logic: yield effects, starting from the opening `messages`, and return the result."""

    def instructions(self, run: Run) -> str:
        """The system prompt."""
        return self.prompt

    def instructions_for(self, input: I, run: Run) -> str:
        """The system prompt, where it depends on the input."""
        return self.instructions(run)

    def example_messages(self) -> Sequence[Message]:
        """Messages that come between the system prompt and the history."""
        return ()

    def input_messages(self, input: I, run: Run) -> list[Message]:
        return to_messages(input)

    def input_from(self, messages: list[Message]) -> Any:
        """What a replayed or resumed `flow` gets for an input that has no JSON form, given its `input_messages`."""
        return messages

    def models_by_role(self) -> dict[str, Model | None]:
        """The models that the flow's calls may name."""
        return {"main": None if isinstance(self.model, NoModel) else self.model, "fallback": self.fallback_model}

    def complete_run(self, run: Run) -> Run:
        """The run that the opening messages and the flow get. Its toolsets are loaded by now."""
        return run

    def plain_value(self, result: R) -> Any:
        """The answer alone, without the record of how it was reached: what a calling agent or a client gets."""
        return result

    def own_words(self, input: I) -> str | None:
        """The question, if `input_messages` puts more around it."""
        return None

    def turn(self, asked: Turn, result: R, run: Run) -> Turn:
        """What a thread keeps of a run: the input and what followed, or only the last reply of another dialogue."""
        exchange, question = run.log.last_exchange, asked.messages
        end = len(self.example_messages()) + len(run.history.messages) + len(question)
        # A system prompt moves the input on by one.
        start = next((at for at in (end + 1, end) if exchange[at - len(question) : at] == question), -1)
        messages = [message for message in (*question, *exchange[start:]) if message.role != "system"]
        turn = replace(asked, messages=tuple(messages[:-1] if messages[-1].tool_calls else messages))
        if run.log.has_last_word and not (isinstance(result, str) and result not in messages[-1].text):
            return turn
        try:
            return turn.answered(result_text(self.plain_value(result), self.name))
        except ToolError:
            return turn.answered(f"(A {type(result).__name__}.)")

    # One input.

    def answer(self, input: I, **options: Unpack[RunOptions]) -> R:
        """The result; a failure is raised."""
        return self.run(input, **options).unwrap()

    async def answer_async(self, input: I, **options: Unpack[RunOptions]) -> R:
        return (await self.run_async(input, **options)).unwrap()

    def run(self, input: I, **options: Unpack[RunOptions]) -> Response[R]:
        """The result with its transcript and spend; a failure is returned."""
        run = self.new_run(options)
        return sync_driver.finish(self.steps(input, run), run.session.cancel)

    async def run_async(self, input: I, **options: Unpack[RunOptions]) -> Response[R]:
        run = self.new_run(options)
        return await async_driver.finish(self.steps(input, run), run.session.cancel)

    def stream(self, input: I, **options: Unpack[RunOptions]) -> Generator[Event, None, Response[R]]:
        """Events as they happen; the last is `Finished`. Dropping the stream cancels the run."""
        run = self.new_run(options, streaming=True)
        return sync_driver.stream(self.steps(input, run), run.session.cancel)

    def stream_async(self, input: I, **options: Unpack[RunOptions]) -> AsyncGenerator[Event, None]:
        run = self.new_run(options, streaming=True)
        return async_driver.stream(self.steps(input, run), run.session.cancel)

    def chat_messages(self, input: I, **options: Unpack[RunOptions]) -> list[Message]:
        """The messages that a run would open with."""
        run = self.new_run(options)
        if run.session.thread is not None:
            run = run.child(history=self._journalled(run).history_for(input))
        return sync_driver.finish(interpret(self._opening(input, run), run))[1]

    def respond(self, input: I, messages: Sequence[Message], **options: Unpack[RunOptions]) -> R:
        """Like `answer`, but opening with your messages in place of `chat_messages(input)`."""
        run = self.new_run(options)
        return sync_driver.finish(self.steps(input, run, messages), run.session.cancel).unwrap()

    async def respond_async(self, input: I, messages: Sequence[Message], **options: Unpack[RunOptions]) -> R:
        run = self.new_run(options)
        return (await async_driver.finish(self.steps(input, run, messages), run.session.cancel)).unwrap()

    def subflow(self, input: I, parent: Run, *, symbols: Mapping[str, Any] | None = None) -> Flow[R]:
        """This agent as a part of another's flow: `result = yield from agent.subflow(input, run)`."""
        run = self.new_run({"symbols": symbols or {}}, parent=parent)
        return (yield from Delegate(run, self._whole_flow(input, run)))

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool[..., Any]:
        """A tool that hands a task to this agent, whose spend counts towards the caller's run."""
        return AgentTool(self, name=name, description=description)

    # Many inputs.

    def run_many(self, inputs: Iterable[I], **options: Unpack[BatchOptions]) -> list[Response[R]]:
        """A response for each input, in order. A failure of one input is its failed response."""
        return list(self._batch(inputs, options, math.inf).responses())

    async def run_many_async(
        self, inputs: Iterable[I] | AsyncIterable[I], **options: Unpack[BatchOptions]
    ) -> list[Response[R]]:
        return [response async for response in self._batch(inputs, options, math.inf).responses_async()]

    def iter_many(self, inputs: Iterable[I], **options: Unpack[BatchOptions]) -> Generator[Response[R], None, None]:
        """Like `run_many`, but one at a time and in flat memory. Dropping the iterator cancels what is running."""
        return self._batch(inputs, options, READ_AHEAD).responses()

    def iter_many_async(
        self, inputs: Iterable[I] | AsyncIterable[I], **options: Unpack[BatchOptions]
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
        place = {"batch": (name, run.session.scope, run.session.thread, type(self))}
        symbols = {f"symbol {name}": value for name, value in sorted(run.symbols.items())}
        tools = {"tools": [tool.name for tool in self.tools]}
        return BatchIds(self.deciding_settings() | place | symbols | tools, run.session.context)

    # Stored runs.

    def replay(self, run_id: str, **options: Unpack[ResumeOptions]) -> Response[R]:
        """The run again, from its journal, with no model, tool or sandbox. It diverges if your prompt has changed."""
        return sync_driver.finish(*self._stored(run_id, options, ResumeOptions, "replay"))

    async def replay_async(self, run_id: str, **options: Unpack[ResumeOptions]) -> Response[R]:
        return await async_driver.finish(*self._stored(run_id, options, ResumeOptions, "replay"))

    def resume(self, run_id: str, **options: Unpack[ResumeChoices]) -> Response[R]:
        """Go on with a run that paused, failed or lost its process. No finished call is made again."""
        return sync_driver.finish(*self._stored(run_id, options, ResumeChoices, "resume"))

    async def resume_async(self, run_id: str, **options: Unpack[ResumeChoices]) -> Response[R]:
        return await async_driver.finish(*self._stored(run_id, options, ResumeChoices, "resume"))

    def fork(self, run_id: str, step: str | int, **options: Unpack[ForkOptions]) -> Response[R]:
        """A new run that takes over the steps before `step`, and is live from there."""
        return sync_driver.finish(*self._stored(None, options, ForkOptions, "fork", run_id, str(step)))

    async def fork_async(self, run_id: str, step: str | int, **options: Unpack[ForkOptions]) -> Response[R]:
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

        return JournalledRun(self, type_argument(type(self), BaseAgent), store, run)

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
        if options.get("thread") is not None:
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
        )

    def steps(self, input: I, run: Run, messages: Sequence[Message] | None = None) -> Steps[Response[R]]:
        return self.response_to(self.stored_steps(input, run, messages), run)

    def stored_steps(self, input: I, run: Run, messages: Sequence[Message] | None = None) -> Steps[R]:
        """`result_steps`, through the journal if there is a store."""
        if self.store is None:
            return (yield from self.result_steps(input, run, messages))
        return (yield from self._journalled(run).start(input, None if messages is None else to_messages(messages)))

    def result_steps(
        self, input: I, run: Run, messages: Sequence[Message] | None = None, asked: list[Message] | None = None
    ) -> Steps[R]:
        """`messages` stand for the whole opening, and `asked` for `input_messages(input)`."""
        result: R = yield from take_step(Step("", Delegate(run, self._whole_flow(input, run, messages, asked)), run))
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

    @property
    def _model_id(self) -> str:
        return "" if isinstance(self.model, NoModel) else self.model.id

    def _whole_flow(
        self, input: I, run: Run, messages: Sequence[Message] | None = None, asked: list[Message] | None = None
    ) -> Flow[R]:
        if run.budget.counts_dollars:
            for model in run.models.values():
                require_price(model)
        complete, opening = yield from self._opening(input, run, messages, asked)
        flow = self.flow(input, opening, complete)
        return (yield from flow if complete is run else Within(complete, flow))

    def _opening(
        self, input: I, run: Run, messages: Sequence[Message] | None = None, asked: list[Message] | None = None
    ) -> Flow[tuple[Run, list[Message]]]:
        loaded = yield from with_toolsets_loaded(run)

        def write() -> tuple[Run, list[Message]]:
            run = self.complete_run(loaded)
            if messages is not None:
                return run, to_messages(messages)
            system = [Message.system(text)] if (text := self.instructions_for(input, run)) else []
            earlier = [*system, *self.example_messages(), *run.history.messages]
            return run, [*earlier, *(asked or self.input_messages(input, run))]

        return (yield from Compute(write)) if self.opens_slowly else write()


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
