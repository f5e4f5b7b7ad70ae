"""Image runs in the journal, in threads and in traces."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from codeagent import ChatAgent, CodeAgent, ErrorCode, ModelError
from codeagent.agents.images.drawing import ImageGenerationAgent, ImageProcessingAgent
from codeagent.agents.images.input import ImageAndText
from codeagent.store import Store
from codeagent.testing import ScriptedModel, calls
from codeagent.testing.scripted import ScriptedImageModel
from codeagent.tracing import OpenTelemetry
from tests.support.images import BLUE, RED, images_sent, saved, solid


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "runs.db") as store:
        yield store


def painter(prompts, images, **options):
    return ImageGenerationAgent(
        ScriptedModel(prompts), image_model=ScriptedImageModel(images), width=8, height=8, **options
    )


def test_a_drawing_is_replayed_without_a_model(driver, store):
    first = driver.run(painter(["A fox."], ["red"], store=store), "fox")
    again = driver.call(painter([], [], store=store), "replay", first.run_id)
    assert (again.unwrap(), again.usage) == (first.unwrap(), first.usage)


def test_a_failed_drawing_is_resumed_with_its_prompt(store):
    failed = painter(["A fox."], [ModelError("Down.")], store=store).run("fox")
    result = painter([], ["red"], store=store).resume(failed.run_id).unwrap()
    assert (result.text, result.image.getpixel((0, 0))) == ("A fox.", RED)


@pytest.mark.parametrize("edits", [False, True])
def test_a_replay_needs_no_input_file(store, tmp_path, edits):
    (path := tmp_path / "a.png").write_bytes(saved(solid(RED)))
    image_model = ScriptedImageModel(["blue"]) if edits else None
    agent = ImageProcessingAgent(ScriptedModel(["Blue."]), image_model=image_model, store=store)
    run_id = agent.run(ImageAndText("Edit", path)).run_id
    path.unlink()
    assert agent.replay(run_id).unwrap().image.getpixel((0, 0)) == (BLUE if edits else RED)


def test_a_thread_keeps_the_prompts_and_not_the_pictures(store):
    agent = painter(["A fox.", "A blue fox."], ["red", "blue"], store=store)
    for request in ("fox", "bluer"):
        agent.answer(request, thread="foxes")
    assert [message.text for message in agent.model.requests[1].messages[1:]] == ["fox", "A fox.", "bluer"]
    assert images_sent(agent.model.requests[1]) == []


def test_a_drawing_has_its_own_span():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    painter(["A fox."], ["red"], tracing=OpenTelemetry(tracer_provider=provider)).answer("fox")
    assert exporter.get_finished_spans()[1].attributes["gen_ai.response.model"] == "image-model"


def test_a_replay_at_another_size_diverges(store):
    run_id = painter(["A fox."], ["red"], store=store).run("fox").run_id
    wider = ImageGenerationAgent(ScriptedModel([]), image_model=ScriptedImageModel([]), width=9, height=8, store=store)
    assert wider.replay(run_id).error.code == ErrorCode.RUN_DIVERGED


def test_a_model_is_told_the_size_of_a_tools_image_and_not_sent_its_bytes(driver, store):
    def photo():
        return solid(RED).resize((3, 2))

    model = ScriptedModel([calls(("paint", {"task": "fox"}), ("photo", {})), "Done."])
    agent = ChatAgent(model, tools=[painter(["A fox."], ["red"]).as_tool("paint"), photo], store=store)
    response = driver.run(agent, "Go")
    assert [part.content for part in model.requests[1].messages[-1].parts] == [
        '{"text": "A fox.", "generated": true, "image": "8 x 8 pixels, not shown"}',
        "[Image 1, of 3 x 2 pixels.]\n[An image is not shown: you are sent only text.]",
    ]
    for each in (response, agent.replay(response.run_id)):
        assert each.tool_calls[0].outcome.value.image.getpixel((0, 0)) == RED


def test_code_gets_a_sub_agents_image(driver, store):
    model = ScriptedModel(["result = paint('fox').image.getpixel((0, 0))"])
    agent = CodeAgent(model, tools=[painter(["A fox."], ["red"]).as_tool("paint")], store=store)
    response = driver.run(agent, "Go")
    assert response.unwrap().value == agent.replay(response.run_id).unwrap().value == RED


def test_steps_that_the_journal_answers_have_no_span(store):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    agent = painter(
        ["A fox."], [ModelError("Down."), "red"], store=store, tracing=OpenTelemetry(tracer_provider=provider)
    )
    run_id = agent.run("fox").run_id
    for go_on, models in ((agent.resume, ["image-model"]), (agent.replay, [])):
        exporter.clear()
        assert go_on(run_id).success
        *called, whole = exporter.get_finished_spans()
        assert [span.attributes["gen_ai.response.model"] for span in called] == models
        assert whole.name == "invoke_agent ImageGenerationAgent"
