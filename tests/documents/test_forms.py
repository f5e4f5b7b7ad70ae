"""What each kind of model is sent of a PDF, and of a tool's images."""

import base64
import json

import PIL.Image
import pytest
from pydantic import BaseModel, ConfigDict, Field

from codeagent import ChatAgent, Document, InputError, ModelError, ParsedAgent, Store
from codeagent.core.messages import Image, Pdf
from codeagent.core.model import PdfLimits
from codeagent.testing import ScriptedModel, calls
from tests.support.model_server import ModelServer
from tests.support.pdfs import SCAN, pdf, picture

TWO_PAGES = pdf(["Rent is 900"], ["Signed by Ada"])


def model_that(replies, **abilities):
    model = ScriptedModel(replies)
    vars(model).update(abilities)
    return model


def sent(model, kind):
    return [part for message in model.requests[-1].messages for part in message.parts if isinstance(part, kind)]


def test_a_text_model_gets_the_pages_in_one_turn_with_the_question(driver, tmp_path):
    (path := tmp_path / "lease.pdf").write_bytes(TWO_PAGES)
    model = ScriptedModel(["900"])
    assert driver.answer(ChatAgent(model), [Document(path), "Rent?"]) == "900"
    assert [each.text for each in model.requests[0].messages] == [
        '<document name="lease.pdf">\n[Page 1]\nRent is 900\n[Page 2]\nSigned by Ada\n</document>\nRent?'
    ]


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google"])
def test_a_vendor_gets_the_file(provider):
    with ModelServer('{"answer": 900}') as server:
        assert ParsedAgent(int, server.model(provider)).answer(Document(TWO_PAGES)).obj == 900
    body = json.dumps(server.requests[0].body)
    assert base64.b64encode(TWO_PAGES).decode() in body and "Rent is" not in body


def test_a_vision_model_gets_text_and_an_image_of_each_page():
    model = model_that(["900"], reads_images=True)
    ChatAgent(model).answer(Document(pdf(["Rent is 900"], SCAN)))
    text, scan = map(picture, sent(model, Image))
    assert "Rent is 900" in model.requests[0].messages[0].text
    assert (text.getpixel((600, 900)), scan.getpixel((600, 900))) == ((255,) * 3, (ord("x"),) * 3)


def test_past_a_providers_limit_the_pages_go_as_text_and_scans_as_images():
    model = model_that(["Yes"], reads_images=True, pdf_limits=PdfLimits(10**7, 5))
    ChatAgent(model).answer(Document(pdf(*[["Terms"]] * 21, SCAN)))
    assert (len(sent(model, Pdf)), len(sent(model, Image))) == (0, 1)
    assert model.requests[0].messages[0].text.count("Terms") == 21


@pytest.mark.parametrize(("pages", "problem"), [([["Cover"], SCAN], "scan or a picture on page 2"), ([""], "no text")])
def test_a_text_model_is_never_sent_a_scan_as_if_it_were_empty(pages, problem):
    with pytest.raises(InputError, match=problem):
        ParsedAgent(list[str], ScriptedModel([])).answer(Document(pdf(*pages)))


def test_a_fallback_and_a_later_model_in_the_thread_get_their_own_forms(tmp_path):
    store = Store(tmp_path / "runs.db")
    native, plain = model_that([ModelError("Down.")], pdf_limits=PdfLimits(10**7, 5)), ScriptedModel(["900", "Ada"])
    ChatAgent(native, fallback_model=plain, store=store).answer([Document(TWO_PAGES), "Rent?"], thread="t")
    assert sent(native, Pdf) and not sent(plain, Pdf)
    ChatAgent(plain, store=store).answer("Who signed?", thread="t")
    assert "Signed by Ada" in plain.requests[1].messages[0].text


class Shot(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    shown: PIL.Image.Image
    hidden: PIL.Image.Image = Field(exclude=True)


def screenshot(shade: int) -> Shot:
    return Shot(shown=PIL.Image.new("L", (4000, 20), shade), hidden=PIL.Image.new("L", (5, 5)))


def test_a_tool_shows_the_model_its_image_and_a_resumed_run_still_has_it(driver, tmp_path):
    model = model_that([calls(("screenshot", {"shade": 7})), ModelError("Down."), "Dark."], reads_images=True)
    agent = ChatAgent(model, tools=[screenshot], store=tmp_path / "runs.db")
    run_id = driver.run(agent, "Look").run_id
    assert driver.call(agent.replace(tools=[]), "resume", run_id).content == "Dark."
    result, image = model.requests[-1].messages[-1].parts
    assert result.content == '{"shown": "[Image 1, of 4000 x 20 pixels.]"}'
    assert (picture(image).size, picture(image).getpixel((0, 0))) == ((1568, 8), 7)


def test_only_the_latest_images_of_tools_are_kept():
    model = model_that([calls(*(("screenshot", {"shade": n}) for n in range(22))), "Done."], reads_images=True)
    ChatAgent(model, tools=[screenshot]).answer("Look")
    assert [picture(each).getpixel((0, 0)) for each in sent(model, Image)] == list(range(2, 22))
    assert "not shown" in model.requests[-1].messages[-1].parts[0].content
