"""The endpoints of an agent that has a store. Annotations are not postponed here: FastAPI reads those of closures."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field

from codeagent.core.errors import ErrorCode
from codeagent.serve.contracts import AgentContract, ClientMessage
from codeagent.serve.http import FAILURES, UNFINISHED, body_schema, read_body, response_of, while_connected
from codeagent.serve.runs import Admission, Failure, known_id, log
from codeagent.serve.stored import StaffPage, Status, StoredRuns, ThreadPage

PAGE, LARGEST_PAGE = 50, 200
_OTHER_METHODS = ["OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"]

Before = Annotated[int | None, Query(ge=1, le=2**53, description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=LARGEST_PAGE)]


class Approvals(ClientMessage):
    approvals: dict[str, bool] = Field({}, description="Whether each pending step is approved.")


class NamedRun(ClientMessage):
    scope: str | None
    run_id: str


class Decision(NamedRun):
    step: str


class Resumption(NamedRun):
    results: dict[str, Any] = Field({}, description="By step, what a call whose outcome is unknown gave.")
    rerun: list[str] = Field([], description="The steps whose outcome is unknown, and which are to be made again.")


class StoredRoutes:
    def __init__(self, router: APIRouter, admission: Admission, stored: StoredRuns) -> None:
        self._router = router
        self._admission = admission
        self._stored = stored
        self._first = next(iter(stored.contracts.values()))
        self._outcome: dict[str, Any] = {
            "response_model": self._first.reply if isinstance(self._first, AgentContract) else Any,
            "responses": UNFINISHED | FAILURES,
        }

    def add(self, identity: Callable[..., Any], staff: Callable[..., Any] | None) -> None:
        admission = self._admission

        async def scope(caller: Annotated[Any, Depends(identity)]) -> str:
            return admission.scope(caller)

        async def member(given: Annotated[Any, Depends(staff)]) -> str:
            return known_id(given, "staff")

        self._add_runs(Depends(scope))
        if isinstance(self._first, AgentContract):
            self._add_threads(Depends(scope), self._first)
        if staff:
            self._add_staff(Depends(member))

    def _add_runs(self, caller: Any) -> None:
        admission, stored = self._admission, self._stored

        async def read_run(run_id: str, scope: Annotated[str, caller]) -> Response:
            """The outcome of a run of yours, as the request that started it would get it now."""
            with admission.runs.taken():
                return response_of(await stored.outcome(await stored.find(run_id, scope)))

        async def resume_run(run_id: str, request: Request, scope: Annotated[str, caller]) -> Response:
            """Decide on the pending steps of a run of yours. It goes on once none is left."""
            with admission.runs.taken():
                body = await read_body(admission, Approvals, request)
                going_on = stored.go_on(await stored.find(run_id, scope), body.approvals)
                return response_of(await while_connected(request.receive, going_on))

        self._router.get("/runs/{run_id}", **self._outcome)(read_run)
        if stored.policy.callers_approve:
            self._post("/runs/{run_id}/resume", resume_run, Approvals, **self._outcome)

    def _add_threads(self, caller: Any, contract: AgentContract) -> None:
        async def read_thread(
            thread: str, scope: Annotated[str, caller], before: Before = None, limit: Limit = PAGE
        ) -> ThreadPage:
            """The latest questions and answers of a thread of yours."""
            with self._admission.runs.taken():
                key = await contract.thread_key(thread, scope)
                assert key is not None
                return await self._stored.thread(key, before, limit)

        async def delete_thread(thread: str, scope: Annotated[str, caller]) -> None:
            """Delete a thread of yours, with its runs."""
            await contract.thread_key(thread, scope)
            await self._stored.delete_thread(thread, scope)

        async def refuse() -> None:
            """FastAPI's own refusal would name the methods of only the first route."""
            raise HTTPException(405, headers={"Allow": "GET, HEAD, DELETE"})

        path = "/threads/{thread:path}"
        self._router.get(path, responses=FAILURES)(read_thread)
        self._router.delete(path, status_code=204, responses=FAILURES)(delete_thread)
        self._router.add_api_route(path, refuse, methods=_OTHER_METHODS, include_in_schema=False)

    def _add_staff(self, staff: Any) -> None:
        admission, stored = self._admission, self._stored

        async def list_runs(
            _: Annotated[str, staff], status: Status = "paused", before: Before = None, limit: Limit = PAGE
        ) -> StaffPage:
            """The runs of all callers, the newest first."""
            return await stored.for_staff(status, before, limit)

        def refuse_own(run: NamedRun, member: str) -> None:
            if run.scope == member and not stored.policy.callers_approve:
                raise Failure(403, ErrorCode.APPROVAL_DENIED, "This run is your own. Ask another of the staff.")

        async def decide(request: Request, member: str, approved: bool) -> None:
            body = await read_body(admission, Decision, request)
            if approved:
                refuse_own(body, member)
            await stored.decide(await stored.find(body.run_id, body.scope), body.step, approved)
            verdict = "approved" if approved else "denied"
            log.info("%r %s step %s of run %s of %r.", member, verdict, body.step, body.run_id, body.scope)

        async def approve(request: Request, member: Annotated[str, staff]) -> None:
            """Approve a pending step. The run goes on when it is resumed."""
            await decide(request, member, approved=True)

        async def deny(request: Request, member: Annotated[str, staff]) -> None:
            """Deny a pending step. The run goes on when it is resumed."""
            await decide(request, member, approved=False)

        async def resume(request: Request, member: Annotated[str, staff]) -> Response:
            """Go on with a run in its caller's scope. It is not cancelled if you disconnect."""
            with admission.runs.taken():
                body = await read_body(admission, Resumption, request)
                if body.results or body.rerun:
                    refuse_own(body, member)
                run = await stored.find(body.run_id, body.scope)
                log.info("%r resumed run %s of %r.", member, body.run_id, body.scope)
                return response_of(await stored.resume(run, body.results, body.rerun))

        self._router.get("/staff/runs", responses=FAILURES)(list_runs)
        self._post("/staff/approve", approve, Decision, status_code=204, responses=FAILURES)
        self._post("/staff/deny", deny, Decision, status_code=204, responses=FAILURES)
        self._post("/staff/resume", resume, Resumption, **self._outcome)

    def _post(self, path: str, endpoint: Callable[..., Any], body: type[BaseModel], **options: Any) -> None:
        self._router.post(path, openapi_extra=body_schema(body), **options)(endpoint)
