"""From a reply's bytes to a decoder's results, or to a `ModelError` that says whether to try again."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

from codeagent.core.errors import ErrorCode, ModelError
from codeagent.models.endpoint import HttpRequest, safe_excerpt

T_co = TypeVar("T_co", covariant=True)

LARGEST_REPLY = 64 * 2**20
_LARGEST_ERROR = 2**16
_LONGEST_COMPLAINT = 2000
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

# Vendors report these under several statuses, so they are recognised by their words. The first match counts.
_BILLING = (
    r"insufficient_quota|credit.balance|spend_limit|billing_not_active|billing_error|billing_hard_limit"
    r"|organization_usage_limit_exceeded"
)
_TOO_LONG = (
    r"context_length_exceeded|exceed_context_size|prompt is too long|maximum context length|request_too_large"
    r"|exceeds? (the )?(available |model's )?context|input token count.{0,40}exceeds|longer than the (max|context)"
)
_FILTERED = r"content_filter|content_policy|bio_policy|policy_violation|moderation_blocked|ResponsibleAIPolicyViolation"
_BAD_KEY = r"API_KEY_INVALID|invalid_api_key|authentication_error|permission_error"
# Groq gives a 400 for what its model wrote. The error quotes that, so none of its other words can be trusted.
_BAD_GENERATION = re.compile(r'"code": ?"(tool_use_failed|json_validate_failed|output_parse_failed)"')
# These are for an error inside a 200 reply, which has no status of its own.
_RATE_LIMITED = r"rate_limit|slow_down|RESOURCE_EXHAUSTED"
_BAD_REQUEST = (
    r"invalid_request|invalid_prompt|invalid_(base64_)?image|image_(file_)?too_|not_found_error|INVALID_ARGUMENT"
)

_ADVICE = {
    ErrorCode.LLM_BILLING: "Check the account's credit and spending limits.",
    ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED: "Shorten the input, or use a larger context (on Ollama, context_window=).",
}
_TEMPORARY = (ErrorCode.LLM_RATE_LIMITED, ErrorCode.LLM_UNAVAILABLE, ErrorCode.LLM_TIMEOUT)


class ReportedFailure(Exception):
    """A decoder found an error inside a reply whose status was 200."""

    def __init__(self, details: dict[str, Any]) -> None:
        super().__init__(json.dumps(details))


class Decoder(Protocol[T_co]):
    """Reads a dialect's events. `feed` may raise `ReportedFailure`. Bad data raises any of `_MALFORMED`."""

    def feed(self, event: Any) -> Iterable[T_co]: ...

    def end(self) -> T_co: ...


class JsonReceiver(Generic[T_co]):
    """Feeds a decoder the JSON in a reply: one document, server-sent events, or a document on each line."""

    def __init__(self, model_id: str, request: HttpRequest, decoder: Decoder[T_co]) -> None:
        self._model_id = model_id
        self._request = request
        self._decoder = decoder
        self._buffer = bytearray()
        self._event_lines: list[bytes] = []
        self._received = 0
        self.status = 0
        self.complaint = ""  # What the server said of a failure. It may hold secrets.
        self.has_delivered = False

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
            raise self._reported(self._buffer.decode(errors="replace"))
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
            raise self._reported(rest.decode(errors="replace"))
        results = [*self._line(rest), *self._line(b"")] if self._by_line else self._decode(rest)
        try:
            return [*results, self._decoder.end()]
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
            results = list(self._decoder.feed(event))
        except ReportedFailure as failure:
            raise self._reported(str(failure)) from None
        except _MALFORMED:
            raise self._bad_reply(f"something that is not a reply: {data.decode(errors='replace')!r}") from None
        self.has_delivered |= bool(results)
        return results

    def _reported(self, body: str) -> ModelError:
        request, status = self._request, self.status
        said = safe_excerpt(_message_in(body), request.secrets, 600).strip() or "(no message)"
        code, self.complaint = classify(status, body), complaint_in(body)
        advice = _ADVICE.get(code, "")
        if code == ErrorCode.LLM_AUTHENTICATION_FAILED:
            advice = request.key_advice
        elif status == 404:
            advice = "Check the model's name and the server's address."
        elif 300 <= status < 400:
            advice = "Redirects are not followed; set base_url to the final address."
        source = request.address.origin + ("" if status == 200 else f", HTTP {status}")
        return failure(f"{self._model_id} failed ({source}): {said}\n{advice}".strip(), code, self._headers, body)

    def _bad_reply(self, what: str) -> ModelError:
        what = safe_excerpt(what, self._request.secrets, 300)
        message = f"{self._model_id} at {self._request.address.origin} sent {what}"
        return ModelError(message, code=ErrorCode.LLM_BAD_REPLY, retryable=True)


def failure(message: str, code: ErrorCode, headers: Mapping[str, str], body: str) -> ModelError:
    """An error that says whether to retry and when, by its code and by what the server advises."""
    verdict = "true" if code == ErrorCode.LLM_BAD_REPLY else headers.get("x-should-retry")
    retryable = code != ErrorCode.LLM_BILLING and (verdict == "true" if verdict else code in _TEMPORARY)
    retry_after = _retry_after(headers, body) if retryable else None
    return ModelError(message, code=code, retryable=retryable, retry_after=retry_after)


def classify(status: int, body: str) -> ErrorCode:
    def says(pattern: str) -> bool:
        return re.search(pattern, body, re.IGNORECASE) is not None

    if status == 200 and (inner := re.search(r'"code": ([45]\d\d)\b', body)):
        status = int(inner[1])
    if _BAD_GENERATION.search(body):
        return ErrorCode.LLM_BAD_REPLY
    if status == 402 or says(_BILLING):
        return ErrorCode.LLM_BILLING
    if status == 429 or (status == 200 and says(_RATE_LIMITED)):
        return ErrorCode.LLM_RATE_LIMITED
    if status == 413 or says(_TOO_LONG):
        return ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED
    if says(_FILTERED):
        return ErrorCode.LLM_CONTENT_FILTERED
    if status in (401, 403) or says(_BAD_KEY):
        return ErrorCode.LLM_AUTHENTICATION_FAILED
    if status in (408, 504):
        return ErrorCode.LLM_TIMEOUT
    if status >= 500 or status == 409 or (status < 300 and not says(_BAD_REQUEST)):
        return ErrorCode.LLM_UNAVAILABLE
    return ErrorCode.LLM_BAD_REQUEST


def complaint_in(body: str) -> str:
    """The words of an error that say what was refused: its message, its code and the parameter that it names."""
    if bad_generation := _BAD_GENERATION.search(body):
        return bad_generation[1]
    return " ".join([_message_in(body)[:_LONGEST_COMPLAINT], *re.findall(r'"(?:code|param)": ?"([\w.]+)"', body)[:2]])


def _message_in(body: str) -> str:
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return body
    with suppress(LookupError, TypeError):  # OpenRouter's own message is only "Provider returned error".
        metadata = found["error"]["metadata"]
        if raw := metadata["raw"]:
            said = _message_in(raw if isinstance(raw, str) else json.dumps(raw))
            return f"{metadata.get('provider_name') or 'The provider'} said: {said}"
    for key in ("error", "message"):
        if isinstance(found, dict):
            found = found.get(key) or found
    if not isinstance(found, str):
        return body
    return _message_in(found) if found.startswith("{") else found  # Ollama quotes its engine's JSON.


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    from email.utils import parsedate_to_datetime

    readings: tuple[Callable[[], float], ...] = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
        lambda: float(re.findall(r'"retryDelay":\s*"([\d.]+)s"', body)[0]),
    )
    for read in readings:
        with suppress(LookupError, ValueError, OverflowError):
            if math.isfinite(seconds := read()):
                return max(seconds, 0.0)
    return None
