"""A function's signature and docstring as a schema for a model, and the checking of the arguments that it sends."""

from __future__ import annotations

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from inspect import Parameter
from pathlib import PurePath
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo

from codeagent.core.errors import ConfigurationError, ErrorCode, ToolError
from codeagent.core.run import RunContext
from codeagent.core.text import clip
from codeagent.typed.context import validation_context
from codeagent.typed.keys import key_shapes, merged_keys_in
from codeagent.typed.problems import describe_problems
from codeagent.typed.python_schema import UntitledSchema, has_alias_paths
from codeagent.typed.shape import Shape

Model = TypeVar("Model", bound=BaseModel)

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

# Parameter sections are cut out by pattern, because docstring_parser drops unknown sections such as "Note:".
_PARAMETER_SECTION = re.compile(
    r"^(?:Args|Arguments|Parameters|Params):\n(?:[ \t].*\n|\n)*"  # Google
    r"|^Parameters\n-{3,}\n(?:(?!.+\n-{3,}\n).*\n)*"  # NumPy
    r"|^:(?:param|type) .*\n(?:[ \t].*\n)*",  # Sphinx
    re.MULTILINE,
)


@cache
def _any_types() -> type[BaseModel]:
    """Made at first use, since a process's first model takes 10 ms to define."""
    return create_model("AnyTypes", __config__=ConfigDict(arbitrary_types_allowed=True))


class Parameters(ABC):
    """What a tool takes. `visible` is the signature that callers see."""

    name: str
    visible: inspect.Signature

    @abstractmethod
    def validate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by parameter name, with the defaults filled in. Raises `ToolError`."""

    @abstractmethod
    def to_pass(self, arguments: dict[str, Any], context: RunContext[Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Validated arguments as the function takes them."""

    @abstractmethod
    def json_schema(self, descriptions: Mapping[str, str]) -> dict[str, Any]: ...

    def invalid(self, problem: str) -> ToolError:
        called = f"{self.name}({', '.join(self.visible.parameters)})"  # Without the defaults, which may be secrets.
        return ToolError(f"Bad arguments for {called}: {clip(problem, 1000)}", code=ErrorCode.TOOL_INVALID_ARGS)


class FunctionParameters(Parameters):
    """The parameters of a function, or of a signature whose annotations are already evaluated.

    A caller can neither see nor set a `RunContext` parameter, or one that a `partial` has filled.
    """

    def __init__(self, function: Callable[..., Any] | inspect.Signature, name: str) -> None:
        self.name = name
        self._whole = function if isinstance(function, inspect.Signature) else resolved_signature(function, name)
        parameters = self._whole.parameters.values()
        self._filled = function.keywords if isinstance(function, partial) else {}
        self._context_names = [each.name for each in parameters if _is_context(each.annotation)]
        self._hidden = {*self._filled, *self._context_names}
        self.visible = self._whole.replace(parameters=[each for each in parameters if each.name not in self._hidden])
        # Numbered, since a parameter may be called `schema` or `_id`, and a pydantic field may not.
        self._fields = {f"field_{n}": keyword_only(each) for n, each in enumerate(self.visible.parameters.values())}

    def validate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        args, kwargs = list(args), dict(kwargs)
        if hidden := self._hidden & kwargs.keys():  # Otherwise `**kwargs` would accept it.
            raise self.invalid(f"got an unexpected keyword argument {min(hidden)!r}")
        # A model can pass arguments by name only.
        for parameter in list(self.visible.parameters.values())[len(args) :]:
            if parameter.kind is not Parameter.POSITIONAL_ONLY or parameter.name not in kwargs:
                break
            args.append(kwargs.pop(parameter.name))
        try:
            return self.arguments_in(self._checked(self.visible.bind(*args, **kwargs).arguments))
        except TypeError as error:
            raise self.invalid(str(error)) from None
        except ValidationError as error:
            raise self.invalid(describe_problems(error)) from None

    def as_model(self, name: str, base: type[Model]) -> type[Model]:
        """A pydantic model with a field for each visible parameter, and the configuration of `base`."""
        fields: dict[str, Any] = {
            field: (
                Annotated[each.annotation, Field(alias=each.name)],
                ... if each.default is each.empty else each.default,
            )
            for field, each in self._fields.items()
        }
        return create_model(name, __base__=base, **fields)

    def arguments_in(self, instance: BaseModel) -> dict[str, Any]:
        """The arguments by parameter name, from an instance of `as_model`.

        One that was left out is the signature's own default object, and not pydantic's copy of it.
        """
        given = instance.model_fields_set
        return {
            each.name: getattr(instance, field)
            if field in given or isinstance(each.default, FieldInfo)
            else each.default
            for field, each in self._fields.items()
        }

    def _checked(self, arguments: dict[str, Any]) -> BaseModel:
        """Paths arrive from a sandbox as `PurePath`. Where a parameter refuses one, its text is tried instead."""
        for problem in merged_keys_in(arguments, self._shapes):
            raise self.invalid(str(problem))
        validate = partial(self._model.model_validate, context=validation_context.get(), by_name=self._by_name)
        try:
            return validate(arguments)
        except ValidationError as error:
            if not (refused := {id(e["input"]) for e in error.errors() if isinstance(e["input"], PurePath)}):
                raise
        return validate(_as_text(arguments, refused))

    def to_pass(self, arguments: dict[str, Any], context: RunContext[Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        values = {**self._filled, **arguments, **dict.fromkeys(self._context_names, context)}
        bound = inspect.BoundArguments(self._whole, {name: values[name] for name in self._whole.parameters})
        return bound.args, bound.kwargs

    def json_schema(self, descriptions: Mapping[str, str]) -> dict[str, Any]:
        try:
            schema = self._model.model_json_schema(schema_generator=UntitledSchema)
        except PydanticUserError as error:
            raise ConfigurationError(
                f"A model cannot call {self.name}{self.visible}: a parameter has no JSON form. {error.message}"
            ) from None
        kinds = {each.name: each.kind for each in self.visible.parameters.values()}
        properties = {name: each for name, each in schema["properties"].items() if kinds[name] not in _VARIADIC}
        for name, text in descriptions.items():
            if name in properties:
                properties[name].setdefault("description", text)
        del schema["title"]
        return schema | {"properties": properties, "additionalProperties": Parameter.VAR_KEYWORD in kinds.values()}

    @cached_property
    def _by_name(self) -> bool | None:
        return has_alias_paths(self._model.__pydantic_core_schema__) or None

    @cached_property
    def _shapes(self) -> list[Shape]:
        return key_shapes(self._model.__pydantic_core_schema__)

    @cached_property
    def _model(self) -> type[BaseModel]:
        return self.as_model("Arguments", _any_types())


def keyword_only(parameter: Parameter) -> Parameter:
    """The parameter as one passed by name: `*args` takes a tuple, `**kwargs` a dict, and no annotation is `Any`."""
    annotation: Any = Any if parameter.annotation is Parameter.empty else parameter.annotation
    default = parameter.default
    if parameter.kind is Parameter.VAR_POSITIONAL:
        annotation, default = tuple[annotation, ...], ()
    elif parameter.kind is Parameter.VAR_KEYWORD:
        annotation, default = dict[str, annotation], Field(default_factory=dict)
    return Parameter(parameter.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def without_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    return without_partial(function.func) if isinstance(function, partial) else function


def resolved_signature(function: Callable[..., Any], name: str) -> inspect.Signature:
    """The signature with postponed annotations evaluated. A builtin that has none takes anything."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)
    resolve = partial(_resolved, function)
    try:
        parameters = [each.replace(annotation=resolve(each.annotation)) for each in signature.parameters.values()]
    except NameError as error:
        raise ConfigurationError(
            f"The arguments of {name} cannot be checked: {error}. Define or import that type at the top of its module."
        ) from None
    return signature.replace(parameters=parameters)


def result_type(function: Callable[..., Any]) -> Any:
    """The return annotation, or `Any` if it cannot be evaluated, as one imported only for type checkers cannot."""
    try:
        return _resolved(function, inspect.signature(function).return_annotation)
    except Exception:
        return Any


def _resolved(function: Callable[..., Any], annotation: Any) -> Any:
    owner = inspect.unwrap(without_partial(function))
    scope = getattr(owner, "__globals__", None) or getattr(inspect.getmodule(owner), "__dict__", {})
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    return get_type_hints(holder, scope, {"RunContext": RunContext, **scope}, include_extras=True)["it"]


def _as_text(value: Any, identities: set[int]) -> Any:
    if type(value) is dict:
        return {_as_text(key, identities): _as_text(item, identities) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_as_text(item, identities) for item in value)
    return str(value) if id(value) in identities else value


def _is_context(annotation: Any) -> bool:
    options = (annotation, *get_args(annotation)) if get_origin(annotation) is not RunContext else (annotation,)
    return any((get_origin(option) or option) is RunContext for option in options)


def split_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The description of the function, and that of each parameter."""
    rest, sections = _PARAMETER_SECTION.subn("", docstring + "\n")
    if not sections:
        return docstring, {}
    import docstring_parser

    parameters = docstring_parser.parse(docstring).params
    descriptions = {each.arg_name: each.description for each in parameters if each.description}
    return (rest.strip() if descriptions else docstring), descriptions
