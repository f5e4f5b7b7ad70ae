"""Standard-library functions that look up attributes or run source text on the code's behalf, put under the policy."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import runpy
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from codeagent_guest.restricted.attributes import (
    is_alias,
    is_free_to_read,
    is_own,
    module_of,
    owns_attribute,
    read,
    write,
)
from codeagent_guest.restricted.vetted import refusal

_UNTRUSTED = {*sys.stdlib_module_names, "__main__", "codeagent_guest", "RestrictedPython"}


def substitutes(execute: Callable[..., None]) -> dict[str, Any]:
    """Each substitute by its dotted name. `execute` replaces `exec`, and compiles under the policy."""
    copying = runpy.run_module("copy", {"getattr": _read_for_copying, "setattr": write}, "copy")
    records = _rebound_module(
        dataclasses,
        exec=execute,
        getattr=_read_for_dataclasses,
        setattr=write,
        copy=SimpleNamespace(**copying),
        builtins=SimpleNamespace(object=object),
    )
    _guard_enum()
    return {
        **{f"copy.{name}": copying[name] for name in ("copy", "deepcopy")},
        **{f"dataclasses.{name}": records[name] for name in ("asdict", "astuple", "dataclass", "replace")},
        **{f"contextlib.redirect_{stream}": _redirecting(stream) for stream in ("stdout", "stderr")},
        "functools.cached_property": cached_property,
        "functools.update_wrapper": update_wrapper,
        "functools.wraps": wraps,
        "operator.attrgetter": attrgetter,
        "operator.methodcaller": methodcaller,
    }


def _guard_enum() -> None:
    """enum's properties read an attribute by a name that the code can change, and its reducers return `getattr`."""

    def set_unless_reducer(target: Any, name: str, value: Any) -> None:
        if name != "__reduce_ex__":
            setattr(target, name, value)

    vars(enum)["setattr"] = set_unless_reducer
    enum.property.__get__ = _rebound(enum.property.__get__, vars(enum) | {"getattr": read})  # type: ignore[method-assign]


def _rebound_module(module: ModuleType, **replacements: Any) -> dict[str, Any]:
    """The module's globals with some replaced, and copies of its functions that use them. Classes stay shared."""
    scope = vars(module) | replacements
    for name, value in scope.items():
        if isinstance(value, FunctionType) and value.__globals__ is vars(module):
            scope[name] = _rebound(value, scope)
    for name, value in scope.items():
        # From Python 3.13, a helper class is what calls `exec`.
        methods = vars(value) if isinstance(value, type) else {}
        if any("exec" in each.__code__.co_names for each in methods.values() if isinstance(each, FunctionType)):
            rebound = {key: _rebound(each, scope) for key, each in methods.items() if isinstance(each, FunctionType)}
            scope[name] = type(name, (value,), rebound)
    return scope


def _rebound(function: Any, scope: dict[str, Any]) -> Any:
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _read_for_dataclasses(target: Any, name: str, *default: Any) -> Any:
    # With slots, Python 3.14 looks for this only to let go of the first class.
    if type(name) is str and name == "__annotate__" and default:
        return default[0]
    is_layout = type(name) is str and name in ("__weakrefoffset__", "__dictoffset__")
    return (getattr if is_layout else read)(target, name, *default)


def _read_for_copying(target: Any, name: str, *default: Any) -> Any:
    method: Any = getattr(target, name, *default)
    if not (callable(method) and name.startswith("__reduce")):
        return method
    return lambda *protocol: "itself" if is_alias(target) else _checked_recipe(target, method(*protocol))


def _checked_recipe(original: Any, recipe: Any) -> Any:
    """A recipe for a copy can name any attribute to read or write, and the code gets to see the copied state."""
    if isinstance(recipe, str):
        return recipe
    build, arguments, *rest = recipe
    state, *items = rest or [None]
    fields, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
    if not _is_of_trusted_library(original):
        _check_state(original, slots)
        _check_state(original, None if is_own(original) else fields)

    def build_checked(*arguments: Any) -> Any:
        made = (read if build is getattr else build)(*arguments)
        if state is not None and not is_own(made) and (is_own(original) or type(made) is not type(original)):
            raise refusal("__reduce__ can give state only to an object of your own class. Define __deepcopy__.")
        return made

    return build_checked, arguments, state, *items


def _check_state(original: Any, state: Any) -> None:
    for name in state if type(state) is dict else ():
        if not (type(name) is str and (is_free_to_read(name) or owns_attribute(original, name))):
            raise refusal(
                f"A {type(original).__name__} cannot be copied here, as {name!r} is internal. Make a new one."
            )


def _is_of_trusted_library(target: Any) -> bool:
    """A third-party package is loaded only if the user has allowed it, or the kernel confines the worker."""
    module = module_of(kind := type(target))
    is_genuine = getattr(sys.modules.get(module), kind.__name__, None) is kind  # A class can claim any module.
    return is_genuine and module.partition(".")[0] not in _UNTRUSTED


def attrgetter(path: str, /, *more: str) -> Callable[[Any], Any]:
    if more:
        getters = [attrgetter(each) for each in (path, *more)]
        return lambda target: tuple(getter(target) for getter in getters)
    names = str.split(path, ".")
    return functools.partial(functools.reduce, read, names)


def methodcaller(name: str, /, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    return lambda target: read(target, name)(*args, **kwargs)


def update_wrapper(
    wrapper: Any,
    wrapped: Any,
    assigned: tuple[str, ...] = functools.WRAPPER_ASSIGNMENTS,
    updated: tuple[str, ...] = functools.WRAPPER_UPDATES,
) -> Any:
    for name in assigned:
        if hasattr(wrapped, name) and (name != "__annotate__" or (type(wrapped) is FunctionType and is_own(wrapped))):
            write(wrapper, name, read(wrapped, name))
    for name in updated:
        if name == "__dict__" and not is_own(wrapped):
            held = getattr(wrapped, "__dict__", {})
            entries = {key: held[key] for key in held if key[:1] != "_" and is_free_to_read(key)}
        else:
            entries = read(wrapped, name, {})
        read(wrapper, name).update(entries)
    write(wrapper, "__wrapped__", wrapped)
    return wrapper


def wraps(wrapped: Any, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    return lambda wrapper: update_wrapper(wrapper, wrapped, *args, **kwargs)


class cached_property:
    def __init__(self, func: Callable[[Any], Any]) -> None:
        self.func, self.__doc__ = func, func.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.attrname = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        cache = read(instance, "__dict__")
        if self.attrname not in cache:
            cache[self.attrname] = self.func(instance)
        return cache[self.attrname]


def _redirecting(stream: str) -> Callable[[Any], Any]:
    """Replaces `redirect_stdout` or `redirect_stderr`, whose subclasses could set any attribute of `sys`."""

    @contextlib.contextmanager
    def redirect(target: Any) -> Iterator[Any]:
        before = getattr(sys, stream)
        setattr(sys, stream, target)
        try:
            yield target
        finally:
            setattr(sys, stream, before)

    return redirect
