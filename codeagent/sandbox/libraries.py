"""The libraries that sandboxed code can import, and which of them a piece of work needs preloaded."""

import os
import re
import site
import sys
from collections.abc import Collection, Iterable
from functools import cache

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
}

GUEST_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # So that rerunning code iterates its sets in the same order.
    "LANG": "C.UTF-8",
    "MALLOC_ARENA_MAX": "1",  # Each further arena would reserve 64 MB of the memory limit.
    # Each of these libraries would otherwise start threads, or reserve address space by the gigabyte.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "JOBLIB_MULTIPROCESSING": "0",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MPLBACKEND": "Agg",
}

_METADATA = re.compile(r"(\w+)-([\w.+!]{1,40})(?:-py[\d.]+)?\.(?:dist|egg)-info")
_IMPORT = re.compile(r"\b(?:import|from)[ \t]+(\w[\w \t,.]*)")
_PRELOADED_FOR = {
    "tables": {"pandas", "numpy", "pyarrow", "matplotlib", "seaborn", "scipy", "sklearn", "statsmodels"},
    "plots": {"matplotlib", "seaborn"},
    "stats": {"scipy", "sklearn", "statsmodels", "seaborn"},
}
_TABLE_TAG = re.compile(rb'\{"\$":\["(?:np|pd)\.')


def preloads_for(code: str, symbols: bytes) -> tuple[str, ...]:
    """The groups of libraries to preload. A wrong guess costs only time: the code can still import the rest."""
    imported = {name for names in _IMPORT.findall(code) for name in re.findall(r"\w+", names)}
    if _TABLE_TAG.search(symbols):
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
