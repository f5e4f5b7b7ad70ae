"""Whether a run is the same as an earlier one: fingerprints of what determines a result.

They are equal in every process for values that were built alike, and are stored, so their bytes must not change.
Pickle only walks the values here: nothing is kept or loaded.
"""

from __future__ import annotations

import hashlib
import pickle
import sqlite3
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from codeagent.core.model import Model
from codeagent.core.records import field_values, is_record
from codeagent.models.registry import model_identity
from codeagent.tools import Tool
from codeagent.typed import OutputType

FunctionParts = Callable[[FunctionType | MethodType], Any]

served_agent: ContextVar[object] = ContextVar("served_agent", default=None)
served_path: ContextVar[str] = ContextVar("served_path", default="")  # Where the router of this request is mounted.
# Tells a server's callers apart where their scope and thread do not. A client may choose it, so it unlocks nothing.
served_visit: ContextVar[str | None] = ContextVar("served_visit", default=None)
_settings_by_agent: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def fingerprint(
    value: Any, function_parts: FunctionParts = lambda function: function.__qualname__, *, reads_paths: bool = True
) -> bytes:
    """`function_parts` gives what stands for a function. With `reads_paths`, a path stands for its files' state."""
    hasher = hashlib.blake2b(digest_size=16)
    walker = _Walker(SimpleNamespace(write=hasher.update), protocol=5)
    walker.fast = True  # With pickle's memo, the bytes would depend on which equal values are the same object.
    walker.function_parts, walker.reads_paths = function_parts, reads_paths
    walker.dump(value)
    return hasher.digest()


class _Walker(pickle.Pickler):
    function_parts: FunctionParts
    reads_paths: bool

    def persistent_id(self, value: Any) -> Any:
        """What stands for a value whose pickle would say too much or too little."""
        match value:
            case str() | int() | float() | None:
                return None
            case set() | frozenset():
                return sorted(map(self._fingerprint, value))
            case Path() if self.reads_paths:
                return [str(value), *map(_file_state, [value, *sorted(value.rglob("*"))])]
            case Model():
                return model_identity(value)
            case Tool():
                return [value.name, value.description, self._fingerprint(value.function)]
            case FunctionType() | MethodType():
                return self._fingerprint(self.function_parts(value))
            case CodeType():
                return [value.co_name, value.co_code, value.co_consts, value.co_names]
            case OutputType():
                return [value.annotation, value.describe()]
            case type():
                return value.__qualname__
            case ModuleType():
                return value.__name__
        is_agent = hasattr(type(value), "deciding_settings")
        return [type(value), self._fingerprint(value.deciding_settings())] if is_agent else None

    def _fingerprint(self, value: Any) -> bytes:
        return fingerprint(value, self.function_parts, reads_paths=self.reads_paths)


def _file_state(path: Path) -> tuple[str, int, int] | None:
    return (path.name, path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def agent_marks(agent: Any, *, is_served: bool = False) -> dict[str, str]:
    """What tells an agent that has only its class's name from others of that class. One mark in common is a match.

    The `settings` hold wherever it runs, and the `path` at which it is served holds when a deploy changes those.
    """
    if agent.name != type(agent).__name__:
        return {}
    if agent not in _settings_by_agent:
        settings = agent.deciding_settings().items()
        parts = {
            name: fingerprint_or_outline(value, reads_paths=False, function_parts=_code_of) for name, value in settings
        }
        _settings_by_agent[agent] = fingerprint([parts, sorted(agent.symbols)]).hex()
    marks = {"settings": _settings_by_agent[agent]}
    # A tool of the served agent may run another agent within the same request.
    return marks | {"path": fingerprint(served_path.get()).hex()} if is_served or agent is served_agent.get() else marks


def _code_of(function: FunctionType | MethodType) -> Any:
    """A name will not do, since all lambdas have the same."""
    return getattr(function, "__code__", function.__qualname__)


class BatchIds:
    """Gives each input of a named batch the run id that it gets whenever that batch is run.

    Equal inputs are separate runs, told apart by their order.
    """

    def __init__(self, shared: Mapping[str, Any], context: Any) -> None:
        parts = {label: fingerprint_or_outline(value, reads_paths=True) for label, value in shared.items()}
        self._shared = fingerprint([parts, *_context_parts(context)])
        # A nameless database moves to a temporary file as it grows, which keeps memory flat.
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("CREATE TABLE seen (input BLOB PRIMARY KEY, times INTEGER) WITHOUT ROWID")
        weakref.finalize(self, self._seen.close)

    def __call__(self, input: Any) -> str:
        key = fingerprint(input)
        self._seen.execute("INSERT INTO seen VALUES (?, 1) ON CONFLICT (input) DO UPDATE SET times = times + 1", [key])
        (times,) = self._seen.execute("SELECT times FROM seen WHERE input = ?", [key]).fetchone()
        return fingerprint((self._shared, key, times)).hex()


def _context_parts(context: Any, depth: int = 4) -> list[Any]:
    """Beside a connection, a context may hold a tenant's UUID or account, which must count.

    A path in a context is often a place where tools write, so its files do not count.
    """
    with suppress(Exception):
        return [fingerprint(context, reads_paths=False)]
    members = field_values(context) if is_record(context) else getattr(context, "__dict__", context)
    members = dict(enumerate(members)) if isinstance(members, list | tuple) else members
    outlined = context if isinstance(context, dict) else getattr(context, "__dict__", {})
    parts: list[Any] = [fingerprint_or_outline(context, reads_paths=False)]
    for key, each in members.items() if depth and isinstance(members, Mapping) else ():
        if each is None or (key in outlined and isinstance(each, str | int)):  # The outline has those.
            continue
        try:
            parts.append((str(key), fingerprint(each, reads_paths=False)))
        except Exception:
            if is_record(each) or isinstance(each, dict | list | tuple):
                parts.append((str(key), _context_parts(each, depth - 1)))
    return parts


def fingerprint_or_outline(value: Any, **options: Any) -> bytes:
    """A value that cannot be walked, such as a connection, counts by its type and its plain members."""
    try:
        return fingerprint(value, **options)
    except Exception:
        members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        plain = [(str(key), each) for key, each in members.items() if isinstance(each, str | int)]
        return fingerprint([type(value), plain])
