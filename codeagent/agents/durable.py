"""The methods that every agent has for the runs in its store. The work is in journalled.py, loaded at first use."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, cast

from codeagent.agents.options import ResumeOptions, reject_unknown
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps
from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ConfigurationError
from codeagent.core.response import Response
from codeagent.core.run import Run

if TYPE_CHECKING:
    from codeagent.agents.base import BaseAgent
    from codeagent.agents.journalled import JournalledRun
    from codeagent.store import Difference, Store

I = TypeVar("I")  # noqa: E741
R = TypeVar("R")

Work = tuple[Steps[Response[R]], CancelSignal]


class ResumeChoices(ResumeOptions, total=False):
    """For calls that were in flight: `results` says by step what they gave, and the steps in `rerun` are made again."""

    results: Mapping[str, Any]
    rerun: Collection[str]


class ForkOptions(ResumeOptions, total=False):
    """`input` replaces the run's input, and `result` what the tool at the fork's step gave."""

    input: Any
    result: Any


def as_store(store: Store | str | os.PathLike[str] | None) -> Store | None:
    if store is None:
        return None
    from codeagent.store import Store

    if not isinstance(store, Store | str | os.PathLike):
        raise ConfigurationError(f"store= takes a Store, a path or a URL, not a {type(store).__name__}.")
    return store if isinstance(store, Store) else Store(store)


class Durable(Generic[I, R]):
    name: str
    store: Store | None

    def replay(self, run_id: str, **options: Unpack[ResumeOptions]) -> Response[R]:
        """The run again, from its journal: no model, tool or sandbox is used. It fails with `RunDiverged` if the
        agent now asks for something else."""
        return sync_driver.finish(*self._replay(run_id, options))

    async def replay_async(self, run_id: str, **options: Unpack[ResumeOptions]) -> Response[R]:
        return await async_driver.finish(*self._replay(run_id, options))

    def resume(self, run_id: str, **options: Unpack[ResumeChoices]) -> Response[R]:
        """Go on with a run that paused, failed or lost its process. No finished call is made again."""
        return sync_driver.finish(*self._resume(run_id, options))

    async def resume_async(self, run_id: str, **options: Unpack[ResumeChoices]) -> Response[R]:
        return await async_driver.finish(*self._resume(run_id, options))

    def fork(self, run_id: str, step: str | int, **options: Unpack[ForkOptions]) -> Response[R]:
        """A new run that takes over the steps before `step`, and is live from there."""
        return sync_driver.finish(*self._fork(run_id, step, options))

    async def fork_async(self, run_id: str, step: str | int, **options: Unpack[ForkOptions]) -> Response[R]:
        return await async_driver.finish(*self._fork(run_id, step, options))

    def diff(self, left: str, right: str, *, scope: str | None = None) -> list[Difference]:
        return self._require_store("diff").diff(left, right, scope=scope)

    async def diff_async(self, left: str, right: str, *, scope: str | None = None) -> list[Difference]:
        return await self._require_store("diff").diff_async(left, right, scope=scope)

    def _replay(self, run_id: str, options: ResumeOptions) -> Work[R]:
        reject_unknown(options, ResumeOptions, "replay")
        return self._work(run_id, options, lambda run: run.replay())

    def _resume(self, run_id: str, options: ResumeChoices) -> Work[R]:
        reject_unknown(options, ResumeChoices, "resume")
        results, rerun = options.pop("results", {}), options.pop("rerun", ())
        return self._work(run_id, options, lambda run: run.resume(results, rerun))

    def _fork(self, source: str, step: str | int, options: ForkOptions) -> Work[R]:
        reject_unknown(options, ForkOptions, "fork")
        given = cast("dict[str, Any]", options)
        changes: dict[str, Any] = {name: given.pop(name) for name in ("input", "result") if name in given}
        return self._work(None, options, lambda run: run.fork(source, str(step), changes))

    def _work(
        self, run_id: str | None, options: ResumeOptions, begin: Callable[[JournalledRun[I, R]], Steps[R]]
    ) -> Work[R]:
        agent = cast("BaseAgent[I, R]", self)
        run = agent.new_run({**options, "run_id": run_id, "thread": None})
        return agent.response_to(begin(self._journalled(run)), run), run.session.cancel

    def _journalled(self, run: Run) -> JournalledRun[I, R]:
        store = self._require_store("A stored run")
        from codeagent.agents.journalled import JournalledRun

        return JournalledRun(cast("BaseAgent[I, R]", self), store, run)

    def _require_store(self, purpose: str) -> Store:
        if self.store is None:
            raise ConfigurationError(
                f'{purpose} needs a store, and {self.name} has none. Build it with store=Store("codeagent.db").'
            )
        return self.store
