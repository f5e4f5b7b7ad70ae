"""Two keys of a dict that its type reads as one, of which validation would silently keep the last."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from codeagent.typed.context import KEYS_FORMAT, STRICT_FORMAT, has_rules_of
from codeagent.typed.lenient import MAX_DEPTH
from codeagent.typed.problems import Path, Problem, brief
from codeagent.typed.python_schema import RepairSchema, has_typed_keys
from codeagent.typed.shape import ObjectShape, Shape, Shapes


def merged_key(keys: Collection[Any], validate: Callable[[dict[Any, Any]], dict[Any, Any]]) -> str | None:
    """What to tell the model if `validate` makes one key of two, as of "1" and "01", and so would lose a value."""
    if len(keys) > 1 and has_rules_of(STRICT_FORMAT):
        with suppress(Exception):  # A key that is invalid is reported with the rest of the value.
            if len(kept := validate({key: key for key in keys})) < len(keys):
                last = set(kept.values())
                lost = next(key for key in keys if key not in last)
                [same] = validate({lost: lost})
                return f"The keys {brief(lost)} and {brief(kept[same])} mean the same; give that key once"
    return None


def merged_key_among(value: Mapping[Any, Any], options: Iterable[ObjectShape], *, as_json: bool) -> str | None:
    """The same for a dict that validation may read as any of these options."""
    for option in options:
        problem = option.read_keys and merged_key(value, partial(option.read_keys, as_json=as_json))
        if problem and not _union_keeps_all(value, option, as_json):
            return problem
    return None


def _union_keeps_all(value: Mapping[Any, Any], option: ObjectShape, as_json: bool) -> bool:
    """Which member a union takes depends on the values too, and on whether validation is strict."""
    if option.read_union and has_rules_of(KEYS_FORMAT):
        with suppress(Exception):
            readings = (option.read_union(value, as_json=as_json, strict=each) for each in (None, True))
            return all(isinstance(each, Mapping) and len(each) == len(value) for each in readings)
    return False


def key_shapes(core: Any) -> list[Shape]:
    """For `merged_keys_in`, from a type's core schema. Empty if no two keys could be read as one."""
    if has_typed_keys(core):
        with suppress(Exception):  # A type that has no JSON Schema is validated all the same.
            return [Shapes(RepairSchema().generate(core)).root]
    return []


def merged_keys_in(
    value: Any, shapes: Collection[Shape], path: Path = (), *, as_json: bool = False
) -> Iterator[Problem]:
    """The same at any depth of a Python value that has one of these shapes, and is validated with no repair."""
    if not shapes or len(path) > MAX_DEPTH:
        return
    if isinstance(value, Mapping):
        options = dict.fromkeys(option for shape in shapes for option in shape.objects)
        # A validator of the user's that sees the dict first may merge keys on purpose.
        is_latest = has_rules_of(KEYS_FORMAT)
        checked = (each for each in options if not (each.preprocessed_by_user if is_latest else each.preprocessed))
        if problem := merged_key_among(value, checked, as_json=as_json):
            yield Problem(path, problem)
        others = [each.others for each in options if each.describes_other_keys and not each.fields]
        for key, item in value.items():
            fields = [each.fields[name] for each in options if isinstance(key, str) and (name := each.field_for(key))]
            yield from merged_keys_in(item, fields + others, (*path, key), as_json=as_json)
    elif isinstance(value, list | tuple | deque):
        arrays = dict.fromkeys(array for shape in shapes for array in shape.arrays)
        for at, item in enumerate(value):
            places = [each.leading[at] if at < len(each.leading) else each.items for each in arrays]
            yield from merged_keys_in(item, places, (*path, at), as_json=as_json)
