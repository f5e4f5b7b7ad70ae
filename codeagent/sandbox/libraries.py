"""The libraries that sandboxed code can import, their settings, and which of them a piece of work needs preloaded."""

import math
import os
import re
import site
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

_NOTABLE = {
    "pandas": "pandas",
    "numpy": "numpy",
    "scipy": "scipy",
    "matplotlib": "matplotlib",
    "seaborn": "seaborn",
    "scikit_learn": "sklearn",
    "statsmodels": "statsmodels",
    "pyarrow": "pyarrow",
    "pillow": "PIL",
    "polars": "polars",
    "duckdb": "duckdb",
    "lxml": "lxml",
    "plotly": "plotly",
    "altair": "altair",
}

GUEST_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # So that rerunning code iterates its sets in the same order.
    "LANG": "C.UTF-8",
    "MALLOC_ARENA_MAX": "1",  # Each further arena would reserve 64 MB of the memory limit.
    # Each of these libraries would otherwise start threads, or reserve address space by the gigabyte.
    "_RJEM_MALLOC_CONF": "background_thread:false,retain:false,narenas:4",  # polars
    "DUCKDB_JE_MALLOC_CONF": "background_thread:false,retain:false,narenas:4",
    "JOBLIB_MULTIPROCESSING": "0",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "ARROW_IO_THREADS": "2",
    "POLARS_ASYNC_THREAD_COUNT": "2",
    # polars takes a thread for each file that it has open. A cap on those threads themselves would deadlock it.
    "POLARS_MAX_CONCURRENT_SCANS": "2",
    "POLARS_NUM_READERS_PRE_INIT": "2",
    "MPLBACKEND": "Agg",
    # Sandboxes share the cores, so a thread with no work must sleep and not spin.
    "OMP_WAIT_POLICY": "passive",
    "OPENBLAS_THREAD_TIMEOUT": "4",
}

# Between them, the libraries keep up to eight pools. A thread's stack and buffers count as memory.
_THREADS_PER_CORE, _MB_PER_CORE = 8, 256
_CPU_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])

_METADATA = re.compile(r"(\w+)-([\w.+!]{1,40})(?:-py[\d.]+)?\.(?:dist|egg)-info")
_IMPORT = re.compile(r"\b(?:import|from)[ \t]+(\w[\w \t,.]*)")
_PRELOADED_FOR = {
    "tables": {"pandas", "numpy", "pyarrow", "matplotlib", "seaborn", "scipy", "sklearn", "statsmodels"},
    "plots": {"matplotlib", "seaborn"},
    "stats": {"scipy", "sklearn", "statsmodels", "seaborn"},
}
_TABLE_TYPE = re.compile(r"(?<![\w.])(?:(?:pd|pandas|np|numpy)\.|DataFrame\b)")
_TABLE_TAG = re.compile(rb'\{"\$":\["(?:np|pd)\.')


def library_settings(threads: int, memory_mb: int, cores: float | None = None) -> dict[str, str]:
    """Environment variables that let the libraries use the cores, and keep them within the limits."""
    affordable = min(threads // _THREADS_PER_CORE, memory_mb // _MB_PER_CORE)
    count = max(1, min(math.ceil(cores or usable_cores()), affordable))
    for_work = ["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_MAX_THREADS"]
    return {
        **dict.fromkeys([*for_work, "POLARS_MAX_THREADS"], str(count)),
        "POLARS_OVERRIDE_TOTAL_MEMORY_MB": str(max(1, memory_mb // 2)),
        # Without these, DuckDB fails on reading /proc/self/cgroup. Past its share of memory, it spills to disk.
        "SLURM_CPUS_ON_NODE": str(count),
        "SLURM_MEM_PER_NODE": str(max(1, memory_mb // 2)),
    }


def usable_cores() -> float:
    """This process's cores, or its container's share of them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _CPU_QUOTAS:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
            if quota > 0:
                return min(cores, quota / period)
    return cores


def preloads_for(code: str, symbols: bytes, results: str = "") -> tuple[str, ...]:
    """The groups of libraries to preload. A wrong guess costs only time: the code can still import the rest.

    `results` are the return annotations of the host's functions.
    """
    imported = {name for names in _IMPORT.findall(code) for name in re.findall(r"\w+", names)}
    if _TABLE_TAG.search(symbols) or _TABLE_TYPE.search(results):
        imported.add("pandas")
    if "pandas" in imported and re.search(r"\.(plot|hist|boxplot)\b", code):
        imported.add("matplotlib")
    return preloads_of(imported)


def preloads_of(imported: Collection[str]) -> tuple[str, ...]:
    return tuple(group for group, libraries in _PRELOADED_FOR.items() if not libraries.isdisjoint(imported))


def package_folders() -> list[str]:
    """Where installed packages live. The rest of `sys.path` may be the user's project, with its secrets."""
    known = {*site.getsitepackages(), site.getusersitepackages()} - {sys.prefix}
    return [
        os.path.abspath(folder)
        for folder in sys.path
        if (folder in known or os.path.basename(folder) in ("site-packages", "dist-packages")) and os.path.isdir(folder)
    ]


@cache
def installed_libraries() -> dict[str, str]:
    return libraries_among(entry for folder in package_folders() for entry in os.listdir(folder))


def libraries_among(entries: Iterable[str]) -> dict[str, str]:
    """Import name to version, read off the names of the metadata folders, so that nothing is imported."""
    found = [match for entry in entries if (match := _METADATA.fullmatch(entry))]
    versions = {match[1].lower(): match[2] for match in reversed(found)}
    return {module: versions[name] for name, module in _NOTABLE.items() if name in versions}
