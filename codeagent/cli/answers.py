"""A CodeAgent's run as it happens, and its answer, printed and saved."""

from __future__ import annotations

import math
import shutil
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codeagent.agents.code.findings import Findings
from codeagent.agents.code.language import LANGUAGES
from codeagent.agents.code.result import CodeResult, Disagreement
from codeagent.cli.console import Console, aligned, stderr, stdout, width_of
from codeagent.cli.options import OutputOptions, load_if_local
from codeagent.core.errors import ConfigurationError, InputError
from codeagent.core.events import CodeEnded, CodeStarted, Event, Finished, Progress, Retry, SandboxOutput, TextDelta
from codeagent.core.jsonable import jsonable
from codeagent.core.response import Response
from codeagent.core.text import clip, paragraphs
from codeagent.data import save_new, write_table
from codeagent.data.display import is_tabular, plain_text, text_column

if TYPE_CHECKING:
    from codeagent.agents.code.agent import CodeAgent

MOST_ROWS, WIDEST_CELL = 40, 60  # In a terminal. A pipe gets everything.
_LONGEST_REASON = 600
_ACTIVITY_AFTER = {CodeStarted: "Running", CodeEnded: "Writing code", Retry: "Trying again"}


def answer_question(agent: CodeAgent[Any], question: str, output: OutputOptions, progress: Console | None) -> None:
    """Ask, show the run on `progress`, and deliver the answer in each way that `output` names."""
    if output.save and getattr(agent, "row_model", None):
        raise ConfigurationError("A saved script runs with no model, so --save cannot go with a row model.")
    if output.save:
        LANGUAGES[agent.runtime.language if agent.runtime else "python"].check_name(output.save)
    load_if_local(agent.model)
    response = follow(agent.stream(question), progress) if progress else agent.run(question)
    console = stderr if output.as_json else stdout
    try:
        result = answer_of(response)
        deliver(result, folder=output.folder, as_json=output.as_json, out=output.out, asides=progress or stderr)
    finally:
        if output.report:
            from codeagent.agents.code.report import save_report

            inputs = getattr(agent, "inputs", None)
            console.saved(save_report(response, output.report, question=question, inputs=inputs))
    if output.save:
        from codeagent.analysis.rerun import checked_program

        console.saved(checked_program(result).save(output.save))
    stderr.print(spend_line(response), "dim")


def follow(events: Generator[Event, None, Any], console: Console) -> Response[CodeResult[Any]]:
    """Show each piece of code, what it prints and why it is tried again. The answer is left to the caller.

    Samples and sub-agents run side by side, so each piece of their code is shown once it has ended.
    """
    reply = printed = ""
    running: dict[str, CodeStarted] = {}
    latest: dict[str, Event] = {}
    with closing(events), ExitStack() as spinner:
        show_status = spinner.enter_context(console.working("Writing code"))
        for event in events:
            match event:
                case Finished(response) if not event.depth:
                    return response
                case TextDelta(text) if not event.depth:
                    show_status(reply := reply + text)
                case Progress(done, total):
                    show_status(f"Judged {done:,} of {total:,} values")
                case CodeStarted() if event.depth:
                    running[event.agent] = event
                case CodeStarted() | SandboxOutput() | CodeEnded() | Retry():
                    if event.depth and (isinstance(event, SandboxOutput) or event.agent not in running):
                        continue
                    spinner.close()
                    if event.depth and isinstance(event, CodeEnded):
                        console.print(event.agent, "dim")
                        _show(running[event.agent], console, "")
                        printed = event.execution.stdout and _show(SandboxOutput(event.execution.stdout), console, "")
                    if isinstance(event, Retry) and not (event.reset or isinstance(latest.get(event.agent), CodeEnded)):
                        console.print("The model's reply could not be run. ", "yellow", end="")
                    printed, latest[event.agent] = _show(event, console, printed), event
                    if activity := _ACTIVITY_AFTER.get(type(event)):
                        reply, show_status = "", spinner.enter_context(console.working(activity))
    raise AssertionError("every run ends with Finished")


def _show(event: Event, console: Console, printed: str) -> str:
    """Print an event. `printed` is the running code's latest output, and its new value is returned."""
    match event:
        case CodeStarted(code, language):
            console.heading("Code")
            console.code(code, language)
            console.print()
        case SandboxOutput(text):
            if not printed:
                console.heading("Output")
            console.print(text, end="")
            return text
        case CodeEnded(execution):
            if execution.preview:
                printed = _show(SandboxOutput(f"{execution.preview}\n"), console, printed)
            if printed:
                console.print("" if printed.endswith("\n") else "\n")
            return ""
        case Retry(reason, delay):
            pause = f" Trying again in {delay:.0f} s." if delay >= 1 else ""
            console.print(f"{clip(reason, _LONGEST_REASON)}{pause}\n", "yellow")
    return printed


def spend_line(response: Response[Any]) -> str:
    usage = response.usage
    cost = f"${usage.cost:.4f}" if usage.cost else ""
    return ", ".join(
        filter(None, [response.model, f"{usage.total_tokens:,} tokens", cost, f"{response.duration:.1f} s"])
    )


def answer_of(response: Response[CodeResult[Any]]) -> CodeResult[Any]:
    """The result, or the error raised. Where samples disagree, each one's answer and code are shown first."""
    if isinstance(response.error, Disagreement):
        for number, result in enumerate(response.error.results, 1):
            stderr.heading(f"Sample {number}")
            if result.written:
                stderr.code(result.written, result.language)
            outcome = result.failure if result.error else f"It gave:\n{_text(result.answer, for_terminal=True)}"
            stderr.print(f"{paragraphs(outcome, result.explanation)}\n")
    return response.unwrap()


def deliver(
    result: CodeResult[Any], *, folder: Path, as_json: bool = False, out: Path | None = None, asides: Console = stdout
) -> None:
    """Print the answer and what qualifies it, save the code's figures and files, and write the answer to `out`."""
    answer, console = result.answer, stderr if as_json else stdout
    if as_json:
        stdout.json(_as_json(answer))
    elif answer is not None or not result.artifacts:
        console.heading("Answer")
        text = _text(answer, console.is_terminal)
        console.print(text, "" if "\n" in text else "bold")
    asides = stderr if as_json else asides
    if result.explanation:
        asides.print(f"\nThe model says: {result.explanation}")
    if result.agreement[1] > 1:
        asides.print("{} of {} samples gave this answer.".format(*result.agreement))
    for warning in (each for each in result.warnings if each not in result.notes):  # The notes were shown at the start.
        stderr.print(f"Warning: {warning}", "yellow")
    for artifact in result.artifacts:
        console.saved(save_new(folder, artifact.name, artifact.data))
    if out:
        console.saved(write_table(_to_write(answer, out), out))


def _text(answer: Any, for_terminal: bool) -> str:
    if isinstance(answer, Findings):
        return paragraphs(
            answer.text, *(f"{title}\n{_text(each, for_terminal)}" for title, each in answer.tables.items())
        )
    return _table(answer, for_terminal) if is_tabular(answer) else plain_text(answer)


def _to_write(answer: Any, out: Path) -> Any:
    """A file of tables takes the tables of findings."""
    if not isinstance(answer, Findings) or out.suffix.lower() == ".json":
        return answer
    return next(iter(answer.tables.values())) if len(answer.tables) == 1 else answer.tables or answer.text


def _as_json(answer: Any) -> Any:
    try:
        return jsonable(answer)
    except ValueError as error:
        raise InputError(f"The answer has no JSON form: {error}. Name the type you want with --type.") from None


def _table(value: Any, for_terminal: bool) -> str:
    from codeagent.data.encoders import as_frame

    frame = as_frame(value)
    shown = frame.head(MOST_ROWS) if for_terminal else frame
    columns = [_column(name, cells, WIDEST_CELL if for_terminal else None) for name, cells in shown.items()]
    blocks = _side_by_side(columns, shutil.get_terminal_size().columns if for_terminal else math.inf)
    text = "\n\n".join("\n".join("  ".join(row).rstrip() for row in zip(*block, strict=True)) for block in blocks)
    if len(shown) < len(frame):
        return f"{text}\n... {len(frame) - len(shown):,} more rows. --out writes them all."
    return text if len(frame) else f"{text}\n(no rows)".lstrip()


def _column(name: str, cells: Any, widest: int | None) -> list[str]:
    """A column's name, a rule and its cells, padded to one width. Numbers are aligned to the right."""
    texts, is_numeric = text_column(name, cells)
    title, *rows = aligned(texts, to_right=is_numeric, widest=widest)
    return [title, "-" * width_of(title), *rows]


def _side_by_side(columns: list[list[str]], room: float) -> list[list[list[str]]]:
    """Group the columns into blocks that fit the width. Each starts with the first column, which names the rows."""
    blocks = [columns[:1]]
    for column in columns[1:]:
        if len(blocks[-1]) > 1 and sum(len(each[1]) + 2 for each in blocks[-1]) + len(column[1]) > room:
            blocks.append(columns[:1])
        blocks[-1].append(column)
    return blocks
