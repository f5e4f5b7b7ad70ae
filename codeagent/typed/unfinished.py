"""The data of a reply that is still arriving, as its type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from types import NoneType
from typing import Any, Union, get_args, get_origin

from pydantic import AliasPath, BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from codeagent.core.annotations import alternatives, part_types
from codeagent.core.errors import ConfigurationError, ParseError
from codeagent.core.records import is_model_class
from codeagent.typed.output import OutputType, output_type


def so_far(data: Any, output: OutputType[Any]) -> Any:
    """Pydantic models become instances, also in a list, a dict or a union. Other types stay plain data."""
    return root.typed(data, is_open=True) if (root := _root(output)) else data


@lru_cache(maxsize=128)
def _root(output: OutputType[Any]) -> _Place | None:
    return _Place(output.annotation) if _holds_model(output.annotation) else None


def _holds_model(annotation: Any, depth: int = 8) -> bool:
    parts = (part for member in alternatives(annotation) for part in (member, *get_args(member)))
    return depth > 0 and any(
        is_model_class(part) or (part is not annotation and _holds_model(part, depth - 1)) for part in parts
    )


class _Place:
    """A place in a type. Only the last part of an open value is open too."""

    def __init__(self, annotation: Any) -> None:
        kinds = [each for each in alternatives(annotation) if each is not NoneType]
        self._annotation = annotation
        self._kind: Any = kinds[0] if len(kinds) == 1 else None
        self._is_model = len(kinds) == 1 and is_model_class(kinds[0]) and not kinds[0].__pydantic_root_model__
        self._is_list = get_origin(self._kind) in (list, Sequence)
        self._is_map = get_origin(self._kind) in (dict, Mapping)
        self._grows = self._is_model or all(get_origin(each) in (list, Sequence, dict, Mapping) for each in kinds)

    def typed(self, value: Any, *, is_open: bool) -> Any:
        """What is whole is validated. What is open or not valid is built from its parts."""
        if value is None or type(value) is self._annotation:
            return value
        if not (is_open and self._grows and isinstance(value, dict | list)):
            with suppress(ParseError, ConfigurationError):
                return output_type(self._annotation).validate(value)
        if isinstance(value, dict):
            if self._is_model:
                return self._constructed(value)
            keys = [self._arguments[0].typed(key, is_open=False) for key in value] if self._is_map else value
            return dict(zip(keys, self._parts(value, list(value)), strict=True))
        if not isinstance(value, list):
            return value
        if self._is_list and value:
            with suppress(ParseError, ConfigurationError):
                whole = output_type(self._kind).validate(value[:-1])
                return [*whole, self._arguments[0].typed(value[-1], is_open=True)]
        parts = self._parts(value, range(len(value)))
        return tuple(parts) if get_origin(self._kind) is tuple else parts

    def _parts(self, value: Any, keys: Sequence[Any]) -> list[Any]:
        def place(key: Any) -> _Place:
            if self._is_list or self._is_map:
                return self._arguments[-1]
            return _Place(Union[tuple(part_types(self._annotation, value, key)) or Any])  # noqa: UP007

        return [place(key).typed(value[key], is_open=key == keys[-1]) for key in keys]

    def _constructed(self, data: dict[str, Any]) -> BaseModel:
        """A field that has not come yet has its default, or is an empty model or None."""
        values, extras, last = {}, dict(data), next(reversed(data), None)
        for name, field, paths, place in self._fields:
            for path in paths:
                if (value := path.search_dict_for_path(data)) is not PydanticUndefined:
                    values[name] = place.typed(value, is_open=path.path[0] == last)
                    extras.pop(str(path.path[0]), None)
                    break
            else:
                if field.is_required():
                    values[name] = (
                        place._constructed({}) if place._is_model and place._kind is field.annotation else None
                    )
                else:
                    needs_others = field.default_factory_takes_validated_data
                    values[name] = None if needs_others else field.get_default(call_default_factory=True)
        instance: BaseModel = self._kind.model_construct(**values)
        vars(instance).update(values)  # One field's name may be the alias of another.
        if instance.model_extra is not None:
            instance.model_extra.update(extras)
        return instance

    @cached_property
    def _arguments(self) -> list[_Place]:
        return [_Place(each) for each in get_args(self._kind) or [Any]]

    @cached_property
    def _fields(self) -> list[tuple[str, FieldInfo, list[AliasPath], _Place]]:
        fields = []
        for name, field in self._kind.model_fields.items():
            aliases = (*getattr(field.validation_alias, "choices", [field.validation_alias or name]), name)
            paths = [each if isinstance(each, AliasPath) else AliasPath(each) for each in aliases]
            fields.append((name, field, paths, _Place(field.annotation)))
        return fields
