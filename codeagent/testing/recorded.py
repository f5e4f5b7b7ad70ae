"""A model that calls a real one once, and from then on answers from a file."""

from __future__ import annotations

import json
import os
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from codeagent.core.errors import ConfigurationError
from codeagent.core.jsonable import json_digest
from codeagent.core.messages import ToolResult
from codeagent.core.model import CallOptions, Model, ModelRequest, Reply
from codeagent.core.text import clip
from codeagent.core.usage import Usage
from codeagent.models import DEFAULT_IMAGE_LIMITS, get_model
from codeagent.testing.scripted import WholeReplyModel

RECORD_VARIABLE = "CODEAGENT_RECORD"

_REQUEST = TypeAdapter(ModelRequest)
_lock = threading.Lock()


class _Exchange(BaseModel):
    request: str  # The request's digest.
    asked: str  # Its last message, only for people who read the file.
    reply: Reply


class _Recording(BaseModel):
    format: Literal[1, 2] = 2  # The requests of format 1 held no image file as it is.
    model: str
    exchanges: list[_Exchange] = []


class RecordedModel(WholeReplyModel):
    """Replays the replies in the JSON file `path`. Tools and code really run.

    If the file does not exist, or `$CODEAGENT_RECORD` is 1, it calls `model` and writes the file. Otherwise `model` is
    not even built, so no key is needed. `model` is what `get_model` takes, or a function that makes a model.
    """

    def __init__(self, path: str | os.PathLike[str], model: Model | str | Callable[[], Model] | None = None) -> None:
        self.path = Path(path)
        self.is_recording = os.environ.get(RECORD_VARIABLE) == "1" or not self.path.exists()
        self._source = model
        self._served: Counter[str] = Counter()
        self._recording = _Recording(model=self._real.id) if self.is_recording else _read(self.path)
        self.provider, _, self.name = self._recording.model.partition(":")
        if self._recording.format == 1:
            self.image_limits = replace(DEFAULT_IMAGE_LIMITS, kept_formats=())

    def complete(self, request: ModelRequest, options: CallOptions) -> Reply:
        return self._keep(request, self._real.complete(request, options)) if self.is_recording else self._find(request)

    async def complete_async(self, request: ModelRequest, options: CallOptions) -> Reply:
        if self.is_recording:
            return self._keep(request, await self._real.complete_async(request, options))
        return self._find(request)

    def cost(self, usage: Usage) -> float | None:
        """Recorded replies carry their own cost, so here it only matters whether the model had a price."""
        if self.is_recording:
            return self._real.cost(usage)
        return 0.0 if any(each.reply.usage.cost is not None for each in self._recording.exchanges) else None

    @cached_property
    def _real(self) -> Model:
        return get_model(self._source() if callable(self._source) else self._source)

    def _keep(self, request: ModelRequest, reply: Reply) -> Reply:
        if reply.usage.cost is None:
            reply = replace(reply, usage=replace(reply.usage, cost=self._real.cost(reply.usage)))
        with _lock:
            self._recording.exchanges.append(
                _Exchange(request=_request_key(request), asked=_asked(request), reply=reply)
            )
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps(self._recording.model_dump(mode="json"), indent=2) + "\n")
        return reply

    def _find(self, request: ModelRequest) -> Reply:
        """Find a reply by its request, so that parallel calls replay. Equal requests get their replies in turn."""
        key = _request_key(request)
        replies = [each.reply for each in self._recording.exchanges if each.request == key]
        with _lock:
            turn = self._served[key]
            self._served[key] += 1
        if turn >= len(replies):
            raise ConfigurationError(
                f"{self.path} has no reply to the request that ends with {_asked(request)!r}. If a prompt, an input "
                f"or a tool's result has changed on purpose, record again with {RECORD_VARIABLE}=1."
            )
        return replies[turn]


def _read(path: Path) -> _Recording:
    try:
        return _Recording.model_validate(json.loads(path.read_bytes()))
    except ValueError:
        raise ConfigurationError(
            f"{path} is not a recording that this codeagent can read. Record again with {RECORD_VARIABLE}=1."
        ) from None


def _request_key(request: ModelRequest) -> str:
    return json_digest(_REQUEST.dump_python(request, mode="json", exclude_defaults=True))


def _asked(request: ModelRequest) -> str:
    last = request.messages[-1]
    return clip(last.text or " ".join(part.content for part in last.parts if isinstance(part, ToolResult)), 200)
