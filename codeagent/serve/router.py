"""An agent's endpoints, for a FastAPI app. Annotations are not postponed here: FastAPI reads those of closures."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from functools import cache, partial
from typing import Annotated, Any, TypeVar

from ag_ui.core import RunAgentInput
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, Depends, Request, Response, WebSocket
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from codeagent.agents.base import BaseAgent
from codeagent.agents.proxy.agent import ProxyAgent
from codeagent.core.errors import ConfigurationError
from codeagent.serve.ag_ui import RunEvents, ag_ui_call
from codeagent.serve.contracts import AgentContract, MethodContract, request_schema
from codeagent.serve.runs import CLIENT_TIMEOUT_SECONDS, Admission, ErrorBody, Failure, Slots
from codeagent.serve.websocket import WebSocketEndpoint

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

MOST_RUNS, MOST_HEAVY_RUNS = 512, 64
MOST_BYTES, MOST_BYTES_WITH_IMAGES = 2_000_000, 20_000_000
KEEP_ALIVE_SECONDS = 15

_FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request was refused, or has no answer."},
    "5XX": {"model": ErrorBody, "description": "The run failed."},
}
_EVENTS = {"description": "AG-UI events.", "content": {"text/event-stream": {}}}
_ENCODER = EventEncoder()
_STREAM_HEADERS = [
    (b"content-type", _ENCODER.get_content_type().encode()),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def agent_router(
    agent: BaseAgent[Any, Any] | ProxyAgent[Any],
    *,
    identity: Callable[..., Any] | None = None,
    max_runs: int | None = None,
    max_body_bytes: int | None = None,
    origins: Collection[str] = (),
) -> APIRouter:
    """POST /run, POST /ag-ui and a WebSocket at /ws; or, for a ProxyAgent, a POST for each method.

    `identity` is a FastAPI dependency that gives the caller's id, which becomes the `scope` of the caller's runs.
    `origins` are the other sites whose pages may open the WebSocket, such as "https://app.example.com".
    """
    if not isinstance(agent, BaseAgent | ProxyAgent):
        raise ConfigurationError(f"Only an agent or a ProxyAgent can be served, not a {type(agent).__name__}.")
    contract = AgentContract(agent) if isinstance(agent, BaseAgent) else None
    is_heavy, takes_images = (contract.is_heavy, contract.takes_images) if contract else (False, False)
    most_runs = _cap("max_runs", max_runs, MOST_HEAVY_RUNS if is_heavy else MOST_RUNS)
    most_bytes = _cap("max_body_bytes", max_body_bytes, MOST_BYTES_WITH_IMAGES if takes_images else MOST_BYTES)
    routes = _Routes(Admission(Slots(most_runs, "runs"), most_bytes, has_identity=identity is not None), identity)
    if contract:
        routes.add_agent(contract, max(most_runs, MOST_RUNS), {origins} if isinstance(origins, str) else set(origins))
    if isinstance(agent, ProxyAgent):
        routes.add_proxy(agent)
    return routes.router


class _Routes:
    """The endpoints read their own bodies, since FastAPI would read one before the caller and the slot are checked."""

    def __init__(self, admission: Admission, identity: Callable[..., Any] | None) -> None:
        self.router = APIRouter()
        self._admission = admission
        self._identity = Depends(identity or _no_identity)

    def add_agent(self, contract: AgentContract, max_sockets: int, origins: Collection[str]) -> None:
        sockets = WebSocketEndpoint(self._admission, contract, max_sockets, origins)

        async def ag_ui(request: Request, caller: Annotated[Any, self._identity]) -> Response:
            return _DeferredResponse(partial(self._stream, contract, request, caller))

        async def ws(socket: WebSocket, caller: Annotated[Any, self._identity]) -> None:
            await sockets.serve(socket, caller)

        self._add_post("run", "Run the agent.", contract)
        self.router.post(
            "/ag-ui",
            description="Run the agent, as a stream of AG-UI events.",
            status_code=200,
            response_class=Response,
            responses={200: _EVENTS, **_FAILURES},
            openapi_extra=_body(RunAgentInput),
        )(ag_ui)
        self.router.websocket("/ws")(ws)

    def add_proxy(self, proxy: ProxyAgent[Any]) -> None:
        if proxy.stateful and not self._admission.has_identity:
            raise ConfigurationError(
                f"{proxy.name} is stateful, so each caller would see the calls of all others. Give identity= to keep "
                'them apart, or identity=lambda: "everyone" to share one state.'
            )
        agents_of = cache(lambda owner: proxy.method_agents())
        for method in proxy.interface.methods.values():
            try:
                contract = MethodContract(method, lambda scope: agents_of(scope if proxy.stateful else None))
                self._add_post(method.name, method.doc, contract)
            except ConfigurationError as error:
                raise ConfigurationError(f"{proxy.name}.{method.name} cannot be served: {error}.") from None

    def _add_post(self, name: str, doc: str, contract: AgentContract | MethodContract) -> None:
        async def post(request: Request, caller: Annotated[Any, self._identity]) -> Response:
            try:
                scope = self._admission.scope(caller)
                with self._admission.runs.taken():
                    body: Any = await self._read(contract.request, request)
                    call = await contract.call_for(body, scope)
                    reply = await _while_connected(request.receive, call.reply())
                return Response(reply.json, media_type="application/json")
            except Failure as failure:
                return failure.response()
            except ClientDisconnect:
                return Response(status_code=499)  # Only the access log sees it.

        self.router.post(
            f"/{name}",
            name=name,
            description=doc,
            response_model=contract.reply,
            responses=_FAILURES,
            openapi_extra=_body(contract.request),
        )(post)

    async def _stream(
        self, contract: AgentContract, request: Request, caller: Any, receive: Receive, send: Send
    ) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        scope = self._admission.scope(caller)
        with self._admission.runs.taken():
            body = await self._read(RunAgentInput, request)
            call = ag_ui_call(contract, body, scope)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            events = RunEvents(body.thread_id, body.run_id, body.messages)
            sending = events.send_run(call, lambda event: write(_ENCODER.encode(event)))
            last = await _while_connected(receive, sending, keep_alive=lambda: write(": waiting\n\n"))
        await write(_ENCODER.encode(last), more=False)

    async def _read(self, model: type[M], request: Request) -> M:
        # A browser lets another site's page post the other common types without a CORS check.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Failure(415, "UNSUPPORTED_MEDIA_TYPE", "Send the body with Content-Type: application/json.")
        body = bytearray()
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._admission.max_body_bytes:
                        break
        except TimeoutError:
            raise Failure(408, "REQUEST_TIMEOUT", f"The body did not arrive in {CLIENT_TIMEOUT_SECONDS} s.") from None
        return self._admission.parse(model, body)


class _DeferredResponse(Response):
    """Does its work only while it is being sent, so that a response that is never sent holds no slot."""

    def __init__(self, respond: Callable[[Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect, OSError):
                await self._respond(receive, send)
        except Failure as failure:
            await failure.response()(scope, receive, send)
        if self.background:
            await self.background()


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


def _body(model: type[BaseModel]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": request_schema(model)}}}}


def _cap(name: str, given: int | None, default: int) -> int:
    if given is not None and not (isinstance(given, int) and given > 0):
        raise ConfigurationError(f"{name}={given!r} must be a whole number, 1 or more.")
    return given or default


async def _no_identity() -> None:
    """It is async, since FastAPI would call a plain function in a thread."""
