"""Runs pieces of code, one after another, in one namespace, and tells whether each assigned a given variable."""

from __future__ import annotations

import ast
import builtins
import linecache
import mmap
import sys
from collections.abc import Callable
from itertools import takewhile
from types import CodeType, ModuleType
from typing import Any

from codeagent_guest.descriptions import step_filename

_KEEP = "<value>"
_UNSET = object()
_RESERVE_BYTES = 2**22

MARK = "<assigned>"  # No source text can spell this name.

_MUTATORS = frozenset(
    {"add", "append", "clear", "discard", "extend", "insert", "remove", "reverse", "setdefault", "sort", "update"}
)


class PythonDialect:
    """Plain Python. A subclass can put another compiler and other builtins in its place."""

    def compile(self, tree: ast.Module, filename: str) -> CodeType:
        """The tree may call the executor's hooks, whose names are in angle brackets."""
        _declare_loop_variables(tree)
        return compile(tree, filename, "exec", dont_inherit=True)

    def builtins(self) -> dict[str, Any]:
        """The executor adds its hooks to this dict."""
        vars(builtins).update(exit=sys.exit, quit=sys.exit)
        return vars(builtins)

    def finish(self) -> None:
        """Called when the code has ended cleanly. If this raises, the step fails."""


def _declare_loop_variables(tree: ast.Module) -> None:
    """`global` changes no meaning at the top level, but there it selects instructions that CPython can specialise."""
    loops = [statement for statement in tree.body if isinstance(statement, ast.For | ast.While)]
    names = {node.id for loop in loops for node in ast.walk(loop) if isinstance(node, ast.Name)}
    if names:
        preamble = takewhile(_must_come_first, tree.body)
        tree.body.insert(len(list(preamble)), ast.copy_location(ast.Global(sorted(names)), loops[0]))


def _must_come_first(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant()) | ast.ImportFrom("__future__"):
            return True
    return False


class Executor:
    def __init__(self, dialect: PythonDialect) -> None:
        self._dialect = dialect
        self._steps = 0
        self._last: Any = None
        self._marked = False
        self._reserve = mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY)
        # dataclasses, pickle and typing look a class's module up by name.
        sys.modules["__main__"] = main = ModuleType("__main__")
        self.namespace = vars(main)
        self.namespace["__builtins__"] = names = dialect.builtins()
        names.update({MARK: self._mark, _KEEP: self._keep})

    @property
    def filename(self) -> str:
        """What tracebacks call the latest piece of code."""
        return step_filename(self._steps)

    def add_hook(self, name: str, hook: Callable[..., object]) -> None:
        self.namespace["__builtins__"][name] = hook

    def run(
        self, code: str, variable: str | None, prepare: Callable[[ast.Module], None] | None = None
    ) -> tuple[Any, bool]:
        """The code's last expression, and whether it assigned `variable`. Raises whatever the code raises.

        `prepare` sees the code's tree first, and may add calls of hooks to it.
        """
        self._steps += 1
        self._last, self._marked = None, False
        before = self.namespace.get(variable or "", _UNSET)
        self._execute(self._compile(code, variable, prepare))
        self._dialect.finish()
        after = self.namespace.get(variable or "", _UNSET)
        last, self._last = self._last, None
        return last, after is not _UNSET and (self._marked or after is not before)

    def _execute(self, code: CodeType) -> None:
        try:
            exec(code, self.namespace)
        except MemoryError:
            self._reserve.close()  # With no memory at all, CPython loops for ever while it unwinds.
            raise
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise

    def _compile(self, code: str, variable: str | None, prepare: Callable[[ast.Module], None] | None) -> CodeType:
        lines = [f"{line}\n" for line in code.replace("\r\n", "\n").split("\n")]
        linecache.cache[self.filename] = (len(code), None, lines, self.filename)
        tree = ast.parse(code, self.filename)
        final = tree.body[-1] if tree.body else None
        if prepare:
            prepare(tree)
        # An unset global can be seen to appear, so it needs marks only if a function might assign it in a later step.
        if variable and variable in code and (variable in self.namespace or "global" in code):
            MarkAssignments(variable).visit(tree)
        if isinstance(final, ast.Expr):
            final.value = hook_call(_KEEP, final, final.value)
        return self._dialect.compile(tree, self.filename)

    def _mark(self, value: Any = None) -> Any:
        self._marked = True
        return value

    def _keep(self, value: Any) -> None:
        self._last = value


def hook_call(name: str, at: ast.AST, *arguments: ast.expr) -> ast.Call:
    """A call of one of the executor's hooks, placed where `at` is."""
    function = ast.copy_location(ast.Name(name, ast.Load()), at)
    return ast.copy_location(ast.Call(function, list(arguments), []), at)


class MarkAssignments(ast.NodeTransformer):
    """Calls `MARK` wherever the global is bound or changed in place. Comparing values misses a second `result = 3`."""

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
                return hook_call(MARK, node, node)
            case ast.Expr(ast.Call(ast.Attribute(owner, method), keywords=keywords)) if self._is_target(owner):
                if method in _MUTATORS or any(keyword.arg == "inplace" for keyword in keywords):
                    node.value = hook_call(MARK, node, node.value)
        return node

    def _statement(self, at: ast.AST) -> ast.stmt:
        return ast.copy_location(ast.Expr(hook_call(MARK, at)), at)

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
