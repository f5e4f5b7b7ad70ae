"""PDFs, and the images that a tool shows. test_sdk_oracles.py checks their form against the vendors' types."""

import json

import pytest

from codeagent.core.errors import ConfigurationError, ModelError
from codeagent.core.history import estimate_tokens
from codeagent.core.messages import Image, Message, Pdf, Text, ToolCall, ToolResult
from codeagent.core.model import ModelRequest
from codeagent.models import get_model
from codeagent.models.registry import model_identity
from codeagent.store.codec import from_json, to_json
from tests.models.calling import WEATHER, complete
from tests.support.model_server import ModelServer

PDF = Pdf("JVBERi0=", "Bill.PDF", pages=3)
CALLS = Message.assistant(ToolCall("a", "weather", "{}"), ToolCall("b", "weather", "{}"))
RESULTS = Message("tool", (ToolResult("a", "weather", "Map"), Image("bWFw"), ToolResult("b", "weather", "Rain")))


def sent(provider, *messages, **options):
    with ModelServer() as server:
        complete(server.model(provider, **options), ModelRequest(messages, (WEATHER,)))
    body = server.requests[0].body
    return body.get("messages") or body.get("input") or body["contents"]


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google", "compatible"])
def test_a_pdf_is_sent_whole(provider):
    options = {"reads_pdfs": True} if provider == "compatible" else {}
    turn = json.dumps(sent(provider, Message.user("Total?", PDF), **options))
    assert turn.count(PDF.base64) == turn.count("application/pdf") == 1
    assert ('"filename": "Bill.pdf"' in turn) == (provider in ("openai", "compatible"))


@pytest.mark.parametrize("provider", ["ollama", "compatible"])
def test_a_pdf_is_never_left_out_in_silence(provider, call):
    with ModelServer() as server, pytest.raises(ModelError, match=r"does not read PDFs.*Bill\.PDF"):
        call(server.model(provider), ModelRequest((Message.user(PDF),)))
    assert not server.requests


def test_a_model_says_what_it_reads():
    for vendor in ("openai", "anthropic", "google"):
        assert get_model(f"{vendor}:x").reads_images and get_model(f"{vendor}:x").pdf_limits.max_pages >= 100
    for spec in ("ollama:x", "compatible:x", "local", "instructor:groq/x"):
        assert (get_model(spec).reads_images, get_model(spec).pdf_limits) == (False, None)
    blind = get_model("openai:x", reads_images=False, reads_pdfs=False)
    assert (blind.reads_images, blind.pdf_limits) == (False, None)
    assert get_model("ollama:x", reads_images=True).reads_images
    assert model_identity(get_model("ollama:x", reads_images=True)) != model_identity(get_model("ollama:x"))
    with pytest.raises(ConfigurationError, match="no option 'reads_pdfs'"):
        get_model("ollama:x", reads_pdfs=True)


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google"])
def test_an_image_goes_inside_its_own_result(provider):
    turns = sent(provider, Message.user("Hi"), CALLS, RESULTS)
    first, second = map(json.dumps, turns[-2:] if provider == "openai" else [*turns[-1].values()][1])
    assert "Map" in first and "bWFw" in first
    assert "Rain" in second and "bWFw" not in second


@pytest.mark.parametrize("provider", ["compatible", "ollama"])
def test_an_image_follows_all_the_results_where_they_hold_only_text(provider):
    *_, first, second, shown = sent(provider, Message.user("Hi"), CALLS, Message("tool", (*RESULTS.parts, Text("Go"))))
    assert (first["content"], second["content"], shown["role"]) == ("Map", "Rain", "user")
    assert all(piece in json.dumps(shown) for piece in ("Result 1 above, of the tool weather", "bWFw", "Go"))


def test_both_are_stored_and_take_room_in_the_context():
    messages = [Message.user(PDF), CALLS, RESULTS]
    assert from_json(json.loads(json.dumps(to_json(messages, list[Message]))), list[Message]) == messages
    assert estimate_tokens([Message.user(PDF)]) > 3 * estimate_tokens([Message.user(Image("bWFw"))])
