"""Unfinished JSON data as instances of the user's models, built by instructor's `Partial`."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any, get_args

from pydantic import BaseModel, create_model

from codeagent.core.errors import ParseError
from codeagent.core.records import field_types, is_model_class
from codeagent.typed.output import OutputType, output_type
from codeagent.typed.shape import Shape


def as_partial(data: Any, output: OutputType[Any]) -> Any:
    """Pydantic models become instances, also in a list, a dict or beside None. Other types stay plain data."""
    if (holder := _holder(output)) is None:
        return data
    unclosed = json.dumps({"value": data}).rstrip("}]")  # instructor would validate a closed object as complete.
    *_, partial = holder.model_from_chunks([unclosed])
    _type_fields(partial.value)
    return partial.value


def ends_in_free_text(data: Any, shape: Shape) -> bool:
    """Whether the place of the last scalar in the data takes any string."""
    places = {shape}
    while data and isinstance(data, dict | list):
        if isinstance(data, list):
            data, places = data[-1], {array.items for place in places for array in place.arrays}
        else:
            key = next(reversed(data))
            options = [option for place in places for option in place.objects]
            fields = {option.fields[name] for option in options if (name := option.field_for(key))}
            data, places = data[key], fields or {option.others for option in options}
    return any(place.free_text for place in places)


@lru_cache(maxsize=128)
def _holder(output: OutputType[Any]) -> Any:
    """`Partial` takes only a model, so the value is made the field of one."""
    annotation = output.annotation
    if not any(map(is_model_class, (annotation, *get_args(annotation)))):
        return None
    from instructor import Partial

    return Partial[create_model("Holder", value=(annotation, ...))]


def _type_fields(value: Any) -> None:
    """instructor leaves the dates, decimals and enums of an unfinished object as strings."""
    if isinstance(value, list | dict) and value:
        _type_fields(value[-1] if isinstance(value, list) else value[next(reversed(value))])
    elif isinstance(value, BaseModel):
        for name, annotation in field_types(type(value)).items():
            part = getattr(value, name)
            if type(part) is str and annotation is not str:
                with suppress(ParseError):
                    vars(value)[name] = output_type(annotation).validate(part)
            else:
                _type_fields(part)
