"""Each kind of agent through each way of calling it, at a usual size and at ten times that, beside the fastest peer.

The model is an instant loopback server. Contenders are source text, so that one program serves in this process, as a
command and behind HTTP. A peer has no command or server of its own, so it gets a plain script and a plain FastAPI app.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import httpx2
import numpy as np
import pandas as pd
from PIL import Image

from benchmarks import serving
from benchmarks.calls import PERSON
from benchmarks.measure import compare, median_ms
from benchmarks.model_server import model_server
from codeagent.agents.images.encoding import encode_image

TEXT = "Some text to work on. " * 10
BATCH, CONCURRENCY, ROUNDS = 40, 8, 3

TYPES = f"{PERSON}\nclass People(BaseModel):\n    people: list[Person]\n"
OURS = """
import codeagent
model = codeagent.get_model(f"compatible:{MODEL}", base_url=URL)
agent = %s
prepare = %s
ask = lambda text: agent.plain_value(agent.answer(prepare(text)))
stream = lambda text: list(agent.stream(prepare(text)))[-1].response.unwrap()

async def ask_async(text):
    return agent.plain_value(await agent.answer_async(prepare(text)))

async def batch(texts):
    return [each.unwrap() for each in await agent.run_many_async(map(prepare, texts), progress=False)]
"""
PYDANTIC_AI = """
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

new = lambda: Agent(OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=URL, api_key="none")))
agent, async_agent, Answer = new(), new(), str
ask = lambda text: agent.run_sync(text).output
stream = lambda text: list(agent.run_stream_sync(text).stream_text(delta=True, debounce_by=None))

async def ask_async(text):
    return (await async_agent.run(text)).output
"""
INSTRUCTOR = """
import instructor

new = lambda **how: instructor.from_provider(f"openai/{MODEL}", base_url=URL, api_key="none", **how)
client, async_client, Answer = new(mode=instructor.Mode.JSON), new(mode=instructor.Mode.JSON, async_client=True), People
asking = lambda text: {"response_model": People, "messages": [{"role": "user", "content": %s}]}
ask = lambda text: client.create(**asking(text))
ask_async = lambda text: async_client.create(**asking(text))
stream = lambda text: list(client.create_partial(**asking(text)))
"""
SMOLAGENTS = """
import asyncio, threading, smolagents

model, own, Answer = smolagents.OpenAIModel("smolagents-0", api_base=URL, api_key="none"), threading.local(), int

def ask(text, **how):
    if not hasattr(own, "agent"):
        own.agent = smolagents.CodeAgent([], model, additional_authorized_imports=["pandas"], verbosity_level=-1)
    return own.agent.run(text, additional_args={"df": df}, **how)

ask_async = lambda text: asyncio.to_thread(ask, text)
stream = lambda text: list(ask(text, stream=True))
"""


@dataclass(frozen=True)
class Feature:
    label: str
    size: int
    saying: str
    setup: str
    agent: str
    peer_name: str
    peer: str
    command: tuple[str, ...]
    prepare: str = "str"
    is_served: bool = True


FEATURES = [
    Feature(
        "Chat, a reply of {:,} words",
        100,
        "words",
        "",
        "codeagent.ChatAgent(model)",
        "pydantic-ai",
        PYDANTIC_AI,
        ("run", "chat.yaml", TEXT),
    ),
    Feature(
        "Typed, a list of {:,} objects",
        5,
        "people",
        TYPES,
        "codeagent.ParsedAgent(People, model)",
        "instructor",
        INSTRUCTOR % "text",
        ("extract", "--schema", "people.py:People", "input.txt"),
    ),
    Feature(
        "Typed from a photo of {:,} pixels",
        300_000,
        "people-5",
        f"{TYPES}\nfrom pathlib import Path",
        "codeagent.ParsedImageAgent(People, model)",
        "instructor",
        INSTRUCTOR % '[text, instructor.Image.from_path("photo.jpg")]',
        ("extract", "--schema", "people.py:People", "photo.jpg"),
        prepare='lambda text: codeagent.ImageAndText(text, Path("photo.jpg"))',
        is_served=False,
    ),
    Feature(
        "Code, a groupby of {:,} rows",
        10_000,
        "code",
        "import pandas\ndf = pandas.read_csv('table.csv')",
        "codeagent.CodeAgent(model, output_type=int, symbols={'df': df})",
        "smolagents, with no sandbox",
        SMOLAGENTS,
        ("ask", TEXT, "table.csv", "--type", "int", "--json"),
    ),
]


def write_inputs(size):
    Path("chat.yaml").write_text("version: 1\nkind: chat\n")
    Path("people.py").write_text(TYPES)
    Path("input.txt").write_text(TEXT)
    pd.DataFrame({"group": np.arange(size) % 50, "n": np.arange(size)}).to_csv("table.csv", index=False)
    side = int(size**0.5)
    blots = Image.fromarray(np.random.default_rng(0).integers(0, 256, (side // 8 + 1,) * 2 + (3,), np.uint8))
    blots.resize((side, side)).save("photo.jpg")


def photo_bytes(label):
    sent = len(encode_image(Path("photo.jpg")).base64) * 3 // 4
    compare(f"{label}: size sent", "kB", sent / 1000, {"instructor": Path("photo.jpg").stat().st_size / 1000})


def in_process(program, loop):
    exec(program, names := {"__name__": __name__})

    async def gathered(texts):
        slots = asyncio.Semaphore(CONCURRENCY)

        async def one(text):
            async with slots:
                return await names["ask_async"](text)

        return await asyncio.gather(*map(one, texts))

    def on_loop(start):
        async def timed():
            started = time.perf_counter()
            await start()
            return (time.perf_counter() - started) * 1000

        return asyncio.run_coroutine_threadsafe(timed(), loop).result

    batch = names.get("batch", gathered)
    return names["ask"](TEXT), {
        "sync": lambda: median_ms(lambda: names["ask"](TEXT), 7),
        "async": lambda: statistics.median(on_loop(lambda: names["ask_async"](TEXT))() for _ in range(7)),
        "stream": lambda: median_ms(lambda: names["stream"](TEXT), 3),
        f"batch of {BATCH}": lambda: on_loop(lambda: batch([TEXT] * BATCH))(),
    }


def as_command(*arguments):
    command = [sys.executable, *arguments]
    return lambda: median_ms(lambda: subprocess.run(command, check=True, capture_output=True), 1, warmups=0)


def over_http(url):
    client = httpx2.Client(timeout=60)
    return lambda: median_ms(lambda: client.post(f"{url}/run", json={"input": TEXT}).raise_for_status(), 7)


def measure(feature, size, url, loop):
    def in_turns(interface, ours, theirs):
        figures = [statistics.median(each) for each in zip(*((ours(), theirs()) for _ in range(ROUNDS)), strict=True)]
        compare(f"{feature.label.format(size)}: {interface}", "ms", figures[0], {feature.peer_name: figures[1]})

    write_inputs(size)
    model = feature.saying if "-" in feature.saying else f"{feature.saying}-{size}"
    head = f"URL, MODEL = {url!r}, {model!r}\n{feature.setup}\n"
    ours, theirs = head + OURS % (feature.agent, feature.prepare), head + feature.peer
    (our_answer, our_ways), (their_answer, their_ways) = in_process(ours, loop), in_process(theirs, loop)
    assert repr(our_answer) == repr(their_answer)
    for interface in our_ways:
        in_turns(interface, our_ways[interface], their_ways[interface])
    if "photo.jpg" in feature.command:
        photo_bytes(feature.label.format(size))
    command = ("-m", "codeagent", *feature.command, "--model", f"compatible:{model}")
    in_turns("command", as_command(*command), as_command("-c", f"{theirs}\nask({TEXT!r})"))
    if feature.is_served:
        with serving.ours(ours, "agent") as (our_url, _), serving.peer(theirs) as their_url:
            in_turns("HTTP", over_http(our_url), over_http(their_url))


def main():
    loop = asyncio.new_event_loop()  # On a thread of its own, since one peer's sync calls need the main thread's.
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with model_server() as url, tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["CODEAGENT_BASE_URL"] = url
        for feature in FEATURES:
            if sys.argv[1:] in ([], [feature.label.split()[0].rstrip(",").lower()]):
                for size in (feature.size, 10 * feature.size):
                    measure(feature, size, url, loop)


if __name__ == "__main__":
    main()
