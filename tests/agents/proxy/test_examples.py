import os
import subprocess
import sys
from pathlib import Path

from tests.support.model_server import ModelServer
from tests.support.proxies import answer

EXAMPLES = Path(__file__).parents[3] / "examples"
MINUTES = """```python
def minutes(text):
    return sum(int(part[:-1]) * {"h": 60, "m": 1}[part[-1]] for part in text.split())
```"""


def printed_by(name, server, folder):
    command = [sys.executable, EXAMPLES / name]
    done = subprocess.run(command, env=os.environ | server.env, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_reviews(tmp_path):
    with ModelServer(answer("mixed"), answer(["lid", "handle"])) as server:
        printed = printed_by("proxy_reviews.py", server, tmp_path)
    assert printed.startswith("mixed\n- lid\n- handle\nMethodMetrics(requests=1, attempts=1, failures=0")


def test_store(tmp_path):
    with ModelServer(answer(None), answer(None), answer(7)) as server:
        assert printed_by("proxy_store.py", server, tmp_path) == "7\n"


def test_compile_asks_only_in_its_first_process(tmp_path):
    with ModelServer(MINUTES) as server:
        assert [printed_by("proxy_compile.py", server, tmp_path) for _ in range(2)] == ["200\n"] * 2
    assert len(server.requests) == 1
