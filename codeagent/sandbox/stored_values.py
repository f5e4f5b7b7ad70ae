"""Reads back what `dumps_for_guest` wrote to a journal, so that resumed code sees what it saw the first time."""

from typing import Any

from codeagent.sandbox.values import BUILDERS
from codeagent_guest.wire.decode import decode, stand_in_builders


def loads(data: bytes) -> Any:
    """A user's dataclass, model or enum comes back as a stand-in with the same name and fields."""
    return decode(data, _BUILDERS, max_items=2**28)


_BUILDERS = BUILDERS | stand_in_builders(max_classes=256)
