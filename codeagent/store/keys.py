"""The names under which things are stored."""

from codeagent.core.errors import InputError
from codeagent.core.text import clip

LONGEST_NAME = 255


def checked(name: str, what: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and name.isprintable()):
        raise InputError(
            f"{what}={clip(repr(name), 80)} cannot be used. Give a string of 1 to {LONGEST_NAME} printable characters."
        )
    return name


def scope_key(scope: str | None) -> str:
    """An empty scope is refused, so that a missing tenant's name cannot reach what was stored without one."""
    return "" if scope is None else checked(scope, "scope")
