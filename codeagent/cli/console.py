"""What a command prints, and its exit code.

All output goes through `stdout` or `stderr`, so no text can send control sequences or markup to a terminal.
"""

from __future__ import annotations

import errno
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from codeagent.core.errors import AgentError, ErrorCode, InputError, ModelError
from codeagent.core.text import printable

if TYPE_CHECKING:
    import rich.console

_LIVE_LINES = 8
_PIPE_CLOSED = (errno.EPIPE, errno.EINVAL if sys.platform == "win32" else errno.ESHUTDOWN)
_PASSWORD = re.compile(r"(\w:[/\\]{1,2}[^\s/\\:@]{0,200}:)\S{1,500}@")  # As a path on Windows, / turns into \.


class Exit(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    MODEL_FAILED = 3
    NO_SANDBOX = 4
    INTERRUPTED = 130
    PIPE_CLOSED = 141


_EXITS = {
    ErrorCode.CONFIGURATION_ERROR: Exit.BAD_INPUT,
    ErrorCode.INVALID_INPUT: Exit.BAD_INPUT,
    ErrorCode.SANDBOX_UNAVAILABLE: Exit.NO_SANDBOX,
}


def exit_code(error: AgentError) -> Exit:
    return Exit.MODEL_FAILED if isinstance(error, ModelError) else _EXITS.get(error.code, Exit.FAILED)


def print_in_utf8() -> None:
    """Windows would send a pipe or a file its local code page, which lacks most of the world's letters."""
    for stream in (sys.stdout, sys.stderr):
        if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper) and "PYTHONIOENCODING" not in os.environ:
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def piped_text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("Standard input is not UTF-8 text.") from None


class Console:
    """Styles are rich's, such as "bold" or "dim", and apply in a terminal only. A pipe gets plain text."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def is_terminal(self) -> bool:
        return self._stream.isatty()

    def print(self, text: str = "", style: str = "", *, end: str = "\n") -> None:
        if style and self.is_terminal:
            self._rich().print(printable(text), style=style, end=end, soft_wrap=True)
        else:
            self._write(printable(text) + end)

    def heading(self, title: str) -> None:
        self.print(f"{title}:", "bold cyan")

    def saved(self, path: Path) -> None:
        self.print(f"Saved {path}", "green")

    def error(self, message: str) -> None:
        """A database's URL in the wrong place would be quoted as a file's name, so its password is left out."""
        self.print("Error: ", "bold red", end="")
        self.print(_PASSWORD.sub(r"\1***@", message))

    def note(self, *messages: str) -> None:
        for message in messages:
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
        self._rich().print(text, soft_wrap=True)

    def table(self, rows: Iterable[Sequence[str]]) -> None:
        for row in zip(*map(aligned, zip(*rows, strict=True)), strict=True):
            self.print("  ".join(row).rstrip())

    @contextmanager
    def working(self, label: str) -> Iterator[Callable[[str], None]]:
        """Show a spinner until the block ends. Gives a function that shows a text's last lines below the spinner."""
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

        with Live(spinner, console=self._rich(), transient=True, redirect_stdout=False, redirect_stderr=False) as live:
            yield show

    def _rich(self) -> rich.console.Console:
        """Markup is off, but text must still pass through `printable`."""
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
        except OSError as error:
            if error.errno not in _PIPE_CLOSED:
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Or Python's flush at exit would fail too.
            raise SystemExit(Exit.PIPE_CLOSED) from None


def aligned(cells: Iterable[str], *, to_right: bool = False, widest: int | None = None) -> list[str]:
    """A column's cells, each on one line and all of one width. rich's tables are too slow to import and to fill."""
    texts = [printable(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in cells]
    texts = texts if widest is None else [_shortened(text, widest) for text in texts]
    widths = list(map(width_of, texts))
    full = max(widths)
    gaps = (" " * (full - width) for width in widths)
    return [gap + text if to_right else text + gap for text, gap in zip(texts, gaps, strict=True)]


def width_of(text: str) -> int:
    """In a terminal's cells."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def one_line(text: str, limit: int) -> str:
    return _shortened(" ".join(text.split()), limit)


stdout, stderr = Console("stdout"), Console("stderr")
