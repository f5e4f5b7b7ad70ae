"""What has changed since a conversation was saved."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from codeagent.agents.code.program import data_among
from codeagent.agents.code.workspace import Workspace
from codeagent.core.effects import Flow
from codeagent.core.response import ToolUse
from codeagent.core.run import Run
from codeagent.core.text import clip
from codeagent.identity import fingerprint
from codeagent.tools.calls import vetted_use
from codeagent.typed.equality import same_value

MOST_QUERIES = 20


def data_hashes(symbols: Mapping[str, Any]) -> dict[str, str]:
    hashes = {}
    for name, value in data_among(symbols).items():
        with suppress(Exception):  # Replaying the code still compares what cannot be hashed here.
            hashes[name] = fingerprint(value).hex()
    return hashes


def changed_data(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    names = [name for name in before if before[name] != now.get(name)]
    return [f"The data in {clip(', '.join(names), 300)} has changed since the conversation was saved."] if names else []


def changed_queries(workspace: Workspace, run: Run) -> Flow[list[str]]:
    """The variables were made from recorded rows, so the databases are asked whether they still give those."""
    records = (record for cell in workspace.cells for record in cell.calls if not record.outcome.error_type)
    queries = [each for each in records if each.call.name.endswith(".sql") and not run.has_side_effects(each.call.name)]
    changed: list[str] = []
    for number, record in enumerate(queries[-MOST_QUERIES:], 1):
        call = record.call
        if (database := call.name.removesuffix(".sql")) not in changed:
            outcome = yield from (
                yield from vetted_use(run, ToolUse(f"again_{number}", call.name, call.args, call.kwargs))
            )
            changed += [] if same_value(outcome.value, record.outcome.value) else [database]
    return [
        f"{name} now gives other rows for an earlier query. The variables hold the earlier rows." for name in changed
    ]
