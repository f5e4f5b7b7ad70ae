"""How a CodeAgent's run went, apart from the value that it gave: all that a report shows."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from codeagent.core.execution import Artifact, ExecutionError
from codeagent.core.text import clip
from codeagent.core.usage import NO_USAGE, Usage


class CodeStatus(StrEnum):
    CODING = "CODING"  # Written, and not the answer: only compiled, or a look at the data.
    CORRECTING = "CORRECTING"  # Failed, and went back to the model.
    SUCCESS = "SUCCESS"  # Ran, and gave the answer.
    FAILURE = "FAILURE"  # Failed, with no attempt left.


@dataclass(frozen=True, slots=True)
class Attempt:
    """One reply of the model and what came of it. `code` is empty if the reply held none that could run."""

    status: CodeStatus
    reply: str
    code: str = ""
    stdout: str = ""
    error: ExecutionError | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Account:
    """`code` is the whole script, and `stdout` and `artifacts` are that script's.

    `explanation` is what the model said beside its code. `warnings` are the checks that still fire, and the reader's
    doubts. `agreement` is how many samples gave this answer, and of how many. `files` were read with these `notes`,
    and `duration` is in seconds.
    """

    status: CodeStatus
    code: str
    attempts: tuple[Attempt, ...]
    stdout: str = ""
    artifacts: tuple[Artifact, ...] = ()
    language: str = field(default="python", kw_only=True, compare=False)
    question: str = field(default="", kw_only=True, compare=False)
    explanation: str = field(default="", kw_only=True, compare=False)
    warnings: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    agreement: tuple[int, int] = field(default=(1, 1), kw_only=True, compare=False)
    files: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    notes: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    model: str = field(default="", kw_only=True, compare=False)
    usage: Usage = field(default=NO_USAGE, kw_only=True, compare=False)
    # Hidden, since it differs in a replay, which compares the arguments of a step that is given this result.
    duration: float = field(default=0.0, kw_only=True, compare=False, repr=False)

    @property
    def answer(self) -> Any:
        """What to show a person."""
        return None

    @property
    def error(self) -> ExecutionError | None:
        return self.attempts[-1].error

    @property
    def failure(self) -> str:
        """Why there is no answer, in words."""
        count = len(self.attempts)
        cause = f"{self.error.type}: {clip(self.error.message, 1000)}" if self.error else "unknown"
        lead = f"The code still failed after {count} attempts. The last failure:" if count > 1 else "The code failed."
        return f"{lead} {cause}"


def fenced(text: str, label: str = "") -> str:
    """A Markdown block that the text cannot break out of."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{label}\n{text}\n{fence}"
