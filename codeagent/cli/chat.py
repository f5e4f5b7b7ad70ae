"""`codeagent chat`: question after question about the same files."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress

from codeagent.cli import files as f
from codeagent.cli import options as o
from codeagent.cli.console import stderr, stdout
from codeagent.cli.exits import exit_code
from codeagent.core.errors import AgentError, InputError

_FAREWELLS = ("exit", "quit", "/exit", "/quit")


def chat(
    files: f.Files = None,
    *,
    model: o.ModelOptions,
    folder: f.Folder = f.DEFAULT_FOLDER,
    private: f.Private = False,
    sandbox: o.SandboxOptions,
    reader: f.ReaderOptions,
) -> None:
    """Ask one question after another. Variables and history stay between them."""
    from codeagent.analysis.analyst import Analyst
    from codeagent.cli.answers import deliver
    from codeagent.cli.progress import follow, spend_line

    if "-" in (files or ()):
        raise InputError("chat reads its questions from stdin, so the data cannot come from there. Name a file.")
    analyst = Analyst(
        *files or (),
        model=model.chosen(),
        runtime=sandbox.chosen(),
        read_options=reader.chosen(),
        private=private,
    )
    for note in analyst.inputs.notes:
        stderr.note(note)
    o.load_if_local(analyst.model)
    for name, origin in analyst.inputs.origins.items():
        stderr.print(f"{analyst.inputs.read_as.get(name, name)}: {origin.file} {origin.options.sheet or ''}", "dim")
    is_typed, status = sys.stdin.isatty(), 0
    with analyst.conversation() as conversation:
        for question in _typed_questions() if is_typed else _piped_questions():
            if question.lower() in _FAREWELLS:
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
