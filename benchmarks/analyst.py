"""The analyst's commands, each as a whole process, beside plain Python doing the same. The model is instant."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

from benchmarks.measure import compare, report
from tests.support.model_server import ModelServer

CODEAGENT = [sys.executable, "-m", "codeagent"]
RIDES = Path(__file__).parents[1] / "examples" / "rides.csv"
ANALYSIS = "result = df.groupby('city')['price'].mean().to_dict()"
QUERY = "result = db.sql('SELECT city, avg(price) AS price FROM large GROUP BY city')"
LARGE_MB = 500


def run(command, *, watch_memory=False):
    """Seconds, and the peak MB of the process and all its descendants, with shared pages counted once."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while watch_memory and process.poll() is None:
        try:
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(True)]))
        except psutil.Error:
            continue
        time.sleep(0.02)
    complaint = process.communicate()[1]
    assert process.returncode == 0, complaint
    return time.perf_counter() - started, peak / 2**20


def medians_ms(*commands, repeats):
    """The commands take turns, so that drift hits them alike. The first round is a warm-up."""
    rounds = [[run(command)[0] * 1000 for command in commands] for _ in range(1 + repeats)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def write_large(path):
    random, rows = np.random.default_rng(0), 1_000_000
    table = pa.table(
        {
            "date": np.datetime64("2025-01-01") + random.integers(365, size=rows),
            "city": random.choice(["Lisbon", "Porto", "Braga"], rows),
            "vehicle": random.choice(["standard", "electric", "van"], rows),
            "distance_km": random.gamma(2, 3, rows).round(1),
            "minutes": random.integers(3, 90, rows),
            "price": random.gamma(3, 4, rows).round(2),
        }
    )
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    with pyarrow.csv.CSVWriter(path, table.schema, write_options=options) as writer:
        while os.path.getsize(path) < LARGE_MB * 10**6:
            writer.write(table)


def with_pandas(path):
    return [sys.executable, "-c", f"import pandas as pd; df = pd.read_csv({str(path)!r}); {ANALYSIS}; print(result)"]


def small_file():
    ask = [*CODEAGENT, "ask", "Mean price by city?", RIDES]
    run([*ask, "--save", "analysis.py"])
    commands = [*CODEAGENT, "rerun", "analysis.py", RIDES], [sys.executable, "analysis.py"], ask, with_pandas(RIDES)
    rerun, plain, asked, pandas = medians_ms(*commands, repeats=7)
    compare("`rerun`, 120 rows", "ms", rerun, {"python analysis.py": plain})
    compare("`ask`, 120 rows", "ms", asked, {"pandas, with no model or sandbox": pandas})
    report("`codeagent --help`", f"{medians_ms([*CODEAGENT, '--help'], repeats=7)[0]:.0f} ms")


def large_file():
    write_large("large.csv")
    commands = [*CODEAGENT, "ask", "Mean price by city?", "large.csv"], with_pandas("large.csv")
    ours, pandas = (ms / 1000 for ms in medians_ms(*commands, repeats=3))
    compare(f"`ask`, {LARGE_MB} MB CSV", "s", ours, {"pandas": pandas})
    ours, pandas = (run(command, watch_memory=True)[1] for command in commands)
    compare(f"`ask`, {LARGE_MB} MB CSV, peak memory of all processes", "MB", ours, {"pandas": pandas})


def main():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    for measure, code in ((small_file, ANALYSIS), (large_file, QUERY)):
        with tempfile.TemporaryDirectory() as folder, ModelServer(f"```python\n{code}\n```") as server, chdir(folder):
            os.environ.update(server.env)
            measure()


if __name__ == "__main__":
    main()
