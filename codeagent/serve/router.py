"""An agent's endpoints, for a FastAPI app. Annotations are not postponed here: FastAPI reads those of closures."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from ag_ui.core import RunAgentInput
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, Depends, Request, Response, WebSocket
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from codeagent.agents.base import BaseAgent
from codeagent.agents.proxy.agent import ProxyAgent
from codeagent.core.errors import ConfigurationError
from codeagent.core.settings import checked_count
from codeagent.serve.ag_ui import ag_ui_run
from codeagent.serve.callers import caller_with_context, forget_context, nobody, staff_with_context
from codeagent.serve.contracts import AgentContract, Contract, MethodContract
from codeagent.serve.events import RunEvents
from codeagent.serve.http import FAILURES, UNFINISHED, Route, body_schema, read_body, response_of, while_connected
from codeagent.serve.runs import CLIENT_TIMEOUT_SECONDS, Admission, Capacity, Detail, Failure, Policy, context_source
from codeagent.serve.states import agents_by_caller
from codeagent.serve.stored import StoredRuns
from codeagent.serve.stored_routes import add_stored_routes
from codeagent.serve.websocket import WebSocketEndpoint

MOST_RUNS, MOST_HEAVY_RUNS = 512, 64
MOST_BYTES, MOST_BYTES_WITH_IMAGES = 2_000_000, 20_000_000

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
    staff: Callable[..., Any] | None = None,
    context: Callable[..., Any] | None = None,
    resume_context: Callable[[str | None], Any] | None = None,
    callers_approve: bool = False,
    show: Collection[Detail] = (),
    max_runs: int | None = None,
    max_body_bytes: int | None = None,
    origins: Collection[str] = (),
) -> APIRouter:
    """POST /run, POST /ag-ui and a WebSocket at /ws; or, for a ProxyAgent, a POST for each method.

    `identity` is a FastAPI dependency that gives the caller's id, which becomes the `scope` of the caller's runs.
    `staff` is another, which gives the id of someone who may list, approve, deny and resume all callers' runs.
    `context` is a third, which gives the `context` of a caller's runs. When staff resume a run, the request is not the
    caller's, so the context comes from `resume_context`, a function of the run's scope.
    With `callers_approve`, callers decide on their own runs' approvals. `show` is what they see beyond the answer.
    `origins` are the other sites whose pages may open the WebSocket, such as "https://app.example.com".
    """
    if not isinstance(agent, BaseAgent | ProxyAgent):
        raise ConfigurationError(f"Only an agent or a ProxyAgent can be served, not a {type(agent).__name__}.")
    if staff is not None and staff is identity:
        raise ConfigurationError("staff= is the same dependency as identity=, which would make every caller staff.")
    policy = Policy({show} if isinstance(show, str) else set(show), callers_approve, has_staff=staff is not None)
    contract = AgentContract(agent, policy) if isinstance(agent, BaseAgent) else None
    is_heavy, takes_images = (contract.is_heavy, contract.takes_images) if contract else (False, False)
    most_runs = _cap("max_runs", max_runs, MOST_HEAVY_RUNS if is_heavy else MOST_RUNS)
    most_bytes = _cap("max_body_bytes", max_body_bytes, MOST_BYTES_WITH_IMAGES if takes_images else MOST_BYTES)
    admission = Admission(Capacity(most_runs, "runs"), most_bytes, has_identity=identity is not None)
    caller = caller_with_context(identity, context)
    routes = _Routes(admission, caller)
    contracts: list[Contract] = [contract] if contract else []
    if isinstance(agent, ProxyAgent):
        contracts += routes.add_proxy(agent, policy)
    store = contracts[0].agent.store if contracts else None
    stored = StoredRuns(store, contracts, policy) if store else None
    if contract:
        others = {origins} if isinstance(origins, str) else set(origins)
        routes.add_agent(contract, stored, max(most_runs, MOST_RUNS), others)
    if stored:
        member = staff and staff_with_context(staff, context, resume_context)
        add_stored_routes(routes.router, admission, stored, caller, member)
    elif staff:
        raise ConfigurationError(f'staff= needs a store, in which runs wait. Give {agent.name} store="codeagent.db".')
    return routes.router


class _Routes:
    def __init__(self, admission: Admission, identity: Callable[..., Any]) -> None:
        self.router = APIRouter(route_class=Route)
        self._admission = admission
        self._identity = Depends(identity)

    def add_agent(
        self, contract: AgentContract, stored: StoredRuns | None, max_sockets: int, origins: Collection[str]
    ) -> None:
        sockets = WebSocketEndpoint(self._admission, contract, max_sockets, origins)

        async def stream(request: Request, caller: Any, receive: Receive, send: Send) -> None:
            async def write(text: str, *, more: bool = True) -> None:
                async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

            scope = self._admission.scope(caller)
            with self._admission.runs.taken():
                body = await read_body(self._admission, RunAgentInput, request)
                run = await ag_ui_run(contract, stored, body, scope)
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                events = RunEvents(contract, body.thread_id, body.run_id, body.messages)
                sending = events.send_run(run, lambda event: write(_ENCODER.encode(event)))
                last = await while_connected(receive, sending, keep_alive=lambda: write(": waiting\n\n"))
            await write(_ENCODER.encode(last), more=False)

        async def ag_ui(request: Request, caller: Annotated[Any, self._identity]) -> Response:
            return _DeferredResponse(partial(stream, request, caller))

        async def ws(socket: WebSocket, caller: Annotated[Any, self._identity]) -> None:
            await sockets.serve(socket, caller)

        self._add_post("run", "Run the agent.", contract)
        self.router.post(
            "/ag-ui",
            description="Run the agent, as a stream of AG-UI events.",
            status_code=200,
            response_class=Response,
            responses={200: _EVENTS, **FAILURES},
            openapi_extra=body_schema(RunAgentInput),
        )(ag_ui)
        self.router.websocket("/ws", dependencies=[Depends(forget_context)])(ws)

    def add_proxy(self, proxy: ProxyAgent[Any], policy: Policy) -> list[MethodContract]:
        if proxy.stateful and not self._admission.has_identity:
            raise ConfigurationError(
                f"{proxy.name} is stateful, so each caller would see the calls of all others. Give identity= to keep "
                'them apart, or identity=lambda: "everyone" to share one state.'
            )
        agents_of = agents_by_caller(proxy)
        contracts = []
        for method in proxy.interface.methods.values():
            try:
                contract = MethodContract(method, agents_of, policy)
                self._add_post(method.name, method.doc, contract)
            except ConfigurationError as error:
                raise ConfigurationError(f"{proxy.name}.{method.name} cannot be served: {error}.") from None
            contracts.append(contract)
        return contracts

    def _add_post(self, name: str, doc: str, contract: Contract) -> None:
        async def post(request: Request, caller: Annotated[Any, self._identity]) -> Response:
            scope = self._admission.scope(caller)
            with self._admission.runs.taken():
                context = await context_source.get()(scope)
                body: Any = await read_body(self._admission, contract.request, request, context)
                call = await contract.call_for(body, scope)
                return response_of(await while_connected(request.receive, call.reply()))

        async def post_by_anyone(request: Request) -> Response:
            return await post(request, None)

        self.router.post(
            f"/{name}",
            name=name,
            description=doc,
            response_model=contract.reply,
            responses=(UNFINISHED if contract.agent.store else {}) | FAILURES,
            openapi_extra=body_schema(contract.request),
        )(post_by_anyone if self._identity.dependency is nobody else post)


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


def _cap(name: str, given: int | None, default: int) -> int:
    return default if given is None else checked_count(name, given, least=1)
