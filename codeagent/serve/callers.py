"""The dependencies that give a request's runs their context. Annotations are not postponed: FastAPI reads them."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, WebSocketException, status
from starlette.requests import HTTPConnection

from codeagent.core import async_driver
from codeagent.core.actions import call_function
from codeagent.core.errors import ConfigurationError, ErrorCode
from codeagent.serve.runs import Failure, context_source, known_id, log, no_context

Dependency = Callable[..., Any]


def caller_with_context(identity: Dependency | None, context: Dependency | None) -> Dependency:
    """Gives what `identity` gives. That is asked first, so that no context is built for a caller whom it refuses."""
    if not (context is None or callable(context)):
        raise ConfigurationError(
            f"context= takes a FastAPI dependency, not a {type(context).__name__}. Write context=lambda: value."
        )

    if not context:  # FastAPI takes longer over each dependency than over a route.
        return identity or nobody
    known = _refusing_strangers(identity) if identity else nobody

    async def caller(who: Annotated[Any, Depends(known)], given: Annotated[Any, Depends(context)]) -> Any:
        async def source(scope: str | None) -> Any:
            return given

        context_source.set(source)
        return who

    return caller


def _refusing_strangers(identity: Dependency) -> Dependency:
    async def known(connection: HTTPConnection, who: Annotated[Any, Depends(identity)]) -> str:
        try:
            return known_id(who, "identity")
        except Failure as failure:
            if connection.scope["type"] == "websocket":
                raise WebSocketException(status.WS_1008_POLICY_VIOLATION, failure.problem.code) from None
            raise

    return known


def staff_with_context(
    staff: Dependency, context: Dependency | None, resume_context: Callable[[str | None], Any] | None
) -> Dependency:
    """Gives what `staff` gives. A caller's run must never get the context, and so the rights, of a member of staff."""

    async def source(scope: str | None) -> Any:
        if resume_context:
            return await async_driver.finish(call_function(partial(resume_context, scope)))
        if context:
            log.error("Staff cannot resume a run that has a context. Give agent_router a resume_context=.")
            raise Failure(
                409, ErrorCode.RUN_CONFLICT, "This run needs its caller's context, so its caller must resume it."
            )
        return None

    async def member(who: Annotated[Any, Depends(staff)]) -> Any:
        context_source.set(source)
        return who

    return member


async def forget_context() -> None:
    """A request may inherit the variables of an earlier one, or of the run that makes it."""
    context_source.set(no_context)


async def nobody() -> None:
    """It is async, since FastAPI would call a plain function in a thread."""
