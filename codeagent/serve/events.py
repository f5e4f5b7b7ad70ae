"""A run as AG-UI events, for both SSE and WebSocket. Only what the policy shows is sent."""

from __future__ import annotations

import json
from collections import Counter, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import fields
from typing import Any

from ag_ui import core as ui

from codeagent.core import events
from codeagent.core.execution import CallOutcome, Execution
from codeagent.core.jsonable import jsonable
from codeagent.core.run import new_id
from codeagent.core.text import clip
from codeagent.serve.contracts import AgentContract, Picture
from codeagent.serve.runs import Failure, Pending, Reply, Unfinished, failure_of, sendable
from codeagent.teams import Interventions

Events = Iterator[ui.BaseEvent]
Sender = Callable[[ui.BaseEvent], Awaitable[None]]
RunStream = AsyncGenerator[events.Event | Reply, None]

LONGEST_RESULT = 100_000
LONGEST_DATA_AS_TEXT = 20_000  # A client sends its messages back with every request.

_DECISION = {"type": "object", "properties": {"approved": {"type": "boolean"}}, "required": ["approved"]}
_WAITING = {
    "approval": "A step needs approval.",
    "outcome_unknown": "It is not known whether a step took effect.",
    "wait": "The run waits until a time.",
}


def error_event(failure: Failure) -> ui.RunErrorEvent:
    return ui.RunErrorEvent(code=failure.problem.code, message=failure.problem.message)


def json_or_type(value: Any) -> Any:
    """The value as JSON data, or its type's name if it has no such form."""
    try:
        return sendable(jsonable(value))
    except ValueError:
        return f"<{type(value).__name__}>"


class RunEvents:
    """Sends one run as AG-UI events. The ids are the client's, and `history` is what the client already shows."""

    def __init__(
        self, contract: AgentContract, thread_id: str, run_id: str, history: Sequence[ui.Message] = ()
    ) -> None:
        self._contract = contract
        self._show = contract.policy.show
        self._ids: dict[str, Any] = {"thread_id": thread_id, "run_id": run_id}
        self._unsent: deque[ui.BaseEvent] = deque([ui.RunStartedEvent(**self._ids)])
        self._shown = list(history)
        self._text_id: str | None = None
        self._text: list[str] = []
        self._reasoning_id: str | None = None
        # AG-UI ids by the model's call id, which may repeat, or by the agent whose code runs.
        self._open_calls: dict[Hashable, list[str]] = {}
        self._open_steps: Counter[str] = Counter()

    async def send_run(self, stream: RunStream, send: Sender) -> ui.BaseEvent:
        """Send all but the last event, which is returned: the run's slot should be free before a client sees it."""
        reply = None
        try:
            async with aclosing(stream):
                await self._flush(send)
                async for event in stream:
                    if isinstance(event, Reply):
                        reply = event
                    self._unsent += self._translate(event)
                    await self._flush(send)
        except Failure as failure:
            return error_event(failure)
        except ValueError as error:  # Text that JSON cannot hold.
            return error_event(failure_of(error))
        return self._finished(reply)

    async def send_cancelled(self, send: Sender) -> None:
        """Complete the sequence of events, wherever `send_run` was cancelled."""
        self._unsent += [*self._end_messages(), *self._end_steps(), self._finished(None)]
        await self._flush(send)

    def _finished(self, reply: Reply | None) -> ui.RunFinishedEvent:
        if reply is None:
            return ui.RunFinishedEvent(**self._ids, outcome=ui.RunFinishedCancelledOutcome())
        if not isinstance(run := reply.data, Unfinished):
            return ui.RunFinishedEvent(**self._ids, result=reply.data)
        interrupts = [self._interrupt(run.run_id, each) for each in run.pending]
        undone = ui.Interrupt(id=run.run_id, reason="unfinished", message="The run has not finished yet.")
        outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts or [undone])
        return ui.RunFinishedEvent(**self._ids, result=json.loads(reply.json), outcome=outcome)

    def _interrupt(self, run_id: str, pending: Pending) -> ui.Interrupt:
        interrupt = ui.Interrupt(id=f"{run_id}:{pending.step}", reason=pending.reason, message=_WAITING[pending.reason])
        if pending.reason == "approval" and self._contract.policy.callers_approve:
            interrupt.response_schema = _DECISION
            interrupt.metadata = pending.model_dump(include={"tool", "arguments", "code"}, exclude_none=True)
        return interrupt

    async def _flush(self, send: Sender) -> None:
        while self._unsent:
            await send(self._unsent[0])
            self._unsent.popleft()

    def _translate(self, event: events.Event | Reply) -> Events:
        show = self._show
        match event:
            case events.TextDelta(text) if text and (self._contract.text_is_answer or "drafts" in show):
                yield from self._add_text(text)
            case events.ReasoningDelta(text) if text and "reasoning" in show:
                yield from self._add_reasoning(text)
            case events.PartialObject(value) if "drafts" in show:
                with suppress(ValueError):
                    yield ui.StateSnapshotEvent(snapshot=jsonable(value))
            case events.ListItem(index, value) if "drafts" in show:
                yield ui.CustomEvent(name="item", value={"index": index, "value": json_or_type(value)})
            case events.ToolCalled(use):
                yield from self._start_step("tool")
                if "tools" in show:
                    yield from self._call(use.id, use.name, use.kwargs | ({"*": use.args} if use.args else {}))
            case events.ToolReturned(use) if use.outcome:
                if "tools" in show:
                    yield self._result(use.id, _outcome_text(use.outcome, is_for_code=self._open_steps["code"] > 0))
                yield from self._end_step("tool")
            case events.CodeStarted(code, language):
                yield from self._start_step("code")
                if "code" in show:
                    yield from self._call((event.agent,), language, {"code": code})
            case events.SandboxOutput(text) if "code" in show:
                yield ui.CustomEvent(name="output", value=text)
            case events.CodeEnded(execution):
                if "code" in show:
                    yield self._result((event.agent,), _execution_text(execution))
                yield from self._end_step("code")
            case events.TaskChanged(task, status) if "tools" in show:
                yield ui.CustomEvent(name="task", value={"task": task, "status": status})
            case events.Progress(done, total):
                yield ui.CustomEvent(name="progress", value={"done": done, "total": total})
            case events.Activity(state) if "tools" in show:
                yield ui.CustomEvent(name="activity", value={"agent": event.agent, "state": state})
            case events.HandedOff() if "tools" in show:
                yield _custom("handoff", event)
            case events.ThoughtScored() if "drafts" in show:
                yield _custom("thought", event)
            case events.Retry(_, delay, reset):  # The reason is not sent, since it may quote the provider.
                yield from self._retract() if reset else self._end_messages()
                yield ui.CustomEvent(name="retry", value={"delay": delay, "reset": reset})
            case Reply() if event.is_finished and isinstance(self._contract.agent, Interventions):
                # Taken from the reply, since a run that is resumed after a confirmation is not streamed.
                if given := event.data["output"]:
                    names = ("kind", "message", "priority", "approved")
                    yield ui.CustomEvent(name="intervention", value={name: given[name] for name in names})
                    yield from self._add_text(given["message"])
                yield from self._end_messages()
            case Reply():
                yield from self._end_steps()
                if event.is_finished and self._text_id is None and (text := self._answer_text(event.data)):
                    yield from self._add_text(text)
                yield from self._end_messages()

    def _answer_text(self, reply: dict[str, Any]) -> str:
        output = reply.get("code", "") if self._contract.only_writes_code else reply["output"]
        if isinstance(output, dict) and output.keys() == Picture.model_fields.keys():
            output = output["text"]
        if isinstance(output, str | None):
            return output or ""
        return clip(json.dumps(output, ensure_ascii=False), LONGEST_DATA_AS_TEXT)

    def _start_step(self, name: str) -> Events:
        """Calls that overlap are one step, since AG-UI tells steps apart by name."""
        yield from self._end_messages() if "drafts" in self._show else self._retract()
        self._open_steps[name] += 1
        if self._open_steps[name] == 1:
            yield ui.StepStartedEvent(step_name=name)

    def _end_step(self, name: str) -> Events:
        self._open_steps[name] -= 1
        if not self._open_steps[name]:
            yield ui.StepFinishedEvent(step_name=name)

    def _end_steps(self) -> Events:
        for name in reversed(list(self._open_steps.elements())):
            yield from self._end_step(name)

    def _add_text(self, text: str) -> Events:
        yield from self._end_reasoning()
        if self._text_id is None:
            self._text_id, self._text = new_id(), []
            yield ui.TextMessageStartEvent(message_id=self._text_id, role="assistant")
        self._text.append(text)
        yield ui.TextMessageContentEvent(message_id=self._text_id, delta=text)

    def _add_reasoning(self, text: str) -> Events:
        if self._reasoning_id is None:
            self._reasoning_id = new_id()
            yield ui.ReasoningStartEvent(message_id=self._reasoning_id)
            yield ui.ReasoningMessageStartEvent(message_id=self._reasoning_id)
        yield ui.ReasoningMessageContentEvent(message_id=self._reasoning_id, delta=text)

    def _end_reasoning(self) -> Events:
        if message_id := self._reasoning_id:
            self._reasoning_id = None
            yield ui.ReasoningMessageEndEvent(message_id=message_id)
            yield ui.ReasoningEndEvent(message_id=message_id)

    def _end_messages(self) -> Events:
        yield from self._end_reasoning()
        if message_id := self._text_id:
            self._text_id = None
            self._shown.append(ui.AssistantMessage(id=message_id, content="".join(self._text)))
            yield ui.TextMessageEndEvent(message_id=message_id)

    def _retract(self) -> Events:
        """Withdraw the unfinished message. AG-UI does that with a list of the messages that stay."""
        has_text = self._text_id is not None
        yield from self._end_messages()
        if has_text:
            self._shown.pop()
            yield ui.MessagesSnapshotEvent(messages=self._shown)

    def _call(self, key: Hashable, name: str, arguments: dict[str, Any]) -> Events:
        call_id, message_id = new_id(), new_id()
        text = json.dumps({name: json_or_type(value) for name, value in arguments.items()})
        self._open_calls.setdefault(key, []).append(call_id)
        call = ui.ToolCall(id=call_id, function=ui.FunctionCall(name=name, arguments=text))
        self._shown.append(ui.AssistantMessage(id=message_id, tool_calls=[call]))
        yield ui.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=name, parent_message_id=message_id)
        yield ui.ToolCallArgsEvent(tool_call_id=call_id, delta=text)
        yield ui.ToolCallEndEvent(tool_call_id=call_id)

    def _result(self, key: Hashable, text: str) -> ui.BaseEvent:
        message = ui.ToolMessage(
            id=new_id(), tool_call_id=self._open_calls[key].pop(0), content=clip(text, LONGEST_RESULT)
        )
        self._shown.append(message)
        return ui.ToolCallResultEvent(
            message_id=message.id, tool_call_id=message.tool_call_id, content=message.content, role="tool"
        )


def _custom(name: str, event: events.Event) -> ui.CustomEvent:
    """With the event's own fields, and not those that all events have."""
    own = (each.name for each in fields(event) if not each.kw_only)
    return ui.CustomEvent(name=name, value={field: getattr(event, field) for field in own})


# Only a failure's type is sent. Its text is for the model, and may name a host or a path.


def _outcome_text(outcome: CallOutcome, *, is_for_code: bool) -> str:
    if outcome.error_type:
        return f"Failed: {outcome.error_type}"
    if is_for_code:  # The value may be a whole table, which not even the model sees.
        return "Returned."
    return outcome.value if isinstance(outcome.value, str) else json.dumps(json_or_type(outcome.value))


def _execution_text(execution: Execution) -> str:
    return execution.stdout + (f"Failed: {execution.error.type}" if execution.error else execution.preview)
