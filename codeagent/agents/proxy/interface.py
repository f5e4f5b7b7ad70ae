"""The class that is to be implemented, and which of its members are left to the model."""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol, get_args, get_origin

from codeagent.agents.proxy.hints import bindings_by_class, hints_of
from codeagent.agents.proxy.method import Method
from codeagent.agents.proxy.stubs import is_stub
from codeagent.core.errors import ConfigurationError

# Python calls these unasked, in debuggers, logs and dicts, so a stub of one gets the plain behaviour.
_NEVER_ASKED = ("__repr__", "__str__", "__format__", "__eq__", "__ne__", "__hash__")
_LIFE_CYCLE = ("__init__", "__new__", "__del__", "__post_init__", "__init_subclass__", "__subclasshook__")
_ATTRIBUTE_ACCESS = ("__getattr__", "__getattribute__", "__setattr__", "__delattr__")


class Interface:
    def __init__(self, target: Any, *, stateful: bool) -> None:
        self.cls: type = get_origin(target) or target
        if not inspect.isclass(self.cls):
            raise ConfigurationError(f"ProxyAgent takes a Protocol or a class, not {target!r}.")
        self.name = "_".join(re.findall(r"\w+", _title(target)))
        self._stateful = stateful
        self._ancestry = [each for each in self.cls.__mro__ if each.__module__ not in ("typing", "builtins", "abc")]
        self._bindings = bindings_by_class(target)
        self.doc = inspect.cleandoc(next(filter(None, map(_doc_of, self._ancestry)), ""))
        self._owners = {name: owner for owner in reversed(self._ancestry) for name in vars(owner)}
        self.methods = self._methods()

    def instantiate(self, functions: Mapping[str, Callable[..., Any]], /, *args: Any, **kwargs: Any) -> Any:
        """An object of a subclass that has these methods."""
        plain = {name: getattr(object, name) for name in _NEVER_ASKED if is_stub(getattr(self.cls, name))}
        hashing = {"__hash__": object.__hash__} if "__eq__" in plain else {}
        members = {"__module__": self.cls.__module__, "__doc__": self.doc, **plain, **hashing, **functions}
        subclass = types.new_class(f"{self.name}Proxy", (self.cls,), exec_body=lambda body: body.update(members))
        return subclass(*args, **kwargs)

    def _methods(self) -> dict[str, Method]:
        methods, problems = {}, self._unset_attributes()
        for name, owner in self._owners.items():
            try:
                if name not in (*_NEVER_ASKED, *_LIFE_CYCLE) and _is_declaration(vars(owner)[name]):
                    methods[name] = self._method(name, owner)
            except ConfigurationError as error:
                problems[name] = error.message
        if problems:
            lines = (f"{self.cls.__name__}.{name} cannot be implemented. {why}" for name, why in problems.items())
            raise ConfigurationError("\n".join(lines))
        if not methods:
            raise ConfigurationError(f"{self.cls.__name__} has no method to implement. Give one the body `...`.")
        return methods

    def _method(self, name: str, owner: type) -> Method:
        function = vars(owner)[name]
        if name in _ATTRIBUTE_ACCESS or not inspect.isfunction(function):
            raise ConfigurationError("A model implements only ordinary methods. Make it one, or give it a body.")
        if function.__module__ == "typing":
            raise ConfigurationError("It is overloaded. Give each signature a method of its own.")
        if hasattr(function, "__wrapped__"):
            raise ConfigurationError("Its decorator would be lost. Decorate another method that calls it.")
        try:
            hints = hints_of(function, owner, self._bindings.get(owner, {}))
        except (NameError, AttributeError, TypeError, SyntaxError) as error:
            raise ConfigurationError(
                f"An annotation cannot be read: {error}. Define or import each type at the top of the module."
            ) from None
        docs = (vars(each)[name].__doc__ for each in self._ancestry if name in vars(each))
        method = Method(name, function, hints, inspect.cleandoc(next(filter(None, docs), "")))
        if method.returns_nothing and not self._stateful:
            raise ConfigurationError(
                "It returns None, so a call would do nothing. Return a value, or pass stateful=True to simulate it."
            )
        return method

    def _unset_attributes(self) -> dict[str, str]:
        """An ordinary class can set attributes in `__init__`; a Protocol has none to do so."""
        if Protocol not in self.cls.__bases__:
            return {}
        declared = (name for each in self._ancestry for name in inspect.get_annotations(each))
        why = "It is an attribute. Give it a value, or make it a method."
        return {name: why for name in declared if name not in self._owners}


def _is_declaration(member: Any) -> bool:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, cached_property):
        member = member.func
    return not inspect.isclass(member) and (is_stub(member) or is_stub(inspect.unwrap(member)))


def _doc_of(cls: type) -> str | None:
    # A dataclass without a docstring gets its signature as one.
    return None if str(cls.__doc__).startswith(f"{cls.__name__}(") else cls.__doc__


def _title(annotation: Any) -> str:
    name = "or" if isinstance(annotation, types.UnionType) else getattr(annotation, "__name__", str(annotation))
    return " ".join([name, *map(_title, get_args(annotation))])
