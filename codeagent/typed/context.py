"""What a reading depends on besides the reply: the `info.context` of validators, and the age of its run."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# A context variable, since types are shared between runs, and validation lies many calls below a flow.
validation_context: ContextVar[Any] = ContextVar("validation_context", default=None)
_journal_format: ContextVar[int | None] = ContextVar("journal_format", default=None)


def with_context(context: Any, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `work`, in which validators get `context`. It must not be a generator, which would run later."""
    token = validation_context.set(context)
    try:
        return work(*args, **kwargs)
    finally:
        validation_context.reset(token)


def as_in_format(format: int | None, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `work` for a stored run of this journal format. To replay, it must accept what it accepted then."""
    token = _journal_format.set(format)
    try:
        return work(*args, **kwargs)
    finally:
        _journal_format.reset(token)


def has_rules_of(format: int) -> bool:
    """False only within `as_in_format`, for an earlier one."""
    return (_journal_format.get() or format) >= format
