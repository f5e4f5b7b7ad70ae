"""The keywords that every agent, and every call of one, accepts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from codeagent.agents.describer import Describer
    from codeagent.core.events import Event
    from codeagent.core.interceptors import Interceptor
    from codeagent.core.limits import Limits
    from codeagent.core.model import Model
    from codeagent.core.run import Approver, Layer
    from codeagent.tools import Toolset


class AgentOptions(TypedDict, total=False):
    prompt: str
    name: str | None
    temperature: float | None
    tools: Sequence[Callable[..., Any] | Toolset]
    limits: Limits | None
    fallback_model: Model | str | None
    store: Any
    describer: Describer | None
    approver: Approver | None
    on_event: Callable[[Event], object] | None
    interceptors: Sequence[Interceptor]
    tracing: Layer | None


class RunOptions(TypedDict, total=False):
    context: Any
    symbols: Mapping[str, Any] | None
    limits: Limits | None
    thread: str | None
    scope: str | None
    approver: Approver | None
    run_id: str | None
    correlation_id: str | None


def reject_unknown(options: Mapping[str, object], known: type, owner: str) -> None:
    for name in options:
        if name not in known.__annotations__:
            raise TypeError(f"{owner} has no option {name!r}. Shared options: {', '.join(known.__annotations__)}.")
