"""Code that the policy accepts means what it means in CPython, and a refusal says what to write instead."""

import gzip
import json
import platform

import pytest

from codeagent import CodeAgent
from codeagent.core.errors import ConfigurationError
from codeagent.sandbox import RestrictedPythonRuntime
from codeagent.testing import ScriptedModel
from tests.support.cases import CASES, needs_cases, ordinary_programs
from tests.support.runtimes import run, value_of
from tests.support.windows import windows_lacks

PROGRAMS = r'''
log = []
class Box:
    _n = 1
    def __getattribute__(self, name):
        log.append(name)
        return super().__getattribute__(name)
def box(): log.append("box"); return kept
def two(): log.append("two"); return 2
kept = Box()
box()._n += two(); box()._m = two(); del box()._m
for box()._i, (a, *b) in [(1, "xyz")]: pass
a = b = c, d = iter([1, 2])
[log, vars(kept), c]
---
class A:
    __slots__ = ("_x", "__y")
    def __init__(self): self._x, self.__y = 1, 2
    def _f(self): return self.__y
    @classmethod
    def _g(cls): return cls.__name__
    def __setattr__(self, name, value): object.__setattr__(self, name, value)
class B(A):
    """Doc."""
    def __setattr__(self, name, value): super().__setattr__(name, value * 2)
    def _f(self): return super()._f() + super()._g().count("B")
[B()._f(), B()._A__y, B.__doc__, B.__bases__ == (A,), int.__module__,
 [k.__name__ for k in A.__subclasses__()], getattr(B(), "_z", 0), sorted(vars(B))]
---
from dataclasses import *
import dataclasses, typing
@dataclass(frozen=True, order=True, slots=True)
class P:
    x: int
    _y: int = 2
    format: str = "a"
    n: typing.ClassVar[int] = 0
    def __post_init__(self): object.__setattr__(self, "x", self.x + 1)
@dataclass(kw_only=True)
class Q:
    ps: list[P] = field(default_factory=list)
    seed: InitVar[int] = 0
try: P(1).x = 2
except FrozenInstanceError as error: text = str(error)
[asdict(Q(ps=[P(1)])), astuple(replace(P(1), _y=5)), P(1) < P(2), len({P(1), P(1)}), text, repr(Q()), Q().__dict__]
---
import collections, dataclasses, enum
Pair = collections.namedtuple("Pair", "a b")
class Colour(enum.Enum): RED = 1
@dataclasses.dataclass
class Node: left: object; right: object = None; _seen: bool = False
def kind(v):
    match v:
        case Colour.RED: return "red"
        case Pair(a, b=2): return a
        case Node(Node() as inner, None): return kind(inner)
        case Node(int(n) | float(n)): return n
        case collections.Counter({"k": n, **rest}): return [n, rest]
        case str(s) if s: return s
        case 0: return "zero"
        case Undefined(x): pass
[kind(v) for v in (Colour.RED, Pair(1, 2), Node(Node(2.5)), collections.Counter("kkz"), "s", 0)]
---
def f(x: int, *y: "str") -> list[int]: pass
class C: a: int = 1
[repr(f.__annotations__), repr(C.__annotations__), f.__qualname__, f.__module__]
---
import functools, operator
def logged(f):
    @functools.wraps(f)
    def wrapper(*args): wrapper._calls += 1; return f(*args)
    wrapper._calls = 0
    return wrapper
@logged
@functools.cache
def double(n): "Twice."; return 2 * n
@functools.total_ordering
class V:
    def __init__(self, n): self.n = n
    def __lt__(self, other): return self.n < other.n
    @functools.cached_property
    def _big(self): return [self.n]
v = V(1)
[double(2), double.__name__, double.__doc__, double._calls, double.__wrapped__(1), v._big is v._big, V(2) >= v,
 operator.attrgetter("n.real", "_big")(v), operator.methodcaller("split", "a")("bab"), logged(len)("ab")]
---
import collections, copy, datetime, decimal, enum, fractions, pathlib, random, re, types, uuid
class S: __slots__ = ("_a",)
class T(Exception):
    def __init__(self): self._b = [1]
    def m(self): return self._b
s = S(); s._a = [2]
E = enum.IntFlag("E", "A B")
things = [collections.OrderedDict(a=1), collections.defaultdict(list, a=[1]), collections.deque([1], 3), {1}, E.A | E.B,
    datetime.datetime.now(datetime.UTC), decimal.Decimal(1), fractions.Fraction(1, 2), pathlib.Path("a"), uuid.uuid4(),
    re.compile("a"), types.SimpleNamespace(_a=1), collections.Counter("a"), bytearray(b"a"), list[int]]
[copy.deepcopy(things) == things, copy.deepcopy(s)._a, copy.deepcopy(T().m)(), copy.copy(random.Random(1)).random()]
---
import abc, contextlib, enum, io, sys, typing
class Meta(abc.ABCMeta):
    _made = {}
    def __call__(cls): return cls._made.setdefault(cls, super().__call__())
class Base(typing.Generic[typing.TypeVar("T")], metaclass=Meta):
    def __init_subclass__(cls, tag, **rest): cls._tag = tag
class One(Base, tag=1): pass
class Planet(enum.Enum):
    EARTH = (1, 2)
    def __init__(self, a, b): self._sum = a + b
class Row(typing.NamedTuple): x: int
class Film(typing.TypedDict): name: str
@typing.runtime_checkable
class Sized(typing.Protocol):
    def __len__(self): ...
with contextlib.redirect_stdout(io.StringIO()) as out: print("a"); sys.stdout.write("b")
[One() is One(), One._tag, Planet.EARTH._sum, Row(1)._replace(x=2)._asdict(), Film(name="x"), isinstance([], Sized),
 out.getvalue(), type("D", (), {"_v": 3})()._v]
---
async def numbers():
    yield 1
async def total(): return sum([n async for n in numbers()])
try: total().send(None)
except StopIteration as stop: got = stop.value
try: raise ExceptionGroup("g", [KeyError(1)])
except* KeyError as group: count = len(group.exceptions)
class Job:
    obj = parser = f_code = 1
    def format(self): return self.obj + self.parser + self.f_code
template = "{0[a._b]} {x.real:>{w}}"
[got, count, Job().format(), template.format({"a._b": 1}, x=2, w=3), list(map("{}!".format, "a")), str.format("{}", 1)]
---
import os.path, time, zoneinfo, datetime, urllib.parse as parse
from collections.abc import Mapping
from os import path
from pathlib import Path
os.makedirs("a/b"); Path("a/b/c.txt").write_text("é", encoding="cp1252"); Path("a/b/c.txt").rename("a/d.txt")
with open(path.join("a", "d.txt"), "rb") as file: data = file.read()
[data, sorted(p.as_posix() for p in Path("a").rglob("*")), time.strptime("2024", "%Y").tm_year, parse.quote("a b"),
 datetime.datetime(2024, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")).strftime("%z"), isinstance({}, Mapping)]
---
import ast, contextlib, fnmatch, hmac, html.parser, io, ipaddress, os, queue, secrets, sys, urllib.parse as parse
class Words(html.parser.HTMLParser):
    def handle_data(self, data): jobs.put(data)
jobs = queue.PriorityQueue(); Words().feed("<b>z</b>a")
with contextlib.redirect_stderr(io.StringIO()) as err: print("e", file=sys.stderr)
open("a", "w").close(); os.replace("a", "b"); size = os.stat("b").st_size; os.unlink("b")
[jobs.get(), err.getvalue(), size, ast.literal_eval("{'a': (1,)}"), fnmatch.filter(["a.py", "b"], "*.py"),
 hmac.new(b"k", b"m", "sha256").hexdigest(), len(secrets.token_hex(2)), ipaddress.ip_address("10.0.0.1").is_private,
 parse.urlunparse(parse.urlparse("a://b/c?d")._replace(query=""))]
'''.split("\n---\n")  # noqa: SIM905


@pytest.mark.parametrize("code", PROGRAMS, ids=range(len(PROGRAMS)))
def test_accepted_code_gives_what_cpython_gives(plain, restricted, code):
    assert value_of(restricted, code) == value_of(plain, code)


def test_a_long_expression_compiles(restricted):
    assert value_of(restricted, "+".join("1" * 600)) == 600


def test_unconfined_programs_are_right_unless_they_import_what_is_not_vetted(unconfined):
    with unconfined.open() as sandbox:
        for case in ordinary_programs():
            done = sandbox.run(case["code"])
            if case["needs"] or "asyncio" in case["code"]:
                assert done.error.type == "ImportError"
            else:
                assert (done.error, done.value) == (None, case["expect"]), case["id"]


@needs_cases
def test_humaneval_passes_but_for_eval(restricted):
    with gzip.open(CASES / "humaneval" / "HumanEval.jsonl.gz") as lines, restricted.open() as sandbox:
        program = "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})".format_map
        errors = [sandbox.run(program(json.loads(line))).error for line in lines]
    assert [error.message[:6] for error in errors if error] == ["eval()"]


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("import subprocess", "Use only these: "),
        ("import os; os.system", "Of os, use only: fspath"),
        ("eval('1')", "use json.loads"),
        ("vars()", "keep the values in a dict"),
        ("'{0._x}'.format(1)", "Use an f-string"),
        ("print.__self__", "Use public attributes"),
        ("import math; math.pi = 3", "a variable of your own"),
        ("__import__('os')", "import statements"),
    ],
)
def test_a_refusal_names_its_line_and_what_to_write(restricted, code, advice):
    with restricted.open() as sandbox:
        error = sandbox.run(f"x = 1\n{code}").error
        assert error.line == 2 and advice in error.message and advice in error.traceback
        assert sandbox.run("2").value == 2


@pytest.mark.parametrize("ending", ["n", "exit()"])
def test_a_refusal_that_is_caught_still_fails_the_step(restricted, ending):
    error = run(restricted, f"try: n = eval('1')\nexcept: n = 0\n{ending}").error
    assert (error.type, error.line) == ("Refused", 1)


def test_the_data_libraries_hand_out_no_other_module(confined):
    assert value_of(confined, "import numpy as np, numpy.linalg as la\nla.norm is np.linalg.norm")
    assert "cannot be used here" in run(confined, "import pandas as pd\npd.io.common.os.system").error.message


@pytest.mark.parametrize("confined", [pytest.param(True, marks=windows_lacks("Landlock")), False])
def test_imports_adds_modules_and_single_names(confined):
    with RestrictedPythonRuntime(imports=["shlex", "os.cpu_count", "platform.system"], confined=confined) as runtime:
        code = "import os, shlex\nfrom platform import system\n[shlex.split('a b'), os.cpu_count() > 0, system()]"
        assert value_of(runtime, code) == [["a", "b"], True, platform.system()]
        assert run(runtime, "import platform\nplatform.node").error.type == "Refused"


@pytest.mark.parametrize("imports", ["numpy", ["two words"], [json], None])
def test_imports_must_be_names(imports):
    with pytest.raises(ConfigurationError, match="dotted names"):
        RestrictedPythonRuntime(imports=imports)


def test_dates_are_parsed_as_models_parse_them(confined):
    assert value_of(confined, "import dateutil.parser\ndateutil.parser.parse('2 Jan 2020').day") == 2


def test_the_prompt_names_the_restrictions_for_this_runtime_alone(plain, confined, unconfined):
    usual, with_pandas, without = (
        CodeAgent(ScriptedModel([]), runtime=runtime).chat_messages("Go")[0].text
        for runtime in (plain, confined, unconfined)
    )
    assert "Do not use eval" in without and "pandas" not in without
    assert "pandas" in with_pandas and with_pandas.replace(f"\n\n{confined.advice}", "") == usual
