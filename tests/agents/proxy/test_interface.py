from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Generic, Literal, Protocol, TypeVar, overload, runtime_checkable

import pytest
from pydantic import BaseModel

from codeagent import ConfigurationError, ProxyAgent
from codeagent.agents.proxy.interface import is_stub
from tests.support.proxies import answers, sent

K = TypeVar("K")
T = TypeVar("T")


class Page(BaseModel, Generic[T]):
    items: list[T]


class Source(Protocol[K, T]):
    """Holds things."""

    def get(self, key: K) -> T | None:
        """The thing with this key."""

    def pages(self) -> list[Page[T]]: ...


class ByName(Source[str, T], Protocol[T]):
    def list(self) -> list[T]: ...


class Dates(ByName[date], Protocol): ...


@pytest.mark.parametrize("protocol", [Dates, ByName[date]])
def test_type_variables_are_filled_through_inheritance(protocol):
    day = date(2024, 2, 29)
    model = answers(str(day), [{"items": [str(day)]}], [str(day)])
    proxy = ProxyAgent(protocol, model).create()
    assert (proxy.get("leap"), proxy.pages()[0].items, proxy.list()) == (day, [day], [day])
    assert "Holds things." in model.requests[0].messages[0].text
    with pytest.raises(TypeError):
        proxy.get(1)


def test_postponed_annotations_find_nested_types():
    class Book(Protocol):
        Side = Literal["left", "right"]

        class Page(BaseModel):
            number: int

        @dataclass
        class Note:
            text: str

        def find(self, note: Note, side: Side) -> Page: ...

    assert ProxyAgent(Book, answers({"number": 4})).create().find(Book.Note("x"), "left") == Book.Page(number=4)


def test_a_postponed_annotation_cannot_name_a_local_type():
    Side = Literal["left", "right"]

    class Book(Protocol):
        def side(self) -> Side: ...

    with pytest.raises(ConfigurationError, match=r"Book.side .* 'Side' is not defined.* top of the module"):
        ProxyAgent(Book, answers())


@pytest.mark.parametrize(
    "returns", [int | None, Any, object, Literal["a", None], Annotated[Page[int] | None, "A page"]]
)
def test_an_empty_method_of_a_class_that_may_return_none_must_be_marked(returns):
    def empty(self):
        return None

    def marked(self):
        raise NotImplementedError

    empty.__annotations__ = marked.__annotations__ = {"return": returns}
    with pytest.raises(ConfigurationError, match=r"Cache.find .* `raise NotImplementedError`") as caught:
        ProxyAgent(type("Cache", (), {"find": empty}), answers())
    assert "`return None` counts as no body" in caught.value.__notes__[0]
    assert list(ProxyAgent(type("Cache", (), {"find": marked}), answers()).metrics) == ["find"]


def test_return_none_in_a_protocol_is_an_empty_body():
    class Finder(Protocol):
        def find(self) -> int | None:
            return None

    assert ProxyAgent(Finder, answers(3)).create().find() == 3


def test_a_class_keeps_its_real_methods_and_its_constructor():
    class Base(ABC):
        @abstractmethod
        def _count(self, text: str) -> int:
            """Count the verbs."""

    class Counter(Base):
        bonus: int

        def __init__(self, bonus):
            self.bonus = bonus

        def _count(self, text: str) -> int:
            raise NotImplementedError(f"{self} cannot")

        def score(self, text):
            return self._count(text) + self.bonus

        def cached(self, text: str) -> int | None:
            result = None
            return result  # noqa: RET504

    model = answers(2)
    counter = ProxyAgent(Counter, model).create(bonus=10)
    assert (counter.score("Go, run"), counter.cached("Go"), isinstance(counter, Counter)) == (12, None, True)
    assert "Count the verbs." in model.requests[0].messages[0].text
    assert ProxyAgent(Base, answers(1)).create()._count("Go") == 1


def test_repr_equality_and_hash_never_reach_the_model():
    @runtime_checkable
    class Greeter(Protocol):
        def __call__(self, name: str) -> str: ...
        def __repr__(self) -> str: ...
        def __eq__(self, other: object) -> bool: ...

    model = answers("Hello")
    agent = ProxyAgent(Greeter, model)
    one, other = agent.create(), agent.create()
    assert "GreeterProxy" in repr(one) and str(one) == repr(one)
    assert one == one and one != other and len({one, other, one}) == 2 and isinstance(one, Greeter)
    assert not model.requests
    assert one("Ada") == "Hello" and sent(model) == {"name": "Ada"}


class Unfit(Protocol):
    attribute: str

    def fine(self) -> int: ...
    def unannotated(self): ...
    def nothing(self) -> None: ...
    def unknown(self) -> Missing: ...  # noqa: F821
    def not_data(self) -> Callable[[], int]: ...
    def takes_function(self, callback: Callable[[], int]) -> int: ...
    def open_variable(self, items: list[T]) -> T: ...
    def open_model(self) -> Page[T]: ...
    def no_self(text: str) -> int: ...
    def __getattr__(self, name: str) -> int: ...
    @property
    def a_property(self) -> int: ...
    @staticmethod
    def a_static() -> int: ...
    @classmethod
    def of_the_class(cls) -> int: ...
    @functools.wraps(fine)
    def decorated(self) -> int:
        return 1

    @overload
    def overloaded(self, x: int) -> int: ...
    @overload
    def overloaded(self, x: str) -> str: ...


def test_every_member_that_cannot_be_implemented_is_named_at_construction():
    with pytest.raises(ConfigurationError) as caught:
        ProxyAgent(Unfit, answers())
    named = {line.split()[0].removeprefix("Unfit.") for line in caught.value.message.splitlines()}
    declared = {name for name in vars(Unfit) if not name.startswith("_")} | {"attribute", "__getattr__"}
    assert named == declared - {"fine"}
    assert "stateful=True" in caught.value.message


@pytest.mark.parametrize(("target", "complaint"), [(Source, "type arguments"), (date, "no method"), (len, "a class")])
def test_what_is_no_interface_is_refused(target, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        ProxyAgent(target, answers())


STUBS = ["...", "pass", "'Doc.'", "'Doc.'\n ...", "return ...", "raise NotImplementedError", "yield", "return\n yield"]
BODIES = ["return 0", "return x", "return []", "return 'Doc.'", "raise ValueError", "yield 1", "x.y = None"]


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.parametrize("body", STUBS + BODIES)
def test_stubs_are_told_from_bodies_without_source(keyword, body):
    scope = {}
    exec(f"{keyword} method(self, x):\n {body}", scope)
    assert is_stub(scope["method"]) is (body in STUBS)
