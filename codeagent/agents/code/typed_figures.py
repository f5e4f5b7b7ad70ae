"""Figures in a model's words that no code filled in."""

from __future__ import annotations

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from codeagent.agents.code.provenance import YEARS
from codeagent.agents.code.syntax import parents_in, parse_quietly

# Not the 3 of "Q3", of "SKU-3", of "3rd", or of a numbered list's "3. ".
_FIGURE = re.compile(r"(?<![\w.,])(?<![A-Za-z]-)(?>\d{1,30}(?:,\d{3}(?!\d))*(?:\.\d{1,30})?)(?!st\b|nd\b|rd\b|th\b)")
_PIECES = re.compile(r"\n|\{[^{}]*\}|%[-+#0-9.]*[dsfeg]\b")
_LIST_NUMBER = re.compile(r"^[ \t#*>]*\d\d?[.)]\**(?=\s)", re.MULTILINE)
_SETTING, _LABEL, _WORDED = "setting", "label", "worded"

_MONTH = r"(?:jan|feb|mar|apr|may|june?|july?|aug|sept?|oct|nov|dec)(?:r?uary|ch|il|ust|[eo]m?ber)?\b\.?"
# In a title or a label, these number a thing, or name a period, a band or a unit.
_NAMES = re.compile(
    rf"""(?: \b(?:{_MONTH}|fig\.|figure|table|chart|step|top|bottom|first|last|past|next|day|week|month|quarter
                |tier|level|group|class|cluster|segment)\ \d+
           | \d+(?:(?:[-\u2013/:]|\ to\ )\d+)+ | \d+\+ | (?:\bper|\bin|[=(])\ ?\W?[01](?:,?0)*s?
         )(?![\d%]|[.,]\d)
       | \d+(?:\ {_MONTH}|-[a-z]{{3}}|\ (?:bins|stars?)\b|%\ (?:ci\b|confidence|prediction))""",
    re.IGNORECASE | re.VERBOSE,
)
_TAKES_LABELS = {"isin", "eq", "ne", "contains", "startswith", "endswith", "get", "get_group", "xs", "query", "sql"}
_TAKES_LABELS |= {"cut", "qcut", "map", "rename", "reindex", "fillna", "where", "select", "groupby", "col", "Timestamp"}
_WRITES_ON_A_CHART = {"title", "set_title", "suptitle", "title_text", "subplot_titles", "annotate", "text", "figtext"}
_STYLES = {"figsize", "dpi", "fontsize", "rotation", "alpha", "linewidth", "width", "height"}


def figures_in(text: str) -> set[float]:
    """A year is a name, and no figure."""
    found = _FIGURE.findall(_LIST_NUMBER.sub("", text))
    return {float(each.replace(",", "")) for each in found if not (each.isdigit() and int(each) in YEARS)}


def names_in(labels: Iterable[str]) -> str:
    """The parts of titles and labels whose numbers are no figures, such as "Table 2", "18-34" and "per 1,000"."""
    return " and ".join(name for label in labels for name in _NAMES.findall(label))


def words_on_charts(code: str) -> list[str]:
    """The texts that the code types into titles and annotations, directly or through a name."""
    nodes = list(ast.walk(parse_quietly(code) or ast.Pass()))
    values = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}

    def words(node: ast.AST) -> Iterator[str]:
        match node:
            case ast.Constant(str(text)):
                yield text
            case ast.Name(name) if name in values:
                yield from words(values.pop(name))
            case ast.Call(ast.Attribute(inner, "format")) | ast.FormattedValue(inner) | ast.Subscript(inner):
                yield from words(inner)
            case ast.JoinedStr() | ast.BinOp() | ast.IfExp() | ast.List() | ast.Tuple() | ast.Dict():
                yield from (each for part in ast.iter_child_nodes(node) for each in words(part))

    given = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg in _WRITES_ON_A_CHART]
    given += [
        each
        for node in nodes
        if isinstance(node, ast.Call) and _called(node) in _WRITES_ON_A_CHART
        for each in node.args
    ]
    return [text for node in given for text in words(node)]


def typed_figures(text: str, code: str, asked: str, *, as_in_format_3: bool = False) -> set[float]:
    """The figures of `text` that stand in `code` as they are, and are neither the user's nor settings of the code."""
    if (tree := parse_quietly(code)) is None:
        return set()
    uses, typed, settings = _Uses(tree, None if as_in_format_3 else text), set[float](), figures_in(asked)
    for node, parent in uses.parents.items():
        if not isinstance(node, ast.Constant) or isinstance(node.value, bool) or uses.is_format(parent):
            continue
        found = uses.of(node)
        if isinstance(node.value, str):
            is_label = isinstance(parent, ast.Compare | ast.Subscript) or " " not in node.value.strip()
            if _LABEL in found or (is_label and _SETTING in found):
                settings |= figures_in(node.value)
            else:
                typed.update(*(figures_in(part) for part in _PIECES.split(node.value) if part.strip() in text))
        elif isinstance(node.value, int | float) and node.value < 1e30 and found:
            (settings if _SETTING in found else typed).add(float(node.value))
    return typed - settings - (set() if as_in_format_3 else YEARS)


def _called(node: ast.Call | ast.Compare) -> str:
    return getattr(node.func, "attr", "") if isinstance(node, ast.Call) else "eq"


class _Uses:
    """Follows a constant through containers, names and conversions, to where it meets the data or becomes `text`.

    With no `text`, it keeps the coarser rules of journal format 3.
    """

    def __init__(self, tree: ast.Module, text: str | None) -> None:
        self.parents, self._text = parents_in(tree), text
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
            case ast.Call() if self._text is not None and getattr(node, "arg", "") in _STYLES:
                return set()
            case ast.Compare() | ast.Call() if self._text is not None and _called(parent) in _TAKES_LABELS:
                return {_SETTING, _LABEL}
            case ast.FormattedValue():
                return self._worded(self.parents[parent], getattr(self.parents[parent], "values", []))
            case ast.BinOp(ast.Constant(str()) as template, ast.Mod()) | ast.Call(ast.Attribute(template, "format")):
                return self._worded(parent, [template])
            case ast.Call(ast.Name("str" | "format")):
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

    def _worded(self, whole: ast.AST, template: list[ast.expr]) -> set[str]:
        """Other words, such as those that a look printed, are no part of the text. The other side of an `if` may be."""
        if self._text is None or isinstance(self.parents[whole], ast.IfExp):
            return {_WORDED}
        words = (str(each.value) for each in template if isinstance(each, ast.Constant))
        parts = (part.strip() for each in words for part in _PIECES.split(each))
        return {_WORDED} if all(part.strip("%") in self._text for part in parts) else set()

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
