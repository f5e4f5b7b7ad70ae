"""The AG-UI protocol: its request as a call, and a run as its events, for both SSE and WebSocket."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from itertools import takewhile
from typing import Any

from ag_ui import core as ui
from pydantic import TypeAdapter, ValidationError

from codeagent.agents.images.input import ImageAndText
from codeagent.core import events
from codeagent.core.execution import CallOutcome, Execution
from codeagent.core.jsonable import jsonable
from codeagent.core.messages import Message
from codeagent.core.run import Approver, new_id
from codeagent.core.text import clip
from codeagent.serve.contracts import AgentContract, ClientMessage, ThreadName
from codeagent.serve.runs import ANONYMOUS, Call, Failure, Reply, failure_of, invalid

Events = Iterator[ui.BaseEvent]
Sender = Callable[[ui.BaseEvent], Awaitable[None]]

CODE_TOOL = "python"
_CODE = None  # The key of the running code among the open calls.
LONGEST_RESULT = 100_000

_THREAD_NAME = TypeAdapter(ThreadName)
_BASE64 = TypeAdapter(bytes, config=ClientMessage.model_config)


def ag_ui_call(contract: AgentContract, request: ui.RunAgentInput, scope: str) -> Call:
    """Only user and assistant messages are read. Anyone can send any `threadId`, so it needs a known caller."""
    turns = [each for each in request.messages if isinstance(each, ui.UserMessage | ui.AssistantMessage)]
    new = list(takewhile(lambda each: isinstance(each, ui.UserMessage), reversed(turns)))[::-1]
    if not any(each.content for each in new):
        raise invalid("`messages` must end with a message of the user's that is not empty.")
    thread = _thread_name(request.thread_id) if contract.agent.store and scope != ANONYMOUS else None
    input: list[Any]
    if contract.takes_images:
        input = [_item(part) for each in new for part in _parts(each)]
    else:
        input = [_message(each) for each in (new if thread else turns) if each.content]
    return contract.call(input, scope, thread)


def _thread_name(thread_id: str) -> str:
    try:
        return _THREAD_NAME.validate_python(thread_id)
    except ValidationError:
        raise invalid("`threadId` must be 1 to 255 ASCII characters, with no spaces.") from None


def _parts(message: ui.UserMessage | ui.AssistantMessage) -> list[Any]:
    return message.content if isinstance(message.content, list) else [ui.TextPart(text=message.content or "")]


def _message(message: ui.UserMessage | ui.AssistantMessage) -> Message:
    parts = _parts(message)
    if not all(isinstance(part, ui.TextPart) for part in parts):
        raise invalid("This agent reads text only.")
    text = "\n".join(part.text for part in parts)
    return Message.user(text) if isinstance(message, ui.UserMessage) else Message.assistant(text)


def _item(part: Any) -> ImageAndText:
    if isinstance(part, ui.TextPart):
        return ImageAndText(part.text)
    if not (isinstance(part, ui.ImagePart) and isinstance(part.source, ui.DataSource)):
        raise invalid("This agent reads text, and images that are sent as data. It opens no URL or file.")
    try:
        return ImageAndText("", _BASE64.validate_strings(part.source.value))
    except ValidationError:
        raise invalid("An image's data must be base64.") from None


def error_event(failure: Failure) -> ui.RunErrorEvent:
    return ui.RunErrorEvent(code=failure.problem.code, message=failure.problem.message)


def json_or_type(value: Any) -> Any:
    """The value as JSON data, or its type's name if it has no such form."""
    try:
        return jsonable(value)
    except ValueError:
        return f"<{type(value).__name__}>"


class RunEvents:
    """Sends one run as AG-UI events. The ids are the client's, and `history` is what the client already shows."""

    def __init__(self, thread_id: str, run_id: str, history: Sequence[ui.Message] = ()) -> None:
        self._ids: dict[str, Any] = {"thread_id": thread_id, "run_id": run_id}
        self._unsent: deque[ui.BaseEvent] = deque([ui.RunStartedEvent(**self._ids)])
        self._shown = list(history)
        self._text_id: str | None = None
        self._text: list[str] = []
        self._reasoning_id: str | None = None
        self._open_calls: dict[str | None, list[str]] = {}  # AG-UI ids by the model's call id, which may repeat.

    async def send_run(self, call: Call, send: Sender, approver: Approver | None = None) -> ui.BaseEvent:
        """Send all but the last event, which is returned: the run's slot should be free before a client sees it."""
        result = None
        try:
            await self._flush(send)
            async with aclosing(call.stream(approver)) as stream:
                async for event in stream:
                    if isinstance(event, Reply):
                        result = event.data
                    self._unsent += self._translate(event)
                    await self._flush(send)
        except Failure as failure:
            return error_event(failure)
        except ValueError as error:  # Text that JSON cannot hold.
            return error_event(failure_of(error, call.run_id))
        return ui.RunFinishedEvent(**self._ids, result=result)

    async def send_cancelled(self, send: Sender) -> None:
        """Complete the sequence of events, wherever `send_run` was cancelled."""
        self._unsent += [
            *self._end_messages(),
            ui.RunFinishedEvent(**self._ids, outcome=ui.RunFinishedCancelledOutcome()),
        ]
        await self._flush(send)

    async def _flush(self, send: Sender) -> None:
        while self._unsent:
            await send(self._unsent[0])
            self._unsent.popleft()

    def _translate(self, event: events.Event | Reply) -> Events:
        match event:
            case events.TextDelta(text) if text:
                yield from self._add_text(text)
            case events.ReasoningDelta(text) if text:
                yield from self._add_reasoning(text)
            case events.PartialObject(value):
                with suppress(ValueError):
                    yield ui.StateSnapshotEvent(snapshot=jsonable(value))
            case events.ListItem(index, value):
                yield ui.CustomEvent(name="item", value={"index": index, "value": json_or_type(value)})
            case events.ToolCalled(use):
                yield from self._call(use.id, use.name, use.kwargs | ({"*": use.args} if use.args else {}))
            case events.ToolReturned(use) if use.outcome:
                yield self._result(use.id, _outcome_text(use.outcome, is_for_code=bool(self._open_calls.get(_CODE))))
            case events.CodeStarted(code):
                yield from self._call(_CODE, CODE_TOOL, {"code": code})
            case events.SandboxOutput(text):
                yield ui.CustomEvent(name="output", value=text)
            case events.CodeEnded(execution):
                yield self._result(_CODE, _execution_text(execution))
            case events.Retry(_, delay, reset):  # The reason is not sent, since it may quote the provider.
                yield from self._retract() if reset else self._end_messages()
                yield ui.CustomEvent(name="retry", value={"delay": delay, "reset": reset})
            case Reply():
                yield from self._end_messages()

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

    def _call(self, key: str | None, name: str, arguments: dict[str, Any]) -> Events:
        yield from self._end_messages()
        call_id, message_id = new_id(), new_id()
        text = json.dumps({name: json_or_type(value) for name, value in arguments.items()})
        self._open_calls.setdefault(key, []).append(call_id)
        call = ui.ToolCall(id=call_id, function=ui.FunctionCall(name=name, arguments=text))
        self._shown.append(ui.AssistantMessage(id=message_id, tool_calls=[call]))
        yield ui.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=name, parent_message_id=message_id)
        yield ui.ToolCallArgsEvent(tool_call_id=call_id, delta=text)
        yield ui.ToolCallEndEvent(tool_call_id=call_id)

    def _result(self, key: str | None, text: str) -> ui.BaseEvent:
        message = ui.ToolMessage(
            id=new_id(), tool_call_id=self._open_calls[key].pop(0), content=clip(text, LONGEST_RESULT)
        )
        self._shown.append(message)
        return ui.ToolCallResultEvent(
            message_id=message.id, tool_call_id=message.tool_call_id, content=message.content, role="tool"
        )


# Only a failure's type is sent. Its text is for the model, and may name a host or a path.


def _outcome_text(outcome: CallOutcome, *, is_for_code: bool) -> str:
    if outcome.error_type:
        return f"Failed: {outcome.error_type}"
    if is_for_code:  # The value may be a whole table, which not even the model sees.
        return "Returned."
    return outcome.value if isinstance(outcome.value, str) else json.dumps(json_or_type(outcome.value))


def _execution_text(execution: Execution) -> str:
    return execution.stdout + (f"Failed: {execution.error.type}" if execution.error else execution.preview)
