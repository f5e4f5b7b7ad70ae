"""Figures in a model's words that no code filled in."""

from __future__ import annotations

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from codeagent.agents.code.provenance import WELL_KNOWN, YEARS, is_distinctive
from codeagent.agents.code.syntax import parents_in, parse_quietly

# Not the 3 of "Q3", of "SKU-3", of "3rd", or of a numbered list's "3. ".
_FIGURE = re.compile(r"(?<![\w.,])(?<![A-Za-z]-)(?>\d{1,30}(?:,\d{3}(?!\d))*(?:\.\d{1,30})?)(?!st\b|nd\b|rd\b|th\b)")
_PIECES = re.compile(r"\n|\{[^{}]*\}|%[-+#0-9.]*[dsfeg]\b")
_LIST_NUMBER = re.compile(r"^[ \t#*>]*\d\d?[.)]\**(?=\s)", re.MULTILINE)
_SETTING, _LABEL, _OPERAND, _WORDED = "setting", "label", "operand", "worded"

_MONTH = r"(?:jan|feb|mar|apr|may|june?|july?|aug|sept?|oct|nov|dec)(?:r?uary|ch|il|ust|[eo]m?ber)?\b\.?"
# Numbers that claim nothing of the data.
_NAMES = re.compile(
    rf"""(?: \b(?:top|bottom|first|last|past|next)\ \d+ | [#^]\d+ | \(\d(?=\)) | [-=]{{2}}\ \d(?=[.)])  # Places
           | \b(?:{_MONTH}|fig\.|figure|table|chart|step|day|week|month|quarter
                |tier|level|type|group|class|cluster|segment)\ \d\d?  # Numbered things
           | (?-i: ^[A-Z][\w&]*\ \d+$ | \b[A-Z]\w*\ \d\d?(?=:) )  # "Store 12" and "Finding 1:"
           | (?<![\d.,])\d[\d,]*k?(?:(?:[-\u2013/:]\$?\d[\d,]*)+|\+) | ^-0\d  # Dates and bands
           | (?:^\d+|\baged\ \d+|(?<![\d.,])[01])\ to\ \d+ | ^[<>]=?\ ?\d+$
           | (?:\bper|\bin|\bout\ of|[=(/])\ ?\W?[01](?:,?0)*s? | (?:\bout\ of\ |/)5  # Units
           | (?:\balpha|\u03b1)\W+(?:of\ )?0\.\d+ | (?<![\d$=<])(?<![=<]\ )0\.05  # Levels of significance
         )(?![\d%]|[-\u2013.,]\d)
       | (?<![\d.,])\d+(?: \ {_MONTH} | -(?!fold|point(?!\ scale)|percent)[a-z]{{3}} | 0s\b
                         | \ ?(?:bins|stars?|[ap]m|sd|key|main)\b
                         | %\ (?:ci\b|confidence|significance|level|(?:\w+\ )?interval|prediction))
       | \b(?:top|bottom|middle)\ (?:1|5|\d[05])%""",
    re.IGNORECASE | re.VERBOSE,
)
_MAKES_TEXT = {"join", "dedent", "cleandoc", "fill", "dumps"}
_WRITES_ON_A_CHART = {"title", "set_title", "suptitle", "title_text", "subplot_titles", "annotate", "text", "figtext"}
_STYLES = {"figsize", "dpi", "fontsize", "rotation", "alpha", "linewidth", "width", "height"}


def figures_in(text: str) -> set[float]:
    """A year is a name, and no figure."""
    found = _FIGURE.findall(_LIST_NUMBER.sub("", text))
    return {float(each.replace(",", "")) for each in found if not (each.isdigit() and int(each) in YEARS)}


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


def typed_figures(text: str, code: str, asked: str, settings: str = "", *, as_in_format_3: bool = False) -> set[float]:
    """The figures of `text` that stand in `code` as they are, and are neither the user's nor settings of the code.

    `settings` holds those that cannot be read from `code`.
    """
    if (tree := parse_quietly(code)) is None:
        return set()
    uses = _Uses(tree, None if as_in_format_3 else text)
    typed, own, operands = set[float](), figures_in(settings), set[float]()
    for node, parent in uses.parents.items():
        if not isinstance(node, ast.Constant) or isinstance(node.value, bool) or uses.is_format(parent):
            continue
        found = uses.of(node)
        if isinstance(node.value, str):
            is_label = isinstance(parent, ast.Compare | ast.Subscript) or " " not in node.value.strip()
            if (is_label and _SETTING in found) or (_LABEL in found and not as_in_format_3):
                own |= figures_in(node.value)
                continue
            for part in _PIECES.split(node.value):
                figures = figures_in(part if as_in_format_3 else _NAMES.sub(" ", part))
                typed |= figures if figures and part.strip() in text else set()
        elif isinstance(node.value, int | float) and node.value < 1e30:
            for use, numbers in ((_SETTING, own), (_OPERAND, operands), (_WORDED, typed)):
                if use in found:
                    numbers.add(float(node.value))
    if not as_in_format_3:
        own.update(YEARS, *map(_in_other_units, own | operands))
        # To reckon with 45.67 does not make it a setting, and a factor of 100 only makes a percentage.
        own.update(each for each in operands - {100} if each in WELL_KNOWN or not is_distinctive(each))
    return typed - own - figures_in(asked)


def _in_other_units(setting: float) -> list[float]:
    """0.9 may be worded as 90% or as the other 10%, 1.1 as 10% more, and 2500 as 2.5k."""
    if setting < 2 and setting % 1:
        return [round(100 * setting, 6), round(100 * abs(1 - setting), 6)]
    return [setting / unit for unit in (1e3, 1e6, 1e9) if setting >= unit]


def _called(node: ast.Call) -> str:
    return getattr(node.func, "attr", "")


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
            case ast.Call() if self._text is not None and self._is_for_show(parent, getattr(node, "arg", "")):
                return set()
            case ast.FormattedValue():
                return self._worded(self.parents[parent], getattr(self.parents[parent], "values", []))
            case ast.BinOp(ast.Constant(str()) as template, ast.Mod()) | ast.Call(ast.Attribute(template, "format")):
                return self._worded(parent, [template])
            case ast.Call(ast.Name("str" | "format")):
                return {_WORDED}
            case ast.Call(called) if not isinstance(self.parents[parent], ast.Expr):
                takes_labels = isinstance(called, ast.Attribute) and called.attr not in _MAKES_TEXT
                return {_SETTING, _LABEL} if takes_labels else {_SETTING}
            case ast.Compare() | ast.Subscript() | ast.Slice():
                return {_SETTING, _LABEL}
            case ast.Assign(targets):
                return self._of_targets(*targets)
            case ast.For(target) | ast.comprehension(target) if self._text is not None:
                return self._of_targets(target) - {_WORDED} | {_OPERAND}
        return {_OPERAND}

    def is_format(self, node: ast.AST) -> bool:
        return getattr(self.parents.get(node), "format_spec", None) is node

    def _worded(self, whole: ast.AST, template: list[ast.expr]) -> set[str]:
        """Other words, such as those that a look printed, are no part of the text. The other side of an `if` may be."""
        if self._text is None or isinstance(self.parents[whole], ast.IfExp):
            return {_WORDED}
        words = (str(each.value) for each in template if isinstance(each, ast.Constant))
        parts = (part.strip() for each in words for part in _PIECES.split(each))
        return {_WORDED} if all(part.strip("%") in self._text for part in parts) else set()

    def _of_targets(self, *targets: ast.expr) -> set[str]:
        names = (each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
        return set().union(*map(self._of_name, names))

    def _of_name(self, name: str) -> set[str]:
        """A name that is bound again may hold something else by the time that it becomes text."""
        if name not in self._of_names:
            self._of_names[name], is_fixed = set(), self._bindings[name] == 1
            if is_fixed or self._text is not None:
                found = set[str]().union(*map(self.of, self._reads[name]))
                self._of_names[name] = found if is_fixed else found - {_WORDED}
        return self._of_names[name]

    @staticmethod
    def _is_for_show(call: ast.Call, keyword: str) -> bool:
        """A chart's words, their places and its style are no settings."""
        return keyword in _STYLES or bool({keyword, _called(call)} & _WRITES_ON_A_CHART)

    @staticmethod
    def _passes_on(parent: ast.AST, node: ast.AST) -> bool:
        match parent:
            case ast.Call(ast.Name("round" | "int" | "float" | "abs"), [first, *_]) | ast.Subscript(first):
                return first is node
            case ast.BinOp(ast.Constant(int() | float()), _, ast.Constant()):
                return True
        return isinstance(parent, ast.UnaryOp | ast.Tuple | ast.List | ast.Dict | ast.keyword)
