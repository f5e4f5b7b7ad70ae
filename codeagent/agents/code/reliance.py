"""What code takes for granted about its tables' contents: the labels that it names, and the keys that it joins by."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from codeagent.agents.code.columns import analysis_in, is_in_query, is_named, words_in

_LONGEST_LABEL = 200
_FOLDING = {"lower", "upper", "casefold", "strip", "title", "capitalize", "to_lowercase", "to_uppercase", "strip_chars"}
_SEARCHING = {"contains", "startswith", "endswith", "starts_with", "ends_with"}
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

    With `is_loose`, letter case and outer spaces do not count. With `is_part`, it is looked for within the cells.
    """

    value: str | int
    beside: str = ""
    is_loose: bool = False
    is_part: bool = False


def is_identifier(column: str) -> bool:
    return bool(_IDENTIFIER.search(column))


class Reliance:
    """This reads the code and does not run it."""

    def __init__(self, code: str, tables: Collection[str]) -> None:
        self._tables = tables
        self._tree, _ = analysis_in(code)
        self._parents = {child: node for node in ast.walk(self._tree) for child in ast.iter_child_nodes(node)}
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

    def folds(self, column: str) -> bool:
        """Whether the code evens out the column's letter case or spaces."""
        return any(is_named(column, words) for words in self._folded)

    def joins(self, table: str, columns: Collection[str], shared: Collection[str]) -> list[tuple[str, ...]]:
        """The groups of the table's columns that rows are matched by. `shared` are those that others have too."""
        groups: list[list[str]] = []
        for call in self._calls:
            method = _name(call)
            keys = [each.value for each in call.keywords if each.arg in _KEY_KEYWORDS]
            if method in ("set_index", "zip"):
                owner = _root(call.args[0] if method == "zip" and call.args else call)
                keys += call.args[:1] if owner == table or owner not in self._tables else []
            elif method == "merge" and not keys and not any("index" in str(each.arg) for each in call.keywords):
                groups.append(list(shared))
            groups += [_named_in(key, columns) for key in keys]
        groups += (group for query in self._queries for group in _joined_in_query(query, table, columns))
        return list(dict.fromkeys(tuple(sorted(group)) for group in groups if group))

    def looks_up_from(self, table: str) -> bool:
        """Whether it is the left side of a join, where a key may repeat as a matter of course."""
        for call in self._calls:
            if _name(call) in ("merge", "join") and isinstance(call.func, ast.Attribute):
                left = _root(call.func.value)
                if table == (_root(call.args[0]) if left == "pd" and call.args else left):
                    return True
        return any(re.search(rf"\bfrom\s+\W?{re.escape(table)}\b", query, re.I) for query in self._queries)

    def counts_by(self, column: str) -> bool:
        """Whether the code groups or counts by the column, and so expects its values to repeat."""
        calls = (call for call in self._calls if _name(call) in _COUNTING)
        in_queries = re.findall(r"(?i)\b(?:group by|distinct)\b([^)\n]*)", words_in(self._tree))
        is_in_sql = is_in_query(column, "\n".join(in_queries))
        return is_in_sql or any(_named_in(each, [column]) for call in calls for each in _subjects(call))

    def drops_repeats(self, table: str, key: Collection[str]) -> bool:
        """Whether the code leaves one row of the table for each value of the key."""
        joins = (call for call in self._calls if _name(call) in ("merge", "join"))
        within_joins = {node for join in joins for node in ast.walk(join)}
        for call in self._calls:
            is_grouping = _name(call) == "groupby" and call in within_joins and _root(call) == table
            if is_grouping or (_name(call) in ("drop_duplicates", "unique") and _root(call) == table):
                subset = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "subset")]
                if any(set(_named_in(each, key)) == set(key) for each in subset):
                    return True
        return False

    def drops_repeated_rows(self, table: str) -> bool:
        return any(_name(call) == "drop_duplicates" and _root(call) == table for call in self._calls)

    @cached_property
    def _folded(self) -> list[str]:
        return [words_in(call.func) for call in self._calls if _name(call) in _FOLDING]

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
            case ast.Call(ast.Attribute(subject, "isin" | "is_in" | "eq" | "ne")):
                yield Label(value, words_in(subject) if is_text else _own_word(subject))
            case ast.Call(ast.Attribute(subject, method), _, keywords) if method in _SEARCHING:
                is_loose = any(each.arg == "case" for each in keywords)
                yield from (Label(part, words_in(subject), is_loose, True) for part in str(value).split("|"))
            case ast.Compare() | ast.JoinedStr() | ast.Expr():
                pass
            case ast.keyword(name) if name in _SETTINGS:
                pass
            case ast.Call() if _name(parent) in _WRITING:
                pass
            case ast.Dict() | ast.Assign([ast.Name("result")]):
                pass
            case _ if is_text:
                yield Label(value, words_in(parent.func) if isinstance(parent, ast.Call) else "")


def _labels_in_query(text: str) -> Iterator[Label]:
    start = 0
    for found in _CONDITION.finditer(text):
        subject = re.split(r"\b(?:and|or|where|when|case)\b|[&|]", text[start : found.start()], flags=re.I)[-1]
        is_pattern, start = "like" in found[1].lower(), found.end()
        is_loose = found[1].lower() == "ilike" or bool(re.search("lower|upper|trim", subject, re.I))
        for literal in re.findall(_LITERAL, found[2]):
            value = literal[1:-1].replace("''", "'")
            if literal.isdecimal():
                yield from [Label(int(literal), subject)] if len(literal) < 19 else []
            else:
                yield Label(value.strip("%") if is_pattern else value, subject, is_loose, is_pattern)


def _joined_in_query(query: str, table: str, columns: Collection[str]) -> Iterator[list[str]]:
    query = re.sub('["`]', "", query)
    place = rf"\b(?:from|join)\s+(?:\w+\.)?{re.escape(table)}\b(?:\s+(?:as\s+)?(\w+))?"
    names = {name.lower() for alias in re.findall(place, query, re.I) for name in (alias, table)}
    for clause in _JOIN.findall(query) if names else ():
        own = [name for owner, name in re.findall(r"(?:(\w+)\.)?(\w+)", clause.lower()) if owner in ("", *names)]
        yield [column for column in columns if column.lower() in own]


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _root(node: ast.AST) -> str:
    """The variable that a chain of attributes, subscripts and calls starts from."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _own_word(node: ast.AST) -> str:
    """The column that `df.city` or `df["city"]` is."""
    match node:
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
            return name
    return ""


def _subjects(call: ast.Call) -> list[ast.AST]:
    """A call's arguments, and the column that it is a method of."""
    return [*call.args, *call.keywords, ast.Constant(_own_word(getattr(call.func, "value", call)))]


def _named_in(node: ast.AST, columns: Collection[str]) -> list[str]:
    words = words_in(node).split("\n")
    return [column for column in columns if column in words]
