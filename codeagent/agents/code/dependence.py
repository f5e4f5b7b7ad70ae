"""What a script's answer is made from, as far as its text tells."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from codeagent.agents.code.syntax import names_bound, names_read

_READS_ANY_NAME = {"eval", "exec", "globals", "locals", "vars"}
_MUTATORS = {"add", "append", "extend", "insert", "setdefault", "update"}
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda


@dataclass(eq=False)
class _Value:
    """The effect of a statement, or what a name stands for.

    `is_blank` marks an object that was made without the inputs and could be filled from them later.
    A function's globals are read and bound only when it is called.
    """

    statement: ast.stmt | None = None
    made_from: list[_Value] = field(default_factory=list)
    is_input: bool = False
    is_blank: bool = False
    taken_from: list[_Value] = field(default_factory=list)
    reads_when_called: set[str] = field(default_factory=set)
    binds_when_called: set[str] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class Sources:
    uses_inputs: bool
    statements: list[ast.stmt]


def sources_of_answer(tree: ast.Module, inputs: Iterable[str], *, reads_result: bool) -> Sources:
    """Where in doubt, a statement counts as a source: sound code must never be taken for a typed-in answer."""
    scope = _Scope(inputs)
    values = [scope.run(statement) for statement in tree.body]
    if reads_result and "result" in scope.names:
        answer = [scope.names["result"]]
    elif tree.body and isinstance(last := tree.body[-1], ast.Expr) and not _calls(last, "show", "savefig", "print"):
        answer = values[-1:]
    else:  # It prints or draws.
        answer = [value for value in values if not isinstance(value.statement, ast.Assign)]
    reached = _reachable(answer)
    return Sources(any(each.is_input for each in reached), [each.statement for each in reached if each.statement])


class _Scope:
    def __init__(self, inputs: Iterable[str]) -> None:
        self.names = {name: _Value(is_input=True) for name in (*inputs, *_READS_ANY_NAME)}

    def run(self, statement: ast.stmt) -> _Value:
        read = names_read(statement)
        if isinstance(statement, ast.AugAssign):
            read |= names_bound(statement.target)
        used = self._used(read)
        value = _Value(statement, list(used))
        for name in self._changed(statement).union(*(each.binds_when_called for each in used)):
            self.names.setdefault(name, _Value()).made_from.append(value)
        is_blank = not any(each.is_input for each in _reachable([value])) and not _is_constant(statement)
        defines = any(isinstance(node, _DEFINITIONS) for node in ast.walk(statement))
        for name in _variables_bound(statement):
            may_be_skipped = hasattr(statement, "body") and not isinstance(statement, _DEFINITIONS)
            earlier = [self.names[name]] if may_be_skipped and name in self.names else []
            self.names[name] = bound = _Value(None, [value, *earlier], is_blank=is_blank, taken_from=used)
            if defines:
                bound.reads_when_called, bound.binds_when_called = read, _shared_names(statement)
        return value

    def _used(self, names: set[str]) -> list[_Value]:
        used: dict[str, _Value] = {}
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) in self.names and name not in used:
                used[name] = self.names[name]
                waiting += used[name].reads_when_called
        return list(used.values())

    def _changed(self, statement: ast.stmt) -> set[str]:
        """The names whose objects it may change in place. Any call may fill a model, a database or a list."""
        names = set(_changed_in_place(statement))
        if not _calls(statement, "print") and any(isinstance(node, ast.Call) for node in ast.walk(statement)):
            names |= {name for name in names_read(statement) if name in self.names and self.names[name].is_blank}
        # After `row = result["a"]`, to change `row` is to change `result`.
        parents = {parent for name in names if name in self.names for parent in self.names[name].taken_from}
        return names | {name for name, value in self.names.items() if value in parents and value.is_blank}


def _changed_in_place(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Subscript(value=target, ctx=ast.Store()) | ast.Attribute(value=target, ctx=ast.Store()):
                yield from names_read(target)
            case ast.Call(ast.Attribute(target, method), _, keywords):
                if method in _MUTATORS or any(keyword.arg == "inplace" for keyword in keywords):
                    yield from names_read(target)


def _variables_bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return set()
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    local = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
    local = local.union(*(names_bound(n.target) for n in ast.walk(statement) if isinstance(n, ast.comprehension)))
    assigned = {name for target in getattr(statement, "targets", ()) for name in names_bound(target)}
    patterns = {node.name for node in ast.walk(statement) if isinstance(node, ast.MatchAs) and node.name}
    bound = names_bound(statement) | patterns
    return bound if hasattr(statement, "body") else (bound - local) | assigned


def _is_constant(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)


def _shared_names(statement: ast.stmt) -> set[str]:
    return {name for node in ast.walk(statement) if isinstance(node, ast.Global) for name in node.names}


def _calls(statement: ast.stmt, *names: str) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))):
            return name in names
    return False


def _reachable(values: list[_Value]) -> set[_Value]:
    reached: set[_Value] = set()
    while values:
        if (value := values.pop()) not in reached:
            reached.add(value)
            values += value.made_from
    return reached
