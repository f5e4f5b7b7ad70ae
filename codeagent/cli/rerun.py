"""`codeagent rerun`: a saved script on new files, with no model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from codeagent.cli import files as f
from codeagent.cli import options as o
from codeagent.cli.console import Console, stderr, stdout
from codeagent.core.errors import AgentError

if TYPE_CHECKING:
    from codeagent.agents.code.program import Program
    from codeagent.agents.code.result import CodeResult
    from codeagent.data import Inputs

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def rerun(
    script: Annotated[Path, Argument(metavar="SCRIPT", help="A script that ask --save wrote.")],
    files: f.Files = None,
    as_json: f.AsJson = False,
    out: f.Out = None,
    folder: f.Folder = f.DEFAULT_FOLDER,
    schema: o.Schema = None,
    repair: Annotated[bool, Option("--repair", help="If it fails, let a model mend it, and save that anew.")] = False,
    *,
    model: o.ModelOptions,
    private: f.Private = False,
    sandbox: o.SandboxOptions,
    reader: f.ReaderOptions,
) -> None:
    """Run a saved script on new files, in the sandbox and with no model."""
    files = f.given_or_piped(files)
    sandboxes = sandbox.started_for(files or [str(script)])

    from codeagent.agents.code.program import Program
    from codeagent.analysis.rerun import read_for
    from codeagent.cli.answers import deliver
    from codeagent.cli.progress import show_output
    from codeagent.data import check_destination

    if out:
        check_destination(out)
    console = stderr if as_json else stdout
    program = Program.load(script, o.chosen_type(None, schema), runtime=sandboxes)
    program, inputs = read_for(program, files, reader.chosen())
    for note in [*inputs.notes, *program.differences(inputs)]:
        stderr.note(note)
    result = program.run_on(inputs)
    if result.error and repair:
        stderr.print(f"{result.error.message}\n", "yellow")
        result = _repaired(result, inputs, script, console, model=model.chosen(), private=private)
    elif result.error or result.answer is result.value:  # Otherwise what it printed is the answer.
        show_output(result.stdout, console)
    if result.error:
        cause = result.error.traceback.rstrip() or result.error.message
        raise AgentError(f"{cause}\nWith --repair, a model mends the script.", code=result.error.code)
    deliver(result, folder=folder, as_json=as_json, out=out)


def _repaired(
    failed: CodeResult[Any], inputs: Inputs, script: Path, console: Console, **settings: Any
) -> CodeResult[Any]:
    from codeagent.analysis.analyst import Analyst
    from codeagent.analysis.rerun import checked_program, repair_request
    from codeagent.cli.answers import announce_saved
    from codeagent.cli.progress import follow
    from codeagent.data import save_new

    old = failed.program
    analyst = Analyst(inputs=inputs, runtime=old.runtime, output_type=old.output, reusable=True, **settings)
    o.load_if_local(analyst.model)
    result = follow(analyst.stream(repair_request(failed, private=analyst.private)), console).unwrap()
    new = checked_program(result, mends=old)
    _show_changes(old, new, console)
    announce_saved(save_new(script.parent, f"{script.stem}-repaired.py", new.script.encode()), console)
    return result


def _show_changes(old: Program[Any], new: Program[Any], console: Console) -> None:
    from difflib import unified_diff

    from codeagent.cli.progress import heading

    heading(console, "Changes")
    for line in unified_diff(old.code.split("\n"), new.code.split("\n"), "saved", "repaired", lineterm=""):
        console.print(line, _DIFF_STYLES.get(line[:1], ""))
    console.print()
