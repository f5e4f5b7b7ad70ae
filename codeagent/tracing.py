"""Runs as OpenTelemetry spans and metrics, named by the GenAI conventions."""

from __future__ import annotations

import json
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

from codeagent.core.actions import Io, Steps
from codeagent.core.effects import AttendCode, CallModel, CallTool, ContinueCode, Delegate, RunCode
from codeagent.core.errors import AgentError, RunPaused, needs_extra
from codeagent.core.execution import Attended, CallOutcome, Execution
from codeagent.core.jsonable import jsonable
from codeagent.core.messages import Image, Message, Part, Pdf, ToolCall, ToolResult
from codeagent.core.model import Reply
from codeagent.core.run import Perform, Run, RunLog, Step
from codeagent.core.text import clip
from codeagent.core.usage import Usage

with needs_extra("otel", "Tracing"):
    from opentelemetry import context, metrics, trace

T = TypeVar("T")
Attributes = dict[str, Any]

LONGEST_CONTENT = 20_000
_PROVIDERS = {"google": "gcp.gemini"}
_METRIC_KEYS = ("gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model", "error.type")


class OpenTelemetry:
    """Give it to an agent as `tracing=`. The providers default to the global ones, as they do in a pickled copy.

    Prompts, replies, code, arguments, results and the text of errors are recorded only with `content=True`.
    """

    def __init__(
        self,
        *,
        content: bool = False,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self.content = content
        self._tracer = trace.get_tracer("codeagent", tracer_provider=tracer_provider)
        meter = metrics.get_meter("codeagent", meter_provider=meter_provider)
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", explicit_bucket_boundaries_advisory=[4**n for n in range(14)]
        )
        self._durations = meter.create_histogram(
            "gen_ai.client.operation.duration", "s", explicit_bucket_boundaries_advisory=[2**n / 100 for n in range(14)]
        )
        # Steps move between threads and tasks, and pause inside a stream's consumer, so no span is left current.
        self._agent_contexts: dict[RunLog, context.Context] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(OpenTelemetry, content=self.content), ()

    def __call__(self, step: Step, perform: Perform) -> Steps[Any]:
        match step.effect:
            case Delegate(run=run):
                return self._agent(run, step, perform)
            case CallModel() as call:
                return self._chat(call, step, perform)
            case CallTool() as call:
                return self._tool(call, step, perform)
            case RunCode() | ContinueCode() | AttendCode():
                return self._code(step, perform)
        return perform(step)

    def _agent(self, run: Run, step: Step, perform: Perform) -> Steps[Any]:
        attributes = {"gen_ai.agent.name": run.agent, **_model_attributes(run, "main")}
        with self._span("invoke_agent", run.agent, step, attributes) as span:
            self._agent_contexts[run.log] = span.context
            try:
                return (yield from perform(step))
            finally:
                del self._agent_contexts[run.log]
                # Not under gen_ai.usage, which backends add up over all spans.
                span.set(_usage_attributes("codeagent", run.budget.usage))

    def _chat(self, call: CallModel, step: Step, perform: Perform) -> Steps[Reply]:
        attributes = _model_attributes(step.run, call.role) | {
            "gen_ai.request.temperature": call.request.temperature,
            "gen_ai.request.stream": step.run.session.streaming,
            "gen_ai.output.type": "json" if call.request.output else "text",
        }
        with self._span("chat", step.run.model(call.role).name, step, attributes) as span:
            span.set_content("gen_ai.input.messages", lambda: _messages(call.request.messages))
            reply: Reply = yield from _inside(span.context, perform(step))
            finish = "tool_call" if reply.message.tool_calls else reply.finish
            answered_by = reply.model.partition(":")[2] or reply.model
            span.set({"gen_ai.response.model": answered_by, "gen_ai.response.finish_reasons": [finish]})
            span.set(_usage_attributes("gen_ai", reply.usage))
            span.set_content("gen_ai.output.messages", lambda: _messages([reply.message], finish_reason=finish))
            for kind, count in (("input", reply.usage.input_tokens), ("output", reply.usage.output_tokens)):
                self._tokens.record(count, span.metric_attributes() | {"gen_ai.token.type": kind})
            return reply

    def _tool(self, call: CallTool, step: Step, perform: Perform) -> Steps[CallOutcome]:
        call_id = next((use.id for use in reversed(step.run.log.tool_uses) if use.kwargs is call.kwargs), None)
        attributes = {"gen_ai.tool.name": call.name, "gen_ai.tool.type": "function", "gen_ai.tool.call.id": call_id}
        with self._span("execute_tool", call.name, step, attributes) as span:
            span.set_content("gen_ai.tool.call.arguments", lambda: dict(enumerate(call.args)) | call.kwargs)
            outcome: CallOutcome = yield from _inside(span.context, perform(step))
            if outcome.error_type:
                span.fail(outcome.error_type, outcome.error_message)
            else:
                span.set_content("gen_ai.tool.call.result", lambda: outcome.value)
            return outcome

    def _code(self, step: Step, perform: Perform) -> Steps[Any]:
        """One span for each stretch of code, from its start or a host call to its end or the next host call."""
        with self._span("execute_code", "", step, {}) as span:
            span.set_content("codeagent.code", lambda: getattr(step.effect, "code", ""))
            result = yield from perform(step)
            done = result.progress if isinstance(result, Attended) else result
            if isinstance(done, Execution) and done.error:
                span.fail(done.error.code, f"{done.error.type}: {done.error.message}")
            return result

    @contextmanager
    def _span(self, operation: str, subject: str, step: Step, attributes: Attributes) -> Iterator[_Span]:
        session = step.run.session
        log, contexts = step.run.log, self._agent_contexts
        parent = contexts.get(log) or contexts.get(log.whole or log)  # At the top, the caller's span is the parent.
        attributes = attributes | {
            "gen_ai.operation.name": operation,
            "codeagent.run_id": session.run_id,
            "codeagent.correlation_id": session.correlation_id,
        }
        kind = trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL
        started = time.monotonic()
        opened = self._tracer.start_span(f"{operation} {subject}".strip(), parent, kind, _known(attributes))
        span = _Span(opened, trace.set_span_in_context(opened, parent), attributes, self.content)
        try:
            yield span
        except RunPaused:
            span.set({"codeagent.paused": True})
            raise
        except BaseException as error:
            span.fail(error.code if isinstance(error, AgentError) else type(error).__name__, str(error))
            raise
        finally:
            opened.end()
            self._durations.record(time.monotonic() - started, span.metric_attributes())


@dataclass(slots=True)
class _Span:
    span: trace.Span
    context: context.Context
    attributes: Attributes
    with_content: bool

    def set(self, attributes: Attributes) -> None:
        self.attributes |= attributes
        self.span.set_attributes(_known(attributes))

    def set_content(self, name: str, make: Callable[[], Any]) -> None:
        if self.with_content and self.span.is_recording():
            with suppress(ValueError):  # A host function may take or give what is not data.
                value = make()
                self.set(
                    {name: clip(value, LONGEST_CONTENT) if isinstance(value, str) else json.dumps(jsonable(value))}
                )

    def fail(self, kind: str, message: str) -> None:
        self.set({"error.type": str(kind)})
        self.span.set_status(trace.StatusCode.ERROR, message if self.with_content else None)

    def metric_attributes(self) -> Attributes:
        return {key: self.attributes[key] for key in _METRIC_KEYS if key in self.attributes}


def _inside(span_context: context.Context, steps: Steps[T]) -> Steps[T]:
    """Make a span current during the I/O of `steps`, so that the spans of a tool or an HTTP client are its children."""
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    with closing(steps):
        while True:
            try:
                action = resume(value)
            except StopIteration as end:
                return cast("T", end.value)
            try:
                resume, value = steps.send, (yield _within(span_context, action) if isinstance(action, Io) else action)
            except GeneratorExit:
                raise
            except BaseException as error:
                resume, value = steps.throw, error


def _within(span_context: context.Context, io: Io[T]) -> Io[T]:
    async def awaitable(work: Callable[[], Awaitable[T]]) -> T:
        with _current(span_context):
            return await work()

    return replace(
        io,
        blocking=_current(span_context)(io.blocking) if io.blocking else None,
        awaitable=partial(awaitable, io.awaitable) if io.awaitable else None,
    )


@contextmanager
def _current(span_context: context.Context) -> Iterator[None]:
    token = context.attach(span_context)
    try:
        yield
    finally:
        context.detach(token)


def _known(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value is not None}


def _model_attributes(run: Run, role: str) -> Attributes:
    if role not in run.models:
        return {}
    model = run.model(role)
    return {"gen_ai.provider.name": _PROVIDERS.get(model.provider, model.provider), "gen_ai.request.model": model.name}


def _usage_attributes(namespace: str, usage: Usage) -> Attributes:
    counts = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read.input_tokens": usage.cached_tokens or None,
        "cache_creation.input_tokens": usage.cache_write_tokens or None,
        "reasoning.output_tokens": usage.reasoning_tokens or None,
        "cost": usage.cost,
    }
    return {f"{namespace}.usage.{name}": count for name, count in counts.items()}


def _messages(messages: Sequence[Message], **more: str) -> list[Attributes]:
    return [{"role": message.role, "parts": [_part(part) for part in message.parts], **more} for message in messages]


def _part(part: Part) -> Attributes:
    match part:
        case ToolCall():
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.arguments}
        case ToolResult():
            return {"type": "tool_call_response", "id": part.call_id, "response": clip(part.content, LONGEST_CONTENT)}
        case Image() | Pdf():
            return {"type": part.kind, "mime_type": part.media_type}
    return {"type": part.kind, "content": clip(part.text, LONGEST_CONTENT)}
