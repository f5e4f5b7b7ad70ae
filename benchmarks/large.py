"""A groupby over a file four times the sandbox's memory, beside plain DuckDB with no limit."""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import duckdb
import pyarrow.csv
import pyarrow.parquet

from benchmarks.measure import compare, median_ms
from benchmarks.reading import write_orders
from codeagent import Analyst
from codeagent.sandbox import LandlockRuntime, SandboxLimits
from codeagent.testing import ScriptedModel

QUERY = "SELECT region, sum(units) AS units, round(avg(price), 2) AS price FROM {} GROUP BY region ORDER BY region"


def write_csv(path, seed, size):
    header, rows = seed.read_bytes().split(b"\n", 1)
    with path.open("wb") as file:
        file.write(header + b"\n")
        while file.tell() < size:
            file.write(rows)


def write_parquet(path, seed, size):
    rows = pyarrow.csv.read_csv(seed)
    with pyarrow.parquet.ParquetWriter(path, rows.schema) as file:
        while path.stat().st_size < size:
            file.write_table(rows)


def plain(path):
    with duckdb.connect() as connection:
        return connection.sql(QUERY.format(f"'{path}'")).df()


def measure(path, memory_mb, rounds=3):
    """In turns, so that a busy machine slows both alike."""
    model = ScriptedModel(lambda _: f"```python\nresult = db.sql({QUERY.format('orders')!r})\n```")
    work = f"{path.stat().st_size / 2**30:.1f} GB of {path.suffix[1:]} in {memory_mb:,} MB"
    with LandlockRuntime(limits=SandboxLimits(memory_mb=memory_mb)) as runtime:
        started = time.perf_counter()
        analyst = Analyst(path, model=model, runtime=runtime)
        answer = analyst.answer("Units and price by region?").value
        first = time.perf_counter() - started
        assert answer.values.tolist() == plain(path).values.tolist()
        both = partial(analyst.answer, "Again?"), partial(plain, path)
        times = [[median_ms(each, 1, warmups=0) / 1000 for each in both] for _ in range(rounds)]
    ours, theirs = map(median, zip(*times, strict=True))
    compare(f"A groupby over {work}", "s", ours, {"DuckDB": theirs})
    compare(f"A first question on {work}, with the file's opening and check", "s", first, {"DuckDB": theirs})


def main(memory_mb=1024):
    with tempfile.TemporaryDirectory() as folder:
        seed = write_orders(Path(folder, "seed.csv"), 10_000_000)
        for name, write in (("orders.csv", write_csv), ("orders.parquet", write_parquet)):
            write(path := Path(folder, name), seed, 4 * memory_mb * 2**20)
            measure(path, memory_mb)
            path.unlink()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
