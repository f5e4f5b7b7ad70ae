"""The policy for RestrictedPython's transformer, which refuses any syntax that has not been reviewed.

Items, iteration, unpacking and calls reach only what the code already holds, so they are left as CPython runs them.
"""

from __future__ import annotations

import ast
import sys
from typing import Any, NoReturn

from RestrictedPython.transformer import RestrictingNodeTransformer

from codeagent_guest.assignment import call
from codeagent_guest.restricted import attributes
from codeagent_guest.restricted.patterns import PatternClasses

_GUARD, _PRIVATE, _CLASSES = "<guard>", "<private>", "<classes>"
HOOKS = {_GUARD: attributes.guard, _PRIVATE: attributes.guard_private, _CLASSES: PatternClasses}

_UNGUARDED = """
    AnnAssign Assign AsyncFor AsyncFunctionDef AsyncWith AugAssign Await Call For FunctionDef MatchAs MatchMapping
    MatchOr MatchSequence MatchSingleton MatchStar MatchValue Module Name Nonlocal ParamSpec Subscript TryStar
    TypeAlias TypeVar TypeVarTuple With comprehension match_case
"""
_UNGUARDED_NODES = frozenset(_UNGUARDED.split())
_FRAMES_PER_NODE = 6
_NAME_FIELDS = ("id", "name", "asname", "arg", "rest")
_RESERVED = ("__builtins__", "__import__")


class Policy(RestrictingNodeTransformer):
    def __init__(self, filename: str) -> None:
        super().__init__()
        self._filename = filename
        self._class_finders: list[ast.expr] = []
        self._holders: list[str] = []
        self._holder = ""

    def apply(self, tree: ast.Module) -> None:
        """Rewrites the tree in place. A long sum or chain of `elif` nests deeply, so this takes room to recurse."""
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(min(limit * _FRAMES_PER_NODE, 2**30))
        try:
            self.visit(tree)
        finally:
            sys.setrecursionlimit(limit)

    def visit(self, node: ast.AST) -> Any:
        for field in _NAME_FIELDS:
            if (name := getattr(node, field, None)) in _RESERVED:
                self.error(node, f"The name {name} is not available here. Use built-in names and import statements.")
        return self.node_contents_visit(node) if type(node).__name__ in _UNGUARDED_NODES else super().visit(node)

    def error(self, node: ast.AST, info: str) -> NoReturn:
        raise SyntaxError(info, (self._filename, getattr(node, "lineno", 1), None, None))

    def not_allowed(self, node: ast.AST) -> NoReturn:
        self.error(node, f"{type(node).__name__} syntax is not allowed here. Write it as Python 3.11 would.")

    def check_name(self, node: Any, name: str | None, allow_magic_methods: bool = False) -> None:
        """Any name may be bound: the guards go by names that no source text can spell."""

    def check_import_names(self, node: ast.Import | ast.ImportFrom) -> ast.AST:
        if getattr(node, "is_lazy", False):
            self.error(node, "Lazy imports are not allowed here. Use a plain import.")
        for alias in node.names:
            if alias.name != "__version__" and any(part.startswith("_") for part in alias.name.split(".")):
                self.error(node, f"{alias.name} is private, and cannot be imported here. Import public names.")
        return self.node_contents_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.node_contents_visit(node)
        if not _is_free(node):
            node.value = call(_GUARD if node.attr.endswith("__") else _PRIVATE, node.value, node.value)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        """A class body looks names up in a mapping that its metaclass supplies, so the guards are declared global."""
        first = len(self._holders)
        self.node_contents_visit(node)
        declaration = ast.copy_location(ast.Global([*HOOKS, *self._holders[first:]]), node)
        node.body.insert(0 if ast.get_docstring(node, clean=False) is None else 1, declaration)
        return node

    def visit_Match(self, node: ast.Match) -> list[ast.AST]:
        """A pattern can only name its class, so a variable set just before holds the checked ones."""
        outer = self._holder, self._class_finders
        self._holder, self._class_finders = f"<match {node.lineno}:{node.col_offset}>", []
        self.node_contents_visit(node)
        holder, finders = self._holder, self._class_finders
        self._holder, self._class_finders = outer
        if not finders:
            return [node]
        self._holders.append(holder)
        setup = ast.Assign([ast.Name(holder, ast.Store())], call(_CLASSES, node, *finders))
        return [ast.fix_missing_locations(ast.copy_location(setup, node)), node]

    def visit_MatchClass(self, node: ast.MatchClass) -> ast.AST:
        for name in node.kwd_attrs:
            if not attributes.is_free_to_read(name):
                self.error(node, f"A pattern cannot read the attribute {name!r} here. Match the class, then read it.")
        self.node_contents_visit(node)
        if node.patterns or not isinstance(node.cls, ast.Name):
            finder = ast.Lambda(ast.arguments([], [], None, [], [], None, []), node.cls)
            number = str(len(self._class_finders))
            self._class_finders.append(ast.Tuple([finder, ast.Constant(len(node.patterns))], ast.Load()))
            node.cls = ast.Attribute(ast.Name(self._holder, ast.Load()), number, ast.Load())
        return ast.fix_missing_locations(node)


def _is_free(node: ast.Attribute) -> bool:
    match node:
        case ast.Attribute(ast.Constant(str(template)), "format", ast.Load()):
            return attributes.guarded_field(template) is None
        case ast.Attribute(ctx=ast.Load()):
            return attributes.is_free_to_read(node.attr)
    return attributes.is_free_to_read(node.attr) and attributes.is_free_to_write(node.attr)  # `+=` does both.
