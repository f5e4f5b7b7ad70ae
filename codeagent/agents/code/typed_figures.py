"""Figures in a model's words that no code filled in."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codeagent.agents.code.provenance import YEARS
from codeagent.agents.code.syntax import names_read, parse_quietly

# Not the 3 of "Q3", of "SKU-3", of "3rd", or of a numbered list's "3. ".
_FIGURE = re.compile(r"(?<![\w.,])(?<![A-Za-z]-)(?>\d{1,30}(?:,\d{3}(?!\d))*(?:\.\d{1,30})?)(?!st\b|nd\b|rd\b|th\b)")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[-+#0-9.]*[dsfeg]\b")
_LIST_NUMBER = re.compile(r"^[ \t#*>]*\d\d?[.)]\**(?=\s)", re.MULTILINE)


def figures_in(text: str) -> set[float]:
    """A year is a name, and no figure."""
    found = _FIGURE.findall(_LIST_NUMBER.sub("", text))
    return {float(each.replace(",", "")) for each in found if not (each.isdigit() and int(each) in YEARS)}


def typed_figures(text: str, code: str, asked: str) -> set[float]:
    """The figures of `text` that stand in `code` as they are, and are neither the user's nor settings of the code."""
    if (tree := parse_quietly(code)) is None:
        return set()
    parents = {child: parent for parent in ast.walk(tree) for child in ast.iter_child_nodes(parent)}
    worded = {node for each in parents if isinstance(each, ast.JoinedStr) for node in ast.walk(each)}
    computed_with = {
        node.id
        for node, parent in parents.items()
        if isinstance(node, ast.Name) and _is_read(node) and (node not in worded or _is_setting(node, parent))
    }
    constants = {name: value for name, value in _constants(tree) if name not in computed_with}
    typed: set[float] = set()
    settings = figures_in(asked)
    for node, parent in parents.items():
        match node:
            case ast.Constant(value) if _is_setting(node, parent):
                settings |= figures_in(value) if isinstance(value, str) else _numbers(node)
            case ast.Constant(str(words)) if not _is_format(parent, parents):
                typed.update(*(figures_in(part) for part in _PLACEHOLDER.split(words) if part.strip() in text))
            case ast.FormattedValue(value) if names_read(value) <= constants.keys():
                typed |= _numbers(value, *(constants[name] for name in names_read(value)))
    settings |= _numbers(*(value for name, value in _constants(tree) if name in computed_with))
    return typed - settings


def _constants(tree: ast.Module) -> Iterator[tuple[str, ast.expr]]:
    """The names that are bound once, to a number."""
    stored = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and not _is_read(node)]
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(int() | float()) | ast.UnaryOp(_, ast.Constant())):
                if stored.count(name) == 1:
                    yield name, node.value


def _is_read(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Load)


def _is_setting(node: ast.Constant | ast.Name, parent: ast.AST) -> bool:
    """The 5 of `head(5)`, the 90 of `days > 90` and the label in `== "Store 12"` may be named in the text."""
    if isinstance(parent, ast.Compare | ast.Subscript | ast.Slice):
        return True
    is_prose = isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value
    return isinstance(parent, ast.Call | ast.keyword) and not is_prose


def _is_format(parent: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    return getattr(parents.get(parent), "format_spec", None) is parent


def _numbers(*trees: ast.expr) -> set[float]:
    values = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {float(value) for value in values if isinstance(value, int | float) and value < 1e30}
