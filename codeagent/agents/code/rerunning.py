"""An analysis saved as a script, run again on new files, and mended if they have changed."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from codeagent.agents.code.fitting import read_while_starting
from codeagent.agents.code.program import Program
from codeagent.agents.code.result import CodeResult, CodeStatus, fenced
from codeagent.agents.code.syntax import parse_quietly
from codeagent.core.errors import AgentError, ErrorCode, InputError
from codeagent.core.jsonable import jsonable, library_of
from codeagent.core.text import clip
from codeagent.data import Inputs, Origin, ReadOptions, reload_inputs
from codeagent.sandbox.values import dumps

_INSPECTIONS = {"print", "len", "list", "head", "tail", "describe", "info", "unique", "nunique", "value_counts"}
_INSPECTIONS |= {"isna", "isnull", "groupby", "sum", "mean", "median", "min", "max", "count", "size", "tolist"}


def checked_program(result: CodeResult[Any]) -> Program[Any]:
    """The result's program without its mere looks at the data, once its script has given the same answer afresh."""
    program = result.program
    for attempt in result.attempts[:-1]:
        if attempt.status is CodeStatus.CODING and _only_looks(attempt.code):
            program = replace(program, code=program.code.replace(f"{attempt.code}\n\n", "", 1))
    loaded = Program.from_script(program.script, runtime=program.runtime)
    again = replace(loaded, output=program.output, data=program.data).run()
    if again.error or not _same(again.answer, result.answer):
        outcome = again.error.message if again.error else f"It gave {clip(repr(again.answer), 200)}."
        raise AgentError(
            f"The script was not saved, because it did not give the same answer in a fresh sandbox. {outcome}",
            code=ErrorCode.VALIDATION_ERROR,
        )
    return program


def read_for(
    program: Program[Any], files: Sequence[str | Path], options: ReadOptions | None = None
) -> tuple[Program[Any], Inputs]:
    """`files`, or else the recorded ones, read as the program's were; and the program with limits that fit them."""
    origins = program.origins or {name: Origin(name, ReadOptions()) for name in program.table_columns}
    if not files and origins and not program.origins:
        raise InputError(f"The script records no file. Name one for each of: {', '.join(origins)}.")
    files = files or list(dict.fromkeys(origin.file for origin in origins.values()))
    inputs, runtime = read_while_starting(partial(reload_inputs, origins, files, options), files, program.runtime)
    return replace(program, runtime=runtime), inputs


def repair_request(failed: CodeResult[Any], inputs: Inputs, *, private: bool) -> str:
    """The task for a model that is to mend a program. An error from running it may quote cells."""
    program, error = failed.program, failed.error
    assert error
    cause = error.message if not private or error.code is ErrorCode.INVALID_INPUT else "It failed."
    # The line that reads a large file is written anew for the new one.
    code = "\n".join(line for line in program.code.split("\n") if not any(name in line for name in inputs.read_as))
    return (
        f"{program.question}\n\nThis script answered that for earlier data:\n{fenced(code.strip(), 'python')}\n"
        f"On the present data: {clip(cause, 2000)}\nWrite the whole script again, changing as little as you can."
    )


def _only_looks(code: str) -> bool:
    tree = parse_quietly(code)
    if tree is None or not all(isinstance(statement, ast.Expr) for statement in tree.body):
        return False
    called = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return all(getattr(function, "attr", getattr(function, "id", "")) in _INSPECTIONS for function in called)


def _same(left: Any, right: Any) -> bool:
    if library_of(left) == "pandas" and hasattr(left, "equals"):
        return bool(left.equals(right))
    try:
        return bool(jsonable(left) == jsonable(right))
    except ValueError:
        return dumps(left) == dumps(right)
