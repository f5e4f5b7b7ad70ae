import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pydantic import BaseModel, create_model

from codeagent import ChatAgent, CodeAgent, CodeFailed, ConfigurationError, ErrorCode, Limits, ProxyAgent
from codeagent.agents.proxy.compiled import split
from codeagent.agents.proxy.method import Example
from codeagent.sandbox import LandlockRuntime, SandboxLimits
from codeagent.testing import ScriptedModel, calls
from tests.support.code import everything_sent, told, writes

HERE = Path(__file__).parent
SQUARE = "def square(number):\n    return number * number"
SQUARES = {2: 4, 1234: 1522756, 3: 9, 4321: 18671041}  # The large ones are held back.


class Maths(Protocol):
    def square(self, number: int) -> int:
        """The number times itself."""


def maths(model, examples=SQUARES, protocol=Maths, **options):
    agent = ProxyAgent(protocol, model, **options)
    for number, result in examples.items():
        agent.add_example(result, lambda p, number=number: p.square(number))
    return agent


def test_a_compiled_method_runs_with_no_model_call(tmp_path, driver):
    model = writes(SQUARE)
    agent = maths(model).compile("square", directory=tmp_path / "new")
    assert agent.create().square(12) == 144
    assert driver.answer(agent.method_agents()["square"], {"number": 5}) == 25
    assert len(model.requests) == 1 and agent.metrics["square"][:4] == (2, 0, 0, 0)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["Maths.square.py"]
    assert (tmp_path / "new/Maths.square.py").read_text().endswith(f"\n\n{SQUARE}\n")
    with pytest.raises(TypeError):
        agent.create().square("many")


def test_a_shown_example_that_fails_goes_back_in_full(tmp_path):
    model = writes("def square(number):\n    return number * 2", SQUARE)
    maths(model).compile("square", directory=tmp_path)
    assert "square(number=3) gave 6, not 9" in told(model)


@pytest.mark.parametrize("rest", ["return 0", "raise ValueError(number)", "print(number); return str([number])"])
def test_a_lookup_table_is_never_installed_and_learns_nothing(tmp_path, rest):
    table = f"def square(number):\n    if number in (2, 3):\n        return {{2: 4, 3: 9}}[number]\n    {rest}"
    model = writes(*[table] * 8)
    agent = maths(model)
    with pytest.raises(CodeFailed) as caught:
        agent.compile("square", directory=tmp_path)
    assert "square(number=1234)" in caught.value.__notes__[0]
    assert not any(secret in everything_sent(model) for secret in ("1234", "1522756", "4321", "18671041"))
    assert not list(tmp_path.iterdir()) and not hasattr(agent.method_agents()["square"], "program")


@given(st.lists(st.integers(0, 2), min_size=2, max_size=30))
def test_half_are_held_back_and_no_default_passes_them(results):
    assume(len(set(results)) > 1)
    shown, held = split([Example(None, number, result) for number, result in enumerate(results)])
    assert sorted(each.arguments for each in shown + held) == list(range(len(results)))
    assert 1 <= len(shown) <= len(held)
    assert len({each.result for each in held}) > 1 or len(results) == 2


@pytest.mark.parametrize(
    ("examples", "complaint"),
    [
        ([], "at least two"),
        ([(2, 4)], "at least two"),
        ([(2, 4), (2, 4)], "at least two"),
        ([(2, 4), (2, 5), (3, 9)], "two results"),
        ([(2, 4), (-2, 4)], "a constant would pass"),
    ],
)
def test_examples_that_prove_nothing_are_refused(tmp_path, examples, complaint):
    agent = maths(model := writes(), {})
    for number, result in examples:
        agent.add_example(result, lambda p, number=number: p.square(number))
    with pytest.raises(ConfigurationError, match=complaint):
        agent.compile("square", directory=tmp_path)
    assert not model.requests


def test_misuse_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="implements: square"):
        maths(writes()).compile("sqare", directory=tmp_path)
    with pytest.raises(ConfigurationError, match="stateful"):
        maths(writes(), stateful=True).compile(directory=tmp_path)
    with pytest.raises(ConfigurationError, match="before compile"):
        maths(writes(SQUARE)).compile(directory=tmp_path).add_example(25, lambda p: p.square(5))
    with pytest.raises(ConfigurationError, match="cannot be read"):
        maths(writes()).compile(directory=tmp_path / "Maths.square.py")


def test_each_call_has_a_fresh_sandbox_and_a_validated_result(tmp_path):
    canary = tmp_path / "canary"
    code = f"""
import builtins
def square(number):
    builtins.calls = getattr(builtins, "calls", 0) + 1
    if number == 7:
        open({str(canary)!r}, "w")
    while number == 8:
        pass
    return "many" if number == 9 else number * number * builtins.calls"""
    with LandlockRuntime(limits=SandboxLimits(seconds=2)) as runtime:
        proxy = maths(writes(code)).compile(directory=tmp_path, runtime=runtime).create()
        for number, expected in [(7, "SANDBOX_EXECUTION_FAILED"), (8, "SANDBOX_TIMEOUT"), (9, "VALIDATION_ERROR")]:
            with pytest.raises(CodeFailed) as caught:
                proxy.square(number)
            assert caught.value.code == ErrorCode(expected)
        assert [proxy.square(5), proxy.square(5), canary.exists()] == [25, 25, False]


class Line(BaseModel):
    price: float


class Till(Protocol):
    async def total(self, *lines: Line, extra: float = 0.0) -> Line: ...
    def words(self, text: str) -> Iterator[str]: ...
    def _readable(self, path: Path) -> str: ...


def test_records_variadics_async_iterators_and_paths(tmp_path):
    canary = tmp_path / "canary.txt"
    canary.write_text("secret")
    model = writes(
        "def total(*lines, extra):\n    return {'price': sum(line.price for line in lines) + extra}",
        "def words(text):\n    yield from text.split()",
        "def run_readable(path):\n  try:\n    return open(path).read()\n  except OSError:\n    return path.name",
    )
    agent = ProxyAgent(Till, model)
    agent.add_example(Line(price=0.3), lambda p: p.total(Line(price=0.1), Line(price=0.2)))
    agent.add_example(Line(price=1), lambda p: p.total(extra=1))
    agent.add_example(["a", "b"], lambda p: p.words("a b")).add_example([], lambda p: p.words(""))
    agent.add_example("a", lambda p: p._readable(Path("a"))).add_example("b", lambda p: p._readable(Path("b")))
    till = agent.compile(directory=tmp_path).create()
    assert asyncio.run(till.total(Line(price=2), extra=0.5)) == Line(price=2.5)
    assert next(till.words("x y")) == "x"
    assert till._readable(canary) == "canary.txt"


def variant(doc="The number times itself.", class_doc=None, name="number", takes=int, gives=int, default=1):
    scope = {}
    exec(f"def square(self, {name}={default}): ...", scope)
    scope["square"].__doc__, scope["square"].__annotations__ = doc, {name: takes, "return": gives}
    return type("Maths", (Protocol,), {"square": scope["square"], "__doc__": class_doc, "__module__": __name__})


def with_record(field):
    return variant(takes=int | create_model("Box", inner=(create_model("Inner", size=(field, ...)), ...)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"protocol": variant(doc="The cube.")}),
        ({}, {"protocol": variant(class_doc="Modulo 7.")}),
        ({}, {"protocol": variant(name="n")}),
        ({}, {"protocol": variant(default=2)}),
        ({}, {"protocol": variant(gives=int | None)}),
        ({"protocol": with_record(int)}, {"protocol": with_record(str)}),
        ({}, {"examples": {**SQUARES, 5: 25}}),
        ({}, {"prompt": "Round down."}),
    ],
)
def test_a_stale_file_is_an_error_and_is_kept(tmp_path, before, after):
    maths(writes(SQUARE), **{"protocol": variant(), **before}).compile(directory=tmp_path)
    text = (tmp_path / "Maths.square.py").read_text()
    with pytest.raises(ConfigurationError, match="is stale"):
        maths(writes(), **{"protocol": variant(), **after}).compile(directory=tmp_path)
    assert (tmp_path / "Maths.square.py").read_text() == text


def test_a_file_survives_reordered_examples_and_a_windows_editor(tmp_path):
    maths(writes(SQUARE)).compile(directory=tmp_path)
    path = tmp_path / "Maths.square.py"
    path.write_text(path.read_text().replace("* number", "** 2"), encoding="utf-8-sig", newline="\r\n")
    assert maths(writes(), dict(reversed(SQUARES.items()))).compile(directory=tmp_path).create().square(6) == 36


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("* number", "+ number", "fails an example"),
        ("def square", "def (", "fails an example"),
        ("format 1", "format 2", "has format 2"),
        ("# key", "# yek", "header"),
    ],
)
def test_a_damaged_file_is_not_installed(tmp_path, old, new, complaint):
    maths(writes(SQUARE)).compile(directory=tmp_path)
    path = tmp_path / "Maths.square.py"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ConfigurationError, match=complaint):
        maths(writes()).compile(directory=tmp_path)


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_the_committed_file_loads_in_a_new_process(tmp_path, hash_seed):
    shutil.copy(HERE / "fixtures/Shipping.quote.format1.txt", tmp_path / "Shipping.quote.py")
    command = [sys.executable, HERE / "fixtures/shipping.py", tmp_path]
    done = subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": hash_seed}, capture_output=True, text=True)
    assert done.stdout == "Quote(cents=Decimal('1100'), speed='slow')\n", done.stderr


def test_saved_methods_load_with_no_model_chosen(tmp_path, monkeypatch):
    monkeypatch.delenv("CODEAGENT_MODEL", raising=False)
    for needs_a_model in (maths(None).create, lambda: maths(None).compile(directory=tmp_path)):
        with pytest.raises(ConfigurationError, match="No model was chosen"):
            needs_a_model()
    maths(writes(SQUARE)).compile(directory=tmp_path)
    assert maths(None, limits=Limits(dollars=1)).compile(directory=tmp_path).create().square(12) == 144


def test_a_method_is_a_tool_with_its_own_parameters(tmp_path, driver):
    square = maths(writes(SQUARE)).compile(directory=tmp_path).method_agents()["square"].as_tool()
    assert square.spec.description == "The number times itself."
    assert square.spec.parameters["properties"] == {"number": {"type": "integer"}}
    model = ScriptedModel([calls(("square", {"number": 7}), ("square", {"number": "many"})), "49"])
    good, bad = driver.run(ChatAgent(model, tools=[square]), "Square it.").tool_calls
    assert good.outcome.value == "49" and "valid integer" in bad.outcome.error_message
    assert driver.answer(CodeAgent(writes("square(3) + 1"), tools=[square]), "Go").value == 10
