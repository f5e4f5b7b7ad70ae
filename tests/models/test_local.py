import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import pytest

from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ConfigurationError, ErrorCode, InputError, ModelError
from codeagent.core.messages import Image, Message, ToolResult
from codeagent.core.model import ModelRequest
from codeagent.models import get_model
from tests.models.calling import CITY, HELLO, WEATHER, complete, complete_async, options, stream
from tests.support.real_models import SMALL_MODEL, small_model_folder
from tests.support.windows import windows_lacks

pytestmark = pytest.mark.skipif(not find_spec("mistralrs"), reason="needs the local extra")

FRANCE = ModelRequest((Message.user("What is the capital of France? \ud800"),))
STORY = ModelRequest((Message.user("Write a very long story."),))
# It shows the small model how to call a tool, and reports a longer conversation as an error so that a test can see it.
TOOL_TEMPLATE = """{% if messages | length > 1 %}{{ raise_exception(messages[1].content) }}{% endif %}
{%- for city in ["Oslo", "Lima"] %}<|im_start|>user
{{ city }}<|im_end|>
<|im_start|>assistant
{"name": "{{ tools[0].function.name }}", "arguments": {"city": "{{ city }}"}}<|im_end|>
{% endfor %}<|im_start|>user
{{ messages[0].content }}<|im_end|>
<|im_start|>assistant
"""


def small(**settings):
    small_model_folder()
    return get_model(f"local:{SMALL_MODEL}", **settings)


def test_it_answers_under_a_schema_and_reuses_the_prompt():
    reply = stream(small(), replace(FRANCE, output=CITY))
    assert "Paris" in json.loads(reply.text)["city"]
    assert reply.finish == "stop"
    again = complete_async(small(max_tokens=2), STORY)
    assert (again.finish, again.usage.output_tokens) == ("length", 2)
    assert again.usage.cached_tokens > 0


def test_calls_from_several_threads_take_turns():
    model = small(max_tokens=2)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: complete(model, STORY), range(4)))
    assert [reply.usage.output_tokens for reply in replies] == [2] * 4


def test_what_it_cannot_read_is_refused():
    with pytest.raises(ModelError, match="8,192 tokens") as caught:
        complete(small(), ModelRequest((Message.user("word " * 9000),)))
    assert caught.value.code == ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED
    with pytest.raises(InputError, match="text only"):
        complete(small(), ModelRequest((Message.user(Image("aGk=")),)))
    with pytest.raises(ConfigurationError, match="never see the tools"):
        complete(small(), replace(HELLO, tools=(WEATHER,)))


@pytest.mark.parametrize("how", ["close", "cancel"])
def test_leaving_stops_the_engine(how):
    model, cancel = small(max_tokens=8000), CancelSignal()
    deltas = model.stream(STORY, options(cancel=cancel))
    next(deltas)
    if how == "cancel":
        cancel.set()
        with pytest.raises(ModelError, match="cancelled"):
            list(deltas)
    deltas.close()
    for _ in range(25):  # The story would take longer than this.
        used = time.process_time()
        time.sleep(0.2)
        if time.process_time() - used < 0.02 and model.id not in [thread.name for thread in threading.enumerate()]:
            return
    pytest.fail("The engine is still working.")


def test_the_deadline_holds(call):
    with pytest.raises(ModelError) as caught:
        call(small(), STORY, seconds=0.01)
    assert caught.value.code == ErrorCode.LLM_TIMEOUT


def test_a_folder_whose_template_has_tools(tmp_path):
    for path in small_model_folder().iterdir():
        (tmp_path / path.name).symlink_to(path.resolve())
    (tmp_path / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    model, request = get_model(f"local:{tmp_path}", max_tokens=30), ModelRequest((Message.user("Rome"),), (WEATHER,))
    reply = complete(model, request)
    (call,) = reply.message.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Rome"})
    result = Message("tool", (ToolResult(call.id, call.name, "Sunny"),))
    with pytest.raises(ModelError, match=r'"name": "weather", "arguments": \{"city": ?"Rome"'):
        complete(model, replace(request, messages=(*request.messages, reply.message, result)))


@pytest.fixture(scope="module")
def tagging_folder(tmp_path_factory):
    """The small model, made like those that are trained to call tools: each tag is one token, and it may think.

    Its examples go on after their one call, with a line break and a remark.
    """
    folder = tmp_path_factory.mktemp("tagging")
    for path in small_model_folder().iterdir():
        if path.name != "tokenizer.json":
            (folder / path.name).symlink_to(path.resolve())
    tokenizer = json.loads((small_model_folder() / "tokenizer.json").read_bytes())
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    for word, tag in (("Answer", "<tool_call>"), ("END", "</tool_call>")):
        vocabulary[tag] = vocabulary.pop(word)
        added.append(added[0] | {"id": vocabulary[tag], "content": tag, "special": False})
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"])
    tokenizer["model"]["merges"] = [[a, b] for a, b in pairs if all(each in vocabulary for each in (a, b, a + b))]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    tagged = TOOL_TEMPLATE.replace('{"name"', '<tool_call>{"name"').replace('"}}<', '"}}</tool_call>\nOne moment.<')
    mode = """{% if messages[0].content == "Mode?" %}
    {{ raise_exception("the mode is " ~ ("thinking" if enable_thinking else "silent")) }}{% endif %}"""
    template = "{# <think></think> #}" + mode + tagged.replace("messages[1]", "messages[-1]")
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_a_line_break_after_a_call_does_not_force_another(tagging_folder):
    model = get_model(f"local:{tagging_folder}", max_tokens=70)
    request = ModelRequest((Message.user("Rome"),), (WEATHER,))
    reply = complete(model, request)
    (call,) = reply.message.parts
    assert (call.name, json.loads(call.arguments), reply.finish) == ("weather", {"city": "Rome"}, "stop")
    result = Message("tool", (ToolResult(call.id, call.name, "Sunny"),))
    with pytest.raises(ModelError, match=r"<tool_response>\sSunny\s</tool_response>"):
        complete(model, replace(request, messages=(*request.messages, reply.message, result)))


@pytest.mark.parametrize(("effort", "mode"), [(None, "silent"), ("none", "silent"), ("low", "thinking")])
def test_it_thinks_only_when_asked(tagging_folder, effort, mode):
    model = get_model(f"local:{tagging_folder}", reasoning_effort=effort)
    with pytest.raises(ModelError, match=f"the mode is {mode}"):
        complete(model, ModelRequest((Message.user("Mode?"),)))


def test_a_folder_with_half_a_model_is_refused(tmp_path):
    for name in ("config.json", "tokenizer.json", "model-00001-of-00002.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(ConfigurationError, match="whole model"):
        complete(get_model(f"local:{tmp_path}"))
    with pytest.raises(ConfigurationError, match="Name the folder"):
        complete(get_model(f"local:{tmp_path / 'config.json'}"))


@windows_lacks("fork")
def test_it_prints_nothing_and_a_fork_is_told_rather_than_left_to_hang():
    code = f"""import os, signal
from codeagent import ConfigurationError, get_model
model = get_model("{small().id}")
model.load()
if os.fork() == 0:
    signal.alarm(60)
    try:
        model.load()
    except ConfigurationError:
        os._exit(0)
    os._exit(1)
assert os.wait()[1] == 0"""
    env = os.environ | {"RUST_LOG": "info", "HF_HUB_OFFLINE": "1"}
    assert subprocess.run([sys.executable, "-c", code], env=env, check=True, capture_output=True).stdout == b""
