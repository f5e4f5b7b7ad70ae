"""Test cases: model-written programs, and outside data, which lives beside the checkout and is never copied into it."""

import json
from pathlib import Path

import pytest

CASES = Path(__file__).resolve().parents[3] / "shared" / "cases"
PROGRAMS = Path(__file__).resolve().parents[1] / "sandbox" / "fixtures" / "programs.jsonl"

needs_cases = pytest.mark.skipif(not CASES.is_dir(), reason="the outside cases are not beside the checkout")


def read_cases(name):
    """The rows of a JSON Lines file of cases; none when the folder is absent."""
    path = CASES / name
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def ordinary_programs():
    """Each has an `id`, its `code`, the libraries that it `needs`, and the value to `expect` of its last line."""
    return [json.loads(line) for line in PROGRAMS.read_bytes().splitlines()]
