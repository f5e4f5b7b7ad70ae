"""A method that a model writes once. Set CODEAGENT_MODEL and run this file; a second run loads it from compiled/."""

from typing import Protocol

from codeagent import ProxyAgent


class Durations(Protocol):
    def minutes(self, text: str) -> int:
        """The minutes in a duration of hours and minutes, either of which may be left out."""
        ...


agent = ProxyAgent(Durations)
agent.add_example(90, lambda p: p.minutes("1h 30m"))
agent.add_example(45, lambda p: p.minutes("45m"))
agent.add_example(120, lambda p: p.minutes("2h"))
agent.add_example(605, lambda p: p.minutes("10h 5m"))

durations = agent.compile("minutes", directory="compiled").create()
print(durations.minutes("3h 20m"))
