"""The outside test cases, which live beside the checkout and are never copied into it."""

import json
from pathlib import Path

import pytest

CASES = Path(__file__).resolve().parents[3] / "shared" / "cases"

needs_cases = pytest.mark.skipif(not CASES.is_dir(), reason="the outside cases are not beside the checkout")


def read_cases(name):
    """The rows of a JSON Lines file of cases; none when the folder is absent."""
    path = CASES / name
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
