"""Which attributes code may read and write.

Most names are harmless on any object, and compile to plain look-ups. The rest work only on the code's own objects.
Ownership is read from the type's real members, since a metaclass could lie about them.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from string import Formatter
from types import (
    BuiltinMethodType,
    FunctionType,
    GenericAlias,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, Generic, Protocol

from RestrictedPython.transformer import INSPECT_ATTRIBUTES

from codeagent_guest.restricted.imports import View
from codeagent_guest.restricted.vetted import Refused, refusal
from codeagent_guest.wire.types import Record

_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_PROTOCOLS = """
    abs aenter aexit aiter anext await bool bytes call ceil class_getitem complex contains delete delitem enter eq exit
    float floor format fspath ge get getitem gt hash index init init_subclass instancecheck int invert iter le len
    length_hint lt missing ne neg new next pos post_init repr reversed round set setitem sizeof str subclasscheck trunc
"""
_DESCRIPTIONS = """
    abstractmethods annotations args base cause class context dataclass_fields dataclass_params doc func
    match_args members mro name notes origin qualname slots suppress_context traceback type_params version
    wrapped
"""
_HARMLESS = frozenset(
    [f"__{form}{name}__" for name in _OPERATORS.split() for form in ("", "r", "i")]
    + [f"__{name}__" for name in (_PROTOCOLS + _DESCRIPTIONS).split()]
    + ["_asdict", "_field_defaults", "_fields", "_make", "_replace"]
    + ["_member_map_", "_member_names_", "_name_", "_value_", "_value2member_map_"]
)
_FORMATTING = frozenset({"format", "format_map"})
_ESCAPE_ROUTES = {
    *INSPECT_ATTRIBUTES,  # Frames and code.
    "obj",  # On an AttributeError, whatever a library was looking at.
    "fget",  # Some of pathlib's are real attrgetters.
    "parser",  # On a Path, a module.
    *(["evaluate"] if sys.version_info >= (3, 14) else []),  # On a ForwardRef, `eval`.
}
_ACCESSORS = frozenset({"__getattribute__", "__setattr__", "__delattr__"})
_ALWAYS_WRITABLE = frozenset({"__cause__", "__context__", "__suppress_context__", "__doc__", "__name__"})
_NEVER_WRITABLE = frozenset({"__class__", "__bases__", "__code__"})
_SHARES_DICT_READER = sys.version_info >= (3, 15)  # Each class then holds a descriptor that reads any object's dict.
_MISSING: Any = object()

ancestors: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
members: Callable[[type], Mapping[str, Any]] = vars(type)["__dict__"].__get__


def is_free_to_read(name: str) -> bool:
    return name in _HARMLESS or not (name.startswith("_") or name in _ESCAPE_ROUTES or name in _FORMATTING)


def is_free_to_write(name: str) -> bool:
    return not name.startswith("_") or name in _ALWAYS_WRITABLE


def read(target: Any, name: str, default: Any = _MISSING, /) -> Any:
    """The code's `getattr`."""
    name = _exact(name)
    try:
        return _vetted(target, name, getattr(target, name))
    except AttributeError:
        if default is _MISSING:
            raise
        return default


def write(target: Any, name: str, value: Any, /) -> None:
    setattr(target, _writable(target, name), value)


def delete(target: Any, name: str, /) -> None:
    delattr(target, _writable(target, name))


class _Guarded:
    """Stands in for an object during one access, so that Python itself keeps the order of evaluation."""

    __slots__ = ("target",)

    def __getattribute__(self, name: str) -> Any:
        return read(_target_of(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        write(_target_of(self), name, value)

    def __delattr__(self, name: str) -> None:
        delete(_target_of(self), name)


_target_of, _set_target = vars(_Guarded)["target"].__get__, vars(_Guarded)["target"].__set__
_wholly_own: set[type] = set()


def guard(target: Any) -> Any:
    _set_target(guarded := _Guarded(), target)
    return guarded


def guard_private(target: Any) -> Any:
    """`guard` for a `_private` name. An object whose classes are all the code's own needs no guard."""
    kind = type(target)
    if type(kind) is type:  # Another metaclass could claim to equal a class in the set.
        if kind in _wholly_own:
            return target
        if kind is not object and all(map(is_own_class, ancestors(kind)[:-1])):
            _wholly_own.add(kind)
    return guard(target)


def _exact(name: str) -> str:
    """The name as a plain str, since a subclass could show the policy one name and Python another."""
    if not issubclass(type(name), str):
        raise TypeError(f"attribute name must be string, not {type(name).__name__!r}")
    return str.__str__(name)


def _vetted(target: Any, name: str, value: Any) -> Any:
    if name in _FORMATTING:
        return _checked_formatter(value)
    if _SHARES_DICT_READER and name == "__dict__" and is_class(target) and is_own(target) and name in members(target):
        return MappingProxyType({**members(target), name: property(lambda owner: read(owner, "__dict__"))})
    if is_free_to_read(name) or owns_attribute(target, name) or (name == "__dict__" and is_own(target)):
        return value
    if type(value) is View:  # An allowed module, such as `dateutil.parser`.
        return value
    if _is_own_function(value) or (name in ("__module__", "__bases__") and type(value) in (str, tuple)):
        return value  # Through `super`, those two can also give the descriptors that would change them.
    if name in _ACCESSORS and type(value) is WrapperDescriptorType:
        return lambda owner, *arguments: _checked_accessor(value.__get__(owner))(*arguments)
    if name in _ACCESSORS and type(value) is MethodWrapperType:
        return _checked_accessor(value)
    if name == "__subclasses__" and is_class(target) and is_own(target):
        return lambda: type.__subclasses__(target)
    raise _attribute_refusal("read", target, name)


def _is_own_function(value: Any) -> bool:
    function = value.__func__ if type(value) is MethodType else value
    return type(function) is FunctionType and is_own(function)


def _writable(target: Any, name: str) -> str:
    name = _exact(name)
    if is_free_to_write(name) or (is_own(target) and name not in _NEVER_WRITABLE):
        return name
    raise _attribute_refusal("changed", target, name)


def _attribute_refusal(verb: str, target: Any, name: str) -> Refused:
    return refusal(
        f"The attribute {name!r} of a {type(target).__name__} cannot be {verb} here: it is internal to Python or to a "
        "library. Use public attributes and methods, attributes that your own classes define, or [name] for a column."
    )


def _checked_accessor(method: Any) -> Callable[..., Any]:
    """For `super().__setattr__(name, value)` and the like."""
    owner = method.__self__
    if method.__name__ == "__getattribute__":
        return lambda name: _vetted(owner, _exact(name), method(_exact(name)))
    return lambda name, *value: method(_writable(owner, name), *value)


def _checked_formatter(method: Any) -> Any:
    """Checks the method found and not its owner, since an alias or a subclass can hand out str's own `format`."""
    if method is str.format or method is str.format_map:
        return lambda text, /, *args, **kwargs: _checked_formatter(method.__get__(text))(*args, **kwargs)
    is_bound = type(method) is BuiltinMethodType and issubclass(type(method.__self__), str)
    if is_bound and (name := guarded_field(str.__str__(method.__self__))):
        raise refusal(f"A format string cannot look up the attribute {name!r} here. Use an f-string.")
    return method


@lru_cache(maxsize=1024)
def guarded_field(template: str) -> str | None:
    """The first attribute that formatting would look up and that is not free to read."""
    try:
        for _, field, spec, _ in Formatter().parse(template):
            for name in re.findall(r"\.([^.[]*)", re.sub(r"\[[^\]]*\]", "[", field or "")):
                if not is_free_to_read(name):
                    return str(name)
            if spec and (name := guarded_field(spec)):
                return name
    except ValueError:  # Formatting stops at the same place, with its own message.
        pass
    return None


def module_of(kind: type) -> str:
    name = members(kind).get("__module__")
    return name if type(name) is str else "builtins"


def is_own_class(kind: type) -> bool:
    return module_of(kind) == "__main__"


def is_class(target: object) -> bool:
    return issubclass(type(target), type)


def is_alias(target: object) -> bool:
    """Whether the object passes look-ups on to another, as `list[int]` does, or is some other part of a type hint."""
    kind = type(target)
    bases: tuple[object, ...] = tuple(base for base in ancestors(kind) if module_of(base) == "typing")
    return issubclass(kind, (GenericAlias, super)) or any(
        base is not Generic and base is not Protocol for base in bases
    )


def is_own(target: Any) -> bool:
    """Whether the code made the object. The host's records count too, as they hold only data."""
    kind = type(target)
    if kind is FunctionType:
        return bool(target.__globals__.get("__name__") == "__main__")
    if is_class(target):
        return is_own_class(target)
    return (is_own_class(kind) or issubclass(kind, (Record, SimpleNamespace))) and not is_alias(target)


def owns_attribute(target: Any, name: str) -> bool:
    """Whether the object is the code's own, and the attribute is not inherited from a class that is not."""
    if type(target) is super:
        target = target.__self_class__  # type: ignore[attr-defined]
    if not is_own(target):
        return False
    classes = ancestors(type(target)) + (ancestors(target) if is_class(target) else ())
    return not any(name in members(kind) and not is_own_class(kind) for kind in classes)
