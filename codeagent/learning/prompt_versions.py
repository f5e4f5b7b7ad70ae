"""The numbered versions of a prompt, and the record of which were deployed."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from os import PathLike
from typing import Any, Literal

import sqlalchemy as sa

from codeagent.agents.options import required_store
from codeagent.agents.tuning import Tuning
from codeagent.core.errors import InputError
from codeagent.core.text import clip
from codeagent.store.codec import from_json, to_json
from codeagent.store.store import Store, off_the_loop
from codeagent.store.tables import checked, deployments, prompt_versions, scope_key

Metric = Literal["score", "success"]


@dataclass(frozen=True, slots=True)
class Version:
    number: int
    tuning: Tuning
    source: str
    added: datetime


@dataclass(frozen=True, slots=True)
class Alert:
    """The mean was `before` with the version `baseline`, which may be `version` itself at an earlier time."""

    name: str
    scope: str | None
    version: int
    baseline: int
    metric: Metric
    before: float
    after: float
    rolled_back: bool
    raised: datetime

    def __str__(self) -> str:
        earlier = "earlier" if self.baseline == self.version else f"with version {self.baseline}"
        return (
            f"The {self.metric} of {self.name!r} has dropped to {self.after:.2f} with version {self.version}, from "
            f"{self.before:.2f} {earlier}.{' It was rolled back.' if self.rolled_back else ''}"
        )


@dataclass(frozen=True, slots=True)
class Deployment:
    """Runs get the version `live`, but for a `share` that get the `challenger`. Version 0 is the agent as it is built.

    `earlier` are the versions that rollbacks return to, the next one last.
    """

    action: Literal["deploy", "split", "rollback"] = "deploy"
    live: int = 0
    earlier: tuple[int, ...] = ()
    auto_rollback: bool = False
    challenger: int | None = None
    share: float = 0.0
    alerts: tuple[Alert, ...] = ()
    since: datetime = datetime(1970, 1, 1, tzinfo=UTC)
    id: int = field(default=0, repr=False)

    def __str__(self) -> str:
        split = "" if self.challenger is None else f", but {self.share * 100:g}% get version {self.challenger}"
        return f"Runs get version {self.live}{split}.{' A drop will be rolled back.' if self.auto_rollback else ''}"

    @property
    def has_versions(self) -> bool:
        return bool(self.live or self.challenger)

    def rolled_back(self) -> Deployment:
        if self.challenger is not None:
            return Deployment("rollback", self.live, self.earlier)
        others = [at for at, each in enumerate(self.earlier) if each != self.live]
        if not others:
            raise InputError(f"There is nothing to roll back to: no version came before version {self.live}.")
        return Deployment("rollback", self.earlier[others[-1]], self.earlier[: others[-1]])


class Versions:
    """The half of `Prompts` that says what runs get."""

    def __init__(self, store: Store | str | PathLike[str], name: str) -> None:
        self.store, self.name = required_store(store, "Prompts"), checked(name, "name")

    def add(self, tuning: Tuning | str, source: str = "written", scope: str | None = None) -> int:
        """A `Tuning`, or just instructions, as the next version. Gives its number. No run gets it yet."""
        if not isinstance(tuning, Tuning | str):
            raise InputError(f"A version is text or a Tuning, not a {type(tuning).__name__}.")
        content = (Tuning(tuning) if isinstance(tuning, str) else tuning).to_dict()
        content["source"], database = checked(source, "source"), self.store.database
        last = sa.select(sa.func.max(prompt_versions.c.number)).where(self._own(prompt_versions, scope))
        with database.changing(scope) as connection:
            number = int(connection.scalar(last) or 0) + 1
            row = {"scope": scope_key(scope), "name": self.name, "number": number, "content": json.dumps(content)}
            connection.execute(prompt_versions.insert().values(added=database.now), row)
        return number

    def versions(self, scope: str | None = None) -> list[Version]:
        """The oldest first."""
        return list(map(_version, self.store.database.rows(self._kept(scope).order_by(prompt_versions.c.number))))

    def version(self, number: int, scope: str | None = None) -> Version:
        with self.store.database.connect() as connection:
            return _version(self._row(connection, number, scope))

    def deployed(self, scope: str | None = None) -> Deployment:
        with self.store.database.connect() as connection:
            return self._latest(connection, scope)

    def history(self, scope: str | None = None) -> list[Deployment]:
        """Every deployment, split and rollback, the oldest first."""
        query = deployments.select().where(self._own(deployments, scope)).order_by(deployments.c.id)
        return list(map(_deployment, self.store.database.rows(query)))

    def alerts(self, scope: str | None = None) -> list[Alert]:
        return [alert for each in self.history(scope) for alert in each.alerts]

    def deploy(self, number: int, scope: str | None = None, *, auto_rollback: bool = False) -> Deployment:
        """Give this version to every run that starts from now on. That ends any split."""

        def change(now: Deployment) -> Deployment:
            earlier = now.earlier if number == now.live else (*now.earlier, now.live)
            return Deployment("deploy", number, earlier, bool(auto_rollback))

        return self._change(scope, change, number)

    def split(
        self, number: int, share: float = 0.5, scope: str | None = None, *, auto_rollback: bool = False
    ) -> Deployment:
        """Start an A/B test: give this version to a `share` of the keys, and the live one to the others."""
        if not (isinstance(share, float) and 0 < share < 1):
            raise InputError(f"{clip(repr(share), 80)} is not a share. Give a number between 0 and 1, such as 0.2.")
        inherited = 0 if scope is None else self.deployed().live

        def change(now: Deployment) -> Deployment:
            if number == now.live:
                raise InputError(f"Version {number} is live, so it cannot be tested against itself.")
            if inherited and not now.live:
                raise InputError(f"{scope!r} has the application's version. Deploy one of its own to test against.")
            return Deployment("split", now.live, now.earlier, bool(auto_rollback), number, share)

        return self._change(scope, change, number)

    def rollback(self, scope: str | None = None) -> Deployment:
        """End the split or, if there is none, return to the version that was live before."""
        return self._change(scope, Deployment.rolled_back)

    def delete(self, number: int, scope: str | None = None) -> None:
        """Stored runs that had this version can then be neither replayed nor resumed."""
        with self.store.database.changing(scope) as connection:
            row, now = self._row(connection, number, scope), self._latest(connection, scope)
            if number in (now.live, now.challenger):
                raise InputError(f"Version {number} is in use. Deploy another, or roll back, before you delete it.")
            connection.execute(prompt_versions.update().where(prompt_versions.c.id == row.id).values(content=None))
        self.store.database.erase()

    add_async = off_the_loop(add)
    versions_async = off_the_loop(versions)
    version_async = off_the_loop(version)
    deployed_async = off_the_loop(deployed)
    history_async = off_the_loop(history)
    alerts_async = off_the_loop(alerts)
    deploy_async = off_the_loop(deploy)
    split_async = off_the_loop(split)
    rollback_async = off_the_loop(rollback)
    delete_async = off_the_loop(delete)

    def _own(self, table: sa.Table, scope: str | None) -> sa.ColumnElement[bool]:
        return sa.and_(table.c.scope == scope_key(scope), table.c.name == self.name)

    def _kept(self, scope: str | None) -> sa.Select[Any]:
        return prompt_versions.select().where(self._own(prompt_versions, scope), prompt_versions.c.content.is_not(None))

    def _row(self, connection: sa.Connection, number: int, scope: str | None, *columns: str) -> sa.Row[Any]:
        if type(number) is int and 0 < number < 2**31:
            query = self._kept(scope).where(prompt_versions.c.number == number)
            if row := connection.execute(query.with_only_columns(*prompt_versions.c[columns or slice(None)])).first():
                return row
        where = "" if scope is None else f" in the scope {scope!r}"
        raise InputError(f"The prompt {self.name!r} has no version {clip(repr(number), 80)}{where}, or it is deleted.")

    def _latest(self, connection: sa.Connection, scope: str | None) -> Deployment:
        query = deployments.select().where(self._own(deployments, scope)).order_by(deployments.c.id.desc()).limit(1)
        return next(map(_deployment, connection.execute(query).all()), Deployment())

    def _change(self, scope: str | None, change: Callable[[Deployment], Deployment], number: int = 0) -> Deployment:
        with self.store.database.changing(scope) as connection:
            if number != 0 or type(number) is not int:
                self._row(connection, number, scope, "id")
            new = replace(change(self._undeleted(connection, scope)), since=self._now(connection))
            return self._write(connection, scope, new)

    def _undeleted(self, connection: sa.Connection, scope: str | None) -> Deployment:
        """The latest deployment, so that a rollback passes over the versions that have been deleted."""
        kept = {0, *connection.scalars(self._kept(scope).with_only_columns(prompt_versions.c.number))}
        now = self._latest(connection, scope)
        return replace(now, earlier=tuple(each for each in now.earlier if each in kept))

    def _now(self, connection: sa.Connection) -> datetime:
        return datetime.fromtimestamp(connection.scalars(sa.select(self.store.database.now)).one(), UTC)

    def _write(self, connection: sa.Connection, scope: str | None, new: Deployment) -> Deployment:
        """One that has an id is stored already."""
        change = deployments.update().where(deployments.c.id == new.id) if new.id else deployments.insert()
        content = {name: value for name, value in to_json(new, Deployment).items() if name != "id"}
        connection.execute(change, {"scope": scope_key(scope), "name": self.name, "content": json.dumps(content)})
        return self._latest(connection, scope)


def _version(row: sa.Row[Any]) -> Version:
    content = json.loads(row.content)
    return Version(row.number, Tuning.from_dict(content), content["source"], datetime.fromtimestamp(row.added, UTC))


def _deployment(row: sa.Row[Any]) -> Deployment:
    found: Deployment = from_json(json.loads(row.content) | {"id": row.id}, Deployment)
    return found
