"""A run of a CodeAgent, shown as it happens."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any

from codeagent.agents.code.result import CodeResult
from codeagent.cli.console import Console
from codeagent.core.events import CodeEnded, CodeStarted, Event, Finished, Retry, SandboxOutput, TextDelta
from codeagent.core.response import Response
from codeagent.core.text import clip

_LONGEST_REASON = 600


def follow(events: Generator[Event, None, Any], console: Console) -> Response[CodeResult[Any]]:
    """Show each piece of code, what it prints and why it is tried again. The answer is left to the caller."""
    with closing(events), closing(_Progress(console)) as progress:
        for event in events:
            if isinstance(event, Finished) and not event.depth:
                return event.response
            progress.show(event)
    raise AssertionError("every run ends with Finished")


def heading(console: Console, title: str) -> None:
    console.print(f"{title}:", "bold cyan")


def show_output(text: str, console: Console) -> None:
    if text:
        heading(console, "Output")
        console.print(f"{text.rstrip()}\n")


def spend_line(response: Response[Any]) -> str:
    usage = response.usage
    cost = f"${usage.cost:.4f}" if usage.cost else ""
    return ", ".join(
        filter(None, [response.model, f"{usage.total_tokens:,} tokens", cost, f"{response.duration:.1f} s"])
    )


class _Progress:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._spinner = ExitStack()
        self._printed = ""
        self._wait_for("Writing code")

    def show(self, event: Event) -> None:
        console = self._console
        match event:
            case TextDelta(text):
                self._reply += text
                self._show_reply(self._reply)
            case CodeStarted(code):
                self.close()
                heading(console, "Code")
                console.code(code)
                console.print()
                self._wait_for("Running")
            case SandboxOutput(text):
                self.close()
                if not self._printed:
                    heading(console, "Output")
                console.print(text, end="")
                self._printed = text
            case CodeEnded(execution):
                if execution.preview:
                    self.show(SandboxOutput(f"{execution.preview}\n"))
                self.close()
                if self._printed:
                    console.print("" if self._printed.endswith("\n") else "\n")
                self._printed = ""
                self._wait_for("Writing code")
            case Retry(reason, delay):
                self.close()
                pause = f" Trying again in {delay:.0f} s." if delay >= 1 else ""
                console.print(f"{clip(reason, _LONGEST_REASON)}{pause}\n", "yellow")
                self._wait_for("Trying again")

    def close(self) -> None:
        self._spinner.close()

    def _wait_for(self, label: str) -> None:
        self._reply = ""
        self._show_reply = self._spinner.enter_context(self._console.working(label))
