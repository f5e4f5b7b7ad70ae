"""The endpoints of an agent that has a store. Annotations are not postponed here: FastAPI reads those of closures."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field

from codeagent.core.errors import ErrorCode
from codeagent.serve.callers import Dependency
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


def add_stored_routes(
    router: APIRouter, admission: Admission, stored: StoredRuns, identity: Dependency, staff: Dependency | None
) -> None:
    async def scope(caller: Annotated[Any, Depends(identity)]) -> str:
        return admission.scope(caller)

    async def member(given: Annotated[Any, Depends(staff)]) -> str:
        return known_id(given, "staff")

    first = next(iter(stored.contracts.values()))
    reply = first.reply if isinstance(first, AgentContract) else Any
    outcome = {"response_model": reply, "responses": UNFINISHED | FAILURES}
    _add_runs(router, admission, stored, Depends(scope), outcome)
    if isinstance(first, AgentContract):
        _add_threads(router, admission, stored, Depends(scope), first)
    if staff:
        _add_staff(router, admission, stored, Depends(member), outcome)


def _add_runs(
    router: APIRouter, admission: Admission, stored: StoredRuns, caller: Any, outcome: dict[str, Any]
) -> None:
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

    router.get("/runs/{run_id}", **outcome)(read_run)
    if stored.policy.callers_approve:
        _post(router, "/runs/{run_id}/resume", resume_run, Approvals, **outcome)


def _add_threads(
    router: APIRouter, admission: Admission, stored: StoredRuns, caller: Any, contract: AgentContract
) -> None:
    async def read_thread(
        thread: str, scope: Annotated[str, caller], before: Before = None, limit: Limit = PAGE
    ) -> ThreadPage:
        """The latest questions and answers of a thread of yours."""
        with admission.runs.taken():
            key = await contract.thread_key(thread, scope)
            assert key is not None
            return await stored.thread(key, before, limit)

    async def delete_thread(thread: str, scope: Annotated[str, caller]) -> None:
        """Delete a thread of yours, with its runs."""
        await contract.thread_key(thread, scope)
        await stored.delete_thread(thread, scope)

    async def refuse() -> None:
        """FastAPI's own refusal would name the methods of only the first route."""
        raise HTTPException(405, headers={"Allow": "GET, HEAD, DELETE"})

    path = "/threads/{thread:path}"
    router.get(path, responses=FAILURES)(read_thread)
    router.delete(path, status_code=204, responses=FAILURES)(delete_thread)
    router.add_api_route(path, refuse, methods=_OTHER_METHODS, include_in_schema=False)


def _add_staff(
    router: APIRouter, admission: Admission, stored: StoredRuns, staff: Any, outcome: dict[str, Any]
) -> None:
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

    router.get("/staff/runs", responses=FAILURES)(list_runs)
    _post(router, "/staff/approve", approve, Decision, status_code=204, responses=FAILURES)
    _post(router, "/staff/deny", deny, Decision, status_code=204, responses=FAILURES)
    _post(router, "/staff/resume", resume, Resumption, **outcome)


def _post(router: APIRouter, path: str, endpoint: Callable[..., Any], body: type[BaseModel], **options: Any) -> None:
    router.post(path, openapi_extra=body_schema(body), **options)(endpoint)
