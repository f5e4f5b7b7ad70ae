import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
from distributed import Client, LocalCluster

from codeagent import ChatAgent, ErrorCode
from codeagent.store import Store
from codeagent.teams import Plan, Task
from codeagent.testing import ScriptedModel
from tests.support.batch_work import chat_agent, code_agent
from tests.support.workflows import located, shouter

AGENTS = pytest.mark.parametrize("make", [chat_agent, code_agent])


def answers(agent, responses):
    """The texts, and the processes that gave them."""
    texts, pids = zip(*(agent.plain_value(response.unwrap()).split() for response in responses), strict=True)
    return list(texts), set(map(int, pids))


def new_pool(workers):
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def pool():
    with new_pool(2) as pool:
        yield pool


@pytest.fixture(scope="module")
def dask():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, silence_logs=50, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client.get_executor()


@AGENTS
def test_a_process_pool(driver, pool, make, tmp_path):
    agent, inputs = make(), list("abcaab")
    texts, pids = answers(agent, driver.call(agent, "run_many", inputs, executor=pool, context=tmp_path))
    assert texts == inputs and os.getpid() not in pids


def test_a_worker_keeps_one_copy_of_the_agent():
    with new_pool(1) as pool:
        responses = ChatAgent(ScriptedModel(["1", "2", "3"])).run_many(list("abc"), executor=pool, concurrency=1)
    assert [response.content for response in responses] == ["1", "2", "3"]


def test_an_input_that_cannot_be_sent_or_used_fails_alone(pool, tmp_path):
    unsent, unusable, good = chat_agent().run_many([lambda: 1, 3, "a"], executor=pool, context=tmp_path)
    assert (unsent.error.code, unusable.error.code) == (ErrorCode.UNEXPECTED_ERROR, ErrorCode.INVALID_INPUT)
    assert "<lambda>" in unsent.error.message and good.success


def test_a_broken_pool_fails_the_rest_and_keeps_what_is_done(tmp_path):
    with new_pool(1) as pool:
        done, *rest = chat_agent().run_many(["a", "die", "b"], executor=pool, concurrency=1, context=tmp_path)
    assert done.success and [each.error.message.split(":")[0] for each in rest] == ["BrokenProcessPool"] * 2


@pytest.mark.parametrize("executor", ["pool", "dask"])
def test_workflows_and_plans(executor, request, tmp_path):
    plan = Plan([Task("a", located), Task("b", shouter, after=["a"])], store=tmp_path / "store.db")
    for agent, answer_in in ((located, lambda result: result), (plan, lambda results: results["a"])):
        responses = agent.run_many(["x", "y"], executor=request.getfixturevalue(executor))
        texts, pids = zip(*(answer_in(each.unwrap()) for each in responses), strict=True)
        assert texts == ("X", "Y") and os.getpid() not in pids
    assert [run.status for run in plan.store.runs()] == ["succeeded"] * 2


@AGENTS
def test_a_dask_cluster_loses_nothing_when_a_worker_is_killed(dask, make, tmp_path):
    agent, inputs = make(), [*"abababab", "die", *"cdefghij"]
    responses = agent.run_many(inputs, executor=dask, context=tmp_path)
    texts, pids = answers(agent, responses)
    assert texts == inputs and os.getpid() not in pids
    assert int((tmp_path / "died").read_text()) not in answers(agent, responses[8:9])[1]
    assert len({response.run_id for response in responses}) == len(inputs)


def test_with_a_store_a_killed_workers_tool_call_is_reported_and_not_repeated(dask, tmp_path):
    agent = chat_agent(store=Store(f"sqlite:///{tmp_path}/runs.db", lease_seconds=1))
    before, killed, after = agent.run_many(["a", "die", "b"], executor=dask, concurrency=1, context=tmp_path, batch="x")
    assert killed.error.code == ErrorCode.TOOL_OUTCOME_UNKNOWN
    here = agent.run_many(["a", "b"], context=tmp_path, batch="x")  # Run again, they would name this process.
    assert [response.unwrap() for response in here] == [before.content, after.content]
