"""What a template imports and exercises once, so that no fork has to. Only made-up data passes through here."""

import importlib
import io
import sys
from contextlib import suppress

from codeagent_guest.executor import Dialect
from codeagent_guest.link import Link
from codeagent_guest.session import Session
from codeagent_guest.wire.encode import encode
from codeagent_guest.wire.frames import Kind, frame

# Each of these would otherwise start threads or reserve address space by the gigabyte.
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "JOBLIB_MULTIPROCESSING": "0",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MPLBACKEND": "Agg",
}

_COMMON = ("bisect", "copy", "csv", "hashlib", "heapq", "statistics", "string", "textwrap", "_strptime")

_EXERCISES = {
    "tables": """
import numpy as np, numpy.random, pandas as pd
from codeagent_guest.symbols import read_value
from codeagent_guest.wire.encode import encode
pd.set_option("display.max_columns", 40, "display.width", 200)
table = pd.DataFrame({"k": list("abab"), "n": [1, 2, 3, 4], "x": [0.5, None, 1.5, 2.0]})
table["t"] = pd.to_datetime(["2020-01-01"] * 4)
for _ in range(10):
    table = read_value(encode(table))
    encode([table.groupby("k")["x"].mean(), table.groupby("k").n.sum().to_dict(), table.k.value_counts()])
repr(table.describe()), repr(table[table.n > 1].sort_values("x").merge(table, on="k")), table.k.str.upper()
table.to_csv()
""",
    "plots": """
import io, matplotlib.pyplot as plt
plt.plot([1, 2])
plt.savefig(io.BytesIO(), format="png")
plt.close("all")
""",
    "stats": "import scipy.stats",
}


def warm(groups: list[str]) -> None:
    for name in _COMMON:
        importlib.import_module(name)
    for group in groups:
        with suppress(Exception):  # Code that needs a missing or broken library gets the error itself.
            exec(_EXERCISES[group], {})


def _conversation(code: str) -> bytes:
    messages = {
        Kind.OPEN: {"paths": [], "seed": None, "result_bytes": 10_000, "functions": ["f"]},
        Kind.SYMBOLS: {"a": [1]},
        Kind.RUN: [code, "result", False],
    }
    return b"".join(piece for kind, value in messages.items() for piece in frame(kind, encode(value)))


_PLAIN_REHEARSAL = _conversation("result = a[0] + 1\nprint(result)\nresult")
_TABLE_REHEARSAL = _conversation(
    "import pandas as pd\npd.DataFrame({'k': ['a', 'b'], 'n': [1, 2]}).groupby('k')['n'].sum().to_dict()"
)


def rehearse(dialect: Dialect) -> None:
    """Serve a made-up session. In a fork, that takes the page faults which the real one would have to wait for."""
    conversation = _TABLE_REHEARSAL if "pandas" in sys.modules else _PLAIN_REHEARSAL
    Session(Link(io.BytesIO(conversation), io.BytesIO()), dialect).serve(lambda _: None)
