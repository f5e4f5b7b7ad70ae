"""An answer as the JSON that a client gets: its declared fields, and no record of how it was reached."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from inspect import isabstract
from itertools import starmap
from typing import Any, Union, get_origin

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
from codeagent.teams import Task, Team, Tree, Workflow
from codeagent.teams.member import answer_in
from codeagent.teams.plan import tasks_behind
from codeagent.tools.signature import result_type

_RESULTS = (ParsedResponse, CodeResult, Tree, Response)


def for_a_client(annotation: Any, value: Any) -> Any:
    return _answers_only(_as_declared(value, [annotation]))


def as_planned(result: Any) -> Any:
    """With the results of each plan in it as their tasks declare them. A copy of a plan's dict would not be known."""
    if _tasks_behind(result):
        return _as_declared(result, [])
    if type(result) is dict:
        return {key: as_planned(each) for key, each in result.items()}
    return type(result)(map(as_planned, result)) if type(result) in (list, tuple) else result


def declared_by(worker: object) -> Any:
    """The annotation of what an agent, or the function of a task, answers."""
    match worker:
        case Workflow():
            return worker.output_type
        case Team():
            return Union[tuple(declared_by(each.agent) for each in worker.members)]  # noqa: UP007
        case BaseParsedAgent(output=output) | CodeAgent(output=output) if output:
            return output.annotation
    return result_type(function) if callable(function := getattr(worker, "function", worker)) else Any


def _answers_only(value: Any) -> Any:
    """As JSON data. The results of sub-agents within it lose their drafts, code, output and transcripts."""

    def answer_of(part: Any) -> Any:
        if isinstance(part, CodeResult) and part.status not in (CodeStatus.SUCCESS, CodeStatus.CODING):
            return None
        if _tasks_behind(part):
            return for_a_client(Any, part)
        if isinstance(part, _RESULTS):
            return _answers_only(part.content if isinstance(part, Response) else answer_in(part))
        if isinstance(part, BaseModel) and any(map(_holds_a_result, field_values(part).values())):
            return _answers_only(part.root) if isinstance(part, RootModel) else _with_answers(part)
        return NotImplemented

    return jsonable(value, answer_of)


def _tasks_behind(value: Any) -> Sequence[Task]:
    return (tasks_behind.get() or {}).get(id(value), (None, ()))[1]


def _holds_a_result(value: Any) -> bool:
    return any(isinstance(each, _RESULTS) or _tasks_behind(each) for each in visible_parts(value))


def _with_answers(model: BaseModel) -> Any:
    """The fields that hold no result are left to pydantic, since a serializer may mask them."""
    held = {name: each for name, each in field_values(model).items() if _holds_a_result(each)}
    data = jsonable(model.model_dump(mode="json", by_alias=True, exclude=set(held), fallback=jsonable))
    aliases = {name: field.serialization_alias for name, field in type(model).model_fields.items()}
    answers = {aliases.get(name) or name: _answers_only(held[name]) for name in visible_values(model) if name in held}
    return data | answers if isinstance(data, dict) else data


def _as_declared(value: Any, annotations: list[Any]) -> Any:
    """A copy in which each record has its declared class, and not a subclass. Within a model, pydantic sees to that."""
    if tasks := _tasks_behind(value):
        by_name = {each.name: [declared_by(each.agent)] for each in tasks}
        return {name: _as_declared(as_planned(each), by_name.get(name, [])) for name, each in value.items()}
    declared = [get_origin(kind) or kind for each in annotations for kind in alternatives(each) if kind is not Any]
    if not declared:
        return value

    def part(key: Any, item: Any) -> Any:
        if isinstance(item, str | int | float | None):
            return item
        return _as_declared(item, [kind for each in annotations for kind in part_types(each, value, key)])

    if isinstance(value, Mapping):
        return {key: part(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | deque | Iterator):
        return list(starmap(part, enumerate(value)))
    kind = next((each for each in type(value).__mro__ if each in declared and not isabstract(each)), None)
    if not (kind and is_record(value) and (names := field_types(kind))):
        return value
    narrowed: Any = object.__new__(kind)
    fields = {name: each for name, each in field_values(value).items() if name in names}
    if isinstance(value, BaseModel):
        narrowed.__setstate__(value.__getstate__() | {"__dict__": fields})
        return narrowed
    others = {name: each for name, each in getattr(value, "__dict__", {}).items() if name not in field_values(value)}
    if not (hasattr(kind, "to_dict") or hasattr(kind, "__pydantic_serializer__")):  # These need the fields as they are.
        fields = {name: part(name, each) for name, each in fields.items()}
    for name, each in (others | fields).items():
        object.__setattr__(narrowed, name, each)
    return narrowed
