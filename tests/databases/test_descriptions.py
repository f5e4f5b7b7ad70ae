"""What a model is told of a database."""

import pytest
import sqlalchemy as sa

from codeagent import Database
from codeagent.databases import QueryError
from tests.support.shops import empty_shop, new_shop

PRODUCTS = {"postgresql": "PostgreSQL", "mysql": "MariaDB", "sqlite": "SQLite", "duckdb": "DuckDB"}


def test_a_small_database_is_described_whole_whatever_the_question(shop):
    db = Database(shop.url)
    text = db.describe("shop", private=False, question="Who bought most?")
    expected = [
        PRODUCTS[shop.kind],
        "shop.sql(",
        "orders (table, about 4 rows)",
        "large_orders (view)",
        "UNIQUE (email)",
    ]
    expected += ["PRIMARY KEY (id)", "FOREIGN KEY (customer_id) REFERENCES customers(id)", "NOT NULL"]
    expected += ["-- One row a purchase", "-- Euros, net of tax"] * (shop.kind != "sqlite")
    assert [each for each in expected if each not in text] == []
    assert text == db.describe("shop", private=False)
    assert list(db.column_types["customers"]) == ["id", "name", "email", "user"]


@pytest.mark.parametrize("kind", ["postgresql", "mysql", "duckdb"])
def test_a_private_model_gets_no_label_comment_default_or_size(request, tmp_path, kind):
    shop = new_shop(kind, request, tmp_path)
    if kind == "mysql":
        shop.run("CREATE TABLE cases (illness ENUM('gout', 'flu)') DEFAULT 'gout')")
    else:
        shop.run("CREATE TYPE ill AS ENUM ('gout', 'flu)');\nCREATE TABLE cases (illness ill DEFAULT 'gout')")
    db = Database(shop.url)
    assert "'gout'" in db.describe(private=False)
    for room in (24_000, 800):
        text = db.describe(private=True, room=room, question="Which illness?") + str(db.column_types)
        assert "illness" in text
        assert [each for each in ("gout", "flu", "purchase", "Euros", "about", "Zelda") if each in text] == []


def test_names_are_given_as_a_query_has_to_write_them(request, tmp_path, shop):
    shop = empty_shop(shop.kind, request, tmp_path)
    shop.run("CREATE TABLE gone (n INTEGER);\nDROP TABLE gone")
    assert "no table" in Database(shop.url).describe(private=False)
    script = 'CREATE TABLE "Order Lines" ("group" INTEGER, "a""b %" INTEGER, PRIMARY KEY ("a""b %", "group"))'
    shop.run(script.replace('"', "`") if shop.kind == "mysql" else script)
    db = Database(shop.url)
    (table,) = db.tables()["table"]
    key = db.columns("order lines").partition("PRIMARY KEY (")[2].removesuffix(")")
    assert list(db.sql(f"SELECT {key} FROM {table}").columns) == list(db.column_types["Order Lines"])[::-1]


def test_postgresql_lists_schemas_and_partitions_as_its_user_may_read_them(request, tmp_path):
    shop = empty_shop("postgresql", request, tmp_path)
    shop.run("""CREATE SCHEMA sales; CREATE TABLE salaries (n int); CREATE TABLE staff (name text, pin text);
        CREATE TABLE sales.events (n int) PARTITION BY HASH (n);
        CREATE TABLE sales.even PARTITION OF sales.events FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE sales.odd PARTITION OF sales.events FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO sales.events SELECT generate_series(1, 1234); ANALYZE sales.events;
        CREATE USER reader PASSWORD 'word'; GRANT USAGE ON SCHEMA sales TO reader;
        GRANT SELECT ON ALL TABLES IN SCHEMA sales TO reader; GRANT SELECT (name) ON staff TO reader""")
    db = Database(sa.make_url(shop.url).set(username="reader", password="word"))
    assert db.column_types == {"sales.events": {"n": "integer"}, "staff": {"name": "text"}}
    assert "sales.events (table, about 1,200 rows)" in db.describe(private=False)
    assert len(db.sql("SELECT * FROM sales.events")) == 1234


def test_a_mysql_url_without_a_database_lists_all_that_are_not_the_servers_own(shops):
    server, _, name = shops("mysql").url.rpartition("/")
    tables = Database(server).column_types
    assert f"{name}.orders" in tables
    assert not [each for each in tables if each.startswith(("mysql.", "sys.", "information_schema."))]


@pytest.fixture(scope="module")
def warehouse(request, tmp_path_factory):
    shop = empty_shop("sqlite", request, tmp_path_factory.mktemp("warehouse"))
    shop.run(
        ";\n".join(
            [
                "BEGIN",
                *(f"CREATE TABLE archive_{n} (id INTEGER PRIMARY KEY, code TEXT, label TEXT)" for n in range(600)),
                "CREATE TABLE suppliers (id INTEGER PRIMARY KEY, country TEXT)",
                "CREATE TABLE WarehouseShipments (id INTEGER PRIMARY KEY, delayedDays INTEGER)",
                "CREATE TABLE x_link (a REFERENCES suppliers (id), b REFERENCES WarehouseShipments (id))",
                f"CREATE TABLE survey ({', '.join(f'answer_{n} TEXT' for n in range(900))}, supplier_rating REAL)",
                "CREATE TABLE dropped (n);\nCREATE VIEW broken AS SELECT n FROM dropped;\nDROP TABLE dropped;\nCOMMIT",
            ]
        )
    )
    return Database(shop.url)


@pytest.mark.parametrize("private", [False, True])
def test_hundreds_of_tables_are_ranked_by_the_question_within_the_room(warehouse, private):
    question = "Which supplier has the longest delays in shipment?"
    for room in range(500, 30_000, 997):
        text = warehouse.describe(private=private, room=room, question=question)
        assert len(text) <= room
        assert room < 2500 or all(each in text for each in ("delayedDays", "country", "x_link (", "supplier_rating"))
        assert ("db.tables(" in text) != private
    assert "more columns" in text
    assert "Other tables: " in text


def test_code_can_search_the_tables_and_read_ones_columns(warehouse):
    assert warehouse.tables("delayed shipments")["table"].tolist() == ["WarehouseShipments"]
    assert len(warehouse.tables()) == 604
    assert warehouse.tables("unicorns").empty
    assert "answer_899" in warehouse.columns("main.Survey")
    with pytest.raises(QueryError, match="The nearest: suppliers"):
        warehouse.columns("suplier")
