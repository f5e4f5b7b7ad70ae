"""A tool's parameters, known only by their JSON Schema."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from typing import Any, get_args

from codeagent.core.errors import ConfigurationError, ParseError
from codeagent.core.jsonable import jsonable
from codeagent.core.run import RunContext
from codeagent.tools.names import identifiers
from codeagent.tools.signature import Parameters
from codeagent.typed.raw_schema import SchemaType
from codeagent.typed.type_names import annotation_of

log = logging.getLogger("codeagent")

_MORE_PROPERTIES = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


class SchemaParameters(Parameters):
    """Required properties come first in the signature. One such as `from` also goes by a Python name, `from_`."""

    def __init__(self, name: str, schema: dict[str, Any]) -> None:
        self.name = name
        self._schema = schema
        properties = schema.get("properties") or {}
        self._required = [each for each in schema.get("required") or () if isinstance(each, str)]
        self._keys = identifiers(sorted([*properties, *self._required], key=lambda key: key not in self._required))
        self._properties = {key: _as_dict(properties.get(key)) for key in self._keys.values()}
        parameters = [self._parameter(python_name, key) for python_name, key in self._keys.items()]
        # JSON Schema lets unknown keys pass by default, but then a misspelt option would be dropped in silence.
        if "properties" not in schema or any(schema.get(word, False) is not False for word in _MORE_PROPERTIES):
            parameters.append(Parameter("_" * ("more" in self._keys) + "more", Parameter.VAR_KEYWORD))
        self.visible = inspect.Signature(parameters)

    def validate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        python_names = {key: name for name, key in self._keys.items()}
        renamed = {python_names.get(name, name): value for name, value in kwargs.items()}
        try:
            if len(renamed) < len(kwargs):
                raise TypeError("an argument was given under two spellings")
            self.visible.bind(*args, **renamed)
            given = dict(zip(self._keys, args, strict=False)) | renamed
            arguments = {self._keys.get(name, name): jsonable(value) for name, value in given.items()}
            self._check(self._without_blanks(arguments))
        except (TypeError, ValueError, ParseError) as error:
            raise self.invalid(str(error)) from None
        return {key: each["default"] for key, each in self._properties.items() if "default" in each} | arguments

    def to_pass(self, arguments: dict[str, Any], context: RunContext[Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        return [self._without_blanks(arguments)], {}

    def json_schema(self, descriptions: Mapping[str, str]) -> dict[str, Any]:
        return {"properties": {}} | self._schema  # Some providers refuse an object without them.

    def _parameter(self, name: str, key: str) -> Parameter:
        schema = self._properties[key]
        default = Parameter.empty if key in self._required else schema.get("default")
        return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation_of(schema))

    def _without_blanks(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The signature shows None as the default of what may be left out, so None leaves it out."""
        return {key: value for key, value in arguments.items() if value is not None or self._takes_none(key)}

    def _takes_none(self, key: str) -> bool:
        if key in self._required or key not in self._properties:
            return True
        schema = self._properties[key]
        return schema.get("default", ...) is not None and type(None) in get_args(annotation_of(schema))

    @cached_property
    def _check(self) -> Callable[[object], object]:
        try:
            return SchemaType(self._schema | {"title": "set of arguments"}).validate
        except ConfigurationError as error:
            log.warning("Only its server can check the arguments of %s. %s", self.name, error.message)
            return lambda _: None


def _as_dict(schema: Any) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else {}
