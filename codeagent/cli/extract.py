"""`codeagent extract`: a typed value from each file, as JSON Lines."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from codeagent.cli import files as f
from codeagent.cli import options as o
from codeagent.cli.console import stderr, stdout
from codeagent.cli.exits import Exit, exit_code
from codeagent.core.errors import AgentError, ConfigurationError, InputError


def extract(
    files: Annotated[list[str], Argument(metavar="FILES...", help="Text files and images.")],
    schema: o.Schema = None,
    type_name: o.TypeName = None,
    *,
    model: o.ModelOptions,
    prompt: Annotated[str, Option(metavar="TEXT", help="Further instructions for the model.")] = "",
    out: Annotated[Path | None, Option(metavar="FILE", help="Write to this new file, and not to stdout.")] = None,
    concurrency: Annotated[int, Option(metavar="N", min=1, help="Files at a time.")] = 8,
    encoding: f.Encoding = None,
) -> None:
    """Read a typed value from each file, and write a line of JSON for each."""
    from codeagent.agents.batch.workers import FATAL_TO_ALL
    from codeagent.cli.extractor import Extractor

    if (output_type := o.chosen_type(type_name, schema)) is None:
        raise ConfigurationError("Say what to extract, with --schema FILE, --schema module:Type or --type.")
    agent = Extractor(output_type, model.chosen(), prompt, encoding)
    o.load_if_local(agent.model)
    paths: list[Any] = [Path(file) for file in files]
    errors: list[tuple[str, AgentError]] = []
    with _lines_to(out) as write, closing(agent.iter_many(paths, concurrency=concurrency)) as responses:
        for file, response in zip(files, responses, strict=True):
            if error := response.error:
                write({"file": file, "error": {"code": error.code.value, "message": error.message}})
                if error.code in FATAL_TO_ALL:
                    stderr.error(f"Stopped at {file}, since every file would fail alike. {error.message}")
                    raise SystemExit(exit_code(error))
                errors.append((file, error))
            else:
                write({"file": file, "value": agent.output.dump(response.unwrap().obj)})
    if errors:
        file, error = errors[0]
        stderr.error(f"{len(errors):,} of {len(files):,} files gave no value. The first is {file}: {error.message}")
        codes = {exit_code(error) for _, error in errors}
        raise SystemExit(codes.pop() if len(codes) == 1 else Exit.FAILED)


@contextmanager
def _lines_to(path: Path | None) -> Iterator[Callable[[object], object]]:
    if path is None:
        yield stdout.json
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8", buffering=1)
    except OSError as error:
        raise InputError(f"Cannot write a new file {path} ({error.strerror}). Nothing is ever overwritten.") from None
    with file:
        yield lambda line: file.write(json.dumps(line) + "\n")
