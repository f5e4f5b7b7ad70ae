"""The context that a router's dependency gives to runs."""

from typing import Annotated, Protocol

import pytest
from fastapi import Depends, FastAPI
from pydantic import AfterValidator
from starlette.requests import HTTPConnection
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from codeagent import ChatAgent, ConfigurationError, ProxyAgent
from codeagent.serve import agent_router
from codeagent.serve.runs import context_source
from codeagent.testing import ScriptedModel
from tests.support.serving import TRANSPORTS, mounted, refunder, running, staff_header, user_header

ADA, SAM = {"x-user": "ada"}, {"x-staff": "sam", "x-user": "sam"}


def account(user: Annotated[str, Depends(user_header)]):
    yield f"account of {user}"


def echo_prompt():
    return ScriptedModel(lambda request: request.messages[0].text.rpartition("\n")[2])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_each_caller_has_their_own_context(transport):
    agent = ChatAgent(echo_prompt(), prompt=lambda ctx: f"{ctx.context}, {ctx.scope}")
    with mounted(agent, identity=user_header, context=account) as client:
        for user in ("ada", "bob"):
            assert TRANSPORTS[transport](client, "?", {"x-user": user})["output"] == f"account of {user}, {user}"


def test_no_context_is_built_for_a_caller_who_is_refused():
    def plan(user: Annotated[str, Depends(user_header)]):
        return {"ada": "gold"}[user]

    with mounted(ChatAgent(echo_prompt()), identity=user_header, context=plan) as client:
        refused = client.post("/run", json={"input": "?"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (401, "UNAUTHORIZED")
        with pytest.raises(InvalidStatus, match="403"):
            connect(str(client.base_url.join("ws").copy_with(scheme="ws")))


def test_a_proxy_gets_it_too():
    class Teller(Protocol):
        def whose(self) -> str: ...

    def tenant(connection: HTTPConnection):
        return connection.headers["x-user"]

    with mounted(ProxyAgent(Teller, echo_prompt(), prompt=lambda ctx: ctx.context), context=tenant) as client:
        assert client.post("/whose", json={}, headers=ADA).json() == "ada"


def test_the_validators_of_a_proxys_arguments_get_it():
    def is_own(owner, info):
        if owner != info.context:
            raise ValueError("not yours")
        return owner

    class Teller(Protocol):
        def balance(self, owner: Annotated[str, AfterValidator(is_own)]) -> int: ...

    with mounted(ProxyAgent(Teller, ScriptedModel(["5"])), context=user_header) as client:
        replies = [client.post("/balance", json={"owner": owner}, headers=ADA) for owner in ("bob", "ada")]
    assert [each.status_code for each in replies] == [422, 200]


@pytest.mark.parametrize("resume_context", [None, lambda scope: f"account of {scope}"])
def test_staff_never_lend_their_context_to_a_callers_run(tmp_path, resume_context):
    seen = []
    agent = refunder([], store=tmp_path / "runs.db", validate=lambda text, ctx: seen.append(ctx.context))
    options = {"identity": user_header, "staff": staff_header, "context": account, "resume_context": resume_context}
    with mounted(agent, **options) as client:
        paused = client.post("/run", json={"input": "refund 5"}, headers=ADA).json()
        run = {"scope": "ada", "run_id": paused["run_id"]}
        client.post("/staff/approve", json=run | {"step": paused["pending"][0]["step"]}, headers=SAM)
        resumed = client.post("/staff/resume", json=run, headers=SAM)
    assert (resumed.status_code, seen) == ((200, ["account of ada"]) if resume_context else (409, []))


def test_a_caller_resumes_with_their_context(tmp_path):
    seen = []
    agent = refunder([], store=tmp_path / "runs.db", validate=lambda text, ctx: seen.append(ctx.context))
    with mounted(agent, identity=user_header, context=account, callers_approve=True) as client:
        paused = client.post("/run", json={"input": "refund 5"}, headers=ADA).json()
        approvals = {paused["pending"][0]["step"]: True}
        resumed = client.post(f"/runs/{paused['run_id']}/resume", json={"approvals": approvals}, headers=ADA)
    assert (resumed.json()["output"], seen) == ("Refunded 5.", ["account of ada"])


def test_a_value_in_place_of_a_dependency_is_refused():
    with pytest.raises(ConfigurationError, match="context=lambda"):
        agent_router(ChatAgent(echo_prompt()), context={"plan": "gold"})


@pytest.mark.parametrize("identity", [None, user_header])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_request_inherits_no_context(transport, identity):
    async def someone_elses(scope):
        return "account of bob"

    async def inheriting(scope, receive, send):
        context_source.set(someone_elses)
        await app(scope, receive, send)

    app = FastAPI()
    app.include_router(agent_router(ChatAgent(echo_prompt(), prompt=lambda ctx: f"{ctx.context}"), identity=identity))
    with running(inheriting) as client:
        assert TRANSPORTS[transport](client, "?", ADA)["output"] == "None"
