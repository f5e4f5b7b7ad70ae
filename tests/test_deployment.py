"""examples/service, built from its Dockerfile and run as docs/deployment.md says, on PostgreSQL behind PgBouncer."""

import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pandas as pd
import pytest

from tests.support.databases import postgres_url  # noqa: F401
from tests.support.docker_engine import NO_LANDLOCK, service_image, shared_engine
from tests.support.model_server import ModelServer
from tests.support.poolers import pgbouncer
from tests.support.runtimes import wait_until

pytestmark = pytest.mark.timeout(400)  # The image is built here if the source has changed.

PRYING = """
import os
found = [os.environ.get("STORE_URL")]
for path in ("/app/app.py", "/proc/1/environ"):
    try:
        found.append(open(path).read())
    except OSError as error:
        found.append(type(error).__name__)
result = found
"""


@pytest.fixture(scope="module")
def image():
    return service_image()


@contextmanager
def service(image, store_url, server, workers=1, **options):
    """The engine has no bridge, so the container shares the host's loopback, and listens only there."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    callers = ",".join(f"{name}={hashlib.sha256(f'{name}-token'.encode()).hexdigest()}" for name in ("ada", "bob"))
    settings = {"STORE_URL": store_url, "CALLERS": callers, "UVICORN_HOST": "127.0.0.1", "UVICORN_PORT": port}
    settings["WEB_CONCURRENCY"] = workers
    locked_down = {"read_only": True, "cap_drop": ["ALL"], "security_opt": ["no-new-privileges"], "mem_limit": "4g"}
    options |= {"environment": server.env | settings, "network_mode": "host", "tmpfs": {"/tmp": ""}, **locked_down}
    container = shared_engine().client.containers.run(image, detach=True, init=True, pids_limit=512, **options)
    try:
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
            yield container, client
    finally:
        print(container.logs().decode())
        container.remove(force=True)


def test_the_service_answers_keeps_threads_and_stops_gently(image, postgres_url, request):  # noqa: F811
    may_answer = threading.Event()

    def model(received):
        question = received.body["messages"][-1]["content"]
        if "Slowly" in question:
            may_answer.wait(60)
        return f"```python\n{PRYING if 'Pry' in question else 'result = rides.price.mean()'}\n```"

    def ask(question, name="ada"):
        headers = {"authorization": f"Bearer {name}-token", "connection": "close"}
        return client.post("/rides/run", json={"input": question, "thread": "main"}, headers=headers)

    mean = pytest.approx(pd.read_csv(request.config.rootpath / "examples/rides.csv").price.mean())
    with ModelServer(model) as server, pgbouncer(postgres_url) as url, ThreadPoolExecutor() as threads:
        with service(image, url, server, workers=2) as (container, client):
            wait_until(lambda: container.logs().count(b"startup complete") == 2, 90)
            assert client.get("/health").json() == "ok"
            assert ask("Mean price?", "eve").status_code == 401 and not server.requests
            assert [reply.json()["output"] for reply in threads.map(ask, ["Mean price?"] * 4)] == [mean] * 4
            assert ask("Pry.", "bob").json()["output"] == [None, "PermissionError", "PermissionError"]
            assert "Mean price?" not in str(server.requests[-1].body)

            last = threads.submit(ask, "Slowly, the mean?")
            server.wait_for_requests(6)
            container.kill("SIGTERM")
            wait_until(lambda: b"Waiting for connections to close" in container.logs(), 30)
            may_answer.set()
            assert last.result().json()["output"] == mean
            assert container.wait(timeout=60)["StatusCode"] == 0

        with service(image, url, server) as (container, client):
            wait_until(lambda: b"startup complete" in container.logs(), 90)
            thread = client.get("/rides/threads/main", headers={"authorization": "Bearer ada-token"}).json()
            assert [turn["output"] for turn in thread["turns"]] == [mean] * 5


def test_it_does_not_serve_where_the_sandbox_cannot_be_confined(image):
    with ModelServer() as server, service(image, ":memory:", server, runtime=NO_LANDLOCK) as (container, _):
        assert container.wait(timeout=60)["StatusCode"] != 0
        assert b"Landlock" in container.logs() and b"startup complete" not in container.logs()
