"""An AG-UI request: the question that it asks, and its answers to the interrupts of a paused run."""

from __future__ import annotations

from contextlib import aclosing, suppress
from itertools import takewhile
from typing import Any

from ag_ui import core as ui
from pydantic import TypeAdapter, ValidationError

from codeagent.agents.images.input import ImageAndText
from codeagent.core.errors import ErrorCode
from codeagent.core.messages import Message
from codeagent.core.run import ANONYMOUS
from codeagent.documents.document import Document
from codeagent.identity import served_visit
from codeagent.serve.contracts import AgentContract, ClientMessage, ThreadName
from codeagent.serve.events import RunStream
from codeagent.serve.runs import Call, Failure, invalid
from codeagent.serve.stored import StoredRuns

_THREAD_NAME = TypeAdapter(ThreadName)
_BASE64 = TypeAdapter(bytes, config=ClientMessage.model_config)


async def ag_ui_run(
    contract: AgentContract, stored: StoredRuns | None, request: ui.RunAgentInput, scope: str
) -> RunStream:
    """Only user and assistant messages are read. Anyone can send any `threadId`, so it needs a known caller."""
    turns = [each for each in request.messages if isinstance(each, ui.UserMessage | ui.AssistantMessage)]
    new = [each for each in takewhile(lambda each: each.role == "user", reversed(turns)) if _has_content(each)][::-1]
    thread = _thread_name(request.thread_id) if contract.has_threads and scope != ANONYMOUS else None
    if thread:
        await contract.thread_key(thread, scope, may_be_new=True)
    if stored and thread and len(new) > 1:
        # A turn that failed or paused left no reply in the client, which now sends its question again.
        asked = await stored.latest_questions(thread, scope, among={_words(each) for each in new})
        while len(new) > 1 and _words(new[0]) in asked:
            del new[0]
    input: Any
    if contract.agent.input_type:
        input = contract.typed_input(_text_alone(new[-1])) if new else None
    elif contract.takes_images:
        input = [_item(part) for each in new for part in _parts(each)]
    else:
        input = [item for each in (new if thread else turns) for item in _items(each, contract.takes_documents)]
    call = contract.call(input, scope, thread)
    served_visit.set(request.thread_id)
    if request.resume:
        if not stored:
            raise invalid("This agent has no store, so it has no interrupts to resume.")
        return _resumed(stored, *_answers(request.resume, stored), call, _words(new[-1]) if new else None)
    if not new:
        raise invalid("`messages` must end with a message of the user's that is not empty.")
    return call.stream()


def _answers(entries: list[ui.ResumeEntry], stored: StoredRuns) -> tuple[str, dict[str, bool], bool]:
    """The run that the entries are for, their decisions by step, and whether the client has given the run up."""
    run_ids, decisions = set(), {}
    for entry in entries:
        run_id, _, step = entry.interrupt_id.partition(":")
        run_ids.add(run_id)
        approved = entry.payload.get("approved") if isinstance(entry.payload, dict) else entry.payload
        if entry.status == "cancelled":
            decisions[step] = False
        elif isinstance(approved, bool):
            decisions[step] = approved
        elif entry.payload is not None:
            raise invalid('The payload of an interrupt is {"approved": true} or {"approved": false}.')
    if len(run_ids) > 1:
        raise invalid("`resume` must answer the interrupts of one run.")
    if not stored.policy.callers_approve:
        if any(decisions.values()):
            raise Failure(403, ErrorCode.APPROVAL_DENIED, "Callers may not approve. Resume with no payload.")
        decisions = {}
    return run_ids.pop(), decisions, all(entry.status == "cancelled" for entry in entries)


async def _resumed(
    stored: StoredRuns, run_id: str, decisions: dict[str, bool], is_given_up: bool, call: Call, question: str | None
) -> RunStream:
    """The paused run's outcome, and then the run of `call` if the user has asked something else since."""
    asked: list[str] = []
    # A client can ask nothing more until it is past its interrupts, so giving up must work for a failed run too.
    with suppress(*[Failure] if is_given_up else []):
        run = await stored.find(run_id, call.scope)
        asked = stored.questions(run)
        reply = await stored.go_on(run, decisions)
    if not is_given_up:
        yield reply
        if not reply.is_finished:
            return
    # To ask the paused question again would repeat its effects, so it must be known that this is another.
    if question is not None and (question != asked[-1] if asked else is_given_up):
        async with aclosing(call.stream()) as events:
            async for event in events:
                yield event


def _thread_name(thread_id: str) -> str:
    try:
        return _THREAD_NAME.validate_python(thread_id)
    except ValidationError:
        raise invalid("`threadId` must be 1 to 255 ASCII characters, with no spaces.") from None


def _parts(message: ui.UserMessage | ui.AssistantMessage) -> list[Any]:
    return message.content if isinstance(message.content, list) else [ui.TextPart(text=message.content or "")]


def _words(message: ui.UserMessage | ui.AssistantMessage) -> str:
    return "\n".join(part.text for part in _parts(message) if isinstance(part, ui.TextPart) and part.text)


def _has_content(message: ui.UserMessage | ui.AssistantMessage) -> bool:
    return any(not isinstance(part, ui.TextPart) or part.text for part in _parts(message))


def _text_alone(message: ui.UserMessage | ui.AssistantMessage) -> str:
    if not all(isinstance(part, ui.TextPart) for part in _parts(message)):
        raise invalid("This agent reads text only.")
    return _words(message)


def _items(message: ui.UserMessage | ui.AssistantMessage, takes_documents: bool) -> list[Message | Document]:
    files = (part for part in _parts(message) if not isinstance(part, ui.TextPart))
    words = _words(message) if takes_documents else _text_alone(message)
    turn = Message.user if message.role == "user" else Message.assistant
    return [*(Document(_data_of(each, ui.DocumentPart, "PDFs")) for each in files), *([turn(words)] if words else [])]


def _item(part: Any) -> ImageAndText:
    if isinstance(part, ui.TextPart):
        return ImageAndText(part.text)
    return ImageAndText("", _data_of(part, ui.ImagePart, "images"))


def _data_of(part: Any, kind: type[ui.ImagePart | ui.DocumentPart], files: str) -> bytes:
    if not (isinstance(part, kind) and isinstance(part.source, ui.DataSource)):
        raise invalid(f"This agent reads text, and {files} that are sent as data. It opens no URL or file.")
    try:
        return _BASE64.validate_strings(part.source.value)
    except ValidationError:
        raise invalid(f"The data of {files} must be base64.") from None
