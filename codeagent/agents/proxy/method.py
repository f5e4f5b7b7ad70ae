"""One method as it was declared: what it takes and what it gives."""

from __future__ import annotations

import inspect
from collections import abc
from collections.abc import Callable, Mapping
from inspect import Parameter
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

from pydantic import GetPydanticSchema
from pydantic_core import core_schema

from codeagent.agents.proxy.hints import rewritten, type_variables
from codeagent.core.errors import ConfigurationError, InputError, ToolError
from codeagent.core.text import clip
from codeagent.tools.signature import FunctionParameters
from codeagent.typed.output import OutputType, output_type

_ITERATORS = (abc.Iterator, abc.Generator)
_ASYNC_ITERATORS = (abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable)
_TAKEN_AS_THEY_ARE = ("PIL.", "pandas.", "numpy.", "codeagent.agents.images.")
_ANY_INSTANCE = GetPydanticSchema(lambda kind, _: core_schema.is_instance_schema(kind))
_LEFT_OUT = object()


class ArgumentError(InputError, TypeError):
    """A call does not fit its method's signature."""


class Arguments(dict[str, Any]):
    """Checked arguments by parameter name, with the defaults filled in."""


class Method:
    """`signature` has no `self`, and its annotations are types, never strings. `output` is the type of the whole
    answer, which for an iterator is a list. `parameters` takes every argument by name: `*args` as a tuple, and
    `**kwargs` as a dict.
    """

    def __init__(self, name: str, function: Callable[..., Any], hints: Mapping[str, Any], doc: str) -> None:
        if "return" not in hints:
            raise ConfigurationError("It has no return annotation. Add one, such as `-> str`.")
        self.name = name
        self.function = function
        self.doc = doc
        self._hints = hints
        self.signature = _resolved_signature(function, hints)
        awaited, returns = _without_awaitable(hints["return"])
        self.is_coroutine = awaited or inspect.iscoroutinefunction(function)
        self.is_iterator = _kind(returns) in _ITERATORS
        self.is_async_iterator = _kind(returns) in _ASYNC_ITERATORS
        self.returns_nothing = returns is NoneType
        self.output: OutputType[Any] = _output_of(returns)
        by_name = [_by_name(each) for each in self.signature.parameters.values()]
        self.parameter_types = {each.name: output_type(each.annotation) for each in by_name}
        self.parameters = FunctionParameters(_function_taking(by_name), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self.name, self.function, self._hints, self.doc)

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise self.wrong_call(str(error)) from None
        return self.check(bound.arguments)

    def check(self, arguments: Mapping[str, Any]) -> Arguments:
        if isinstance(arguments, Arguments):
            return arguments
        if not isinstance(arguments, Mapping):
            raise self.wrong_call(f"give a dict of arguments by name, not {clip(repr(arguments), 100)}")
        try:
            checked = self.parameters.validate((), arguments)
        except ToolError as error:
            raise ArgumentError(error.message) from None
        return Arguments({name: value for name, value in checked.items() if value is not _LEFT_OUT})

    def wrong_call(self, problem: str) -> ArgumentError:
        return ArgumentError(self.parameters.invalid(problem).message)

    @property
    def outline(self) -> str:
        """The parameter list without types or defaults, such as `(text, *, limit)`."""
        bare = (Parameter(each.name, each.kind) for each in self.signature.parameters.values())
        return str(inspect.Signature(list(bare)))


def _resolved_signature(function: Callable[..., Any], hints: Mapping[str, Any]) -> inspect.Signature:
    parameters = list(inspect.signature(function).parameters.values())
    takes_self = parameters and parameters[0].kind <= Parameter.POSITIONAL_OR_KEYWORD
    if not takes_self or parameters[0].name in hints.keys() - {"self"}:
        raise ConfigurationError("Its first parameter must be `self`.")
    resolved = [each.replace(annotation=hints.get(each.name, each.empty)) for each in parameters[1:]]
    return inspect.Signature(resolved, return_annotation=hints["return"])


def _kind(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


def _as_list(annotation: Any) -> Any:
    item = (*get_args(annotation), Any)[0]
    return list[item]  # type: ignore[valid-type]


def _without_awaitable(returns: Any) -> tuple[bool, Any]:
    if get_origin(returns) not in (abc.Awaitable, abc.Coroutine):
        return False, returns
    result = get_args(returns)[-1]
    return True, NoneType if result is None else result


def _output_of(returns: Any) -> OutputType[Any]:
    if variables := type_variables(returns):
        raise ConfigurationError(
            f"Its result depends on the type variable {variables[0].__name__}, so it cannot be validated. "
            "Give a generic class its type arguments, as in ProxyAgent(Store[User])."
        )
    whole = _as_list(returns) if _kind(returns) in (*_ITERATORS, *_ASYNC_ITERATORS) else returns
    return output_type(rewritten(whole, _eager))


def _eager(annotation: Any) -> Any:
    """Pydantic checks the items of an iterable only as they are read, and they can be read only once."""
    return _as_list(annotation) if _kind(annotation) is abc.Iterable else annotation


def _by_name(parameter: Parameter) -> Parameter:
    annotation: Any = Any if parameter.annotation is parameter.empty else rewritten(parameter.annotation, _admitted)
    default = _LEFT_OUT if parameter.default is ... else parameter.default  # A Protocol may write `limit: int = ...`.
    if parameter.kind is Parameter.VAR_POSITIONAL:
        annotation, default = tuple[annotation, ...], ()
    elif parameter.kind is Parameter.VAR_KEYWORD:
        annotation, default = dict[str, annotation], {}
    return Parameter(parameter.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _admitted(kind: Any) -> Any:
    """Images, tables and iterators have no schema, and can be sent all the same."""
    if inspect.isclass(kind) and f"{kind.__module__}.".startswith(_TAKEN_AS_THEY_ARE):
        return Annotated[kind, _ANY_INSTANCE]
    return _as_list(kind) if _kind(kind) in _ITERATORS else _eager(kind)


def _function_taking(parameters: list[Parameter]) -> Callable[..., None]:
    def declared() -> None: ...

    vars(declared)["__signature__"] = inspect.Signature(parameters)
    return declared
