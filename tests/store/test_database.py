import asyncio
import pickle
import select
import socket
import socketserver
import sqlite3
import stat
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from codeagent import AgentError, ChatAgent, ErrorCode, Limits
from codeagent.core.errors import StoreError
from codeagent.store import Store, tables
from codeagent.testing import ScriptedModel, calls
from tests.support.windows import ON_WINDOWS, PROCESSES

FIXTURES = Path(__file__).parent / "fixtures"


def chat(store, text="Hi"):
    return ChatAgent(ScriptedModel(["Hello."]), store=store).run(text, thread="t")


def test_the_migrations_build_the_tables(store):
    with store.database.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": tables.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == tables.REVISION


def test_a_store_of_format_1_opens(tmp_path):
    def add(a: int, b: int):
        raise AssertionError

    with closing(sqlite3.connect(tmp_path / "old.db")) as old:
        old.executescript((FIXTURES / "format_1.sql").read_text())
    agent = ChatAgent(ScriptedModel([]), tools=[add], store=tmp_path / "old.db")
    assert [each.text for each in agent.replay("second", scope="acme").messages] == [
        "Hi",
        "Hello.",
        "1 + 2?",
        "",
        "",
        "3",
    ]
    assert agent.store.run("second", scope="acme").status == "succeeded"


def test_a_newer_format_is_refused(tmp_path):
    chat(tmp_path / "s.db")
    with closing(sqlite3.connect(tmp_path / "s.db")) as file, file:
        file.execute(f"UPDATE {tables.VERSION_TABLE} SET version_num = '99'")
    with pytest.raises(StoreError, match="Upgrade codeagent"):
        Store(tmp_path / "s.db").runs()


def first_use(url):
    return chat(url).unwrap()


def test_processes_create_the_tables_together(store, store_url):
    with store.database.connect() as connection:
        tables.metadata.drop_all(connection)
        connection.exec_driver_sql(f"DROP TABLE {tables.VERSION_TABLE}")
    with ProcessPoolExecutor(4, PROCESSES) as pool:
        assert set(pool.map(first_use, [store_url] * 4)) == {"Hello."}
    assert len(store.messages("t")) == 8


def test_a_store_survives_a_fork_and_a_pickle(store):
    chat(store)
    child = PROCESSES.Process(target=chat, args=(store,))
    child.start()
    store.close()
    child.join()
    chat(pickle.loads(pickle.dumps(store)))
    assert len(store.messages("t")) == 6


def test_only_the_owner_can_read_a_file_and_deleted_words_leave_it(tmp_path):
    with Store(f"sqlite:///{tmp_path}/s.db") as store:
        chat(store, "swordfish")
        # On Windows, the folder says who may read.
        assert ON_WINDOWS or {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}
        store.delete_thread("t")
    assert not any(b"swordfish" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("name", ["no/such/folder.db", "notes.txt"])
def test_a_file_that_cannot_be_used_fails_before_any_call(tmp_path, name):
    (tmp_path / "notes.txt").write_text("Not a database. " * 20)
    response = chat(tmp_path / name)
    assert (response.error.code, response.usage.model_calls) == (ErrorCode.STORE_UNAVAILABLE, 0)
    assert str(Path(name)) in response.error.message
    assert (tmp_path / "notes.txt").read_text() == "Not a database. " * 20


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://tester:{secret}@{place}",
        "postgresql://tester@{place}?password={secret}",
        "postgresql://tester:x@{secret}@{place}",
        "postgresql:/tester:{secret}@{place}",
        "mysql://tester:{secret}@{place}",
        "user=tester password={secret}",
    ],
)
def test_a_password_never_shows(postgres_url, form):
    secret, shown = "hunter" + "22", ""
    with pytest.raises(AgentError) as caught:
        store = Store(form.format(secret=secret, place=postgres_url.partition("@")[2]))
        shown = repr(store)
        store.runs()
    assert secret not in shown + "".join(traceback.format_exception(caught.value))


def test_dropped_connections_are_replaced(postgres_url):
    with Store(postgres_url) as store, Store(postgres_url) as admin:
        with store.database.connect() as connection:
            own = connection.scalar(sa.select(sa.func.pg_backend_pid()))
        with admin.database.connect() as connection:
            assert connection.scalar(sa.select(sa.func.pg_terminate_backend(own, 30_000)))
        assert chat(store).success


def test_no_statement_runs_on_the_event_loop(store):
    def add(a: int, b: int):
        return a + b

    async def main():
        agent = ChatAgent(ScriptedModel([calls(("add", {"a": 1, "b": 2})), "3", "4"]), tools=[add], store=store)
        run_id = (await agent.run_async("Add.", thread="t")).run_id
        assert (await agent.resume_async(run_id)).success
        await agent.diff_async(run_id, (await agent.fork_async(run_id, 3)).run_id)

    with store.database.connect() as connection:
        threads = set()
        sa.event.listen(connection.engine, "before_cursor_execute", lambda *_: threads.add(threading.current_thread()))
    asyncio.run(main())
    assert threads
    assert threading.current_thread() not in threads


def test_an_agent_without_a_store_loads_and_writes_nothing(tmp_path):
    program = (
        "import sys; from codeagent import ChatAgent; from codeagent.testing import ScriptedModel;"
        "ChatAgent(ScriptedModel(['a'])).answer('b');"
        "print([name for name in ('sqlalchemy', 'sqlite3', 'codeagent.store') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "[]\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("method", ["delete_thread", "delete_run"])
def test_what_is_deleted_cannot_be_read_in_the_files(tmp_path, method):
    store = Store(tmp_path / "s.db")
    agent = ChatAgent(ScriptedModel(["Hello."]), store=store)
    agent.run("My PIN is 90210.", run_id="x", thread="x" if method == "delete_thread" else None)
    assert any(b"90210" in path.read_bytes() for path in tmp_path.iterdir())
    assert getattr(store, method)("x")
    assert [path.name for path in tmp_path.iterdir() if b"90210" in path.read_bytes()] == []


@contextmanager
def silenceable(url):
    """A relay to the database, and an event that makes it pass nothing on until the block ends."""
    url, silent, ended = sa.make_url(url), threading.Event(), threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((url.host, url.port)) as database, suppress(OSError):
                other = {database: self.request, self.request: database}
                while not ended.is_set():
                    for ready in select.select(list(other), [], [], 0.05)[0]:
                        if not (data := ready.recv(2**16)):
                            return
                        if not silent.is_set():
                            other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield url.set(port=server.server_address[1]).render_as_string(hide_password=False), silent
        finally:
            ended.set()
            server.shutdown()


@pytest.mark.parametrize("midway", [False, True])
def test_a_silent_postgres_does_not_hold_a_run_past_its_limit(postgres_url, driver, midway):
    with silenceable(postgres_url) as (url, silent):
        agent = ChatAgent(ScriptedModel(lambda _: silent.set() or "Hello."), store=url)
        agent.store.runs()
        if not midway:
            silent.set()
        error = driver.run(agent, "Hi", thread="silent", limits=Limits(seconds=1)).error
        assert (error.code, "limit of time" in error.message) == (ErrorCode.STORE_UNAVAILABLE, True)


def test_a_silent_postgres_is_given_up_with_no_limit_too(postgres_url, monkeypatch):
    with silenceable(postgres_url) as (url, silent):
        store = Store(url)
        with pytest.raises(StoreError, match="no answer"), store.database.connect() as connection:
            monkeypatch.setattr("codeagent.store.database.SILENT_SECONDS", 0.3)
            silent.set()
            connection.exec_driver_sql("SELECT 1")
        monkeypatch.undo()
        silent.clear()
        assert store.runs(scope="nobody") == []


def test_a_deletion_that_waits_for_a_reader_holds_up_no_run(tmp_path):
    store = Store(tmp_path / "runs.db")
    agent = ChatAgent(ScriptedModel(lambda _: "Hello."), store=store)
    agent.answer("My card is 4111-1111.", thread="t")
    with closing(sqlite3.connect(tmp_path / "runs.db")) as reader, ThreadPoolExecutor(1) as pool:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM codeagent_turns").fetchall()
        deleting = pool.submit(store.delete_thread, "t")
        while store.threads():
            pass
        assert agent.answer("Hi.") == "Hello."
        reader.rollback()
        assert deleting.result()
        assert b"4111-1111" not in (tmp_path / "runs.db-wal").read_bytes()
