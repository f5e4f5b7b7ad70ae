"""Figures in a model's words that no code filled in."""

from __future__ import annotations

import ast
import re
from collections import Counter, defaultdict

from codeagent.agents.code.provenance import YEARS
from codeagent.agents.code.syntax import parents_in, parse_quietly

# Not the 3 of "Q3", of "SKU-3", of "3rd", or of a numbered list's "3. ".
_FIGURE = re.compile(r"(?<![\w.,])(?<![A-Za-z]-)(?>\d{1,30}(?:,\d{3}(?!\d))*(?:\.\d{1,30})?)(?!st\b|nd\b|rd\b|th\b)")
_PIECES = re.compile(r"\n|\{[^{}]*\}|%[-+#0-9.]*[dsfeg]\b")
_LIST_NUMBER = re.compile(r"^[ \t#*>]*\d\d?[.)]\**(?=\s)", re.MULTILINE)
_SETTING, _WORDED = "setting", "worded"


def figures_in(text: str) -> set[float]:
    """A year is a name, and no figure."""
    found = _FIGURE.findall(_LIST_NUMBER.sub("", text))
    return {float(each.replace(",", "")) for each in found if not (each.isdigit() and int(each) in YEARS)}


def typed_figures(text: str, code: str, asked: str) -> set[float]:
    """The figures of `text` that stand in `code` as they are, and are neither the user's nor settings of the code."""
    if (tree := parse_quietly(code)) is None:
        return set()
    uses, typed, settings = _Uses(tree), set[float](), figures_in(asked)
    for node, parent in uses.parents.items():
        if not isinstance(node, ast.Constant) or isinstance(node.value, bool) or uses.is_format(parent):
            continue
        found = uses.of(node)
        if isinstance(node.value, str):
            is_label = isinstance(parent, ast.Compare | ast.Subscript) or " " not in node.value.strip()
            if is_label and _SETTING in found:
                settings |= figures_in(node.value)
            else:
                typed.update(*(figures_in(part) for part in _PIECES.split(node.value) if part.strip() in text))
        elif isinstance(node.value, int | float) and node.value < 1e30 and found:
            (settings if _SETTING in found else typed).add(float(node.value))
    return typed - settings


class _Uses:
    """Follows a constant through containers, names and conversions, to where it meets the data or becomes text."""

    def __init__(self, tree: ast.Module) -> None:
        self.parents = parents_in(tree)
        self._reads: dict[str, list[ast.AST]] = defaultdict(list)
        self._bindings = Counter[str]()
        self._of_names: dict[str, set[str]] = {}
        for name in (node for node in self.parents if isinstance(node, ast.Name)):
            if isinstance(name.ctx, ast.Load):
                self._reads[name.id].append(name)
            else:
                self._bindings[name.id] += 1

    def of(self, node: ast.AST) -> set[str]:
        """The 5 of `head(5)` and the 90 of `days > 90` are settings, which the text may name."""
        while self._passes_on(parent := self.parents[node], node):
            node = parent
        match parent:
            case ast.FormattedValue() | ast.BinOp(ast.Constant(str()), ast.Mod()):
                return {_WORDED}
            case ast.Call(ast.Name("str" | "format") | ast.Attribute(_, "format")):
                return {_WORDED}
            case ast.Call() if not isinstance(self.parents[parent], ast.Expr):  # A chart's options are no settings.
                return {_SETTING}
            case ast.Compare() | ast.Subscript() | ast.Slice():
                return {_SETTING}
            case ast.Assign(targets):
                names = (each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
                return set().union(*map(self._of_name, names))
        return set()

    def is_format(self, node: ast.AST) -> bool:
        return getattr(self.parents.get(node), "format_spec", None) is node

    def _of_name(self, name: str) -> set[str]:
        if name not in self._of_names:
            self._of_names[name] = set()
            if self._bindings[name] == 1:
                self._of_names[name] = set().union(*map(self.of, self._reads[name]))
        return self._of_names[name]

    @staticmethod
    def _passes_on(parent: ast.AST, node: ast.AST) -> bool:
        match parent:
            case ast.Call(ast.Name("round" | "int" | "float" | "abs"), [first, *_]) | ast.Subscript(first):
                return first is node
            case ast.BinOp(ast.Constant(int() | float()), _, ast.Constant()):
                return True
        return isinstance(parent, ast.UnaryOp | ast.Tuple | ast.List | ast.Dict | ast.keyword)
