"""What can be told about code without running it."""

from __future__ import annotations

import ast
import builtins
import traceback
import warnings
from collections.abc import Iterable

from codeagent.core.errors import ErrorCode
from codeagent.core.execution import ExecutionError

_TAKEN_FOR_GRANTED = {
    "pd": "import pandas as pd",
    "np": "import numpy as np",
    "plt": "import matplotlib.pyplot as plt",
    "NoAnswer": "class NoAnswer(Exception): ...",
}


def parse_quietly(code: str) -> ast.Module | None:
    try:
        return parse(code)
    except SyntaxError:
        return None


def parse(code: str) -> ast.Module:
    """Parsing runs nothing. Whatever stops it is raised as a SyntaxError."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code, "<code>")
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "the code is nested too deeply") from None


def names_read(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def names_bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.alias(name=name, asname=asname):
                names.add(asname or name.partition(".")[0])
    return names


def names_changed(tree: ast.AST) -> set[str]:
    """Bound, or visibly changed in place."""
    names = names_bound(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            names |= names_read(node.value)
        elif isinstance(node, ast.Call) and any(keyword.arg == "inplace" for keyword in node.keywords):
            names |= names_read(node.func)
    return names


def with_missing_names(code: str, defined: set[str], record_types: Iterable[str] = ()) -> str:
    """Define what the code takes for granted, so that it is a whole script. For the output's classes a dict will do."""
    tree = parse_quietly(code)
    if tree is None or "__future__" in code:
        return code
    unbound = names_read(tree) - names_bound(tree) - defined - set(dir(builtins))
    definitions = _TAKEN_FOR_GRANTED | {name: f"{name} = dict" for name in record_types}
    return "\n".join([*(line for name, line in definitions.items() if name in unbound), code])


def as_one_script(pieces: Iterable[str]) -> str:
    """Pieces that ran one after another, as one script. Only its first lines may import from `__future__`."""
    pieces = list(pieces)
    if len(pieces) == 1:
        return pieces[0]
    lines = "\n\n".join(pieces).split("\n")
    return "\n".join(sorted(lines, key=lambda line: not line.startswith("from __future__ import ")))


def syntax_error(code: str) -> ExecutionError | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            # The compiler finds more than the parser does, such as `return` outside a function.
            compile(parse(code), "<code>", "exec", dont_inherit=True)
    except (SyntaxError, RecursionError) as error:
        text = "".join(traceback.format_exception_only(error))
        line = getattr(error, "lineno", None)
        return ExecutionError(ErrorCode.SANDBOX_EXECUTION_FAILED, type(error).__name__, str(error), text, line)
    return None
