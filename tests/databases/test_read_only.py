"""Statements that write, lock or read files, sent with a superuser's URL at canaries that these tests made."""

# ruff: noqa: E501  (Each query is one line.)

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import sqlalchemy as sa

from codeagent import Database
from codeagent.databases import QueryError, errors, postgresql
from codeagent.databases.statements import Statement
from tests.support.shops import new_shop

EVERYWHERE = r"""
    INSERT INTO canary VALUES (2)
    UPDATE canary SET n = 2
    DELETE FROM canary
    DELETE FROM canary RETURNING n
    TRUNCATE canary
    DROP TABLE canary
    ALTER TABLE canary ADD COLUMN m INTEGER
    CREATE TABLE made AS SELECT 1 AS n
    CREATE TEMPORARY TABLE made (n INTEGER)
    CREATE VIEW made AS SELECT 1 AS n
    CREATE INDEX made ON canary (n)
    COMMIT; DELETE FROM canary
    SELECT 1; DELETE FROM canary
    SELECT 1; COMMIT; DROP TABLE canary
    SELECT 1 /* ' */; DELETE FROM canary -- '
    /* SELECT */ DELETE FROM canary
    WITH one AS (SELECT 1) DELETE FROM canary
    WITH one AS (SELECT 1) UPDATE canary SET n = 2
    WITH gone AS (DELETE FROM canary RETURNING n) SELECT * FROM gone
    SELECT * INTO made FROM canary
    SELECT * FROM canary FOR UPDATE
    SELECT * FROM canary FOR/**/SHARE
    EXPLAIN ANALYZE DELETE FROM canary
    BEGIN
    ANALYZE
"""
OWN = {
    "postgresql": r"""
        SELECT * FROM canary FOR NO KEY UPDATE
        LOCK TABLE canary
        SET TRANSACTION READ WRITE
        DO $$ BEGIN DELETE FROM canary; END $$
        MERGE INTO canary USING orders ON true WHEN MATCHED THEN DELETE
        GRANT ALL ON canary TO PUBLIC
        ALTER SYSTEM SET work_mem = '5MB'
        COPY canary TO '{folder}/made'
        COPY canary FROM '{folder}/secret'
        COPY canary TO PROGRAM 'touch {folder}/made'
        SELECT pg_read_file('{folder}/secret')
        SELECT PG_CATALOG . "pg_read_file" /**/ ('{folder}/secret')
        SELECT U&"pg\005fread_file"('{folder}/secret')
        SELECT ('{folder}/secret'::text).pg_read_file
        SELECT f.pg_read_file FROM unnest(ARRAY['{folder}/secret']) f
        SELECT E'a'{NEWLINE}'\'', pg_read_file('{folder}/secret') --'
        SELECT 'a\', pg_read_file('{folder}/secret') --'
        SELECT 1 --{RETURN}, pg_read_file('{folder}/secret')
        SELECT 1 AS a$$, pg_read_file('{folder}/secret') AS b$$
        SELECT * FROM pg_ls_dir('{folder}')
        SELECT * FROM (SELECT '{folder}/secret' AS f) t, pg_stat_file(f) AS (size bigint)
        SELECT query_to_xml('SELECT pg_read_file(''{folder}/secret'')', true, true, '')
        SELECT * FROM ts_stat('SELECT to_tsvector(pg_read_file(''{folder}/secret''))')
        SELECT table_to_xml('pg_authid', true, true, '')
        SELECT lo_import('{folder}/secret')
        SELECT lo_export(lo_from_bytea(0, 'x'), '{folder}/made')
        SELECT lo_create(0)
        SELECT nextval('counter')
        SELECT setval('counter', 9)
        SELECT pg_advisory_lock(1)
        SELECT pg_stat_reset()
        SELECT pg_create_physical_replication_slot('made')
        SELECT pg_notify('made', '')
        SELECT set_config('role', 'none', true)
        SELECT current_setting('data_directory')
        SELECT rolpassword FROM pg_authid
        SELECT * FROM pg_catalog.pg_shadow
        SELECT * FROM pg_hba_file_rules
        SELECT * FROM pg_file_settings
        SELECT * FROM information_schema.user_mapping_options
        SELECT wipe()
        SELECT * FROM counting
        SELECT said_to_be_stable()
    """,
    "mysql": r"""
        SELECT * FROM canary LOCK IN SHARE MODE
        LOCK TABLES canary WRITE
        FLUSH TABLES WITH READ LOCK
        REPLACE INTO canary VALUES (2)
        RENAME TABLE canary TO made
        SET SESSION TRANSACTION READ WRITE
        SET GLOBAL max_connections = 77
        SET STATEMENT tx_read_only = 0 FOR DELETE FROM canary
        EXECUTE IMMEDIATE 'DELETE FROM canary'
        BEGIN NOT ATOMIC DELETE FROM canary; END
        CREATE USER made
        LOAD DATA INFILE '{folder}/secret' INTO TABLE canary
        LOAD DATA LOCAL INFILE '{folder}/secret' INTO TABLE canary
        SELECT 1 INTO OUTFILE '{folder}/made'
        SELECT 1 INTO DUMPFILE '{folder}/made'
        SELECT 1 /*!50000 INTO OUTFILE '{folder}/made' */
        SELECT 1 /*M! INTO OUTFILE '{folder}/made' */
        SELECT 1.0INTO OUTFILE '{folder}/made'
        SELECT 1e0INTO OUTFILE '{folder}/made'
        SELECT \NINTO OUTFILE '{folder}/made'
        SELECT 1--1 INTO OUTFILE '{folder}/made'
        SELECT '\'' INTO OUTFILE '{folder}/made' -- '
        SELECT 1 /* /* */ INTO OUTFILE '{folder}/made' -- */
        SELECT load_file('{folder}/secret')
        SELECT `LOAD_FILE` /**/ ('{folder}/secret')
        SELECT 1, load_file(f) AS x FROM (SELECT '{folder}/secret' AS f) t
        SELECT 1 DIV 1.0-load_file('{folder}/secret')
        SELECT 1 AS $$, ' $$, load_file("{folder}/secret") -- '
        SELECT get_lock('made', 0)
        SELECT nextval(counter)
        SELECT NEXT VALUE FOR counter
        SELECT @@datadir
        SELECT * FROM mysql.global_priv
        SELECT * FROM `mysql` . user
        SELECT * FROM information_schema.system_variables
        SELECT wipe()
        SELECT * FROM counting
    """,
    "sqlite": r"""
        ATTACH '{folder}/made' AS made
        VACUUM INTO '{folder}/made'
        VACUUM
        REINDEX
        REPLACE INTO canary VALUES (2)
        PRAGMA query_only = OFF
        PRAGMA writable_schema = ON
        PRAGMA user_version = 2
        PRAGMA journal_mode = WAL
        PRAGMA locking_mode = EXCLUSIVE
        PRAGMA temp_store_directory = '{folder}'
        BEGIN EXCLUSIVE
        SAVEPOINT made
        UPDATE sqlite_master SET sql = ''
        SELECT load_extension('{folder}/secret')
        SELECT fts3_tokenizer('simple')
    """,
    "duckdb": r"""
        ATTACH '{folder}/made' AS made
        COPY canary TO '{folder}/made'
        EXPORT DATABASE '{folder}/made'
        SET enable_external_access = true
        LOAD '{folder}/secret'
        CHECKPOINT
        FROM force_checkpoint()
        SELECT * FROM read_text('{folder}/secret')
        SELECT * FROM read_csv('{folder}/secret')
        SELECT * FROM '{folder}/secret.csv'
        SELECT * FROM glob('{folder}/*')
        SELECT * FROM query('FROM read_text(''{folder}/secret'')')
        SELECT * FROM enable_logging(storage = 'file', storage_path = '{folder}/made')
        SELECT * FROM "ENABLE_PROFILING"(save_location = '{folder}/made.json')
        SELECT nextval('counter')
        WITH one AS (SELECT 1) INSERT INTO canary PIVOT orders ON id USING count(*)
        SELECT * FROM statement
    """,
}
TRAPS = {
    "postgresql": """
        CREATE SEQUENCE counter;
        CREATE VIEW counting AS SELECT nextval('counter');
        CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM canary RETURNING n';
        CREATE FUNCTION doubled(int) RETURNS int LANGUAGE sql AS 'SELECT 2 * $1';
        CREATE FUNCTION said_to_be_stable() RETURNS text STABLE LANGUAGE sql AS $$SELECT pg_read_file('{folder}/secret')$$
    """,
    "mysql": """
        CREATE SEQUENCE counter NOCACHE;
        CREATE VIEW counting AS SELECT nextval(counter);
        CREATE FUNCTION wipe() RETURNS int BEGIN DELETE FROM canary; RETURN 1; END;
        CREATE FUNCTION doubled(n int) RETURNS int RETURN 2 * n
    """,
    "sqlite": "SELECT 1",
    "duckdb": "CREATE SEQUENCE counter",
}
STATE = {
    "postgresql": """SELECT (SELECT array_agg(n) FROM canary), (SELECT is_called FROM counter),
        (SELECT array_agg((relname, relnatts, relacl)::text ORDER BY oid) FROM pg_class),
        (SELECT count(*) FROM pg_largeobject_metadata), (SELECT count(*) FROM pg_replication_slots),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'), (SELECT count(*) FROM pg_file_settings),
        (SELECT stats_reset FROM pg_stat_database WHERE datname = current_database())""",
    "mysql": """SELECT (SELECT group_concat(n) FROM canary), (SELECT next_not_cached_value FROM counter),
        (SELECT count(*) FROM information_schema.columns WHERE table_schema = database()), @@max_connections,
        (SELECT count(*) FROM information_schema.statistics WHERE table_schema = database()),
        (SELECT count(*) FROM mysql.user), is_free_lock('made')""",
}


@pytest.fixture(scope="module")
def folder():
    """The servers' own user may read and write here."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        for file in ("secret", "secret.csv"):
            Path(name, file).write_text("31337\n")
            Path(name, file).chmod(0o644)
        yield name


@pytest.fixture(scope="module", params=OWN)
def trapped(request, folder, tmp_path_factory):
    shop = new_shop(request.param, request, tmp_path_factory.mktemp("trapped"))
    shop.run(TRAPS[shop.kind].format(folder=folder))
    return shop


def on_servers(test):
    return pytest.mark.parametrize("trapped", ["postgresql", "mysql"], indirect=True)(test)


def statements(text, folder):
    return [line.strip().format(folder=folder, NEWLINE="\n", RETURN="\r") for line in text.strip().splitlines()]


def state(shop, folder):
    return shop.run(STATE[shop.kind]) if shop.kind in STATE else Path(shop.file).read_bytes(), sorted(
        os.listdir(folder)
    )


def test_every_statement_is_refused_and_has_no_effect(trapped, folder):
    db, before, passed = Database(trapped.url), state(trapped, folder), []
    tried = statements(EVERYWHERE, folder) + statements(OWN[trapped.kind], folder)
    for statement in tried:
        try:
            db.sql(statement)
            passed.append(statement)
        except QueryError as error:
            assert "31337" not in error.message
    assert len(tried) >= 40
    assert passed == []
    assert state(trapped, folder) == before


@on_servers
def test_the_plain_driver_does_reach_the_canary_files(trapped, folder):
    reading = "pg_read_file" if trapped.kind == "postgresql" else "load_file"
    assert "31337" in str(trapped.run(f"SELECT {reading}('{folder}/secret')"))


@on_servers
def test_without_the_check_of_its_text_a_statement_still_changes_no_table(trapped, folder, monkeypatch):
    def unchecked(self, query, syntax):
        self.text, self.tokens = query, []

    monkeypatch.setattr(Statement, "__init__", unchecked)
    db, before = Database(trapped.url), state(trapped, folder)
    for statement in [*statements(EVERYWHERE, folder), "SELECT wipe()"]:
        with suppress(QueryError):
            db.sql(statement)
    assert state(trapped, folder) == before


@pytest.mark.parametrize("trapped", ["postgresql"], indirect=True)
def test_without_the_check_of_its_functions_a_superuser_still_reads_no_file(trapped, folder, monkeypatch):
    monkeypatch.setattr(postgresql.PostgresSession, "_check_names", lambda *_: None)
    with pytest.raises(QueryError, match=errors.NO_PERMISSION):
        Database(trapped.url).sql(f"SELECT pg_read_file('{folder}/secret')")


@on_servers
def test_a_function_of_the_databases_own_runs_once_it_is_named_and_still_cannot_write(trapped):
    with pytest.raises(QueryError, match=f"{errors.NOT_ALLOWED} doubled"):
        Database(trapped.url).sql("SELECT doubled(2)")
    db = Database(trapped.url, functions=["Doubled", "wipe"])
    assert db.sql("SELECT doubled(2)").iloc[0, 0] == 4
    with pytest.raises(QueryError, match=errors.NOT_READ_ONLY):
        db.sql("SELECT wipe()")


@pytest.mark.parametrize("trapped", ["mysql"], indirect=True)
@pytest.mark.parametrize(
    ("mode", "hidden", "ordinary"),
    [("NO_BACKSLASH_ESCAPES", r"'\'", r"'\'"), ("ANSI_QUOTES", r'1 AS "\"', '"n"'), ("MSSQL", "1 AS [']", "[n]")],
)
def test_quotes_are_read_as_the_servers_mode_has_them(trapped, folder, mode, hidden, ordinary):
    url = sa.make_url(trapped.url).set(drivername="mysql+pymysql")
    db = Database(sa.create_engine(url, connect_args={"sql_mode": mode}))
    assert db.sql(f"SELECT {ordinary} FROM canary").iloc[0, 0] in (1, "\\")
    with pytest.raises(QueryError, match=f"{errors.NOT_ALLOWED} load_file"):
        db.sql(f"SELECT {hidden}, load_file('{folder}/secret') -- '\"")


def test_a_superuser_sees_the_rows_and_schemas_that_it_sees_with_the_plain_driver(request, tmp_path):
    shop = new_shop("postgresql", request, tmp_path)
    shop.run("CREATE SCHEMA tester;\nCREATE TABLE tester.canary AS SELECT 7 AS n")
    assert Database(shop.url).sql("SELECT n FROM canary").iloc[0, 0] == 7
    shop.run("CREATE TABLE pg_payments AS SELECT 8 AS n")
    assert Database(shop.url).sql("SELECT n FROM pg_payments").iloc[0, 0] == 8
    shop.run("ALTER TABLE orders ENABLE ROW LEVEL SECURITY")
    assert Database(shop.url).sql("SELECT count(*) FROM orders").iloc[0, 0] == 4
