"""What the library asks of a sandbox, and the plain data that passes between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from codeagent.core.error_codes import ErrorCode
from codeagent.core.hidden import SafeRepr
from codeagent.core.messages import Image
from codeagent.core.text import clip

# Ends each line that the library adds to code to load a large file.
READING_MARK = "  # Worked out anew for each file."

_brief = SafeRepr()
_brief.maxstring = _brief.maxother = 120  # Room for an id or a time, which a model may have to repeat exactly.
_brief.maxdict = _brief.maxlist = 12


@dataclass(frozen=True, slots=True)
class Artifact:
    """A file that the code wrote, or a figure it left open. `name` is a safe relative path."""

    name: str
    media_type: str
    data: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Opaque:
    """Stands for a value that is not data (a fitted model, an iterator) and so stayed in the sandbox."""

    type: str
    text: str


@dataclass(frozen=True, slots=True)
class ExecutionError:
    """`line` is the innermost line of the code just run that the traceback passes through."""

    code: ErrorCode
    type: str
    message: str
    traceback: str = ""
    line: int | None = None


# Each kind of suspicion, in words that hold nothing of the data.
SUSPICION_KINDS = {
    "repeated_rows": "A column was aggregated after a join had repeated its rows, so they count more than once. "
    "Aggregate before joining, or make the other table's keys unique. "
    'If the repeats are meant, write merge(..., validate="m:m").',
    "unmatched_rows": "A join lost rows whose keys have no match in the other table. "
    'Make the keys agree, or keep the rows with merge(..., how="left"). '
    'If they are meant to go, write merge(..., how="inner").',
    "missing_keys": "Grouping left out the rows whose key is missing. "
    "Keep them with groupby(..., dropna=False). If they are meant to go, write groupby(..., dropna=True).",
    "unknown_label": "A column was compared with a label that it does not hold. "
    "Check the label's spelling, letter case, spaces and type.",
    "no_rows": "An aggregate was taken of no rows. Check the filters before it.",
    "coerced_values": 'errors="coerce" turned values into missing ones. '
    "Clean them first or give their format. If they are meant to go, replace them beforehand.",
    "decimal_commas": "A comma that marks decimals was removed. Replace it with a point.",
    "ignored_assignment": "pandas ignored a change, because it was made to a copy. "
    "Assign in one step, as in df.loc[rows, column] = value.",
    "made_up_data": "An input was replaced by data that the code made up. Use the variable as it was given.",
}


@dataclass(frozen=True, slots=True)
class Suspicion:
    """A likely slip that a check saw while code ran. `message` comes from the sandbox, and may quote the data."""

    kind: str
    message: str
    line: int | None = None

    @property
    def private_message(self) -> str:
        """The same in the host's words, with no value, name or count."""
        return (f"Line {self.line}: " if self.line else "") + SUSPICION_KINDS[self.kind]

    def __str__(self) -> str:
        return (f"Line {self.line}: " if self.line else "") + self.message


@dataclass(frozen=True, slots=True)
class Execution:
    """How one piece of code ended.

    `value` is its last expression or, where `assigned` is true, the variable that was asked for. `preview` is a
    bounded repr of the last expression, made only on request. `stdout` includes standard error; if there was any,
    `stdout_alone` is the rest. `suspicions` are what the checks saw, if they were asked for.
    """

    value: Any = None
    stdout: str = ""
    artifacts: tuple[Artifact, ...] = ()
    error: ExecutionError | None = None
    assigned: bool = False
    preview: str = ""
    stdout_alone: str | None = field(default=None, repr=False, compare=False)
    suspicions: tuple[Suspicion, ...] = ()


@dataclass(frozen=True, slots=True)
class HostCall:
    """The code waits for a function on the host. A method is named `symbol.method`.

    Where the code has threads, a call has a `ticket`, and others may come before it is answered.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    ticket: int = field(default=0, compare=False, repr=False)

    def __str__(self) -> str:
        arguments = [*map(_brief.repr, self.args), *(f"{key}={_brief.repr(each)}" for key, each in self.kwargs.items())]
        return f"{self.name}({clip(', '.join(arguments), 600)})"

    def with_outcome(self, outcome: CallOutcome | None) -> str:
        """The call and what it gave, in a line for a model."""
        if outcome is None or outcome.error_type:
            return f"{self} -> {'timed out' if outcome else 'was cut short'}, with unknown effect"
        return f"{self} -> {clip(_brief.repr(outcome.value), 600)}"


NO_CALL = HostCall("", (), {})  # The code still waits for calls that were left open, and has no new one.


@dataclass(frozen=True, slots=True)
class CallOutcome:
    """What a tool or a host function gave: `value`, or a failure as far as the model may know it.

    `images` are those that were in the value, if that has been turned into text for a model.
    """

    value: Any = None
    error_type: str | None = None
    error_message: str = ""
    images: tuple[Image, ...] = field(default=(), repr=False)

    @property
    def may_have_taken_effect(self) -> bool:
        return self.error_type in (None, "TimeoutError")


@dataclass(frozen=True, slots=True)
class Pulled:
    """Encoded items read from a host function's iterator, from position `first`, and how it ended if it did."""

    iterator: str
    first: int
    items: list[bytes]
    ending: CallOutcome | None


@dataclass(frozen=True, slots=True)
class Output:
    """Text that the running code has just printed."""

    text: str


@dataclass(frozen=True, slots=True)
class Attended:
    """What ended an `AttendCode`: the code's end, a call, the ticket of a finished call, or None for lost patience."""

    progress: Execution | HostCall | int | None
    pulled: tuple[Pulled, ...]


Progress = Output | HostCall | Execution


class SteppedSandbox(Protocol):
    """A sandbox as the drivers use it: `start`, then `advance` until an `Execution`, answering each `HostCall`.

    `start` and `answer` do not block; `advance` does the I/O. The deadline holds even while nobody advances, and
    its clock stops while a host call is open. `close` kills at once and may be called from any thread.
    """

    def start(self, code: str, *, variable: str | None = None, preview: bool = False, checks: bool = False) -> None:
        """With `variable`, the value is that global if this code assigns it. With `preview`, the last
        expression comes back as text and not as a value. With `checks`, likely slips are reported."""

    def advance(self) -> Progress: ...

    async def advance_async(self) -> Progress: ...

    def answer(self, outcome: CallOutcome | None, ticket: int | None = None) -> None:
        """Answer the latest call, or an earlier one by its ticket. None leaves calls with tickets open."""

    def fork(self) -> SteppedSandbox:
        """Raises `SandboxError` if the copy would not be a true one."""

    async def fork_async(self) -> SteppedSandbox: ...

    def fingerprint(self) -> dict[str, str]: ...

    async def fingerprint_async(self) -> dict[str, str]: ...

    def close(self) -> None: ...


class SandboxSource(Protocol):
    """A runtime as the drivers use it. `seed` fixes the sandbox's random generators."""

    language: str

    @property
    def libraries(self) -> Mapping[str, str]: ...

    @property
    def advice(self) -> str: ...

    def open(self, symbols: Mapping[str, Any] | None = None, *, seed: int | None = None) -> SteppedSandbox: ...

    async def open_async(
        self, symbols: Mapping[str, Any] | None = None, *, seed: int | None = None
    ) -> SteppedSandbox: ...
