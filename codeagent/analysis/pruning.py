"""A script without the looks at the data that led up to it."""

from __future__ import annotations

import ast
import re
from collections import Counter

from codeagent.agents.code.syntax import READS_ANY_NAME, names_bound, names_mutated, names_read, parse_quietly
from codeagent.core.execution import READING_MARK

_INSPECTIONS = {"len", "list", "head", "tail", "describe", "info", "unique", "nunique", "value_counts", "isna", "sql"}
_INSPECTIONS |= {"isnull", "groupby", "sum", "mean", "median", "min", "max", "count", "size", "tolist", "sort_values"}
# Code that names one of these may draw, write or change something.
_EFFECTS = {"plot", "plt", "sns", "px", "alt", "hist", "boxplot", "savefig", "save", "open", "write", "write_text"}
_EFFECTS |= {"to_csv", "to_excel", "to_parquet", "to_json", "to_sql", "pop", "fit", "seed", "execute", "next"}


def without_looks(code: str, last_piece: str) -> str:
    """Before its `last_piece`, leave out what only prints, and variables that nothing then reads."""
    tree, start = parse_quietly(code), code.rfind(last_piece)
    if tree is None or start < 0 or names_read(tree) & READS_ANY_NAME:
        return code
    lines, first_kept = code.split("\n"), code.count("\n", 0, start) + 1
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    users = Counter(line for each in tree.body for line in _lines_of(each))
    # A function may read a variable that is set further down.
    needed = set().union(*(names_read(each) for each in tree.body if names_bound(each) & own))
    dropped: set[int] = set()
    for statement in reversed(tree.body):
        span = _lines_of(statement)
        is_free = span[-1] < first_kept and all(users[at] == 1 and READING_MARK not in lines[at - 1] for at in span)
        has_effects = names_mutated(statement) or _words(statement) & (_EFFECTS | own)
        if is_free and not has_effects and _only_looks(statement) and not names_bound(statement) & needed:
            dropped.update(span)
        else:
            needed |= _may_read(statement) | (set() if _only_looks(statement) else names_bound(statement))
    for at in sorted(dropped):  # A comment goes with the line below it, and a piece's blank line with the piece.
        while at > 1 and lines[at - 2].startswith("#") and not users[at - 1]:
            dropped.add(at := at - 1)
    dropped |= {at + 1 for at in dropped if not lines[at] and not users[at + 1]}
    return "\n".join(line for at, line in enumerate(lines, 1) if at not in dropped)


def _lines_of(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)


def _may_read(statement: ast.stmt) -> set[str]:
    """A query names variables within its text."""
    texts = (str(node.value) for node in ast.walk(statement) if isinstance(node, ast.Constant))
    return names_read(statement).union(re.findall(r"(?i)(?:\b(?:from|join)\s+\W?|,\s*|@)(\w+)", " ".join(texts)))


def _words(statement: ast.stmt) -> set[str]:
    return names_read(statement) | {node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute)}


def _only_looks(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Name("print"))) | ast.Assign():
            return True
        case ast.Expr():
            called = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
            return all(getattr(function, "attr", getattr(function, "id", "")) in _INSPECTIONS for function in called)
        case ast.For(body=body, orelse=otherwise) | ast.If(body=body, orelse=otherwise):
            return all(map(_only_looks, [*body, *otherwise]))
    return False
