"""Acting on a library only once it has been imported, as in seeding NumPy's random generator."""

from __future__ import annotations

import importlib.util
import os
import random
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the module: now if it is loaded, and else as soon as it is."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self._name = name
        self._action = action
        self._finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        spec: Any = importlib.util.find_spec(name)
        self._finding = False
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            self._action(module)

        spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]


def seed_generators(seed: int) -> None:
    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed % 2**32))


def reseed_after_fork() -> None:
    """Otherwise every fork would draw its template's numbers from NumPy. `random` reseeds itself."""
    if module := sys.modules.get("numpy.random"):
        module.seed(memoryview(os.urandom(32)).cast("I").tolist())  # Quicker than leaving the entropy to NumPy.
