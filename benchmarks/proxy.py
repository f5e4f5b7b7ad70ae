"""A ProxyAgent's method: compiled, and asking a model that answers at once."""

import asyncio
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

from pydantic import BaseModel

from benchmarks.measure import compare, median_ms, report
from codeagent import ProxyAgent, get_model
from codeagent.sandbox import default_runtime
from codeagent.testing import ScriptedModel

CODE = "def slug(title):\n    return '-'.join(title.lower().split())"
TITLE = "Nine Ways to Descale a Kettle"
REFILL = 0.02  # Idle seconds between calls, in which the next worker is forked.
BARE_FORKS = f"""
import os, time
started = time.perf_counter()
for _ in range(1000):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        exec({CODE!r})
        os.write(writer, slug({TITLE!r}).encode())
        os._exit(0)
    assert os.read(reader, 100).startswith(b"nine-ways")
    os.close(reader), os.close(writer), os.waitpid(pid, 0)
print(1000 / (time.perf_counter() - started))
"""
SERVER = """
from tests.support.model_server import ModelServer
with ModelServer(lambda asked: '{"answer": "a-b"}') as server:
    print(server.url, flush=True)
    input()
"""


class Titles(Protocol):
    def slug(self, title: str) -> str:
        """The title in lower case, with hyphens between its words."""


class Slug(BaseModel):
    answer: str


def per_second(work, threads, count=1000):
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(lambda _: work(), range(count)))
    return count / (time.perf_counter() - started)


async def async_median_ms(method, repeats=100):
    times = []
    for _ in range(repeats):
        await asyncio.sleep(REFILL)
        started = time.perf_counter()
        await method.answer_async({"title": TITLE})
        times.append((time.perf_counter() - started) * 1000)
    return sorted(times)[repeats // 2]


def bare_sandbox():
    with default_runtime().open({"title": TITLE}) as sandbox:
        return sandbox.run(f"{CODE}\nslug(title)").value


def compiled_calls():
    agent = ProxyAgent(Titles, ScriptedModel([f"```python\n{CODE}\n```"]))
    agent.add_example("a-b", lambda p: p.slug("A b")).add_example("c", lambda p: p.slug("C"))
    with tempfile.TemporaryDirectory() as folder:
        titles = agent.compile("slug", directory=folder).create()
    assert titles.slug(TITLE) == bare_sandbox() == "nine-ways-to-descale-a-kettle"

    ready = median_ms(lambda: titles.slug(TITLE), 200, pause=REFILL)
    floor = median_ms(bare_sandbox, 200, pause=REFILL)
    report("Compiled call, a worker ready", f"{ready:.2f} ms", f"the sandbox alone {floor:.2f} ms")
    report("The same, async", f"{asyncio.run(async_median_ms(agent.method_agents()['slug'])):.2f} ms")
    large = median_ms(lambda: titles.slug(TITLE * 35_000), 10, pause=REFILL)
    report("The same, with a 1 MB argument", f"{large:.1f} ms")
    forks = float(subprocess.check_output([sys.executable, "-S", "-c", BARE_FORKS]))
    for threads in (1, 4):
        ours, alone = (per_second(work, threads) for work in (lambda: titles.slug(TITLE), bare_sandbox))
        peers = {"the sandbox alone": alone} | ({"a bare fork, with no sandbox": forks} if threads == 1 else {})
        compare(f"Compiled calls back to back, {threads} at a time", "calls/s", ours, peers, higher_is_better=True)


@contextmanager
def instant_server():
    with subprocess.Popen([sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"{process.stdout.readline().decode().strip()}/v1"
        finally:
            process.kill()


def asked_calls(url):
    import instructor
    import openai

    titles = ProxyAgent(Titles, get_model("compatible:test", base_url=url)).create()
    peer = instructor.from_openai(openai.OpenAI(base_url=url, api_key="none"), mode=instructor.Mode.JSON)

    def peer_call():
        return peer.create(model="test", response_model=Slug, messages=[{"role": "user", "content": TITLE}]).answer

    assert titles.slug(TITLE) == peer_call() == "a-b"
    ours = median_ms(lambda: titles.slug(TITLE), 500)
    compare("Proxy call to an instant loopback server", "ms", ours, {"instructor": median_ms(peer_call, 500)})


if __name__ == "__main__":
    compiled_calls()
    with instant_server() as address:
        asked_calls(address)
