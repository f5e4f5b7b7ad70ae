"""The fields of a record: a pydantic model, a dataclass, a TypedDict or a named tuple."""

import dataclasses
import inspect
from functools import lru_cache
from typing import Any, get_type_hints


def is_model_class(kind: Any) -> bool:
    """Whether this is a pydantic model's class. It does not import pydantic, which is slow."""
    return isinstance(kind, type) and hasattr(kind, "model_fields")


def is_record(value: Any) -> bool:
    """Whether this is an instance of a model or a dataclass. The other two kinds are already a dict and a tuple."""
    return is_model_class(type(value)) or dataclasses.is_dataclass(type(value))


def field_values(record: Any) -> dict[str, Any]:
    """The values by field name, a model's extra fields included, of a value for which `is_record` holds. No copies."""
    if is_model_class(type(record)):
        return dict(iter(record))
    return {each.name: getattr(record, each.name) for each in dataclasses.fields(record) if hasattr(record, each.name)}


def required_fields(kind: Any) -> set[str]:
    """The fields of a model's class or a dataclass that have no default."""
    if hasattr(kind, "__pydantic_fields__"):
        return {name for name, field in kind.__pydantic_fields__.items() if field.is_required()}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {each.name for each in fields if each.init and each.default is each.default_factory is dataclasses.MISSING}


def field_types(kind: Any) -> dict[str, Any]:
    """The annotations by field name of a record's class. Empty for any other class or annotation."""
    if not isinstance(kind, type):
        return {}
    if is_model_class(kind):
        return {name: field.annotation for name, field in kind.model_fields.items()}  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(kind):
        return {field.name: _hints(kind).get(field.name, field.type) for field in dataclasses.fields(kind)}
    return dict(_hints(kind))


@lru_cache(maxsize=512)
def input_types(kind: Any) -> dict[str, Any]:
    """As `field_types`, but by every key that validation accepts, such as aliases. Do not change the result."""
    if not is_model_class(kind):
        return _hints(kind)
    by_name = kind.model_config.get("validate_by_name") or kind.model_config.get("populate_by_name")
    types: dict[str, Any] = {}
    for name, field in kind.model_fields.items():
        aliases = getattr(field.validation_alias, "choices", [field.validation_alias or name])
        for alias in [*aliases, name] if by_name else aliases:
            key, *deeper = getattr(alias, "path", [alias])
            if deeper:  # A schema shows a field with an alias path under its own name.
                types.setdefault(key, Any)
            types[name if deeper else key] = field.rebuild_annotation()
    return types


@lru_cache(maxsize=512)
def _hints(kind: type) -> dict[str, Any]:
    """The annotations of a dataclass, TypedDict or named tuple. If one cannot be evaluated, they stay as written."""
    names = getattr(kind, "_fields", ()) if issubclass(kind, tuple) else ()
    if not (names or dataclasses.is_dataclass(kind) or hasattr(kind, "__total__")):
        return {}
    try:
        hints = get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    except (NameError, TypeError, AttributeError, SyntaxError):
        hints = inspect.get_annotations(kind)
    return dict.fromkeys(names, Any) | hints
