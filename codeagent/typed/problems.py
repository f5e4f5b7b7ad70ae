"""What is wrong with a value, in words that a developer and a model can both act on."""

import reprlib
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from pydantic_core import ValidationError

from codeagent.core.errors import ParseError
from codeagent.core.text import clip, printable

Path = tuple[str | int, ...]

_MAX_PROBLEMS = 12
_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxother, _SHORT.maxlevel = 60, 60, 2


class Problem(NamedTuple):
    path: Path
    message: str
    got: object = ...

    def __str__(self) -> str:
        got = "" if self.got is ... else f" (got {brief(self.got)})"
        return located(self.path, clip(self.message, 400) + got)


def problems_in(error: ValidationError, *, with_input: bool = False) -> list[Problem]:
    """pydantic's errors. The refused values, which may be secrets, are left out unless `with_input` is set."""
    return [
        Problem(each["loc"], each["msg"], each["input"] if with_input and each["type"] != "missing" else ...)
        for each in error.errors(include_url=False, include_context=False)
    ]


def describe_problems(error: ValidationError, *, whole: str = "", most: int = 8) -> str:
    """pydantic's first errors on one bounded line, with no refused value: `lines[0].qty: Field required; ...`.

    `whole` names the input, such as "body", in a problem that concerns all of it.
    """
    return "; ".join(str(Problem(path or (whole,), message)) for path, message, _ in problems_in(error)[:most])


def mismatch(type_name: str, problems: Iterable[Problem]) -> ParseError:
    lines = [f"- {problem}" for problem in islice(problems, _MAX_PROBLEMS + 1)]
    if len(lines) > _MAX_PROBLEMS:
        lines[-1] = "- and more"
    return ParseError("\n".join([f"Not a valid {clip(type_name, 100)}:", *lines]))


def located(path: Path, message: str) -> str:
    """For example `lines[0].qty: message`."""
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    return printable(f"{clip(place, 200)}: {message}" if place else message)


def brief(value: object) -> str:
    try:
        return clip(_SHORT.repr(value), 160)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge number"
