import pickle
from dataclasses import dataclass

import pytest

from codeagent import (
    ChatAgent,
    CodeAgent,
    ConfigurationError,
    ErrorCode,
    Limits,
    ModelError,
    ParsedAgent,
    RunContext,
    tool,
)
from codeagent.core.events import ToolReturned
from codeagent.testing import ScriptedModel
from tests.support.tool_runs import calling, results

TASK = ("helper", {"task": "Count"})


@dataclass
class Count:
    count: int


def whoami(ctx: RunContext):
    return ctx.context


def test_usage_adds_up_and_the_context_and_listener_are_shared(driver):
    helper = calling([whoami], ("whoami", {}), name="helper")
    alone = helper.run("Count", context="ann").usage
    events = []
    boss = calling([tool(helper.as_tool(), side_effects=False)], TASK, TASK, name="boss", on_event=events.append)
    response = driver.run(boss, "Go", context="ann")
    own = calling([tool(lambda task: "done", name="helper")], TASK, TASK).run("Go").usage
    assert response.usage == own + alone + alone
    returned = [(each.agent, each.depth, each.use.outcome.value) for each in events if isinstance(each, ToolReturned)]
    assert sorted(returned) == [("boss", 0, "done")] * 2 + [("helper", 1, "ann")] * 2


def test_the_callers_limits_bind_the_sub_agent(driver):
    helper = calling([whoami], ("whoami", {}), name="helper")
    response = driver.run(calling([helper.as_tool()], TASK, limits=Limits(model_calls=2)), "Go")
    assert (response.error.code, response.usage.model_calls) == (ErrorCode.AGENT_MAX_ITERATIONS, 2)


def test_a_typed_answer_comes_back_as_json_and_a_bad_one_as_an_error(driver):
    def told(reply):
        helper = ParsedAgent(Count, model=ScriptedModel([reply]), retries=0, name="helper")
        return results(driver.run(calling([helper.as_tool()], TASK), "Go"))[0]

    assert told('{"count": 3}') == '{"count": 3}'
    assert told("three").startswith("ToolError: ")


def test_a_code_agent_gives_its_value_and_keeps_its_error_text(driver):
    def told(code):
        model = ScriptedModel(lambda _: f"```python\n{code}\n```")
        helper = CodeAgent(model, symbols={"pin": "x71"}, private=True, fix_iterations=0, fix_retries=0, name="helper")
        return results(driver.run(calling([helper.as_tool()], TASK), "Go"))[0]

    assert told("[len(pin)]") == "[3]"
    assert told("int(pin)") == "ToolError: The code that helper wrote kept failing (SANDBOX_EXECUTION_FAILED)."


def test_a_failed_provider_ends_the_whole_run(driver):
    helper = ChatAgent(ScriptedModel([ModelError("No credit.", code=ErrorCode.LLM_BILLING)]), name="helper")
    assert driver.run(calling([helper.as_tool()], TASK), "Go").error.code == ErrorCode.LLM_BILLING


def test_the_callers_approver_is_asked_for_the_sub_agent_and_for_its_tools(driver):
    asked = []
    helper = calling([tool(whoami, requires_approval=True)], ("whoami", {}), name="helper")
    boss = calling([tool(helper.as_tool(), requires_approval=True)], TASK)
    response = driver.run(boss, "Go", approver=lambda request: asked.append(request.tool) or True)
    assert (asked, response.usage.model_calls) == (["helper", "whoami"], 4)


def test_it_has_a_portable_name_pickles_and_can_be_called_alone():
    helper = ChatAgent(ScriptedModel(["Three."]), name="2nd opinion", prompt="Counts things.").as_tool()
    copy = pickle.loads(pickle.dumps(helper))
    assert (copy.name, copy.spec.description) == ("_2nd_opinion", "Hand a task to 2nd opinion. Counts things.")
    assert copy("How many?") == "Three."


def test_a_timeout_that_would_do_nothing_is_refused():
    with pytest.raises(ConfigurationError, match="Limits"):
        tool(ChatAgent(ScriptedModel([])).as_tool(), timeout=5)
