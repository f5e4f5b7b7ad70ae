"""A service that answers questions about a table, for callers with a token. docs/deployment.md says how to run it."""

import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import pandas as pd
from fastapi import FastAPI, Header

from codeagent import CodeAgent, Limits
from codeagent.sandbox import LandlockRuntime, SandboxLimits
from codeagent.serve import agent_router
from codeagent.store import Store

# CALLERS is "NAME=DIGEST,...", with the SHA-256 of each token, so the service's settings hold none of the tokens.
CALLERS = {digest: name for name, digest in (each.split("=") for each in os.environ["CALLERS"].split(","))}


async def caller(authorization: Annotated[str, Header()] = "") -> str | None:
    """The name under which the caller's threads are kept. None gives 401."""
    return CALLERS.get(hashlib.sha256(authorization.removeprefix("Bearer ").encode()).hexdigest())


store = Store(os.environ["STORE_URL"])
runtime = LandlockRuntime(limits=SandboxLimits(seconds=20, memory_mb=512, disk_mb=64), max_sandboxes=2)
agent = CodeAgent(
    name="rides",  # With a name, the agent keeps its threads when a deploy changes its settings.
    symbols={"rides": pd.read_csv(Path(__file__).with_name("rides.csv"))},
    runtime=runtime,
    store=store,
    limits=Limits(seconds=120),
)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    """A worker that has no sandbox or no database fails as it starts, and not at its first request."""
    with runtime, store:
        store.runs(limit=1)
        with runtime.open() as sandbox:
            await sandbox.run_async("import pandas")
        yield


app = FastAPI(lifespan=lifespan, openapi_url=None)
app.include_router(agent_router(agent, identity=caller, max_runs=16), prefix="/rides")


@app.get("/health")
async def health() -> str:
    return "ok"
