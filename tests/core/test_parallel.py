"""`Parallel` and its limit."""

import threading

import pytest

from codeagent import BaseAgent, ConfigurationError
from codeagent.core.effects import Compute, Parallel


class Together(BaseAgent):
    def __init__(self, branch, count, limit):
        super().__init__()
        self.branch, self.count, self.limit = branch, count, limit

    def flow(self, input, messages, run):
        return (yield from Parallel([self.branch(number) for number in range(self.count)], limit=self.limit))


@pytest.mark.parametrize("limit", [1, 3, 40])
def test_exactly_so_many_run_at_once(driver, limit):
    meeting, running, seen = threading.Barrier(limit, timeout=20), set(), []

    def branch(number):
        running.add(number)
        yield from Compute(meeting.wait)
        seen.append(len(running))
        yield from Compute(meeting.wait)
        running.remove(number)
        return number

    assert driver.run(Together(branch, 2 * limit, limit), "go").unwrap() == list(range(2 * limit))
    assert set(seen) == {limit}


def test_branches_start_in_order_and_a_failure_does_not_stop_those_that_wait(driver):
    started = []

    def branch(number):
        yield from Compute(lambda: started.append(number))
        raise ConfigurationError(f"branch {number}")

    assert driver.run(Together(branch, 5, 1), "go").error.message == "branch 0"
    assert started == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("limit", [0, -1, 2.0, "8", True])
def test_a_limit_is_a_count(limit):
    with pytest.raises(ConfigurationError, match="whole number"):
        Parallel([], limit=limit)
