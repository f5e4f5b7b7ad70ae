"""A query past a limit fails whole, and stops in the database too."""

import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import sqlalchemy as sa

from codeagent import ConfigurationError, Database
from codeagent.core.run import RunContext
from codeagent.databases import QueryError, errors
from tests.support.runtimes import wait_until
from tests.support.shops import SERVERS

NUMBERS = {
    "postgresql": "(SELECT generate_series(1, {}) AS n) AS numbers",
    "mysql": "(SELECT seq AS n FROM seq_1_to_{}) AS numbers",
    "sqlite": "(WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < {}) SELECT n FROM r)",
    "duckdb": "generate_series(1, {}) AS numbers(n)",
}
RUNNING = {
    "postgresql": "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() "
    "AND backend_type = 'client backend'",
    "mysql": "SELECT 1 FROM information_schema.processlist WHERE db = database() AND id <> connection_id()",
}


def numbers(shop, count=10**13):
    return NUMBERS[shop.kind].format(count)


def wait_until_idle(shop):
    wait_until(lambda: shop.kind not in RUNNING or not shop.run(RUNNING[shop.kind]))


def test_all_rows_come_up_to_the_cap_and_none_past_it(shop):
    db = Database(shop.url, max_rows=50_021)  # PostgreSQL's last round trip is then full.
    assert db.sql(f"SELECT n FROM {numbers(shop, 50_021)}")["n"].tolist() == list(range(1, 50_022))
    for count in (50_022, 10**13):
        with pytest.raises(QueryError, match=f"{errors.TOO_LARGE} It has more than 50,021 rows"):
            db.sql(f"SELECT n FROM {numbers(shop, count)}")
    wait_until_idle(shop)


def test_a_url_may_set_the_limits(shop):
    url = f"{shop.url}?max_rows=3&seconds=30&functions=a,b"
    with pytest.raises(QueryError, match="more than 3 rows"):
        Database(url).sql("SELECT id FROM orders")
    assert len(Database(url, max_rows=4).sql("SELECT id FROM orders")) == 4


def test_huge_rows_are_refused_before_many_have_come(shop):
    value = "zeroblob(1000000)" if shop.kind == "sqlite" else "repeat('x', 1000000)"
    db = Database(shop.url, max_mb=2)
    db.sql("SELECT 1")
    tracemalloc.start()
    try:
        with pytest.raises(QueryError, match="more than 2 MB"):
            db.sql(f"SELECT {value} FROM {numbers(shop, 100)}")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_the_size_of_nested_values_counts(shops):
    with pytest.raises(QueryError, match="more than 1 MB"):
        Database(shops("postgresql").url, max_mb=1).sql("SELECT json_build_object('a', ARRAY[repeat('x', 2000000)])")


def test_a_slow_query_is_stopped(shop):
    with pytest.raises(QueryError, match=rf"{errors.TOO_SLOW} The limit is 0\.3 s"):
        Database(shop.url, seconds=0.3).sql(f"SELECT sum(n % 7) FROM {numbers(shop)}")
    wait_until_idle(shop)


def test_a_cancelled_query_is_stopped(shop):
    context = RunContext(None)
    threading.Timer(0.2, context.cancel.set).start()
    with pytest.raises(QueryError, match=errors.CANCELLED):
        Database(shop.url, seconds=1000).sql(f"SELECT sum(n % 7) FROM {numbers(shop)}", context)
    wait_until_idle(shop)


@contextmanager
def relay_that_goes_silent(port):
    """Passes bytes on, until a client sends the word `silence`."""
    sockets = [listener := socket.create_server(("127.0.0.1", 0))]

    def copy(source, target):
        with suppress(OSError):
            while (data := source.recv(65536)) and b"silence" not in data:
                target.sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                sockets.extend(pair)
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    yield listener.getsockname()[1]
    for each in sockets:
        with each, suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("kind", SERVERS)
def test_the_time_limit_holds_when_the_server_goes_silent(shops, kind):
    url = sa.make_url(shops(kind).url)
    with relay_that_goes_silent(url.port) as port, pytest.raises(QueryError, match=errors.TOO_SLOW):
        Database(url.set(port=port), seconds=0.3).sql("SELECT 'silence'")


def test_threads_may_query_at_once(shop):
    db = Database(shop.url)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: db.sql(f"SELECT {n} + count(*) FROM orders").iloc[0, 0], range(4))) == [
            4,
            5,
            6,
            7,
        ]


@pytest.mark.parametrize("setting", [{"seconds": 0}, {"seconds": float("nan")}, {"max_rows": "all"}, {"max_mb": True}])
def test_a_limit_must_be_a_positive_number(shops, setting):
    with pytest.raises(ConfigurationError, match=f"{next(iter(setting))}=.* must be a positive number"):
        Database(shops("sqlite").url, **setting)
