"""Rows from PostgreSQL as a model's code gets them, beside `pandas.read_sql`; and the cost of a large schema."""

import time
from functools import partial
from statistics import median

import pandas as pd
import sqlalchemy as sa

from benchmarks.measure import compare, median_ms, report
from codeagent import CodeAgent, Database
from codeagent.testing import ScriptedModel
from tests.support.databases import postgres_cluster

ORDERS = """
    CREATE TABLE orders AS SELECT n AS id, nullif(n % 50000, 0) AS customer, DATE '2020-01-01' + n % 2000 AS day,
        TIMESTAMPTZ '2020-01-01' + n * INTERVAL '1 minute' AS paid_at, 'Product ' || n % 977 AS product,
        (random() * 900)::numeric(12, 2) AS amount, random() AS score
    FROM generate_series(1, 1000000) AS n
"""


def through_an_agent(db, query):
    """A whole run: the prompt, a fresh sandbox, the query, and the frame's way into the sandbox."""
    model = ScriptedModel([f"```python\nresult = len(db.sql({query!r}))\n```"])
    return CodeAgent(model=model, symbols={"db": db}, output_type=int).answer("How many rows?").value


def race(work, db, engine, query, rounds):
    """In turns, so that a busy machine slows both alike."""
    ours, theirs = partial(through_an_agent, db, query), partial(pd.read_sql, query, engine)
    assert ours() == len(theirs())
    times = [(median_ms(ours, 1, warmups=0), median_ms(theirs, 1, warmups=0)) for _ in range(rounds)]
    compare(work, "ms", median(each[0] for each in times), {"pandas.read_sql": median(each[1] for each in times)})


def main():
    with postgres_cluster() as url:
        engine, db = sa.create_engine(url), Database(url)
        with engine.begin() as connection:
            connection.execute(sa.text(ORDERS))
        race("A million rows of 7 columns from PostgreSQL, into a sandbox", db, engine, "SELECT * FROM orders", 3)
        narrow = "SELECT id, product, score FROM orders"
        race("The same of 3 columns, with no dates or decimals", db, engine, narrow, 3)
        report("One small query, with its own connection", f"{median_ms(partial(db.sql, 'SELECT 1'), 20):.0f} ms")
        with engine.begin() as connection:
            for number in range(1000):
                columns = ", ".join(f"measure_{each} integer" for each in range(20))
                connection.execute(sa.text(f"CREATE TABLE part_{number} (id integer PRIMARY KEY, {columns})"))
        started = time.perf_counter()
        Database(url).describe(private=False, question="Which product sold best?")
        report("Read, rank and describe 1,000 tables", f"{(time.perf_counter() - started) * 1000:.0f} ms")
        engine.dispose()


if __name__ == "__main__":
    main()
