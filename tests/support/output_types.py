"""Output types for the tests of parsing."""

from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from typing import Literal

from pydantic import BaseModel, Field
from typing_extensions import TypedDict


class Size(Enum):
    SMALL = "small"
    EXTRA_LARGE = "extra_large"


class Book(BaseModel):
    title: str
    pages: int = Field(ge=1)


class Shelf(BaseModel):
    label: str
    books: list[Book]
    first_owner: str | None = None


class Query(BaseModel):
    text: str = ""
    page_size: int = 20
    tags: list[str] = []
    until: date | None = None


class Payment(BaseModel):
    amount: Decimal
    at: datetime | None = None


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str
    bark_volume: int


class Say(BaseModel):
    kind: Literal["say"]
    answer: str


class Wait(BaseModel):
    kind: Literal["wait"]
    for_seconds: int


@dataclass
class Point:
    x: float
    y: float


class Pair(TypedDict):
    left: str
    right: int
