"""Finds the code in a model's reply, and the prose beside it."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from codeagent.agents.code.syntax import names_bound, names_changed, names_read, parse_quietly
from codeagent.typed.scan import without_reasoning

_FENCE = re.compile(r"^(?P<before>[^`~\n]*?)(?P<fence>`{3,}+|~{3,}+)(?P<label>[^`\n]*+)$")
_PYTHON_LABEL = re.compile(r"\{?(python|py|ipython)\d?\b.*|tool_code", re.IGNORECASE)
_ONE_LINE_BLOCK = re.compile(r"```(?:python|py)[ \t]++([^\n]+?)```", re.IGNORECASE)
_STRING_OR_COMMENT = re.compile(r'''"""|\'\'\'|\\.|["'#]''')
_NOTEBOOK_SET_UP = re.compile(r"^(%matplotlib|[%!]pip install)\b.*\n?", re.MULTILINE)
_INCIDENTAL = ("import ", "from ", "print(", "#")


@dataclass(frozen=True)
class _Block:
    is_labelled: bool
    code: str


class _Piece:
    """A block's `lines`, spelt as `ast.unparse` does. Its `gist` leaves out imports, prints and comments."""

    def __init__(self, code: str) -> None:
        self.code = code
        self.tree = parse_quietly(code)
        with suppress(RecursionError, ValueError):
            code = ast.unparse(self.tree) if self.tree else code
        self.lines = {line for line in code.split("\n") if line.strip()}
        self.gist = {line for line in self.lines if not line.startswith(_INCIDENTAL)}

    def is_part_of(self, other: _Piece) -> bool:
        return (self.gist or self.lines) <= other.lines

    def quotes(self, other: _Piece) -> bool:
        """Indentation is ignored, since an explanation may quote lines from within a loop or a function."""
        return set(map(str.strip, self.gist or self.lines)) <= set(map(str.strip, other.lines))


def find_code(reply: str) -> str | None:
    """One script made of the reply's Python blocks, or None if it has none."""
    reply = without_reasoning(reply.replace("\r\n", "\n"))
    blocks = [part for part in _parts(reply) if isinstance(part, _Block) and part.code]
    labelled = [block.code for block in blocks if block.is_labelled] or _ONE_LINE_BLOCK.findall(reply)
    if found := labelled or [b.code for b in blocks if _does_something(b.code)] or [b.code for b in blocks[:1]]:
        pieces = [piece.strip("\n") for piece in found]
        return "\n\n".join(_without_drafts(pieces)) if len(pieces) > 1 else pieces[0]
    bare = reply.strip().strip("`")
    return bare if _does_something(bare) else None


def find_prose(reply: str) -> str:
    """The reply without its reasoning and its blocks, which hold code or an imagined output."""
    reply = without_reasoning(reply.replace("\r\n", "\n"))
    text = _ONE_LINE_BLOCK.sub("", "\n".join(part for part in _parts(reply) if isinstance(part, str)))
    return "" if _does_something(text.strip().strip("`")) else re.sub(r"\n{3,}", "\n\n", text).strip()


def split(reply: str, labels: re.Pattern[str]) -> tuple[list[str], str]:
    """For another language: its blocks, or else those with no label, and the prose."""
    parts = list(_parts(without_reasoning(reply.replace("\r\n", "\n")), labels))
    blocks = [part for part in parts if isinstance(part, _Block) and part.code]
    code = [block.code for block in [each for each in blocks if each.is_labelled] or blocks]
    return code, re.sub(r"\n{3,}", "\n\n", "\n".join(part for part in parts if isinstance(part, str))).strip()


def _parts(reply: str, labels: re.Pattern[str] = _PYTHON_LABEL) -> Iterator[_Block | str]:
    """The language's blocks, and the lines outside any block."""
    lines = iter(reply.split("\n"))
    for line in lines:
        if not (opening := _FENCE.match(line)):
            yield line
            continue
        label = opening["label"].strip()
        is_wanted = bool(labels.fullmatch(label))
        if opening["before"].strip():
            yield opening["before"] if is_wanted else line
            if not is_wanted:
                continue
        is_python = labels is _PYTHON_LABEL and (is_wanted or not label)
        body = _body(lines, opening["fence"], is_python=is_python, indent=len(opening["before"]))
        if is_wanted or not label:
            yield _Block(is_wanted, _without_prompts(body))


def _body(lines: Iterator[str], fence: str, *, is_python: bool, indent: int) -> str:
    """Up to the closing fence, or to the end. A fence inside a triple-quoted string closes nothing."""
    body: list[str] = []
    open_quote = ""
    for line in lines:
        stripped = line.strip()
        if not open_quote and stripped.startswith(fence[:2]) and not stripped.strip(fence[0]):
            break
        body.append(line[min(indent, len(line) - len(line.lstrip(" "))) :] if line.startswith(" " * indent) else line)
        if is_python:
            open_quote = _quote_open_after(line, open_quote)
        if not open_quote and stripped.endswith(fence) and not stripped.startswith("#"):
            body[-1] = body[-1].rstrip().removesuffix(fence)
            break
    return textwrap.dedent("\n".join(body)).strip("\n") if not body[:1] or body[0][:1].isspace() else "\n".join(body)


def _quote_open_after(line: str, quote: str) -> str:
    for token in _STRING_OR_COMMENT.findall(line):
        if quote:
            quote = "" if token.startswith(quote) else quote
        elif token == "#":
            break
        elif token[0] != "\\":
            quote = token
    return quote if len(quote) == 3 else ""


def _without_prompts(code: str) -> str:
    """Of an interactive session, keep what was typed; of a notebook's cell, the Python."""
    if not code.startswith(">>> "):
        return (code if parse_quietly(code) else _NOTEBOOK_SET_UP.sub("", code)).rstrip()
    return "\n".join(line[4:] for line in code.split("\n") if line.startswith((">>> ", "... ")))


def _does_something(code: str) -> bool:
    """Printed output, and one-word answers, often parse as Python too."""
    tree = parse_quietly(code)
    doing = (ast.Assign, ast.AugAssign, ast.Call, ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)
    return tree is not None and any(
        isinstance(node, doing) or (isinstance(node, ast.AnnAssign) and node.value) for node in ast.walk(tree)
    )


def _without_drafts(blocks: Iterable[str]) -> list[str]:
    """Blocks are the steps of one script. Drop those that another repeats or replaces, and imagined output."""
    kept: list[_Piece] = []
    for piece in map(_Piece, blocks):
        if kept and piece.tree and (last := kept[-1].tree):
            if _is_typed_in(piece.tree) and not _is_typed_in(last):
                continue
            if _replaces(piece.tree, last):
                kept.pop()
        if kept and piece.quotes(kept[-1]) and not kept[-1].is_part_of(piece):
            continue
        kept = [*_not_repeated_in(piece, kept), piece]
    return [piece.code for piece in kept]


def _not_repeated_in(whole: _Piece, steps: list[_Piece]) -> Iterator[_Piece]:
    is_repeated = False
    for step in steps:
        # A step that only prints goes with the one before it, whose variables it needs.
        is_repeated = step.is_part_of(whole) or (is_repeated and not step.gist)
        if not is_repeated:
            yield step


def _is_typed_in(tree: ast.Module) -> bool:
    only_result = names_bound(tree) <= {"result"} and names_read(tree) <= {"print", "result"}
    return only_result and "result" not in _taken_as_given(tree)


def _taken_as_given(tree: ast.Module) -> set[str]:
    """The names that the code reads no later than it binds them."""
    given: set[str] = set()
    bound: set[str] = set()
    for statement in tree.body:
        updated = names_bound(statement) if isinstance(statement, ast.AugAssign) else set()
        given |= (names_read(statement) | updated) - bound
        bound |= names_bound(statement)
    return given


def _replaces(later: ast.Module, earlier: ast.Module) -> bool:
    """Both give a result, and the later one does not build on the earlier."""
    given = _taken_as_given(later)
    if "result" not in names_bound(later) & names_bound(earlier) or "result" in given:
        return False
    created = names_bound(earlier) - _taken_as_given(earlier)
    return not (given & created or (given - names_changed(later)) & names_changed(earlier))
