"""Options that several commands share, stated once as a dataclass. Typer itself knows only flat signatures."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from inspect import Parameter, Signature, signature
from typing import Any


class OptionGroup:
    """Each field of a dataclass derived from this is an option, annotated as a command's parameter would be."""


def with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as Typer needs it: with the fields of each `OptionGroup` in the place of that parameter."""
    flat: list[Parameter] = []
    groups: dict[str, Callable[..., OptionGroup]] = {}
    for parameter in _parameters(command):
        if parameter.annotation in OptionGroup.__subclasses__():
            groups[parameter.name] = parameter.annotation
            flat += _parameters(parameter.annotation)
        else:
            flat.append(parameter)

    @wraps(command)
    def gathering(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in _parameters(group)})
        command(**given)

    gathering.__dict__["__signature__"] = Signature(flat)
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gathering


@cache
def _parameters(owner: Callable[..., object]) -> list[Parameter]:
    declared = signature(owner, eval_str=True).parameters.values()
    return [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in declared]
