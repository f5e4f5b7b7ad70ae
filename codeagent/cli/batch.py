"""The commands that run a model on many inputs: `extract` on files, and `eval` on questions with known answers."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from codeagent.cli import options as o
from codeagent.cli.agents import agent_named
from codeagent.cli.console import Console, Exit, exit_code, one_line, stderr, stdout
from codeagent.core.errors import AgentError, ConfigurationError, InputError
from codeagent.core.text import clip

if TYPE_CHECKING:
    from codeagent.learning import Case, Score, Scoreboard

_STYLES = {"right": "green", "wrong": "red", "failed": "yellow", "skipped": "magenta"}
_INDENT = " " * 9


def extract(
    files: Annotated[
        list[str], Argument(metavar="FILES", help="Text files, PDFs and images, or one table with --column.")
    ],
    schema: o.Schema = None,
    type_name: o.TypeName = None,
    *,
    model: o.ModelOptions,
    prompt: Annotated[str, Option(metavar="TEXT", help="Further instructions for the model.")] = "",
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write to this new file. Default: a line of JSON for each input, on stdout."),
    ] = None,
    concurrency: Annotated[int, Option(metavar="N", min=1, help="How many inputs to read at once.")] = 8,
    column: Annotated[
        str | None, Option(metavar="NAME", help="Extract a value from each cell of this column of a table.")
    ] = None,
    reader: o.ReaderOptions,
) -> None:
    """Extract structured data from text files, PDFs, images or a table's column."""
    from codeagent.batch import FATAL_TO_ALL
    from codeagent.cli.extractor import Extractor

    if (output_type := o.chosen_type(type_name, schema)) is None:
        raise ConfigurationError("Say what to extract, with --schema FILE, --schema module:Type or --type.")
    if column is not None:
        from codeagent.cli.column_extraction import extract_column

        if len(files) > 1:
            raise ConfigurationError(f"--column takes one table, and was given {len(files)} files.")
        extract_column(files[0], column, reader.chosen(), output_type, model.chosen(), prompt, out, concurrency)
        return
    agent = Extractor(output_type, model.chosen(), prompt, reader.encoding)
    o.load_if_local(agent.model)
    paths: list[Any] = [Path(file) for file in files]
    errors: list[tuple[str, AgentError]] = []
    with _lines_to(out) as write, closing(agent.iter_many(paths, concurrency=concurrency)) as responses:
        for file, response in zip(files, responses, strict=True):
            if error := response.error:
                write({"file": file, "error": {"code": error.code.value, "message": error.message}})
                if error.code in FATAL_TO_ALL:
                    stderr.error(f"Stopped at {file}, since every file would fail alike. {error.message}")
                    raise SystemExit(exit_code(error))
                errors.append((file, error))
            else:
                write({"file": file, "value": agent.output.dump(response.unwrap().obj)})
    if errors:
        file, error = errors[0]
        stderr.error(f"{len(errors):,} of {len(files):,} files gave no value. The first is {file}: {error.message}")
        codes = {exit_code(error) for _, error in errors}
        raise SystemExit(codes.pop() if len(codes) == 1 else Exit.FAILED)


@contextmanager
def _lines_to(path: Path | None) -> Iterator[Callable[[object], object]]:
    if path is None:
        yield stdout.json
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8", buffering=1)
    except OSError as error:
        raise InputError(f"Cannot write a new file {path} ({error.strerror}). Nothing is ever overwritten.") from None
    with file:
        yield lambda line: file.write(json.dumps(line) + "\n")


def score_cases(
    cases: Annotated[
        Path, Argument(metavar="CASES", help="JSON Lines, CSV or a workbook, with table, question, type and expect.")
    ],
    *,
    model: o.ModelOptions,
    tables: Annotated[
        Path | None, Option(metavar="DIR", help="The folder that holds the tables. Default: that of the cases file.")
    ] = None,
    agent: Annotated[
        str | None,
        Option("--agent", metavar="AGENT", help="Score this agent file, or file.py:name, on inputs of its own."),
    ] = None,
    variables: o.Variables = None,
    project: o.Project = None,
    scoring: o.ScoringOptions,
    as_json: Annotated[bool, Option("--json", help="Print the totals and every score on stdout, as JSON.")] = False,
    analysis: o.AnalystOptions,
    sandbox: o.SandboxOptions,
    reader: o.ReaderOptions,
) -> None:
    """Score a model or an agent on cases with known answers."""
    from codeagent.data import ReadWarning
    from codeagent.learning import evaluate, read_cases

    settings: dict[str, Any]
    if agent:
        if (analysis, sandbox, reader) != (o.AnalystOptions(), o.SandboxOptions(), o.ReaderOptions()):
            raise ConfigurationError("An agent has its own data and sandbox, so give no options for them with --agent.")
        overrides = o.AgentFileOptions(variables, model.model_name, model.base_url, project)
        scored = agent_named(agent, overrides, scoring.proxy_method)
        chosen, name, settings = scored.model, scored.name, {"agent": scored}
    else:
        if variables or project or scoring.proxy_method:
            raise ConfigurationError("--var, --project and --proxy-method are for an agent. Name one with --agent.")
        read_cases(cases, tables)  # Report a bad case now, before a local model is downloaded.
        o.load_if_local(chosen := model.chosen())
        name, settings = chosen.id, {"model": chosen, "runtime": sandbox.chosen(), "read_options": reader.chosen()}
        settings |= {"private": False} | analysis.settings(model)
    results, console = scoring.results_for(cases), stderr if as_json else stdout
    with warnings.catch_warnings(action="default", category=ReadWarning):
        warnings.showwarning = lambda message, *_, **__: stderr.note(str(message))
        board = evaluate(
            cases,
            metric=scoring.chosen_metric(chosen, model.base_url),
            tables=tables,
            results=results,
            concurrency=scoring.concurrency,
            on_case=lambda case, outcome: _show_case(console, case, outcome),
            **settings,
        )
    if as_json:
        stdout.json(board.to_dict())
    _show_totals(console, board, name, results)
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
        detail += f". {outcome.feedback}" if outcome.feedback else ""
    console.print(verdict.ljust(len(_INDENT)), _STYLES[verdict], end="")
    console.print(one_line(f"{case.id}: {case.question}", 110))
    if verdict != "right":
        console.print(_INDENT + one_line(detail, 400), "dim")


def _show_totals(console: Console, board: Scoreboard, model: str, results: Path) -> None:
    share = f" ({board.count('right') / len(board.scores):.0%} right)" if board.scores and not board.unscored else ""
    console.print(f"\n{model}{share}: {board}", "bold")
    if share:
        low, high = board.interval
        console.print(f"The mean score is {board.mean:.2f} (95% interval {low:.2f} to {high:.2f}).")
        console.table((f"  {name}", f"{mean:.2f}") for name, mean in board.fields.items())
    reused = f", and {board.reused} of them are from earlier runs" if board.reused else ""
    console.print(f"The scores are in {results}{reused}.", "dim")


def _brief(value: Any) -> str:
    return clip(json.dumps(value, ensure_ascii=False), 150)
