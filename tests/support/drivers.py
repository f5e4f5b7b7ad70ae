"""The four ways of running an agent, behind one interface."""

import asyncio
from dataclasses import dataclass

try:  # uvicorn runs a service on this loop wherever it is installed.
    from uvloop import run as run_on_uvloop
except ImportError:
    run_on_uvloop = asyncio.run


@dataclass(frozen=True)
class Driver:
    is_async: bool
    streams: bool

    def events(self, agent, input, **options):
        if not self.is_async:
            return list(agent.stream(input, **options))

        async def collect():
            return [event async for event in agent.stream_async(input, **options)]

        return run_on_uvloop(collect()) if self.streams else asyncio.run(collect())

    def run(self, agent, input, **options):
        if self.streams:
            return self.events(agent, input, **options)[-1].response
        return self.call(agent, "run", input, **options)

    def answer(self, agent, input, **options):
        return self.run(agent, input, **options).unwrap()

    def call(self, target, method, *args, **options):
        """Call a method, or its `_async` twin."""
        if self.is_async:
            return asyncio.run(getattr(target, f"{method}_async")(*args, **options))
        return getattr(target, method)(*args, **options)


DRIVERS = {
    "sync": Driver(False, False),
    "async": Driver(True, False),
    "stream": Driver(False, True),
    "stream_async": Driver(True, True),
}
