import asyncio
import base64
import json
import os
import pickle
import subprocess
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import PIL.Image
import pytest

from codeagent import ChatAgent, ConfigurationError, InputError, Limits, Message, ModelError, NoAnswer
from codeagent.agents.base import BaseAgent
from codeagent.agents.images import encoding
from codeagent.agents.images.drawing import ImageGenerationAgent, ImageProcessingAgent
from codeagent.agents.images.input import ImageAndText
from codeagent.agents.images.parsed import ParsedImageAgent
from codeagent.core.messages import Image
from codeagent.testing import ScriptedModel
from codeagent.testing.scripted import ScriptedImageModel
from tests.support.images import BLUE, RED, ImageServer, b64, images_sent, openai_drawing, opened, saved, solid
from tests.support.model_server import HTTP_PROVIDERS, ModelServer

EXAMPLES = Path(__file__).parents[3] / "examples"


@dataclass
class Receipt:
    total: float


@pytest.fixture
def encoders(monkeypatch):
    """The thread of each encoding."""
    threads, encode = [], encoding.encode_image
    monkeypatch.setattr(encoding, "encode_image", lambda *args: threads.append(threading.get_ident()) or encode(*args))
    return threads


@pytest.mark.parametrize(
    ("text", "image", "why"),
    [("Look", "/etc/hostname", "cannot be a str"), ("Look", 3, "not a int"), (solid(), None, "text first")],
)
def test_wrong_arguments_are_refused(text, image, why):
    with pytest.raises(InputError, match=why):
        ImageAndText(text, image)


def test_an_image_is_encoded_once_for_all_retries(driver, encoders):
    model = ScriptedModel([ModelError("Busy.", retryable=True), "Blurry?", "Sorry."])
    fallback = ScriptedModel(['{"total": 9.5}'], name="fallback")
    agent = ParsedImageAgent(Receipt, model, retries=1, fallback_model=fallback)
    assert driver.answer(agent, ImageAndText("Total?", solid())).obj == Receipt(9.5)
    assert [len(images_sent(request)) for request in model.requests + fallback.requests] == [1, 1, 1, 1]
    assert len(encoders) == 1


def test_encoding_is_off_the_event_loop(encoders):
    asyncio.run(ImageProcessingAgent(ScriptedModel(["Red."])).answer_async(ImageAndText("Colour?", solid())))
    assert len(encoders) == 1
    assert encoders[0] != threading.get_ident()


def test_a_sub_agent_encodes_off_the_event_loop(encoders):
    class Outer(BaseAgent):
        def flow(self, input, messages, run):
            return ImageProcessingAgent(ScriptedModel(["Red."])).subflow(ImageAndText(input, solid()), run)

    assert asyncio.run(Outer().answer_async("Colour?")).text == "Red."
    assert len(encoders) == 1
    assert encoders[0] != threading.get_ident()


def test_a_list_is_one_turn_in_order():
    agent = ParsedImageAgent(Receipt, ScriptedModel([]))
    parts = agent.chat_messages([ImageAndText("A", solid(RED)), ImageAndText("", solid(BLUE)), "Compare."])[-1].parts
    seen = [opened(part).getpixel((0, 0)) if isinstance(part, Image) else part.text for part in parts]
    assert seen == [RED, "A", BLUE, "Compare."]


@pytest.mark.parametrize("input", [ImageAndText("Total?", b"junk"), [], ImageAndText(""), solid(), [Path("a.png")]])
def test_bad_input_is_a_failed_response_and_costs_nothing(driver, input):
    model = ScriptedModel([])
    assert driver.run(ParsedImageAgent(Receipt, model), input).error.code == "INVALID_INPUT"
    assert model.requests == []


def test_a_blurry_photo_need_not_get_an_invented_total():
    with pytest.raises(NoAnswer, match="blurry"):
        ParsedImageAgent(Receipt, ScriptedModel(['{"no_answer": "blurry"}'])).answer(ImageAndText("Total?", solid()))


@pytest.mark.parametrize("provider", HTTP_PROVIDERS)
def test_the_image_reaches_every_provider(provider):
    with ModelServer('{"total": 2}') as server:
        assert ParsedImageAgent(Receipt, server.model(provider)).answer(ImageAndText("Total?", solid())).obj.total == 2
    assert encoding.encode_image(solid()).base64 in json.dumps(server.requests[0].body)


def test_without_a_new_image_the_input_comes_back_at_full_size(driver, tmp_path):
    original = solid(size=(3000, 10))
    original.save(path := tmp_path / "a.png")
    agent = ImageProcessingAgent(ScriptedModel(lambda _: "Red."))
    results = [driver.answer(agent, ImageAndText("Colour?", source)) for source in (original, saved(original), path)]
    path.unlink()
    assert {(each.text, each.generated, each.image.size) for each in results} == {("Red.", False, (3000, 10))}
    assert results[0].image is original


def test_with_no_image_at_all_there_is_text():
    result = ImageProcessingAgent(ScriptedModel(["Hello."])).answer(ImageAndText("Hi"))
    assert result.to_dict() == {"text": "Hello.", "generated": False, "image": None}
    with pytest.raises(AttributeError, match="no image"):
        result.image.load()


def test_an_image_in_the_reply_is_the_result(driver):
    replies = [Message.assistant("Done.", Image(data)) for data in (b64(saved(solid(BLUE))), "A")]
    agent, input = ImageProcessingAgent(ScriptedModel(replies)), ImageAndText("Make it blue.", solid())
    result = driver.answer(agent, input)
    assert (result.text, result.generated, result.image.getpixel((0, 0))) == ("Done.", True, BLUE)
    assert driver.run(agent, input).error.code == "LLM_BAD_REPLY"


def test_an_image_model_edits_what_the_language_model_saw(driver, encoders):
    model, painter = ScriptedModel(["Paint it blue."]), ScriptedImageModel(["blue"])
    agent = ImageProcessingAgent(model, image_model=painter)
    result = driver.answer(agent, ImageAndText("Blue!", solid()))
    assert (result.text, result.generated, result.image.getpixel((0, 0))) == ("Paint it blue.", True, BLUE)
    assert list(painter.requests[0].images) == images_sent(model.requests[0])
    assert len(encoders) == 1
    assert "no image to edit" in driver.run(agent, "Blue!").error.message


def test_the_refined_prompt_is_drawn_and_counted(driver):
    painter = ScriptedImageModel([ModelError("Busy.", retryable=True), "red"])
    response = driver.run(ImageGenerationAgent(ScriptedModel([" A red fox.\n"]), image_model=painter), "fox")
    assert (response.content.text, response.content.image.size) == ("A red fox.", (1024, 1024))
    assert [(each.prompt, each.size) for each in painter.requests] == [("A red fox.", (1024, 1024))] * 2
    assert (response.usage.model_calls, response.model) == (2, painter.id)


def test_a_long_or_empty_prompt_is_rewritten(driver):
    model, painter = ScriptedModel(["x" * 21, "", "x" * 20]), ScriptedImageModel([solid()], max_prompt_length=20)
    assert driver.answer(ImageGenerationAgent(model, image_model=painter), "fox").text == "x" * 20
    assert "has 21 characters" in model.requests[1].messages[-1].text


def test_a_prompt_that_stays_too_long_is_not_cut():
    model, painter = ScriptedModel(lambda _: "x" * 21), ScriptedImageModel([], max_prompt_length=20)
    assert ImageGenerationAgent(model, image_model=painter).run("fox").error.code == "AGENT_MAX_ITERATIONS"
    assert (len(model.requests), painter.requests) == (4, [])


def test_another_size_is_trimmed_and_not_stretched():
    drawn = solid(BLUE, (100, 100))
    drawn.paste(RED, (0, 15, 100, 85))
    agent = ImageGenerationAgent(ScriptedModel(["A"]), image_model=ScriptedImageModel([drawn]), width=40, height=20)
    assert agent.answer("a").image.getcolors() == [(40 * 20, RED)]


def test_limits_stop_the_drawing():
    painter = ScriptedImageModel(["red"])
    agent = ImageGenerationAgent(ScriptedModel(["A fox."]), image_model=painter, limits=Limits(model_calls=1))
    assert (agent.run("fox").error.code, painter.requests) == ("AGENT_MAX_ITERATIONS", [])


def test_an_interceptor_can_change_the_size():
    def smaller(step):
        yield replace(step.effect, size=(8, 8)) if hasattr(step.effect, "size") else step.effect

    painter = ScriptedImageModel(["red"])
    ImageGenerationAgent(ScriptedModel(["A fox."]), image_model=painter, interceptors=[smaller]).answer("fox")
    assert painter.requests[0].size == (8, 8)


def test_a_response_can_be_pickled_and_written_as_json():
    painter = ScriptedImageModel([solid((*RED, 128), mode="RGBA")])
    response = ImageGenerationAgent(ScriptedModel(["A"]), image_model=painter, width=32, height=32).run("a")
    content = json.loads(json.dumps(pickle.loads(pickle.dumps(response)).to_dict()))["content"]
    assert opened(Image(content["image"])).getpixel((0, 0)) == (*RED, 128)


@pytest.mark.parametrize(
    "options", [{"width": 0}, {"height": 1.5}, {"image_model": "anthropic:a"}, {"image_model": None}]
)
def test_wrong_settings_fail_at_once(options):
    with pytest.raises(ConfigurationError):
        ImageGenerationAgent(ScriptedModel([]), **{"image_model": "openai:a", **options})


def test_an_image_model_does_not_chat(driver):
    assert "image_model=" in driver.run(ChatAgent(ScriptedImageModel([])), "Hello").error.message


def run_example(name, server, *arguments, **env):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, env=os.environ | server.env | env, capture_output=True, text=True, check=True).stdout


def test_the_receipt_example():
    reply = '{"shop": "Corner Cafe", "items": [{"name": "Tea", "price": "2.50"}], "total": "2.50"}'
    with ModelServer(reply) as server:
        assert "Total: 2.50" in run_example("read_receipt.py", server)
    url = server.requests[0].body["messages"][-1]["content"][0]["image_url"]["url"]
    assert base64.b64decode(url.partition(",")[2]).startswith(b"\x89PNG")


def test_the_drawing_example(tmp_path):
    with ImageServer("A red fox.", openai_drawing()) as server:
        run_example("draw_picture.py", server, "compatible:painter", "a fox", "--output", tmp_path / "fox.png")
    with PIL.Image.open(tmp_path / "fox.png") as picture:
        assert picture.getcolors() == [(1024 * 1024, RED)]
