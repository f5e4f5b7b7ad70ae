"""`codeagent eval`: a model's score on questions with known answers."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from codeagent.cli import files as f
from codeagent.cli import options as o
from codeagent.cli.console import Console, one_line, stderr, stdout
from codeagent.cli.exits import exit_code
from codeagent.core.errors import AgentError
from codeagent.core.text import clip

if TYPE_CHECKING:
    from codeagent.learning import Case, Score, Scoreboard

_STYLES = {"right": "green", "wrong": "red", "failed": "yellow", "skipped": "magenta"}
_INDENT = " " * 9


def score_cases(
    cases: Annotated[
        Path, Argument(metavar="CASES.jsonl", help="A JSON object a line: table, question, type, expect.")
    ],
    *,
    model: o.ModelOptions,
    tables: Annotated[
        Path | None, Option(metavar="DIR", help="The folder of the tables. Default: that of the cases file.")
    ] = None,
    results: Annotated[
        Path | None,
        Option(
            metavar="FILE", help=f"Scores are kept and reused here. Default: {f.DEFAULT_FOLDER}/CASES.results.jsonl."
        ),
    ] = None,
    concurrency: Annotated[int, Option(metavar="N", min=1, help="How many cases run at once.")] = 4,
    as_json: Annotated[bool, Option("--json", help="Print the totals and every score on stdout, as JSON.")] = False,
    private: f.Private = False,
    sandbox: o.SandboxOptions,
    reader: f.ReaderOptions,
) -> None:
    """Score a model on questions with known answers. Run it again to go on where it stopped."""
    from codeagent.data import ReadWarning
    from codeagent.learning import evaluate, read_cases

    read_cases(cases, tables)  # A fault in them should not wait for a model's download.
    examined = model.chosen()
    o.load_if_local(examined)
    results = results or f.DEFAULT_FOLDER / f"{cases.stem}.results.jsonl"
    console = stderr if as_json else stdout
    with warnings.catch_warnings(action="default", category=ReadWarning):
        warnings.showwarning = lambda message, *_, **__: stderr.note(str(message))
        board = evaluate(
            cases,
            examined,
            tables=tables,
            results=results,
            concurrency=concurrency,
            on_case=lambda case, outcome: _show_case(console, case, outcome),
            private=private,
            runtime=sandbox.chosen(),
            read_options=reader.chosen(),
        )
    if as_json:
        stdout.json(board.to_dict())
    _show_totals(console, board, examined.id, results)
    if board.unscored:
        stderr.error(
            "Some cases were skipped, through no fault of the model. Run the same command again to score them."
        )
        raise SystemExit(exit_code(board.unscored[0][1]))


def _show_case(console: Console, case: Case, outcome: Score | AgentError) -> None:
    if isinstance(outcome, AgentError):
        verdict, detail = "skipped", outcome.message
    else:
        verdict = outcome.verdict.value
        detail = outcome.error or f"gave {_brief(outcome.answer)}, expected {_brief(outcome.expect)}"
    console.print(verdict.ljust(len(_INDENT)), _STYLES[verdict], end="")
    console.print(one_line(f"{case.id}: {case.question}", 110))
    if verdict != "right":
        console.print(_INDENT + one_line(detail, 400), "dim")


def _show_totals(console: Console, board: Scoreboard, model: str, results: Path) -> None:
    share = f" ({board.count('right') / len(board.scores):.0%} right)" if board.scores and not board.unscored else ""
    console.print(f"\n{model}{share}: {board}", "bold")
    reused = f", and {board.reused} of them are from earlier runs" if board.reused else ""
    console.print(f"The scores are in {results}{reused}.", "dim")


def _brief(value: Any) -> str:
    return clip(json.dumps(value, ensure_ascii=False), 150)
