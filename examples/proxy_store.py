"""A service that a model simulates. Set CODEAGENT_MODEL, such as to ollama:NAME, and run this file."""

from typing import Protocol

from codeagent import ProxyAgent


class Warehouse(Protocol):
    """A warehouse that starts empty."""

    def receive(self, item: str, count: int) -> None:
        """Add to the stock."""

    def in_stock(self, item: str) -> int:
        """How many there are."""
        ...


warehouse = ProxyAgent(Warehouse, stateful=True).create()
warehouse.receive("kettle", 3)
warehouse.receive("kettle", 4)
print(warehouse.in_stock("kettle"))
