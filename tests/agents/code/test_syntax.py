import gc
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

from codeagent.agents.code.syntax import parse


def test_threads_parse_at_once_while_the_collector_switches_between_them():
    def switch(*_):
        time.sleep(0)

    def statements(depth):
        return len(parse(f"x = {'[' * depth}{']' * depth}\n" * 200).body)

    filters = list(warnings.filters)
    gc.callbacks.append(switch)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(statements, range(1, 25))) == [200] * 24
    finally:
        gc.callbacks.remove(switch)
    assert warnings.filters == filters
