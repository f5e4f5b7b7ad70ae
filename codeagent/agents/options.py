"""The keywords that every agent, and every call of one, accepts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Generic, TypedDict

from codeagent.agents.hooks import C, PromptFunction
from codeagent.agents.remembering import LessonKeeper, LongTermMemory, ThreadKeeper, VersionKeeper
from codeagent.core.errors import ConfigurationError
from codeagent.core.limits import Limits

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from codeagent.agents.describer import Describer
    from codeagent.agents.tuning import Tuning
    from codeagent.core.events import Event
    from codeagent.core.interpreter import Interceptor
    from codeagent.core.model import Model
    from codeagent.core.run import Approver, Layer
    from codeagent.store import Store
    from codeagent.tools import Toolset

_FORMS: dict[str, tuple[Any, str]] = {
    "prompt": ((str, Callable), '"Be brief.", or as a function of the RunContext'),
    "limits": (Limits, "Limits(seconds=60)"),
    "symbols": (Mapping, '{"df": df}'),
    "tools": (Collection, "[search]"),
    "interceptors": (Collection, "[audit]"),
    "memory": (LongTermMemory, 'Memory("codeagent.db")'),
    "insights": (LessonKeeper, 'Insights("codeagent.db")'),
    "prompts": (VersionKeeper, 'Prompts("codeagent.db", "support")'),
    "history": (ThreadKeeper, 'RedisHistory("redis://localhost")'),
}


class AgentOptions(TypedDict, Generic[C], total=False):
    prompt: str | PromptFunction[C]
    name: str | None
    temperature: float | None
    tools: Sequence[Callable[..., Any] | Toolset]
    limits: Limits | None
    fallback_model: Model | str | None
    store: Store | str | PathLike[str] | None
    insights: LessonKeeper | None
    prompts: VersionKeeper | None
    memory: LongTermMemory | None
    history: ThreadKeeper | None
    tuning: Tuning | str | PathLike[str] | Mapping[str, Tuning | str | PathLike[str]] | None  # A proxy's are by method.
    describer: Describer | None
    approver: Approver | None
    on_event: Callable[[Event], object] | None
    interceptors: Sequence[Interceptor]
    tracing: Layer | None


class ResumeOptions(TypedDict, Generic[C], total=False):
    """What is not stored with a run, and so is given again to replay, resume or fork it."""

    context: C
    symbols: Mapping[str, Any] | None
    limits: Limits | None
    scope: str | None
    approver: Approver | None
    correlation_id: str | None


class RunOptions(ResumeOptions[C], total=False):
    thread: str | None
    run_id: str | None


class ResumeChoices(ResumeOptions[C], total=False):
    """For calls that were in flight: `results` says by step what they gave, and the steps in `rerun` are made again."""

    results: Mapping[str, Any]
    rerun: Collection[str]


class ForkOptions(ResumeOptions[C], total=False):
    """`input` replaces the run's input, and `result` what the tool at the fork's step gave."""

    input: Any
    result: Any


class BatchOptions(RunOptions[C], total=False):
    """`progress` shows a bar on stderr, by default only on a terminal. With a store, `batch` names the batch, and
    running it again under that name reuses its results."""

    concurrency: int
    progress: bool | None
    executor: Executor | None
    batch: str | None


def as_store(store: Store | str | PathLike[str] | None) -> Store | None:
    if store is None:
        return None
    from codeagent.store import Store

    if not isinstance(store, Store | str | PathLike):
        raise ConfigurationError(f"store= takes a Store, a path or a URL, not a {type(store).__name__}.")
    return store if isinstance(store, Store) else Store(store)


def required_store(store: Store | str | PathLike[str], owner: str) -> Store:
    if (opened := as_store(store)) is None:
        raise ConfigurationError(f'{owner} needs a store. Give a Store, or a path such as "codeagent.db".')
    return opened


def reject_unknown(options: Mapping[str, object], known: type, owner: str) -> None:
    for name, value in options.items():
        check_form(name, value)
        if name not in known.__annotations__:
            raise TypeError(f"{owner} has no option {name!r}. Shared options: {', '.join(known.__annotations__)}.")


def check_form(name: str, value: object) -> None:
    kind, example = _FORMS.get(name, (object, ""))
    if value is not None and not isinstance(value, kind):
        raise ConfigurationError(f"{name} cannot be a {type(value).__name__}. Give it as in {name}={example}.")
