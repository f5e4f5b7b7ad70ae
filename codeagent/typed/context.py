"""What a reading depends on besides the reply: the `info.context` of validators, and the age of its run."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

if TYPE_CHECKING:
    from codeagent.core.run import Session

P = ParamSpec("P")
T = TypeVar("T")
V = TypeVar("V")

STRICT_FORMAT = 4  # The journal format from which the readings that earlier ones guessed at are refused.
KEYS_FORMAT = 5  # The one from which the check of a dict's keys heeds configs, unions and defaultdicts.

# A context variable, since types are shared between runs, and validation lies many calls below a flow.
validation_context: ContextVar[Any] = ContextVar("validation_context", default=None)
_journal_format: ContextVar[int | None] = ContextVar("journal_format", default=None)


class _Setting(Generic[V]):
    def __init__(self, variable: ContextVar[V]) -> None:
        self._variable = variable

    def during(self, value: V, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `work` while the variable has `value`. It must not be a generator, which would run later."""
        token = self._variable.set(value)
        try:
            return work(*args, **kwargs)
        finally:
            self._variable.reset(token)


with_context = _Setting(validation_context).during
as_in_format = _Setting(_journal_format).during  # To replay, a stored run must accept what it accepted then.


def in_session(session: "Session", work: Callable[..., T], /, *args: Any) -> T:
    """Call `work` with the context and the journal format of a run."""
    return as_in_format(session.journal_format, with_context, session.context, work, *args)


def has_rules_of(format: int) -> bool:
    """False only within `as_in_format`, for an earlier one."""
    return (_journal_format.get() or format) >= format
