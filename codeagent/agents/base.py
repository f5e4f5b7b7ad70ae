"""What all agents have in common: their settings, and the ways of calling them."""

from __future__ import annotations

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, Unpack

from codeagent.agents.batch import Batching
from codeagent.agents.describer import Describer
from codeagent.agents.dialogue import to_messages
from codeagent.agents.durable import Durable, as_store
from codeagent.agents.options import AgentOptions, RunOptions, ThreadSession, reject_unknown
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps
from codeagent.core.effects import Compute, Delegate, Flow
from codeagent.core.errors import AgentError
from codeagent.core.events import Event, Finished
from codeagent.core.interpreter import intercept, interpret, take_step
from codeagent.core.limits import Budget, Limits, require_price
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.response import Response
from codeagent.core.run import Run, Session, Step, new_id
from codeagent.models import get_model
from codeagent.tools import Toolset, as_tool
from codeagent.tools.calls import by_name, load_toolsets

if TYPE_CHECKING:
    from codeagent.tools import Tool

I = TypeVar("I")  # noqa: E741
R = TypeVar("R")


class BaseAgent(ABC, Batching[I, R], Durable[I, R], Generic[I, R]):
    """An agent from inputs `I` to results `R`. A subclass writes `flow`, and gets every way of calling from here.

    Agents are immutable and hold no run state, so one instance serves many threads and tasks.
    """

    opens_slowly: ClassVar[bool] = False  # Whether its opening messages take too long to write on an event loop.

    def __init__(self, model: Model | str | None = None, **options: Unpack[AgentOptions]) -> None:
        reject_unknown(options, AgentOptions, type(self).__name__)
        fallback, tools = options.get("fallback_model"), options.get("tools", ())
        self.model = get_model(model)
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
            raise AttributeError(f"Agents are immutable, so {name!r} cannot be changed. Build another agent.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<{self.name} on {self.model.id}>"

    def with_model(self, model: Model | str) -> Self:
        other = copy.copy(self)
        other.__dict__["model"] = get_model(model)
        return other

    # What a subclass writes.

    @abstractmethod
    def flow(self, input: I, messages: list[Message], run: Run) -> Flow[R]:
        """The agent's logic: yield effects, starting from the opening `messages`, and return the result."""

    def instructions(self, run: Run) -> str:
        """The system prompt."""
        return self.prompt

    def example_messages(self) -> Sequence[Message]:
        """Turns that come between the system prompt and the conversation."""
        return ()

    def input_messages(self, input: I, run: Run) -> list[Message]:
        return to_messages(input)

    def input_from(self, messages: list[Message]) -> Any:
        """What a replayed or resumed `flow` gets for an input that has no JSON form, given its `input_messages`."""
        return messages

    def prepare(self, run: Run) -> None:
        """Add to a new run what this agent's effects refer to, such as a further model."""

    def equip(self, run: Run) -> None:
        """The same, once the run's toolsets have loaded and before its opening messages are written. It may fail."""

    def plain_value(self, result: R) -> Any:
        """The answer alone, without the record of how it was reached: what a calling agent or a client gets."""
        return result

    # Ways of calling.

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
        if isinstance(run.session, ThreadSession):
            run.history = self._journalled(run).history_for(input)
        return sync_driver.finish(interpret(self._opening(input, run), run))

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
        from codeagent.agents.delegation import AgentTool

        return AgentTool(self, name=name, description=description)

    # One run, from its options to its response.

    def new_run(self, options: RunOptions, *, streaming: bool = False, parent: Run | None = None) -> Run:
        reject_unknown(options, RunOptions, f"A run of {self.name}")
        if options.get("thread") is not None:
            self._require_store("thread=")
        interceptors = [partial(intercept, interceptor) for interceptor in self.interceptors]
        # A sub-agent inherits its caller's layers and listeners, and none of them must act twice.
        layers, listeners = (parent.layers, parent.listeners) if parent else ((), ())
        is_traced = any(type(layer) is type(self.tracing) for layer in layers)
        run = Run(
            session=parent.session if parent else _new_session(options, streaming),
            agent=self.name,
            models={"main": self.model} | ({"fallback": self.fallback_model} if self.fallback_model else {}),
            budget=Budget(self.limits.tightened(options.get("limits")), parent.budget if parent else None),
            depth=parent.depth + 1 if parent else 0,
            temperature=self.temperature,
            layers=[*interceptors, *([self.tracing] if self.tracing and not is_traced else []), *layers],
            listeners=[self.on_event, *listeners] if self.on_event and self.on_event not in listeners else listeners,
            approver=options.get("approver") or self.approver or (parent.approver if parent else None),
            tools={tool.name: tool for tool in self.tools},
            toolsets=self.toolsets,
            symbols=options.get("symbols") or {},
        )
        self.prepare(run)
        return run

    def steps(self, input: I, run: Run, messages: Sequence[Message] | None = None) -> Steps[Response[R]]:
        if self.store is None:
            return self.response_to(self.result_steps(input, run, messages), run)
        return self.response_to(self._journalled(run).start(input, messages), run)

    def result_steps(
        self, input: I, run: Run, messages: Sequence[Message] | None = None, asked: list[Message] | None = None
    ) -> Steps[R]:
        """`messages` stand for the whole opening, and `asked` for `input_messages(input)`."""
        return take_step(Step("", Delegate(run, self._whole_flow(input, run, messages, asked)), run))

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
            tuple(run.transcript),
            tuple(run.tool_uses),
            time.monotonic() - started,
            run.answered_by or self.model.id,
            run.session.run_id,
        )
        if error:
            error.response = response
        yield from run.announce(Finished(response))
        return response

    def _whole_flow(
        self, input: I, run: Run, messages: Sequence[Message] | None = None, asked: list[Message] | None = None
    ) -> Flow[R]:
        if run.budget.counts_dollars:
            for model in run.models.values():
                require_price(model)
        return (yield from self.flow(input, (yield from self._opening(input, run, messages, asked)), run))

    def _opening(
        self, input: I, run: Run, messages: Sequence[Message] | None = None, asked: list[Message] | None = None
    ) -> Flow[list[Message]]:
        yield from load_toolsets(run, self.toolsets)

        def write() -> list[Message]:
            self.equip(run)
            if messages is not None:
                return to_messages(messages)
            system = [Message.system(text)] if (text := self.instructions(run)) else []
            return [*system, *self.example_messages(), *run.history, *(asked or self.input_messages(input, run))]

        return (yield from Compute(write)) if self.opens_slowly else write()


def _new_session(options: RunOptions, streaming: bool) -> Session:
    thread = options.get("thread")
    kind = Session if thread is None else partial(ThreadSession, thread=thread)
    return kind(
        run_id=options.get("run_id") or new_id(),
        streaming=streaming,
        context=options.get("context"),
        scope=options.get("scope"),
        correlation_id=options.get("correlation_id"),
    )
