"""`codeagent chat`: questions that build on each other."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress

from codeagent.cli import options as o
from codeagent.cli.console import exit_code, stderr, stdout
from codeagent.core.errors import AgentError, InputError

_EXIT_WORDS = ("exit", "quit", "/exit", "/quit")


def chat(
    files: o.Files = None,
    *,
    model: o.ModelOptions,
    folder: o.Folder = o.DEFAULT_FOLDER,
    private: o.Private = False,
    sandbox: o.SandboxOptions,
    reader: o.ReaderOptions,
) -> None:
    """Ask one question after another. Variables and history stay between them."""
    from codeagent.analysis.analyst import Analyst
    from codeagent.cli.answers import deliver, follow, spend_line

    if "-" in (files or ()):
        raise InputError("chat reads its questions from stdin, so the data cannot come from there. Name a file.")
    analyst = Analyst(
        *files or (),
        model=model.chosen(),
        runtime=sandbox.chosen(),
        read_options=reader.chosen(),
        private=private,
    )
    stderr.note(*analyst.inputs.notes)
    o.load_if_local(analyst.model)
    for name, origin in analyst.inputs.origins.items():
        stderr.print(f"{analyst.source.variable(name)}: {origin.file} {origin.options.sheet or ''}", "dim")
    is_typed, status = sys.stdin.isatty(), 0
    with analyst.conversation() as conversation:
        for question in _typed_questions() if is_typed else _piped_questions():
            if question.lower() in _EXIT_WORDS:
                break
            try:
                response = follow(conversation.stream(question), stdout)
                deliver(response.unwrap(), folder=folder)
                stderr.print(spend_line(response), "dim")
            except AgentError as error:
                stderr.error(error.message)
                status = 0 if is_typed else exit_code(error)
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                stderr.print("\nStopped. The variables are as they were before this question.", "yellow")
    raise SystemExit(status)


def _typed_questions() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (It gives input() line editing and history.)
    stderr.print("Ctrl-C stops a question, and Ctrl-D leaves.", "dim")
    with suppress(EOFError):
        while True:
            stdout.print()
            try:
                if question := input("> ").strip():
                    yield question
            except KeyboardInterrupt:
                continue
    stdout.print()


def _piped_questions() -> Iterator[str]:
    for question in filter(None, map(str.strip, sys.stdin)):
        stdout.print(f"\n> {question}", "bold")
        yield question
