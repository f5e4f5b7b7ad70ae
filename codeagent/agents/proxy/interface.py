"""The class that is to be implemented, and which of its members are left to the model."""

from __future__ import annotations

import copy
import dis
import inspect
import re
import types
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from types import CodeType
from typing import Any, Protocol, get_args, get_origin, get_type_hints

from codeagent.agents.proxy.method import Arguments, Example, Method, write_call
from codeagent.core.annotations import filled
from codeagent.core.errors import ConfigurationError, ParseError

# Debuggers, logs and dicts call these implicitly, so a stub of one gets the behaviour of `object`.
_NEVER_ASKED = ("__repr__", "__str__", "__format__", "__eq__", "__ne__", "__hash__")
_LIFE_CYCLE = ("__init__", "__new__", "__del__", "__post_init__", "__init_subclass__", "__subclasshook__")
_ATTRIBUTE_ACCESS = ("__getattr__", "__getattribute__", "__setattr__", "__delattr__")
_EMPTY_BODIES = ("...", "return ...", "yield", "yield ...", "return; yield")
_PRELUDE = ("NOP", "RESUME", "RETURN_GENERATOR", "POP_TOP", "COPY_FREE_VARS", "MAKE_CELL")
_WRITE_A_BODY = "`return None` counts as no body: for a real one, write `result = None` and `return result`."


class Interface:
    """`methods` are those that the model implements. Raises `ConfigurationError` naming every member that it cannot."""

    def __init__(self, target: Any, *, stateful: bool) -> None:
        self.cls: type = get_origin(target) or target
        if not inspect.isclass(self.cls):
            raise ConfigurationError(f"ProxyAgent takes a Protocol or a class, not {target!r}.")
        self.name = "_".join(re.findall(r"\w+", _title(target)))
        self._stateful = stateful
        self._ancestry = [each for each in self.cls.__mro__ if each.__module__ not in ("typing", "builtins", "abc")]
        self._bindings = _bindings_by_class(target)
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

    def example(self, result: object, call: Callable[[Any], object]) -> Example:
        """The one method call that `call` makes, with its validated result."""
        method, arguments = self._recorded(call)
        write_call(method, arguments)  # What cannot be sent is refused now, and not at each later call.
        try:
            result = method.output.validate(list(result) if isinstance(result, Iterator) else result)
        except ParseError as error:
            message = f"The result of an example of {method.name} does not fit its type. {error}"
            raise ConfigurationError(message) from None
        return Example(method, copy.deepcopy(arguments), copy.deepcopy(result))

    def _recorded(self, call: Callable[[Any], object]) -> tuple[Method, Arguments]:
        calls: list[tuple[Method, Arguments]] = []
        advice = f"An example must call one of {', '.join(self.methods)} once, as in `lambda p: p.method(argument)`"

        def recording(method: Method) -> Callable[..., None]:
            return lambda _, /, *args, **kwargs: calls.append((method, method.bind(args, kwargs)))

        def refuse(_: object, name: str) -> None:
            raise ConfigurationError(f"{advice}. This one uses {name!r}.")

        if not callable(call):
            raise ConfigurationError(f"{advice}. Give the result first and the call second.")
        recorders = {name: recording(method) for name, method in self.methods.items()}
        call(type("Recorder", (), {"__getattr__": refuse, **recorders})())
        if len(calls) != 1:
            raise ConfigurationError(f"{advice}. This one makes {len(calls)} calls.")
        return calls[0]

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
            refusal = ConfigurationError("\n".join(lines))
            refusal.add_note(_WRITE_A_BODY)
            raise refusal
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
            hints = _hints_of(function, owner, self._bindings.get(owner, {}))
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
        if method.may_return_none and Protocol not in owner.__bases__ and not _is_marked(function):
            raise ConfigurationError(
                "It is empty and may return None, so it could be meant to do just that. "
                "To leave it to the model, make its body `raise NotImplementedError`."
            )
        return method

    def _unset_attributes(self) -> dict[str, str]:
        """A Protocol's attributes that have no value. An ordinary class may set its own in `__init__`."""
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


def is_stub(function: Callable[..., Any]) -> bool:
    """Whether a function only declares itself. This reads bytecode, since a REPL keeps no source.

    `return None` has the bytecode of `...`, so it counts as an empty body.
    """
    return _is_marked(function) or (inspect.isfunction(function) and _operations(function.__code__) in _empty_bodies())


def _is_marked(function: Callable[..., Any]) -> bool:
    """Whether a function is abstract, or begins by raising NotImplementedError."""
    if getattr(function, "__isabstractmethod__", False):
        return True
    if not inspect.isfunction(function):
        return False
    first = next(each for each in dis.get_instructions(function) if each.opname not in _PRELUDE)
    return (first.opname, first.argval) == ("LOAD_GLOBAL", "NotImplementedError")


def _operations(code: CodeType) -> list[tuple[str, object]]:
    instructions = (each for each in dis.get_instructions(code) if each.opname != "NOP")
    return [(each.opname, each.argval if each.opcode in dis.hasconst else None) for each in instructions]


@cache
def _empty_bodies() -> list[list[tuple[str, object]]]:
    """Bytecode differs between Python versions, so the bodies to compare with are compiled here."""
    sources = (f"{keyword} stub(): {body}" for keyword in ("def", "async def") for body in _EMPTY_BODIES)
    modules = (compile(source, "<stub>", "exec") for source in sources)
    return [_operations(each) for module in modules for each in module.co_consts if isinstance(each, CodeType)]


def _bindings_by_class(target: Any, outer: Mapping[Any, Any] | None = None) -> dict[type, Mapping[Any, Any]]:
    """For a class such as `Store[User]` and each of its ancestors, the type of each of its type variables."""
    cls = get_origin(target) or target
    arguments = (filled(each, outer or {}) for each in get_args(target))
    own = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
    found: dict[type, Mapping[Any, Any]] = {}
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        found = _bindings_by_class(base, own) | found
    return found | {cls: own}


def _hints_of(function: Callable[..., Any], owner: type, bindings: Mapping[Any, Any]) -> dict[str, Any]:
    """The annotations of a method, evaluated in its module and class, with the type variables filled in."""
    declared = (*getattr(owner, "__type_params__", ()), *getattr(function, "__type_params__", ()))
    # A method called `list` or `date` must not hide the type of that name.
    nested = {name: each for name, each in vars(owner).items() if not inspect.isroutine(each)}
    scope = {owner.__name__: owner, **nested, **{each.__name__: each for each in declared}}
    hints = get_type_hints(function, localns=scope, include_extras=True)
    return {name: filled(hint, bindings) for name, hint in hints.items()}
