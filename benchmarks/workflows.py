"""What a workflow's steps cost, beside LangGraph's.

Both write to a SQLite file in WAL mode with full synchronisation, and flush each step's result before going on from it.
A step in flight at a crash runs again in both: that is `side_effects=False` here, and `durability="sync"` there.
"""

import asyncio
import gc
import operator
import os
import sqlite3
import statistics
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from benchmarks.measure import compare, report
from codeagent import Store
from codeagent.teams import Flow, Parallel, Run, step, workflow

IN_A_ROW = 200
FAN_OUT = 1000
ROUNDS = 7
FULL = 2  # What `PRAGMA synchronous` gives.


def increment(number: int) -> int:
    return number + 1


async def increment_async(number: int) -> int:
    return number + 1


def our_workflows(store, function, *, side_effects):
    add_one = step(function, side_effects=side_effects)

    @workflow(store=store)
    def in_a_row(count: int, run: Run) -> Flow[int]:
        total = 0
        while total < count:
            total = yield from add_one(total)
        return total

    @workflow(store=store)
    def fan_out(count: int, run: Run) -> Flow[int]:
        return sum((yield from Parallel([add_one(0) for _ in range(count)])))

    return in_a_row, fan_out


class State(TypedDict):
    count: int
    total: Annotated[int, operator.add]


def their_graphs(saver, *, is_async):
    def add_one(state):
        return {"total": 1}

    async def add_one_async(state):
        return {"total": 1}

    def again(state):
        return "add" if state["total"] < state["count"] else END

    def spread(state):
        return [Send("add", 0) for _ in range(state["count"])]

    async def again_async(state):
        return again(state)

    node = add_one_async if is_async else add_one
    in_a_row = StateGraph(State).add_node("add", node).add_edge(START, "add")
    in_a_row.add_conditional_edges("add", again_async if is_async else again)
    fan_out = StateGraph(State).add_node("add", node).add_conditional_edges(START, spread)
    return in_a_row.compile(saver), fan_out.compile(saver)


def settings():
    config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 2 * IN_A_ROW}
    return {"config": config, "durability": "sync"}


def measure(title, count, ours, careful, theirs):
    """The three take turns, so that the machine's load and its disk weigh on all alike."""
    times = {work: [] for work in (ours, careful, theirs)}
    for _ in range(1 + ROUNDS):
        for work, taken in times.items():
            gc.collect()  # So that none pays for the garbage of another.
            wall, processor = time.perf_counter(), time.process_time()
            assert work(count) == count
            taken.append((time.perf_counter() - wall, time.process_time() - processor))
    ms = {
        work: [1000 * statistics.median(each) for each in zip(*taken[1:], strict=True)] for work, taken in times.items()
    }
    compare(title, "ms", ms[ours][0], {"LangGraph": ms[theirs][0]})
    compare("The same, in processor time", "ms", ms[ours][1], {"LangGraph": ms[theirs][1]})
    report("The same with side effects, whose start is flushed too", f"{ms[careful][0]:,.0f} ms")


def measure_both(mode, store, function, graphs, answer, invoke):
    workflows = (our_workflows(store, function, side_effects=each) for each in (False, True))
    cases = ((f"{IN_A_ROW} steps in a row", IN_A_ROW), (f"A {FAN_OUT:,}-way fan-out", FAN_OUT))
    for (title, count), ours, careful, graph in zip(cases, *workflows, graphs, strict=True):
        measure(
            f"{title}, {mode}",
            count,
            lambda count, agent=ours: answer(agent, count),
            lambda count, agent=careful: answer(agent, count),
            lambda count, graph=graph: invoke(graph, {"count": count, "total": 0})["total"],
        )


def main():
    os.environ["LANGSMITH_TRACING"] = "false"
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "ours.db")) as store, asyncio.Runner() as loop:
        with closing(sqlite3.connect(Path(folder, "theirs.db"), check_same_thread=False)) as connection:
            measure_both(
                "sync",
                store,
                increment,
                their_graphs(SqliteSaver(connection), is_async=False),
                lambda agent, count: agent.answer(count),
                lambda graph, state: graph.invoke(state, **settings()),
            )
            assert connection.execute("SELECT * FROM pragma_synchronous, pragma_journal_mode").fetchone() == (
                FULL,
                "wal",
            )
        opening = AsyncSqliteSaver.from_conn_string(str(Path(folder, "theirs-async.db")))
        try:
            measure_both(
                "async",
                store,
                increment_async,
                their_graphs(loop.run(opening.__aenter__()), is_async=True),
                lambda agent, count: loop.run(agent.answer_async(count)),
                lambda graph, state: loop.run(graph.ainvoke(state, **settings())),
            )
        finally:
            loop.run(opening.__aexit__(None, None, None))


if __name__ == "__main__":
    main()
