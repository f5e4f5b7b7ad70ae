"""A CodeAgent's run as it happens, and its answer, printed and saved."""

from __future__ import annotations

import math
import shutil
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from codeagent.agents.code.result import CodeResult
from codeagent.cli.console import Console, shortened, stderr, stdout
from codeagent.core.errors import InputError
from codeagent.core.events import CodeEnded, CodeStarted, Event, Finished, Retry, SandboxOutput, TextDelta
from codeagent.core.jsonable import jsonable
from codeagent.core.response import Response
from codeagent.core.text import clip, printable

MOST_ROWS, WIDEST_CELL = 40, 60  # In a terminal. A pipe gets everything.
_LONGEST_REASON = 600


def follow(events: Generator[Event, None, Any], console: Console) -> Response[CodeResult[Any]]:
    """Show each piece of code, what it prints and why it is tried again. The answer is left to the caller."""
    with closing(events), closing(_Progress(console)) as progress:
        for event in events:
            if isinstance(event, Finished) and not event.depth:
                return event.response
            progress.show(event)
    raise AssertionError("every run ends with Finished")


class _Progress:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._spinner = ExitStack()
        self._printed = ""
        self._start_spinner("Writing code")

    def show(self, event: Event) -> None:
        console = self._console
        match event:
            case TextDelta(text):
                self._reply += text
                self._show_reply(self._reply)
            case CodeStarted(code):
                self.close()
                console.heading("Code")
                console.code(code)
                console.print()
                self._start_spinner("Running")
            case SandboxOutput(text):
                self.close()
                if not self._printed:
                    console.heading("Output")
                console.print(text, end="")
                self._printed = text
            case CodeEnded(execution):
                if execution.preview:
                    self.show(SandboxOutput(f"{execution.preview}\n"))
                self.close()
                if self._printed:
                    console.print("" if self._printed.endswith("\n") else "\n")
                self._printed = ""
                self._start_spinner("Writing code")
            case Retry(reason, delay):
                self.close()
                pause = f" Trying again in {delay:.0f} s." if delay >= 1 else ""
                console.print(f"{clip(reason, _LONGEST_REASON)}{pause}\n", "yellow")
                self._start_spinner("Trying again")

    def close(self) -> None:
        self._spinner.close()

    def _start_spinner(self, label: str) -> None:
        self._reply = ""
        self._show_reply = self._spinner.enter_context(self._console.working(label))


def spend_line(response: Response[Any]) -> str:
    usage = response.usage
    cost = f"${usage.cost:.4f}" if usage.cost else ""
    return ", ".join(
        filter(None, [response.model, f"{usage.total_tokens:,} tokens", cost, f"{response.duration:.1f} s"])
    )


def deliver(result: CodeResult[Any], *, folder: Path, as_json: bool = False, out: Path | None = None) -> None:
    """Print the answer, save the code's figures and files, and write the answer to `out`."""
    from codeagent.data import save_new, write_table
    from codeagent.data.display import is_tabular, plain_text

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
    """Not a rich table: that is too slow for all the rows that a pipe gets, and squeezes a wide table's columns."""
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
    from rich.cells import cell_len

    from codeagent.data.display import cell_texts, narrowed

    cells = narrowed(cells)
    texts = [printable(text).replace("\n", "\\n").replace("\t", "\\t") for text in [name, *cell_texts(cells)]]
    texts = texts if widest is None else [shortened(text, widest) for text in texts]
    width = max(map(cell_len, texts))
    padded = [
        gap + text if cells.dtype.kind in "iuf" else text + gap
        for text in texts
        for gap in [" " * (width - cell_len(text))]
    ]
    return [padded[0], "-" * width, *padded[1:]]


def _side_by_side(columns: list[list[str]], room: float) -> list[list[list[str]]]:
    """Group the columns into blocks that fit the width. Each starts with the first column, which names the rows."""
    blocks = [columns[:1]]
    for column in columns[1:]:
        if len(blocks[-1]) > 1 and sum(len(each[1]) + 2 for each in blocks[-1]) + len(column[1]) > room:
            blocks.append(columns[:1])
        blocks[-1].append(column)
    return blocks
