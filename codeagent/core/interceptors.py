"""Lets a user's generator function see, change or refuse effects."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

from codeagent.core.actions import Steps
from codeagent.core.effects import Delegate, Effect, Parallel
from codeagent.core.errors import ConfigurationError
from codeagent.core.run import Perform, Step

Interceptor = Callable[[Step], Generator[Effect[Any], Any, Any] | None]


def intercept(interceptor: Interceptor, step: Step, perform: Perform) -> Steps[Any]:
    """As a layer: `partial(intercept, interceptor)`.

    The interceptor yields the effect to perform and is sent its result. What it returns takes the result's place,
    unless that is None, which leaves the step as it would have been. It raises to refuse.
    """
    if isinstance(step.effect, Parallel | Delegate) or (around := interceptor(step)) is None:
        return (yield from perform(step))
    if not isinstance(around, Generator):
        raise _misuse(interceptor, f"gave a {type(around).__name__}")
    with closing(around):
        try:
            effect = next(around)
        except StopIteration as end:
            return (yield from perform(step)) if end.value is None else end.value
        if type(effect) is not type(step.effect):
            raise _misuse(interceptor, f"yielded a {type(effect).__name__} for a {type(step.effect).__name__}")
        try:
            result = yield from perform(replace(step, effect=effect))
        except Exception as error:
            if (substitute := _finish(interceptor, around.throw, error)) is None:
                raise
            return substitute
        substitute = _finish(interceptor, around.send, result)
        return result if substitute is None else substitute


def _finish(interceptor: Interceptor, resume: Callable[[Any], object], outcome: Any) -> Any:
    try:
        resume(outcome)
    except StopIteration as end:
        return end.value
    raise _misuse(interceptor, "yielded twice")


def _misuse(interceptor: Interceptor, what: str) -> ConfigurationError:
    return ConfigurationError(
        f"The interceptor {getattr(interceptor, '__name__', interceptor)} {what}. It must be a plain or generator "
        "function, not an async one, and may yield once: step.effect, or a changed copy of it."
    )
