"""Run ids that are the same whenever a batch is run again, so that a store can skip what is done.

An id is a digest of what determines the result. Pickle only walks the values here: nothing is kept or loaded.
"""

from __future__ import annotations

import hashlib
import inspect
import pickle
import sqlite3
import weakref
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from codeagent.agents.base import BaseAgent
from codeagent.agents.options import RunOptions
from codeagent.core.errors import ConfigurationError
from codeagent.core.model import Model
from codeagent.tools import Tool
from codeagent.typed import OutputType

# These decide whether a run succeeds, or who hears of it, but not what a successful one gives.
_NOT_SETTINGS = {"limits", "store", "runtime", "approver", "approve", "on_event", "tracing"}


class RunIds:
    """Gives each input its id. Equal inputs are separate runs, told apart by their order."""

    def __init__(self, agent: BaseAgent[Any, Any], options: RunOptions, batch: str | None) -> None:
        run = agent.new_run(options)
        agent.equip(run)
        shared = {
            "kind": type(agent),
            **_settings(agent),
            "instructions": agent.instructions(run),
            "context": options.get("context"),
            **{f"symbol {name!r}": value for name, value in sorted(run.symbols.items())},
        }
        digests = {label: _shared_digest(label, value, batch) for label, value in shared.items()}
        self._shared = digest((batch, options.get("scope"), options.get("thread"), digests))
        # A nameless database moves to a temporary file as it grows, which keeps memory flat.
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("CREATE TABLE seen (input BLOB PRIMARY KEY, times INTEGER) WITHOUT ROWID")
        weakref.finalize(self, self._seen.close)

    def __call__(self, input: Any) -> str:
        key = digest(input)
        self._seen.execute("INSERT INTO seen VALUES (?, 1) ON CONFLICT (input) DO UPDATE SET times = times + 1", [key])
        (times,) = self._seen.execute("SELECT times FROM seen WHERE input = ?", [key]).fetchone()
        return digest((self._shared, key, times)).hex()


def _shared_digest(label: str, value: Any, batch: str | None) -> bytes:
    try:
        # Only tools use the context, so a path in it is a place where they may write, and not data that was given.
        return digest(value, paths_are_data=label != "context")
    except Exception as error:
        if batch is not None:
            return digest(type(value))
        raise ConfigurationError(
            f"With a store, a batch reuses the results of an earlier one that had the same settings, but its {label} "
            f'cannot be compared ({error}). Pass batch="some name": only results made under that name are then reused.'
        ) from None


def digest(value: Any, *, paths_are_data: bool = True) -> bytes:
    """Equal in every process for values that were built alike."""
    hasher = hashlib.blake2b(digest_size=16)
    walker = _Walker(SimpleNamespace(write=hasher.update), protocol=5)
    walker.fast = True  # Or else the bytes would depend on which equal values are the same object.
    walker.paths_are_data = paths_are_data
    walker.dump(value)
    return hasher.digest()


class _Walker(pickle.Pickler):
    paths_are_data: bool

    def persistent_id(self, value: Any) -> Any:
        """What stands for a value whose pickle would say too much or too little."""
        match value:
            case str() | int() | float() | None:
                return None
            case set() | frozenset():
                return sorted(map(digest, value))
            case Path() if self.paths_are_data:
                return [str(value), *map(_file_state, [value, *sorted(value.rglob("*"))])]
            case Model():
                return [value.id, repr(getattr(value, "settings", None))]
            case Tool():
                return [value.name, value.description, _behaviour(value.function)]
            case FunctionType():
                return _behaviour(value)
            case CodeType():
                return [value.co_name, value.co_code, value.co_consts, value.co_names]
            case OutputType():
                return [value.annotation, value.describe()]
            case BaseAgent():
                return [type(value), _settings(value)]
            case type():
                return value.__qualname__
        return None


def _behaviour(function: Any) -> list[Any]:
    """Its code and the plain values it was built with. Connections and logs that it holds are left out."""
    if isinstance(function, partial):
        return [_behaviour(function.func), _plain([*function.args, *function.keywords.values()])]
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(function, FunctionType):
        return [type(function)]
    captured = [*inspect.getclosurevars(function).nonlocals.values(), *(function.__defaults__ or ())]
    return [function.__code__, _plain(captured)]


def _plain(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, str | int | float | BaseAgent)]


def _file_state(path: Path) -> tuple[str, int, int] | None:
    return (path.name, path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def _settings(agent: BaseAgent[Any, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in sorted(vars(agent).items())
        if name not in _NOT_SETTINGS and not isinstance(getattr(type(agent), name, None), cached_property)
    }
