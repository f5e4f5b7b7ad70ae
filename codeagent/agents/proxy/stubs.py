"""Tells a method that only declares itself from one that has a body. It reads bytecode, as a REPL keeps no source."""

from __future__ import annotations

import dis
import inspect
import linecache
import re
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any

_EMPTY_BODIES = ("...", "return ...", "yield", "yield ...", "return; yield")
_PRELUDE = ("NOP", "RESUME", "RETURN_GENERATOR", "POP_TOP", "COPY_FREE_VARS", "MAKE_CELL")


def is_stub(function: Callable[..., Any]) -> bool:
    """Whether it is abstract, does nothing, or begins by raising NotImplementedError."""
    if getattr(function, "__isabstractmethod__", False):
        return True
    if not inspect.isfunction(function):
        return False
    first = next(each for each in dis.get_instructions(function) if each.opname not in _PRELUDE)
    if (first.opname, first.argval) == ("LOAD_GLOBAL", "NotImplementedError"):
        return True
    return _operations(function.__code__) in _empty_bodies() and not _says_return_none(function.__code__)


def _says_return_none(code: CodeType) -> bool:
    """That is a real body, and has the bytecode of an empty one."""
    last = max(line or 0 for _, _, line in code.co_lines())
    return bool(re.search(r"(^|:)\s*return None\s*(#|$)", linecache.getline(code.co_filename, last)))


def _operations(code: CodeType) -> list[tuple[str, object]]:
    instructions = (each for each in dis.get_instructions(code) if each.opname != "NOP")
    return [(each.opname, each.argval if each.opcode in dis.hasconst else None) for each in instructions]


@cache
def _empty_bodies() -> list[list[tuple[str, object]]]:
    """Bytecode differs between Python versions, so the running one compiles what is compared with."""
    sources = (f"{keyword} stub(): {body}" for keyword in ("def", "async def") for body in _EMPTY_BODIES)
    modules = (compile(source, "<stub>", "exec") for source in sources)
    return [_operations(each) for module in modules for each in module.co_consts if isinstance(each, CodeType)]
