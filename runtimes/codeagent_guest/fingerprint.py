"""Short hashes of the code's variables and files, to tell whether running it again gave the same state.

A value is pickled into a hasher, and the pickle is never kept or loaded. Whatever pickling would refuse, spell
differently from run to run, or leave to the code's own methods is first replaced by its parts.
"""

from __future__ import annotations

import copyreg
import hashlib
import pickle
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, GeneratorType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from codeagent_guest.artifacts import SCRATCH
from codeagent_guest.queries import sql_name
from codeagent_guest.symbols import HostIterator

FILES = "(files)"
DUCKDB = "(duckdb)"

_PLAIN = frozenset({type(None), bool, int, float, bytes, bytearray, tuple, list, dict, pickle.PickleBuffer})
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, str, bytes, int, float)
_PICKLING_HOOKS = frozenset(
    {"__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__getattribute__"}
    | {"__getattr__", "__iter__", "items"}
)
# The state of these libraries' objects holds memory addresses, or changes when a figure is drawn.
_DRAWING = ("matplotlib", "mpl_toolkits", "seaborn")
_CLASS_CACHES = ("__slotnames__", "_abc_impl", "__doc__", "__firstlineno__")
_ITEMS_AT_ONCE = 2**16


class _OutOfTime(BaseException):
    pass


def fingerprint(
    variables: dict[str, Any], files: Iterable[tuple[str, Iterable[bytes]]], places: list[str], seconds: float
) -> dict[str, str]:
    """`places` are paths that differ between sandboxes. What is not reached within `seconds` counts by its type."""
    deadline = time.monotonic() + seconds
    with warnings.catch_warnings(action="ignore"):
        found = {FILES: digest} if (digest := _hash_files(files, deadline)) else {}
        with suppress(Exception):  # `duckdb.sql` keeps its tables in a connection that is in no variable.
            if "duckdb" in sys.modules and (tables := _duckdb_tables(sys.modules["duckdb"].default_connection())):
                found[DUCKDB] = _hash(tables, places, deadline)
        names = [name for name, value in variables.items() if _is_variable(name, value)]
        for index, name in enumerate(names):
            # No value may use more than half of the time that is left, so that one huge value spoils no other.
            now = time.monotonic()
            found[name] = _hash(variables[name], places, deadline if index == len(names) - 1 else (now + deadline) / 2)
    return found


def _is_variable(name: Any, value: Any) -> bool:
    is_ordinary = type(name) is str and name.isidentifier() and not (name.startswith("__") and name.endswith("__"))
    return is_ordinary and not issubclass(type(value), ModuleType)


def _hash_files(files: Iterable[tuple[str, Iterable[bytes]]], deadline: float) -> str | None:
    hasher, is_empty = _Hasher(deadline), True
    with suppress(OSError, _OutOfTime):
        for name, chunks in files:
            if {SCRATCH, "__pycache__"}.isdisjoint(name.split("/")):
                is_empty = False
                hasher.write(ascii((name, hasher.size)).encode())
                with suppress(OSError):
                    for chunk in chunks:
                        hasher.write(chunk)
    return None if is_empty else hasher.digest()


def _hash(value: Any, places: list[str], deadline: float) -> str:
    # Without pickle's memo, equal values hash alike whichever objects they share. Only a cycle needs it.
    for has_memo in (False, True):
        try:
            return _Walker(places, deadline, has_memo).digest(value)
        except _OutOfTime:
            break
        except BaseException:
            continue
    return hashlib.sha256(_name(type(value)).encode("utf-8", "replace")).hexdigest()[:16]


class _Hasher:
    def __init__(self, deadline: float) -> None:
        self._state = hashlib.sha256()
        self._deadline = deadline
        self.size = 0

    def write(self, data: Any) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTime
        self._state.update(view := data.raw() if type(data) is pickle.PickleBuffer else memoryview(data))
        self.size += view.nbytes

    def digest(self) -> str:
        return self._state.hexdigest()[:16]


class _Walker:
    def __init__(self, places: list[str], deadline: float, has_memo: bool) -> None:
        self._places = places
        self._deadline = deadline
        self._has_memo = has_memo
        self._seen: dict[int, tuple[int, Any]] = {}
        self._array: Any = getattr(sys.modules.get("numpy"), "ndarray", None)

    def digest(self, value: Any) -> str:
        hasher = _Hasher(self._deadline)
        pickler = _Pickler(hasher, protocol=5, buffer_callback=hasher.write)
        pickler.stand_in, pickler.places, pickler.fast = self._stand_in, self._places, not self._has_memo
        pickler.dump(value)
        return hasher.digest()

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if kind in (set, frozenset):  # Their order can depend on addresses.
            return kind.__name__, self._sorted(value)
        if kind is self._array:
            return self._array_parts(value)
        if kind is CodeType:
            return value.co_code, value.co_consts, value.co_names
        if issubclass(kind, ModuleType | PurePath) and not _is_own(kind):
            return _name(kind), str(value) if issubclass(kind, PurePath) else vars(value).get("__name__")
        if (kind is FunctionType or issubclass(kind, type)) and not _is_own(value):
            return (_name(value),)
        if self._has_memo or kind is FunctionType or issubclass(kind, type) or _is_own(kind):
            if id(value) in self._seen:
                return "seen", self._seen[id(value)][0]
            self._seen[id(value)] = len(self._seen), value
        try:
            return self._parts(value, kind)
        except (RecursionError, MemoryError):
            raise
        except Exception:
            return (_name(kind),)

    def _parts(self, value: Any, kind: type) -> tuple[Any, ...]:
        if kind is FunctionType:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, value.__defaults__, value.__kwdefaults__, cells, vars(value)
        if issubclass(kind, type):
            return _name(value), value.__bases__, {k: v for k, v in vars(value).items() if k not in _CLASS_CACHES}
        if kind is HostIterator:  # Its key is drawn at random.
            return (repr(value),)
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind is GeneratorType:
            frame = value.gi_frame
            return value.gi_code, frame and (frame.f_lasti, dict(frame.f_locals))
        if kind in (MappingProxyType, type({}.keys()), type({}.values()), type({}.items())):
            return kind.__name__, list(value.items() if kind is MappingProxyType else value)
        if kind is memoryview:
            return (pickle.PickleBuffer(value) if value.contiguous else value.tobytes(),)
        if _is_own(kind):
            hooks = (name for base in kind.__mro__ if _is_own(base) for name in vars(base))
            inherited = _reduced(value) if _PICKLING_HOOKS.isdisjoint(hooks) else _contents(value, kind)
            return kind, inherited, _attributes(value, kind)
        if _name(kind).partition(".")[0] in _DRAWING:
            return _name(kind), _plotted(value)
        if _name(kind) == "sqlite3.Connection":
            return _name(kind), _sqlite_pages(value)
        if kind.__name__ == "DuckDBPyConnection":
            return _name(kind), _duckdb_tables(value)
        try:
            return _reduced(value)
        except (TypeError, pickle.PicklingError):
            return _name(kind), _attributes(value, kind)

    def _sorted(self, members: Any) -> list[Any]:
        if {type(member) for member in members} in ({str}, {int}):
            return sorted(members)
        seen, digests = self._seen, []
        for member in members:  # What one member has seen must not show in the next one's hash.
            self._seen = seen.copy()
            digests.append(self.digest(member))
        self._seen = seen
        return sorted(digests)

    def _array_parts(self, array: Any) -> tuple[Any, ...]:
        """A large array is hashed in pieces, where pickling would copy all of one that is not contiguous."""
        if array.dtype.names:  # The padding between fields holds chance bytes.
            return array.shape, [(name, array[name]) for name in array.dtype.names]
        numpy, hasher = sys.modules["numpy"], _Hasher(self._deadline)
        flags = ["external_loop", "buffered", "zerosize_ok", "refs_ok"]
        order = "F" if array.flags.f_contiguous else "C"
        for piece in numpy.nditer(array, flags, order=order, buffersize=_ITEMS_AT_ONCE):
            is_raw = not array.dtype.hasobject
            hasher.write(numpy.ascontiguousarray(piece).view("u1") if is_raw else self.digest(piece.tolist()).encode())
        return str(array.dtype), array.shape, order, hasher.digest()


class _Pickler(pickle.Pickler):
    stand_in: Callable[[Any], Any]
    places: list[str]

    def persistent_id(self, value: Any) -> Any:
        if (kind := type(value)) is not str:
            return None if kind in _PLAIN else self.stand_in(value)
        if len(value) > 8:  # A shorter text cannot hold a path that differs between sandboxes.
            for index, place in enumerate(self.places):
                if place in value:
                    return index, value.split(place)
        return None


def _plotted(value: Any) -> list[Any]:
    """The data and texts in the figure that this object belongs to. Drawing does not change them."""
    return [
        (
            [line.get_xydata() for line in axes.lines],
            [_outline(patch) for patch in axes.patches if not type(patch).__name__.startswith("Fancy")],
            [(each.get_array(), [path.vertices for path in each.get_paths()]) for each in axes.collections],
            [each.get_offsets() for each in axes.collections],
            [image.get_array() for image in axes.images],
            [axes.get_title(), axes.get_xlabel(), axes.get_ylabel(), *(text.get_text() for text in axes.texts)],
        )
        for axes in value.figure.axes
    ]


def _outline(patch: Any) -> Any:
    return patch.get_patch_transform().transform(patch.get_path().vertices)


def _sqlite_pages(connection: Any) -> list[bytes]:
    """The pages of the databases in memory. A database in the working folder counts among the files."""
    cursor = connection.cursor()
    cursor.row_factory = None
    names = [name for _, name, file in cursor.execute("PRAGMA database_list").fetchall() if not file]
    used = [name for name in names if cursor.execute(f"PRAGMA {sql_name(name)}.page_count").fetchall()[0][0]]
    return [connection.serialize(name=name) for name in used]


def _duckdb_tables(connection: Any) -> list[Any]:
    """A hash of each table in memory. A new cursor leaves intact a result that the code has yet to fetch."""
    listing = (
        "SELECT database_name, schema_name, table_name FROM duckdb_tables() "
        "JOIN duckdb_databases() USING (database_name) WHERE path IS NULL ORDER BY ALL"
    )
    with connection.cursor() as cursor:
        tables = [".".join(map(sql_name, parts)) for parts in cursor.execute(listing).fetchall()]
        return [(name, cursor.execute(f"SELECT sum(hash(_row)) FROM {name} _row").fetchall()) for name in tables]


def _is_own(definition: Any) -> bool:
    """Whether the code defined this class or function."""
    return _name(definition).startswith("__main__.")


def _name(definition: Any) -> str:
    read = type.__getattribute__ if issubclass(type(definition), type) else getattr
    return f"{read(definition, '__module__')}.{read(definition, '__qualname__')}"


def _reduced(value: Any) -> tuple[Any, ...]:
    reducer = copyreg.dispatch_table.get(type(value))
    parts = reducer(value) if reducer else value.__reduce_ex__(5)
    if isinstance(parts, str):
        return _name(type(value)), parts
    return (*parts[:3], *(list(items) if isinstance(items, Iterator) else None for items in parts[3:5]))


def _contents(value: Any, kind: type) -> Any:
    """What an instance of a subclass of a built-in type holds, read by the built-in's own methods."""
    base: Any = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    if base is dict:
        return list(dict.items(value))
    if base in (str, bytes, int, float):
        return base.__getnewargs__(value)
    return base and (set if base in (set, frozenset) else list)(base.__iter__(value))


def _attributes(value: Any, kind: type) -> list[Any]:
    found = []
    with suppress(AttributeError):
        found.append(object.__getattribute__(value, "__dict__"))
    for slot in (slot for base in kind.__mro__ if _is_own(base) for slot in vars(base).values()):
        if type(slot) is MemberDescriptorType:
            with suppress(AttributeError):
                found.append((slot.__name__, slot.__get__(value)))
    return found
