"""Values as tagged data, never pickled: the form in which they leave a sandbox and are stored."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import Any

from codeagent.core.execution import CallOutcome, Opaque
from codeagent.core.hidden import hidden_fields
from codeagent_guest.wire.decode import decode, stand_in_builders
from codeagent_guest.wire.encode import encode
from codeagent_guest.wire.types import Builder, Malformed, NamedRow, NotData, TooLarge

__all__ = ["Malformed", "NamedRow", "NotData", "TooLarge", "dumps", "dumps_for_guest", "loads", "loads_for_guest"]

BYTES_PER_ITEM = 16  # A sandbox may send one item for every so many bytes of its limit.

BUILDERS = {
    # A pure path cannot be opened by accident, nor shared with the next sandbox.
    "path": Builder(PurePosixPath, (str,), lambda text: 8 + text.count("/")),
    "opaque": Builder(Opaque, (str, str)),
}
if not find_spec("polars"):  # A container may have it all the same.
    _NO_POLARS = "A polars table, which the host cannot read: it has no polars."
    BUILDERS["pl.series"] = Builder(lambda *_: Opaque("Series", _NO_POLARS), (object,) * 4)
    BUILDERS["pl.frame"] = Builder(lambda _: Opaque("DataFrame", _NO_POLARS), (list,))
_GUEST_BUILDERS = BUILDERS | stand_in_builders(max_classes=256)


def dumps(value: Any) -> bytes:
    """Raises `NotData`. Dataclasses and pydantic models become dicts, and enum members their values."""
    return encode(value, opaque=Opaque)


def dumps_for_guest(value: Any) -> bytes:
    """As `dumps`, but records keep their class's name and lose their hidden fields. `loads` does not take this form."""
    return encode(value, opaque=Opaque, keep_classes=True, hide=hidden_fields)


def encode_outcome(outcome: CallOutcome) -> bytes:
    try:
        return dumps_for_guest([outcome.value, outcome.error_type, outcome.error_message])
    except Exception as error:
        return encode_outcome(unsendable("The host function ran, but its result", error))


def unsendable(what: str, error: Exception) -> CallOutcome:
    """For an error of `dumps_for_guest`. Reading a value's fields runs the user's code, whose errors are private."""
    reason = error if isinstance(error, NotData) else f"reading it raised {type(error).__name__}"
    return CallOutcome(error_type="TypeError", error_message=f"{what} cannot enter the sandbox: {reason}.")


def loads(
    data: bytes | bytearray, *, max_items: int = 2**26, path: Callable[[str], PurePosixPath] = PurePosixPath
) -> Any:
    """Any bytes give a value or `Malformed`, in time and memory bounded by their length and `max_items`."""
    return decode(data, BUILDERS | {"path": BUILDERS["path"]._replace(build=path)}, max_items)


def loads_for_guest(data: bytes) -> Any:
    """Reads what `dumps_for_guest` wrote. A record or an enum comes back as a stand-in with its name and fields."""
    return decode(data, _GUEST_BUILDERS, max_items=2**28)
