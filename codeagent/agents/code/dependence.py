"""What a script's answer is made from, as far as its text tells."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from codeagent.agents.code.syntax import names_bound, names_read

_READS_ANY_NAME = {"eval", "exec", "globals", "locals", "vars"}
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda


@dataclass(eq=False)
class _Value:
    """What a name stands for. `reads_when_called` are the globals of a function, looked up only when it runs."""

    is_input: bool = False
    statements: list[ast.stmt] = field(default_factory=list)
    made_from: list[_Value] = field(default_factory=list)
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
        answer = [value for value in values if not isinstance(value.statements[0], ast.Assign)]
    reached = _reachable(answer)
    return Sources(any(each.is_input for each in reached), [line for each in reached for line in each.statements])


class _Scope:
    def __init__(self, inputs: Iterable[str]) -> None:
        self.names = {name: _Value(is_input=True) for name in (*inputs, *_READS_ANY_NAME)}

    def run(self, statement: ast.stmt) -> _Value:
        read = names_read(statement)
        if isinstance(statement, ast.AugAssign):
            read |= names_bound(statement.target)
        used = self._used(read)
        value = _Value(statements=[statement], made_from=used)
        if any(isinstance(node, _DEFINITIONS) for node in ast.walk(statement)):
            value.reads_when_called, value.binds_when_called = read, _shared_names(statement)
        changed = set(self._changed(statement)).union(*(each.binds_when_called for each in used))
        for name in changed:
            self.names.setdefault(name, _Value()).made_from.append(value)
        for name in _variables_bound(statement):
            is_certain = not hasattr(statement, "body") or isinstance(statement, _DEFINITIONS)
            earlier = [] if is_certain or name not in self.names else [self.names[name]]
            self.names[name] = _Value(False, [], [value, *earlier], value.reads_when_called, value.binds_when_called)
        return value

    def _used(self, names: set[str]) -> list[_Value]:
        used: dict[str, _Value] = {}
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) in self.names and name not in used:
                used[name] = self.names[name]
                waiting += used[name].reads_when_called
        return list(used.values())

    def _changed(self, statement: ast.stmt) -> Iterator[str]:
        """The known names whose objects the statement may change in place."""
        for node in ast.walk(statement):
            match node:
                case ast.Subscript(value=target, ctx=ast.Store()) | ast.Attribute(value=target, ctx=ast.Store()):
                    yield from self._with_aliases(names_read(target))
                case ast.Expr(ast.Call() as call) if not _calls(node, "print"):
                    yield from self._with_aliases(names_read(call))

    def _with_aliases(self, names: set[str]) -> set[str]:
        """After `row = result["a"]`, to change `row` is to change `result`."""
        known = names & self.names.keys()
        parents = {id(each) for name in known for made in self.names[name].made_from[:1] for each in made.made_from}
        return known | {name for name, value in self.names.items() if id(value) in parents and not value.is_input}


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
