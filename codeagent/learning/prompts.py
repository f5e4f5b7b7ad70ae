"""Versions of a prompt in use: which one each run gets, how it went, A/B tests, and alerts."""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache, partial
from inspect import iscoroutinefunction
from numbers import Integral, Real
from operator import attrgetter
from os import PathLike
from typing import Any
from uuid import UUID

from codeagent.agents.hooks import checked_hook
from codeagent.agents.tuning import Tuning
from codeagent.core.errors import ConfigurationError, ErrorCode, InputError, StoreError, needs_extra
from codeagent.core.jsonable import json_digest
from codeagent.core.run import RunContext, Session
from codeagent.core.settings import check_choice
from codeagent.core.text import clip
from codeagent.learning import sequential

with needs_extra("store", "Prompts"):
    import sqlalchemy as sa

    from codeagent.learning.prompt_versions import Alert, Deployment, Metric, Versions
    from codeagent.store.store import Store, off_the_loop
    from codeagent.store.tables import checked, checked_limit, scope_key, trials


@dataclass(frozen=True, slots=True)
class Trial:
    """A run's version, and how it went. `success` is None until it has ended."""

    run_id: str
    version: int
    success: bool | None
    score: float | None


@dataclass(frozen=True, slots=True)
class ABTest:
    """`effect` is the challenger's mean less the live version's, over `pairs` of runs. `interval` holds it at 95%."""

    live: int
    challenger: int
    metric: str
    pairs: int
    effect: float
    interval: tuple[float, float]

    @property
    def winner(self) -> int | None:
        return self.challenger if self.interval[0] > 0 else self.live if self.interval[1] < 0 else None

    def __str__(self) -> str:
        verdict = "No winner yet" if self.winner is None else f"Version {self.winner} wins"
        return (
            f"{verdict} on {self.metric}. Version {self.challenger} differs from {self.live} by {self.effect:+.3f} "
            f"(95% interval {self.interval[0]:+.3f} to {self.interval[1]:+.3f}, {self.pairs:,} pairs of runs)."
        )


class Prompts(Versions):
    """The versions called `name`. An agent that has it as `prompts=` uses the deployed one as its `tuning`.

    Versions without a scope are the application's, and serve every scope that has none of its own in use.
    Runs with the same `key(ctx)` are on one side of a split. By default that is their thread.
    A drop is logged, stored and given to `on_alert`.
    """

    def __init__(
        self,
        store: Store | str | PathLike[str],
        name: str,
        *,
        key: Callable[[RunContext[Any]], object] | None = None,
        on_alert: Callable[[Alert], object] | None = None,
    ) -> None:
        super().__init__(store, name)
        if iscoroutinefunction(key) or iscoroutinefunction(on_alert):
            raise ConfigurationError("key= and on_alert= take plain functions. They are called off the event loop.")
        self.key, self.on_alert = checked_hook("key", key, "ctx"), checked_hook("on_alert", on_alert, "alert")
        self.tuning = lru_cache(16)(self._tuning)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), key=self.key, on_alert=self.on_alert), (self.store, self.name)

    def trial(self, run_id: str, scope: str | None = None) -> Trial:
        """`scope` is the run's."""
        return _as_trial(self._trial(run_id, scope))

    def trials(self, scope: str | None = None, limit: int | None = 20) -> list[Trial]:
        """The scope's runs, the newest first."""
        query = trials.select().where(self._own(trials, scope)).order_by(trials.c.id.desc())
        return list(map(_as_trial, self.store.database.rows(query.limit(checked_limit(limit)))))

    def score(self, run_id: str, score: float, scope: str | None = None) -> None:
        """Give a run a score from 0 to 1, in place of any that it had. `scope` is the run's."""
        if not (isinstance(score, Real) and 0 <= score <= 1):
            raise InputError(f"{clip(repr(score), 80)} is not a score. Give a number from 0 to 1, where 1 is best.")
        self._record(self._trial(run_id, scope), "score", float(score))

    def compare(self, metric: Metric = "score", scope: str | None = None) -> ABTest:
        """The latest split, also after it has ended. Look as often as you like. A key counts by its first run."""
        check_choice("metric", metric, ("score", "success"))
        split = next((each for each in reversed(self.history(scope)) if each.challenger is not None), None)
        if split is None or split.challenger is None:
            raise InputError(f"The prompt {self.name!r} has had no A/B test. Start one with split.")
        results = self._arms(split, scope, metric)
        counts = Counter(each for each in sequential.differences(results) if each is not None)
        return ABTest(split.live, split.challenger, metric, counts.total(), *sequential.estimate(counts))

    trial_async = off_the_loop(trial)
    trials_async = off_the_loop(trials)
    score_async = off_the_loop(score)
    compare_async = off_the_loop(compare)

    # What an agent calls.

    def in_force(self, scope: str | None) -> object:
        owner, now = self._serving(scope)
        return now.share, [each and self.version(each, owner).tuning.to_dict() for each in (now.live, now.challenger)]

    def _serving(self, scope: str | None) -> tuple[str | None, Deployment]:
        """Whose versions the runs of this scope get, and which."""
        own = self.deployed(scope)
        return (scope, own) if own.has_versions or scope is None else (None, self.deployed())

    def choose(self, context: RunContext[Any], *, records: bool) -> str | None:
        """A run that has a version keeps it. The text that names a version says when it was added, since a scope that
        is deleted numbers its versions afresh."""
        owner, now = self._serving(context.scope)
        key = self.key(context) if self.key else context.thread
        if not isinstance(key, str | Integral | UUID | None):  # Another object's text may differ between processes.
            raise ConfigurationError(f"key= must give text, a whole number or a UUID, not a {type(key).__name__}.")
        unit = json_digest([context.scope, context.run_id if key is None else str(key)])
        place = int(json_digest([self.name, now.challenger, unit])[:8], 16) / 16**8
        number = now.challenger if now.challenger is not None and place < now.share else now.live
        row: dict[str, Any] = {"scope": scope_key(context.scope), "run_id": checked(context.run_id, "run_id")}
        row |= {"thread": context.thread, "owner": scope_key(owner), "name": self.name, "version": number}
        new = self.store.database.insert(trials).on_conflict_do_nothing().execution_options(preserve_rowcount=True)
        with self.store.database.connect() as connection:
            if records and not connection.execute(new, row | {"deployment": now.id, "unit": unit}).rowcount:
                begun = connection.execute(self._trial_query(context.run_id, context.scope)).one()
                owner, number = begun.owner or None, begun.version
            if not number:
                return None
            added = self._row(connection, number, owner, "added").added
        return json.dumps({"version": number, "scope": owner, "added": added})

    def _tuning(self, chosen: str) -> Tuning:
        number, scope, added = json.loads(chosen).values()
        if (version := self.version(number, scope)).added != datetime.fromtimestamp(added, UTC):
            raise InputError(f"The run had another version {number} of {self.name!r}, which this store does not hold.")
        return version.tuning

    def ended(self, session: Session, success: bool) -> None:
        if trial := self.store.database.first(self._trial_query(session.run_id, session.scope)):
            self._record(trial, "success", float(success))

    # Results.

    def _trial_query(self, run_id: str, scope: str | None) -> sa.Select[Any]:
        return trials.select().where(self._own(trials, scope), trials.c.run_id == checked(run_id, "run_id"))

    def _trial(self, run_id: str, scope: str | None) -> sa.Row[Any]:
        if row := self.store.database.first(self._trial_query(run_id, scope)):
            return row
        where = "without a scope" if scope is None else f"in the scope {scope!r}"
        raise StoreError(f"The prompt {self.name!r} has no run {run_id!r} {where}.", code=ErrorCode.RUN_NOT_FOUND)

    def _results(
        self, owner: str | None, metric: Metric, version: int, since: int = 0, limit: int | None = None
    ) -> Sequence[Any]:
        """The newest run's first. When a result arrived must not count, since bad news may travel faster."""
        wanted = trials.c.owner == scope_key(owner), trials.c.name == self.name, trials.c.version == version
        query = sa.select(*trials.c["id", "unit", "version", "deployment"], trials.c[metric].label("result"))
        query = query.where(*wanted, trials.c[metric].is_not(None), trials.c.id >= since)
        return self.store.database.rows(query.order_by(trials.c.id.desc()).limit(limit))

    def _arms(self, split: Deployment, owner: str | None, metric: Metric, since: int = 0) -> list[tuple[bool, float]]:
        """A split's results in the order of their runs, each with whether it is the challenger's."""
        rows = (
            row for each in (split.live, split.challenger or 0) for row in self._results(owner, metric, each, since)
        )
        tested = sorted((row for row in rows if row.deployment == split.id), key=attrgetter("id"))
        return [(row.version == split.challenger, row.result) for row in _first_of_each_key(tested)]

    def _record(self, trial: sa.Row[Any], metric: Metric, result: float) -> None:
        self.store.database.change(trials.update().where(trials.c.id == trial.id).values({metric: result}))
        if (now := self.deployed(owner := trial.owner or None)).id == trial.deployment:
            self._watch(now, owner, trial.version, metric)

    def _watch(self, now: Deployment, owner: str | None, version: int, metric: Metric) -> None:
        """Compare a version with the one that it challenges or replaced, and with its own past."""
        latest = partial(self._results, owner, metric, limit=2 * sequential.WINDOW)
        rows = [row for row in latest(version) if row.deployment == now.id]
        results, baseline, means = [row.result for row in _first_of_each_key(rows)], version, None
        if rows and version == now.challenger:
            # In pairs, or a small share's results would reach back to hours that the live version's do not.
            arms = self._arms(now, owner, metric, rows[: sequential.WINDOW][-1].id)
            pairs = [each for each in sequential.pairs(arms) if each][::-1]
            baseline, means = now.live, sequential.drop([each[0] for each in pairs], [each[1] for each in pairs])
        elif now.action == "deploy" and now.earlier:
            baseline = now.earlier[-1]
            means = sequential.drop([row.result for row in _first_of_each_key(latest(baseline))], results)
        if means:
            self._raise(Alert(self.name, owner, version, baseline, metric, *means, now.auto_rollback, now.since), now)
        elif means := sequential.own_drop(results):
            self._raise(Alert(self.name, owner, version, version, metric, *means, False, now.since), now)

    def _raise(self, alert: Alert, watched: Deployment) -> None:
        """Once for each deployment, however many processes see the drop."""
        about, scope = attrgetter("version", "baseline", "metric"), alert.scope
        with self.store.database.changing(scope) as connection:
            now = self._undeleted(connection, scope)
            if now.id != watched.id or about(alert) in map(about, now.alerts):
                return
            alert = replace(alert, raised=self._now(connection))
            self._write(connection, scope, replace(now, alerts=(*now.alerts, alert)))
            if alert.rolled_back:
                self._write(connection, scope, replace(now.rolled_back(), since=alert.raised))
        logging.getLogger("codeagent").warning("%s", alert)
        if self.on_alert:
            self.on_alert(alert)


def _first_of_each_key(rows: Iterable[sa.Row[Any]]) -> Iterable[sa.Row[Any]]:
    first: dict[str, sa.Row[Any]] = {}
    for row in rows:
        first.setdefault(row.unit, row)
    return first.values()


def _as_trial(row: sa.Row[Any]) -> Trial:
    return Trial(row.run_id, row.version, None if row.success is None else bool(row.success), row.score)
