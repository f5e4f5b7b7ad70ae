"""The store behind a real PgBouncer, and on the real SQLite of RHEL 9."""

import os
import secrets
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa

from codeagent import ChatAgent
from codeagent.store import Store
from codeagent.testing import ScriptedModel
from tests.support.poolers import pgbouncer
from tests.support.windows import windows_lacks

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "codeagent-ci")
OLD_SQLITE = CACHE / "programs/sqlite3.34/lib/libsqlite3.so.0"
# Between them, these write runs, threads and states, and migrate the tables of a release.
ON_OLD_SQLITE = [
    "test_format_1.py",
    "test_proxy_state.py::test_deleting_takes_the_runs_too",
    "test_proxy_state.py::test_a_run_gone_through_again_changes_nothing",
    "test_unfinished_turns.py::test_a_paused_turn_says_what_waits_and_is_replaced_in_its_place",
]


@windows_lacks("Debian's PgBouncer")
def test_behind_pgbouncer_from_the_first_table_on(postgres_url):
    name = f"pooled_{secrets.token_hex(4)}"
    with Store(postgres_url) as direct, direct.database.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    empty = sa.make_url(postgres_url).set(database=name).render_as_string(hide_password=False)
    with pgbouncer(empty) as url, Store(url) as store, ThreadPoolExecutor(8) as threads:
        agent = ChatAgent(model=ScriptedModel(["Hello"] * 60), store=store)
        answers = list(threads.map(lambda number: agent.answer("Hi", thread=f"t{number % 4}"), range(60)))
        assert answers == ["Hello"] * 60
        assert [len(store.messages(f"t{number}")) for number in range(4)] == [30] * 4
        assert {run.status for run in store.runs(limit=60)} == {"succeeded"}


@pytest.mark.skipif(not OLD_SQLITE.exists(), reason="needs the SQLite 3.34 that .ci/run installs")
@windows_lacks("LD_PRELOAD")
def test_on_sqlite_3_34():
    # The old library comes first. Python links to two functions that only the newer has, and the store calls neither.
    newer = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), "libsqlite3.so.0")
    code = "import sqlite3, sys, pytest; assert sqlite3.sqlite_version == '3.34.0'; sys.exit(pytest.main(sys.argv[1:]))"
    files = [Path(__file__).with_name(name) for name in ON_OLD_SQLITE]
    command = [sys.executable, "-c", code, "-qx", "-p", "no:cacheprovider", "-k", "not postgres and not async", *files]
    ended = subprocess.run(command, env=os.environ | {"LD_PRELOAD": f"{OLD_SQLITE} {newer}"}, capture_output=True)
    assert ended.returncode == 0, (ended.stdout + ended.stderr).decode()[-3000:]
