"""Teams, trees and triggers can do all that any agent can."""

import pytest
from distributed import Client, LocalCluster
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from codeagent import OpenTelemetry, Store
from codeagent.core.effects import CallModel
from tests.support.serving import mounted
from tests.support.teams import EVERY_KIND

pytestmark = pytest.mark.parametrize(("make", "input", "answer"), EVERY_KIND.values(), ids=EVERY_KIND)


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "runs.db") as store:
        yield store


@pytest.fixture(scope="module")
def dask():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=1, silence_logs=50, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client.get_executor()


def text_of(agent, response):
    return str(agent.plain_value(response.unwrap()))


def test_it_replays(driver, store, make, input, answer):
    agent = make(store=store)
    live = driver.run(agent, input, thread="t")
    replayed = driver.call(agent, "replay", live.run_id)
    assert answer in text_of(agent, live) and text_of(agent, replayed) == text_of(agent, live)
    assert replayed.reused and replayed.usage == live.usage and live.messages


def test_it_resumes_after_failing_at_any_model_call(store, make, input, answer):
    paths = [step.step for step in store.steps(make(store=store).run(input).run_id) if step.kind == "CallModel"]
    assert paths
    for number, path in enumerate(paths):

        def crash(step, path=path):
            if step.path == path and isinstance(step.effect, CallModel):
                raise RuntimeError

        with pytest.raises(RuntimeError):
            make(store=store, interceptors=[crash]).run(input, run_id=f"run {number}")
        agent = make(store=store)
        done = sum(step.kind == "CallModel" for step in store.steps(f"run {number}"))
        assert answer in text_of(agent, agent.resume(f"run {number}"))
        models = set(filter(None, agent.models_by_role().values()))
        assert sum(len(model.requests) for model in models) == len(paths) - done


def test_it_is_one_trace(make, input, answer):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    response = make(tracing=OpenTelemetry(tracer_provider=provider)).run(input)
    spans = exporter.get_finished_spans()
    assert sum(span.parent is None for span in spans) == 1 and all(span.status.is_ok for span in spans)
    assert sum(span.name.startswith("chat") for span in spans) == response.usage.model_calls > 0


def test_it_is_served(make, input, answer):
    with mounted(make()) as client:
        reply = client.post("/run", json={"input": input})
    assert answer in str(reply.json()["output"])


def test_it_runs_on_dask(dask, make, input, answer):
    agent = make()
    assert [answer in text_of(agent, each) for each in agent.run_many([input] * 2, executor=dask)] == [True, True]
    assert not any(model.requests for model in agent.models_by_role().values() if model)
