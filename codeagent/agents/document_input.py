"""The base of the agents whose input may hold a `Document`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from codeagent.agents.base import BaseAgent
from codeagent.agents.dialogue import to_messages
from codeagent.agents.hooks import C
from codeagent.core.attachments import pdfs_in
from codeagent.core.effects import Compute, Flow
from codeagent.core.errors import InputError
from codeagent.core.messages import Message
from codeagent.core.run import Run
from codeagent.documents.document import Document

R = TypeVar("R")

DocumentInput = str | Message | Document | Sequence[str | Message | Mapping[str, str] | Document]


class DocumentInputAgent(BaseAgent[DocumentInput, R, C]):
    def input_messages(self, input: DocumentInput, run: Run) -> list[Message]:
        """A document shares a turn with the user's words beside it: some chat templates refuse two turns in a row."""
        if any(isinstance(each, Path | bytes) for each in _items(input)):
            raise InputError("The input is a path or bytes, not text. For a PDF, give Document(...) around it.")
        items = [Message.user(each.part()) if isinstance(each, Document) else each for each in _items(input)]
        messages: list[Message] = []
        for message in to_messages(items):
            if messages and messages[-1].role == message.role == "user" and pdfs_in([messages[-1], message]):
                gap = ["\n"] if messages[-1].text and message.text else []
                message = Message.user(*messages.pop().parts, *gap, *message.parts)
            messages.append(message)
        return messages

    def _opening(
        self,
        input: DocumentInput,
        run: Run,
        messages: Sequence[Message] | None = None,
        asked: list[Message] | None = None,
    ) -> Flow[tuple[Run, list[Message]]]:
        """Only a call with a document leaves the event loop. With `opens_slowly`, all would wait for a thread."""
        if messages is None and asked is None and any(isinstance(each, Document) for each in _items(input)):
            asked = yield from Compute(partial(self.input_messages, input, run))
        return (yield from super()._opening(input, run, messages, asked))


def _items(input: object) -> Sequence[Any]:
    return input if isinstance(input, list | tuple) else [input]
