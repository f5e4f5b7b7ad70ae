"""Restricted Python: the policy's compiler, and the built-in names that go with it."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn

from codeagent_guest.executor import Dialect
from codeagent_guest.restricted import attributes
from codeagent_guest.restricted.imports import Imports
from codeagent_guest.restricted.policy import HOOKS, Policy
from codeagent_guest.restricted.refusals import forget_refusals, raise_if_refused, refusal
from codeagent_guest.restricted.substitutes import substitutes
from codeagent_guest.restricted.vetted import WITHHELD


class RestrictedDialect(Dialect):
    """`trusted` names modules, or single names in them, that code may import on top of the vetted ones."""

    def __init__(self, *trusted: str) -> None:
        self._builtins = {
            **{name: value for name, value in vars(builtins).items() if not name.startswith("_")},
            **{name: _withheld(name) for name in WITHHELD},
            **HOOKS,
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
        """For the methods that `dataclass` writes, into which a field's name could smuggle any code."""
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
