"""Answers that are typed in where they should be computed, and so would be wrong for any other data."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal, DecimalTuple

from codeagent.agents.code.syntax import READS_ANY_NAME, names_bound, names_mutated, names_read, parse_quietly

_NUMBER = re.compile(r"(?<![\w.])\d{1,30}(?:,\d{3}(?!\d))*(?:\.\d{1,30})?(?:e[-+]?\d\d?)?(?!\w)")
YEARS = frozenset(range(1900, 2101))
_MOST_PROMINENT = 4
WELL_KNOWN = {0, 0.5, 1, 2, 7, 10, 12, 24, 60, 100, 1000, 1.96, 252, 255, 365, 365.25, 1024, 1440, 86400}


def why_typed_in(
    code: str, inputs: Collection[str], copied: Collection[float], *, reads_result: bool, thresholds_too: bool = False
) -> str:
    """Empty if the answer is computed from the inputs, with none of the `copied` numbers.

    A plain threshold, such as the 5 of `rating >= 5`, holds for other data too, even if the model saw it in this data.
    """
    if not inputs or (tree := parse_quietly(code)) is None:
        return ""
    sources = _sources_of_answer(tree, inputs, reads_result=reads_result)
    if not sources.uses_inputs:
        return f"The answer is typed in: it is not computed from {', '.join(inputs)}."
    thresholds = set() if thresholds_too else _plain_thresholds(tree)
    if found := sorted({number for number in _literals(sources.statements, thresholds) if number in copied}):
        return f"The answer uses {', '.join(f'{number:.15g}' for number in found)}, typed in from earlier output."
    return ""


def lines_behind_answer(code: str, inputs: Collection[str], *, reads_result: bool) -> set[int]:
    tree = parse_quietly(code)
    statements = _sources_of_answer(tree, inputs, reads_result=reads_result).statements if tree else []
    return {line for each in statements for line in range(each.lineno, (each.end_lineno or each.lineno) + 1)}


def numbers_written(code: str) -> set[float]:
    return set(_literals(tree.body if (tree := parse_quietly(code)) else ()))


class ShownNumbers:
    """Finds the numbers that a model first read in the data's output and then wrote into its code."""

    def __init__(self) -> None:
        self.copied: set[float] = set()
        self._own: set[float] = set()
        self._shown: set[float] = set()
        self._prominent: set[float] = set()

    def asked(self, text: str) -> None:
        """The user's numbers are part of the question."""
        self._own.update(_numbers_in(text))

    def described(self, text: str, row_counts: Iterable[int]) -> None:
        """`text` describes the symbols. The size of a table stands out in it, unless it is a single digit."""
        self._shown.update(_numbers_in(text))
        self._prominent.update(count for count in row_counts if count >= 10 and count in self._shown)

    def shown(self, output: str) -> None:
        """`output` is what code printed, raised or gave, as far as the model saw it."""
        self._shown.update(numbers := _numbers_in(output))
        if len(set(numbers) - self._own - WELL_KNOWN) <= _MOST_PROMINENT:
            self._prominent.update(numbers)

    def written(self, code: str) -> None:
        for number in numbers_written(code) - self._own:
            (self.copied if number not in WELL_KNOWN and self._was_shown(number) else self._own).add(number)

    def was_given(self, number: float) -> bool:
        """Whether the model may know the number: from the user, from its own code, or rounded from an output."""
        last_digit = 10.0 ** min(0, int(_digits(number).exponent))
        return number in self._own or any(abs(shown - number) <= last_digit / 2 for shown in self._shown)

    def _was_shown(self, number: float) -> bool:
        """A short number turns up by chance in any table, so it counts only if it was shown nearly alone."""
        if not is_distinctive(number):
            return number in self._prominent
        last_digit = 10.0 ** min(0, int(_digits(number).exponent))
        return any(abs(shown - number) < last_digit * 0.999 for shown in self._shown)


def _numbers_in(text: str) -> list[float]:
    return [float(found.replace(",", "")) for found in _NUMBER.findall(text)]


def _digits(number: float) -> DecimalTuple:
    return Decimal(repr(number)).normalize().as_tuple()


def is_distinctive(number: float) -> bool:
    return len(_digits(number).digits) >= 3


def _plain_thresholds(tree: ast.Module) -> set[ast.AST]:
    """The short numbers and years that are only compared with, directly or through a name."""
    nodes = list(ast.walk(tree))
    compared = {side for node in nodes if isinstance(node, ast.Compare) for side in (node.left, *node.comparators)}
    used_otherwise = {
        node.id
        for parent in nodes
        for node in ast.iter_child_nodes(parent)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        if not isinstance(parent, ast.Compare | ast.FormattedValue)
    }
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) if name != "result" and name not in used_otherwise:
                compared.add(value)
    return {
        node
        for node in compared
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float) and node.value < 1e300
        if node.value in YEARS or not is_distinctive(float(node.value))
    }


def _literals(statements: Iterable[ast.stmt], but: Collection[ast.AST] = ()) -> Iterator[float]:
    """The numbers that may be figures. The 3 of `head(3)` is a setting, and the 404 of `== 404` a label."""
    for parent in (node for statement in statements for node in ast.walk(statement)):
        is_setting = isinstance(parent, ast.Call | ast.keyword | ast.Subscript | ast.Slice)
        is_label = isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Eq | ast.NotEq)
        for node in (child for child in ast.iter_child_nodes(parent) if child not in but):
            match node:
                case ast.Constant(str(text)):
                    yield from (number for number in _numbers_in(text) if number % 1 and is_distinctive(number))
                case ast.Constant(int(number) | float(number)) if number < 1e300 and not isinstance(number, bool):
                    if number % 1 or not (is_label or is_setting) or (is_setting and is_distinctive(float(number))):
                        yield float(number)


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
class _AnswerSources:
    uses_inputs: bool
    statements: list[ast.stmt]


def _sources_of_answer(tree: ast.Module, inputs: Iterable[str], *, reads_result: bool) -> _AnswerSources:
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
    return _AnswerSources(
        any(each.is_input for each in reached), [each.statement for each in reached if each.statement]
    )


class _Scope:
    def __init__(self, inputs: Iterable[str]) -> None:
        self.names = {name: _Value(is_input=True) for name in (*inputs, *READS_ANY_NAME)}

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
        """The names whose objects the statement may change. Any call may fill a model, a database or a list."""
        names = names_mutated(statement)
        if not _calls(statement, "print") and any(isinstance(node, ast.Call) for node in ast.walk(statement)):
            names |= {name for name in names_read(statement) if name in self.names and self.names[name].is_blank}
        # After `row = result["a"]`, to change `row` is to change `result`.
        parents = {parent for name in names if name in self.names for parent in self.names[name].taken_from}
        return names | {name for name, value in self.names.items() if value in parents and value.is_blank}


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
