"""What a template imports and exercises once, so that no fork has to. Only made-up data passes through here."""

import importlib
import io
import os
import sys
import traceback
from contextlib import suppress

from codeagent_guest.executor import PythonDialect
from codeagent_guest.link import Link
from codeagent_guest.session import GuestSession
from codeagent_guest.wire.encode import encode
from codeagent_guest.wire.frames import FrameKind, frame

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
    "javascript": "import codeagent_guest.languages.javascript",
    "sql": "import codeagent_guest.languages.sql",
}


def warm(groups: list[str]) -> None:
    for name in _COMMON:
        importlib.import_module(name)
    traceback.format_exception(ValueError())  # From Python 3.15 this imports, which fails in a worker at its limits.
    for group in groups:
        with suppress(Exception):  # Code that needs a missing or broken library gets the error itself.
            exec(_EXERCISES[group], {})
    if sys.platform == "linux" and os.stat("/proc/self/task").st_nlink > 3:
        # OpenBLAS starts threads as it loads. It ends them at any fork, and starts them again when it needs them.
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)


def _host_frames(code: str) -> bytes:
    messages = {
        FrameKind.OPEN: {"paths": [], "seed": None, "result_bytes": 10_000, "functions": ["f"]},
        FrameKind.SYMBOLS: {"a": [1]},
        FrameKind.RUN: [code, "result", False],
    }
    return b"".join(piece for kind, value in messages.items() for piece in frame(kind, encode(value)))


_PLAIN_REHEARSAL = _host_frames("result = a[0] + 1\nprint(result)\nresult")
_TABLE_REHEARSAL = _host_frames(
    "import pandas as pd\npd.DataFrame({'k': ['a', 'b'], 'n': [1, 2]}).groupby('k')['n'].sum().to_dict()"
)


def rehearse(dialect: PythonDialect) -> None:
    """Serve a made-up session. In an idle fork, this copies the memory pages that the real one will write to."""
    frames = _TABLE_REHEARSAL if "pandas" in sys.modules else _PLAIN_REHEARSAL
    GuestSession(Link(io.BytesIO(frames), io.BytesIO()), dialect).serve(lambda _: None)
