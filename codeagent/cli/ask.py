"""`codeagent ask`: one question about data."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from codeagent.cli import options as o
from codeagent.cli.console import stderr, stdout
from codeagent.core.errors import InputError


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
