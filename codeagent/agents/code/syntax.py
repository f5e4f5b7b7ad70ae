"""What can be told about Python code without running it."""

from __future__ import annotations

import ast
import os
import threading
import warnings
from functools import lru_cache

# The warning filters belong to the process, and so in Python 3.11 does the parser's count of its depth.
_PARSER = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_PARSER.acquire, after_in_parent=_PARSER.release, after_in_child=_PARSER.release)

READS_ANY_NAME = {"eval", "exec", "globals", "locals", "vars"}
_MUTATORS = {"add", "append", "extend", "insert", "setdefault", "update"}


def parse_quietly(code: str) -> ast.Module | None:
    try:
        return parse(code)
    except SyntaxError:
        return None


def parse(code: str, *, compiles: bool = False) -> ast.Module:
    """Parsing runs nothing. Whatever stops it is raised as a SyntaxError.

    With `compiles`, so is what only the compiler finds, such as `return` outside a function.
    """
    try:
        with _PARSER, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code, "<code>")
            if compiles:
                compile(tree, "<code>", "exec", dont_inherit=True)
            return tree
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "the code is nested too deeply") from None


def parents_in(tree: ast.AST) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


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


@lru_cache(maxsize=64)  # A compiled method runs the same code at every call.
def names_bound_in(code: str) -> frozenset[str]:
    return frozenset(names_bound(tree) if (tree := parse_quietly(code)) else ())


def names_mutated(tree: ast.AST) -> set[str]:
    """The names whose objects the code visibly changes in place."""
    names: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(value=target, ctx=ctx) | ast.Attribute(value=target, ctx=ctx):
                if not isinstance(ctx, ast.Load):
                    names |= names_read(target)
            case ast.Call(ast.Attribute(target, method), _, keywords):
                if method in _MUTATORS or any(keyword.arg == "inplace" for keyword in keywords):
                    names |= names_read(target)
    return names


def names_changed(tree: ast.AST) -> set[str]:
    return names_bound(tree) | names_mutated(tree)
