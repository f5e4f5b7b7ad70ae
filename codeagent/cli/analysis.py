"""The commands that analyse files: `ask`, `chat` and `rerun`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from codeagent.cli import options as o
from codeagent.cli.console import Console, exit_code, stderr, stdout
from codeagent.core.errors import AgentError, InputError

if TYPE_CHECKING:
    from codeagent.agents.code.result import CodeResult
    from codeagent.analysis.source import Source

_EXIT_WORDS = ("exit", "quit", "/exit", "/quit")
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def ask(
    question: Annotated[str, Argument(metavar="QUESTION", help="What you want to know.")],
    files: o.Files = None,
    *,
    model: o.ModelOptions,
    type_name: o.TypeName = None,
    schema: o.Schema = None,
    as_json: o.AsJson = False,
    out: o.Out = None,
    save: Annotated[
        Path | None, Option(metavar="FILE.py", help="Save the analysis as a new script, for codeagent rerun.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a report as a new, self-contained page.")
    ] = None,
    folder: o.Folder = o.DEFAULT_FOLDER,
    private: o.Private = False,
    show_prompt: Annotated[bool, Option("--show-prompt", help="Print what the model would be sent, and stop.")] = False,
    sandbox: o.SandboxOptions,
    reader: o.ReaderOptions,
) -> None:
    """Answer a question about files, showing the code as it runs."""
    if not question.strip():
        raise InputError("The question is empty. Put it in quotes before the files.")
    if os.path.isfile(question):
        raise InputError(f'The question comes before the files, as in: codeagent ask "QUESTION" {question}')
    files = o.given_or_piped(files)
    sandboxes = None if show_prompt else sandbox.started_for(files)

    from codeagent.analysis.analyst import Analyst
    from codeagent.analysis.rerun import checked_program
    from codeagent.cli.answers import deliver, follow, spend_line
    from codeagent.data import check_destination, check_free
    from codeagent.testing import ScriptedModel

    if out:
        check_destination(out)
    for path in filter(None, [save, report]):
        check_free(path)
    analyst = Analyst(
        *files,
        model=ScriptedModel([]) if show_prompt else model.chosen(),
        runtime=sandboxes,
        output_type=o.chosen_type(type_name, schema),
        read_options=reader.chosen(),
        private=private,
        reusable=save is not None,
    )
    stderr.note(*analyst.inputs.notes)
    if show_prompt:
        for message in analyst.chat_messages(question):
            stdout.heading(message.role.capitalize())
            stdout.print(f"{message.text}\n")
        return
    o.load_if_local(analyst.model)
    console = stderr if as_json else stdout
    response = follow(analyst.stream(question), console)
    try:
        deliver(response.unwrap(), folder=folder, as_json=as_json, out=out)
    finally:
        if report:
            from codeagent.agents.code.report import save_report

            console.saved(save_report(response, report, question=question, inputs=analyst.inputs))
    if save:
        console.saved(checked_program(response.unwrap()).save(save))
    stderr.print(spend_line(response), "dim")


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


def rerun(
    script: Annotated[Path, Argument(metavar="SCRIPT", help="A script that ask --save wrote.")],
    files: o.Files = None,
    as_json: o.AsJson = False,
    out: o.Out = None,
    folder: o.Folder = o.DEFAULT_FOLDER,
    schema: o.Schema = None,
    repair: Annotated[bool, Option("--repair", help="If it fails, let a model mend it, and save that anew.")] = False,
    *,
    model: o.ModelOptions,
    private: o.Private = False,
    sandbox: o.SandboxOptions,
    reader: o.ReaderOptions,
) -> None:
    """Run a saved script on new files, in the sandbox and with no model."""
    files = o.given_or_piped(files)
    sandboxes = sandbox.started_for(files or [str(script)])

    from codeagent.agents.code.program import Program
    from codeagent.analysis.rerun import harmless_changes, with_new_files
    from codeagent.cli.answers import deliver
    from codeagent.data import check_destination

    if out:
        check_destination(out)
    console = stderr if as_json else stdout
    program = Program.load(script, o.chosen_type(None, schema), runtime=sandboxes)
    program, source = with_new_files(program, files, reader.chosen())
    stderr.note(*source.inputs.notes, *harmless_changes(program, source))
    result = program.run_on(source.symbols, source.profile)
    if result.error and repair:
        stderr.print(f"{result.error.message}\n", "yellow")
        result = _repaired(result, source, script, console, model=model.chosen(), private=private)
    elif result.stdout and (result.error or result.answer is result.value):  # Else the output is the answer, below.
        console.heading("Output")
        console.print(f"{result.stdout.rstrip()}\n")
    if result.error:
        cause = result.error.traceback.rstrip() or result.error.message
        raise AgentError(f"{cause}\nWith --repair, a model mends the script.", code=result.error.code)
    deliver(result, folder=folder, as_json=as_json, out=out)


def _repaired(
    failed: CodeResult[Any], source: Source, script: Path, console: Console, **settings: Any
) -> CodeResult[Any]:
    """Let a model mend the script, show what it changed, and save the new script beside the old."""
    from difflib import unified_diff

    from codeagent.analysis.analyst import Analyst
    from codeagent.analysis.rerun import checked_program, repair_request
    from codeagent.cli.answers import follow
    from codeagent.data import save_new

    old = failed.program
    analyst = Analyst(source=source, runtime=old.runtime, output_type=old.output, reusable=True, **settings)
    o.load_if_local(analyst.model)
    result = follow(analyst.stream(repair_request(failed, private=analyst.private)), console).unwrap()
    new = checked_program(result, mends=old)
    console.heading("Changes")
    for line in unified_diff(old.code.split("\n"), new.code.split("\n"), "saved", "repaired", lineterm=""):
        console.print(line, _DIFF_STYLES.get(line[:1], ""))
    console.print()
    console.saved(save_new(script.parent, f"{script.stem}-repaired.py", new.script.encode()))
    return result
