"""The type of an answer: anything pydantic validates, or a JSON Schema."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from functools import cached_property, lru_cache
from typing import Any, Generic, Literal, TypeVar, get_args, overload

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaError, from_json

from codeagent.core.errors import ConfigurationError
from codeagent.typed.context import validation_context
from codeagent.typed.describe import describe_schema
from codeagent.typed.keys import key_shapes
from codeagent.typed.problems import Problem, mismatch, problems_in
from codeagent.typed.python_schema import ModelSchema, RepairSchema, has_alias_paths, may_read_context
from codeagent.typed.shape import Shape, Shapes

T = TypeVar("T")


class OutputType(ABC, Generic[T]):
    """Build one with `output_type`. `annotation` is None for a raw schema.

    `normal_schema` is `json_schema` in draft 2020-12, with all references pointing into `$defs`. Change neither.
    """

    name: str
    annotation: Any
    json_schema: dict[str, Any]
    normal_schema: dict[str, Any]
    may_read_context = False  # Whether a validator of the user's takes pydantic's `info`.

    @abstractmethod
    def validate(self, value: object) -> T:
        """The Python value as this type, with no repair, or a `ParseError` that lists what is wrong."""

    @abstractmethod
    def validate_json(self, text: str | bytes, *, every_key: bool = False) -> T:
        """The same for JSON text, in which a date, say, can only be a string. `every_key` refuses unknown keys."""

    @abstractmethod
    def dump(self, value: T) -> Any:
        """The value as data that `json.dumps` takes."""

    def describe(self) -> str:
        """The schema in few words, for a prompt."""
        return self._description

    @cached_property
    def _description(self) -> str:
        return describe_schema(self.normal_schema)

    @cached_property
    def shape(self) -> Shape:
        return Shapes(self.normal_schema).root

    @cached_property
    def key_shapes(self) -> list[Shape]:
        return []

    def __reduce__(self) -> tuple[Any, ...]:
        return output_type, (self.json_schema if self.annotation is None else self.annotation,)

    def __repr__(self) -> str:
        return f"<OutputType {self.name}>"


@overload
def output_type(target: OutputType[T] | type[T]) -> OutputType[T]: ...
@overload
def output_type(target: object) -> OutputType[Any]: ...
def output_type(target: object) -> OutputType[Any]:
    if isinstance(target, OutputType):
        return target
    if isinstance(target, Mapping):
        try:
            return _from_schema(json.dumps(dict(target), allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigurationError(f"A dict given as a type must be a JSON Schema: {error}") from error
    try:
        hash(target)
    except TypeError:
        return _PythonType(target)
    return _from_annotation(target)


@lru_cache(maxsize=512)
def _from_annotation(annotation: Hashable) -> OutputType[Any]:
    return _PythonType(annotation)


@lru_cache(maxsize=128)
def _from_schema(text: str) -> OutputType[Any]:
    return SchemaType(json.loads(text))


class SchemaType(OutputType[Any]):
    def __init__(self, schema: dict[str, Any]) -> None:
        from codeagent.typed.raw_schema import RawSchema

        self._schema = RawSchema(schema)
        self.annotation = None
        self.name = schema.get("title") or "answer"
        self.json_schema, self.normal_schema = schema, self._schema.normal_schema

    def validate(self, value: object) -> Any:
        self._schema.check(value, self.name)
        return value

    def validate_json(self, text: str | bytes, *, every_key: bool = False) -> Any:
        try:
            value = from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise mismatch(self.name, [Problem((), f"Invalid JSON: {error}")]) from None
        self._schema.check(value, self.name)
        return value

    def dump(self, value: Any) -> Any:
        return json.loads(json.dumps(value))


class _PythonType(OutputType[T]):
    def __init__(self, annotation: Any) -> None:
        self.annotation = type(None) if annotation is None else annotation
        self.name = _name(annotation)
        try:
            self._adapter: TypeAdapter[T] = TypeAdapter(annotation)
            self._adapter.rebuild()  # Raises for a name that is not defined.
            self.json_schema = self.normal_schema = ModelSchema().generate(self._adapter.core_schema)
        except (PydanticUserError, PydanticUndefinedAnnotation, SchemaError, TypeError) as error:
            cause = str(error).partition("\n")[0].partition(" Set `arbitrary")[0].rstrip(".")
            raise ConfigurationError(
                f"{self.name} cannot be used as a type: {cause}. Use a pydantic model, a dataclass, a TypedDict, "
                "an enum, a built-in type such as list[str], or a JSON Schema as a dict."
            ) from error
        self.may_read_context = may_read_context(self._adapter.core_schema)
        self._by_name = has_alias_paths(self._adapter.core_schema) or None

    def validate(self, value: object) -> T:
        try:
            return self._adapter.validate_python(value, by_name=self._by_name, context=validation_context.get())
        except ValidationError as error:
            raise mismatch(self.name, problems_in(error, with_input=True)) from None

    def validate_json(self, text: str | bytes, *, every_key: bool = False) -> T:
        extra: Literal["forbid"] | None = "forbid" if every_key else None
        try:
            return self._adapter.validate_json(
                text, extra=extra, by_name=self._by_name, context=validation_context.get()
            )
        except ValidationError as error:
            raise mismatch(self.name, problems_in(error, with_input=True)) from None

    def dump(self, value: T) -> Any:
        return self._adapter.dump_python(value, mode="json", by_alias=True)

    @cached_property
    def shape(self) -> Shape:
        return Shapes(self._adapter.json_schema(schema_generator=RepairSchema)).root

    @cached_property
    def key_shapes(self) -> list[Shape]:
        return key_shapes(self._adapter.core_schema)


def _name(annotation: Any) -> str:
    if hasattr(annotation, "__metadata__"):
        return _name(annotation.__origin__)
    arguments = [_name(argument) for argument in get_args(annotation)]
    name = getattr(annotation, "__name__", None)
    if not arguments:
        return "None" if annotation is type(None) else name or repr(annotation).replace("Ellipsis", "...")
    return " | ".join(arguments) if name in (None, "Union", "Optional") else f"{name}[{', '.join(arguments)}]"
