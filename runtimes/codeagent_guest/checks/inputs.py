"""An input replaced by data that the code made up: a value that owes nothing to any input or file."""

from __future__ import annotations

import ast
import re
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from codeagent_guest.checks.syntax import SCOPES, blocks_of, names_in, statements_in
from codeagent_guest.checks.watch import Watch
from codeagent_guest.executor import hook_call

HOOK = "<replaced>"

_READER = re.compile(r"read\w*|scan_\w+|load(txt|_workbook)?|open|connect|sql|genfromtxt|globals|locals|eval|ExcelFile")


def among(namespace: dict[str, Any], known: set[str]) -> set[str]:
    return {name for name in namespace.keys() - known if not issubclass(type(namespace[name]), ModuleType)}


def mark_replacements(watch: Watch, inputs: set[str], tree: ast.Module) -> None:
    """Puts a call of the hook after each such assignment, since it may be in a branch that is not taken."""
    suspects = [(block, each) for block, each in statements_in(tree.body) if _may_replace(each, inputs)]
    if not suspects:
        return
    origins = _Origins(inputs, watch.pieces[:-1])
    origins.follow(tree.body)
    for block, statement in suspects:
        is_filled_later = _is_empty(statement) and _bound(statement) <= origins.real
        if statement in origins.inventions and not is_filled_later:
            name = ast.copy_location(ast.Constant(min(_bound(statement) & inputs)), statement)
            call = ast.copy_location(ast.Expr(hook_call(HOOK, statement, name)), statement)
            block.insert(block.index(statement) + 1, call)


def note_replaced(watch: Watch, name: str) -> None:
    if Watch.current is watch and watch.namespace.get(name) is not None:
        message = f"`{name}` was given as an input, and the code replaced it with data of its own. Use it as it is."
        watch.note("made_up_data", name, message)


def check_stand_ins(watch: Watch, inputs: set[str]) -> None:
    """A made-up table under another name, with the columns of an input, where no input is read at all."""
    code, pandas = watch.pieces[-1], sys.modules.get("pandas")
    if not (pandas and inputs and ("DataFrame" in code or "StringIO" in code)):
        return
    tree = ast.parse(code)
    if any(names_in(each, ast.Load) & inputs for each in [tree, *_parsed(watch.pieces[:-1])]):
        return
    origins = _Origins(inputs, watch.pieces[:-1])
    origins.follow(tree.body)
    tables = {name: each for name, each in watch.namespace.items() if type(each) is pandas.DataFrame and len(each)}
    for statement in origins.inventions:
        for name in (_bound(statement) & tables.keys()) - inputs - origins.real:
            columns = set(tables[name].columns)
            if given := [each for each in sorted(inputs & tables.keys()) if columns <= set(tables[each].columns)]:
                message = (
                    f"`{name}` is data that the code made up, and the real table was never read. Use `{given[0]}`."
                )
                watch.note("made_up_data", name, message, statement.lineno)
                return


class _Origins:
    """Follows which names may hold something of an input or a file. In doubt, a name does."""

    def __init__(self, inputs: set[str], earlier: list[str]) -> None:
        self.real = set(inputs)
        self.inventions: list[ast.stmt] = []
        self._modules: set[str] = set()
        for tree in _parsed(earlier):
            self.follow(tree.body)
        self.inventions = []

    def follow(self, block: list[ast.stmt], *, is_steered: bool = False) -> None:
        """`is_steered` says that real data decides whether the block runs, or how often."""
        for statement in block:
            blocks = blocks_of(statement)
            heads = [each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr | ast.withitem)]
            is_real = is_steered or any(map(self._is_real, heads if blocks else [statement]))
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._modules |= {(each.asname or each.name).partition(".")[0] for each in statement.names}
            elif is_real:
                touched = _bound(statement) or {name for head in heads for name in names_in(head)}
                self.real |= touched - self._modules - vars(sys.modules["builtins"]).keys() | _bound(statement)
            elif bound := _bound(statement):
                self.inventions.append(statement)
                self.real -= bound
            before = set(self.real)
            for inner in blocks:
                self.follow(inner, is_steered=is_real)
                self.real |= before
                before = set(self.real)

    def _is_real(self, node: ast.AST) -> bool:
        calls = [each.func for each in ast.walk(node) if isinstance(each, ast.Call)]
        called = [str(getattr(each, "attr", getattr(each, "id", ""))) for each in calls]
        reads = any(map(_READER.fullmatch, called)) and "StringIO" not in called
        return reads or not self.real.isdisjoint(names_in(node, ast.Load))


def _may_replace(statement: ast.stmt, inputs: set[str]) -> bool:
    bound = _bound(statement)
    return not bound.isdisjoint(inputs) and names_in(statement, ast.Load).isdisjoint(inputs)


def _bound(statement: ast.stmt) -> set[str]:
    """The names that a plain assignment or a definition gives new values."""
    match statement:
        case ast.Assign(targets):
            parts = [part for each in targets for part in getattr(each, "elts", [each])]
            return {each.id for each in parts if isinstance(each, ast.Name)}
        case ast.AnnAssign(ast.Name(name), value=ast.expr()):
            return {name}
    return {statement.name} if isinstance(statement, SCOPES) else set()


def _is_empty(statement: ast.stmt) -> bool:
    """Whether it assigns a container that is yet to be filled."""
    match getattr(statement, "value", None):
        case (
            ast.List([])
            | ast.Dict([])
            | ast.Call(ast.Name("list" | "dict" | "set") | ast.Attribute(_, "DataFrame"), [], [])
        ):
            return True
    return False


def _parsed(pieces: list[str]) -> list[ast.Module]:
    trees = []
    for piece in pieces:
        with suppress(SyntaxError):
            trees.append(ast.parse(piece))
    return trees
