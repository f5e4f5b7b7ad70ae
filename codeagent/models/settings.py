"""The options of `get_model`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from codeagent.core.errors import ConfigurationError
from codeagent.core.model import ModelRequest

# For each numeric option: its types, its range, and those in words.
_NUMBERS: dict[str, tuple[Any, float, float, str]] = {
    "timeout": (int | float, 0.001, math.inf, "a positive number of seconds"),
    "temperature": (int | float, 0, math.inf, "a number, 0 or more"),
    "top_p": (int | float, 0, 1, "a number from 0 to 1"),
    "max_tokens": (int, 1, math.inf, "a positive whole number"),
    "context_window": (int, 1, math.inf, "a positive whole number"),
    "seed": (int, -math.inf, math.inf, "a whole number"),
}
_OTHERS: dict[str, tuple[Any, str]] = {
    "base_url": (str, "a string"),
    "api_key": (str, "a string"),
    "reasoning_effort": (str, "a string"),
    "stop": (Sequence, "a string or a list of strings"),
    "headers": (Mapping, "a dict"),
    "extra_body": (Mapping, "a dict"),
}


@dataclass(frozen=True, slots=True)
class Settings:
    """None leaves the choice to the provider. `timeout` is for a whole reply, or for each silence in a stream."""

    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 600.0
    temperature: float | None = None
    max_tokens: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] | None = None
    reasoning_effort: str | None = None
    context_window: int | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, (kind, lowest, highest, wanted) in _NUMBERS.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, kind) and lowest <= value <= highest):
                raise ConfigurationError(f"The model option {name} must be {wanted}, not {value!r}.")
        for name, (kind, wanted) in _OTHERS.items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, kind):  # The value may be a secret, so it is not shown.
                raise ConfigurationError(f"The model option {name} must be {wanted}, not {type(value).__name__}.")
        if self.stop is not None:
            object.__setattr__(self, "stop", [self.stop] if isinstance(self.stop, str) else list(self.stop))

    def temperature_for(self, request: ModelRequest) -> float | None:
        return self.temperature if request.temperature is None else request.temperature
