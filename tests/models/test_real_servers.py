"""A real model behind real Ollama and llama-server."""

import json
from dataclasses import replace

import pytest

from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.messages import Message
from codeagent.core.model import ModelRequest
from codeagent.models import get_model
from tests.models.calling import CITY, complete, complete_async, stream, stream_async
from tests.support.real_models import llama_server, ollama_server

CONTEXT = 256
FRANCE = ModelRequest((Message.user("What is the capital of France?"),))


@pytest.fixture(scope="module", params=["ollama", "llama-server"])
def real(request):
    """Builds models for one running server."""
    is_ollama = request.param == "ollama"
    with ollama_server() if is_ollama else llama_server(CONTEXT) as url:
        spec = "ollama:small" if is_ollama else "compatible:small"
        own = {"context_window": CONTEXT, "extra_body": {"options": {"num_thread": 1}}} if is_ollama else {}
        yield lambda **options: get_model(spec, base_url=url, temperature=0, **own, **options)


def test_a_stream_under_a_schema(real):
    reply = stream(real(), replace(FRANCE, output=CITY))
    assert "Paris" in json.loads(reply.text)["city"]
    assert reply.finish == "stop"
    assert reply.usage.input_tokens > 10


def test_a_reply_that_reaches_the_cap(real):
    reply = complete_async(real(max_tokens=3), FRANCE)
    assert (reply.text, reply.finish, reply.usage.output_tokens) == ("The capital of", "length", 3)


@pytest.mark.parametrize("call", [complete, stream_async])
@pytest.mark.parametrize("turns", [1, 3])
def test_no_part_of_a_long_prompt_is_dropped(real, call, turns):
    earlier = (Message.user("word " * (300 // turns)), Message.assistant("Noted.")) * turns
    with pytest.raises(ModelError) as caught:
        call(real(max_tokens=1), ModelRequest((*earlier, Message.user("Hi"))))
    assert (caught.value.code, caught.value.retryable) == (ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED, False)
