"""Conformance: a host function's iterator is read only as far as the code asks."""

import asyncio
import itertools
import sqlite3
import threading
import tracemalloc
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

import pytest

from codeagent import ToolError, tool
from codeagent.sandbox import LandlockRuntime
from tests.support.runtimes import value_of, wait_until


@dataclass
class Order:
    id: int
    card: str = field(default="hunter2", repr=False)


class Api:
    """Endless pages of three orders."""

    def __init__(self):
        self.pages = self.closed = 0

    def orders(self) -> Iterator[Order]:
        ids = itertools.count()
        try:
            while True:
                self.pages += 1
                yield from map(Order, itertools.islice(ids, 3))
        finally:
            self.closed += 1

    async def orders_async(self) -> AsyncIterator[Order]:
        orders = self.orders()
        try:
            for order in orders:
                await asyncio.sleep(0)
                yield order
        finally:
            await asyncio.sleep(0)
            orders.close()


@pytest.fixture(params=["orders", "orders_async"])
def orders(request):
    return getattr(Api(), request.param)


@pytest.fixture(params=["run", "run_async"])
def run_all(request, runtime):
    """Runs pieces of code in one sandbox, and closes it."""

    def blocking(*pieces, **symbols):
        with runtime.open(symbols) as sandbox:
            return [sandbox.run(code) for code in pieces]

    async def on_a_loop(*pieces, **symbols):
        async with runtime.open(symbols) as sandbox:
            return [await sandbox.run_async(code) for code in pieces]

    return blocking if request.param == "run" else lambda *args, **symbols: asyncio.run(on_a_loop(*args, **symbols))


def test_an_endless_iterator_costs_only_the_pages_that_are_read(run_all, orders):
    api = orders.__self__
    steps = "it = orders()\npages()", "[next(it).id for _ in range(3)], pages()", "repr(next(it)), pages()"
    done = run_all(*steps, orders=orders, pages=lambda: api.pages)
    assert [each.value for each in done] == [0, ([0, 1, 2], 1), ("Order(id=3)", 2)]
    assert api.closed == 1


def test_any_iterator_or_pager_ends_where_it_does(run_all):
    class Pager:
        def __iter__(self):
            return iter([None, b"", (1,)])

    def rows():
        connection = sqlite3.connect(":memory:")  # It works only in the thread that made it.
        yield from connection.execute("values (1), (2)")
        connection.close()

    code = "it = rows()\nlist(it), list(it), list(pager()), list(nothing())"
    [done] = run_all(code, rows=rows, pager=lambda: Pager(), nothing=lambda: iter(()))
    assert done.value == ([(1,), (2,)], [], [None, b"", (1,)], [])


@pytest.mark.parametrize(
    ("second", "kind", "message"),
    [
        (KeyError("hunter2"), "KeyError", "items failed on the host"),
        (ToolError("Page 2 is gone."), "ToolError", "Page 2 is gone."),
        (object(), "TypeError", "An item of items cannot enter the sandbox"),
    ],
)
def test_a_failure_reaches_the_code_each_time_and_never_reads_as_the_end(run_all, second, kind, message):
    def items():
        yield 1
        if isinstance(second, Exception):
            raise second
        yield second

    first, *failed = run_all("it = items()\nnext(it)", "list(it)", "list(it)", items=items)
    assert first.value == 1
    assert [(each.error.type, message in each.error.message) for each in failed] == [(kind, True)] * 2


def test_a_tools_timeout_covers_each_item(run_all):
    release, closed = threading.Event(), []

    @tool(timeout=0.5)
    def slow():
        try:
            yield release.wait(30)
        finally:
            closed.append(True)

    assert run_all("list(slow())", slow=slow)[0].error.type == "TimeoutError"
    release.set()
    wait_until(lambda: closed)


def test_a_generator_that_its_loop_closed_does_not_read_as_ended(runtime):
    with runtime.open({"orders": Api().orders_async}) as sandbox:
        assert asyncio.run(sandbox.run_async("it = orders()\nnext(it).id")).value == 0
        assert "Call orders again" in asyncio.run(sandbox.run_async("list(it)")).error.message


def test_the_host_keeps_no_item_that_the_code_is_past(runtime):
    tracemalloc.start()
    try:
        assert value_of(runtime, "sum(map(len, big()))", big=lambda: ("x" * 10**5 for _ in range(300))) == 3 * 10**7
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_fork_goes_on_from_the_same_item_and_the_last_to_close_ends_the_iterator(orders):
    with LandlockRuntime() as runtime, runtime.open({"orders": orders}) as sandbox:
        sandbox.run("it = orders(); next(it)")
        fork, code = sandbox.fork(), "[next(it).id for _ in range(4)]"
        assert sandbox.run(code).value == [1, 2, 3, 4] and sandbox.fingerprint() != fork.fingerprint()
        assert fork.run(code).value == [1, 2, 3, 4] and sandbox.fingerprint() == fork.fingerprint()
        sandbox.close()
        assert (fork.run(code).value, orders.__self__.closed) == ([5, 6, 7, 8], 0)
    assert orders.__self__.closed == 1


def test_many_threads_read_iterators_at_once_and_share_one(run_all):
    barrier = threading.Barrier(3, timeout=20)

    def pages(n):
        barrier.wait()
        yield from range(n)

    code = """
from concurrent.futures import ThreadPoolExecutor
pool, shared = ThreadPoolExecutor(3), count()
list(pool.map(lambda n: list(pages(n)), [1, 2, 3])), sorted(sum(pool.map(list, [shared] * 3), []))
"""
    [done] = run_all(code, pages=pages, count=lambda: iter(range(50)))
    assert done.value == ([[0], [0, 1], [0, 1, 2]], list(range(50)))
