"""Which examples the model may see, and whether its code gives what they say."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from codeagent.agents.code.result import CodeResult
from codeagent.agents.proxy.examples import Example
from codeagent.agents.proxy.method import Method
from codeagent.agents.proxy.saved import digest
from codeagent.core.errors import ConfigurationError
from codeagent.core.text import clip

MOST_SHOWN = 10


def distinct(method: Method, examples: Sequence[Example]) -> list[Example]:
    """Without repeats, since a copy of a shown example holds nothing back. Refuses a set that proves nothing."""
    refusal = f"{method.name} cannot be compiled:"
    kept: dict[str, Example] = {}
    for example in examples:
        first = kept.setdefault(digest(example.arguments), example)
        if not is_same(first.result, example.result):
            raise ConfigurationError(f"{refusal} its examples give two results for {as_call(example)}.")
    unique = list(kept.values())
    if len(unique) < 2:
        raise ConfigurationError(
            f"{refusal} it needs at least two different examples, one to show and one to hold back, and has "
            f"{len(unique)}. Use add_example."
        )
    if _all_alike(unique):
        raise ConfigurationError(f"{refusal} all its examples have one result, so a constant would pass. Add another.")
    return unique


def split(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Those to show, and those to hold back: half or more, and with differing results, lest a default pass them."""
    alternate = range(0, min(len(examples) - 1, 2 * MOST_SHOWN), 2)
    shown = [examples[number] for number in alternate]
    held = [each for number, each in enumerate(examples) if number not in alternate]
    if len(held) > 1 and _all_alike(held):
        other = next(number for number, each in enumerate(shown) if not is_same(each.result, held[0].result))
        shown[other], held[0] = held[0], shown[other]
    return shown, held


def fault(example: Example, outcome: CodeResult[Any]) -> str | None:
    if error := outcome.error:
        return f"{as_call(example)} failed:\n{clip(error.traceback.rstrip() or error.message, 1500)}"
    if not is_same(outcome.value, example.result):
        return f"{as_call(example)} gave {clip(repr(outcome.value), 500)}, not {clip(repr(example.result), 500)}."
    return None


def as_call(example: Example) -> str:
    arguments = ", ".join(f"{name}={clip(repr(value), 200)}" for name, value in example.arguments.items())
    return f"{example.method.name}({arguments})"


def is_same(one: Any, other: Any) -> bool:
    """Equal, but for the rounding of floats."""
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-9) or (math.isnan(one) and math.isnan(other))
    if isinstance(one, BaseModel) or dataclasses.is_dataclass(one):
        return type(one) is type(other) and is_same(_fields(one), _fields(other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, BaseModel):
        return dict(record)
    return {each.name: getattr(record, each.name) for each in dataclasses.fields(record) if each.compare}


def _all_alike(examples: Sequence[Example]) -> bool:
    return all(is_same(each.result, examples[0].result) for each in examples)
