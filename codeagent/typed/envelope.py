"""The form in which agents ask for a value: `{"answer": VALUE}`, or `{"answer": {"no_answer": REASON}}`.

The root is an object, as providers require. "No answer" is an alternative to the value and not a field beside it:
a small model under a grammar fills in every field that it is offered.
"""

from __future__ import annotations

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any, Generic, TypeVar

from codeagent.core.errors import NoAnswer, ParseError
from codeagent.core.model import OutputSchema
from codeagent.core.text import clip, printable
from codeagent.typed.output import OutputType
from codeagent.typed.parser import Parsed, fit, read_reply
from codeagent.typed.shape import fold_key, is_attempt_at, is_remark

T = TypeVar("T")

ANSWER = "answer"


@lru_cache(maxsize=512)
def envelope_of(output: OutputType[T]) -> Envelope[T]:
    return Envelope(output)


class Envelope(Generic[T]):
    def __init__(self, output: OutputType[T]) -> None:
        self.output = output
        self.no_answer_key = "no_answer" if not self._is_field("no_answer") else "cannot_give_any_answer"
        self.schema = OutputSchema(ANSWER, self._schema())

    def write(self, value: T) -> str:
        """The reply that a model should write for this value."""
        return json.dumps({ANSWER: self.output.dump(value)}, ensure_ascii=False)

    def read(self, text: str) -> Parsed[T]:
        """The value, in its envelope or bare. Raises `NoAnswer` or `ParseError`."""
        parsed = read_reply(text, self.output.shape, self._open, self._is_attempt)
        if isinstance(parsed.value, NoAnswer):
            raise parsed.value
        return parsed

    def _is_attempt(self, data: Any) -> bool:
        if isinstance(data, dict) and (ANSWER in data or self.no_answer_key in data):
            return True
        return is_attempt_at(data, self.output.shape)

    def _open(self, data: Any) -> Parsed[Any]:
        """A `NoAnswer` is returned, not raised, so that a reply that also holds an answer can be refused."""
        if refusal := self._no_answer(data):
            return Parsed(refusal, json_data=refusal)
        if not isinstance(data, dict):
            return fit(self.output, data)
        data = self._without_blank_reason(data)
        if ANSWER not in data or not all(key == ANSWER or self._is_remark(key) for key in data):
            return self._bare(data)
        if refusal := self._no_answer(data[ANSWER]):
            return Parsed(refusal, json_data=refusal)
        try:
            return fit(self.output, self._without_blank_reason(data[ANSWER]))
        except ParseError:
            if self._may_be_own_key(data[ANSWER]):
                with suppress(ParseError):
                    return fit(self.output, data)
            raise

    def _may_be_own_key(self, content: Any) -> bool:
        """Whether "answer" may be a key of the bare value, as opposed to the envelope of an invalid one."""
        places = [o.fields.get(ANSWER) if o.fields else o.others for o in self.output.shape.objects]
        is_attempt = content is None or (isinstance(content, dict) and is_attempt_at(content, self.output.shape))
        return any(places) and not is_attempt

    def _bare(self, data: dict[str, Any]) -> Parsed[T]:
        parsed = fit(self.output, data)
        if not is_attempt_at(data, self.output.shape):  # A raw schema that requires nothing takes any object.
            raise ParseError(f'The reply is not of the form {{"{ANSWER}": ...}} and has none of the fields.')
        return parsed

    def _no_answer(self, data: Any) -> NoAnswer | None:
        if isinstance(data, list) and len(data) == 1 and isinstance(data[0], dict):
            data = data[0]
        if isinstance(data, str) and data.lower().partition(":")[0].strip() == self.no_answer_key:
            data = {self.no_answer_key: data.partition(":")[2]}
        if not isinstance(data, dict) or self.no_answer_key not in data:
            return None
        reason = data[self.no_answer_key]
        rest = [part for key, part in data.items() if key != self.no_answer_key and key != "reason"]
        if not reason and len(data) > 1:
            return None
        if any(part is not None for part in rest):
            raise ParseError(f'The reply has both an answer and "{self.no_answer_key}"; give one of them.')
        reason = reason if isinstance(reason, str) else data.get("reason")
        return NoAnswer(printable(clip(str(reason or "it gave no reason").strip(), 1000)))

    def _without_blank_reason(self, data: Any) -> Any:
        if isinstance(data, dict) and self.no_answer_key in data:
            return {key: part for key, part in data.items() if key != self.no_answer_key}
        return data

    def _is_field(self, key: str) -> bool:
        return any(fold_key(key) in map(fold_key, option.fields) for option in self.output.shape.objects)

    def _is_remark(self, key: str) -> bool:
        is_map = any(not option.fields for option in self.output.shape.objects)
        return is_remark(key) and not is_map and not self._is_field(key)

    def _schema(self) -> dict[str, Any]:
        value = dict(self.output.normal_schema)
        definitions = value.pop("$defs", None)
        members = value["anyOf"] if value.keys() == {"anyOf"} else [value]
        no_answer = _closed_object(self.no_answer_key, {"type": "string"})
        schema = _closed_object(ANSWER, {"anyOf": [*members, no_answer]})
        return {**schema, "$defs": definitions} if definitions else schema


def _closed_object(key: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": {key: schema}, "required": [key], "additionalProperties": False}
