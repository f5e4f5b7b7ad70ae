"""Changes that pandas ignores without a warning of its own. They are found in the code's text."""

from __future__ import annotations

import ast
import sys
from typing import Any

from codeagent_guest.checks.syntax import root_name, statements_in
from codeagent_guest.checks.watch import Watch

_MAKE_A_COPY = """
    assign astype bfill clip drop drop_duplicates dropna ffill fillna interpolate join lower mask merge query rename
    replace reset_index set_index sort_index sort_values strip upper where
"""
_COPYING = frozenset(_MAKE_A_COPY.split())


def check(watch: Watch, body: list[ast.stmt]) -> None:
    if not (pandas := sys.modules.get("pandas")):
        return

    def table(node: ast.expr) -> Any:
        value = watch.namespace.get(root_name(node))
        return value if issubclass(type(value), pandas.DataFrame | pandas.Series) else None

    tried: list[list[ast.stmt]] = []  # A call there may be made only to see whether it fails.
    for block, statement in statements_in(body):
        message = ""
        match statement:
            case ast.Try():
                tried.append(statement.body)
            case ast.Expr(ast.Call(ast.Attribute(owner, method), keywords=keywords)) if method in _COPYING:
                is_shown_or_tried = statement.end_lineno == body[-1].end_lineno or block in tried
                is_in_place = any(each.arg in ("inplace", None) for each in keywords)
                if table(owner) is not None and not (is_in_place or is_shown_or_tried):
                    message = (
                        f"{method}() gives a changed copy, which was thrown away, so `{root_name(owner)}` is as it "
                        "was. Assign the result."
                    )
            case ast.Assign([ast.Attribute(ast.Name(name) as owner, column)]) if table(owner) is not None:
                if _is_a_column_in_vain(table(owner), column):
                    message = f"`{name}.{column} = ...` made no column. Write {name}[{column!r}] = ..."
            case ast.Assign([ast.Attribute(ast.Subscript() as owner, column)]) if table(owner) is not None:
                if column in getattr(table(owner), "columns", ()):
                    message = chained(root_name(owner))
            case ast.For(ast.Tuple([_, ast.Name(row)]), ast.Call(ast.Attribute(owner, "iterrows"))):
                if table(owner) is not None and (change := _unused_change(statement, row)):
                    statement = change
                    message = (
                        f"iterrows() gives copies, so assigning to `{row}` did not change `{root_name(owner)}`. "
                        f"Assign to {root_name(owner)}.loc[rows, column]."
                    )
        if message:
            watch.note("ignored_assignment", statement.lineno, message, statement.lineno)


def chained(name: str = "df") -> str:
    return (
        "pandas ignored this change, because it was made to a copy of part of the table. Assign in one step, "
        f"as in {name}.loc[rows, column] = value or {name}[column] = {name}[column].fillna(value)."
    )


def _is_a_column_in_vain(table: Any, name: str) -> bool:
    return table.ndim == 2 and type(vars(table).get(name)).__name__ == "Series" and name not in table.columns


def _unused_change(loop: ast.For, row: str) -> ast.stmt | None:
    """An assignment to part of the row, if the loop neither passes the row on nor reads that part afterwards."""
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    parts = [n for n in nodes if isinstance(n, ast.Subscript | ast.Attribute) and getattr(n.value, "id", "") == row]
    is_called = any(isinstance(node, ast.Call) and node.func in parts for node in nodes)
    if is_called or len(parts) < sum(isinstance(node, ast.Name) and node.id == row for node in nodes):
        return None
    for _, statement in statements_in(loop.body):
        match statement:
            case ast.Assign([target]) | ast.AugAssign(target) if target in parts:
                later = (each for each in parts if each.lineno > (statement.end_lineno or 0))
                if not any(isinstance(each.ctx, ast.Load) and _key(each) == _key(target) for each in later):
                    return statement
    return None


def _key(part: Any) -> str:
    return repr(part.attr) if isinstance(part, ast.Attribute) else ast.unparse(part.slice)
