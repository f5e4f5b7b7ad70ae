"""`codeagent runs`: look at the runs in a store."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from codeagent.cli.console import one_line, stderr, stdout
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, InputError, StoreError
from codeagent.core.text import clip, printable

if TYPE_CHECKING:
    from codeagent.store import RunRecord, StepRecord, Store

app = typer.Typer(help="List, show, compare and delete stored runs.", no_args_is_help=True)

LONGEST_TEXT = 600
LONGEST_TITLE = 60

Url = Annotated[
    str,
    typer.Option(
        "--store", metavar="URL", envvar="CODEAGENT_STORE", help="The store: a SQLite file or a postgresql:// URL."
    ),
]
Scope = Annotated[
    str | None, typer.Option(metavar="NAME", help="The scope, such as a customer, that the runs were stored under.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print everything, uncut, as JSON.")]
RunId = Annotated[str, typer.Argument(help="The id of a run, as runs list shows it.")]
DEFAULT_URL = "codeagent.db"


@app.command("list")
def list_runs(
    url: Url = DEFAULT_URL,
    scope: Scope = None,
    thread: Annotated[str | None, typer.Option(metavar="NAME", help="List only the runs of this conversation.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="How many to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List runs, the newest first."""
    with opened_store(url) as store:
        runs = store.runs(scope=scope, thread=thread, limit=limit)
    if as_json:
        print_json([asdict(run) for run in runs])
    elif runs:
        stdout.table([("RUN", "STARTED", "STATUS", "AGENT", "TOKENS", "INPUT"), *map(_row, runs)])
    else:
        stdout.print("No runs." if scope else "No runs without a scope.")


@app.command()
def show(
    run_id: RunId,
    url: Url = DEFAULT_URL,
    scope: Scope = None,
    as_json: AsJson = False,
    diagram: Annotated[bool, typer.Option("--diagram", help="Print it as a Mermaid flowchart.")] = False,
) -> None:
    """Show a run step by step."""
    if diagram and as_json:
        raise typer.BadParameter("Give --diagram or --json, not both.")
    with opened_store(url) as store:
        if diagram:
            stdout.print(store.diagram(run_id, scope=scope))
            return
        run, steps = store.run(run_id, scope=scope), store.steps(run_id, scope=scope)
    if as_json:
        print_json({**asdict(run), "steps": [asdict(step) for step in steps]})
        return
    facts = {
        "run": run.run_id,
        "agent": run.agent,
        "status": run.status,
        "started": _started(run),
        "thread": run.thread,
        "fork of": run.forked_from,
        "score": run.score is not None and f"{run.score:g}",
        "tokens": f"{run.usage.total_tokens:,}",
        "cost": run.usage.cost and f"${run.usage.cost:.4f}",
        "error": run.error and run.error["code"],
    }
    stdout.table([(name, str(fact)) for name, fact in facts.items() if fact])
    for step in steps:
        stdout.print(f"\n{step.step} {step.kind}\n{_body(step, '  ')}".rstrip())
    if run.error:
        stdout.print(f"\n{run.error['message']}")


@app.command()
def diff(left: RunId, right: RunId, url: Url = DEFAULT_URL, scope: Scope = None, as_json: AsJson = False) -> None:
    """Show the steps at which two runs differ."""
    with opened_store(url) as store:
        differences = store.diff(left, right, scope=scope)
    if as_json:
        print_json([asdict(each) for each in differences])
        return
    stdout.print(f"- {left}\n+ {right}" if differences else "The runs have the same steps.")
    for each in differences:
        sides = {sign: step for sign, step in (("- ", each.left), ("+ ", each.right)) if step}
        kinds = " / ".join(dict.fromkeys(step.kind for step in sides.values()))
        bodies = "\n".join(_body(step, sign) for sign, step in sides.items())
        stdout.print(f"\n{each.step} {kinds}\n{bodies}")


@app.command()
def delete(run_id: RunId, url: Url = DEFAULT_URL, scope: Scope = None) -> None:
    """Delete a run and the record of its steps."""
    with opened_store(url) as store:
        if not store.delete_run(run_id, scope=scope):
            raise StoreError(f"The store has no run {run_id!r} in this scope.", code=ErrorCode.RUN_NOT_FOUND)
    stdout.print(f"Deleted run {run_id}.")


@contextmanager
def opened_store(url: str) -> Iterator[Store]:
    try:
        from codeagent.store import Store

        with Store(url) as store:
            if store.database.is_sqlite and not Path(store.database.name).is_file():
                raise ConfigurationError(f"There is no store at {store.database.name}. Name one with --store.")
            yield store
    except InputError:
        raise  # A bad option has its own exit code.
    except AgentError as error:
        stderr.error(error.message)
        raise typer.Exit(1) from None


def _row(run: RunRecord) -> tuple[str, ...]:
    title = one_line(run.title, LONGEST_TITLE)
    return run.run_id, _started(run), run.status, run.agent, f"{run.usage.total_tokens:,}", title


def _started(run: RunRecord) -> str:
    return f"{run.started.astimezone():%Y-%m-%d %H:%M:%S}"


def _body(step: StepRecord, margin: str) -> str:
    texts = (("> ", step.asked), ("< ", step.answered))
    return "\n".join(
        textwrap.indent(printable(clip(text, LONGEST_TEXT)), margin + mark) for mark, text in texts if text
    )


def print_json(data: Any) -> None:
    stdout.print(json.dumps(data, indent=2, default=datetime.isoformat))
