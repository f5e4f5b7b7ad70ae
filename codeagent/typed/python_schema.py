"""The JSON Schemas of a Python type: one for the model, and one with hints for repairs."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from codeagent.typed.shape import PREPROCESSED, SYNONYMS, Schema


class UntitledSchema(GenerateJsonSchema):
    """A title that repeats the field's name only costs tokens."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class ModelSchema(UntitledSchema):
    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        return value

    def is_instance_schema(self, schema: core_schema.IsInstanceSchema) -> Schema:
        # Code can return such a field, though JSON cannot hold it.
        return {"description": f"a {getattr(schema['cls'], '__name__', 'Python')} object"}


class RepairSchema(ModelSchema):
    """Marks what the user's own validators see first, the other names of fields, and decimals."""

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        return {**super().function_before_schema(schema), PREPROCESSED: True}

    def function_wrap_schema(self, schema: core_schema.WrapValidatorFunctionSchema) -> Schema:
        return {**super().function_wrap_schema(schema), PREPROCESSED: True}

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> Schema:
        return {"type": "number", "format": "decimal"}

    def model_fields_schema(self, schema: core_schema.ModelFieldsSchema) -> Schema:
        synonyms = {}
        for name, field in schema["fields"].items():
            alias = field.get("validation_alias", [])
            paths = [[alias]] if isinstance(alias, str) else alias
            if names := [path[0] for path in paths if isinstance(path, list) and len(path) == 1]:
                synonyms[names[0]] = [name, *names[1:]]
        return {**super().model_fields_schema(schema), SYNONYMS: synonyms}
