"""The host calls that took effect in code that was then thrown away, so that none is made twice."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from codeagent.core.errors import ToolError
from codeagent.core.execution import CallOutcome, HostCall
from codeagent.core.jsonable import jsonable
from codeagent.sandbox.values import dumps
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
        self._positions: defaultdict[tuple[str, object], deque[int]] = defaultdict(deque)
        for position, record in enumerate(self._owed):
            self._positions[self._identity(record.call)].append(position)

    def claim(self, call: HostCall) -> CallOutcome | None:
        """The recorded outcome of the same call, or None if this one is to be made."""
        if not self._owed:
            return None
        has_effects = self._tools[call.name].side_effects
        positions = self._positions.get(self._identity(call))
        if not positions:
            self._world_changed |= has_effects
            return None
        overtaken_by = [name for name, at in self._furthest_by_name.items() if at > positions[0] and name != call.name]
        if not has_effects and (overtaken_by or self._world_changed):
            return None  # Its recorded result may be stale, and reading again is harmless.
        if overtaken_by:
            # To make it again could charge twice, and its recorded result could be stale.
            return CallOutcome(
                error_type="ToolError",
                error_message=f"This call of {call.name} was already made, before {overtaken_by[0]}. Keep that order.",
            )
        position = positions.popleft()
        self._claimed.add(position)
        if has_effects:
            self._furthest_by_name[call.name] = max(position, self._furthest_by_name.get(call.name, 0))
        return self._owed[position].outcome

    def unclaimed(self) -> list[CallRecord]:
        return [record for position, record in enumerate(self._owed) if position not in self._claimed]

    def after_failure(self, made: Iterable[CallRecord]) -> list[CallRecord]:
        """All that is owed once this code, which really made the calls `made`, is thrown away as well."""
        return [*self._owed, *(record for record in made if record.may_have_taken_effect)]

    def _identity(self, call: HostCall) -> tuple[str, object]:
        """The same for `pay(5)` and `pay(amount=5.0)`."""
        try:
            arguments = self._tools[call.name].bind(call.args, call.kwargs)
            return call.name, json.dumps(jsonable(arguments), sort_keys=True)
        except (ToolError, ValueError):
            return call.name, dumps([call.args, call.kwargs])
