"""What a reading depends on besides the reply: the `info.context` of validators, and the age of its run."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# A context variable, since types are shared between runs, and validation lies many calls below a flow.
validation_context: ContextVar[Any] = ContextVar("validation_context", default=None)
# False for a stored run that began when fewer mistakes were refused.
is_looking = ContextVar("is_looking", default=True)


def with_context(context: Any, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `work`, in which validators get `context`. It must not be a generator, which would run later."""
    token = validation_context.set(context)
    try:
        return work(*args, **kwargs)
    finally:
        validation_context.reset(token)
