"""Finds the record of each step of a run, though the agent may since have gained or lost optional steps.

Listing a toolset, asking for approval, and calling a prompt function or a validator are optional. Those that lie
between two other steps of a flow form a gap, within which they are matched by what they ask and not by their order.
A new one takes the flow's next number if the run has not used it, and otherwise a path such as `3/0/1`, the first that
was added before step 3.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable

from codeagent.store.records import StepRecord

OPTIONAL = ("ListTools", "AskApproval", "CallHook")

Place = tuple[int, ...]


class Alignment:
    def __init__(self, recorded: Iterable[StepRecord]) -> None:
        self._unvisited = {record.step: record for record in recorded}
        self.passed: list[StepRecord] = []  # Optional steps that the agent went by without taking them.
        self._is_fresh = not self._unvisited
        self._shifts: Counter[Place] = Counter()  # By flow: how far its records are ahead of its steps.
        self._optional: defaultdict[Place, list[Place]] = defaultdict(list)  # By `_anchor`.
        # The unvisited records by flow and number, so that a wide `Parallel` is not searched once for each branch.
        self._below: dict[Place, dict[int, dict[str, StepRecord]]] = {}
        self._forks: set[Place] = set()
        for record in self._unvisited.values():
            place = record.place
            if record.kind in OPTIONAL:
                self._optional[_anchor(place)].append(place)
            self._forks.update(place[:depth] for depth in record.branches)
            for depth, number in enumerate(place):
                self._below.setdefault(place[:depth], {}).setdefault(number, {})[record.step] = record

    def path_of(self, asked: StepRecord, is_same: Callable[[StepRecord], bool]) -> str:
        """`asked.step` counts the steps that the flow takes now. Call this once for each, in their order."""
        if self._is_fresh or not asked.step:
            return asked.step
        flow = asked.place[:-1]
        number = end = asked.place[-1] + self._shifts[flow]
        while self._is_optional((*flow, end)):
            end += 1
        if asked.kind not in OPTIONAL:
            self._shifts[flow] += end - number
            self.passed += self.gap((*flow, end))
            return path((*flow, end))
        match = next(filter(is_same, self.gap((*flow, end))), None)
        place = match.place if match else self._add((*flow, end))
        if number == end and place != (*flow, end):
            self._shifts[flow] -= 1
        return path(place)

    def visit(self, step: str) -> StepRecord | None:
        if record := self._unvisited.pop(step, None):
            for depth, number in enumerate(place := record.place):
                numbers = self._below[place[:depth]]
                del (records := numbers[number])[step]
                if not records:
                    numbers.pop(number, None)
        return record

    def in_line_with(self, place: Place, branches: Container[int] | None = None) -> list[StepRecord]:
        """The unvisited records that are before or after `place`, and not beside it as recorded and by `branches`."""
        found: list[StepRecord] = []
        for depth, own in enumerate(place):
            if place[:depth] not in self._forks or (branches is not None and depth not in branches):
                for number, records in list(self._below.get(place[:depth], {}).items()):
                    found += [] if number == own else list(records.values())
        return found

    def unvisited(self, *kinds: str) -> list[StepRecord]:
        return [each for each in list(self._unvisited.values()) if each.kind in kinds]

    def still_due(self) -> list[StepRecord]:
        return [each for each in list(self._unvisited.values()) if each.kind not in OPTIONAL]

    def gap(self, place: Place) -> list[StepRecord]:
        """The unvisited optional steps that lead up to `place`, less the approvals that are void."""
        *flow, last = _anchor(place)
        first = last
        while self._is_optional((*flow, first - 1)):
            first -= 1
        places = (each for number in range(first, last + 1) for each in self._optional.get((*flow, number), ()))
        records = (self._unvisited.get(path(each)) for each in places)
        return [record for record in records if record and not (record.outcome or {}).get("void")]

    def is_past(self, place: Place) -> bool:
        """Whether the recorded run went on beyond this step."""
        return any(each.follows(place) for each in self.in_line_with(place))

    def past_verdict(self, approval: StepRecord) -> bool | None:
        """For an approval that has no record: whether its call was made. None if that is still to be decided."""
        place, tool = _anchor(approval.place), approval.effect["tool"]
        below = list(self._below.get(place[:-1], {}).get(place[-1], {}).values())
        inside = [each for each in below if each.kind not in OPTIONAL]
        if not (self.is_past(place) or any(each.place == place and each.kind == "CallTool" for each in inside)):
            return None
        if any(each.kind == "CallTool" and each.effect["name"] == tool for each in inside):
            return True
        denials = (each for each in self.gap(place) if each.outcome == {"result": False})
        return bool(inside) and not any(each.effect["tool"] == tool for each in denials)

    def _is_optional(self, place: Place) -> bool:
        return place in self._optional.get(place, ())

    def _add(self, place: Place) -> Place:
        *flow, number = place
        later = set(self._below.get(tuple(flow), ()))
        # A step whose calls were all denied has no record, and shows only by the steps around it.
        is_used = number in later or (self._is_optional((*flow, number - 1)) and max(later, default=0) > number)
        taken = self._optional[place]
        added = ((*place, 0, count) for count in itertools.count(1))
        taken.append(next(each for each in added if each not in taken) if is_used else place)
        return taken[-1]


def path(place: Place) -> str:
    return "/".join(map(str, place))


def is_added(place: Place) -> bool:
    return place[-2:-1] == (0,)


def _anchor(place: Place) -> Place:
    """The step that an added one comes before. Any other is its own anchor."""
    return place[:-2] if is_added(place) else place
