"""Lets a user's generator function see, change or refuse effects."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from codeagent.core.actions import Steps
from codeagent.core.effects import Delegate, Effect, Parallel
from codeagent.core.errors import ConfigurationError
from codeagent.core.run import Perform, Step

# `return (yield step.effect)` changes nothing. Yield another effect, return another result, or raise to refuse.
Interceptor = Callable[[Step], Generator[Effect[Any], Any, Any]]


def intercept(interceptor: Interceptor, step: Step, perform: Perform) -> Steps[Any]:
    """As a layer: `partial(intercept, interceptor)`."""
    if isinstance(step.effect, Parallel | Delegate):
        return (yield from perform(step))
    around = interceptor(step)
    result = None
    try:
        effect = next(around)
        try:
            result = yield from perform(replace(step, effect=effect))
        except Exception as error:
            around.throw(error)
        else:
            around.send(result)
    except StopIteration as end:
        return result if end.value is None else end.value
    finally:
        around.close()
    raise ConfigurationError(f"The interceptor {interceptor!r} yielded twice for one effect; it may yield once.")
