"""An answer, printed and saved."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from codeagent.agents.code.result import CodeResult
from codeagent.cli.console import Console, stderr, stdout
from codeagent.cli.progress import heading
from codeagent.cli.tables import as_text
from codeagent.core.errors import InputError
from codeagent.core.execution import Artifact
from codeagent.core.jsonable import jsonable
from codeagent.data import save_new, write_table


def deliver(result: CodeResult[Any], *, folder: Path, as_json: bool = False, out: Path | None = None) -> None:
    """Print the answer, save the code's figures and files, and write the answer to `out`."""
    answer, console = result.answer, stderr if as_json else stdout
    if as_json:
        stdout.json(_as_json(answer))
    elif answer is not None or not result.artifacts:
        heading(console, "Answer")
        text = as_text(answer, for_terminal=console.is_terminal)
        console.print(text, "" if "\n" in text else "bold")
    save_artifacts(result.artifacts, folder, console)
    if out:
        announce_saved(write_table(answer, out), console)


def save_artifacts(artifacts: Iterable[Artifact], folder: Path, console: Console) -> None:
    for artifact in artifacts:
        announce_saved(save_new(folder, artifact.name, artifact.data), console)


def announce_saved(path: Path, console: Console) -> None:
    console.print(f"Saved {path}", "green")


def _as_json(answer: Any) -> Any:
    try:
        return jsonable(answer)
    except ValueError as error:
        raise InputError(f"The answer has no JSON form: {error}. Name the type you want with --type.") from None
