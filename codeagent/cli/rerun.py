"""`codeagent rerun`: a saved analysis on new data."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from codeagent.cli import options as o
from codeagent.cli.console import Console, stderr, stdout
from codeagent.core.errors import AgentError

if TYPE_CHECKING:
    from codeagent.agents.code.program import Program
    from codeagent.agents.code.result import CodeResult
    from codeagent.analysis.source import Source

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def rerun(
    script: Annotated[Path, Argument(metavar="SCRIPT", help="A script that ask --save wrote.")],
    files: Annotated[
        list[str] | None,
        Argument(
            metavar="FILES", help="The new data. Default: the original files. VARIABLE=FILE says which file is which."
        ),
    ] = None,
    as_json: o.AsJson = False,
    out: o.Out = None,
    folder: o.Folder = o.DEFAULT_FOLDER,
    schema: o.Schema = None,
    report: o.Report = None,
    accept_changes: Annotated[
        bool, Option("--accept-changes", help="Run even if the new data looks very different from the original.")
    ] = False,
    save: Annotated[
        Path | None, Option(metavar="SCRIPT", help="Save a new script that takes this data as the original.")
    ] = None,
    repair: Annotated[
        bool, Option("--repair", help="If the script fails, let a model fix it, and save the result beside it.")
    ] = False,
    *,
    model: o.ModelOptions,
    private: o.Private = False,
    sandbox: o.SandboxOptions,
    reader: o.ReaderOptions,
) -> None:
    """Run a saved analysis on new data, with no model."""
    files = o.given_or_piped(files)
    sandboxes = sandbox.started_for(files or [str(script)])

    from codeagent.agents.code.program import CHANGED_CONTENTS, Program
    from codeagent.analysis.rerun import harmless_changes, with_new_files, written_for
    from codeagent.cli.answers import deliver

    o.OutputOptions(out=out, save=save, report=report).check()
    console = stderr if as_json else stdout
    program = Program.load(script, o.chosen_type(None, schema), runtime=sandboxes)
    program, source = with_new_files(program, files, reader.chosen())
    notes = (*source.warnings, *harmless_changes(program, source))
    for pair in source.inputs.pairs:
        stderr.print(pair, "dim")
    stderr.note(*notes)
    run = partial(Program.run_on, symbols=source.symbols, columns=source.profile, accept_changes=accept_changes)
    result = run(program)
    try:
        if result.error and repair:
            stderr.print(f"{result.error.message}\n", "yellow")
            # The model keeps what it can of the script, old words included, so the new one is rerun like any other.
            if mended := _repaired(result, source, script, console, model=model.chosen(), private=private):
                why, result = f"A model changed the script, which had stopped: {result.error.message}", run(mended)
                result = replace(result, warnings=(why, *result.warnings))
        elif result.stdout and (result.error or not isinstance(result.answer, str) or result.answer is result.value):
            console.heading("Output")  # Otherwise the output is the answer, below.
            console.print(f"{result.stdout.rstrip()}\n")
        if result.error:
            cause = result.error.traceback.rstrip() or result.error.message
            accept = "If that is as it should be, add --accept-changes. " * (result.error.type == CHANGED_CONTENTS)
            mend = "The model did not mend the script." if repair else "With --repair, a model mends the script."
            raise AgentError(f"{cause}\n{accept}{mend}", code=result.error.code)
        deliver(result, folder=folder, as_json=as_json, out=out)
    finally:
        if report:
            notes = (f"This is a rerun of the saved script {script.name}.", *notes)
            console.saved(replace(result, files=source.inputs.file_names, notes=notes).save_report(report))
    if save:
        console.saved(written_for(result.program, source).save(save))


def _repaired(
    failed: CodeResult[Any], source: Source, script: Path, console: Console, **settings: Any
) -> Program[Any] | None:
    """Let a model mend the script, show what it changed, and save the new script beside the old."""
    from difflib import unified_diff

    from codeagent.analysis.analyst import Analyst
    from codeagent.analysis.rerun import checked_program, repair_request
    from codeagent.cli.answers import follow
    from codeagent.data import save_new
    from codeagent.sandbox.languages import in_language

    old = failed.program
    runtime = in_language(old.language, old.runtime)
    analyst = Analyst(source=source, runtime=runtime, output_type=old.output, reusable=True, **settings)
    o.load_if_local(analyst.model)
    result = follow(analyst.stream(repair_request(failed, private=analyst.private)), console).unwrap()
    new = checked_program(result, mends=old)
    if new.analysis == old.analysis:  # Saved with the new data's profile, it would pass unmended.
        return None
    console.heading("Changes")
    for line in unified_diff(old.code.split("\n"), new.code.split("\n"), "saved", "repaired", lineterm=""):
        console.print(line, _DIFF_STYLES.get(line[:1], ""))
    console.print()
    console.saved(save_new(script.parent, f"{script.stem}-repaired{script.suffix or '.py'}", new.script.encode()))
    return new
