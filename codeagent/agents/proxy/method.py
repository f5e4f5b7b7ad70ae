"""One method: what it takes and gives, and how it and its calls are written for a model."""

from __future__ import annotations

import inspect
import io
import json
import re
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from inspect import Parameter
from types import NoneType
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_origin

from pydantic import BaseModel, GetPydanticSchema
from pydantic_core import core_schema

from codeagent.agents.describer import Describer
from codeagent.agents.images.encoding import ImageSource, is_pil_image
from codeagent.agents.images.input import ImageAndText, ImageResponse
from codeagent.core.annotations import open_variables, rewritten
from codeagent.core.errors import ConfigurationError, InputError, ToolError
from codeagent.core.hidden import hides_something, visible_values, without_hidden_keys
from codeagent.core.jsonable import jsonable, jsonable_for_a_model, to_exclude
from codeagent.core.messages import Message
from codeagent.core.records import field_values, is_record
from codeagent.core.text import clip
from codeagent.documents.document import Document
from codeagent.tools.signature import FunctionParameters, keyword_only
from codeagent.typed.output import OutputType, output_type

Attached: TypeAlias = "ImageSource | Document"

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_ITERATORS = (abc.Iterator, abc.Generator)
_ASYNC_ITERATORS = (abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable)
_TAKEN_AS_THEY_ARE = ("PIL.", "pandas.", "polars.", "numpy.", "codeagent.agents.images.")
_ANY_INSTANCE = GetPydanticSchema(lambda kind, _: core_schema.is_instance_schema(kind))
_LEFT_OUT = object()  # Stands for the default in `limit: int = ...`, which pydantic would take as required.


class ArgumentError(InputError, TypeError):
    """A call does not fit its method's signature."""


class Arguments(dict[str, Any]):
    """Checked arguments by parameter name, with the defaults filled in. They are not validated again."""

    @classmethod
    def of(cls, validated: Mapping[str, Any]) -> Arguments:
        """From what `Method.parameters` gives, less the parameters that were left out and have no default value."""
        return cls({name: value for name, value in validated.items() if value is not _LEFT_OUT})


@dataclass(frozen=True, slots=True)
class Example:
    """A call with a known result."""

    method: Method
    arguments: Arguments
    result: Any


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
        self.parameters = FunctionParameters(inspect.Signature(by_name), name)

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
            return Arguments.of(self.parameters.validate((), arguments))
        except ToolError as error:
            raise ArgumentError(error.message) from None

    def without_hidden_keys(self, arguments: Arguments) -> dict[str, Any]:
        declared = self.signature.parameters
        return {
            name: without_hidden_keys(each, keyword_only(declared[name]).annotation) for name, each in arguments.items()
        }

    def wrong_call(self, problem: str) -> ArgumentError:
        return ArgumentError(self.parameters.invalid(problem).message)

    @property
    def may_return_none(self) -> bool:
        """Whether None is one of several possible results."""
        schema = self.output.json_schema
        return not schema or {"type": "null"} in schema.get("anyOf", ()) or None in schema.get("enum", ())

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
    if variables := _type_variables(returns):
        raise ConfigurationError(
            f"Its result depends on the type variable {variables[0].__name__}, so it cannot be validated. "
            "Give a generic class its type arguments, as in ProxyAgent(Store[User])."
        )
    whole = _as_list(returns) if _kind(returns) in (*_ITERATORS, *_ASYNC_ITERATORS) else returns
    return output_type(rewritten(whole, _eager))


def _eager(annotation: Any) -> Any:
    """An Iterable as a list: pydantic would check its items only as they are read, and allow one reading."""
    return _as_list(annotation) if _kind(annotation) is abc.Iterable else annotation


def _by_name(parameter: Parameter) -> Parameter:
    default = _LEFT_OUT if parameter.default is ... else parameter.default
    return keyword_only(parameter.replace(annotation=rewritten(parameter.annotation, _checkable), default=default))


def _checkable(kind: Any) -> Any:
    """A parameter's type in a form that pydantic can check. Images, tables and iterators have no schema."""
    if inspect.isclass(kind) and f"{kind.__module__}.".startswith(_TAKEN_AS_THEY_ARE):
        return Annotated[kind, _ANY_INSTANCE]
    return _as_list(kind) if _kind(kind) in _ITERATORS else _eager(kind)


def _type_variables(annotation: Any) -> list[TypeVar]:
    if isinstance(annotation, TypeVar):
        return [annotation]
    arguments = get_args(annotation) or open_variables(annotation)
    return [each for argument in arguments for each in _type_variables(argument)]


def describe_method(method: Method, describer: Describer) -> str:
    parameters = (f"{name}: {describer.describe_type(each)}" for name, each in method.parameter_types.items())
    return "\n".join(filter(None, [f"Method {method.name}{method.outline}", method.doc, *parameters]))


def write_call(method: Method, arguments: Arguments) -> tuple[str, list[Attached]]:
    """The call as JSON, and the images and documents that it refers to by number."""
    files: list[Attached] = []
    try:
        shown = method.without_hidden_keys(arguments)
        call = {"method": method.name, "arguments": as_data(shown, files, hides=hides_something(shown))}
    except (ValueError, RecursionError) as error:
        raise method.wrong_call(str(error)) from None
    return json.dumps(call, ensure_ascii=False), files


def with_text_apart(call: Message) -> Message:
    """A call without files, with its longest string as a part of its own, which can be cut and quoted from."""
    if len(call.parts) > 1 or not call.text.startswith('{"method": '):
        return call
    longest = max(_JSON_STRING.findall(call.text), key=len)
    return Message.user(call.text.replace(longest, '"<document>"', 1) + "\n", json.loads(longest))


def as_data(value: Any, files: list[Attached], *, hides: bool = False) -> Any:
    """The value as JSON data that is the same in every process. Its images and documents are moved to `files`.

    With `hides`, its hidden fields are left out.
    """

    def special(value: Any) -> Any:
        if isinstance(value, float):  # Infinity and NaN stay numbers.
            return value
        if isinstance(value, bytes) and value.startswith(b"%PDF-"):
            value = Document(value)
        if isinstance(value, Document) or is_pil_image(value) or _is_image_file(value):
            return _numbered(value, files)
        if isinstance(value, ImageAndText):
            return {"text": value.text, "image": None if value.image is None else _numbered(value.image, files)}
        if isinstance(value, BaseModel):
            return jsonable(value.model_dump(by_alias=True, exclude=to_exclude(value)), special)
        if is_record(value):
            is_whole = not hides or isinstance(value, ImageResponse)  # Its image is kept only out of its repr.
            return jsonable(field_values(value) if is_whole else visible_values(value), special)
        if isinstance(value, set | frozenset):
            return sorted((jsonable(item, special) for item in value), key=json.dumps)
        if isinstance(value, Iterator):  # It may have been read already, and would then be sent as empty.
            raise ValueError("an iterator is taken only for a parameter annotated as Iterable or Iterator; pass a list")
        return NotImplemented

    return jsonable_for_a_model(value, special=special) if hides else jsonable(value, special)


def _numbered(file: Attached, files: list[Attached]) -> str:
    files.append(file)
    documents = sum(isinstance(each, Document) for each in files)
    return f"<document {documents}>" if isinstance(file, Document) else f"<image {len(files) - documents}>"


def _is_image_file(value: object) -> bool:
    if not isinstance(value, bytes):
        return False
    import PIL.Image

    try:
        PIL.Image.open(io.BytesIO(value), formats=("PNG", "JPEG", "GIF", "WEBP", "TIFF", "AVIF")).close()
    except PIL.UnidentifiedImageError:
        return False
    except Exception:  # A damaged or huge image: the encoder will report it.
        return True
    return True
