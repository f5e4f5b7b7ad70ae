"""100,000 inputs through the streaming batch against an instant loopback server: the rate, and the memory."""

import asyncio
import time

import psutil

from benchmarks.measure import report
from benchmarks.model_server import model_server, person
from codeagent import ParsedAgent, get_model

INPUTS = 100_000
BLOCKING_INPUTS = 30_000  # Both forms share one schedule, so the full length is run once.
WARM_AFTER = 10_000


class Meter:
    def __init__(self, inputs):
        self.inputs = inputs
        self.count = 0
        self.megabytes = []
        self.started = time.perf_counter()

    def take(self, response):
        assert response.unwrap().obj == person(self.count)
        self.count += 1
        if self.count % WARM_AFTER == 0:
            self.megabytes.append(psutil.Process().memory_info().rss / 2**20)

    def report(self, method):
        assert self.count == self.inputs
        rate = self.count / (time.perf_counter() - self.started)
        memory = f"{self.megabytes[0]:.1f} MB after {WARM_AFTER:,}, at most {max(self.megabytes):.1f} MB later"
        report(f"{self.inputs:,} typed calls through `{method}`", f"{rate:,.0f} a second; {memory}")


def questions(count):
    return (f"Ada Lovelace is {age}." for age in range(count))


def blocking(agent):
    meter = Meter(BLOCKING_INPUTS)
    for response in agent.iter_many(questions(BLOCKING_INPUTS)):
        meter.take(response)
    meter.report("iter_many")


async def awaiting(agent):
    meter = Meter(INPUTS)
    async for response in agent.iter_many_async(questions(INPUTS)):
        meter.take(response)
    meter.report("iter_many_async")


if __name__ == "__main__":
    with model_server() as url:
        extractor = ParsedAgent(dict[str, int | str | list[str]], model=get_model("compatible:instant", base_url=url))
        blocking(extractor)
        asyncio.run(awaiting(extractor))
