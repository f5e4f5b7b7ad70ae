"""Each method as an agent, from its arguments by name to its result, with its metrics."""

from __future__ import annotations

import operator
import threading
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Unpack, cast

from codeagent.agents import prompts
from codeagent.agents.base import BaseAgent
from codeagent.agents.delegation import AgentTool
from codeagent.agents.hooks import Validator
from codeagent.agents.images.encoding import (
    ImageSource,
    encode_examples,
    encode_images,
    strictest_limits,
)
from codeagent.agents.options import AgentOptions, RunOptions
from codeagent.agents.parsed import ask_typed, ask_whole_or_in_parts, example_reply, quotable, reply_instructions
from codeagent.agents.proxy.interface import Interface
from codeagent.agents.proxy.method import (
    ArgumentError,
    Arguments,
    Attached,
    Example,
    Method,
    describe_method,
    with_text_apart,
    write_call,
)
from codeagent.agents.proxy.state import State
from codeagent.core.actions import Io, Steps
from codeagent.core.effects import CallTool, Flow
from codeagent.core.errors import ConfigurationError, ErrorCode, ModelError, RunPaused, ToolError
from codeagent.core.messages import Message, Part, Text
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.core.text import paragraphs
from codeagent.documents.document import Document
from codeagent.documents.needs import cites, long_input_in
from codeagent.models import ImageLimits
from codeagent.tools import Tool
from codeagent.tools.signature import Parameters
from codeagent.typed.context import with_context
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


class MethodOptions(AgentOptions, total=False):
    validate: Validator[Any] | None


class MethodAgent(BaseAgent[Mapping[str, Any], Any]):
    """`method` says what it takes and gives. The result of an iterator is the list of its items."""

    streams_items = False

    def __init__(self, method: Method, meter: Meter, model: Model, **options: Unpack[MethodOptions]) -> None:
        self.validator = options.pop("validate", None)
        super().__init__(model, **cast("AgentOptions", options))
        self.method = method
        self.meter = meter

    def as_tool(
        self, name: str | None = None, description: str | None = None, *, input_type: object = None
    ) -> Tool[..., Any]:
        """A tool with the method's own name, docstring and parameters."""
        if input_type is not None:
            raise ConfigurationError(f"{self.method.name} takes its own parameters, so its tool takes no input_type=.")
        return _MethodTool(self, name=name or self.method.name, description=description or self.method.doc)

    def arguments_of(self, input: Mapping[str, Any], run: Run) -> Arguments:
        return with_context(run.session.context, self.method.check, input)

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
        state: State | None,
        **options: Unpack[MethodOptions],
    ) -> None:
        super().__init__(method, meter, model, **options)
        self.retries = retries
        self.state = state
        # While a stateful call streamed, calls from the body of the loop over its items would wait for ever.
        # An item that was given out could not be taken back if a validator, or a quote's check, refused the list.
        self.streams_items = state is None and self.validator is None and not cites(method.output)
        self._instructions = self._system_prompt(interface)
        self._examples = self._example_turns(examples)

    def instructions(self, run: Run) -> str:
        return self._instructions

    def example_messages(self) -> Sequence[Message]:
        return self._examples

    def example_reply(self, output: Any, run: Run) -> Message:
        return super().example_reply(output, run) if self.state else example_reply(self.method.output, output)

    def input_messages(self, input: Mapping[str, Any], run: Run) -> list[Message]:
        return [self._message(*write_call(self.method, self.arguments_of(input, run)))]

    def new_run(self, options: RunOptions, **kwargs: Any) -> Run:
        if self.state and options.get("scope") is None:
            options = options | {"scope": self.state.scope}
        return super().new_run(options, **kwargs)

    def result_steps(
        self,
        input: Mapping[str, Any],
        run: Run,
        messages: Sequence[Message] | None = None,
        asked: list[Message] | None = None,
    ) -> Steps[Any]:
        """Only a call with files leaves the event loop. With `opens_slowly`, every call would wait for a thread."""
        if messages is None and asked is None:
            text, files = write_call(self.method, self.arguments_of(input, run))
            write = partial(self._message, text, files)
            asked = [(yield from Io(write)) if files else write()]
        return (yield from super().result_steps(input, run, messages, asked))

    def result(self, input: Mapping[str, Any], messages: list[Message], run: Run) -> Flow[Any]:
        if self.state:
            return (yield from self.state.answer(partial(self._answer_after, messages, run)))
        return (yield from self._ask(messages, run))

    def _ask(self, messages: list[Message], run: Run) -> Flow[Any]:
        output, opening = self.method.output, [*messages[:-1], with_text_apart(messages[-1])]
        ask = partial(ask_typed, temperature=self._temperature, sources=quotable(output, opening))
        long_input = long_input_in(opening)
        if self.state or (long_input and long_input.position == 0):  # Neither a state nor the call's JSON is ever cut.
            long_input = None
        asking = ask_whole_or_in_parts(
            ask, run, output, messages, long_input, retries=self.retries, validate=self.validator
        )
        return (yield from asking).obj

    def _answer_after(
        self, messages: list[Message], run: Run, past: Sequence[Message]
    ) -> Flow[tuple[Any, list[Message]]]:
        *opening, call = messages
        try:
            result = yield from self._ask([*opening, *past, call], run)
        except ModelError as error:
            if error.code != ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED or not past:
                raise
            raise ModelError(
                f"This call of {self.name} and the {len(past) // 2:,} before it do not fit the model's context, and "
                "a state is never shortened. Use a model with a larger context, or start a new state.",
                code=error.code,
            ) from error
        return result, [call, Message.assistant(envelope_of(self.method.output).write(result))]

    def _temperature(self, attempt: int) -> float | None:
        """Retries raise the temperature only if the user set one: some models refuse a request that has any."""
        start = self.temperature
        if start is None and self.fallback_model is None:
            start = getattr(getattr(self.model, "settings", None), "temperature", None)
        if start is None or attempt == 0:
            return None
        return max(start, min(round(start + attempt * WARMING_PER_RETRY, 6), WARMEST))

    def _system_prompt(self, interface: Interface) -> str:
        shown = interface.methods.values() if self.state else [self.method]
        role = prompts.PROXY_STATEFUL if self.state else prompts.PROXY
        typed = reply_instructions(self.method.output, self.describer)
        return paragraphs(
            self.prompt,
            role.format(name=interface.name, method=self.method.name),
            interface.doc,
            *(describe_method(each, self.describer) for each in shown),
            prompts.PROXY_NOTHING if self.method.returns_nothing else typed,
        )

    def _example_turns(self, examples: Sequence[Example]) -> list[Message]:
        note = f"{prompts.PROXY_STATEFUL_EXAMPLE} " if self.state else ""
        calls = [write_call(self.method, example.arguments) for example in examples]
        sources = [image for _, files in calls for image in _images(files)]
        encoded = encode_examples(sources, self._image_limits())
        turns = []
        for example, (text, files) in zip(examples, calls, strict=True):
            turns.append(_call_turn(note + text, [next(encoded) for _ in _images(files)], files))
            turns.append(example_reply(self.method.output, example.result))
        return turns

    def _message(self, text: str, files: list[Attached]) -> Message:
        images = encode_images(_images(files), self._image_limits(), beside=self._examples) if files else []
        return _call_turn(text, images, files)

    def _image_limits(self) -> ImageLimits:
        return strictest_limits(filter(None, self.models_by_role().values()))


def _images(files: list[Attached]) -> list[ImageSource]:
    return [each for each in files if not isinstance(each, Document)]


def _call_turn(text: str, images: list[list[Part]], files: list[Attached]) -> Message:
    """The text refers to images by number. Once one is in parts, a model can no longer count them off."""
    if any(len(parts) > 1 for parts in images):
        images = [[Text(f"<image {number}>:"), *parts] for number, parts in enumerate(images, 1)]
    documents = [each for each in files if isinstance(each, Document)]
    pdfs: list[list[Part]] = [
        [Text(f"\n<document {number}>:\n"), each.part()] for number, each in enumerate(documents, 1)
    ]
    return Message.user(text, *(part for parts in (*images, *pdfs) for part in parts))
