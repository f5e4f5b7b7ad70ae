"""Each method is an agent, from its arguments by name to its result."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Unpack

from codeagent.agents import prompts
from codeagent.agents.base import BaseAgent
from codeagent.agents.delegation import AgentTool
from codeagent.agents.images.encoding import ImageSource, encode_images, strictest_limits
from codeagent.agents.options import AgentOptions
from codeagent.agents.parsed import ask_typed, example_reply, reply_instructions
from codeagent.agents.proxy.examples import Example
from codeagent.agents.proxy.history import History
from codeagent.agents.proxy.interface import Interface
from codeagent.agents.proxy.method import ArgumentError, Method
from codeagent.agents.proxy.metrics import Meter, MethodMetrics
from codeagent.agents.proxy.wording import describe_method, write_call
from codeagent.core.actions import Io, Steps
from codeagent.core.effects import CallTool, Flow
from codeagent.core.errors import ErrorCode, RunPaused, ToolError
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.response import Response
from codeagent.core.run import Run
from codeagent.core.text import paragraphs
from codeagent.tools import Tool
from codeagent.tools.signature import Parameters
from codeagent.typed.envelope import envelope_of

WARMING_PER_RETRY = 0.2
WARMEST = 1.0  # Some providers take no more.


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
        history: History | None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(method, meter, model, **options)
        self.retries = retries
        self.history = history
        self.streams_items = history is None  # An unfinished loop would keep the turn from the calls in its body.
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
        if messages is None and asked is None:
            text, images = write_call(self.method, self.method.check(input))
            write = partial(self._message, text, images)
            asked = [(yield from Io(write)) if images else write()]  # Encoding a photo would hold up an event loop.
        return (yield from super().result_steps(input, run, messages, asked))

    def result(self, input: Mapping[str, Any], messages: list[Message], run: Run) -> Flow[Any]:
        call, output = messages[-1], self.method.output
        parsed = yield from ask_typed(run, output, messages, retries=self.retries, temperature=self._temperature)
        if self.history:
            self.history.messages += [call, Message.assistant(envelope_of(output).write(parsed.obj))]
        return parsed.obj

    def _temperature(self, attempt: int) -> float | None:
        """Only one that the user set is raised: some models refuse a request that names any."""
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
        models = filter(None, [self.model, self.fallback_model])
        return Message.user(text, *(encode_images(images, strictest_limits(models)) if images else ()))
