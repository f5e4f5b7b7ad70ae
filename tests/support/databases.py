"""Private PostgreSQL and MariaDB servers, and the `store` fixture that runs a test on both of the store's databases."""

import os
import secrets
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from codeagent.store import Store, tables
from tests.support.windows import ON_WINDOWS, from_linux

LEASE_SECONDS = 1.0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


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

        port = free_port()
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
    if not (ON_WINDOWS or postgres_programs()):
        pytest.skip("PostgreSQL is not installed")
    with nullcontext(from_linux("POSTGRES")) if ON_WINDOWS else postgres_cluster() as url:
        yield url


@contextmanager
def mariadb_server():
    """Gives the URL of a user with all rights. The server may read and write files wherever its own user may."""
    import pymysql

    password, port = secrets.token_hex(8), free_port()
    with tempfile.TemporaryDirectory() as folder:
        user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
        if user:
            shutil.chown(folder, "nobody")
        shared = ["--no-defaults", f"--datadir={folder}/data", "--innodb-log-file-size=4M", "--debug-no-sync"]
        install = ["mariadb-install-db", *shared, "--skip-test-db", "--skip-name-resolve"]
        subprocess.run(install, check=True, cwd=folder, capture_output=True, **user)
        Path(folder, "first.sql").write_text(
            f"GRANT ALL ON *.* TO tester@'127.0.0.1' IDENTIFIED BY '{password}' WITH GRANT OPTION;\n"
        )
        settings = [f"--port={port}", "--bind-address=127.0.0.1", f"--socket={folder}/socket", "--skip-name-resolve"]
        settings += [f"--init-file={folder}/first.sql", "--character-set-server=utf8mb4", f"--log-error={folder}/log"]
        with subprocess.Popen([mariadb_program(), *shared, *settings], stderr=subprocess.DEVNULL, **user) as server:
            try:
                while True:
                    try:
                        pymysql.connect(host="127.0.0.1", port=port, user="tester", password=password).close()
                        break
                    except pymysql.OperationalError:
                        assert server.poll() is None, Path(folder, "log").read_text()
                        time.sleep(0.05)
                yield f"mysql://tester:{password}@127.0.0.1:{port}"
            finally:
                server.kill()


def mariadb_program():
    return shutil.which("mariadbd") or shutil.which("mariadbd", path="/usr/sbin")


@pytest.fixture(scope="session")
def mariadb_url():
    if not mariadb_program():
        pytest.skip("MariaDB is not installed")
    with mariadb_server() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    return str(tmp_path / "store.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def store(store_url):
    with emptied_store(store_url) as store:
        yield store


@contextmanager
def emptied_store(url):
    with Store(url, lease_seconds=LEASE_SECONDS) as store:
        with store.database.connect() as connection:
            connection.execute(tables.runs.delete())
            connection.execute(tables.threads.delete())
            connection.execute(tables.states.delete())
            for table in (tables.memory_scopes, tables.prompt_versions, tables.deployments, tables.trials):
                connection.execute(table.delete())
        yield store


def restored(fixture, url):
    """Puts a SQLite dump into either database, in the tables of its own format. Gives its rows by table."""
    with closing(sqlite3.connect(":memory:")) as old, Store(url) as store, store.database.transaction() as connection:
        old.executescript((Path(__file__).parents[1] / fixture).read_text("utf-8"))
        old.row_factory = sqlite3.Row
        tables.metadata.drop_all(connection)
        connection.exec_driver_sql(f"DROP TABLE {tables.VERSION_TABLE}")
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(tables.__file__).with_name("migrations")))
        command.upgrade(config, old.execute(f"SELECT * FROM {tables.VERSION_TABLE}").fetchone()[0])
        (then := sa.MetaData()).reflect(connection, only=lambda name, _: name in tables.metadata.tables)
        found = {}
        for table in then.sorted_tables:
            found[table.name] = rows = [dict(row) for row in old.execute(f"SELECT * FROM {table.name}")]
            if rows:
                connection.execute(table.insert(), rows)
            if "id" in table.c and not store.database.is_sqlite:
                connection.exec_driver_sql(f"SELECT setval('{table.name}_id_seq', 1000)")
    return found
