"""Calls with known results."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from codeagent.agents.proxy.interface import Interface
from codeagent.agents.proxy.method import Arguments, Method
from codeagent.agents.proxy.wording import write_call
from codeagent.core.errors import ConfigurationError, ParseError


@dataclass(frozen=True, slots=True)
class Example:
    method: Method
    arguments: Arguments
    result: Any


def record_example(interface: Interface, result: object, call: Callable[[Any], object]) -> Example:
    method, arguments = _recorded(interface, call)
    write_call(method, arguments)  # What cannot be sent is refused now, and not at each later call.
    try:
        result = method.output.validate(list(result) if isinstance(result, Iterator) else result)
    except ParseError as error:
        raise ConfigurationError(f"The result of an example of {method.name} does not fit its type. {error}") from None
    return Example(method, copy.deepcopy(arguments), copy.deepcopy(result))


def _recorded(interface: Interface, call: Callable[[Any], object]) -> tuple[Method, Arguments]:
    calls: list[tuple[Method, Arguments]] = []
    advice = f"An example must call one of {', '.join(interface.methods)} once, as in `lambda p: p.method(argument)`"

    def recording(method: Method) -> Callable[..., None]:
        return lambda _, /, *args, **kwargs: calls.append((method, method.bind(args, kwargs)))

    def refuse(_: object, name: str) -> None:
        raise ConfigurationError(f"{advice}. This one uses {name!r}.")

    if not callable(call):
        raise ConfigurationError(f"{advice}. Give the result first and the call second.")
    recorders = {name: recording(method) for name, method in interface.methods.items()}
    call(type("Recorder", (), {"__getattr__": refuse, **recorders})())
    if len(calls) != 1:
        raise ConfigurationError(f"{advice}. This one makes {len(calls)} calls.")
    return calls[0]
