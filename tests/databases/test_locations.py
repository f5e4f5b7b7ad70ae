"""The ways to name a database, none of which shows its password."""

import logging
import pickle
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from codeagent import AgentError, ConfigurationError, Database, InputError
from codeagent.databases import QueryError, errors, is_database
from codeagent.identity import fingerprint
from tests.support.databases import free_port
from tests.support.shops import SERVERS, new_shop

CANARY = "Canary7Word"


def count(source):
    assert is_database(source)
    return Database.of(source).sql("SELECT count(*) FROM orders").iloc[0, 0]


def test_a_url_or_a_variable_names_a_database(shop, monkeypatch):
    monkeypatch.setenv("SHOP_URL", shop.url)
    for source in (shop.url, sa.make_url(shop.url), "$SHOP_URL", "${SHOP_URL}", "env:SHOP_URL", Database(shop.url)):
        assert count(source) == 4
    assert Database(shop.url).dialect == shop.kind
    assert Database("env:SHOP_URL").origin == "$SHOP_URL"
    assert Database(shop.url).origin == shop.url.replace(f":{shop.password}@", "@")
    assert count(pickle.loads(pickle.dumps(Database(shop.url)))) == 4


@pytest.mark.parametrize("name", ["año 1.db", "50%20.db"])
def test_a_url_may_escape_the_name_of_its_file(request, tmp_path, name):
    path = Path(new_shop("sqlite", request, tmp_path).file).rename(tmp_path / name)
    assert count(sa.URL.create("sqlite", database=str(path))) == count(f"sqlite:///{path}") == 4


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_a_file_is_known_by_its_contents(request, tmp_path, kind):
    path = Path(new_shop(kind, request, tmp_path).file).rename(tmp_path / "it's 100% #1?.data")
    assert count(path) == count(str(path)) == 4


def test_other_sources_are_no_databases(tmp_path):
    (table := tmp_path / "sales.db").write_text("name,DUCK,n\n" * 100)
    (empty := tmp_path / "empty.db").touch()
    others = [table, empty, tmp_path, "missing.csv", "-", "*.csv", "C://data/a.csv", "https://example.com/a.csv", 3, {}]
    assert [each for each in others if is_database(each)] == []


def test_recognising_a_database_imports_nothing_heavy():
    code = "import sys, codeagent.databases as d; assert d.is_database('mysql://h/d'); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"sqlalchemy", "pandas", "pymysql", "psycopg", "duckdb", "pydantic"}.isdisjoint(imported)


def test_reading_a_sqlite_file_leaves_this_processs_locks_on_it(request, tmp_path):
    shop = new_shop("sqlite", request, tmp_path)
    with shop.cursor() as cursor:
        cursor.execute("BEGIN IMMEDIATE")
        assert count(shop.file) == 4
        code = f"import sqlite3; sqlite3.connect({shop.file!r}, timeout=0).execute('BEGIN IMMEDIATE')"
        assert "locked" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.parametrize("driver_name", ["postgresql+psycopg", "postgresql+psycopg2", "mysql+pymysql", "sqlite"])
def test_an_engine_is_used_and_stays_as_it_was(request, tmp_path, driver_name):
    shop = new_shop(driver_name.partition("+")[0], request, tmp_path)
    url = sa.make_url(shop.url).set(drivername=driver_name)
    secret = {"password": shop.password} if shop.password else {}
    engine = sa.create_engine(url._replace(password=None), connect_args=secret, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        db = Database.of(engine)
        assert db.sql("SELECT note, details FROM orders WHERE note LIKE '50%'").iloc[0, 0] == "50% off: today"
        assert "amount" in db.column_types["orders"]
        with pytest.raises(QueryError, match=errors.NO_COLUMN):
            db.sql("SELECT nothing_here FROM orders")
        connection.execute(sa.text("INSERT INTO canary VALUES (2)"))
    with engine.connect() as connection:
        connection.execute(sa.text("INSERT INTO canary VALUES (3)"))
    assert db.sql("SELECT sum(n) FROM canary").iloc[0, 0] == 6
    engine.dispose()


def test_an_engines_own_hooks_apply(request, tmp_path):
    shop = new_shop("postgresql", request, tmp_path)
    shop.run("CREATE SCHEMA tenant;\nCREATE TABLE tenant.canary AS SELECT 7 AS n")
    engine = sa.create_engine(shop.url)
    sa.event.listen(engine, "connect", lambda connection, _: connection.execute("SET search_path = tenant"))
    assert Database(engine).sql("SELECT n FROM canary").iloc[0, 0] == 7
    assert {"canary", "public.canary"} <= Database(engine).column_types.keys()


def test_a_sqlite_engine_in_memory_is_copied():
    engine = sa.create_engine("sqlite://")
    with pytest.raises(InputError, match="is empty"):
        Database(engine)
    with engine.begin() as connection:
        connection.execute(sa.text("CREATE TABLE orders AS SELECT 1 AS n"))
    assert count(engine) == 1
    engine.dispose()


def test_a_password_may_hold_any_character(request, tmp_path):
    shop, password = new_shop("mysql", request, tmp_path), "p@ss/€ :#?%"
    shop.run(f"GRANT SELECT ON orders TO odd@'127.0.0.1' IDENTIFIED BY '{password}'")
    url = sa.make_url(shop.url).set(username="odd", password=password).render_as_string(hide_password=False)
    assert count(url) == 4
    assert list(Database(url).column_types) == ["orders"]


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://u:{0}@127.0.0.1:{1}/d",
        "postgres://u@127.0.0.1:{1}/d?password={0}&sslpassword={0}",
        "mariadb://u:{0}@127.0.0.1:{1}/d",
        "mysql://u@127.0.0.1:{1}/d?password={0}",
        "postgresql://u:{0}@127.0.0.1:{1}/d?unknown=1",
        "mysql://u:{0}@127.0.0.1:{1}/d?connect_timeout=soon",
        "postgresql://u:a@{0}@127.0.0.1:{1}/d",
        "postgresql://u:a@b/{0}@127.0.0.1:{1}/d",
        "postgresql://u:{0}/d",
        "postgresql:/u:{0}@127.0.0.1:{1}/d",
        "mssql+pyodbc://u:{0}@127.0.0.1:{1}/d",
        "jdbc:postgresql://127.0.0.1:{1}/d?password={0}",
        "db=postgresql://u:{0}@127.0.0.1:{1}/d",
        "'mysql://u:{0}@127.0.0.1:{1}/d'",
        "user:{0}@127.0.0.1:{1}/d",
        "host=127.0.0.1 port={1} password={0}",
    ],
)
def test_no_error_or_log_shows_the_password(address, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("SHOP_URL", address := address.format(CANARY, free_port()))
    assert is_database(address)
    for use in (lambda: Database.of(address), lambda: Database("$SHOP_URL").sql("SELECT 1")):
        with pytest.raises(AgentError) as raised:
            use()
        assert CANARY not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize("kind", SERVERS)
def test_the_user_learns_why_a_server_refused_and_the_model_does_not(shops, kind, caplog):
    shop = shops(kind)
    db = Database(shop.url.replace(shop.password, CANARY))
    with pytest.raises(
        InputError, match=r"Cannot read the database .*tester@127.*(authentication failed|denied)"
    ) as error:
        Database.of(db)
    with pytest.raises(QueryError) as raised:
        db.sql("SELECT 1")
    assert raised.value.message == errors.UNREACHABLE
    assert "tester" in caplog.text
    assert CANARY not in f"{error.value} {caplog.text} {db} {vars(db)}"
    assert fingerprint(db) == fingerprint(Database(shop.url)) != fingerprint(Database(shop.url + "2"))


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="variable NO_SUCH_URL is not set"):
        Database("$NO_SUCH_URL")
    with pytest.raises(InputError, match="There is no file"):
        Database(f"sqlite:///{tmp_path}/missing.db")
    assert not list(tmp_path.iterdir())
    for module, url, extra in [("pymysql", "mysql://h/d", "mysql"), ("psycopg", "postgresql://h/d", "postgres")]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(ConfigurationError, match=rf'{module}.*pip install "\.\[{extra}\]"'):
            Database(url)


def test_a_sqlite_file_that_is_being_written_in_wal_mode_is_read_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "live.db", isolation_level=None)) as writer:
        writer.executescript("PRAGMA journal_mode = WAL; CREATE TABLE orders AS SELECT 1 AS n")
        assert count(tmp_path / "live.db") == 1
