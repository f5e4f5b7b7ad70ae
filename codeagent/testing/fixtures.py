"""A pytest plugin. Name it in your conftest.py: `pytest_plugins = ["codeagent.testing.fixtures"]`."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Callable

import pytest

from codeagent.core.model import Model
from codeagent.testing.recorded import RecordedModel

LONGEST_FILE_NAME = 100


@pytest.fixture
def recorded_model(request: pytest.FixtureRequest) -> Callable[..., RecordedModel]:
    """`recorded_model("openai:NAME")` gives a `RecordedModel` whose file is in `recordings/`, beside the test."""
    folder = request.path.parent / "recordings" / request.path.stem
    name = _file_name(request.node.nodeid.partition("::")[2])
    numbers = itertools.count(1)

    def make(model: Model | str | Callable[[], Model] | None = None) -> RecordedModel:
        return RecordedModel(folder / f"{name}.{next(numbers)}.json", model)

    return make


def _file_name(test: str) -> str:
    """A name that had to be changed gets a digest, so that two tests never share a file."""
    safe = re.sub(r"[^a-z0-9_]+", "-", test.lower())[:LONGEST_FILE_NAME].strip("-")
    return safe if safe == test else f"{safe}-{hashlib.sha256(test.encode()).hexdigest()[:8]}"
