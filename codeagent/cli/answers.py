"""A CodeAgent's run as it happens, and its answer, printed and saved."""

from __future__ import annotations

import math
import shutil
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from codeagent.agents.code.result import CodeResult
from codeagent.cli.console import Console, aligned, stderr, stdout, width_of
from codeagent.core.errors import InputError
from codeagent.core.events import CodeEnded, CodeStarted, Event, Finished, Retry, SandboxOutput, TextDelta
from codeagent.core.jsonable import jsonable
from codeagent.core.response import Response
from codeagent.core.text import clip
from codeagent.data import save_new, write_table
from codeagent.data.display import is_tabular, plain_text, text_column

MOST_ROWS, WIDEST_CELL = 40, 60  # In a terminal. A pipe gets everything.
_LONGEST_REASON = 600
_ACTIVITY_AFTER = {CodeStarted: "Running", CodeEnded: "Writing code", Retry: "Trying again"}


def follow(events: Generator[Event, None, Any], console: Console) -> Response[CodeResult[Any]]:
    """Show each piece of code, what it prints and why it is tried again. The answer is left to the caller."""
    reply = printed = ""
    with closing(events), ExitStack() as spinner:
        show_reply = spinner.enter_context(console.working("Writing code"))
        for event in events:
            if isinstance(event, Finished) and not event.depth:
                return event.response
            if isinstance(event, TextDelta):
                reply += event.text
                show_reply(reply)
            elif isinstance(event, CodeStarted | SandboxOutput | CodeEnded | Retry):
                spinner.close()
                printed = _show(event, console, printed)
                if activity := _ACTIVITY_AFTER.get(type(event)):
                    reply, show_reply = "", spinner.enter_context(console.working(activity))
    raise AssertionError("every run ends with Finished")


def _show(event: Event, console: Console, printed: str) -> str:
    """Print an event. `printed` is the running code's latest output, and its new value is returned."""
    match event:
        case CodeStarted(code):
            console.heading("Code")
            console.code(code)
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


def deliver(result: CodeResult[Any], *, folder: Path, as_json: bool = False, out: Path | None = None) -> None:
    """Print the answer, save the code's figures and files, and write the answer to `out`."""
    answer, console = result.answer, stderr if as_json else stdout
    if as_json:
        stdout.json(_as_json(answer))
    elif answer is not None or not result.artifacts:
        console.heading("Answer")
        text = _table(answer, console.is_terminal) if is_tabular(answer) else plain_text(answer)
        console.print(text, "" if "\n" in text else "bold")
    for artifact in result.artifacts:
        console.saved(save_new(folder, artifact.name, artifact.data))
    if out:
        console.saved(write_table(answer, out))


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
