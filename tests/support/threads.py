"""A private Redis server, and the `keeper` fixture that runs a test wherever threads can be kept."""

import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, nullcontext

import pytest
import redis

from codeagent.memory import RedisHistory
from codeagent.store import Store
from tests.support.databases import emptied_store, free_port
from tests.support.windows import ON_WINDOWS, from_linux


@pytest.fixture(scope="session")
def redis_url():
    with nullcontext(from_linux("REDIS")) if ON_WINDOWS else redis_server() as url:
        yield url


@contextmanager
def redis_server():
    if not shutil.which("redis-server"):
        pytest.skip("Redis is not installed")
    password, port = secrets.token_hex(8), free_port()
    url = f"redis://:{password}@127.0.0.1:{port}"
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--requirepass", password, "--save", ""]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server,
    ):
        try:
            while not answers(url):
                assert server.poll() is None
                time.sleep(0.02)
            yield url
        finally:
            server.kill()


def answers(url):
    try:
        with redis.Redis.from_url(url) as client:
            return client.ping()
    except redis.ConnectionError:
        return False


@pytest.fixture
def history(redis_url):
    with closing(RedisHistory(redis_url)) as history:
        history.client.flushdb()
        yield history


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def keeper(request, tmp_path):
    if request.param == "redis":
        yield request.getfixturevalue("history")
        return
    url = tmp_path / "store.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")
    with emptied_store(url) as store:
        yield store


def kept_in(keeper):
    return {"store" if isinstance(keeper, Store) else "history": keeper}


def add_turns(keeper, turns):
    """To the thread "t", faster than by runs."""
    if isinstance(keeper, Store):
        key = keeper.thread_rows.open("t", None)
        with keeper.database.transaction() as connection:
            for turn in turns:
                keeper.thread_rows.add_turn(connection, key, turn)
        return
    for turn in turns:
        thread = keeper._thread("t", None)
        thread.open([])
        thread.put_turn(lambda turn=turn: turn)
