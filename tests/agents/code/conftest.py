import pandas as pd
import pytest


@pytest.fixture
def df():
    return pd.DataFrame({"city": ["Oslo", "Lima", "Oslo"], "fare": [1.0, 2.0, 6.0]})
