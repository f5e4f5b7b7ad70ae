"""A private PostgreSQL cluster, and the `store` fixture that runs a test on both databases."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from codeagent.store import Store, tables

LEASE_SECONDS = 1.0


def postgres_programs():
    on_path = shutil.which("initdb")
    return max(Path("/usr/lib/postgresql").glob("*/bin"), default=on_path and Path(on_path).parent)


@contextmanager
def postgres_cluster(*, durable=False):
    """Gives its URL. PostgreSQL refuses to run as root, so then it runs as `nobody`."""
    password = secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as folder:
        user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
        Path(folder, "password").write_text(password)
        if user:
            for path in (folder, f"{folder}/password"):
                shutil.chown(path, "nobody")

        def run(program, *arguments):
            command = [postgres_programs() / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, cwd=folder, stdout=subprocess.DEVNULL, **user)

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        run(
            "initdb",
            "-U",
            "tester",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--no-sync",
            "-E",
            "UTF8",
            "--no-locale",
        )
        settings = f"-p {port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync={int(durable)}"
        run("pg_ctl", "start", "--wait", "-l", "log", "-o", settings)
        try:
            yield f"postgresql://tester:{password}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "--wait", "-m", "immediate")


@pytest.fixture(scope="session")
def postgres_url():
    if not postgres_programs():
        pytest.skip("PostgreSQL is not installed")
    with postgres_cluster() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    return str(tmp_path / "store.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def store(store_url):
    with Store(store_url, lease_seconds=LEASE_SECONDS) as store:
        with store.database.connect() as connection:
            connection.execute(tables.runs.delete())
            connection.execute(tables.threads.delete())
            connection.execute(tables.states.delete())
        yield store
