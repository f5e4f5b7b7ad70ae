import base64
import pickle

import openai
import pytest
from google import genai
from hypothesis import given
from hypothesis import strategies as st

from codeagent import Limits
from codeagent.agents.images.drawing import ImageGenerationAgent, ImageProcessingAgent
from codeagent.agents.images.input import ImageAndText
from codeagent.models.images import get_image_model, openai_size
from codeagent.testing import ScriptedModel
from tests.support.images import BLUE, RED, ImageServer, b64, gemini_drawing, images_sent, openai_drawing, saved, solid
from tests.support.model_server import HTML, Stall, Status

KEY = "sk-test-0123456789"
PROMPT = 'A "fox", på is\r\n--x'


def painter(model, **options):
    return ImageGenerationAgent(ScriptedModel([PROMPT]), image_model=model, **{"width": 32, "height": 32, **options})


def edit(model, *images):
    """The files that were sent."""
    writer = ScriptedModel([PROMPT])
    result = ImageProcessingAgent(writer, image_model=model).answer([ImageAndText("Edit", each) for each in images])
    assert (result.generated, result.image.getpixel((0, 0))) == (True, RED)
    return [base64.b64decode(part.base64) for part in images_sent(writer.requests[0])]


def assert_alike(ours, theirs, key_header):
    assert (ours.path, ours.headers[key_header]) == (theirs.path, theirs.headers[key_header])
    assert sorted(ours.body) == sorted(theirs.body) if isinstance(ours.body, list) else ours.body == theirs.body


@pytest.mark.parametrize("provider", ["openai", "compatible"])
def test_generating_as_openais_sdk_does(provider, driver):
    with ImageServer(openai_drawing()) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as sdk:
        model = server.model(provider, api_key=KEY, extra_body={"quality": "low"})
        ours = driver.run(painter(model, width=1536, height=1024), "fox")
        theirs = sdk.images.generate(model="test", prompt=PROMPT, size="1536x1024", quality="low")
    assert_alike(*server.requests, "authorization")
    assert ours.messages[-1].parts[0].base64 == theirs.data[0].b64_json
    assert ours.usage.output_tokens == theirs.usage.output_tokens + len(PROMPT) // 4 + 1


@pytest.mark.parametrize("count", [1, 2])
def test_editing_as_openais_sdk_does(count):
    with ImageServer(openai_drawing()) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as sdk:
        model = server.model("openai", api_key=KEY, extra_body={"output_compression": 50})
        files = [("image.png", data, "image/png") for data in edit(model, *[solid(BLUE), solid(RED)][:count])]
        sdk.images.edit(model="test", prompt=PROMPT, image=files if count > 1 else files[0], output_compression=50)
    assert_alike(*server.requests, "authorization")


def gemini_sdk(server, contents, **config):
    with genai.Client(api_key=KEY, http_options={"base_url": server.url}) as sdk:
        config = {"response_modalities": ["IMAGE"], **config}
        return sdk.models.generate_content(model="test", contents=contents, config=config)


@pytest.mark.parametrize(
    ("width", "height", "config"),
    [(1024, 1024, {"aspect_ratio": "1:1"}), (1920, 1080, {"aspect_ratio": "16:9", "image_size": "2K"})],
)
def test_generating_as_googles_sdk_does(width, height, config):
    with ImageServer(gemini_drawing()) as server:
        ours = painter(server.model("google", api_key=KEY), width=width, height=height).run("fox")
        theirs = gemini_sdk(server, PROMPT, image_config=config)
    assert_alike(*server.requests, "x-goog-api-key")
    assert base64.b64decode(ours.messages[-1].parts[0].base64) == theirs.parts[0].inline_data.data
    assert ours.content.image.size == (width, height)


def test_editing_as_googles_sdk_does():
    with ImageServer(gemini_drawing()) as server:
        (data,) = edit(server.model("google", api_key=KEY), solid(BLUE))
        gemini_sdk(server, [genai.types.Part.from_bytes(data=data, mime_type="image/png"), PROMPT])
    ours, theirs = (genai.types.Content.model_validate(each.body["contents"][0]) for each in server.requests)
    assert ours == theirs
    assert server.requests[0].body["generationConfig"] == server.requests[1].body["generationConfig"]


@given(st.integers(1, 8192), st.integers(1, 8192))
def test_openai_is_asked_only_for_sizes_it_draws(width, height):
    size = openai_size((width, height))
    assert size[0] % 16 == size[1] % 16 == 0
    assert max(size) <= min(3840, 3 * min(size))
    assert 655_360 <= size[0] * size[1] <= 8_294_400
    assert size[0] / size[1] == pytest.approx(min(max(width / height, 1 / 3), 3), rel=0.04)
    assert openai_size(size) == size


@pytest.mark.parametrize(
    ("provider", "name", "reply", "per_million"),
    [
        ("openai", "gpt-image-2.5-flare", openai_drawing(), 40 * 5 + 60 * 8 + 1000 * 30),
        ("google", "gemini-nano-banana-2.1", gemini_drawing(), 100 * 1.5 + 100 * 7.5 + 900 * 30),
    ],
)
def test_image_tokens_have_their_own_price(provider, name, reply, per_million):
    writer = ScriptedModel(["A fox."])
    writer.cost = lambda usage: 0.0
    with ImageServer(reply) as server:
        agent = ImageGenerationAgent(writer, image_model=server.model(provider, name), limits=Limits(dollars=1))
        assert agent.run("fox").usage.cost == pytest.approx(per_million / 1e6)


FAILURES = {
    "moderated": ("openai", Status(400, {"error": {"code": "moderation_blocked"}}), "LLM_CONTENT_FILTERED", 1),
    "bad key": ("openai", Status(401, {"error": {"message": f"Wrong key {KEY}"}}), "LLM_AUTHENTICATION_FAILED", 1),
    "down": ("openai", Status(503), "LLM_UNAVAILABLE", 2),
    "html": ("compatible", HTML, "LLM_BAD_REPLY", 2),
    "no data": ("compatible", Status(200, {"data": []}), "LLM_BAD_REPLY", 2),
    "no image": ("compatible", openai_drawing(b64_json=b64(b"junk")), "LLM_BAD_REPLY", 1),
    "cut short": ("compatible", openai_drawing(b64_json=b64(saved(solid())[:50])), "LLM_BAD_REPLY", 1),
    "words only": ("google", gemini_drawing({"text": "I will not."}), "LLM_REFUSED", 1),
    "unsafe": ("google", gemini_drawing({"text": ""}, finish="IMAGE_SAFETY"), "LLM_CONTENT_FILTERED", 1),
}


@pytest.mark.parametrize(("provider", "reply", "code", "requests"), FAILURES.values(), ids=FAILURES.keys())
def test_failures(provider, reply, code, requests):
    with ImageServer(reply) as server:
        error = painter(server.model(provider, api_key=KEY, retries=1)).run("fox").error
    assert (error.code, len(server.requests)) == (code, requests)
    assert KEY not in error.message


def test_the_time_limit_ends_a_drawing(driver):
    with ImageServer(Stall()) as server:
        assert driver.run(painter(server.model()), "fox", limits=Limits(seconds=0.2)).error.code == "AGENT_TIMEOUT"


def test_a_vendors_key_stays_away_from_other_servers(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ImageServer(openai_drawing()) as server:
        model = get_image_model("openai:test", base_url=server.url, max_prompt_length=50)
        assert pickle.loads(pickle.dumps(painter(model))).answer("fox").generated
    assert "authorization" not in server.requests[0].headers
