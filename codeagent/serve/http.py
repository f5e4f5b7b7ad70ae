"""Runs over HTTP: a JSON reply, or a stream of server-sent events."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from ag_ui.core import BaseEvent, RunAgentInput
from ag_ui.encoder import EventEncoder
from fastapi import Request, Response
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from codeagent.serve import ag_ui_input
from codeagent.serve.ag_ui_events import Narrator
from codeagent.serve.failures import Failure, failure_of, malformed, too_large
from codeagent.serve.runs import Call, Service, Slots, scope_of

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

PATIENCE_SECONDS = 60  # For a client to send its body or take an event. Without it, idle clients could hold every slot.
KEEP_ALIVE_SECONDS = 15

_ENCODER = EventEncoder()
_STREAM_HEADERS = [
    (b"content-type", _ENCODER.get_content_type().encode()),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True, slots=True)
class Door:
    """What every request to one router passes."""

    runs: Slots
    max_body_bytes: int
    knows_callers: bool

    def scope(self, identity: Any) -> str:
        return scope_of(identity) if self.knows_callers else str(identity)

    def parse(self, model: type[M], body: bytes | bytearray | str) -> M:
        if len(body) > self.max_body_bytes:
            raise too_large(self.max_body_bytes)
        try:
            return model.model_validate_json(body, strict=True)
        except ValidationError as error:
            raise malformed(error) from None
        except Exception as error:  # The user's own validator.
            raise failure_of(error) from None

    async def read(self, model: type[M], request: Request) -> M:
        # A page of another site can post any other type without asking the browser's permission.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Failure(415, "UNSUPPORTED_MEDIA_TYPE", "Send the body with Content-Type: application/json.")
        body = bytearray()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self.max_body_bytes:
                        break
        except TimeoutError:
            raise Failure(408, "REQUEST_TIMEOUT", f"The body did not arrive in {PATIENCE_SECONDS} s.") from None
        return self.parse(model, body)


async def answer(
    door: Door, request: Request, identity: Any, model: type[M], call_for: Callable[[M, str], Awaitable[Call]]
) -> Response:
    try:
        scope = door.scope(identity)
        with door.runs.taken():
            call = await call_for(await door.read(model, request), scope)
            reply = await _while_connected(request.receive, call.reply())
        return Response(reply.json, media_type="application/json")
    except Failure as failure:
        return failure.response()
    except ClientDisconnect:
        return Response(status_code=499)  # For the access log.


class EventStream(Response):
    """All the work is done while it is being sent, so a response that is never sent holds no slot."""

    def __init__(self, door: Door, service: Service, request: Request, identity: Any) -> None:
        super().__init__()
        self._door = door
        self._service = service
        self._request = request
        self._identity = identity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect, OSError):
                await self._stream(receive, send)
        except Failure as failure:
            await failure.response()(scope, receive, send)
        if self.background:
            await self.background()

    async def _stream(self, receive: Receive, send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        def write_event(event: BaseEvent) -> Awaitable[None]:
            return write(_ENCODER.encode(event))

        caller = self._door.scope(self._identity)
        with self._door.runs.taken():
            request = await self._door.read(RunAgentInput, self._request)
            call = ag_ui_input.call_for(self._service, request, caller)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            telling = Narrator(request.thread_id, request.run_id, request.messages).tell(call, write_event)
            last = await _while_connected(receive, telling, keep_alive=lambda: write(": waiting\n\n"))
        await write(_ENCODER.encode(last), more=False)


async def _while_connected(
    receive: Receive, work: Coroutine[Any, Any, T], keep_alive: Callable[[], Awaitable[None]] | None = None
) -> T:
    """If the client leaves, the work is cancelled and has cleaned up before `ClientDisconnect` is raised."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnect())
    try:
        while not (working.done() or watching.done()):
            ended, _ = await asyncio.wait(
                [working, watching], timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if keep_alive and not ended:
                await keep_alive()
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        watching.cancel()
        if working.cancel():
            await asyncio.wait([working])
