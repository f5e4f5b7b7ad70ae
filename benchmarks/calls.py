"""Typed calls to a loopback server: one at a time, 200 in flight, from process start, and while the server fails."""

import asyncio
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from benchmarks.measure import compare, median_ms, report
from benchmarks.model_server import model_server, person
from codeagent import ParsedAgent, get_model

# Each contender is source text, so that the same program is timed in this process and in a new one.
PERSON = """
from pydantic import BaseModel

class Person(BaseModel):
    name: str
    age: int
    skills: list[str]
"""
CONTENDERS = {
    "codeagent": """
from codeagent import ParsedAgent, get_model

agent = ParsedAgent(Person, model=get_model(f"compatible:{MODEL}", base_url=URL))

def ask(text):
    return agent.answer(text).obj

async def ask_async(text):
    return (await agent.answer_async(text)).obj
""",
    "instructor": """
import instructor

client = instructor.from_provider(f"openai/{MODEL}", base_url=URL, api_key="none", async_client=ASYNC)

def ask(text):
    return client.create(response_model=Person, messages=[{"role": "user", "content": text}])

ask_async = ask
""",
    "pydantic-ai": """
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

agent = Agent(OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=URL, api_key="none")), output_type=Person)

def ask(text):
    return agent.run_sync(text).output

async def ask_async(text):
    return (await agent.run(text)).output
""",
}
IN_FLIGHT = 200
ROUNDS = 5


def question(age, padding=0):
    return f"Ada Lovelace, who likes mathematics and poetry, is {age}." + " More of her life." * padding


def source(name, url, model, is_async=False):
    return f"URL, MODEL, ASYNC = {url!r}, {model!r}, {is_async}\n{PERSON}{CONTENDERS[name]}"


@cache
def load(name, url, model, is_async=False):
    program = {"__name__": __name__}
    exec(source(name, url, model, is_async), program)
    return program["ask_async" if is_async else "ask"]


def in_turns(work, unit, measure, rounds=ROUNDS, **how):
    """The contenders take turns, so that a change in the machine's speed falls on all of them."""
    turns = [{name: measure(name) for name in CONTENDERS} for _ in range(rounds)]
    figures = {name: statistics.median(turn[name] for turn in turns) for name in CONTENDERS}
    compare(work, unit, figures.pop("codeagent"), figures, **how)


def one_at_a_time(url):
    asks = {name: load(name, url, "instant") for name in CONTENDERS}
    assert all(ask(question(36)).model_dump() == person(36) for ask in asks.values())
    for size, text in (("", question(36)), (", 100 kB of input", question(36, padding=5500))):
        in_turns(f"One typed call{size}", "ms", lambda name, text=text: median_ms(lambda: asks[name](text), 60))


def one_at_a_time_async(url, runner):
    asks = {name: load(name, url, "instant", is_async=True) for name in CONTENDERS}

    async def median(ask):
        times = []
        for _ in range(60):
            started = time.perf_counter()
            await ask(question(36))
            times.append((time.perf_counter() - started) * 1000)
        return statistics.median(times)

    in_turns("One typed call, async", "ms", lambda name: runner.run(median(asks[name])))


def many_in_flight(url, runner, model, label):
    async def rate(name):
        ask = load(name, url, model, is_async=True)
        await asyncio.gather(*(ask(question(age)) for age in range(IN_FLIGHT)))  # Opens the connections.
        started = time.perf_counter()

        async def keep_asking(age):
            calls = 0
            while time.perf_counter() - started < 2:
                assert (await ask(question(age))).age == age
                calls += 1
            return calls

        return sum(await asyncio.gather(*map(keep_asking, range(IN_FLIGHT)))) / (time.perf_counter() - started)

    work = f"Typed calls, {IN_FLIGHT} in flight, {label}"
    in_turns(work, "a second", lambda name: runner.run(rate(name)), rounds=1, higher_is_better=True)


def from_process_start(url):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def start(name):
        program = f"{source(name, url, 'instant')}\nassert ask({question(36)!r}).age == 36"
        return median_ms(lambda: subprocess.run([sys.executable, "-c", program], env=env, check=True), 1, warmups=0)

    in_turns("Process start to first typed answer", "ms", start, rounds=3)


def while_failing(url, calls=10_000):
    """A quarter of the calls each: blocking and async, whole and streamed."""
    from pydantic import create_model

    model = get_model("compatible:failing", base_url=url, timeout=1, backoff=0.02)
    agent = ParsedAgent(create_model("Person", name=str, age=int, skills=list[str]), model=model)

    def outcome(age, response):
        if not response.success:
            return "typed error"
        return "right" if response.unwrap().obj.model_dump() == person(age) else "wrong"

    def blocking(age):
        text = question(age)
        return outcome(age, list(agent.stream(text))[-1].response if age % 2 else agent.run(text))

    async def awaiting(age, slots):
        async with slots:
            if age % 2:
                return outcome(age, [event async for event in agent.stream_async(question(age))][-1].response)
            return outcome(age, await agent.run_async(question(age)))

    async def all_awaiting(ages):
        slots = asyncio.Semaphore(50)
        return await asyncio.gather(*(awaiting(age, slots) for age in ages))

    started = time.perf_counter()
    with ThreadPoolExecutor(50) as threads:
        pending = threads.map(blocking, range(calls // 2), timeout=120)
        outcomes = Counter(asyncio.run(asyncio.wait_for(all_awaiting(range(calls // 2, calls)), 120)))
        outcomes.update(pending)
    figure = f"{outcomes['right']:,} right, {outcomes['typed error']} typed errors, {outcomes['wrong']} wrong"
    report(f"{calls:,} typed calls, one request in five failing", f"{figure}, in {time.perf_counter() - started:.0f} s")
    assert not outcomes["wrong"]


if __name__ == "__main__":
    with model_server() as server_url:
        one_at_a_time(server_url)
        with asyncio.Runner() as loop:
            one_at_a_time_async(server_url, loop)
            many_in_flight(server_url, loop, "slow", "200 ms model (which allows 1,000)")
            many_in_flight(server_url, loop, "instant", "instant model")
        from_process_start(server_url)
        while_failing(server_url)
