"""Conformance: host calls that the code makes from many threads run at once."""

import asyncio
import threading

import pytest

from codeagent.core.errors import ErrorCode
from codeagent.core.execution import CallOutcome, Execution
from tests.support.runtimes import value_of

POOL = "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(6)\n"
WAYS = {
    "pool": POOL + "result = list(pool.map(meet, range(6)))",
    "threads": """
import threading, time
result = [None] * 6
def work(n):
    time.sleep(n / 50)
    result[n] = meet(n)
threads = [threading.Thread(target=work, args=(n,)) for n in range(1, 6)]
for thread in threads: thread.start()
work(0)
for thread in threads: thread.join()
""",
    "gather": POOL
    + """
import asyncio
async def main():
    asyncio.get_running_loop().set_default_executor(pool)
    return await asyncio.gather(*(asyncio.to_thread(meet, n) for n in range(6)))
result = asyncio.run(main())
""",
}


def meeting(count=6):
    """A function that returns only once `count` calls of it are running."""
    barrier = threading.Barrier(count, timeout=20)

    def meet(n: int) -> int:
        barrier.wait()
        return n * 10

    return meet


@pytest.mark.parametrize("in_loop", [False, True], ids=["run", "run_async"])
@pytest.mark.parametrize("way", WAYS)
def test_calls_from_many_threads_meet(runtime, way, in_loop):
    code = f"{WAYS[way]}\nresult"
    with runtime.open({"meet": meeting()}) as sandbox:
        done = asyncio.run(sandbox.run_async(code)) if in_loop else sandbox.run(code)
    assert (done.error, done.value) == (None, [0, 10, 20, 30, 40, 50])


def test_a_slow_call_holds_up_none_of_many_threads(runtime):
    released = threading.Event()
    code = POOL + "slow = pool.submit(wait)\nfast = [double(n) for n in range(20)]\nrelease()\nslow.result(), sum(fast)"
    symbols = {"wait": lambda: released.wait(20), "release": released.set, "double": lambda n: 2 * n}
    assert value_of(runtime, code, **symbols) == (True, 380)


def test_each_of_many_threads_gets_its_own_failure(runtime):
    code = POOL + "[type(pool.submit(invert, n).exception()).__name__ for n in (1, 0, 'x')]"
    assert value_of(runtime, code, invert=lambda n: 1 / n) == ["NoneType", "ZeroDivisionError", "TypeError"]


def test_without_threads_a_function_runs_in_the_callers_thread(runtime):
    code = "for n in range(500): print(n)\nwhere()"  # So much output starts a thread of the guest's own.
    assert value_of(runtime, code, where=lambda: threading.get_ident()) == threading.get_ident()


def test_stepping_may_answer_many_threads_one_by_one(runtime):
    with runtime.open({"meet": abs}) as sandbox:
        sandbox.start(WAYS["pool"], variable="result")
        while not isinstance(progress := sandbox.advance(), Execution):
            sandbox.answer(CallOutcome(progress.args[0] + 1))
    assert progress.value == [1, 2, 3, 4, 5, 6]


def test_a_sandbox_that_ends_under_many_threads_lets_their_calls_finish(runtime):
    barrier, finished = threading.Barrier(6, timeout=20, action=lambda: sandbox.close()), []
    with runtime.open({"meet": lambda n: finished.append(barrier.wait())}) as sandbox:
        assert sandbox.run(WAYS["pool"]).error.code == ErrorCode.SANDBOX_CRASHED
    assert len(finished) == 6
