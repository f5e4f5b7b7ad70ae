"""Runs over a WebSocket, one at a time. The server sends AG-UI events; the client can cancel, or approve."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from ag_ui.core import BaseEvent, CustomEvent
from fastapi import WebSocket, WebSocketDisconnect, status
from pydantic import BaseModel, Field, RootModel, create_model
from starlette.datastructures import Headers
from starlette.types import Message

from codeagent.core.effects import AskApproval
from codeagent.core.run import new_id
from codeagent.identity import served_path
from codeagent.serve.contracts import AgentContract, ClientMessage, ImageRequest, Request, TextRequest, TypedRequest
from codeagent.serve.events import RunEvents, error_event, json_or_type
from codeagent.serve.runs import CLIENT_TIMEOUT_SECONDS, Admission, Call, Capacity, Failure, invalid

APPROVAL_SECONDS = 600
IDLE_SECONDS = 600
TOKEN_PROTOCOL = "bearer"  # A browser's WebSocket has no headers, so it offers this subprotocol and then its token.

# A timeout is an OSError, and sending on a closed socket raises RuntimeError.
_DISCONNECTED = (WebSocketDisconnect, OSError, RuntimeError)


class Approval(ClientMessage):
    type: Literal["approval"]
    id: str
    approved: bool


class Cancel(ClientMessage):
    type: Literal["cancel"]


def is_allowed_origin(headers: Headers, others: Collection[str]) -> bool:
    """Only browsers send an Origin, and they let any site's page open a WebSocket with the user's cookies."""
    origin = headers.get("origin")
    if origin is None or origin in others:
        return True
    try:
        return urlsplit(origin).netloc == headers.get("host")
    except ValueError:
        return False


class WebSocketEndpoint:
    def __init__(
        self, admission: Admission, contract: AgentContract, max_sockets: int, origins: Collection[str]
    ) -> None:
        self.admission = admission
        self.contract = contract
        self._open_sockets = Capacity(max_sockets, "WebSockets")
        self._origins = origins
        run: Any = create_model("Run", __base__=contract.request, type=Literal["run"])
        self.incoming: type[RootModel[Any]] = RootModel[Annotated[run | Approval | Cancel, Field(discriminator="type")]]

    async def serve(self, socket: WebSocket, identity: Any) -> None:
        if not is_allowed_origin(socket.headers, self._origins):
            await socket.close(status.WS_1008_POLICY_VIOLATION)
            return
        served_path.set(socket.scope["path"].removesuffix("/ws"))
        with suppress(*_DISCONNECTED):
            await socket.accept(TOKEN_PROTOCOL if TOKEN_PROTOCOL in socket.scope.get("subprotocols", ()) else None)
            try:
                with self._open_sockets.taken():
                    await _Connection(self, socket, self.admission.scope(identity)).serve()
            except Failure as failure:
                is_busy = failure.retry_after is not None
                code = status.WS_1013_TRY_AGAIN_LATER if is_busy else status.WS_1008_POLICY_VIOLATION
                await socket.close(code, failure.problem.code)


class _Connection:
    def __init__(self, endpoint: WebSocketEndpoint, socket: WebSocket, scope: str) -> None:
        self._endpoint = endpoint
        self._socket = socket
        self._scope = scope
        self._run: tuple[asyncio.Task[None], RunEvents] | None = None
        self._approvals: dict[str, asyncio.Future[bool]] = {}

    async def serve(self) -> None:
        try:
            while (message := await self._receive())["type"] == "websocket.receive":
                body = message.get("bytes") or (message.get("text") or "").encode()
                try:
                    await self._handle(self._endpoint.admission.parse(self._endpoint.incoming, body).root)
                except Failure as failure:  # Not RUN_ERROR, which would say that the run in progress has ended.
                    await self._send(CustomEvent(name="refused", value=failure.problem.model_dump(exclude_none=True)))
        finally:
            await self._stop_run()

    async def _receive(self) -> Message:
        while True:
            is_idle = self._run is None
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_SECONDS):
                    return await self._socket.receive()
            if is_idle:
                await self._socket.close(status.WS_1000_NORMAL_CLOSURE, "IDLE")
                raise WebSocketDisconnect

    async def _handle(self, message: BaseModel) -> None:
        match message:
            case Cancel():
                if events := await self._stop_run():
                    await events.send_cancelled(self._send)
            case Approval(id=asked, approved=approved):
                if (decision := self._approvals.pop(asked, None)) is None or decision.done():
                    raise invalid("No approval with this id is waiting.")
                decision.set_result(approved)
            case TextRequest() | ImageRequest() | TypedRequest():
                if self._run:
                    raise Failure(409, "RUN_CONFLICT", "A run is in progress. Wait for its end, or cancel it.")
                await self._start_run(message)

    async def _start_run(self, request: Request) -> None:
        try:
            call = await self._endpoint.contract.call_for(request, self._scope)
        except Failure as failure:
            await self._send(error_event(failure))
        else:
            events = RunEvents(self._endpoint.contract, call.thread or "", call.run_id)
            self._run = asyncio.create_task(self._perform(call, events)), events

    async def _stop_run(self) -> RunEvents | None:
        if self._run is None:
            return None
        (task, events), self._run = self._run, None
        task.cancel()
        await asyncio.wait([task])
        return events

    async def _perform(self, call: Call, events: RunEvents) -> None:
        with suppress(*_DISCONNECTED):
            try:
                with self._endpoint.admission.runs.taken():
                    last = await events.send_run(call.stream(self._ask), self._send)
            except Failure as failure:
                last = error_event(failure)
            finally:
                self._run = None
            await self._send(last)

    async def _ask(self, request: AskApproval) -> bool:
        asked, decision = new_id(), asyncio.get_running_loop().create_future()
        self._approvals[asked] = decision
        arguments = {name: json_or_type(value) for name, value in request.arguments.items()}
        value = {"id": asked, "tool": request.tool, "arguments": arguments, "code": request.code}
        try:
            await self._send(CustomEvent(name="approval", value=value))
            return await asyncio.wait_for(decision, APPROVAL_SECONDS) is True
        except _DISCONNECTED:
            return False
        finally:
            self._approvals.pop(asked, None)

    async def _send(self, event: BaseEvent) -> None:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            await self._socket.send_text(event.model_dump_json(by_alias=True))
