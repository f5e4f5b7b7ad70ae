"""Digests that are equal in every process for values that were built alike.

Pickle only walks the values here: nothing is kept or loaded.
"""

from __future__ import annotations

import dis
import hashlib
import inspect
import os
import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from codeagent.agents.base import BaseAgent
from codeagent.core.model import Model
from codeagent.models.providers import PROVIDERS
from codeagent.tools import Tool
from codeagent.typed import OutputType

# These decide whether a run succeeds, or who hears of it, but not what a successful one gives.
_NOT_SETTINGS = {"limits", "store", "runtime", "approver", "approve", "on_event", "tracing"}
_COORDINATION = {"_thread", "threading", "_queue", "queue", "asyncio.locks", "asyncio.queues", "_contextvars"}


def digest(
    value: Any,
    of_function: Callable[[Any], Any] | None = None,
    *,
    paths_are_data: bool = True,
    skipped: Collection[str] = (),
) -> bytes:
    """`of_function` gives what stands for each function in the value. Objects of `skipped` modules count by type."""
    hasher = hashlib.blake2b(digest_size=16)
    walker = _Walker(SimpleNamespace(write=hasher.update), protocol=5)
    walker.fast = True  # Or else the bytes would depend on which equal values are the same object.
    walker.of_function, walker.paths_are_data = of_function or Behaviour(is_vouched=False), paths_are_data
    walker.skipped = skipped
    walker.dump(value)
    return hasher.digest()


def outline(value: Any) -> bytes:
    """For a value that cannot be compared: its type and its plain members, such as the name of a tenant."""
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return digest([type(value), [(str(key), each) for key, each in members.items() if isinstance(each, str | int)]])


def settings_of(agent: BaseAgent[Any, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in sorted(vars(agent).items())
        if name not in _NOT_SETTINGS and not isinstance(getattr(type(agent), name, None), cached_property)
    }


class _Walker(pickle.Pickler):
    of_function: Callable[[Any], Any]
    paths_are_data: bool
    skipped: Collection[str]

    def persistent_id(self, value: Any) -> Any:
        """What stands for a value whose pickle would say too much or too little."""
        match value:
            case str() | int() | float() | None:
                return None
            case set() | frozenset():
                return sorted(digest(each, paths_are_data=self.paths_are_data) for each in value)
            case Path() if self.paths_are_data:
                return [str(value), *map(_file_state, [value, *sorted(value.rglob("*"))])]
            case Model():
                return [value.id, repr(getattr(value, "settings", None)), _server_of(value)]
            case Tool():
                return [value.name, value.description, self.of_function(value.function)]
            case FunctionType() | MethodType():
                return self.of_function(value)
            case CodeType():
                return [value.co_name, value.co_code, value.co_consts, value.co_names]
            case OutputType():
                return [value.annotation, value.describe()]
            case BaseAgent():
                return [type(value), digest(settings_of(value), self.of_function)]
            case type():
                return value.__qualname__
            case ModuleType():
                return value.__name__
        return type(value).__qualname__ if type(value).__module__ in self.skipped else None


class Behaviour:
    """Digests a function's code and what it holds: its object, arguments, defaults, closure and globals.

    A held value that cannot be compared raises, unless `is_vouched`. A global one counts as the outside world.
    """

    def __init__(self, *, is_vouched: bool) -> None:
        self._is_vouched = is_vouched
        self._seen: dict[int, tuple[int, Any]] = {}  # By id(); holding the value keeps its id taken.

    def __call__(self, function: Any) -> bytes:
        if isinstance(function, partial):
            held = [*function.args, *function.keywords, *function.keywords.values()]
            return digest([self(function.func), *map(self._held, held)])
        if isinstance(function, MethodType):
            return digest([self(function.__func__), self._held(function.__self__)])
        if isinstance(function, FunctionType):
            return self._once(function, self._of_code)
        if hasattr(function, "__wrapped__"):
            return self(function.__wrapped__)
        call = inspect.getattr_static(type(function), "__call__", None)
        return digest([self(call) if isinstance(call, FunctionType) else None, self._held(function)])

    def _of_code(self, function: FunctionType) -> bytes:
        held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Its variable is not assigned yet.
                held.append(cell.cell_contents)
        named = [function.__globals__.get(name) for name in _global_names(function.__code__)]
        own = [each for each in named if not inspect.isroutine(each) or each.__module__ == function.__module__]
        return digest([function.__code__, *map(self._held, held), *(self._held(each, is_global=True) for each in own)])

    def _held(self, value: Any, *, is_global: bool = False) -> bytes:
        if isinstance(value, str | int | float | None | FunctionType):
            return digest(value, self)
        try:
            # A path that a tool holds is a place where it may write, and not data that was given.
            return self._once(value, partial(digest, of_function=self, paths_are_data=False, skipped=_COORDINATION))
        except Exception:
            if self._is_vouched or is_global:
                return outline(value)
            raise

    def _once(self, value: Any, work: Callable[[Any], bytes]) -> bytes:
        """A function may refer to itself, and an object to its own methods."""
        if id(value) in self._seen:
            return digest(("again", self._seen[id(value)][0]))
        self._seen[id(value)] = len(self._seen), value
        return work(value)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)


def _server_of(model: Model) -> str | None:
    """One name may mean different models on two servers."""
    variable = getattr(PROVIDERS.get(model.provider), "url_variable", None)
    return getattr(getattr(model, "settings", None), "base_url", None) or os.environ.get(variable or "")


def _file_state(path: Path) -> tuple[str, int, int] | None:
    return (path.name, path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
