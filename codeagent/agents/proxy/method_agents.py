"""Each method as an agent, from its arguments by name to its result, with its metrics."""

from __future__ import annotations

import asyncio
import operator
import threading
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, Unpack

from codeagent.agents import prompts
from codeagent.agents.base import BaseAgent
from codeagent.agents.delegation import AgentTool
from codeagent.agents.images.encoding import ImageSource, encode_images, strictest_limits
from codeagent.agents.options import AgentOptions
from codeagent.agents.parsed import ask_typed, example_reply, reply_instructions
from codeagent.agents.proxy.interface import Interface
from codeagent.agents.proxy.method import ArgumentError, Example, Method, describe_method, write_call
from codeagent.core.actions import Io, Steps
from codeagent.core.effects import CallTool, Flow
from codeagent.core.errors import ConfigurationError, ErrorCode, LimitExceeded, RunPaused, ToolError
from codeagent.core.gate import CallPolicy, Gate
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.model_calls import wait_for_slot
from codeagent.core.response import Response
from codeagent.core.run import Run
from codeagent.core.text import paragraphs
from codeagent.tools import Tool
from codeagent.tools.signature import Parameters
from codeagent.typed.envelope import envelope_of

WARMING_PER_RETRY = 0.2
WARMEST = 1.0  # Some providers refuse a higher temperature.


class MethodMetrics(NamedTuple):
    """`requests` are calls of the method, and `failures` those that raised, other than to pause.

    `attempts` are the model's replies.
    """

    requests: int = 0
    attempts: int = 0
    failures: int = 0
    tokens: int = 0
    seconds: float = 0.0


class Meter:
    """The running total of one method's metrics."""

    def __init__(self) -> None:
        self.total = MethodMetrics()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Meter], tuple[()]]:
        return Meter, ()  # A copy counts its own calls.

    def add(self, more: MethodMetrics) -> None:
        with self._lock:
            self.total = MethodMetrics(*map(operator.add, self.total, more))


class PastCalls:
    """The calls that a stateful object has answered. They run one at a time, so that each sees all before it."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._gate = Gate("history", CallPolicy(concurrency=1))
        self._threads: list[int] = []  # One for each call that is running or waiting.

    def in_turn(self, steps: Steps[Response[Any]], run: Run) -> Steps[Response[Any]]:
        slot, thread = self._gate.request_slot(), threading.get_ident()
        assert slot
        self._threads.append(thread)
        try:
            while not slot.done() and run.budget.seconds_left() > 0:
                yield from Io(self._refuse_deadlock, partial(asyncio.sleep, 0))  # Only a blocking call can deadlock.
                with suppress(LimitExceeded):  # The steps report this in their response, before they ask the model.
                    yield from wait_for_slot(slot, run)
            return (yield from steps)
        finally:
            self._threads.remove(thread)
            self._gate.release(slot)

    def _refuse_deadlock(self) -> None:
        if self._threads.count(threading.get_ident()) > 1:
            raise ConfigurationError(
                "This thread has an unfinished call of the same stateful object, so this call would wait for "
                "ever. Let the other finish first."
            )


class MethodAgent(BaseAgent[Mapping[str, Any], Any]):
    """`method` says what it takes and gives. The result of an iterator is the list of its items."""

    streams_items = False

    def __init__(self, method: Method, meter: Meter, model: Model, **options: Unpack[AgentOptions]) -> None:
        super().__init__(model, **options)
        self.method = method
        self.meter = meter

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool[..., Any]:
        """A tool with the method's own name, docstring and parameters."""
        return _MethodTool(self, name=name or self.method.name, description=description or self.method.doc)

    @abstractmethod
    def result(self, input: Mapping[str, Any], messages: list[Message], run: Run) -> Flow[Any]: ...

    def flow(self, input: Mapping[str, Any], messages: list[Message], run: Run) -> Flow[Any]:
        started, failures = time.monotonic(), 0
        try:
            return (yield from self.result(input, messages, run))
        except Exception as error:
            failures = int(not isinstance(error, RunPaused))
            raise
        finally:
            usage = run.budget.usage
            self.meter.add(
                MethodMetrics(1, usage.model_calls, failures, usage.total_tokens, time.monotonic() - started)
            )


class _MethodTool(AgentTool):
    agent: MethodAgent

    @cached_property
    def parameters(self) -> Parameters:
        return self.agent.method.parameters

    def input_of(self, call: CallTool) -> Any:
        try:
            return self.agent.method.bind(call.args, call.kwargs)
        except ArgumentError as error:
            raise ToolError(error.message, code=ErrorCode.TOOL_INVALID_ARGS) from None


class AskedMethod(MethodAgent):
    """Asks the model at each call."""

    def __init__(
        self,
        interface: Interface,
        method: Method,
        meter: Meter,
        model: Model,
        *,
        examples: Sequence[Example],
        retries: int,
        history: PastCalls | None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(method, meter, model, **options)
        self.retries = retries
        self.history = history
        # While a stateful call streamed, calls from the body of the loop over its items would wait for ever.
        self.streams_items = history is None
        self._instructions = self._system_prompt(interface)
        self._examples = [turn for example in examples for turn in self._example_turns(example)]

    def instructions(self, run: Run) -> str:
        return self._instructions

    def example_messages(self) -> Sequence[Message]:
        return [*self._examples, *self.history.messages] if self.history else self._examples

    def input_messages(self, input: Mapping[str, Any], run: Run) -> list[Message]:
        return [self._message(*write_call(self.method, self.method.check(input)))]

    def steps(self, input: Mapping[str, Any], run: Run, *args: Any, **kwargs: Any) -> Steps[Response[Any]]:
        steps = super().steps(input, run, *args, **kwargs)
        return self.history.in_turn(steps, run) if self.history else steps

    def result_steps(
        self,
        input: Mapping[str, Any],
        run: Run,
        messages: Sequence[Message] | None = None,
        asked: list[Message] | None = None,
    ) -> Steps[Any]:
        """Only a call with images leaves the event loop. With `opens_slowly`, every call would wait for a thread."""
        if messages is None and asked is None:
            text, images = write_call(self.method, self.method.check(input))
            write = partial(self._message, text, images)
            asked = [(yield from Io(write)) if images else write()]
        return (yield from super().result_steps(input, run, messages, asked))

    def result(self, input: Mapping[str, Any], messages: list[Message], run: Run) -> Flow[Any]:
        call, output = messages[-1], self.method.output
        parsed = yield from ask_typed(run, output, messages, retries=self.retries, temperature=self._temperature)
        if self.history:
            self.history.messages += [call, Message.assistant(envelope_of(output).write(parsed.obj))]
        return parsed.obj

    def _temperature(self, attempt: int) -> float | None:
        """Retries raise the temperature only if the user set one: some models refuse a request that has any."""
        start = self.temperature
        if start is None and self.fallback_model is None:
            start = getattr(getattr(self.model, "settings", None), "temperature", None)
        if start is None or attempt == 0:
            return None
        return max(start, min(round(start + attempt * WARMING_PER_RETRY, 6), WARMEST))

    def _system_prompt(self, interface: Interface) -> str:
        shown = interface.methods.values() if self.history else [self.method]
        role = prompts.PROXY_STATEFUL if self.history else prompts.PROXY
        typed = reply_instructions(self.method.output, self.describer)
        return paragraphs(
            self.prompt,
            role.format(name=interface.name, method=self.method.name),
            interface.doc,
            *(describe_method(each, self.describer) for each in shown),
            prompts.PROXY_NOTHING if self.method.returns_nothing else typed,
        )

    def _example_turns(self, example: Example) -> tuple[Message, Message]:
        note = f"{prompts.PROXY_STATEFUL_EXAMPLE} " if self.history else ""
        text, images = write_call(self.method, example.arguments)
        return self._message(note + text, images), example_reply(self.method.output, example.result)

    def _message(self, text: str, images: list[ImageSource]) -> Message:
        models = filter(None, self.models_by_role().values())
        return Message.user(text, *(encode_images(images, strictest_limits(models)) if images else ()))
