"""Run ids that are the same whenever a batch is run again, so that a store can skip what is done.

An id is a digest of what determines the result.
"""

from __future__ import annotations

import sqlite3
import weakref
from contextlib import suppress
from typing import Any

from codeagent.agents.base import BaseAgent
from codeagent.agents.batch.digests import Behaviour, digest, outline, settings_of
from codeagent.agents.options import RunOptions
from codeagent.core.actions import Steps
from codeagent.core.errors import ConfigurationError
from codeagent.tools.signature import without_partial

# By the id() of a function or of its object: its digest when its last batch ended, and when that began.
_LEFT_BY_A_BATCH: dict[int, tuple[bytes, bytes]] = {}


class RunIds:
    """Gives each input its id. Equal inputs are separate runs, told apart by their order."""

    def __init__(self, agent: BaseAgent[Any, Any], options: RunOptions, batch: str | None) -> None:
        self._is_named = batch is not None
        self._functions: list[tuple[Any, bytes]] = []
        run = agent.new_run(options)
        agent.equip(run)
        shared = {
            "kind": type(agent),
            **settings_of(agent),
            "instructions": agent.instructions(run),
            "context": options.get("context"),
            **{f"symbol {name!r}": value for name, value in sorted(run.symbols.items())},
        }
        digests = {label: self._shared_digest(label, value) for label, value in shared.items()}
        self._shared = digest((batch, options.get("scope"), options.get("thread"), digests))
        # A nameless database moves to a temporary file as it grows, which keeps memory flat.
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("CREATE TABLE seen (input BLOB PRIMARY KEY, times INTEGER) WITHOUT ROWID")
        weakref.finalize(self, self._seen.close)

    def __call__(self, input: Any) -> str:
        key = digest(input)
        self._seen.execute("INSERT INTO seen VALUES (?, 1) ON CONFLICT (input) DO UPDATE SET times = times + 1", [key])
        (times,) = self._seen.execute("SELECT times FROM seen WHERE input = ?", [key]).fetchone()
        return digest((self._shared, key, times)).hex()

    def during(self, batch: Steps[None]) -> Steps[None]:
        """What tools do to their own logs, counters and caches during this batch does not make the next another."""
        try:
            yield from batch
        finally:
            for function, before in self._functions:
                with suppress(Exception):  # It may have come to hold a connection. The next batch then says so.
                    _LEFT_BY_A_BATCH[_owner(function)] = Behaviour(is_vouched=self._is_named)(function), before

    def _of_function(self, function: Any) -> bytes:
        now = Behaviour(is_vouched=self._is_named)(function)
        after, before = _LEFT_BY_A_BATCH.get(_owner(function), (None, now))
        self._functions.append((function, before if after == now else now))
        return self._functions[-1][1]

    def _shared_digest(self, label: str, value: Any) -> bytes:
        try:
            # Only tools use the context, so a path in it is a place where they may write, and not data that was given.
            return digest(value, self._of_function, paths_are_data=label != "context")
        except Exception as error:
            if self._is_named:
                return outline(value)
            raise ConfigurationError(
                f"With a store, a batch reuses the results of an earlier one that had the same settings, but its "
                f'{label} cannot be compared ({error}). Pass batch="some name": only results made under that name are '
                "then reused."
            ) from None


def _owner(function: Any) -> int:
    plain = without_partial(function)
    return id(getattr(plain, "__self__", plain))
