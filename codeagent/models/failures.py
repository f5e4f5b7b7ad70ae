"""What a provider's complaint means: who can fix it, and whether the same request may work later."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.text import clip, printable
from codeagent.models.service import HttpRequest

# Vendors report these under several statuses, so they are told by their words. The first match counts.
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
# An error inside a 200 reply has no status of its own.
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
        super().__init__()
        self.details = details


def provider_error(
    model_id: str, request: HttpRequest, status: int, headers: Mapping[str, str], details: bytes | dict[str, Any]
) -> ModelError:
    body = details.decode(errors="replace") if isinstance(details, bytes) else json.dumps(details)
    said = printable(clip(request.redact(_message_in(body)), 600)).strip() or "(no message)"
    code = classify(status, body)
    advice = _ADVICE.get(code, "")
    if code == ErrorCode.LLM_AUTHENTICATION_FAILED:
        advice = request.key_advice
    elif status == 404:
        advice = "Check the model's name and the server's address."
    elif 300 <= status < 400:
        advice = "Redirects are not followed; set base_url to the final address."
    source = request.address.origin + ("" if status == 200 else f", HTTP {status}")
    return failure(f"{model_id} failed ({source}): {said}\n{advice}".strip(), code, headers, body)


def failure(message: str, code: ErrorCode, headers: Mapping[str, str], body: str) -> ModelError:
    verdict = headers.get("x-should-retry")
    retryable = code != ErrorCode.LLM_BILLING and (verdict == "true" if verdict else code in _TEMPORARY)
    retry_after = _retry_after(headers, body) if retryable else None
    return ModelError(message, code=code, retryable=retryable, retry_after=retry_after)


def classify(status: int, body: str) -> ErrorCode:
    def says(pattern: str) -> bool:
        return re.search(pattern, body, re.IGNORECASE) is not None

    if status == 200 and (inner := re.search(r'"code": ([45]\d\d)\b', body)):
        status = int(inner[1])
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


def _message_in(body: str) -> str:
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return body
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
