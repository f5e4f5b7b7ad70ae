"""Two keys of a dict that its type reads as one, of which validation would silently keep the last."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from codeagent.typed.context import STRICT_FORMAT, has_rules_of
from codeagent.typed.lenient import MAX_DEPTH
from codeagent.typed.problems import Path, Problem, brief
from codeagent.typed.python_schema import RepairSchema, has_typed_keys
from codeagent.typed.shape import Shape, Shapes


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
        for read in (each.read_keys for each in options if each.read_keys and not each.preprocessed):
            if problem := merged_key(value, partial(read, as_json=as_json)):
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
