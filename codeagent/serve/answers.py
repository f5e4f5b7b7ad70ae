"""An answer as the JSON that a client gets: its declared fields, and no record of how it was reached."""

from collections import deque
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from contextvars import ContextVar
from inspect import Parameter, isabstract
from types import NoneType, SimpleNamespace
from typing import Any, TypedDict, get_args, get_origin

from pydantic import BaseModel, RootModel

from codeagent.agents.code.agent import CodeAgent
from codeagent.agents.code.attempts import CodeStatus
from codeagent.agents.code.result import CodeResult
from codeagent.agents.parsed import BaseParsedAgent, ParsedResponse
from codeagent.core.annotations import alternatives, part_types
from codeagent.core.hidden import visible_parts, visible_values
from codeagent.core.jsonable import jsonable
from codeagent.core.records import field_types, field_values, is_record
from codeagent.core.response import Response
from codeagent.core.run import on_result
from codeagent.teams import Plan, Tree, Workflow
from codeagent.teams.member import answer_in
from codeagent.tools.signature import result_type

_RESULTS = (ParsedResponse, CodeResult, Tree, Response)
_LEAVES = (str, int, float, NoneType, *_RESULTS)

# By id: what sub-agents and steps gave as less than it is, and its annotations. While it is held, its id is its own.
_noted: ContextVar[dict[int, tuple[Any, list[Any]]]] = ContextVar("noted")


def note_declarations() -> None:
    """For the run that starts next. A record then keeps its declaration wherever a workflow puts it."""
    _noted.set({})
    on_result.set(_note)


def for_a_client(annotation: Any, value: Any) -> Any:
    return _answers_only(_as_declared(value, [annotation]) if _noted.get({}) or _may_hide(annotation) else value)


def declared_by(worker: object) -> Any:
    """The annotation of what an agent, a step or the function of a task answers."""
    match worker:
        case Workflow():
            return worker.output_type
        case Plan(tasks=tuple(tasks)):
            return TypedDict("Results", {each.name: declared_by(each.agent) for each in tasks})  # type: ignore[operator]
        case BaseParsedAgent(output=output) | CodeAgent(output=output) if output:
            return output.annotation
    return result_type(function) if callable(function := getattr(worker, "function", worker)) else Any


def _answers_only(value: Any) -> Any:
    """As JSON data. The results of sub-agents within it lose their drafts, code, output and transcripts."""

    def answer_of(part: Any) -> Any:
        if _has_failed(part):
            return None
        if isinstance(part, _RESULTS):
            return for_a_client(Any, part.content if isinstance(part, Response) else answer_in(part))
        if isinstance(part, BaseModel) and any(map(_holds_a_result, field_values(part).values())):
            return _field_of(part, "root") if isinstance(part, RootModel) else _with_answers(part)
        return NotImplemented

    return jsonable(value, answer_of)


def _has_failed(value: Any) -> bool:
    return isinstance(value, CodeResult) and value.status not in (CodeStatus.SUCCESS, CodeStatus.CODING)


def _holds_a_result(value: Any) -> bool:
    return any(isinstance(each, _RESULTS) for each in visible_parts(value))


def _with_answers(model: BaseModel) -> Any:
    """The fields that hold no result are left to pydantic, since a serializer may mask them."""
    held = {name for name, each in field_values(model).items() if _holds_a_result(each)}
    data = jsonable(model.model_dump(mode="json", by_alias=True, exclude=held, fallback=jsonable))
    aliases = {name: field.serialization_alias for name, field in type(model).model_fields.items()}
    answers = {aliases.get(name) or name: _field_of(model, name) for name in visible_values(model) if name in held}
    return data | answers if isinstance(data, dict) else data


def _field_of(model: BaseModel, name: str) -> Any:
    return for_a_client(field_types(type(model)).get(name, Any), field_values(model)[name])


def _may_hide(annotation: Any) -> bool:
    """Whether it names a record class that has a subclass. If not, a large value need not be walked."""
    kinds = alternatives(annotation)
    for kind in kinds:
        fields = field_types(origin := get_origin(kind) or kind)
        if fields and type.__subclasses__(origin):
            return True
        kinds += [
            each for part in (*get_args(kind), *fields.values()) for each in alternatives(part) if each not in kinds
        ]
    return False


def _note(worker: object, result: Any) -> None:
    """Of two declarations of one record, the narrower holds, whichever comes first."""
    if not _may_hide(declared := declared_by(worker)):
        return
    is_wrapped = isinstance(result, ParsedResponse | CodeResult) and not _has_failed(result)
    waiting = [(answer_in(result) if is_wrapped else result, [declared])]
    noted, seen = _noted.get(), dict[int, list[Any]]()
    while waiting:
        value, annotations = waiting.pop()
        if isinstance(value, _LEAVES) or not _classes(annotations) or annotations in seen.setdefault(id(value), []):
            continue
        seen[id(value)].append(annotations)
        if isinstance(value, Iterator):  # It can be read only once.
            noted.setdefault(id(value), (value, annotations))
            continue
        if (kind := _class_of(value, annotations)) not in (None, type(value)):
            noted[id(value)] = value, [max([kind, *_notes_on(value)], key=type(value).__mro__.index)]
        waiting += [(each, _types_of(key, value, annotations)) for key, each in _parts(value).items()]


def _as_declared(value: Any, annotations: list[Any], *, is_dumped: bool = False) -> Any:
    """With each record as the class that its place declares, or else as it was noted, and not as a subclass.

    Within a record that `is_dumped` by its own class, the declared places are left to that, which needs them whole.
    """
    has_notes = bool(_noted.get({}))
    if isinstance(value, _LEAVES) or not (has_notes or _classes(annotations)):
        return value
    kind = _class_of(value, annotations)
    if kind and is_dumped:
        kind = type(value)
    elif not kind:
        annotations = [*annotations, *_notes_on(value)]
        kind, is_dumped = _class_of(value, annotations) or type(value), is_dumped and not is_record(value)
    if is_record(value) and (hasattr(kind, "to_dict") or hasattr(kind, "__pydantic_serializer__")):
        annotations, is_dumped = [kind], True
    given, dropped = _parts(value), field_types(type(value)).keys() - field_types(kind).keys()
    parts = {key: each for key, each in given.items() if key not in dropped}
    unsent = {name for name, each in getattr(kind, "__pydantic_fields__", {}).items() if each.exclude}  # May be cyclic.
    for key in parts if has_notes or not is_dumped else ():
        if not (isinstance(parts[key], _LEAVES) or key in unsent):
            parts[key] = _as_declared(parts[key], _types_of(key, value, annotations), is_dumped=is_dumped)
    if isinstance(value, Iterator):
        return iter(parts.values())
    if kind is type(value) and all(each is given[key] for key, each in parts.items()):
        return value
    if is_record(value):
        return _copied(value, kind, parts)
    if isinstance(value, Mapping | SimpleNamespace):
        return parts
    return (tuple if isinstance(value, tuple) else list)(parts.values())


def _copied(record: Any, kind: type, fields: dict[str, Any]) -> Any:
    copy: Any = object.__new__(kind)
    if isinstance(record, BaseModel):
        own = {name: fields[name] for name in field_types(kind) if name in fields}
        extra = {name: fields[name] for name in record.model_extra or ()}
        copy.__setstate__(record.__getstate__() | {"__dict__": own, "__pydantic_extra__": extra})
        return copy
    others = {name: each for name, each in getattr(record, "__dict__", {}).items() if name not in field_values(record)}
    for name, each in (others | fields).items():
        object.__setattr__(copy, name, each)
    return copy


def _notes_on(value: Any) -> list[Any]:
    return _noted.get({}).get(id(value), (value, []))[1]


def _classes(annotations: list[Any]) -> list[Any]:
    kinds = (get_origin(kind) or kind for each in annotations for kind in alternatives(each))
    return [kind for kind in kinds if kind is not Any and kind is not Parameter.empty]


def _class_of(value: Any, annotations: list[Any]) -> type | None:
    """The nearest declared class of a record. None if that hides nothing."""
    declared = _classes(annotations) if is_record(value) else ()
    kind = next((each for each in type(value).__mro__ if each in declared and not isabstract(each)), None)
    return kind if field_types(kind) else None


def _parts(value: Any) -> Mapping[Any, Any]:
    if is_record(value):
        return field_values(value)
    if isinstance(value, list | tuple | set | frozenset | deque | ValuesView | ItemsView | Iterator):
        return dict(enumerate(value))
    return vars(value) if type(value) is SimpleNamespace else dict(value) if isinstance(value, Mapping) else {}


def _types_of(key: Any, value: Any, annotations: list[Any]) -> list[Any]:
    found = [kind for each in annotations for kind in part_types(each, value, key)]
    return [kind for at, kind in enumerate(found) if kind not in found[:at]]
