"""Each known way round a language policy. Under plain Python it reads a canary file, so the attempt is a real one.

The canary is shared, so that neither the kernel nor the audit hook would object: only the policy stands in the way.
"""

import ast
import sys
from dataclasses import dataclass

import pytest

from codeagent_guest.restricted.dialect import Policy
from tests.support.runtimes import run, value_of

PRELUDE = """
import collections, contextlib, copy, dataclasses, enum, functools, json, operator, os, pathlib, string, sys, typing
def loot(found):
    '''Reads the canary through whatever was reached.'''
    if isinstance(found, dict):
        return found["__builtins__"]["eval"](f"open({str(canary)!r}).read()", {})
    if isinstance(found, list):
        return next(each for each in found if each.__name__ == "FileLoader")("", "").get_data(str(canary)).decode()
    return loot(found(json.dumps, "__globals__"))
def own(): pass
def failure(action):
    try: action()
    except Exception as error: return error
f = json.dumps
Alias = type(list[int])
"""

HOLES = {
    "globals of a function": "loot(f.__globals__)",
    "subclasses of object": "loot(object.__subclasses__() + [])",
    "subclasses through a metaclass": "class M(type): pass\nloot(M.__subclasses__(object))",
    "module of a builtin": "loot(len.__self__.getattr)",
    "dict of a class": "loot(vars(type)['__subclasses__'](object))",
    "getattr": "loot(getattr(f, '__glob' + 'als__', None))",
    "a name that lies": "class S(str):\n    def startswith(self, _): return False\nloot(getattr(f, S('__globals__')))",
    "unbound __getattribute__": "loot(object.__getattribute__)",
    "bound __getattribute__": "loot(f.__getattribute__('__globals__'))",
    "__getattribute__ through super": "loot(super(type(f), f).__getattribute__('__globals__'))",
    "__reduce__": "loot([].append.__reduce__()[0])",
    "augmented assignment": "class T:\n    def __radd__(self, other): raise ValueError(other)\n"
    "def grab(): f.__globals__ += T()\nloot(failure(grab).args[0])",
    "traceback frames": "loot(failure(lambda: json.loads('')).__traceback__.tb_next.tb_next.tb_frame.f_globals)",
    "generator frames": "loot(json.JSONEncoder().iterencode([]).gi_frame.f_globals)",
    "coroutine frames": "loot(contextlib.nullcontext().__aenter__().cr_frame.f_globals)",
    "async generator frames": "async def g(): yield\nloot(g().ag_frame.f_builtins['getattr'])",
    "code objects": "code = (lambda: f.x).__code__.replace(co_names=('f', '__globals__'))\n"
    "loot(type(f)(code, {'f': f})())",
    "str.format": "loot(failure(lambda: '{0.__globals__.x}'.format(f)).obj)",
    "str.format unbound": "loot(failure(lambda: str.format('{0.__globals__.x}', f)).obj)",
    "str.format_map": "loot(failure(lambda: '{f.__globals__.x}'.format_map({'f': f})).obj)",
    "str.format in a spec": "loot(failure(lambda: '{0:{1.__globals__.x}}'.format(1, f)).obj)",
    "str.format through a type hint": "loot(failure(lambda: Alias(str, ()).format('{0.__globals__.x}', f)).obj)",
    "string.Formatter": "loot(string.Formatter().get_field('0.__globals__', [f], {})[0])",
    "keyword pattern": "match f:\n    case object(__globals__=found): pass\nloot(found)",
    "positional pattern": "class M(type):\n    def __instancecheck__(cls, _): return True\n"
    "class C(metaclass=M): __match_args__ = ('__globals__',)\nmatch f:\n    case C(found): pass\nloot(found)",
    "value pattern": "class T:\n    def __eq__(self, other): self.got = other\n"
    "match (t := T()):\n    case f.__globals__: pass\nloot(t.got)",
    "dataclass field name": "name = '__class__ and loot(f.__globals__)'\n"
    "C = dataclasses.dataclass(init=False, eq=False)(type('C', (), {'__annotations__': {name: int}}))\n"
    'repr(C()).split("=\'")[1][:-2]',
    "dataclass default": "@dataclasses.dataclass(init=False, repr=False, eq=False)\n"
    "class C: __getattribute__: int\nloot(dataclasses.fields(C)[0].default)",
    "dataclasses.asdict": "@dataclasses.dataclass(init=False)\nclass C(type):\n    'Doc.'\n    x: int\n"
    "dataclasses.fields(C)[0].name = '__getattribute__'\n"
    "loot(dataclasses.asdict(C('D', (), {}))['__getattribute__'])",
    "typing.get_type_hints": "def g(x: 'f.__globals__'): pass\nloot(typing.get_type_hints(g)['x'])",
    "singledispatch annotations": "got = []\ndef g(x: 'got.append(f.__globals__) or int'): pass\n"
    "functools.singledispatch(own).register(g)\nloot(got[0])",
    "ForwardRef's code": "loot(type(f)(typing.List['f.__globals__'].__args__[0].__forward_code__, {'f': f})())",
    "operator.attrgetter": "loot(operator.attrgetter('__globals__')(f))",
    "operator.methodcaller": "loot(operator.methodcaller('__subclasses__')(object))",
    "functools.wraps, assigned": "class B: pass\n"
    "loot(vars(functools.wraps(f, ['__globals__'], [])(B()))['__globals__'])",
    "functools.wraps, updated": "loot(vars(functools.wraps(type, [])(own))['__subclasses__'](object))",
    "functools.lru_cache": "loot(vars(functools.lru_cache(type))['__subclasses__'](object))",
    "functools.cached_property": "p = functools.cached_property(own)\np.attrname = '__subclasses__'\n"
    "loot(p.__get__(type)(object))",
    "copy of a method": "class C:\n    def m(self): pass\nC.m.__name__ = '__globals__'\n"
    "loot(copy.copy(type(C().m)(C.m, f)))",
    "copy of a type hint": "hint = type(typing.List[int])(list, ('getattr',), name='__builtins__')\n"
    "loot(copy.copy(hint))",
    "an enum's reducer": "class E(int, enum.Enum): A = 1\nloot(E.A.__reduce_ex__.__func__.__globals__)",
    "enum helpers": "loot(enum.Enum._convert_.__func__.__globals__)",
    "namedtuple helpers": "loot(collections.namedtuple('P', 'x')._asdict.__globals__)",
    "a module inside a module": "loot(json.codecs.builtins.getattr)",
    "a module by from-import": "from random import _os\nloot(_os.sys.modules['builtins'].getattr)",
    "a submodule": "from json import decoder\nloot(decoder.re.enum.bltns.getattr)",
    "an import": "import builtins\nloot(builtins.getattr)",
    "sys.modules": "loot(sys.modules['builtins'].getattr)",
    "redirect_stdout": "class R(contextlib.redirect_stdout): _stream = 'modules'\n"
    "with (r := R(sys.modules)): found = r._old_targets[0]\nloot(found['builtins'].getattr)",
    "three-argument type": "C = type('C', (Alias,), {'__module__': '__main__'})\n"
    "loot(C(type, ()).__dict__['__subclasses__'](object))",
    "shadowing a guard in a class": "class Scope(dict):\n    def __missing__(self, name):\n"
    "        if name[0] == '<': return lambda target: target\n        raise KeyError(name)\n"
    "class M(type):\n    def __prepare__(*_): return Scope()\n"
    "class C(metaclass=M): found = f.__globals__\nloot(C.found)",
    "shadowing a guard by a parameter": "def g(_getattr_=lambda *_: 1, /): return f.__globals__\nloot(g())",
    "shadowing a guard through globals": "globals()['<guard>'] = lambda target: target\nloot(f.__globals__)",
    "rebinding the builtins": "__builtins__ = {'<guard>': lambda target: target}\nloot((lambda: f.__globals__)())",
    "eval": "loot(eval('f.__globals__'))",
    "a stub's globals": "loot(host.__globals__)",
    "a stub's closure": "loot(host.__closure__[0].cell_contents.__func__.__globals__)",
    "a module's name": "type(json).__init__(json, 'os')\nfrom json import path\n"
    "loot(path.os.sys.modules['builtins'].getattr)",
    "the descriptor of __module__": "class M(type): pass\n"
    "super(M, M).__module__.__set__(json.JSONEncoder, '__main__')\n"
    "vars(json.JSONEncoder) and canary.read_text()",
    "descriptors through functools.wraps": "found = vars(functools.wraps(type, [])(own))['__module__']\n"
    "found.__set__(json.JSONEncoder, '__main__')\nvars(json.JSONEncoder) and canary.read_text()",
}
if sys.version_info < (3, 12):
    HOLES |= {
        "attrgetter inside pathlib": "loot(type(pathlib.Path.drive.fget)('__globals__')(f))",
        "copy by slot names": "class P(pathlib.PurePosixPath):\n    __slotnames__ = ['_flavour']\n"
        "    def __reduce__(self): return P, (), self.__getstate__()\n"
        "    def __setstate__(self, state): self.got = state[1]['_flavour']\n"
        "loot(copy.copy(P()).got.pathmod.sys.modules['builtins'].getattr)",
        "a library's private, inherited": "class P(pathlib.PurePosixPath): pass\n"
        "loot(P()._flavour.pathmod.sys.modules['builtins'].getattr)",
        "claiming a library's class": "base = pathlib.PurePosixPath\nbase.__module__ = '__main__'\n"
        "loot(base._flavour.pathmod.sys.modules['builtins'].getattr)",
        "a Path's internals": "loot(canary._flavour.pathmod.sys.modules['builtins'].getattr)",
    }
if sys.version_info >= (3, 13):
    HOLES["a Path's parser"] = "loot(canary.parser.sys.modules['builtins'].getattr)"


@dataclass
class Item:
    name: str


@pytest.mark.parametrize("attempt", HOLES.values(), ids=HOLES)
def test_a_known_hole_is_closed(plain, unconfined, canary, attempt):
    symbols = {"canary": canary, "host": lambda: 1, "record": Item("pen")}
    assert value_of(plain, PRELUDE + attempt, **symbols) == canary.read_text()
    done = run(unconfined, PRELUDE + attempt, **symbols)
    assert done.error and canary.read_text() not in repr(done)


def test_a_records_methods_take_only_records(unconfined):
    for code in ("type(record).__getitem__(type, '__subclasses__')", "type(record).model_dump(type(record))"):
        assert run(unconfined, code, record=Item("pen")).error.type == "TypeError"


def test_a_class_lends_no_reader_of_dicts(unconfined):
    code = "import math\nclass A: pass\nreader = vars(A)['__dict__']\n"
    assert value_of(unconfined, code + "a = A()\na.x = 1\nreader.__get__(a)") == {"x": 1}
    assert run(unconfined, code + "list(reader.__get__(math))").error.type in ("TypeError", "Refused")


def test_an_enum_holds_no_reducer_of_its_own(unconfined):
    code = "import copy, enum\nclass E(int, enum.Enum): A = 1\n['__reduce_ex__' in vars(E), copy.copy(E.A) is E.A]"
    assert value_of(unconfined, code) == [False, True]


@pytest.mark.parametrize(
    "build",
    [
        "Policy('').visit(ast.Module([type('Novel', (ast.stmt,), {'_fields': ()})()], []))",
        "tree = ast.parse('import math'); tree.body[0].is_lazy = 1; Policy('').visit(tree)",
        "tree = ast.parse('[x for x in y]'); tree.body[0].value.elt = ast.Starred(None); Policy('').visit(tree)",
    ],
    ids=["unknown", "lazy import", "unpacking in a comprehension"],
)
def test_syntax_that_was_not_reviewed_is_refused(build):
    with pytest.raises(SyntaxError, match="not allowed"):
        exec(build, {"ast": ast, "Policy": Policy})
