"""What a client is told of a failure. An error's own text may hold a URL, a path or a provider's words."""

from __future__ import annotations

import logging
import math

from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

from codeagent.core.errors import AgentError, NoAnswer
from codeagent.core.errors import ErrorCode as Code
from codeagent.core.text import clip, printable

log = logging.getLogger("codeagent.serve")

MOST_PROBLEMS_SHOWN = 5

_SERVER_FAULT = 500, "The server failed. Its log has the cause."
_MODEL_FAULT = 502, "The model could not be used. The server's log has the cause."
_TOLD = {
    Code.INVALID_INPUT: (422, "The agent cannot use this input. An image must be a whole file of a common format."),
    Code.NO_ANSWER: (422, "The input does not hold the answer."),
    Code.VALIDATION_ERROR: (502, "The model gave no valid answer."),
    Code.LLM_AUTHENTICATION_FAILED: _MODEL_FAULT,
    Code.LLM_BILLING: _MODEL_FAULT,
    Code.LLM_BAD_REQUEST: _MODEL_FAULT,
    Code.LLM_BAD_REPLY: (502, "The model's reply could not be used."),
    Code.LLM_RATE_LIMITED: (429, "The model is getting too many requests. Try again later."),
    Code.LLM_UNAVAILABLE: (503, "The model is unavailable. Try again later."),
    Code.LLM_TIMEOUT: (504, "The model did not answer in time."),
    Code.LLM_CONTEXT_LENGTH_EXCEEDED: (413, "The input is too long for the model. Send less."),
    Code.LLM_CONTENT_FILTERED: (422, "The model's content filter stopped the reply."),
    Code.LLM_REFUSED: (422, "The model declined to answer."),
    Code.LLM_REPLY_CUT_OFF: (502, "The model's reply was cut off. Ask for less."),
    Code.SANDBOX_UNAVAILABLE: (503, "No sandbox could be started."),
    Code.SANDBOX_TIMEOUT: (504, "The model's code ran out of time."),
    Code.SANDBOX_OOM: (502, "The model's code ran out of memory."),
    Code.SANDBOX_LIMIT_EXCEEDED: (502, "The model's code went over a limit of the sandbox."),
    Code.SANDBOX_CRASHED: (502, "The model's code crashed."),
    Code.SANDBOX_EXECUTION_FAILED: (502, "The model's code failed."),
    Code.TOOL_INVALID_ARGS: (502, "The model called a tool wrongly."),
    Code.TOOL_EXECUTION_FAILED: (502, "A tool failed."),
    Code.TOOL_TIMEOUT: (504, "A tool did not answer in time."),
    Code.APPROVAL_DENIED: (403, "A step needed an approval and did not get it."),
    Code.APPROVAL_PENDING: (409, "The run is paused until a step is approved."),
    Code.TOOL_OUTCOME_UNKNOWN: (409, "The run is paused, since a tool's outcome is unknown."),
    Code.RUN_NOT_FOUND: (404, "There is no such run. It may have been deleted."),
    Code.RUN_DIVERGED: (409, "The agent has changed since the run was recorded."),
    Code.RUN_CONFLICT: (409, "The run is going on elsewhere."),
    Code.AGENT_MAX_ITERATIONS: (502, "The model did not reach an answer."),
    Code.AGENT_LIMIT_EXCEEDED: (422, "The run went over the agent's limits. Ask for less."),
    Code.AGENT_TIMEOUT: (504, "The run took too long."),
    Code.STORE_UNAVAILABLE: (503, "The store is unavailable. Try again later."),
}


class Problem(BaseModel):
    code: str
    message: str
    run_id: str | None = None


class ErrorBody(BaseModel):
    error: Problem


class Failure(Exception):
    """An error whose every word may go to the client."""

    def __init__(
        self, status: int, code: str, message: str, *, retry_after: float | None = None, run_id: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.problem = Problem(code=code, message=printable(message), run_id=run_id)
        self.retry_after = retry_after

    def response(self) -> JSONResponse:
        headers = {} if self.retry_after is None else {"Retry-After": str(math.ceil(self.retry_after))}
        return JSONResponse({"error": self.problem.model_dump(exclude_none=True)}, self.status, headers)


def invalid(message: str) -> Failure:
    return Failure(422, Code.INVALID_INPUT, message)


def malformed(error: ValidationError) -> Failure:
    problems = error.errors(include_url=False, include_input=False)[:MOST_PROBLEMS_SHOWN]
    lines = (f"{clip('.'.join(map(str, each['loc'])), 200) or 'body'}: {clip(each['msg'], 200)}" for each in problems)
    return invalid("; ".join(lines))


def too_large(most_bytes: int) -> Failure:
    return Failure(413, "REQUEST_TOO_LARGE", f"The request is over the limit of {most_bytes:,} bytes. Send less.")


def failure_of(error: Exception, run_id: str | None = None) -> Failure:
    if isinstance(error, Failure):
        return error
    if not isinstance(error, AgentError):
        log.error("Run %s failed.", run_id, exc_info=error)
        return Failure(_SERVER_FAULT[0], Code.UNEXPECTED_ERROR, _SERVER_FAULT[1], run_id=run_id)
    log.warning("Run %s failed with %s: %s", run_id, error.code, printable(error.message))
    status, message = _TOLD.get(error.code, _SERVER_FAULT)
    if isinstance(error, NoAnswer):  # The reason stands for the answer, and is no more private than that.
        message = f"{message} {clip(error.reason, 500)}"
    return Failure(status, error.code, message, retry_after=error.retry_after, run_id=run_id)
