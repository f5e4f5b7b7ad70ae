import asyncio
import json
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from codeagent import ChatAgent, CodeAgent, ModelError, ToolError, tool
from codeagent.store import Store, pause
from codeagent.teams import Plan, Task
from codeagent.testing import ScriptedModel
from codeagent.tracing import OpenTelemetry
from tests.support.tool_runs import calling
from tests.support.workflows import located


@pytest.fixture
def otel(caplog):
    exporter, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    providers = {"tracer_provider": provider, "meter_provider": MeterProvider([reader])}
    yield SimpleNamespace(
        layer=lambda **options: OpenTelemetry(**providers, **options),
        tracer=provider.get_tracer("user"),
        spans=exporter.get_finished_spans,
        reader=reader,
    )
    # The SDK only logs a bad attribute or a context detached in the wrong place.
    assert not [record for record in caplog.get_records("call") if record.name.startswith("opentelemetry")]


def lineages(spans):
    by_id = {span.context.span_id: span for span in spans}

    def lineage(span):
        return f"{lineage(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

    return sorted(map(lineage, spans))


def test_the_spans_of_samples_lie_under_their_agent(driver, otel):
    driver.answer(CodeAgent(ScriptedModel(["result = 1"] * 2), samples=2, name="a", tracing=otel.layer()), "?")
    found = lineages(otel.spans())
    assert len(found) == 5 and all(each.startswith("invoke_agent a") for each in found)


def test_a_pause_is_no_error(driver, otel, tmp_path):
    helper = calling([tool(lambda: 1, name="refund", requires_approval=True)], ("refund", {}), name="helper")
    with Store(tmp_path / "runs.db") as store:
        options = {"name": "boss", "store": store, "approver": pause, "tracing": otel.layer(content=True)}
        response = driver.run(calling([helper.as_tool()], ("helper", {"task": "Go"}), **options), "Go")
    assert response.error.code == "APPROVAL_PENDING"
    assert {span.status.status_code for span in otel.spans()} == {trace.StatusCode.UNSET}
    paused = [span.name for span in otel.spans() if span.attributes.get("codeagent.paused")]
    assert paused == ["invoke_agent helper", "invoke_agent boss"]
    assert (
        "error.type"
        not in repr([dict(span.attributes) for span in otel.spans()]) + otel.reader.get_metrics_data().to_json()
    )


def test_parents_hold_across_threads_tasks_and_sub_agents(driver, otel):
    def query():
        with otel.tracer.start_as_current_span("sql"):
            return 1

    async def fetch():
        await asyncio.sleep(0)
        with otel.tracer.start_as_current_span("http"):
            return 2

    helper = calling([tool(query, timeout=60)], ("query", {}), name="helper")
    wanted = [("query", {}), ("fetch", {}), ("helper", {"task": "Go"})]
    boss = calling([query, fetch, helper.as_tool()], *wanted, name="boss", tracing=otel.layer())
    with otel.tracer.start_as_current_span("request"):
        driver.answer(boss, "Go")
    below_boss = [
        *["chat model"] * 2,
        "execute_tool fetch",
        "execute_tool fetch > http",
        "execute_tool query",
        "execute_tool query > sql",
        "invoke_agent helper",
        *["invoke_agent helper > chat model"] * 2,
        "invoke_agent helper > execute_tool query",
        "invoke_agent helper > execute_tool query > sql",
    ]
    top = "request > invoke_agent boss"
    assert lineages(otel.spans()) == ["request", top, *(f"{top} > {each}" for each in below_boss)]


def test_attributes_and_metrics(driver, otel):
    agent = calling(
        [tool(lambda: 1, name="one", side_effects=False)],
        ("one", {}),
        ("one", {}),
        temperature=0.5,
        tracing=otel.layer(),
    )
    response = driver.run(agent, "Go", correlation_id="request-7")
    first, *tools, second, whole = (span.attributes for span in otel.spans())
    assert (first["gen_ai.provider.name"], first["gen_ai.response.model"]) == ("scripted", "model")
    assert (first["gen_ai.request.temperature"], first["gen_ai.response.finish_reasons"]) == (0.5, ("tool_call",))
    assert sorted(each["gen_ai.tool.call.id"] for each in tools) == ["call_1", "call_2"]
    spent = response.usage.input_tokens
    assert first["gen_ai.usage.input_tokens"] + second["gen_ai.usage.input_tokens"] == spent
    assert whole["codeagent.usage.input_tokens"] == spent
    ids = {(each["codeagent.run_id"], each["codeagent.correlation_id"]) for each in (first, *tools, whole)}
    assert ids == {(response.run_id, "request-7")}
    metrics = otel.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = {metric.name: metric.data.data_points for metric in metrics}
    tokens = {each.attributes["gen_ai.token.type"]: each.sum for each in points["gen_ai.client.token.usage"]}
    assert tokens == {"input": spent, "output": response.usage.output_tokens}
    timed = {
        each.attributes["gen_ai.operation.name"]: each.count for each in points["gen_ai.client.operation.duration"]
    }
    assert timed == {"chat": 2, "execute_tool": 2, "invoke_agent": 1}


@pytest.mark.parametrize("content", [False, True])
def test_content_and_error_text_are_recorded_only_on_request(driver, otel, content):
    def echo(text: str):
        if text == "fail":
            raise ToolError("SECRET-tool-error")
        return "SECRET-result"

    layer = otel.layer(content=content)
    wanted = [("echo", {"text": "SECRET-argument"}), ("echo", {"text": "fail"})]
    driver.answer(calling([echo], *wanted, prompt="SECRET-prompt", tracing=layer), "SECRET-input")
    driver.run(ChatAgent(ScriptedModel([ModelError("SECRET-model-error")]), tracing=layer), "Go")
    exported = "".join(span.to_json() for span in otel.spans())
    for kind in ("prompt", "input", "argument", "result", "tool-error", "model-error"):
        assert (f"SECRET-{kind}" in exported) == content
    failed = [span.attributes["error.type"] for span in otel.spans() if not span.status.is_ok]
    assert failed == ["ToolError", "LLM_UNAVAILABLE", "LLM_UNAVAILABLE"]
    if content:
        sent = json.loads(otel.spans()[0].attributes["gen_ai.input.messages"])
        assert sent[1] == {"role": "user", "parts": [{"type": "text", "content": "SECRET-input"}]}


def test_code_and_its_host_calls_have_spans(driver, otel):
    model = ScriptedModel([f"```python\n{code}\n```" for code in ("int('SECRET')", "one() + 1")])
    assert driver.answer(CodeAgent(model, symbols={"one": lambda: 1}, tracing=otel.layer()), "Go").value == 2
    assert [(span.name, span.attributes.get("error.type")) for span in otel.spans()] == [
        ("chat model", None),
        ("execute_code", "SANDBOX_EXECUTION_FAILED"),
        ("chat model", None),
        ("execute_code", None),
        ("execute_tool one", None),
        ("execute_code", None),
        ("invoke_agent CodeAgent", None),
    ]
    assert "SECRET" not in "".join(span.to_json() for span in otel.spans())


def test_no_span_is_current_in_a_streams_consumer_and_dropping_it_ends_them(otel):
    stream = ChatAgent(ScriptedModel(["A long reply."]), tracing=otel.layer()).stream("Go")
    next(stream)
    assert trace.get_current_span() is trace.INVALID_SPAN
    stream.close()
    assert [span.attributes["error.type"] for span in otel.spans()] == ["Cancelled"] * 2


def test_each_run_of_a_batch_is_a_child_of_the_callers_span(driver, otel):
    agent = ChatAgent(ScriptedModel(lambda _: "Hi"), tracing=otel.layer())
    with otel.tracer.start_as_current_span("job"):
        driver.call(agent, "run_many", ["a", "b", "c"])
    assert lineages(otel.spans()).count("job > invoke_agent ChatAgent > chat model") == 3


def test_a_traced_agent_pickles(otel):
    copy = pickle.loads(pickle.dumps(ChatAgent(ScriptedModel(["Hi"]), tracing=otel.layer(content=True))))
    assert (copy.answer("Go"), copy.tracing.content) == ("Hi", True)


def test_nothing_of_it_is_imported_when_unused():
    script = (
        "import sys; from codeagent import ChatAgent; from codeagent.testing import ScriptedModel\n"
        "ChatAgent(ScriptedModel(['Hi'])).run_many(['Go'])\n"
        "print({'opentelemetry', 'mcp', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_plan_and_a_workflow_are_the_parents_of_their_steps(driver, otel):
    driver.answer(Plan([Task("a", located)], tracing=otel.layer()), "x")
    within = "invoke_agent Plan > invoke_agent located > "
    assert {f"{within}execute_tool process_id", f"{within}invoke_agent shouter > chat model"} < {
        *lineages(otel.spans())
    }
