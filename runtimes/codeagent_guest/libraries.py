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
        return
    _finder.actions.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], object]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.actions or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            for action in self.actions[name]:
                action(module)

        spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]


_finder = _Finder()


def seed_generators(seed: int) -> None:
    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed % 2**32))


def reseed_after_fork() -> None:
    """Otherwise every fork would draw its template's numbers from NumPy. `random` reseeds itself."""
    if module := sys.modules.get("numpy.random"):
        module.seed(memoryview(os.urandom(32)).cast("I").tolist())  # Quicker than leaving the entropy to NumPy.
