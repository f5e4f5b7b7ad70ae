"""`codeagent ask`: one question about some files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from codeagent.cli import files as f
from codeagent.cli import options as o
from codeagent.cli.console import stderr, stdout
from codeagent.core.errors import InputError


def ask(
    question: Annotated[str, Argument(metavar="QUESTION", help="What you want to know.")],
    files: f.Files = None,
    *,
    model: o.ModelOptions,
    type_name: o.TypeName = None,
    schema: o.Schema = None,
    as_json: f.AsJson = False,
    out: f.Out = None,
    save: Annotated[
        Path | None, Option(metavar="FILE.py", help="Save the analysis as a new script, for codeagent rerun.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a report as a new, self-contained page.")
    ] = None,
    folder: f.Folder = f.DEFAULT_FOLDER,
    private: f.Private = False,
    show_prompt: Annotated[bool, Option("--show-prompt", help="Print what the model would be sent, and stop.")] = False,
    sandbox: o.SandboxOptions,
    reader: f.ReaderOptions,
) -> None:
    """Answer a question about files, showing the code as it runs."""
    if not question.strip():
        raise InputError("The question is empty. Put it in quotes before the files.")
    if os.path.isfile(question):
        raise InputError(f'The question comes before the files, as in: codeagent ask "QUESTION" {question}')
    files = f.given_or_piped(files)
    sandboxes = None if show_prompt else sandbox.started_for(files)

    from codeagent.analysis.analyst import Analyst
    from codeagent.analysis.rerun import checked_program
    from codeagent.cli.answers import announce_saved, deliver
    from codeagent.cli.progress import follow, heading, spend_line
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
    for note in analyst.inputs.notes:
        stderr.note(note)
    if show_prompt:
        for message in analyst.chat_messages(question):
            heading(stdout, message.role.capitalize())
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

            announce_saved(save_report(response, report, question=question, inputs=analyst.inputs), console)
    if save:
        announce_saved(checked_program(response.unwrap()).save(save), console)
    stderr.print(spend_line(response), "dim")
