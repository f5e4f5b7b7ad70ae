"""The host calls that took effect in code that was then thrown away, so that none is made twice."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from codeagent.core.errors import ToolError
from codeagent.core.execution import CallOutcome, HostCall
from codeagent.core.run import RunTool
from codeagent.sandbox.values import NotData, dumps
from codeagent.typed.context import with_context
from codeagent.typed.equality import value_key

# The ends of the two refusals. They hold no value, so a private model may be told them as well.
KEEP_THE_ORDER = "Keep that order; a further call after that is really made."
REPEAT_IT = (
    "Repeat that call exactly, which only gives its result again. A further call after that is really made. "
    "If you cannot give the same arguments, leave the call out: it has taken effect."
)


@dataclass(frozen=True, slots=True, eq=False)
class CallRecord:
    call: HostCall
    outcome: CallOutcome


class Ledger:
    """Answers one piece of code from the calls of `discarded` code. Those that it does not repeat pass to the next.

    Unless it is `lenient`, a function with side effects takes no new call while a discarded one is unclaimed.
    """

    def __init__(
        self,
        discarded: Iterable[CallRecord],
        tools: Mapping[str, RunTool],
        *,
        lenient: bool = False,
        context: object = None,
    ) -> None:
        self._discarded = list(discarded)
        self._tools = tools
        self._context = context
        self._lenient = lenient
        self._claimed: set[int] = set()
        self._furthest_by_name: dict[str, int] = {}
        self._world_changed = False
        self._positions: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for position, record in enumerate(self._discarded):
            for identity in [record.call.name, *self._identities(record.call)]:
                self._positions[identity].append(position)

    def claim(self, call: HostCall) -> CallOutcome | None:
        """The recorded outcome of the same call, or a refusal, or None if this one is to be made."""
        if not self._discarded:
            return None
        has_effects = call.name not in self._tools or self._tools[call.name].side_effects
        position = self._first_unclaimed(self._identities(call))
        if position is None:
            return self._new_call_with_effects(call) if has_effects else None
        overtaken_by = [name for name, at in self._furthest_by_name.items() if at > position and name != call.name]
        if not has_effects and (overtaken_by or self._world_changed or self._discarded[position].outcome.error_type):
            return None  # Its recorded result is stale or missing, and reading again is harmless.
        if overtaken_by := [name for name in overtaken_by if not self._were_in_threads(position, name, call)]:
            # To make it again could charge twice, and its recorded result could be stale.
            return _refusal(f"This call of {call.name} was already made, before {overtaken_by[0]}. {KEEP_THE_ORDER}")
        self._claimed.add(position)
        if has_effects:
            self._furthest_by_name[call.name] = max(position, self._furthest_by_name.get(call.name, 0))
        return self._discarded[position].outcome

    def _were_in_threads(self, position: int, overtaker: str, call: HostCall) -> bool:
        """Calls from threads had no order to keep."""
        at = self._furthest_by_name[overtaker]
        other = self._discarded[at].call if at < len(self._discarded) else call
        return bool(self._discarded[position].call.ticket and other.ticket)

    def _new_call_with_effects(self, call: HostCall) -> CallOutcome | None:
        if not self._lenient and (position := self._first_unclaimed([call.name])) is not None:
            # This may be that call again, with a fresh id or the present time among its arguments.
            earlier = self._discarded[position]
            return _refusal(
                f"This call of {call.name} was not made, because failed code already made one with other arguments: "
                f"{earlier.call.with_outcome(earlier.outcome)}. {REPEAT_IT}"
            )
        self._world_changed = True
        self._furthest_by_name[call.name] = len(self._discarded)  # A new call comes after all the recorded ones.
        return None

    def unclaimed(self) -> list[CallRecord]:
        return [record for position, record in enumerate(self._discarded) if position not in self._claimed]

    def after_failure(self, made: Iterable[CallRecord]) -> list[CallRecord]:
        """The discarded calls once this code, which really made the calls `made`, is discarded as well."""
        return [*self._discarded, *(record for record in made if record.outcome.may_have_taken_effect)]

    def _first_unclaimed(self, identities: Iterable[Hashable]) -> int | None:
        queues = [self._positions[identity] for identity in identities]
        for queue in queues:
            while queue and queue[0] in self._claimed:
                queue.popleft()
        return min((queue[0] for queue in queues if queue), default=None)

    def _identities(self, call: HostCall) -> list[Hashable]:
        """A call is known as written, since validation may draw a new id, and as validated: `pay(5)` is `pay("5")`."""
        identities = [_as_written(call)]
        if tool := self._tools.get(call.name):  # It may have been removed before a resume.
            with suppress(ToolError, NotData):
                identities.append((call.name, _key(with_context(self._context, tool.bind, call.args, call.kwargs))))
        return identities


class Recording:
    """Answers code that is run again from the calls that it made, which threads may make in another order.

    A result goes only to a call with the same arguments. If `lenient`, the next call of that function will do.
    """

    def __init__(self, records: Iterable[CallRecord], *, lenient: bool = False) -> None:
        self.left = dict.fromkeys(records)
        self._lenient = lenient
        self._by_call: defaultdict[Hashable, deque[CallRecord]] = defaultdict(deque)
        for record in self.left:
            self._by_call[_as_written(record.call)].append(record)

    def take(self, call: HostCall) -> CallOutcome | None:
        if not self.left:
            return None
        same = self._by_call[_as_written(call)]
        record = same[0] if same else next(iter(self.left))
        if not (same or (self._lenient and record.call.name == call.name)):
            return None
        self._by_call[_as_written(record.call)].popleft()
        del self.left[record]
        return record.outcome


def _refusal(message: str) -> CallOutcome:
    return CallOutcome(error_type="ToolError", error_message=message)


def _as_written(call: HostCall) -> Hashable:
    return call.name, _key(call.args), _key(call.kwargs)


def _key(value: Any) -> Hashable:
    return value_key(value, dumps)
