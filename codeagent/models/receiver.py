"""From a reply's bytes to JSON events: one document, server-sent events, or a document on each line."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, Generic, Protocol, TypeVar

from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.text import clip, printable
from codeagent.models.failures import ReportedFailure, provider_error
from codeagent.models.service import HttpRequest

T_co = TypeVar("T_co", covariant=True)

LARGEST_REPLY = 64 * 2**20
_LARGEST_ERROR = 2**16
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class Decoder(Protocol[T_co]):
    """Reads a dialect. It may trip over a malformed event in any ordinary way, or raise `ReportedFailure`."""

    def feed(self, event: Any) -> Iterable[T_co]: ...

    def end(self) -> T_co: ...


class JsonReceiver(Generic[T_co]):
    """Gives a decoder's results, and turns every kind of failure into a `ModelError` that names `model_id`."""

    def __init__(self, model_id: str, request: HttpRequest, decoder: Decoder[T_co]) -> None:
        self._model_id = model_id
        self._request = request
        self._decoder = decoder
        self._buffer = bytearray()
        self._event_lines: list[bytes] = []
        self._received = 0
        self.status = 0

    def begin(self, status: int, headers: dict[str, str]) -> None:
        self.status = status
        self._headers = headers
        content_type = headers.get("content-type", "").lower()
        self._is_sse = "event-stream" in content_type
        self._by_line = status == 200 and (self._is_sse or "ndjson" in content_type)

    def feed(self, chunk: bytes) -> Iterable[T_co]:
        self._received += len(chunk)
        self._buffer += chunk
        if self.status != 200 and self._received > _LARGEST_ERROR:
            raise self._reported(bytes(self._buffer))
        if self._received > LARGEST_REPLY:
            message = f"{self._model_id} sent more than {LARGEST_REPLY // 2**20} MB in one reply. Set max_tokens."
            raise ModelError(message, code=ErrorCode.LLM_BAD_REPLY)
        if self._by_line and b"\n" in chunk:
            *lines, rest = bytes(self._buffer).split(b"\n")
            self._buffer = bytearray(rest)
            for line in lines:
                yield from self._line(line.rstrip(b"\r"))

    def end(self) -> Iterable[T_co]:
        rest = bytes(self._buffer)
        if self.status != 200:
            raise self._reported(rest)
        results = [*self._line(rest), *self._line(b"")] if self._by_line else self._decode(rest)
        try:
            return [*results, self._decoder.end()]
        except ReportedFailure as failure:
            raise self._reported(failure.details) from None
        except _MALFORMED as error:
            raise self._bad_reply(f"an incomplete reply ({error})") from None

    def _line(self, line: bytes) -> list[T_co]:
        if not self._is_sse:
            return self._decode(line) if line.strip() else []
        if line.startswith(b"data:"):
            self._event_lines.append(line[5:])
        if line:
            return []
        data = b"\n".join(self._event_lines).strip()
        self._event_lines.clear()
        return self._decode(data) if data not in (b"", b"[DONE]") else []

    def _decode(self, data: bytes) -> list[T_co]:
        try:
            event = json.loads(data)
            if event.get("error") or event.get("type") == "error":
                raise ReportedFailure(event)
            return list(self._decoder.feed(event))
        except ReportedFailure as failure:
            raise self._reported(failure.details) from None
        except _MALFORMED:
            raise self._bad_reply(f"something that is not a reply: {data.decode(errors='replace')!r}") from None

    def _reported(self, details: bytes | dict[str, Any]) -> ModelError:
        return provider_error(self._model_id, self._request, self.status, self._headers, details)

    def _bad_reply(self, what: str) -> ModelError:
        what = printable(clip(self._request.redact(what), 300))
        message = f"{self._model_id} at {self._request.address.origin} sent {what}"
        return ModelError(message, code=ErrorCode.LLM_BAD_REPLY, retryable=True)
