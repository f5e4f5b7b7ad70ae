"""Values that pass between the steps of a workflow."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from inspect import Parameter
from types import GenericAlias, NoneType
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, SchemaError

from codeagent.core.execution import Opaque
from codeagent.sandbox import values
from codeagent.teams.thoughts import Tree
from codeagent.typed.context import STRICT_FORMAT, has_rules_of
from codeagent.typed.equality import exactly_equal, same_value
from codeagent.typed.keys import key_shapes, merged_keys_in
from codeagent.typed.problems import problems_in

_ANY_CLASS = ConfigDict(arbitrary_types_allowed=True)


class Declared:
    """The annotation of a value. `what` names that value in errors, as in "The input of triage".

    An annotation that pydantic cannot check, such as `CodeResult[int]` or a protocol, counts as `Any`.
    """

    def __init__(self, annotation: Any, what: str = "") -> None:
        self.what = what
        self.annotation: Any = Any if annotation is Parameter.empty else annotation
        try:  # Within a tuple, since a model or a dataclass takes no config from outside.
            held: Any = GenericAlias(tuple, self.annotation)
            self._adapter: TypeAdapter[Any] = TypeAdapter(held, config=_ANY_CLASS)
            self._adapter.rebuild()
            self._key_shapes = key_shapes(self._adapter.core_schema)
        except (PydanticUserError, NameError, SchemaError):
            self.annotation = Any

    def check(self, value: Any, error: type[Exception] = TypeError, *, strict: bool | None = None) -> Any:
        """The value as the declared type."""
        if self.annotation is Any or type(value) is self.annotation:
            return value
        if not (problems := list(merged_keys_in((value,), self._key_shapes))):
            try:
                return self._adapter.validate_python((value,), by_name=True, strict=strict)[0]
            except ValidationError as refusal:
                problems = problems_in(refusal)
        listed = "; ".join(str(each._replace(path=each.path[1:])) for each in problems[:8])
        raise error(f"{self.what}, a {type(value).__name__}, does not fit its annotation. {listed}")

    def storable(self, value: Any) -> Any:
        """The value as data from which `restored` gives it back, since a journal holds no classes."""
        value = self.check(value)
        if type(value) in (str, int, float, bool, NoneType):
            return value
        for as_data in (_as_data, self._as_json):
            with suppress(TypeError, PydanticSerializationError, values.NotData):
                data = as_data(value)
                if same_value(self.restored(data), value, _identical):
                    return data
        raise TypeError(
            f"{self.what}, a {type(value).__name__}, would not come back from the store as it is. Return plain data "
            "or a table, or name its model, dataclass or enum in the function's return annotation."
        )

    def restored(self, data: Any) -> Any:
        """A record that was given to `resume` or `fork` comes from the journal as a stand-in, and not as data."""
        try:
            return self.check(data, strict=False)
        except TypeError:
            return self.check(_as_data(data), strict=False)

    def _as_json(self, value: Any) -> Any:
        """For the types that pydantic reads only from text, such as paths and URLs."""
        if self.annotation is Any:
            raise TypeError("No annotation says what the JSON would stand for.")
        return self._adapter.dump_python((value,), mode="json", warnings="error")[0]


def _as_data(value: Any) -> Any:
    return values.loads(values.dumps(value))


def _identical(left: Any, right: Any) -> bool:
    return type(left) is type(right) and exactly_equal(left, right)


def answers_in(value: Any, *, private_too: bool = False) -> Any:
    """The value with each agent's result in it replaced by the answer alone, without drafts, code or output.

    With `private_too`, what a private agent's code printed is its answer too. Such a value is only for comparing.
    """
    from codeagent.agents.code.attempts import CodeStatus
    from codeagent.agents.code.result import CodeResult
    from codeagent.agents.parsed import ParsedResponse

    if isinstance(value, ParsedResponse):
        return value.obj
    if isinstance(value, Tree) and has_rules_of(STRICT_FORMAT):
        return value.answer
    if isinstance(value, CodeResult):
        if value.status is CodeStatus.CODING:
            return value.written
        answer = value.value
        if isinstance(answer, Opaque | None) and has_rules_of(STRICT_FORMAT):
            answer = value.answer if private_too else value.passed_on
        return None if isinstance(answer, Opaque) else answer
    within = partial(answers_in, private_too=private_too)
    if type(value) is dict:
        return {key: within(each) for key, each in value.items()}
    return type(value)(map(within, value)) if type(value) in (list, tuple) else value
