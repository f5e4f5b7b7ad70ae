"""The host calls that took effect in code that was then thrown away, so that none is made twice."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, cast

from pydantic import BaseModel

from codeagent.core.errors import ToolError
from codeagent.core.execution import CallOutcome, HostCall
from codeagent.sandbox.values import NotData, dumps
from codeagent.tools import Tool


@dataclass(frozen=True, slots=True, eq=False)
class CallRecord:
    call: HostCall
    outcome: CallOutcome

    @property
    def may_have_taken_effect(self) -> bool:
        return self.outcome.error_type in (None, "TimeoutError")


class Ledger:
    """Serves one piece of code from the `owed` records. What it does not claim stays owed to the next."""

    def __init__(self, owed: Iterable[CallRecord], tools: Mapping[str, Tool[..., Any]]) -> None:
        self._owed = list(owed)
        self._tools = tools
        self._claimed: set[int] = set()
        self._furthest_by_name: dict[str, int] = {}
        self._world_changed = False
        self._positions: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for position, record in enumerate(self._owed):
            for identity in self._identities(record.call):
                self._positions[identity].append(position)

    def claim(self, call: HostCall) -> CallOutcome | None:
        """The recorded outcome of the same call, or None if this one is to be made."""
        if not self._owed:
            return None
        has_effects = self._tools[call.name].side_effects
        position = self._first_unclaimed(call)
        if position is None:
            self._world_changed |= has_effects
            if has_effects:
                self._furthest_by_name[call.name] = len(self._owed)  # A new call comes after all the recorded ones.
            return None
        overtaken_by = [name for name, at in self._furthest_by_name.items() if at > position and name != call.name]
        if not has_effects and (overtaken_by or self._world_changed or self._owed[position].outcome.error_type):
            return None  # Its recorded result is stale or missing, and reading again is harmless.
        if overtaken_by:
            # To make it again could charge twice, and its recorded result could be stale.
            return CallOutcome(
                error_type="ToolError",
                error_message=f"This call of {call.name} was already made, before {overtaken_by[0]}. Keep that order; "
                "a further call after that is really made.",
            )
        self._claimed.add(position)
        if has_effects:
            self._furthest_by_name[call.name] = max(position, self._furthest_by_name.get(call.name, 0))
        return self._owed[position].outcome

    def unclaimed(self) -> list[CallRecord]:
        return [record for position, record in enumerate(self._owed) if position not in self._claimed]

    def after_failure(self, made: Iterable[CallRecord]) -> list[CallRecord]:
        """All that is owed once this code, which really made the calls `made`, is thrown away as well."""
        return [*self._owed, *(record for record in made if record.may_have_taken_effect)]

    def _first_unclaimed(self, call: HostCall) -> int | None:
        queues = [self._positions[identity] for identity in self._identities(call)]
        for queue in queues:
            while queue and queue[0] in self._claimed:
                queue.popleft()
        return min((queue[0] for queue in queues if queue), default=None)

    def _identities(self, call: HostCall) -> list[Hashable]:
        """As written, since validation may draw a new id; and as validated, since `pay(5)` is `pay(amount="5")`."""
        identities = [_as_written(call)]
        with suppress(ToolError, NotData):
            identities.append((call.name, _comparable(self._tools[call.name].bind(call.args, call.kwargs))))
        return identities


class Recording:
    """Serves a step that is run again from the calls that it made, which threads may make in another order."""

    def __init__(self, records: Iterable[CallRecord]) -> None:
        self.left = dict.fromkeys(records)
        self._by_call: defaultdict[Hashable, deque[CallRecord]] = defaultdict(deque)
        for record in self.left:
            self._by_call[_as_written(record.call)].append(record)

    def take(self, call: HostCall) -> CallOutcome | None:
        # With no equal call, the next of that function stands in: its arguments may hold the time, or a fresh id.
        same = self._by_call[_as_written(call)]
        record = same[0] if same else next(iter(self.left), None)
        if record is None or record.call.name != call.name:
            return None
        self._by_call[_as_written(record.call)].popleft()
        del self.left[record]
        return record.outcome


def _as_written(call: HostCall) -> Hashable:
    return call.name, _comparable(call.args), _comparable(call.kwargs)


def _comparable(value: Any) -> Hashable:
    """Equal for equal data, and for nothing else. As JSON, all secrets would be alike, and infinity would be None."""
    if isinstance(value, BaseModel):
        value = {name: item for name, item in value if name in value.model_fields_set}
    elif is_dataclass(type(value)):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Mapping):
        return Mapping, frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, set):
        return frozenset(value)
    with suppress(TypeError):
        hash(value)
        if value == value and not isinstance(value, bool):  # NaN equals nothing, and True equals 1.
            return cast("Hashable", value)
    return dumps(value)
