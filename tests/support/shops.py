"""One small shop in each kind of database, with a plain connection that may write to it."""

import secrets
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import dataclass

import duckdb
import psycopg
import pymysql
import sqlalchemy as sa

KINDS = ["postgresql", "mysql", "sqlite", "duckdb"]
SERVERS = KINDS[:2]

TABLES = """
    CREATE TABLE customers (id INTEGER PRIMARY KEY, name VARCHAR(40) NOT NULL, email VARCHAR(40) UNIQUE, "user" TEXT);
    CREATE TABLE orders (
        id INTEGER PRIMARY KEY, customer_id INTEGER, placed DATE, amount DECIMAL(12, 2), note TEXT, details JSON,
        FOREIGN KEY (customer_id) REFERENCES customers (id)
    );
    CREATE TABLE canary (n INTEGER);
    CREATE VIEW large_orders AS SELECT id, amount FROM orders WHERE amount > 50;
    INSERT INTO customers VALUES (1, 'Zelda Quux', 'z@example.com', 'zq'),
        (2, 'Björn O''Neil', NULL, 'bo'), (3, '山田', NULL, NULL);
    INSERT INTO orders VALUES
        (1, 1, '2024-01-15', 19.99, '50% off: today', '{"tags": ["a", "b"], "size": 2}'),
        (2, 1, '2024-02-29', 100.10, 'drop table; -- /* x */', '{"tags": [], "size": 5}'),
        (3, 2, '2024-02-01', 75.25, NULL, NULL),
        (4, NULL, NULL, NULL, ':name %s %(x)s ?', '{"size": null}');
    INSERT INTO canary VALUES (1)
"""
COMMENTS = "COMMENT ON TABLE orders IS 'One row a purchase';\nCOMMENT ON COLUMN orders.amount IS 'Euros, net of tax'"
MYSQL_COMMENTS = (
    "ALTER TABLE orders COMMENT 'One row a purchase', MODIFY amount DECIMAL(12, 2) COMMENT 'Euros, net of tax'"
)


@dataclass
class Shop:
    kind: str
    url: str

    @property
    def password(self):
        return sa.make_url(self.url).password

    @property
    def file(self):
        return self.url.partition(":///")[2]

    @contextmanager
    def cursor(self):
        url = sa.make_url(self.url)
        connection = {
            "postgresql": lambda: psycopg.connect(self.url, autocommit=True),
            "mysql": lambda: pymysql.connect(**url.translate_connect_args(username="user"), autocommit=True),
            "sqlite": lambda: sqlite3.connect(self.file, isolation_level=None),
            "duckdb": lambda: duckdb.connect(self.file),
        }[self.kind]()
        with closing(connection), closing(connection.cursor()) as cursor:
            yield cursor

    def run(self, script):
        """Statements that end at a line's end. Gives the last one's rows."""
        with self.cursor() as cursor:
            for statement in script.split(";\n"):
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []


def empty_shop(kind, request, folder):
    name = f"shop_{secrets.token_hex(4)}"
    if kind not in SERVERS:
        return Shop(kind, f"{kind}:///{folder}/{name}.db")
    server = Shop(kind, request.getfixturevalue("postgres_url" if kind == "postgresql" else "mariadb_url"))
    server.run(f"CREATE DATABASE {name}")
    return Shop(kind, f"{server.url.removesuffix('/postgres')}/{name}")


def new_shop(kind, request, folder):
    shop = empty_shop(kind, request, folder)
    shop.run(TABLES.replace('"user"', "user") if kind == "mysql" else TABLES)
    if kind != "sqlite":
        shop.run(MYSQL_COMMENTS if kind == "mysql" else COMMENTS)
    return shop
