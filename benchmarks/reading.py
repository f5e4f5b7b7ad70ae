"""`read_table` beside `pandas.read_csv` with each of its fast engines."""

import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.measure import compare, median_ms
from codeagent.data import load_inputs, read_table


def write_orders(path, size, separator=",", decimal="."):
    chance = random.Random(1)
    rows = [
        [
            str(chance.randrange(10**7)),
            f"2025-{chance.randint(1, 12):02}-{chance.randint(1, 28):02}",
            chance.choice(["North", "South", "East", "West"]),
            f"Customer {chance.randrange(50_000)}",
            str(chance.randint(1, 40)),
            f"{chance.uniform(1, 900):.2f}".replace(".", decimal),
            str(chance.random()).replace(".", decimal),
        ]
        for _ in range(min(size // 66, 50_000))
    ]
    block = "".join(separator.join(row) + "\n" for row in rows)
    header = separator.join(["order", "day", "region", "customer", "units", "price", "score"])
    path.write_text(f"{header}\n{block * max(size // len(block), 1)}")
    return path


def write_mixed(path, rows, columns):
    """Text, dates, integers and floats. Rare gaps make a column's type differ from file to file."""
    chance = random.Random(path.name)
    kinds = [
        lambda: chance.choice(["North", "South", "East", "West"]),
        lambda: f"2025-{chance.randint(1, 12):02}-{chance.randint(1, 28):02}",
        lambda: str(chance.randint(1, 4000)) if chance.random() > 0.01 else "",
        lambda: f"{chance.uniform(1, 900):.2f}",
    ]
    lines = [",".join(kinds[at % len(kinds)]() for at in range(columns)) for _ in range(rows)]
    path.write_text("\n".join([",".join(f"c{at}" for at in range(columns)), *lines, ""]))
    return path


def in_one_table(folder):
    folder.mkdir()
    files = [write_mixed(folder / f"day_{day:03}.csv", 100, 8) for day in range(365)]
    ours = median_ms(partial(load_inputs, [folder]), 3)
    pandas = median_ms(lambda: pd.concat(map(pd.read_csv, files)), 3)
    compare("Read a folder of 365 small CSV files", "ms", ours, {"pandas": pandas})


def in_process(work, path, repeats, **pandas_options):
    ours = median_ms(partial(read_table, path), repeats)
    read = partial(pd.read_csv, path, **pandas_options)
    peers = {f"pandas ({engine})": median_ms(partial(read, engine=engine), repeats) for engine in ("c", "pyarrow")}
    compare(work, "ms", ours, peers)


def in_new_process(code):
    return median_ms(partial(subprocess.run, [sys.executable, "-c", code], check=True), 3)


def main():
    with tempfile.TemporaryDirectory() as folder:
        small = write_orders(Path(folder, "small.csv"), 60_000)
        in_process("Read a 60 kB CSV", small, 30)
        ours = in_new_process(f"from codeagent.data import read_table; read_table({str(small)!r})")
        pandas = in_new_process(f"import pandas; pandas.read_csv({str(small)!r})")
        compare("Start Python and read a 60 kB CSV", "ms", ours, {"pandas": pandas})
        in_one_table(Path(folder, "days"))
        in_process("Read a CSV with 2,000 columns", write_mixed(Path(folder, "wide.csv"), 200, 2000), 3)
        german = write_orders(Path(folder, "german.csv"), 20_000_000, ";", ",")
        in_process("Read a 20 MB CSV with decimal commas", german, 2, sep=";", decimal=",")
        large = write_orders(Path(folder, "large.csv"), 100_000_000)
        in_process("Read a 100 MB CSV", large, 5)


if __name__ == "__main__":
    main()
