"""What the library asks of a language model."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from codeagent.core.cancel import CancelSignal
from codeagent.core.gate import CallPolicy, Gate
from codeagent.core.messages import Message
from codeagent.core.usage import Usage

Finish = Literal["stop", "length", "refusal", "filtered"]


@dataclass(frozen=True, slots=True)
class ToolSpec:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class OutputSchema:
    """The JSON Schema of the wanted reply. A model enforces it where it can; the prompt describes it as well."""

    name: str
    schema: dict[str, Any]

    @cached_property
    def text(self) -> str:
        return json.dumps(self.schema, default=str)


@dataclass(frozen=True, slots=True)
class ModelRequest:
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    output: OutputSchema | None = None
    temperature: float | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """A finished reply. Tool calls show by their presence in `message`; their `finish` is "stop"."""

    message: Message
    finish: Finish
    usage: Usage
    model: str

    @property
    def text(self) -> str:
        return self.message.text


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of a streamed reply."""

    text: str
    reasoning: bool = False


@dataclass(frozen=True, slots=True)
class CallOptions:
    """`seconds` is what is left of the run. A blocking call must end soon after `cancel` is set, from any thread."""

    seconds: float
    cancel: CancelSignal


@dataclass(frozen=True, slots=True)
class PdfLimits:
    """Caps on all the PDFs in one request together. The bytes are counted before base64."""

    max_bytes: int
    max_pages: int


class Model(ABC):
    """One attempt at one request. Retries, limits and the fallback are the driver's work.

    A failure is a `ModelError` whose `retryable` says whether the same request may work later. A stream gives
    deltas and then one `Reply`; closing it stops the request. Instances are picklable and shared between threads.
    """

    provider: str
    name: str
    policy = CallPolicy()
    reads_images = False  # Whether it is known to. Images that a user gives are sent in any case.
    pdf_limits: PdfLimits | None = None  # None for a model that does not read PDFs.

    @abstractmethod
    def complete(self, request: ModelRequest, options: CallOptions) -> Reply: ...

    @abstractmethod
    async def complete_async(self, request: ModelRequest, options: CallOptions) -> Reply: ...

    @abstractmethod
    def stream(self, request: ModelRequest, options: CallOptions) -> Generator[Delta | Reply, None, None]: ...

    @abstractmethod
    def stream_async(self, request: ModelRequest, options: CallOptions) -> AsyncGenerator[Delta | Reply, None]: ...

    def cost(self, usage: Usage) -> float | None:
        """The price of one call in US dollars, or None when it is not known."""
        return None

    @cached_property
    def context_window(self) -> int | None:
        """How many tokens the model can read, where that is known."""
        return None

    @property
    def id(self) -> str:
        return f"{self.provider}:{self.name}"

    @cached_property
    def gate(self) -> Gate:
        return Gate(self.id, self.policy)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"
