"""The text that a local model writes, as a reply: without the blank lines before it, and with its calls picked out."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from codeagent.core.messages import ToolCall
from codeagent.core.model import Delta
from codeagent.models.dialects import arguments_text, chat, new_call_id

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
_NAME = re.compile(r'"name"\s*:\s*"([\w-]{1,64})"')
_BLANK_LINES = re.compile(r"\A\s*\n")
_JSON = json.JSONDecoder(strict=False)


class LocalDecoder(chat.Decoder):
    """With `reads_calls`, calls in `<tool_call>` tags are read here. What follows the first is not streamed."""

    def __init__(self, model: str, *, reads_calls: bool) -> None:
        super().__init__(model)
        self._reads_calls = reads_calls
        self._held = ""
        self._has_begun = False

    def gather(self, text: str | None, *, reasoning: bool = False) -> Iterable[Delta]:
        if reasoning:
            return super().gather(text, reasoning=True)
        self._held += text or ""
        ready = self._held[: self._start_of_calls()]
        if not self._has_begun and not ready.strip():
            return ()
        self._held = self._held[len(ready) :]
        return self._say(ready)

    def flush(self) -> Iterable[Delta]:
        """Once the engine has ended. Text after a call is dropped: the model wrote it without the call's result."""
        held, self._held = self._held, ""
        if self._reads_calls and CALL_START in held:
            self.calls += _calls_in(held)
            return ()
        return self._say(held) if held.strip() else ()

    def _say(self, text: str) -> Iterable[Delta]:
        text, self._has_begun = text if self._has_begun else _BLANK_LINES.sub("", text), True
        return super().gather(text)

    def _start_of_calls(self) -> int:
        """Where the first tag is, or what may become one."""
        if not self._reads_calls:
            return len(self._held)
        if (at := self._held.find(CALL_START)) >= 0:
            return at
        at = self._held.rfind("<")
        return at if at >= 0 and CALL_START.startswith(self._held[at:]) else len(self._held)


def _calls_in(text: str) -> Iterable[ToolCall]:
    """A broken call is kept, with its whole text for arguments that are no object, so that the model is told."""
    while CALL_START in text:
        text = text.partition(CALL_START)[2].lstrip()
        try:
            call, end = _JSON.raw_decode(text)  # A string in it may hold the tags.
        except (ValueError, RecursionError):
            call, end = None, 0
        if isinstance(call, dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments", call.get("parameters"))
            yield ToolCall(new_call_id(), call["name"], arguments_text(arguments))
        else:
            body = text.partition(CALL_END)[0].strip()
            name = _NAME.search(body)
            yield ToolCall(new_call_id(), name[1] if name else "unknown", json.dumps(body))
        text = text[end:]
