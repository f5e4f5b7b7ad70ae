"""Runs pieces of code, one after another, in one namespace."""

from __future__ import annotations

import ast
import builtins
import linecache
import mmap
import sys
from itertools import takewhile
from types import CodeType, ModuleType
from typing import Any

from codeagent_guest.assignment import MARK, MarkAssignments, call
from codeagent_guest.failures import step_filename

_KEEP = "<value>"
_UNSET = object()
_RESERVE_BYTES = 2**22


class Dialect:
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
        """Called when code has ended cleanly. Raising makes it a failure after all."""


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
    def __init__(self, dialect: Dialect) -> None:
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

    def run(self, code: str, variable: str | None) -> tuple[Any, bool]:
        """The code's last expression, and whether it assigned `variable`. Raises whatever the code raises."""
        self._steps += 1
        self._last, self._marked = None, False
        before = self.namespace.get(variable or "", _UNSET)
        self._execute(self._compile(code, variable))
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

    def _compile(self, code: str, variable: str | None) -> CodeType:
        lines = [f"{line}\n" for line in code.replace("\r\n", "\n").split("\n")]
        linecache.cache[self.filename] = (len(code), None, lines, self.filename)
        tree = ast.parse(code, self.filename)
        final = tree.body[-1] if tree.body else None
        # Where the global is unset, its presence afterwards is proof enough, but a function may run in a later step.
        if variable and variable in code and (variable in self.namespace or "global" in code):
            MarkAssignments(variable).visit(tree)
        if isinstance(final, ast.Expr):
            final.value = call(_KEEP, final, final.value)
        return self._dialect.compile(tree, self.filename)

    def _mark(self, value: Any = None) -> Any:
        self._marked = True
        return value

    def _keep(self, value: Any) -> None:
        self._last = value
