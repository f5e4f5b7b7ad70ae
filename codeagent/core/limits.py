"""What a run may spend, and the count of what it has."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from operator import attrgetter

from codeagent.core.errors import ConfigurationError, ErrorCode, LimitExceeded
from codeagent.core.model import Model
from codeagent.core.settings import checked_number
from codeagent.core.usage import NO_USAGE, Usage

DEFAULTS = {"seconds": 1800.0, "model_calls": 50, "tool_calls": 10_000, "tokens": 2_000_000, "dollars": float("inf")}
_CODES = {"seconds": ErrorCode.AGENT_TIMEOUT, "model_calls": ErrorCode.AGENT_MAX_ITERATIONS}
_DEADLINE: Callable[[Budget], float] = attrgetter("_deadline")
# Windows' clock ticks every 16 ms and uvloop's every 1 ms, so a wait for the deadline can end with some time left.
_CLOCK_ERROR = 2 * max(time.get_clock_info("monotonic").resolution, 0.001)


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Caps on one run, its sub-agents included. None leaves the default in force."""

    seconds: float | None = None
    model_calls: int | None = None
    tool_calls: int | None = None
    tokens: int | None = None
    dollars: float | None = None

    def __post_init__(self) -> None:
        for name in DEFAULTS:
            checked_number(name, self.cap(name))

    def cap(self, name: str) -> float:
        value: float | None = getattr(self, name)
        return DEFAULTS[name] if value is None else value

    def tightened(self, other: Limits | None) -> Limits:
        if other is None:
            return self
        caps = {each.name: getattr(self, each.name) for each in fields(self)}
        for name in caps:
            if (wanted := getattr(other, name)) is not None:
                caps[name] = min(wanted, self.cap(name))
        return Limits(**caps)


def with_default_calls(limits: Limits | None, model_calls: int) -> Limits:
    """For an agent that needs more model calls than most. A limit that the user gave stands."""
    limits = limits or Limits()
    return replace(limits, model_calls=model_calls) if limits.model_calls is None else limits


def require_price(model: Model) -> None:
    if model.cost(Usage(input_tokens=1, output_tokens=1)) is None:
        raise ConfigurationError(
            f"Limits(dollars=...) cannot be kept, because the price of {model.id} is not known. "
            "Use Limits(tokens=...) with this model."
        )


class Budget:
    """The spend of one agent's run. It also counts against the budgets of the runs that it is part of."""

    def __init__(self, limits: Limits, parent: Budget | None = None) -> None:
        self.limits = limits
        self.usage = NO_USAGE
        self._estimated = NO_USAGE  # For the calls whose server reported no usage.
        self._chain: tuple[Budget, ...] = (*parent._chain, self) if parent else (self,)
        self._lock: threading.Lock = parent._lock if parent else threading.Lock()
        self._deadline = time.monotonic() + limits.cap("seconds")
        self._calls = {"model_calls": 0, "tool_calls": 0}

    @property
    def counts_dollars(self) -> bool:
        return any(budget.limits.dollars is not None for budget in self._chain)

    def seconds_left(self) -> float:
        return min(threading.TIMEOUT_MAX / 2, min(map(_DEADLINE, self._chain)) - time.monotonic())

    def hard_timeout(self) -> float | None:
        """The time left, if the user set a limit. Only then is blocking work moved to a thread to be timed."""
        return self.seconds_left() if any(budget.limits.seconds is not None for budget in self._chain) else None

    def out_of_time(self) -> LimitExceeded:
        return min(self._chain, key=_DEADLINE)._exceeded("seconds")

    def has_time(self) -> bool:
        return self.seconds_left() > _CLOCK_ERROR

    def check_time(self) -> None:
        if not self.has_time():
            raise self.out_of_time()

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        stopped = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                for budget in self._chain:
                    budget._deadline += time.monotonic() - stopped

    def calls_left(self, name: str) -> float:
        return min(budget.limits.cap(name) - budget._calls[name] for budget in self._chain)

    def allow_model_calls(self, count: int) -> None:
        """Raise the default limit, which is there to end loops, for work of a known size. A user's limit stands."""
        with self._lock:
            for budget in self._chain:
                if budget.limits.model_calls is None:
                    budget._calls["model_calls"] -= count

    def take_call(self, name: str) -> None:
        with self._lock:
            for budget in self._chain:
                if budget._calls[name] >= budget.limits.cap(name):
                    raise budget._exceeded(name)
            for budget in self._chain:
                budget._calls[name] += 1

    def spend(self, usage: Usage) -> None:
        with self._lock:
            for budget in self._chain:
                budget.usage += usage

    def presume(self, usage: Usage) -> None:
        """Count an estimate against the limits, without reporting it as spent."""
        with self._lock:
            for budget in self._chain:
                budget._estimated += usage

    def check_spend(self, *, more_to_come: bool) -> None:
        for budget in self._chain:
            known, estimated = budget.usage, budget._estimated
            tokens, dollars = known.total_tokens + estimated.total_tokens, (known.cost or 0) + (estimated.cost or 0)
            for name, spent in (("tokens", tokens), ("dollars", dollars)):
                cap = budget.limits.cap(name)
                if spent > cap or (more_to_come and spent == cap):
                    raise budget._exceeded(name)

    def _exceeded(self, name: str) -> LimitExceeded:
        return LimitExceeded(
            f"The run reached its limit of {name}={self.limits.cap(name):,}. "
            f"To allow more, give the agent limits=Limits({name}=...).",
            code=_CODES.get(name),
        )
