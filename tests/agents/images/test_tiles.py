"""Images that are too long to be read whole, and images in examples."""

import base64
from typing import Protocol

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codeagent import (
    ChatAgent,
    ConfigurationError,
    ImageAndText,
    ImageProcessingAgent,
    InputError,
    Message,
    ParsedAgent,
    ParsedImageAgent,
    ProxyAgent,
)
from codeagent.agents.images import encoding, tiles
from codeagent.core.execution import Artifact
from codeagent.core.messages import Image, Text
from codeagent.models import DEFAULT_IMAGE_LIMITS, ImageLimits
from codeagent.testing import ScriptedImageModel, ScriptedModel
from tests.support.images import BLUE, RED, images_sent, opened, saved, solid
from tests.support.proxies import answers


class Reader(Protocol):
    def total(self, scan: bytes, logo: bytes | None = None) -> int: ...


def numbered(width, height):
    """The colour of each row says which row it is."""
    rows = np.arange(height)
    column = np.stack([rows // 256, rows % 256, rows * 0], axis=1).astype("uint8")
    return PIL.Image.fromarray(column[:, None]).resize((width, height), PIL.Image.Resampling.NEAREST)


def rows_in(image):
    return [red * 256 + green for red, green, _ in (image.getpixel((0, y)) for y in (0, image.height - 1))]


def test_a_long_receipt_is_sent_in_order_at_its_own_width(driver):
    model = answers(5)
    driver.answer(ParsedImageAgent(int, model), ImageAndText("Total?", numbered(800, 12_000)))
    sent = [opened(part) for part in images_sent(model.requests[0])]
    assert {image.width for image in sent} == {800}
    assert [rows_in(image) for image in sent] == [[top, min(top + 1879, 11_999)] for top in range(0, 11_000, 1692)]
    note, *labels, question = [part.text for part in model.requests[0].messages[-1].parts if isinstance(part, Text)]
    assert "7 parts, from top to bottom" in note and "only once" in note
    assert (labels, question) == ([f"Part {number}:" for number in range(1, 8)], "Total?")


def test_a_jpeg_on_its_side_is_cut_as_it_is_shown():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    ((note, *parts),) = encoding.encode_images(
        [saved(solid(RED, (600, 5000)), "jpeg", exif=exif)], DEFAULT_IMAGE_LIMITS
    )
    assert "left to right" in note.text and {opened(part).height for part in parts[1::2]} == {600}


@settings(max_examples=300)
@given(st.integers(1, 3000), st.integers(1, 60_000), st.integers(1, 30), st.sampled_from([2000, 2048, 3072]))
def test_any_plan_is_readable_and_within_the_limits(width, height, count, side):
    short, long = sorted((width, height))
    least = min(0.6 * short, 400)
    try:
        (cut,) = tiles.plan([(width, height)], ImageLimits(1, side, count))
    except InputError:
        assert (long * (least + 1) / short) > count * side * 0.89
        return
    assert cut.count <= count and short * cut.length / long >= least - 1
    pieces = tiles.cut_up(PIL.Image.new("1", (1, cut.length)), cut.count)
    assert len(pieces) <= cut.count and max(piece.height for piece in pieces) <= side + 9 * (cut.count == 1)
    assert tiles.joined(pieces, is_tall=True).height == cut.length


def test_parts_get_narrower_to_fit_the_count_and_then_are_refused():
    receipt = solid(RED, (800, 12_000), "RGB").convert("L")
    sent = encoding.encode_images([receipt] * 3, DEFAULT_IMAGE_LIMITS)
    widths = [opened(part).width for parts in sent for part in parts if isinstance(part, Image)]
    assert widths == [700] * 18
    with pytest.raises(InputError, match=r"800 x 12,000 .* makes 24 images, and the model has room for 20"):
        encoding.encode_images([receipt] * 6, DEFAULT_IMAGE_LIMITS)


def test_parts_share_the_bytes_and_are_never_shrunk_past_reading():
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (4000, 600), "uint8"))
    (parts,) = encoding.encode_images([noise], DEFAULT_IMAGE_LIMITS, most_bytes=1_200_000)
    assert sum(len(base64.b64decode(part.base64)) for part in parts[2::2]) <= 1_200_000
    assert all(360 <= opened(part).width < 600 for part in parts[2::2])
    with pytest.raises(InputError, match="unreadable"):
        encoding.encode_images([noise], DEFAULT_IMAGE_LIMITS, most_bytes=300_000)


def test_an_image_to_edit_is_whole_or_refused():
    painter, drawing_model = ScriptedImageModel(["blue"]), ScriptedModel(["Done."])
    drawing_model.name = "gemini-flash-image"
    editor = ImageProcessingAgent(ScriptedModel(["Blue."]), image_model=painter)
    for agent in (editor, ImageProcessingAgent(drawing_model)):
        with pytest.raises(InputError, match="shrunk to 133 pixels"):
            agent.answer(ImageAndText("Blue", solid(RED, (800, 12_000))))
        agent.answer(ImageAndText("Blue", solid(RED, (800, 4000))))
        assert [opened(part).size for part in images_sent(agent.model.requests[0])] == [(400, 2000)]


@pytest.mark.parametrize("is_tall", [True, False])
def test_a_replay_has_the_whole_image(tmp_path, is_tall):
    image = numbered(300, 5001) if is_tall else numbered(300, 5001).transpose(PIL.Image.Transpose.TRANSPOSE)
    agent = ImageProcessingAgent(ScriptedModel(["A strip."]), store=tmp_path / "store.db")
    agent.answer(ImageAndText("What is it?", image), run_id="one")
    replayed = agent.replay("one").unwrap().image
    assert (replayed.size, replayed.tobytes()) == (image.size, image.tobytes())


def test_a_proxy_says_which_image_the_parts_belong_to():
    model = answers(1)
    ProxyAgent(Reader, model).create().total(saved(solid(RED, (300, 3000))), saved(solid(BLUE)))
    parts = model.requests[0].messages[-1].parts
    assert (parts[1], parts[-2], len(images_sent(model.requests[0]))) == (Text("<image 1>:"), Text("<image 2>:"), 3)


def test_a_figure_too_long_to_read_is_not_shown():
    figure = Artifact("long.png", "image/png", saved(solid(RED, (400, 9000))))
    (told,) = encoding.figure_parts([figure], [], [answers()])
    assert "long.png is not shown" in told.text


@pytest.mark.parametrize("kind", ["chat", "parsed", "parsed image", "proxy"])
def test_an_example_brings_its_image(kind, driver):
    model, example = answers(2), ImageAndText("Total?", solid(BLUE))
    as_message = Message.user(encoding.encode_image(solid(BLUE)), "Total?")
    agent, input = {
        "chat": (ChatAgent(model, examples=[("Hi", "Hello"), (example, "7")]), "And now?"),
        "parsed": (ParsedAgent(int, model, examples=[("Six", 6), (as_message, 7)]), "And now?"),
        "parsed image": (ParsedImageAgent(int, model, examples=[("Six", 6), ([example, "Sum."], 7)]), "And now?"),
        "proxy": (
            ProxyAgent(Reader, model).add_example(7, lambda p: p.total(saved(solid(BLUE)))).method_agents()["total"],
            {"scan": b"none"},
        ),
    }[kind]
    driver.answer(agent, input)
    asked, reply, _ = model.requests[0].messages[-3:]
    assert [opened(part).getpixel((0, 0)) for part in asked.parts if isinstance(part, Image)] == [BLUE]
    assert "7" in reply.text


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (lambda image: ParsedAgent(int, answers(), examples=[(image, 1)]), "to a ParsedImageAgent"),
        (lambda image: ParsedImageAgent(int, answers(), examples=[(image, 1)], single_stage=False), "only prose"),
        (lambda image: ParsedImageAgent(int, answers(), examples=[(image.image, 1)]), "Give ImageAndText"),
        (lambda image: ChatAgent(answers(), examples=[(Message.assistant("a"), "a")]), "must be text or"),
        (lambda image: ChatAgent(answers(), examples=[("a", image)]), "reply must be text"),
        (lambda image: ChatAgent(answers(), examples=[(ImageAndText("a", b"junk"), "a")]), "damaged"),
    ],
)
def test_an_example_that_cannot_be_sent_is_refused(build, why):
    with pytest.raises(ConfigurationError, match=why):
        build(ImageAndText("Total?", solid()))


def test_the_images_of_examples_count_towards_the_limit():
    picture = ImageAndText("", solid())
    agent = ParsedImageAgent(int, answers(1), examples=[(picture, 1)] * 19)
    with pytest.raises(InputError, match="the examples hold 19"):
        agent.answer([picture] * 2)
    assert agent.answer(picture).obj == 1


def test_text_that_only_looks_like_the_note_on_a_long_image_loses_nothing():
    texts = [encoding._IN_PARTS.format(count=2, order="top to bottom"), "Part 1:", "Refund this."]
    parts = [Text(text) for text in texts]
    assert list(encoding.with_parts_joined(parts)) == encoding.own_texts(parts) == texts
