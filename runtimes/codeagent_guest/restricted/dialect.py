"""Restricted Python: its built-in names, and its policy for RestrictedPython, which refuses unreviewed syntax.

Items, iteration, unpacking and calls reach only what the code already holds, so they are left as CPython runs them.
"""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any, NoReturn

from RestrictedPython.transformer import RestrictingNodeTransformer

from codeagent_guest.executor import PythonDialect, hook_call
from codeagent_guest.restricted import attributes
from codeagent_guest.restricted.imports import Imports
from codeagent_guest.restricted.substitutes import substitutes
from codeagent_guest.restricted.vetted import WITHHELD, forget_refusals, raise_if_refused, refusal

_GUARD, _PRIVATE, _CLASSES = "<guard>", "<private>", "<classes>"

_UNGUARDED = """
    AnnAssign Assign AsyncFor AsyncFunctionDef AsyncWith AugAssign Await Call For FunctionDef MatchAs MatchMapping
    MatchOr MatchSequence MatchSingleton MatchStar MatchValue Module Name Nonlocal ParamSpec Subscript TryStar
    TypeAlias TypeVar TypeVarTuple With comprehension match_case
"""
_UNGUARDED_NODES = frozenset(_UNGUARDED.split())
_FRAMES_PER_NODE = 6
_NAME_FIELDS = ("id", "name", "asname", "arg", "rest")
_RESERVED = ("__builtins__", "__import__")

_MATCH_THEMSELVES = (bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


class RestrictedDialect(PythonDialect):
    """`trusted` names modules, or single names in them, that code may import on top of the vetted ones."""

    def __init__(self, *trusted: str) -> None:
        self._builtins = {
            **{name: value for name, value in vars(builtins).items() if not name.startswith("_")},
            **{name: _withheld(name) for name in WITHHELD},
            **_HOOKS,
            "__build_class__": builtins.__build_class__,
            "__import__": Imports(trusted, substitutes(self._execute_generated)),
            "getattr": attributes.read,
            "setattr": attributes.write,
            "delattr": attributes.delete,
            "vars": _vars,
            "exit": sys.exit,
            "quit": sys.exit,
        }

    def compile(self, tree: ast.Module, filename: str) -> CodeType:
        # RestrictedPython's `compile_restricted` would pass its own `from __future__ import annotations` on.
        Policy(filename).apply(tree)
        forget_refusals()
        return super().compile(tree, filename)

    def builtins(self) -> dict[str, Any]:
        return self._builtins

    def finish(self) -> None:
        raise_if_refused()

    def _execute_generated(self, source: str, _globals: Any, namespace: dict[str, Any]) -> None:
        """Run the methods that `dataclass` writes under the policy, since a field's name could inject code."""
        Policy("<string>").apply(tree := ast.parse(source))
        exec(super().compile(tree, "<string>"), {"__name__": "__main__", "__builtins__": self._builtins}, namespace)


def _withheld(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise refusal(f"{name}() is not available here. {WITHHELD[name]}")

    return refuse


def _vars(*target: Any) -> Any:
    if not target:
        raise refusal(f"vars() needs an argument here. {WITHHELD['locals']}")
    if len(target) > 1 or (found := attributes.read(target[0], "__dict__", None)) is None:
        raise TypeError("vars() takes one argument, which must have a __dict__ attribute")
    return found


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
        """Any name may be bound: the guards have names that no source text can spell."""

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
            node.value = hook_call(_GUARD if node.attr.endswith("__") else _PRIVATE, node.value, node.value)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        """A class body looks names up in a mapping that its metaclass supplies, so the guards are declared global."""
        first = len(self._holders)
        self.node_contents_visit(node)
        declaration = ast.copy_location(ast.Global([*_HOOKS, *self._holders[first:]]), node)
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
        setup = ast.Assign([ast.Name(holder, ast.Store())], hook_call(_CLASSES, node, *finders))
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


class PatternClasses:
    """The classes of one `match`, by number: how to find each, and how many positional patterns it is given.

    `case Point(x, y)` reads the attributes that `__match_args__` names. The code chooses those, so they are checked.
    """

    def __init__(self, *classes: tuple[Callable[[], Any], int]) -> None:
        self._classes = classes

    def __getattr__(self, number: str) -> Any:
        find, count = self._classes[int(number)]
        kind = find()
        if not attributes.is_class(kind):
            raise TypeError("called match pattern must be a class")
        names = getattr(kind, "__match_args__", None)
        if names is not None and (type(names) is not tuple or not all(type(name) is str for name in names)):
            raise TypeError(f"{kind.__name__}.__match_args__ must be a tuple of strings")
        return _stand_in(kind, names and names[:count])


class _StandIn(type):
    original: type

    def __instancecheck__(cls, subject: Any) -> bool:
        return isinstance(subject, cls.original)


@lru_cache(maxsize=1024)
def _stand_in(kind: type, names: tuple[str, ...] | None) -> type:
    """A class that matches what `kind` does, and whose names cannot change once they are checked."""
    if names is None:
        return _StandIn(kind.__name__, (int,) if issubclass(kind, _MATCH_THEMSELVES) else (), {"original": kind})
    for name in names:
        if not attributes.is_free_to_read(name):
            raise refusal(f"A pattern cannot read the attribute {name!r} here. Match the class, then read it.")
    return _StandIn(kind.__name__, (), {"original": kind, "__match_args__": names})


_HOOKS = {_GUARD: attributes.guard, _PRIVATE: attributes.guard_private, _CLASSES: PatternClasses}
