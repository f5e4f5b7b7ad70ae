"""The JSON Schemas of a Python type: one for the model, and one with hints for repairs."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaValidator, core_schema

from codeagent.typed.context import KEYS_FORMAT, has_rules_of, validation_context
from codeagent.typed.shape import PREPROCESSED, READ_KEYS, READ_UNION, SYNONYMS, Schema

_TEXT_CHANGES = ("str_to_lower", "str_to_upper", "str_strip_whitespace", "coerce_numbers_to_str")


class UntitledSchema(GenerateJsonSchema):
    """Leaves out the titles of fields, which repeat their names and cost tokens."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class ModelSchema(UntitledSchema):
    """The schema that a model is shown, in the order of declaration."""

    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        return value

    def is_instance_schema(self, schema: core_schema.IsInstanceSchema) -> Schema:
        # Code can return such a field, though JSON cannot hold it.
        return {"description": f"a {getattr(schema['cls'], '__name__', 'Python')} object"}


class RepairSchema(ModelSchema):
    """Marks what the user's own validators see first, the other names of fields, decimals, and typed keys."""

    _core_definitions: Any = ()
    _core_config: Any = None

    def generate_inner(self, schema: Any) -> Schema:
        outer, self._core_config = self._core_config, schema.get("config", self._core_config)
        try:
            return super().generate_inner(schema)
        finally:
            self._core_config = outer

    def definitions_schema(self, schema: Any) -> Schema:
        self._core_definitions = schema["definitions"]
        # An alias has the config of whichever model uses it.
        shared = {name: True for part in _parts(schema) for name in _text_changes(part.get("config"))}
        definitions = [{"config": shared, **each} for each in schema["definitions"]]
        return super().definitions_schema(schema | {"definitions": definitions})

    def dict_schema(self, schema: Any) -> Schema:
        if not (_types_its_keys(schema) or _text_changes(self._core_config)):
            return super().dict_schema(schema)
        return {
            **super().dict_schema(schema),
            READ_KEYS: self._reader(core_schema.dict_schema(schema.get("keys_schema"))),
        }

    def union_schema(self, schema: core_schema.UnionSchema) -> Schema:
        return {**super().union_schema(schema), READ_UNION: self._reader(schema)}

    def _reader(self, part: Any) -> Callable[..., Any]:
        alone, config = core_schema.definitions_schema(part, [*self._core_definitions]), self._core_config

        @cache
        def validator(has_config: bool) -> SchemaValidator:  # Not yet, since it can fail without its model's config.
            return SchemaValidator(alone, config if has_config else None)

        def read(data: dict[Any, Any], *, as_json: bool, strict: bool | None = None) -> Any:
            own, context = validator(has_rules_of(KEYS_FORMAT)), validation_context.get()
            if as_json:
                return own.validate_json(json.dumps(data), strict=strict, context=context)
            return own.validate_python(data, strict=strict, context=context)

        return read

    counter_schema = frozendict_schema = ordered_dict_schema = dict_schema

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}  # Code can pass a tool what JSON cannot hold.

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        return {**super().function_before_schema(schema), PREPROCESSED: True}

    def function_wrap_schema(self, schema: core_schema.WrapValidatorFunctionSchema) -> Schema:
        function = schema["function"]["function"]  # pydantic has one of its own around a defaultdict.
        is_users = not _is_pydantics_own(getattr(function, "func", function))
        return {**super().function_wrap_schema(schema), PREPROCESSED: is_users}

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> Schema:
        return {"type": "number", "format": "decimal"}

    def model_fields_schema(self, schema: core_schema.ModelFieldsSchema) -> Schema:
        return _with_aliases(super().model_fields_schema(schema), schema["fields"])

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> Schema:
        return _with_aliases(super().typed_dict_schema(schema), schema["fields"])

    def dataclass_args_schema(self, schema: core_schema.DataclassArgsSchema) -> Schema:
        return _with_aliases(super().dataclass_args_schema(schema), {each["name"]: each for each in schema["fields"]})


def _with_aliases(record: Schema, fields: Mapping[str, Any]) -> Schema:
    """The record's schema with its fields' other names, and with a property for each key that starts an alias path."""
    synonyms: Schema = {}
    path_starts: Schema = {}
    for name, field in fields.items():
        paths = _alias_paths(field)
        if names := [path[0] for path in paths if len(path) == 1]:
            synonyms[names[0]] = [name, *names[1:]]
        path_starts |= {path[0]: {PREPROCESSED: True} for path in paths if len(path) > 1}
    return {**record, "properties": record["properties"] | path_starts, SYNONYMS: synonyms}


def _alias_paths(field: Mapping[str, Any]) -> list[list[Any]]:
    """pydantic gives a field's alias as a name, a path or a list of paths."""
    alias = field.get("validation_alias") or []
    if isinstance(alias, str):
        return [[alias]]
    return [alias] if alias and not isinstance(alias[0], list) else alias


def has_alias_paths(core: Any) -> bool:
    """pydantic's JSON Schema shows a field that is read from an `AliasPath` under its own name, so that must work."""
    return any(len(path) > 1 for part in _parts(core) if "schema" in part for path in _alias_paths(part))


def has_typed_keys(core: Any) -> bool:
    return any(_types_its_keys(part) or _text_changes(part.get("config")) for part in _parts(core))


def _text_changes(config: Mapping[str, Any] | None) -> list[str]:
    return [name for name in _TEXT_CHANGES if config and config.get(name)]


def _types_its_keys(part: Mapping[str, Any]) -> bool:
    return part.get("keys_schema") not in (None, {"type": "str"}, {"type": "any"})


def may_read_context(core: Any) -> bool:
    """Whether a validator of the user's takes `info`, or a model has a `model_post_init`, which gets the context."""
    return any(
        (part.get("type") == "model" and "post_init" in part)
        or (part.get("type") == "with-info" and not _is_pydantics_own(part.get("function")))
        for part in _parts(core)
    )


def _is_pydantics_own(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("pydantic.")


def _parts(core: Any) -> Iterator[dict[str, Any]]:
    """The parts of a core schema, at any depth."""
    if type(core) is dict:
        is_part = isinstance(core.get("type", core.get("name")), str)  # Or else it maps the names of fields to parts.
        if is_part:
            yield core
        core = [each for key, each in core.items() if not (is_part and key in ("default", "metadata"))]
    for each in core if type(core) in (list, tuple) else ():
        yield from _parts(each)
