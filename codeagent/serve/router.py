"""An agent's endpoints, for a FastAPI app. Annotations are not postponed here: FastAPI reads those of closures."""

from collections.abc import Awaitable, Callable, Collection
from functools import cache
from typing import Annotated, Any

from ag_ui.core import RunAgentInput
from fastapi import APIRouter, Depends, Request, Response, WebSocket
from pydantic import BaseModel

from codeagent.agents.base import BaseAgent
from codeagent.agents.proxy.agent import ProxyAgent
from codeagent.agents.proxy.method import Method
from codeagent.agents.proxy.method_agents import MethodAgent
from codeagent.core.errors import ConfigurationError
from codeagent.serve.contracts import MethodContract, Sent
from codeagent.serve.failures import ErrorBody
from codeagent.serve.http import Door, EventStream, answer
from codeagent.serve.runs import ANONYMOUS, Call, Service, Slots
from codeagent.serve.schemas import request_schema
from codeagent.serve.websocket import Sockets

MOST_RUNS, MOST_HEAVY_RUNS = 512, 64
MOST_BYTES, MOST_BYTES_WITH_IMAGES = 2_000_000, 20_000_000

_FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request was refused, or has no answer."},
    "5XX": {"model": ErrorBody, "description": "The run failed."},
}
_EVENTS = {"description": "AG-UI events.", "content": {"text/event-stream": {}}}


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
    service = Service(agent) if isinstance(agent, BaseAgent) else None
    is_heavy, takes_images = (service.contract.is_heavy, service.contract.takes_images) if service else (False, False)
    most_runs = _cap("max_runs", max_runs, MOST_HEAVY_RUNS if is_heavy else MOST_RUNS)
    most_bytes = _cap("max_body_bytes", max_body_bytes, MOST_BYTES_WITH_IMAGES if takes_images else MOST_BYTES)
    routes = _Routes(Door(Slots(most_runs, "runs"), most_bytes, knows_callers=identity is not None), identity)
    if service:
        open_sockets = Slots(max(most_runs, MOST_RUNS), "WebSockets")
        routes.add_agent(service, open_sockets, {origins} if isinstance(origins, str) else set(origins))
    if isinstance(agent, ProxyAgent):
        routes.add_proxy(agent)
    return routes.router


class _Routes:
    """Endpoints read their own bodies: FastAPI would read one before it knows the caller, or that there is room."""

    def __init__(self, door: Door, identity: Callable[..., Any] | None) -> None:
        self.router = APIRouter()
        self._door = door
        self._identity = Depends(identity or _anonymous)

    def add_agent(self, service: Service, open_sockets: Slots, origins: Collection[str]) -> None:
        sockets = Sockets(self._door, service, open_sockets, origins)

        async def ag_ui(request: Request, caller: Annotated[Any, self._identity]) -> Response:
            return EventStream(self._door, service, request, caller)

        async def ws(socket: WebSocket, caller: Annotated[Any, self._identity]) -> None:
            await sockets.serve(socket, caller)

        contract = service.contract
        self._add_post("run", "Run the agent.", contract.request, contract.reply, service.call_for)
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
        if proxy.stateful and not self._door.knows_callers:
            raise ConfigurationError(
                f"{proxy.name} is stateful, so each caller would see the calls of all others. Give identity= to keep "
                'them apart, or identity=lambda: "everyone" to share one state.'
            )
        methods_of = cache(lambda owner: proxy.method_agents())
        for method in proxy.interface.methods.values():
            try:
                self._add_method(method, lambda scope: methods_of(scope if proxy.stateful else None))
            except ConfigurationError as error:
                raise ConfigurationError(f"{proxy.name}.{method.name} cannot be served: {error}.") from None

    def _add_method(self, method: Method, methods_of: Callable[[str], dict[str, MethodAgent]]) -> None:
        contract = MethodContract(method)

        async def call_for(request: Sent, scope: str) -> Call:
            return Call(methods_of(scope)[method.name], contract.arguments_in(request), contract.reply_to, scope)

        self._add_post(method.name, method.doc, contract.request, contract.reply, call_for)

    def _add_post(
        self, name: str, doc: str, body: type[BaseModel], reply: Any, call_for: Callable[[Any, str], Awaitable[Call]]
    ) -> None:
        async def post(request: Request, caller: Annotated[Any, self._identity]) -> Response:
            return await answer(self._door, request, caller, body, call_for)

        self.router.post(
            f"/{name}", name=name, description=doc, response_model=reply, responses=_FAILURES, openapi_extra=_body(body)
        )(post)


def _body(model: type[BaseModel]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": request_schema(model)}}}}


def _cap(name: str, given: int | None, default: int) -> int:
    if given is not None and not (isinstance(given, int) and given > 0):
        raise ConfigurationError(f"{name}={given!r} must be a whole number, 1 or more.")
    return given or default


async def _anonymous() -> str:
    return ANONYMOUS
