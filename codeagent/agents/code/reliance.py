"""What code takes for granted about its tables' contents: the labels that it names, and the keys that it joins by."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from codeagent.agents.code.columns import analysis_in, is_in_query, is_named, kind_of, words_in
from codeagent.agents.code.syntax import parents_in
from codeagent_guest.checks.syntax import root_name

_LONGEST_LABEL = 200
_CHANGING_CASE = {"lower", "upper", "casefold", "title", "capitalize", "to_lowercase", "to_uppercase"}
_STRIPPING = {"strip", "strip_chars"}
_SEARCHING = {"contains", "startswith", "endswith", "starts_with", "ends_with", "match", "fullmatch"}
_PICKING = {"isin", "is_in", "eq", "ne"}
_OVER_TIME = {"resample", "rolling", "Grouper"}
# What these are given is a setting, or a value to write. It need not be in the data.
_WRITING = {"fillna", "agg", "aggregate", "transform", "print", "strftime", "astype", "title", "set_title", "rename"}
_SETTINGS = {"how", "kind", "keep", "errors", "method", "aggfunc", "label", "title", "color", "name", "default"}
_KEY_KEYWORDS = {"on", "left_on", "right_on"}
_COUNTING = {"groupby", "group_by", "nunique", "n_unique", "unique", "value_counts", "duplicated", "drop_duplicates"}
# In a query: `city == 'Oslo'`, `lower(city) NOT IN ('oslo', 'lima')`, `store = 12` or `city LIKE 'Os%'`.
_LITERAL = r"""'(?:[^']|'')*'|"[^"]*"|\d+(?![\w.])"""
_OPERATOR = r"(?<![<>=!])(==?|!=|<>|\bin\b|\bi?like\b|\bwhen\b)"
_CONDITION = re.compile(rf"{_OPERATOR}\s*(?:[(\[]\s*)?((?:(?:{_LITERAL})[\s,]*)+)", re.I)
_JOIN = re.compile(r"\b(?:on|using)\b(.+?)(?=\b(?:where|join|group|order|limit|union|select)\b|$)", re.I | re.S)
_IDENTIFIER = re.compile(r"(?i:(?:^|[\W_])(?:id|key|code|no|nr|num|number|ref|sku|zip|uuid))$|[a-z](?:Id|ID|No|Key)$")


@dataclass(frozen=True, slots=True)
class Label:
    """A value that code looks for. `beside` is the code around it, which may name its column.

    With `is_part`, it is looked for within the cells. `among` are the labels of a mapping or an order that it is in.
    """

    value: str | int
    beside: str = ""
    ignores_case: bool = False
    ignores_spaces: bool = False
    is_part: bool = False
    among: frozenset[object] = frozenset()


def is_identifier(column: str) -> bool:
    return bool(_IDENTIFIER.search(column))


class Reliance:
    """This reads the code and does not run it."""

    def __init__(self, code: str, tables: Collection[str]) -> None:
        self._tables = tables
        self._tree, _ = analysis_in(code)
        self._parents = parents_in(self._tree)
        self._calls = [node for node in self._parents if isinstance(node, ast.Call)]
        texts = (str(node.value) for node in self._parents if isinstance(node, ast.Constant))
        self._queries = [text for text in texts if re.search(r"\bjoin\b", text, re.I)]

    @cached_property
    def labels(self) -> list[Label]:
        found: list[Label] = []
        for node in self._parents:
            match node:
                case ast.Constant(bool()):
                    pass
                case ast.Constant(str(text)):
                    found += [*self._label(node, text), *_labels_in_query(text)]
                case ast.Constant(int(number)):
                    found += self._label(node, number)
        # A 0 or a 1 is a flag or a count more often than a label.
        return [each for each in dict.fromkeys(found) if each.value not in ("", 0, 1)]

    def changes_case(self, column: str) -> bool:
        return any(is_named(column, words_in(call.func)) for call in self._calls_of(_CHANGING_CASE))

    def strips(self, column: str) -> bool:
        return any(is_named(column, words_in(call.func)) for call in self._calls_of(_STRIPPING))

    def joins(self, table: str, columns: Mapping[str, str], shared: Collection[str]) -> list[tuple[str, ...]]:
        """The groups of the table's columns that rows are matched by. `shared` are those that others have too."""
        groups: list[list[str]] = []
        # An index of times by which rows are gathered into periods may repeat.
        indexable = [name for name in columns if kind_of(columns[name]) != "dates" or not self._calls_of(_OVER_TIME)]
        for call in self._calls:
            method = _name(call)
            keys = [each.value for each in call.keywords if each.arg in _KEY_KEYWORDS]
            if method in ("set_index", "zip"):
                owner = root_name(call.args[0] if method == "zip" and call.args else call)
                if owner == table or owner not in self._tables:
                    groups += [_named_in(key, indexable) for key in call.args[:1]]
            elif method == "merge" and not keys and not any("index" in str(each.arg) for each in call.keywords):
                groups.append(list(shared))
            groups += [_named_in(key, columns) for key in keys]
        groups += (group for query in self._queries for group in _joined_in_query(query, table, columns))
        return list(dict.fromkeys(tuple(sorted(group)) for group in groups if group))

    def looks_up_from(self, table: str) -> bool:
        """Whether it is the left side of a join, where a key may repeat as a matter of course."""
        for call in self._calls_of({"merge", "join"}):
            if isinstance(call.func, ast.Attribute):
                left = root_name(call.func.value)
                if table == (root_name(call.args[0]) if left == "pd" and call.args else left):
                    return True
        return any(re.search(rf"\bfrom\s+\W?{re.escape(table)}\b", query, re.I) for query in self._queries)

    def counts_by(self, column: str) -> bool:
        """Whether the code groups or counts by the column, and so expects its values to repeat."""
        calls = self._calls_of(_COUNTING)
        in_queries = re.findall(r"(?i)\b(?:group by|distinct)\b([^)\n]*)", words_in(self._tree))
        is_in_sql = is_in_query(column, "\n".join(in_queries))
        return is_in_sql or any(_named_in(each, [column]) for call in calls for each in _subjects(call))

    def drops_repeats(self, table: str, key: Collection[str]) -> bool:
        """Whether the code leaves one row of the table for each value of the key, and so expects it to repeat."""
        joins = self._calls_of({"merge", "join"})
        for call in self._calls_of({"groupby", "drop_duplicates", "unique"}):
            groups_a_join = _name(call) == "groupby" and any(node in joins for node in ast.walk(call.func))
            is_by_key = any(set(_named_in(each, key)) == set(key) for each in _subset(call))
            if root_name(call) == table and is_by_key and not groups_a_join:
                return True
        return False

    def drops_repeated_rows(self, table: str) -> bool:
        """To take one row for each customer on the side, as for a count, leaves the table's own repeats."""
        for call in (call for call in self._calls_of({"drop_duplicates"}) if root_name(call) == table):
            is_assigned = table in map(root_name, getattr(self._parents[call], "targets", ()))
            if is_assigned or not _subset(call) or any(each.arg == "inplace" for each in call.keywords):
                return True
        return False

    def _calls_of(self, names: Collection[str]) -> list[ast.Call]:
        return [call for call in self._calls if _name(call) in names]

    def _among(self, node: ast.AST) -> frozenset[object]:
        """The labels of a mapping or a list, unless the code picks rows by them."""
        uses = [self._parents[node]]
        if isinstance(assignment := uses[0], ast.Assign):
            names = set(map(root_name, assignment.targets))
            uses = [parent for each, parent in self._parents.items() if isinstance(each, ast.Name) and each.id in names]
        picks = any(
            isinstance(use, ast.Compare) or (isinstance(use, ast.Call) and _name(use) in _PICKING) for use in uses
        )
        items = () if picks else node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", ())
        return frozenset(each.value for each in items if isinstance(each, ast.Constant))

    def _label(self, node: ast.AST, value: str | int) -> Iterator[Label]:
        while isinstance(parent := self._parents[node], ast.List | ast.Tuple | ast.Set | ast.Dict):
            if isinstance(parent, ast.Dict) and node not in parent.keys and isinstance(node, ast.Constant):
                return
            node = parent
        is_text = isinstance(value, str) and len(value) <= _LONGEST_LABEL
        match parent:
            case ast.Compare(ops=[ast.Eq() | ast.NotEq() | ast.In() | ast.NotIn()]):
                sides = [side for side in (parent.left, *parent.comparators) if side is not node]
                if is_text or isinstance(sides[0], ast.Attribute | ast.Subscript):
                    yield Label(value, words_in(sides[0]) if is_text else _own_word(sides[0]))
            case ast.Call(ast.Attribute(subject, method)) if method in _PICKING:
                yield Label(value, words_in(subject) if is_text else _own_word(subject))
            case ast.Call(ast.Attribute(subject, method), _, keywords) if method in _SEARCHING:
                ignores_case = any(ast.unparse(each) == "case=False" or each.arg == "flags" for each in keywords)
                for part in str(value).split("|"):
                    yield Label(part.strip("^$"), words_in(subject), ignores_case, is_part=True)
            case ast.Compare() | ast.JoinedStr() | ast.Expr():
                pass
            case ast.keyword(name) if name in _SETTINGS:
                pass
            case ast.Call() if _name(parent) in _WRITING:
                pass
            case ast.Dict() | ast.Assign([ast.Name("result")]):
                pass
            case _ if is_text:
                beside = words_in(parent.func) if isinstance(parent, ast.Call) else ""
                yield Label(value, beside, among=self._among(node))


def _labels_in_query(text: str) -> Iterator[Label]:
    start = 0
    for found in _CONDITION.finditer(text):
        subject = re.split(r"\b(?:and|or|where|when|case)\b|[&|]", text[start : found.start()], flags=re.I)[-1]
        is_pattern, start = "like" in found[1].lower(), found.end()
        ignores_case = found[1].lower() == "ilike" or bool(re.search("lower|upper", subject, re.I))
        ignores_spaces = bool(re.search("trim|strip", subject, re.I))
        for literal in re.findall(_LITERAL, found[2]):
            value = literal[1:-1].replace("''", "'")
            if literal.isdecimal():
                yield from [Label(int(literal), subject)] if len(literal) < 19 else []
            else:
                yield Label(
                    value.strip("%") if is_pattern else value, subject, ignores_case, ignores_spaces, is_pattern
                )


def _joined_in_query(query: str, table: str, columns: Collection[str]) -> Iterator[list[str]]:
    query = re.sub('["`]', "", query)
    place = rf"\b(?:from|join)\s+(?:\w+\.)?{re.escape(table)}\b(?:\s+(?:as\s+)?(\w+))?"
    names = {name.lower() for alias in re.findall(place, query, re.I) for name in (alias, table)}
    for clause in _JOIN.findall(query) if names else ():
        own = [name for owner, name in re.findall(r"(?:(\w+)\.)?(\w+)", clause.lower()) if owner in ("", *names)]
        yield [column for column in columns if column.lower() in own]


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _own_word(node: ast.AST) -> str:
    """The column that `df.city` or `df["city"]` is."""
    match node:
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
            return name
    return ""


def _subjects(call: ast.Call) -> list[ast.AST]:
    """A call's arguments, and the column that it is a method of."""
    return [*call.args, *call.keywords, ast.Constant(_own_word(getattr(call.func, "value", call)))]


def _subset(call: ast.Call) -> list[ast.expr]:
    return [*call.args[:1], *(each.value for each in call.keywords if each.arg in ("subset", "by"))]


def _named_in(node: ast.AST, columns: Collection[str]) -> list[str]:
    words = words_in(node).split("\n")
    return [column for column in columns if column in words]
