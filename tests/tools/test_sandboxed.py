"""`@tool(sandbox=...)`."""

import asyncio
import functools
import json
import math
import os
import pickle
from pathlib import Path

import pytest

from codeagent import ChatAgent, RunContext, tool
from codeagent.core.errors import ConfigurationError, ToolError
from codeagent.sandbox import JavaScriptRuntime, LandlockRuntime, SandboxLimits
from codeagent.testing import ScriptedModel, calls
from tests.support.runtimes import started, wait_until

RATE = 2


@tool(sandbox=LandlockRuntime())
def doubled(n: int) -> int:
    return 2 * n


@pytest.fixture(scope="module")
def confined():
    with started("landlock", SandboxLimits(seconds=1)) as runtime:
        yield runtime


def test_it_runs_in_another_process_with_its_signature(confined, driver):
    @tool(sandbox=confined, side_effects=False)
    def scale(numbers: list[int], *, by: int = RATE) -> dict:
        """Scale the numbers."""
        import os

        text = """a
        b"""
        return {"scaled": [by * each for each in numbers], "pid": os.getpid(), "text": text}

    model = ScriptedModel([calls(("scale", {"numbers": ["1", 2**60]})), "Done."])
    driver.answer(ChatAgent(model, tools=[scale]), "Scale them.")
    value = json.loads(model.requests[1].messages[-1].parts[0].content)
    assert value["scaled"] == [2, 2**61] and value["pid"] != os.getpid() and value["text"] == "a\n        b"
    assert (scale.spec.description, list(scale.signature.parameters)) == ("Scale the numbers.", ["numbers", "by"])


def test_recursive_and_async_functions(confined):
    @tool(sandbox=confined)
    async def factorial(n: int, product: int = 1) -> int:
        return await factorial(n - 1, product * n) if n else product

    assert asyncio.run(factorial(5)) == 120


def test_a_path_among_the_arguments_is_not_shared(confined, tmp_path):
    @tool(sandbox=confined)
    def read(path: Path) -> str:
        return path.read_text()

    (canary := tmp_path / "canary").write_text("secret")
    with pytest.raises(PermissionError):
        read(canary)


def test_only_data_comes_back(confined):
    @tool(sandbox=confined)
    def find(text: str) -> dict:
        import re

        return {"found": [re.search("a", text)]}

    assert find("b") == {"found": [None]}
    with pytest.raises(ToolError, match="find returned a Match"):
        find("a")


def test_limits_hold(confined):
    @tool(sandbox=confined)
    def spin() -> None:
        while True:
            pass

    with pytest.raises(ToolError, match="spin was stopped"):
        spin()


def test_a_tools_timeout_ends_its_sandbox(driver):
    with started("landlock") as runtime:

        @tool(sandbox=runtime, timeout=0.2)
        def spin() -> None:
            while True:
                pass

        model = ScriptedModel([calls(("spin", {})), "Done."])
        driver.answer(ChatAgent(model, tools=[spin]), "Spin.")
        assert "did not end" in model.requests[1].messages[-1].parts[0].content
        wait_until(lambda: all(each.has_ended for reference in runtime._sandboxes.copy() if (each := reference())))


@pytest.mark.usefixtures("confined")
def test_it_pickles():
    assert pickle.loads(pickle.dumps(doubled))(2) == 4


def test_what_is_not_self_contained_is_refused_by_name(confined):
    count = 0

    def uses_globals(x):
        return [math.sqrt(RATE * each) + len(undefined) for each in x]  # noqa: F821

    def uses_a_closure():
        nonlocal count
        count += 1

    def uses_the_run(ctx: RunContext): ...

    def generates():
        yield 1

    for function, words in [
        (uses_globals, "uses RATE, math, undefined from"),
        (uses_a_closure, "uses count from"),
        (uses_the_run, "uses ctx from"),
        *((each, "plain def") for each in (generates, lambda: 1, functools.cache(uses_globals), len)),
    ]:
        with pytest.raises(ConfigurationError, match=words):
            tool(sandbox=confined)(function)
    with pytest.raises(ConfigurationError, match="runtime for Python"):
        tool(uses_the_run, sandbox=JavaScriptRuntime())
