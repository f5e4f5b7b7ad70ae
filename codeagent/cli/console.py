"""All that a command prints goes through `stdout` or `stderr`, so no text can send control sequences or markup."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from codeagent.cli.exits import Exit
from codeagent.core.text import printable

if TYPE_CHECKING:
    import rich.console

_LIVE_LINES = 8


class Console:
    """Styles are rich's, such as "bold" or "dim", and apply in a terminal only. A pipe gets plain text."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def is_terminal(self) -> bool:
        return self._stream.isatty()

    def print(self, text: str = "", style: str = "", *, end: str = "\n") -> None:
        if style and self.is_terminal:
            self.rich().print(printable(text), style=style, end=end, soft_wrap=True)
        else:
            self._write(printable(text) + end)

    def error(self, message: str) -> None:
        self.print("Error: ", "bold red", end="")
        self.print(message)

    def note(self, message: str) -> None:
        self.print(f"Note: {message}", "yellow")

    def json(self, data: Any, *, indent: int | None = None) -> None:
        self._write(json.dumps(data, indent=indent) + "\n")  # As ASCII, so every control character is escaped.

    def code(self, code: str, language: str = "python") -> None:
        if not self.is_terminal:
            self.print(code)
            return
        from rich.syntax import Syntax

        text = Syntax("", language, theme="ansi_dark", background_color="default").highlight(printable(code))
        text.rstrip()
        self.rich().print(text, soft_wrap=True)

    @contextmanager
    def working(self, label: str) -> Iterator[Callable[[str], None]]:
        """A spinner that leaves no trace. The function that it gives shows the end of a text below it."""
        if not self.is_terminal:
            yield lambda _: None
            return
        from rich.console import Group
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("dots", Text(printable(label), style="dim"))

        def show(text: str) -> None:
            lines = printable(text[-2000:]).split("\n")[-_LIVE_LINES:]
            live.update(Group(spinner, Text("\n".join(lines), style="dim", no_wrap=True, overflow="ellipsis")))

        with Live(spinner, console=self.rich(), transient=True, redirect_stdout=False, redirect_stderr=False) as live:
            yield show

    def rich(self) -> rich.console.Console:
        """For a widget such as a progress bar. Markup is off, but its text must still pass through `printable`."""
        from rich.console import Console

        return Console(file=self._stream, markup=False, emoji=False, highlight=False)

    @property
    def _stream(self) -> TextIO:
        stream: TextIO = getattr(sys, self._name)  # Looked up late, since a test may replace it.
        return stream

    def _write(self, text: str) -> None:
        stream = self._stream
        encoding = stream.encoding or "utf-8"
        try:
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Or Python's last flush would complain.
            raise SystemExit(Exit.PIPE_CLOSED) from None


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def one_line(text: str, limit: int) -> str:
    return shortened(" ".join(text.split()), limit)


stdout, stderr = Console("stdout"), Console("stderr")
