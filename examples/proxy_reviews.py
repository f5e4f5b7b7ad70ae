"""A Protocol that a model implements. Set CODEAGENT_MODEL, such as to ollama:NAME, and run this file."""

from collections.abc import Iterator
from typing import Literal, Protocol

from codeagent import ProxyAgent


class Reviews(Protocol):
    """Reads reviews of kitchen appliances."""

    def mood(self, review: str) -> Literal["positive", "negative", "mixed"]:
        """How the writer feels about the product."""
        ...

    def faults(self, review: str) -> Iterator[str]:
        """Each fault that the writer names, in a few words."""
        ...


agent = ProxyAgent(Reviews).add_example("negative", lambda p: p.mood("It broke in a week."))
reviews = agent.create()

review = "It boils fast, but the lid sticks and the handle gets hot."
print(reviews.mood(review))
for fault in reviews.faults(review):
    print("-", fault)
print(agent.metrics["mood"])
