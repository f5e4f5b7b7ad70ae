"""The checks of one sandbox, as its session uses them."""

from __future__ import annotations

import ast
import importlib
from contextlib import suppress
from functools import partial
from typing import Any

from codeagent_guest.checks import inputs, statements
from codeagent_guest.checks.watch import Watch
from codeagent_guest.executor import Executor
from codeagent_guest.libraries import when_imported


def watch_pandas() -> None:
    """The hooks go in when pandas is imported, so a template pays for them once and other code never does."""

    def install(pandas: Any) -> None:
        with suppress(Exception):  # A pandas that they do not fit still has to work.
            importlib.import_module("codeagent_guest.checks.hooks").install(pandas)

    when_imported("pandas", install)


class Checker:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._watch = Watch(executor.namespace)
        self._inputs: set[str] = set()
        self._known = set(executor.namespace)
        self._body: list[ast.stmt] = []
        executor.add_hook(inputs.HOOK, partial(inputs.note_replaced, self._watch))

    def run(self, code: str, variable: str | None, suspicions: list[list[Any]]) -> tuple[Any, bool]:
        """As `Executor.run`. It adds to `suspicions` even if the code fails, since one may be the cause."""
        self._inputs |= inputs.among(self._executor.namespace, self._known)  # Whatever checked code did not define.
        try:
            outcome = self._executor.run(code, variable, partial(self._begin, code))
            with suppress(Exception):
                statements.check(self._watch, self._body)
                inputs.check_stand_ins(self._watch, self._inputs)
            return outcome
        finally:
            suspicions += self._watch.end()
            self._known, self._body = set(self._executor.namespace), []

    def _begin(self, code: str, tree: ast.Module) -> None:
        self._watch.begin(code, self._executor.filename)
        self._body = tree.body
        with suppress(RecursionError):
            inputs.mark_replacements(self._watch, self._inputs, tree)
