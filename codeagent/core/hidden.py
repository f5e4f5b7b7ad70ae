"""The fields that no sandbox and no model may see: those with `exclude=True` or `repr=False`, and secrets."""

import copy
import dataclasses
import operator
import reprlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping, MappingView
from contextlib import aclosing, closing, nullcontext
from functools import lru_cache, partial
from itertools import starmap
from types import NoneType, SimpleNamespace
from typing import Any, get_args, get_origin

from codeagent.core.annotations import alternatives, part_types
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
        elif name in (marked := _fields_with_marks(kind)) and _without_keys(value, marked[name], False) is not value:
            hidden |= {name}  # Nothing on a dict shows its marks, so the record withholds all of it.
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


def without_hidden_keys(value: Any, annotation: Any) -> Any:
    """A copy without the keys that its TypedDicts hide, or the value itself. Only the annotation tells those dicts."""
    if type(value) in _PLAIN:
        return value
    kind = type(value) if is_record(value) and not get_args(annotation) else annotation
    return _without_keys(value, kind, True) if _has_marks(kind) else value


def _without_keys(value: Any, annotation: Any, enters_records: bool) -> Any:
    def part(key: Any, item: Any) -> Any:
        for kind in () if type(item) in _PLAIN else part_types(annotation, value, key):
            item = _without_keys(item, kind, enters_records)
        return item

    if isinstance(value, Iterator | AsyncIterator) and enters_records:
        return (_each if isinstance(value, Iterator) else _each_async)(value, partial(part, 0))
    if is_record(value) and enters_records:
        changed = {name: new for name, old in field_values(value).items() if (new := part(name, old)) is not old}
        value = copy.copy(value) if changed else value
        for name, new in changed.items():
            object.__setattr__(value, name, new)
    elif isinstance(value, Mapping):
        kinds = [kind for each in alternatives(annotation) if _is_typed_dict(kind := get_origin(each) or each)]
        hidden = {key for kind in kinds for key in _hidden_keys(kind, value)}
        kept = {key: part(key, item) for key, item in value.items() if key not in hidden}
        return value if len(kept) == len(value) and all(kept[key] is value[key] for key in kept) else kept
    elif isinstance(value, list | tuple | deque | MappingView):
        items = list(starmap(part, enumerate(value)))  # type: ignore[arg-type]
        if any(map(operator.is_not, items, value)):  # type: ignore[arg-type]
            return getattr(value, "_make", tuple if isinstance(value, tuple) else list)(items)
    return value


def _each(items: Any, change: Callable[[Any], Any]) -> Iterator[Any]:
    with closing(items) if hasattr(items, "close") else nullcontext():
        yield from map(change, items)


async def _each_async(items: Any, change: Callable[[Any], Any]) -> AsyncIterator[Any]:
    async with aclosing(items) if hasattr(items, "aclose") else nullcontext():
        async for item in items:
            yield change(item)


def _is_typed_dict(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__total__")


def _hidden_keys(kind: Any, value: Mapping[Any, Any]) -> set[str]:
    hidden, conditions = _declared(kind)
    return {*hidden, *(name for name, hides in conditions.items() if name in value and hides(value[name]))}


def _has_marks(annotation: Any) -> bool:
    """Whether a TypedDict that hides a key lies anywhere within."""
    seen, waiting = {}, [annotation]
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen[id(each)] = each  # Holding it keeps its id taken.
            for member in alternatives(each):
                if _is_typed_dict(kind := get_origin(member) or member) and any(_declared(kind)):
                    return True
                waiting += [*get_args(member), *field_types(kind).values()]
    return False


@lru_cache(maxsize=512)
def _fields_with_marks(kind: Any) -> dict[str, Any]:
    return {name: each for name, each in field_types(kind).items() if _has_marks(each)}


def hides_something(value: Any) -> bool:
    """Whether the value is or contains a record with a hidden field."""
    return any(map(hidden_fields, visible_parts(value)))


def visible_parts(value: Any) -> Iterator[Any]:
    """The value and all within it, except for text, numbers and what lies in hidden fields."""
    seen, waiting = {}, [value]
    while waiting:
        if type(part := waiting.pop()) in _PLAIN or id(part) in seen:
            continue
        seen[id(part)] = part  # Holding it keeps its id taken.
        yield part
        waiting.extend(visible_values(part).values() if _has_fields(part) else _members(part))


def safe_repr(value: Any) -> str:
    """The usual repr, unless that could show a hidden field."""
    return SafeRepr().repr(value) if hides_something(value) else repr(value)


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
    hidden = set[str]()
    if _is_typed_dict(kind):
        settings += [(name, note) for name, each in field_types(kind).items() for note in _notes_on(each)]
        hidden = {name for name, each in field_types(kind).items() if _names_secret(each)}
    hidden |= {name for name, each in settings if _asks_to_hide(each)}
    conditions = {name: each.exclude_if for name, each in settings if getattr(each, "exclude_if", None)}
    return frozenset(hidden.union(getattr(kind, "_withheld", ()))), conditions


def _notes_on(annotation: Any) -> list[Any]:
    """The notes of `Annotated`, which `NotRequired` and the like may lie around."""
    is_qualified = getattr(get_origin(annotation), "_name", None) in ("Required", "NotRequired", "ReadOnly")
    return _notes_on(get_args(annotation)[0]) if is_qualified else list(getattr(annotation, "__metadata__", ()))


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
