"""The fields that no sandbox and no model may see: those with `exclude=True` or `repr=False`, and secrets."""

import dataclasses
import reprlib
from collections import deque
from collections.abc import Collection, Iterable, Mapping, MappingView
from functools import lru_cache
from types import NoneType, SimpleNamespace
from typing import Any, get_args, get_origin

from codeagent.core.records import field_types, field_values, is_model_class, is_record

_PLAIN = frozenset({str, int, float, bool, bytes, NoneType})
_COLLECTIONS = (list, tuple, set, frozenset, deque, MappingView)


def is_secret(value: Any) -> bool:
    return hasattr(type(value), "get_secret_value")


def hidden_fields(record: Any) -> Collection[str]:
    """Those declared so, and those that hold a secret. Empty for a value that is no record."""
    if not _has_fields(record):
        return ()
    kind: type = type(record)
    hidden, conditions = _declared(kind)
    for name, value in _values(record).items():
        if name in hidden or (type(value) in _PLAIN and name not in conditions):
            continue
        if _holds_secret(value) or (name in conditions and conditions[name](value)):
            hidden |= {name}
    return hidden


def visible_types(kind: Any) -> dict[str, Any]:
    """As `field_types`, without the fields that the class hides."""
    types = field_types(kind)
    return {name: each for name, each in types.items() if not (name in _declared(kind)[0] or _names_secret(each))}


def visible_values(record: Any) -> dict[str, Any]:
    """The values by field name, a model's computed fields included."""
    hidden = hidden_fields(record)
    computed = [name for name in getattr(type(record), "model_computed_fields", ()) if name not in hidden]
    values = {name: value for name, value in _values(record).items() if name not in hidden}
    return values | {name: getattr(record, name) for name in computed}


def hides_something(value: Any) -> bool:
    """Whether the value is or contains a record with a hidden field."""
    seen, waiting = {}, [value]
    while waiting:
        if type(part := waiting.pop()) in _PLAIN or id(part) in seen:
            continue
        seen[id(part)] = part  # Holding it keeps its id taken.
        if hidden_fields(part):
            return True
        waiting.extend(visible_values(part).values() if _has_fields(part) else _members(part))
    return False


class SafeRepr(reprlib.Repr):
    """A bounded repr that leaves out hidden fields, whatever the class's own repr shows."""

    def repr_instance(self, x: Any, level: int) -> str:
        if not hides_something(x):
            return super().repr_instance(x, level)
        if not (_has_fields(x) and level > 0):
            return f"{type(x).__name__}(...)"
        shown = [f"{name}={self.repr1(value, level - 1)}" for name, value in visible_values(x).items()]
        return f"{type(x).__name__}({', '.join(shown[: self.maxdict] + ['...'] * (len(shown) > self.maxdict))})"


@lru_cache(maxsize=512)
def _declared(kind: Any) -> tuple[frozenset[str], dict[str, Any]]:
    """The fields that a class always hides, and the `exclude_if` function of each that has one."""
    settings = list(getattr(kind, "__pydantic_fields__", {}).items())
    if is_model_class(kind):
        settings += kind.model_computed_fields.items()
    elif dataclasses.is_dataclass(kind):  # pydantic's `Field` may be a default, or a note in `Annotated`.
        types = field_types(kind)
        for field in dataclasses.fields(kind):
            notes = field, field.default, *getattr(types[field.name], "__metadata__", ())
            settings += [(field.name, note) for note in notes]
    hidden = {name for name, each in settings if _asks_to_hide(each)}
    conditions = {name: each.exclude_if for name, each in settings if getattr(each, "exclude_if", None)}
    return frozenset(hidden.union(getattr(kind, "_withheld", ()))), conditions


def _asks_to_hide(field: Any) -> bool:
    is_marked = getattr(field, "repr", True) is False or getattr(field, "exclude", None) is True
    return is_marked or _names_secret(getattr(field, "return_type", None))


def _names_secret(annotation: Any) -> bool:
    return hasattr(get_origin(annotation) or annotation, "get_secret_value") or any(
        map(_names_secret, get_args(annotation))
    )


def _holds_secret(value: Any, depth: int = 20) -> bool:
    """A record within does not count, since it hides its own. The encoder refuses a secret that lies deeper."""
    if is_secret(value):
        return True
    return depth > 0 and any(type(each) not in _PLAIN and _holds_secret(each, depth - 1) for each in _members(value))


def _has_fields(value: Any) -> bool:
    return is_record(value) or type(value) is SimpleNamespace


def _values(record: Any) -> dict[str, Any]:
    return vars(record) if type(record) is SimpleNamespace else field_values(record)


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, _COLLECTIONS):
        return value  # type: ignore[return-value]
    if type(value).__module__.partition(".")[0] not in ("pandas", "numpy"):
        return ()
    if hasattr(value, "columns"):
        return [column for _, column in value.items()]
    return getattr(value, "values", value).ravel() if str(getattr(value, "dtype", "")) == "object" else ()
