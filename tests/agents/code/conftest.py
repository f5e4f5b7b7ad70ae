import pandas as pd
import pytest

from codeagent.core.errors import ForkUnsafe
from codeagent.sandbox import Sandbox


@pytest.fixture
def df():
    return pd.DataFrame({"city": ["Oslo", "Lima", "Oslo"], "fare": [1.0, 2.0, 6.0]})


@pytest.fixture
def no_forks(monkeypatch):
    """As where a library's threads make forking unsafe, so that code has to be run again."""

    def refuse(*_, **__):
        raise ForkUnsafe("It has threads.")

    monkeypatch.setattr(Sandbox, "fork", refuse)
