"""A script: follows every attribute that the policy lets code read, from every vetted name, and prints what leads out.

It needs only the guest and RestrictedPython, so it can vet any Python version.
"""

import builtins
import dataclasses
import operator
import pathlib
import string
import sys
import types
import warnings
from contextlib import suppress

from codeagent_guest.restricted.attributes import read
from codeagent_guest.restricted.dialect import RestrictedDialect
from codeagent_guest.restricted.vetted import VETTED, Refused
from codeagent_guest.symbols import read_value, stubs
from codeagent_guest.wire.encode import encode

DEPTH = 5
FUNCTIONS = (getattr, setattr, vars, eval, exec, compile, globals, __import__, str.format, str.format_map)
CLASSES = (types.FrameType, types.CodeType, operator.attrgetter, operator.methodcaller, string.Formatter)
SCALARS = (str, bytes, int, float, complex, bool, type(None))


def leads_out(value):
    if type(value) is types.ModuleType or type(value) in CLASSES:
        return True
    return any(value is each for each in (*FUNCTIONS, *CLASSES, vars(builtins), sys.modules))


def roots(trusted):
    names = RestrictedDialect(*trusted).builtins()
    yield from ((name, value) for name, value in names.items() if name.isidentifier() and name[0] != "_")
    yield from ((name, names["__import__"](name, fromlist=("*",))) for name in [*VETTED, *trusted])
    record = dataclasses.make_dataclass("Item", ["name"])("pen")
    yield "symbols", read_value(encode([record, pathlib.Path("a")], keep_classes=True))
    yield "stubs", stubs(["f", "db.get"], print)
    yield "generator", (n for n in ())


def neighbours(path, value):
    yield f"type({path})", type(value)
    if type(value) in (list, tuple, set, frozenset, dict, types.MappingProxyType):
        yield from ((f"{path}[...]", item) for item in (value.values() if hasattr(value, "values") else value))
    for name in {*object.__dir__(value), *(dir(value) if type(value).__dir__ is not None else ())}:
        with suppress(Exception, Refused):
            yield f"{path}.{name}", read(value, name)


def crawl(trusted):
    seen, frontier = {}, list(roots(trusted))
    for _ in range(DEPTH):
        following = []
        for path, value in frontier:
            if leads_out(value):
                print(path)
            elif type(value) not in SCALARS and id(value) not in seen and not is_c_method(value):
                seen[id(value)] = value
                following += neighbours(path, value)
        frontier = following
    print(len(seen), file=sys.stderr)


def is_c_method(value):
    """They have no public attributes, and each look-up makes a new one."""
    return (
        type(value) in (types.MethodWrapperType, types.BuiltinMethodType) or getattr(value, "__name__", 0) == "<lambda>"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    crawl(sys.argv[1:])
