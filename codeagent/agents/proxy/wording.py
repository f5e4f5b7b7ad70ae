"""Methods and their arguments, as a model reads them."""

from __future__ import annotations

import dataclasses
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from codeagent.agents.describer import Describer
from codeagent.agents.images.encoding import ImageSource, is_pil_image
from codeagent.agents.images.input import ImageAndText
from codeagent.agents.proxy.method import Arguments, Method
from codeagent.core.jsonable import jsonable


def describe_method(method: Method, describer: Describer) -> str:
    parameters = (f"{name}: {describer.describe_type(each)}" for name, each in method.parameter_types.items())
    return "\n".join(filter(None, [f"Method {method.name}{method.outline}", method.doc, *parameters]))


def write_call(method: Method, arguments: Arguments) -> tuple[str, list[ImageSource]]:
    """The call as JSON, and the images that it refers to by number."""
    images: list[ImageSource] = []
    try:
        call = {"method": method.name, "arguments": as_data(arguments, images)}
    except (ValueError, RecursionError) as error:
        raise method.wrong_call(str(error)) from None
    return json.dumps(call, ensure_ascii=False), images


def as_data(value: Any, images: list[ImageSource]) -> Any:
    """The value as JSON data that is the same in every process. Its images are moved to `images`."""
    if isinstance(value, float):  # `jsonable` would make infinity null.
        return value
    if is_pil_image(value) or _is_image_file(value):
        return _numbered(value, images)
    if isinstance(value, ImageAndText):
        return {"text": value.text, "image": None if value.image is None else _numbered(value.image, images)}
    if isinstance(value, BaseModel):
        return as_data(value.model_dump(by_alias=True), images)
    if dataclasses.is_dataclass(value):
        return {each.name: as_data(getattr(value, each.name), images) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return _with_text_keys({key: as_data(item, images) for key, item in value.items()})
    if isinstance(value, set | frozenset):
        return sorted((as_data(item, images) for item in value), key=json.dumps)
    if isinstance(value, list | tuple):
        return [as_data(item, images) for item in value]
    if isinstance(value, Iterator):  # Whatever read it earlier has left it empty.
        raise ValueError("an iterator is taken only for a parameter annotated as Iterable or Iterator; pass a list")
    return jsonable(value)


def _with_text_keys(mapping: dict[Any, Any]) -> dict[str, Any]:
    keys = jsonable(dict.fromkeys(mapping))
    if len(keys) < len(mapping):
        raise ValueError("two keys of a dict are the same as JSON, such as 1 and '1'")
    return dict(zip(keys, mapping.values(), strict=True))


def _numbered(image: ImageSource, images: list[ImageSource]) -> str:
    images.append(image)
    return f"<image {len(images)}>"


def _is_image_file(value: object) -> bool:
    if not isinstance(value, bytes):
        return False
    import PIL.Image

    try:
        PIL.Image.open(io.BytesIO(value), formats=("PNG", "JPEG", "GIF", "WEBP", "TIFF", "AVIF")).close()
    except PIL.UnidentifiedImageError:
        return False
    except Exception:  # A damaged or huge image: the encoder says which.
        return True
    return True
