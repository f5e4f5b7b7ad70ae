"""What the checks catch and what they cost, and how long a table takes to describe."""

import statistics
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.measure import median_ms, report
from codeagent import Describer
from codeagent.sandbox import default_runtime
from tests.support.checked_programs import SETS, read_set, score

ANALYSES = {
    "joins, filters and groups": """
df = orders.merge(customers, on="customer_id").merge(products, on="sku", how="left")
df = df[(df.status != "cancelled") & df.segment.isin(["retail", "trade"])]
df["revenue"] = df.qty * df.price * (1 - pd.to_numeric(df.discount, errors="coerce"))
df.groupby(["segment", "category"]).agg(revenue=("revenue", "sum"), units=("qty", "mean"))
df.pivot_table(index="category", columns="status", values="revenue", aggfunc="sum")
df.revenue.sum()
""",
    "one join and one sum": """
orders.merge(customers, on="customer_id").groupby("segment").qty.sum()
""",
    "a join whose repeats are dropped again": """
listed = pd.concat([products, products.head(200)])
orders.reset_index().merge(listed, on="sku").drop_duplicates("index").groupby("category").qty.sum()
""",
    "a function on each of its groups": """
orders.groupby("sku").apply(lambda g: g.qty[g.status == "paid"].sum() / g.qty.max())
""",
}


def tables(rows):
    rng, people, goods = np.random.default_rng(0), rows // 20, max(rows // 500, 5)
    orders = {
        "customer_id": rng.integers(0, people, rows),
        "sku": rng.integers(0, goods, rows),
        "qty": rng.integers(1, 9, rows),
        "status": rng.choice(["paid", "open", "cancelled"], rows),
        "discount": rng.choice(["0", "0.1", "0.25"], rows),
    }
    customers = {"customer_id": range(people), "segment": np.resize(["retail", "trade", "staff"], people)}
    products = {"sku": range(goods), "price": rng.random(goods), "category": np.resize(list("abcde"), goods)}
    return {"orders": pd.DataFrame(orders), "customers": pd.DataFrame(customers), "products": pd.DataFrame(products)}


def added_time(runtime, symbols, code, repeats):
    """Processor time in the sandbox, with checks and without, in turns."""
    times = {False: [], True: []}
    code = f"import time, pandas as pd\nstarted = time.process_time()\n{code}\ntime.process_time() - started"
    with runtime.open(symbols) as plain, runtime.open(symbols) as checked:
        for checks in [False, True] * repeats:
            done = (checked if checks else plain).run(code, checks=checks)
            assert not (done.error or done.suspicions), done
            times[checks].append(done.value * 1000)
    return statistics.median(times[True]), statistics.median(times[False])


def fresh_time(runtime, symbols, code):
    def fresh(checks):
        with runtime.open(symbols) as sandbox:
            assert not sandbox.run(code, checks=checks).error

    times = [median_ms(partial(fresh, checks), 1, warmups=0, pause=0.05) for checks in [True, False] * 60]
    return statistics.median(times[::2]), statistics.median(times[1::2])


def main():
    runtime = default_runtime()
    runtime.warm_up("pandas")
    for name in SETS:
        sound = sum(each.slip == "sound" for each in read_set(name)[1])
        slips, (missed, warned) = len(read_set(name)[1]) - sound, score(runtime, name)
        caught = f"{slips - len(missed)} of {slips} slips caught"
        report(f"Checks on the programs of the set `{name}`", caught, f"{len(warned)} of {sound} sound ones warned of")
    large, small = tables(1_000_000), tables(200)
    for name, code in ANALYSES.items():
        checked, plain = added_time(runtime, large, code, 21)
        report(f"Checks on a million rows: {name}", f"{checked / plain - 1:+.1%}", f"{plain:.0f} ms without")
    for name, code, symbols in ("200 rows", ANALYSES["one join and one sum"], small), ("`1 + 1`", "1 + 1", {}):
        checked, plain = fresh_time(runtime, symbols, code)
        report(f"A fresh sandbox with checks, on {name}", f"{checked:.2f} ms", f"{plain:.2f} ms without")
    for name, symbols in ("200", small), ("a million", large):
        took = median_ms(lambda each=symbols: Describer().describe_symbols(each, private=False), 5)
        report(f"Describing three tables with {name} rows, and their keys", f"{took:.1f} ms")


if __name__ == "__main__":
    main()
