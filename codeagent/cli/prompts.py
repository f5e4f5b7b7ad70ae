"""`codeagent prompts`: add, deploy, test and roll back versions of a prompt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from codeagent.cli.console import one_line, stdout
from codeagent.cli.runs import DEFAULT_URL, AsJson, RunId, Url, opened_store, print_json
from codeagent.core.errors import InputError

if TYPE_CHECKING:
    from codeagent.learning import Prompts
    from codeagent.learning.prompt_versions import Deployment

app = typer.Typer(help="Add, deploy, test and roll back versions of a prompt.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The prompt's name, as the program gives it to Prompts.")]
Number = Annotated[int, typer.Argument(help="The number of a version. 0 is the agent as it is built.")]
Scope = Annotated[str | None, typer.Option(metavar="NAME", help="The scope, such as a customer, whose they are.")]
AutoRollback = Annotated[bool, typer.Option("--auto-rollback", help="Roll it back if it does clearly worse.")]


@app.command()
def add(
    name: Name,
    file: Annotated[Path, typer.Argument(help="Instructions as text, or the .json file that optimize wrote.")],
    source: Annotated[str, typer.Option(metavar="TEXT", help="Where it came from. By default, the file's name.")] = "",
    url: Url = DEFAULT_URL,
    scope: Scope = None,
) -> None:
    """Add a file as the next version. No run gets it until it is deployed."""
    from codeagent.learning import Prompts, Tuning

    try:
        tuning = Tuning.load(file) if file.suffix.lower() == ".json" else file.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {file}: {getattr(error, 'strerror', 'It is not UTF-8 text')}.") from None
    if not tuning:
        raise InputError(f"{file} is empty. For the agent as it is built, deploy version 0.")
    with (prompts := Prompts(url, name)).store:
        stdout.print(f"Added version {prompts.add(tuning, source or file.name, scope)}.")


@app.command("list")
def list_versions(name: Name, url: Url = DEFAULT_URL, scope: Scope = None, as_json: AsJson = False) -> None:
    """List the versions, and say which are in use."""
    with _opened(url, name) as prompts:
        versions, now = prompts.versions(scope), prompts.deployed(scope)
    if as_json:
        print_json({"versions": [asdict(each) for each in versions], "deployed": asdict(now)})
        return
    rows = [("VERSION", "ADDED", "SOURCE", "EXAMPLES", "INSTRUCTIONS")]
    for each in versions:
        added, start = f"{each.added.astimezone():%Y-%m-%d %H:%M}", one_line(each.tuning.instructions, 60)
        rows.append((str(each.number), added, each.source, str(len(each.tuning.examples)), start))
    stdout.table(rows if versions else [(f"The prompt {name!r} has no versions.",)])
    stdout.print(_in_words(now, scope))


@app.command()
def show(name: Name, version: Number, url: Url = DEFAULT_URL, scope: Scope = None) -> None:
    """Print a version's instructions and examples, as JSON that add reads."""
    with _opened(url, name) as prompts:
        print_json(prompts.version(version, scope).tuning.to_dict())


@app.command()
def deploy(
    name: Name, version: Number, auto_rollback: AutoRollback = False, url: Url = DEFAULT_URL, scope: Scope = None
) -> None:
    """Give a version to every run that starts from now on."""
    with _opened(url, name) as prompts:
        stdout.print(_in_words(prompts.deploy(version, scope, auto_rollback=auto_rollback), scope))


@app.command()
def split(
    name: Name,
    version: Number,
    share: Annotated[float, typer.Option(metavar="0..1", help="The share of the traffic that gets it.")] = 0.5,
    auto_rollback: AutoRollback = False,
    url: Url = DEFAULT_URL,
    scope: Scope = None,
) -> None:
    """Start an A/B test of a version against the live one."""
    with _opened(url, name) as prompts:
        stdout.print(str(prompts.split(version, share, scope, auto_rollback=auto_rollback)))


@app.command()
def rollback(name: Name, url: Url = DEFAULT_URL, scope: Scope = None) -> None:
    """End the A/B test or, if there is none, return to the version before."""
    with _opened(url, name) as prompts:
        stdout.print(_in_words(prompts.rollback(scope), scope))


@app.command()
def runs(
    name: Name,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="List this many.")] = 20,
    url: Url = DEFAULT_URL,
    scope: Scope = None,
    as_json: AsJson = False,
) -> None:
    """List the latest runs, each with its version and score."""
    with _opened(url, name) as prompts:
        trials = prompts.trials(scope, limit)
    if as_json:
        print_json(list(map(asdict, trials)))
        return
    words = {True: "yes", False: "no", None: "-"}
    rows = [(t.run_id, str(t.version), words[t.success], "-" if t.score is None else f"{t.score:g}") for t in trials]
    stdout.table([("RUN", "VERSION", "SUCCESS", "SCORE"), *rows] if rows else [("There are no runs in this scope.",)])


@app.command()
def score(
    name: Name,
    run_id: RunId,
    score: Annotated[float, typer.Argument(help="From 0 to 1, where 1 is best.")],
    url: Url = DEFAULT_URL,
    scope: Scope = None,
) -> None:
    """Give a run a score."""
    with _opened(url, name) as prompts:
        prompts.score(run_id, score, scope)
        stdout.print(f"Scored run {run_id}, which had version {prompts.trial(run_id, scope).version}.")


@app.command()
def compare(
    name: Name,
    metric: Annotated[Literal["score", "success"], typer.Option(help="What to compare.")] = "score",
    url: Url = DEFAULT_URL,
    scope: Scope = None,
    as_json: AsJson = False,
) -> None:
    """Show the winner, effect and interval of the latest A/B test. Look as often as you like."""
    with _opened(url, name) as prompts:
        test = prompts.compare(metric, scope)
    print_json(asdict(test) | {"winner": test.winner}) if as_json else stdout.print(str(test))


@app.command()
def history(name: Name, url: Url = DEFAULT_URL, scope: Scope = None, as_json: AsJson = False) -> None:
    """List the deployments, rollbacks and alerts, the oldest first."""
    with _opened(url, name) as prompts:
        changes = prompts.history(scope)
    if as_json:
        print_json(list(map(asdict, changes)))
        return
    rows = []
    for each in changes:
        alerts = [(alert.raised, "alert", str(alert)) for alert in each.alerts]
        events = [(each.since, str(each.action), _in_words(each, scope)), *alerts]
        rows += [(f"{time.astimezone():%Y-%m-%d %H:%M:%S}", *words) for time, *words in events]
    stdout.table(rows or [(f"No version of {name!r} has been deployed.",)])


@app.command()
def delete(name: Name, version: Number, url: Url = DEFAULT_URL, scope: Scope = None) -> None:
    """Delete a version that is not in use."""
    with _opened(url, name) as prompts:
        prompts.delete(version, scope)
    stdout.print(f"Deleted version {version}.")


def _in_words(deployment: Deployment, scope: str | None) -> str:
    return str(deployment) if scope is None or deployment.has_versions else "Runs get the application's version."


@contextmanager
def _opened(url: str, name: str) -> Iterator[Prompts]:
    with opened_store(url) as store:
        from codeagent.learning import Prompts
        from codeagent.store.tables import prompt_versions, trials

        names = [table.select().with_only_columns(table.c.name) for table in (prompt_versions, trials)]
        with store.database.connect() as connection:
            if not any(connection.scalar(each.filter_by(name=name).limit(1)) for each in names):
                known = sorted(connection.scalars(names[0].union(names[1])))
                raise InputError(f"There is no prompt {name!r}. The store has {', '.join(known) or 'none'}.")
        yield Prompts(store, name)
