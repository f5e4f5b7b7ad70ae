"""Marks the places where code assigns one global, since comparing values misses `result = 3` run twice."""

from __future__ import annotations

import ast
from typing import Any

MARK = "<assigned>"  # No source text can spell this name.

_MUTATORS = frozenset(
    {"add", "append", "clear", "discard", "extend", "insert", "remove", "reverse", "setdefault", "sort", "update"}
)


def call(name: str, at: ast.AST, *arguments: ast.expr) -> ast.Call:
    """A call of one of the executor's hooks, placed where `at` is."""
    function = ast.copy_location(ast.Name(name, ast.Load()), at)
    return ast.copy_location(ast.Call(function, list(arguments), []), at)


class MarkAssignments(ast.NodeTransformer):
    """Calls `MARK` wherever the global has just been bound or changed in place."""

    def __init__(self, variable: str) -> None:
        self._variable = variable
        self._is_global = True

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            outer, self._is_global = self._is_global, self._declares_global(node)
            self.generic_visit(node)
            self._is_global = outer
            return node
        if isinstance(node, ast.expr) and not self._has_walrus(node):
            return node  # Long expressions nest more deeply than this visitor could recurse.
        self.generic_visit(node)
        return self._marked(node) if self._is_global else node

    def _marked(self, node: ast.AST) -> Any:
        match node:
            case ast.Assign(targets) | ast.Delete(targets) if any(map(self._is_target, targets)):
                return [node, self._statement(node)]
            case ast.AugAssign(target) | ast.AnnAssign(target, value=ast.expr()) if self._is_target(target):
                return [node, self._statement(node)]
            case ast.For(target, body=body) if self._is_target(target):
                body.insert(0, self._statement(node))
            case ast.With(items, body) if any(self._is_target(item.optional_vars) for item in items):
                body.insert(0, self._statement(node))
            case ast.NamedExpr(target) if self._is_target(target):
                return call(MARK, node, node)
            case ast.Expr(ast.Call(ast.Attribute(owner, method), keywords=keywords)) if self._is_target(owner):
                if method in _MUTATORS or any(keyword.arg == "inplace" for keyword in keywords):
                    node.value = call(MARK, node, node.value)
        return node

    def _statement(self, at: ast.AST) -> ast.stmt:
        return ast.copy_location(ast.Expr(call(MARK, at)), at)

    def _is_target(self, node: ast.expr | None) -> bool:
        match node:
            case ast.Name(name):
                return name == self._variable
            case ast.Tuple(parts) | ast.List(parts):
                return any(map(self._is_target, parts))
            case ast.Subscript(owner) | ast.Attribute(owner) | ast.Starred(owner):
                return self._is_target(owner)
        return False

    def _has_walrus(self, node: ast.expr) -> bool:
        return any(isinstance(part, ast.NamedExpr) and self._is_target(part.target) for part in ast.walk(node))

    def _declares_global(self, scope: ast.AST) -> bool:
        for node in ast.iter_child_nodes(scope):
            if isinstance(node, ast.Global) and self._variable in node.names:
                return True
            nested_scope = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr)
            if not nested_scope and self._declares_global(node):
                return True
        return False
