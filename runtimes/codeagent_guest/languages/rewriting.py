"""A step of JavaScript as it is run. Every line keeps its number, and the names with `$` are those of prelude.js.

Top-level variables become global, so that they last and can be declared again. Arithmetic becomes calls, since
JavaScript would round whole numbers past 2**53 in silence, and take a missing value for 0.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import tree_sitter_javascript
from tree_sitter import Language, Node, Parser

_PARSER = Parser(Language(tree_sitter_javascript.language()))
_CHECKED = {"+": "$add", "-": "$subtract", "*": "$multiply", "/": "$divide", "**": "$power", "%": "$remainder"}
_CHECKED |= {"<": "$below", "<=": "$atMost", ">": "$above", ">=": "$atLeast"}
_CHECKED |= {"===": "$is", "!==": "!$is", "==": "$equals", "!=": "!$equals"}
_WHOLE_NUMBER = re.compile(r"[\d_]+|0[xob][\da-f_]+", re.IGNORECASE)
_REPEATABLE = re.compile(r"(?!.*(\+\+|--))[\w$#.\[\]'\" +*-]+")  # It calls nothing and changes nothing.


def rewritten(code: str) -> str | None:
    """A script whose value is a promise. None if the code cannot be parsed, or is nested too deeply."""
    source = code.encode()
    program = _PARSER.parse(source).root_node
    if program.has_error:
        return None
    statements = _parts(program)
    functions = [_text(_field(each, "name")) for each in statements if each.type.endswith("function_declaration")]
    pieces, position = ["(async () => {", *(f"globalThis.{name} = {name};" for name in functions)], 0
    try:
        edits = list(_edits(program, statements[-1] if statements else None, True))
    except RecursionError:
        return None
    for start, end, text in edits:
        pieces += [source[position:start].decode(), text]
        position = end
    return "".join([*pieces, source[position:].decode(), "\n})()"])


def _edits(node: Node, last: Node | None, is_global: bool) -> Iterator[tuple[int, int, str]]:
    """What to put in place of which bytes, from left to right."""
    kind, parts, before, after = node.type, _parts(node), "", ""
    is_top = node.parent is not None and node.parent.type == "program"
    operator = node.child_by_field_name("operator")
    replaced: dict[Node | None, str] = {}
    ending = parts[-1] if parts and parts[-1].type == ";" else None
    if (kind == "lexical_declaration" and is_top) or (kind == "variable_declaration" and is_global):
        empty = [each for each in parts if each.type == "variable_declarator" and each.child_count == 1]
        replaced = {each: f"{_text(each)} = {f'this.{_text(each)}' if kind[0] == 'v' else 'void 0'}" for each in empty}
        replaced, after = replaced | {parts[0]: "void (", ending: ""}, ");"
    elif kind == "class_declaration" and is_top:
        before, after = f"{_text(_field(node, 'name'))} = ", ";"
    elif node.parent and node.parent.type == "for_statement" and operator and operator.type in ("++", "<"):
        pass  # A loop's counter is left as fast as it is.
    elif kind == "expression_statement" and is_top:
        is_the_value = node == last and not parts[0].type.endswith("assignment_expression")
        (before, after), replaced = ("return await (", ");") if is_the_value else ("$watch((", "));"), {ending: ""}
    elif kind == "binary_expression" and operator and operator.type in _CHECKED:
        before, after, replaced = f" {_CHECKED[operator.type]}(", ")", {operator: ","}
    elif kind == "augmented_assignment_expression" and operator and operator.type[:-1] in _CHECKED:
        if _REPEATABLE.fullmatch(target := _text(parts[0])):
            replaced, after = {operator: f"= {_CHECKED[operator.type[:-1]]}({target},"}, ")"
        else:
            before, after, replaced = " $exact(", "))", {operator: f"{operator.type} $operand("}
    elif kind == "update_expression":
        before, after = " $exact(", ")"
    elif kind == "unary_expression" and operator and operator.type in ("+", "-") and parts[1].type != "number":
        after, replaced = ")", {operator: f"{operator.type}$operand("}
    elif kind == "number" and len(digits := _text(node)) > 15 and _WHOLE_NUMBER.fullmatch(digits):
        is_a_key = node.next_sibling and node.next_sibling.type == ":" and node.parent and node.parent.type == "pair"
        before, after = ("[$exact(", ")]") if is_a_key else (" $exact(", ")")
    is_global = is_global and not re.search("function|method|class", kind)
    if before:
        yield node.start_byte, node.start_byte, before
    for part in parts:
        if part in replaced:
            yield part.start_byte, part.end_byte, replaced[part]
        else:
            yield from _edits(part, last, is_global)
    if after:
        while parts := _parts(node):  # A node may end in a comment, which would swallow what is added.
            node = parts[-1]
        yield node.end_byte, node.end_byte, after


def _parts(node: Node) -> list[Node]:
    return [part for part in node.children if part.type != "comment"]


def _field(node: Node, name: str) -> Node:
    return node.children_by_field_name(name)[0]


def _text(node: Node) -> str:
    return (node.text or b"").decode()
