"""`codeagent ask`: one question about data."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from codeagent.cli import options as o
from codeagent.cli.console import stderr, stdout
from codeagent.core.errors import ConfigurationError


def ask(
    question: Annotated[str, Argument(metavar="QUESTION", help="What you want to know, in quotes.")],
    files: o.Files = None,
    *,
    model: o.ModelOptions,
    type_name: o.TypeName = None,
    schema: o.Schema = None,
    output: o.OutputOptions,
    analysis: o.AnalystOptions,
    show_prompt: Annotated[bool, Option("--show-prompt", help="Print what the model would be sent, and stop.")] = False,
    sandbox: o.SandboxOptions,
    reader: o.ReaderOptions,
) -> None:
    """Answer a question about your data, and show the code that did it."""
    files = o.given_or_piped(files)
    sandboxes = (sandbox.chosen() if sandbox.language else None) if show_prompt else sandbox.started_for(files)

    from codeagent.analysis.analyst import Analyst, require_a_question
    from codeagent.cli.answers import answer_question
    from codeagent.testing import ScriptedModel

    require_a_question(question)
    output.check()
    try:
        chosen = model.chosen()
    except ConfigurationError:
        if not show_prompt:
            raise
        chosen = ScriptedModel([])
    analyst = Analyst(
        *files,
        model=chosen,
        runtime=sandboxes,
        output_type=o.chosen_type(type_name, schema),
        read_options=reader.chosen(),
        reusable=output.save is not None,
        **analysis.settings(None if show_prompt else model),
    )
    stderr.note(*analyst.source.warnings)
    if show_prompt:
        for message in analyst.chat_messages(question):
            stdout.heading(message.role.capitalize())
            stdout.print(f"{message.text}\n")
        return
    answer_question(analyst, question, output, stderr if output.as_json else stdout)
