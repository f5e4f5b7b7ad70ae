"""What DuckDB's plan for a statement does with a category that became a text, and a float that became an integer.

Such a value is followed through subqueries, joins and the tables that the code makes, but through no named function.
"""

from __future__ import annotations

import re
from typing import Any

Node = dict[str, Any]

_ORDERING = re.compile(r"[<>]=?|__between|COMPARE_(LESS|GREATER)\w+|min|max|least|greatest")
_FLOATS = ("FLOAT", "DOUBLE")
# By a value's origin: the types that it had, and those that it has now.
_CASTS = {
    "category": (("ENUM",), ("VARCHAR",)),
    "float": (_FLOATS, ("BIGINT", "UBIGINT", "HUGEINT", "UHUGEINT", "DECIMAL")),
}


def traced(operator: Node, tables: dict[Any, Any]) -> list[str]:
    """The origin of each of its columns. It also notes an origin in each of its expressions that names a column.

    `tables` keeps the origins in each CTE by its number, and in each table that is written by its name.
    """
    kind, sides = operator["type"].removeprefix("LOGICAL_"), []
    for child in operator["children"]:
        sides.append(traced(child, tables))
        if kind.endswith("_CTE") and len(sides) == 1:
            tables[operator["table_index"]] = sides[0]
    if kind == "RECURSIVE_CTE":  # Its second round reads what its first gave.
        tables[operator["table_index"]] = _united(sides)
        sides[1] = traced(operator["children"][1], tables)
    given = [origin for side in sides for origin in side]
    _note([each for key, each in operator.items() if key != "children"], given)
    for condition in operator.get("conditions", ()):
        if condition.get("right"):
            _note(condition["right"], sides[1])
    own = [_origin(each) for key in ("groups", "expressions") for each in operator.get(key, ()) if type(each) is dict]
    match kind:
        case "GET":
            stored = tables.get((operator.get("function_data") or {}).get("table"), {})
            names = dict(enumerate(operator["names"]))
            return [stored.get(names.get(each["index"]), "") for each in operator["column_indexes"]]
        case "CREATE_TABLE" | "INSERT" | "UPDATE":
            table = operator.get("info") or operator["table_info"]
            names = dict(enumerate(each["name"] for each in table["columns"]["columns"]))
            earlier = {} if kind == "CREATE_TABLE" else tables.get(table["table"], {})
            written = zip(operator.get("columns", names), own or given, strict=False)
            tables[table["table"]] = earlier | {names[at]: origin for at, origin in written if origin}
        case "CTE_REF":
            return list(tables.get(operator["cte_index"], ()))
        case "MATERIALIZED_CTE":
            return sides[1]
        case "UNION" | "EXCEPT" | "INTERSECT" | "RECURSIVE_CTE":
            return _united(sides)
        case "PROJECTION" | "AGGREGATE_AND_GROUP_BY":
            return own
        case "WINDOW" | "UNNEST":
            return given + own
    if join := operator.get("join_type"):
        kept = (operator.get(f"{side}_projection_map") for side in ("left", "right"))
        left, right = ([_at(side, at) for at in only] if only else side for side, only in zip(sides, kept, strict=True))
        return left + {"SEMI": [], "ANTI": [], "MARK": [""]}.get(join, right)
    return given


def casts_a_float(node: Node) -> bool:
    return _origin_of_cast(node) == "float"


def orders_a_category_as_text(node: Node) -> bool:
    if "null_order" in node and "expression" in node:
        return _origin(node["expression"]) == "category"
    return bool(_ORDERING.fullmatch(_name(node))) and "category" in map(_origin, _operands(node))


def remainders(plan: list[Node]) -> dict[str, bool]:
    """The operators that take the remainder of a float, and whether any such float has been cast to an integer."""
    found: dict[str, bool] = {}
    for node in plan:
        if (name := _name(node)) in ("%", "mod", "fmod"):
            is_cast = "float" in map(_origin, _operands(node))
            if is_cast or node["return_type"]["id"] in _FLOATS:
                found[name] = is_cast or found.get(name, False)
    return found


def _note(data: Any, origins: list[str]) -> None:
    if isinstance(data, dict):
        if data.get("type") == "BOUND_REF":
            data["origin"] = _at(origins, data["index"])
        data = [each for key, each in data.items() if key != "function_data"]  # A lambda has inputs of its own.
    for each in data if isinstance(data, list) else ():
        _note(each, origins)


def _origin(node: Node) -> str:
    if origin := node.get("origin") or _origin_of_cast(node):
        return str(origin)
    if node.get("expression_class") == "BOUND_FUNCTION" and (not node["is_operator"] or _name(node) == "||"):
        return ""
    origins = filter(None, map(_origin, _operands(node)))
    return next((each for each in origins if node["return_type"]["id"] in _CASTS[each][1]), "")


def _origin_of_cast(node: Node) -> str:
    """DuckDB casts a category wherever it meets a text."""
    for origin, (sources, targets) in _CASTS.items() if node.get("type") == "OPERATOR_CAST" else ():
        if node["arguments"][0]["id"] in sources and node["return_type"]["id"] in targets:
            return origin
    return ""


def _name(node: Node) -> str:
    return str(node.get("comparison") or node.get("qname", {}).get("path", [""])[-1])


def _operands(node: Node) -> list[Node]:
    if node.get("type") == "CASE_EXPR":
        return [node["else_expr"], *(each["then_expr"] for each in node["case_checks"])]
    return [node["left"], node["right"]] if "comparison" in node else node.get("children", [])


def _at(origins: list[str], position: int) -> str:
    return origins[position] if position < len(origins) else ""


def _united(sides: list[list[str]]) -> list[str]:
    return [max(column) for column in zip(*sides, strict=False)]
