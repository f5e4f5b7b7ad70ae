"""Data that a lenient type would take, though it is no answer: a tool call, or a field under a misspelt key."""

from __future__ import annotations

import re
from typing import Any

from codeagent.core.text import nearest_names
from codeagent.typed.context import has_rules_of
from codeagent.typed.lenient import MAX_DEPTH
from codeagent.typed.problems import brief
from codeagent.typed.scan import without_reasoning
from codeagent.typed.shape import ObjectShape, Shape, embedded_json, fold_key, is_remark

_LISTS_CALLS = re.compile(r"(?:tool|function)(?:call|use|invocation)s?")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input", "tool_input", "action_input")
_NAME_KEYS = ("name", "tool", "tool_name", "function", "function_name", "action", "method")
_CALL_LABELS = {"id", "type", "call_id", "index"}
# A tool whose whole name is made of these words gives the answer: `final_answer` does, and `search_results` does not.
_ANSWERING = (
    r"(?:answer|data|extract|final|format|give|json|output|print|provide|reply|respond|response|results?|return"
    r"|structured|submit)*"
)
# How models write a call in their text: as code, in Llama's and Mistral's templates, and as a ReAct step.
_WRITTEN_CALL = (
    r"^(?:(\w++)\(|<function=([\w.-]++)>|\[TOOL_CALLS\]([\w.-]++)(?:\[ARGS\])?|Action: ([\w.-]++)\s++Action Input:)"
    r"\s*+\{"
)
_NESTED = (dict, list)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


def call_in_place_of_data(value: dict[str, Any], shape: Shape) -> str | None:
    """What to tell the model, if the object is about calling tools."""
    if not has_rules_of(3):
        return None
    if tool := _other_tool_called(value, shape):
        return _not_the_answer(tool)
    if any(calls in ([], "[]", None) for calls in _listed_calls(value, shape)):
        return "This says that no tool is called; give the answer itself"
    return None


def call_in_text(text: str, shape: Shape) -> str | None:
    """The same for a call such as `search({"query": "x"})`, whose arguments would be found as JSON."""
    options = shape.records
    if not (has_rules_of(3) and options) or any(each.required or not each.fields for each in options):
        return None
    names = ("".join(groups) for groups in re.findall(_WRITTEN_CALL, without_reasoning(text), re.MULTILINE))
    return next((_not_the_answer(name) for name in names if not _is_named_as_answer(name, options)), None)


def _not_the_answer(tool: str) -> str:
    return f"This is a call of the tool {brief(tool)}; give the answer itself"


def _listed_calls(value: dict[str, Any], shape: Shape) -> list[Any]:
    """What the object has under a key such as `tool_calls`, if none of its keys belongs to the type."""
    if not all(each.fields for each in shape.objects) or any(map(shape.has_field, value)):
        return []
    return [part for key, part in value.items() if _LISTS_CALLS.fullmatch(fold_key(key))]


def _other_tool_called(value: dict[str, Any], shape: Shape) -> str | None:
    """The tool's name, if the object is a call that cannot be taken for a call that gives the answer."""
    value = _as_a_full_call(value, shape)
    name_key = next((key for key in _NAME_KEYS if isinstance(value.get(key), str)), None)
    arguments_key = next((key for key in _ARGUMENT_KEYS if key in value), None)
    if name_key is None or arguments_key is None:
        return None
    if not all(map(is_remark, value.keys() - {name_key, arguments_key, *_CALL_LABELS})):
        return None
    arguments, name = value[arguments_key], str(value[name_key])
    if arguments_key == "arguments" and arguments in (None, ""):
        arguments = {}
    arguments = embedded_json(arguments) if isinstance(arguments, str) else arguments
    options = shape.records
    if not isinstance(arguments, dict) or shape.has_field(arguments_key) or not all(each.fields for each in options):
        return None
    given = [{option.field_for(key) for key in arguments} for option in options]
    # A type whose fields all have defaults is filled by any call that shares a key with it, so only the name can tell.
    if any(option.required and option.required <= keys for option, keys in zip(options, given, strict=True)):
        return None
    return None if _is_named_as_answer(name, options) else name


def _as_a_full_call(value: dict[str, Any], shape: Shape) -> dict[str, Any]:
    """`{"tool": "search", "query": "x"}` is a call. So is `{"search": {...}}` if the type lacks some of its keys."""
    if any(key in value for key in _ARGUMENT_KEYS):
        return value
    for key, part in value.items():
        if key in ("tool", "tool_name", "function_name") and not shape.has_field(key):
            return {"name": part, "arguments": {other: value[other] for other in value.keys() - {key}}}
        is_wrapper = len(value) == 1 and isinstance(part, dict) and not shape.has_field(key)
        if is_wrapper and any(map(shape.has_field, part)) and not all(map(shape.has_field, part)):
            return {"name": key, "arguments": part}
    return value


def _is_named_as_answer(name: str, options: list[ObjectShape]) -> bool:
    """As `final_answer` is, and for the type `Person`, `Person` and `extract_person`."""
    titles = ["", *(fold_key(each.title) for each in options)]
    return any(re.fullmatch(_ANSWERING, fold_key(name).replace(title, "", 1)) for title in titles)


def field_misspelt(key: str, value: Any, absent: list[str]) -> str | None:
    """The absent field whose name is close to this unknown key."""
    if value is None or is_remark(key) or (key, value) == ("type", "object"):
        return None
    return next(iter(nearest_names(key, absent, cutoff=0.75)), None)


def holds_mistake(value: Any, shape: Shape, depth: int = MAX_DEPTH) -> bool:
    """For a raw schema, which takes unknown keys: whether data that it accepts still needs mending or refusing."""
    if depth == 0 or not isinstance(value, dict | list) or not has_rules_of(3):
        return False
    if isinstance(value, list):
        return bool(shape.arrays) and any(
            all(
                holds_mistake(item, (array.leading[at : at + 1] or [array.items])[0], depth - 1)
                for array in shape.arrays
            )
            for at, item in enumerate(value)
            if type(item) in _NESTED
        )
    if not shape.objects:
        return False
    if len(shape.objects) == 1 and value.keys() <= (fields := shape.objects[0].fields).keys():  # The usual case.
        return any(holds_mistake(item, fields[key], depth - 1) for key, item in value.items() if type(item) in _NESTED)
    if _other_tool_called(value, shape) or _listed_calls(value, shape):
        return True
    fitting = [each for each in shape.objects if each.required <= value.keys()] or shape.objects
    option = max(fitting, key=lambda each: len(value.keys() & each.fields.keys()) if each.fields else len(value))
    absent = [name for name in option.fields if name not in value]
    for key, item in value.items():
        is_unknown = absent and not option.describes_other_keys and not any(key in each.fields for each in fitting)
        if is_unknown and (option.field_for(key) in absent or field_misspelt(key, item, absent)):
            return True
        if is_unknown and item is not None and any(_is_respelling(key, name) for name in absent):
            return True
        if holds_mistake(item, option.fields.get(key) or option.others, depth - 1):
            return True
    return False


def _is_respelling(key: str, name: str) -> bool:
    """Whether one is the other with letters swapped or with more words, as `email_address` is for `email`."""
    fewer, more = sorted(({word.lower() for word in _WORD.findall(each)} for each in (key, name)), key=len)
    return sorted(key) == sorted(name) or (bool(fewer) and fewer <= more)
