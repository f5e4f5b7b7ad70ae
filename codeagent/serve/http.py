"""What the HTTP endpoints share: reading a body, answering, and noticing that the client has left."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from codeagent.identity import served_path
from codeagent.serve.callers import forget_context
from codeagent.serve.contracts import request_schema
from codeagent.serve.runs import CLIENT_TIMEOUT_SECONDS, Admission, ErrorBody, Failure, Reply, Unfinished, invalid

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")
Responses = dict[int | str, dict[str, Any]]

KEEP_ALIVE_SECONDS = 15

FAILURES: Responses = {
    "4XX": {"model": ErrorBody, "description": "The request was refused, or has no answer."},
    "5XX": {"model": ErrorBody, "description": "The run failed."},
}
UNFINISHED: Responses = {202: {"model": Unfinished, "description": "The run is paused, or has not finished yet."}}


class Route(APIRoute):
    """Gives every refusal the form of `ErrorBody`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            served_path.set(request.scope["path"].removesuffix(self.path_format.format_map(request.path_params)))
            await forget_context()
            try:
                return await handle(request)
            except Failure as failure:
                return failure.response()
            except RequestValidationError as error:
                return invalid("; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())).response()
            except ClientDisconnect:
                return Response(status_code=499)  # Only the access log sees it.

        return handler


def response_of(reply: Reply) -> Response:
    return Response(reply.json, 200 if reply.is_finished else 202, media_type="application/json")


async def read_body(admission: Admission, model: type[M], request: Request, context: Any = None) -> M:
    """Endpoints read their own bodies, since FastAPI would read one before the caller and the slot are checked."""
    # A browser lets another site's page post the other common types without a CORS check.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Failure(415, "UNSUPPORTED_MEDIA_TYPE", "Send the body with Content-Type: application/json.")
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > admission.max_body_bytes:
                    break
    except TimeoutError:
        raise Failure(408, "REQUEST_TIMEOUT", f"The body did not arrive in {CLIENT_TIMEOUT_SECONDS} s.") from None
    return admission.parse(model, body, context)


async def while_connected(
    receive: Receive, work: Coroutine[Any, Any, T], keep_alive: Callable[[], Awaitable[None]] | None = None
) -> T:
    """If the client leaves, the work is cancelled and has cleaned up before `ClientDisconnect` is raised."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnect())
    try:
        while not (working.done() or watching.done()):
            seconds = KEEP_ALIVE_SECONDS if keep_alive else None
            ended, _ = await asyncio.wait([working, watching], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if keep_alive and not ended:
                await keep_alive()
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        watching.cancel()
        if working.cancel():
            await asyncio.wait([working])


def body_schema(model: type[BaseModel]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": request_schema(model)}}}}
