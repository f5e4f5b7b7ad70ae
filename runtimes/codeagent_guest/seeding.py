"""Seeds the global random generators, NumPy's too, whenever it gets imported."""

from __future__ import annotations

import importlib.util
import random
import sys
from importlib.machinery import ModuleSpec
from typing import Any

_NUMPY_RANDOM = "numpy.random"


def seed_generators(seed: int | None) -> None:
    """`None` takes fresh entropy, which a fork needs: it starts with its template's state."""
    random.seed(seed)
    numpy_seed = None if seed is None else seed % 2**32
    if _NUMPY_RANDOM in sys.modules:
        sys.modules[_NUMPY_RANDOM].seed(numpy_seed)
    elif numpy_seed is not None:
        sys.meta_path.insert(0, _SeedOnImport(numpy_seed))


class _SeedOnImport:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _NUMPY_RANDOM or self._finding:
            return None
        self._finding = True
        spec: Any = importlib.util.find_spec(name)
        self._finding = False
        execute = spec.loader.exec_module

        def execute_and_seed(module: Any) -> None:
            execute(module)
            module.seed(self._seed)

        spec.loader.exec_module = execute_and_seed
        return spec  # type: ignore[no-any-return]
