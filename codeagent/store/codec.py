"""Effects and their results as JSON. Reading it back builds only the types that the caller names."""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from datetime import datetime
from functools import cache, partial
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter

from codeagent.core import errors
from codeagent.core.effects import AttendCode, CallModel, CallTool, ContinueCode, Effect, RunCode
from codeagent.core.errors import AgentError, ErrorCode
from codeagent.core.execution import Attended, CallOutcome, Execution, HostCall
from codeagent.core.jsonable import json_digest
from codeagent.core.messages import Message
from codeagent.core.notes import StartAgent
from codeagent.core.records import is_record
from codeagent.core.text import clip
from codeagent.store.records import Json, is_tagged
from codeagent.typed.equality import compared_fields, same_value

DEEPEST_PLAIN_VALUE = 20
_CONFIG = ConfigDict(extra="forbid", ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")


def to_json(value: Any, kind: Any) -> Any:
    return _adapter(kind).dump_python([value], mode="json", warnings="error")[0]


def _packed_to_json(value: Any, kind: Any) -> Any:
    """For what is known to fit. With `warnings="error"`, pydantic gives up the GIL, which slows many threads."""
    return _adapter(kind).dump_python([value], mode="json")[0]


def from_json(data: Any, kind: Any, *, by_name: bool | None = None) -> Any:
    return _adapter(kind).validate_python([data], by_name=by_name)[0]


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(list[kind], config=_CONFIG)  # A dataclass takes a config only from what contains it.


@cache
def type_argument(subclass: type, generic: type) -> Any:
    """The first argument that `subclass` gives to `generic`, such as the `T` of `Effect[T]`."""
    bases = (base for each in subclass.__mro__ for base in vars(each).get("__orig_bases__", ()))
    found = next((get_args(base)[0] for base in bases if get_origin(base) is generic), Any)
    return Any if isinstance(found, TypeVar) else found


def error_to_json(error: AgentError) -> Json:
    return {"type": type(error).__name__, **AgentError.to_dict(error)}


def error_from_json(data: Json) -> AgentError:
    named = getattr(errors, data["type"], None)
    kind = named if isinstance(named, type) and issubclass(named, AgentError) else AgentError
    error = kind.__new__(kind)
    options = {"code": ErrorCode(data["code"]), "retryable": data["retryable"], "retry_after": data["retry_after"]}
    AgentError.__init__(error, data["message"], **options)
    return error


class _Unstored:
    """Stands for a value that could not be stored. A sandbox refuses it, as it refused the original."""


class Codec:
    """One run's codec. `dumps` and `loads` handle the values that JSON would change, such as tables and tuples."""

    def __init__(self, dumps: Callable[[Any], bytes], loads: Callable[[bytes], Any]) -> None:
        self._dumps = dumps
        self._loads = loads
        self._digests: dict[int, tuple[Message, str]] = {}  # By id(); holding the message keeps its id taken.
        self._stored: set[str] = set()

    def note_history(self, history: Iterable[Message]) -> None:
        """A thread's turns never change and are stored with the thread, so requests neither copy nor hash them."""
        self._digests.update({id(message): (message, "history") for message in history})
        self._stored.add("history")

    def note_reply(self, message: Message) -> None:
        self._stored.add(self._digest(message))

    def note_unwritten(self, request: Json) -> None:
        """The journal holds another request in its place, so a later one has to bring its new messages."""
        self._stored.difference_update(map(json_digest, request["new"]))

    def effect(self, effect: Effect[Any]) -> Json:
        match effect:
            case CallModel():
                return self._request(effect)
            case CallTool(name, args, kwargs, as_text):
                named = {key: self._pack_argument(each) for key, each in kwargs.items()}
                listed, named = _packed_to_json([list(map(self._pack_argument, args)), named], Any)
                return {"name": name, "args": listed, "kwargs": named, "as_text": as_text}
            case ContinueCode() | AttendCode():
                return {}  # It follows from earlier steps.
            case RunCode():
                return self._fields(effect, but="checks")  # The code does the same with them and without.
            case StartAgent(agent, input):  # A digest, since no interceptor has redacted the input yet.
                return {"agent": agent, "input": json_digest(self._outline(input))}
        return self._fields(effect)

    def result_to_json(self, effect_type: type, result: Any) -> Any:
        packed, kind = self._convert(result, self.pack), type_argument(effect_type, Effect)
        return _packed_to_json(packed, kind) if type(packed) is kind is CallOutcome else to_json(packed, kind)

    def result_from_json(self, effect_type: type, data: Any) -> Any:
        return self._convert(from_json(data, type_argument(effect_type, Effect)), self.unpack)

    def pack(self, value: Any) -> Any:
        if _is_plain(value):
            return value
        try:
            return {"$tagged": base64.b64encode(self._dumps(value)).decode(), "shown": clip(repr(value), 1000)}
        except Exception:  # It is not data, or reading its fields ran code of the user's that failed.
            return {"$tagged": None, "shown": f"<{type(value).__name__}>"}

    def _pack_argument(self, value: Any) -> Any:
        """A workflow's function may be given what is not data. A digest then tells one such call from another."""
        packed = self.pack(value)
        is_unstored = is_tagged(packed) and packed["$tagged"] is None
        return packed | {"digest": json_digest(self._outline(value))} if is_unstored else packed

    def _outline(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        """JSON that equal values share, in any process. Of an object that is not data, the class and plain fields."""
        if isinstance(value, float):
            return int(value) if value.is_integer() else value
        if isinstance(value, datetime) and value.tzinfo:
            return {"time": value.timestamp()}
        if value is None or isinstance(value, str) or (isinstance(value, int) and value.bit_length() < 1024):
            return value
        if id(value) in within:
            return {"cycle": within.index(id(value))}
        if len(within) < DEEPEST_PLAIN_VALUE:
            part = partial(self._outline, within=(*within, id(value)))
            if isinstance(value, list | tuple):
                return list(map(part, value))
            if isinstance(value, set | frozenset | Mapping):
                items = value.items() if isinstance(value, Mapping) else value
                return {"unordered": sorted(json_digest(part(each)) for each in items)}
            if is_record(value):
                return part(compared_fields(value))
        with suppress(Exception):
            return {"data": hashlib.sha256(self._dumps(value)).hexdigest()}
        # What the class defines, such as a cached property, may have been filled in one process and not in another.
        own = (each for each in getattr(value, "__dict__", {}).items() if not hasattr(type(value), each[0]))
        plain = {name: each for name, each in own if not name.startswith("_") and type(each) in (str, int)}
        return {"class": type(value).__name__, "fields": sorted(plain.items())}

    def unpack(self, data: Any) -> Any:
        if not is_tagged(data):
            return data
        return _Unstored() if data["$tagged"] is None else self._loads(base64.b64decode(data["$tagged"]))

    def same(self, left: Any, right: Any) -> bool:
        """Whether two pieces of JSON stand for the same data."""
        return left == right or same_value(self._unpacked(left), self._unpacked(right))

    def _unpacked(self, data: Any) -> Any:
        """Equal values may differ in their bytes, as sets have no fixed order."""
        if is_tagged(data):
            return self.unpack(data) if data["$tagged"] else data.get("digest")
        if isinstance(data, dict):
            return {key: self._unpacked(each) for key, each in data.items()}
        return list(map(self._unpacked, data)) if isinstance(data, list) else data

    def _request(self, effect: CallModel) -> Json:
        """Digests of the whole request, and the messages that the journal does not hold yet."""
        request = effect.request
        digests = [self._digest(message) for message in request.messages]
        new = [message for message, each in zip(request.messages, digests, strict=True) if each not in self._stored]
        self._stored.update(digests)
        return {
            "new": [to_json(message, Message) for message in new],
            "request": {
                "messages": json_digest(digests),
                "tools": json_digest([[each.name, each.description, each.parameters] for each in request.tools]),
                "output type": request.output and json_digest(request.output.schema),
                "temperature": request.temperature,
                **self._fields(effect, but="request"),
            },
        }

    def _digest(self, message: Message) -> str:
        if id(message) not in self._digests:
            self._digests[id(message)] = message, json_digest(to_json(message, Message))
        return self._digests[id(message)][1]

    def _fields(self, effect: Effect[Any], but: str = "") -> Json:
        names: list[str] = [each.name for each in fields(effect)] if is_dataclass(effect) else []
        return {name: self._pack_field(getattr(effect, name)) for name in names if name != but}

    def _pack_field(self, value: Any) -> Any:
        if type(value) is dict and all(type(key) is str for key in value):
            return {key: self.pack(each) for key, each in value.items()}
        return self.pack(value)

    @staticmethod
    def _convert(holder: Any, convert: Callable[[Any], Any]) -> Any:
        """Convert the fields that may hold any value."""
        if isinstance(holder, CallOutcome | Execution):
            return replace(holder, value=convert(holder.value))
        if isinstance(holder, Attended):
            return replace(holder, progress=Codec._convert(holder.progress, convert))
        if isinstance(holder, HostCall):
            kwargs = {name: convert(value) for name, value in holder.kwargs.items()}
            return replace(holder, args=tuple(map(convert, holder.args)), kwargs=kwargs)
        return holder


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether JSON gives exactly this value back."""
    kind = type(value)
    if kind in (list, dict) and depth == DEEPEST_PLAIN_VALUE:
        return False
    if kind is list:
        return all(_is_plain(item, depth + 1) for item in value)
    if kind is dict:
        return all(type(key) is str and key != "$tagged" and _is_plain(item, depth + 1) for key, item in value.items())
    if kind is float:
        return math.isfinite(value)
    return value is None or kind in (str, bool) or (kind is int and value.bit_length() < 64)
