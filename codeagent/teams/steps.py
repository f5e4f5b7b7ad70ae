"""The steps of a workflow that are not agents: functions and waits."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Coroutine
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, cast, overload

from codeagent.core.actions import Steps, TimedOut, call_function, sleep
from codeagent.core.cancel import CancelSignal
from codeagent.core.effects import CallTool, CurrentRun, Effect, Flow, ReadClock, WaitUntil, Within
from codeagent.core.errors import ConfigurationError, ErrorCode, PauseWanted, ToolError
from codeagent.core.events import Retry
from codeagent.core.execution import CallOutcome
from codeagent.core.response import ToolUse
from codeagent.core.run import Run, RunContext, new_id, on_result
from codeagent.core.settings import checked_count, checked_number
from codeagent.teams.values import Declared
from codeagent.tools.calls import vetted_use
from codeagent.tools.signature import FunctionParameters, Parameters, resolved_signature, result_type
from codeagent.tools.tool import Tool, ToolOptions
from codeagent.typed.context import as_in_format

P = ParamSpec("P")
T = TypeVar("T")

LONGEST_DELAY = 60
LONGEST_WAIT = timedelta(days=36_525).total_seconds()


class StepOptions(ToolOptions, total=False):
    retries: int
    delay: float


class FunctionStep(Generic[P, T]):
    """Calling it gives a step to take: `page = yield from fetch(url)`. `function` is the function itself."""

    def __init__(
        self, function: Callable[P, Any], *, retries: int = 0, delay: float = 1.0, **options: Unpack[ToolOptions]
    ) -> None:
        self.tool = Tool(function, **options)
        self.function = self.tool.function
        self.retries = checked_count("retries", retries)
        self.delay = checked_number("delay", delay, most=LONGEST_DELAY)

    def __repr__(self) -> str:
        return f"<step {self.tool.name}>"

    def __get__(self, instance: object, owner: type | None = None) -> FunctionStep[..., T]:
        """Binds the instance, so that `@step` also works on methods."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        return FunctionStep(self.tool.__get__(instance), retries=self.retries, delay=self.delay)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("parameters", "result")}

    def outlined(self) -> Callable[..., Any]:
        return self.function

    @cached_property
    def parameters(self) -> Parameters:
        signature = resolved_signature(self.function, self.tool.name)
        checked = [
            each.replace(annotation=Declared(each.annotation).annotation) for each in signature.parameters.values()
        ]
        return FunctionParameters(signature.replace(parameters=checked), self.tool.name)

    @cached_property
    def result(self) -> Declared:
        return Declared(result_type(self.function), f"The result of {self.tool.name}")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Effect[T]:
        return _Call(self, ToolUse(new_id(), self.tool.name, args, kwargs))


class _Call(Effect[T]):
    """Like a coroutine that is never awaited, it warns if it is never taken."""

    __slots__ = ("_is_taken", "_step", "_use")

    def __init__(self, step: FunctionStep[..., T], use: ToolUse) -> None:
        self._step, self._use, self._is_taken = step, use, False

    def __repr__(self) -> str:
        return f"{self._use.name}(...)"

    def __del__(self) -> None:
        if not self._is_taken:
            warnings.warn(f"The step {self!r} did not run. Take it with `yield from`.", RuntimeWarning, stacklevel=2)

    def __iter__(self) -> Flow[T]:
        if self._is_taken:
            raise TypeError(f"This call of {self._use.name} was taken already. To repeat it, call the step again.")
        self._is_taken = True
        return self._flow()

    def _flow(self) -> Flow[T]:
        run = yield from CurrentRun()
        attempts = _Attempts(self._step, run)
        run = run.child(tools={self._use.name: attempts})
        return (yield from Within(run, self._result(run, attempts)))

    def _result(self, run: Run, attempts: _Attempts) -> Flow[T]:
        call = yield from vetted_use(run, self._use)
        outcome = yield from call
        if outcome.error_type:
            is_denied = outcome.error_type == "PermissionError"
            code = ErrorCode.APPROVAL_DENIED if is_denied else None
            raise ToolError(outcome.error_message, code=code) from attempts.cause
        declared = self._step.result
        read = declared.check if run.session.journal_format is None else declared.restored
        result = as_in_format(run.session.journal_format, read, outcome.value)
        on_result.get()(self._step, result)
        return cast("T", result)


class _Attempts(Tool[..., Any]):
    """One call of a step. Its attempts are one step of the journal, and so have one idempotency key."""

    def __init__(self, step: FunctionStep[..., Any], run: Run) -> None:
        vars(self).update(vars(step.tool), parameters=step.parameters)
        self.step = step
        self.run = run
        self.cause: Exception | None = None

    def invoke(self, call: CallTool, context: RunContext[Any], seconds: float | None = None) -> Steps[CallOutcome]:
        """A failure is raised, and not given as an outcome, so that resuming a failed run tries the step again."""
        delay = self.step.delay
        for _ in range(self.step.retries):
            try:
                return (yield from self._attempt(call, context))
            except ToolError as failure:
                if not failure.retryable or delay >= self.run.budget.seconds_left():
                    raise
                yield from self.run.announce(Retry(failure.message, delay))
            yield from sleep(delay, self.run.session.cancel)
            delay = min(2 * delay, LONGEST_DELAY)
            context = replace(context, cancel=CancelSignal())  # One attempt's timeout must not cancel the next.
        return (yield from self._attempt(call, context))

    def _attempt(self, call: CallTool, context: RunContext[Any]) -> Steps[CallOutcome]:
        is_stored = self.run.session.journal_format is not None
        limits = [each for each in (self.timeout, self.run.budget.hard_timeout()) if each is not None]
        function = self._prepared(call, context)
        try:
            with self.run.session.cancel.calling(context.cancel.set):
                value = yield from call_function(function, min(limits, default=None))
        except TimedOut:
            context.cancel.set()
            late = f"{self.name} did not end in {min(limits):.3g} s."
            if not self.side_effects and min(limits) != self.timeout:
                raise self.run.budget.out_of_time() from None
            if not self.side_effects:
                raise ToolError(late, retryable=True) from None
            unknown = f"{late} Whether it took effect is unknown."
            raise (PauseWanted if is_stored else ToolError)(unknown) from None
        except ToolError as error:
            self.cause = error
            raise ToolError(error.message, retryable=error.retryable) from None  # A journal restores no subclass.
        except Exception as error:  # Its text may hold a secret, so it is not stored.
            self.cause = error
            raise ToolError(f"{self.name} raised {type(error).__name__}.", retryable=True) from None
        return CallOutcome(self.step.result.storable(value) if is_stored else value)


@overload
def step(function: Callable[P, Coroutine[Any, Any, T]], /, **options: Unpack[StepOptions]) -> FunctionStep[P, T]: ...
@overload
def step(function: Callable[P, T], /, **options: Unpack[StepOptions]) -> FunctionStep[P, T]: ...
@overload
def step(**options: Unpack[StepOptions]) -> _Decorator: ...
def step(function: Callable[..., Any] | None = None, /, **options: Unpack[StepOptions]) -> Any:
    """Make a function, sync or async, a step of a workflow. It takes the options of a tool.

    An exception other than `ToolError` leads to up to `retries` more attempts, after a `delay` that doubles each time.
    """
    return partial(step, **options) if function is None else FunctionStep(function, **options)


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, T]], /) -> FunctionStep[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> FunctionStep[P, T]: ...


def now() -> Flow[datetime]:
    """The time in UTC. A resumed run gets the time that was recorded."""
    return datetime.fromtimestamp((yield from ReadClock()), UTC)


def wait(until: float | timedelta | datetime) -> Flow[None]:
    """Wait for so many seconds, or until a time. A stored run pauses if that is more than a minute away."""
    if isinstance(until, datetime):
        if until.utcoffset() is None:
            raise ConfigurationError(f"The time {until} has no time zone. Give it one, as in tzinfo=UTC.")
        end = until.astimezone(UTC)
    else:
        seconds = until.total_seconds() if isinstance(until, timedelta) else until
        if not (isinstance(seconds, int | float) and 0 <= seconds <= LONGEST_WAIT):
            raise ConfigurationError(f"wait({until!r}) needs a datetime, or a timedelta or seconds up to 100 years.")
        end = (yield from now()) + timedelta(seconds=seconds)
    yield from WaitUntil(end.isoformat())
