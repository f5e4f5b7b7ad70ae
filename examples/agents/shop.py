"""The types and tools that the agent files beside this one name."""

from typing import Literal, Protocol

from pydantic import BaseModel


class Invoice(BaseModel):
    number: str
    seller: str
    total: float


class Reviews(Protocol):
    def mood(self, review: str) -> Literal["positive", "neutral", "negative"]:
        """How the customer feels about the product."""


def order_status(order: str) -> str:
    """Look up an order by its number, such as A-17."""
    return {"A-17": "shipped", "A-18": "being packed"}.get(order, "unknown")
