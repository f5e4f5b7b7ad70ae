"""How a command ends. It lets an `AgentError` rise, and here that becomes a message and an exit code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from codeagent.core.errors import AgentError, ErrorCode, ModelError


class Exit(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    MODEL_FAILED = 3
    NO_SANDBOX = 4
    INTERRUPTED = 130
    PIPE_CLOSED = 141


_EXITS = {
    ErrorCode.CONFIGURATION_ERROR: Exit.BAD_INPUT,
    ErrorCode.INVALID_INPUT: Exit.BAD_INPUT,
    ErrorCode.SANDBOX_UNAVAILABLE: Exit.NO_SANDBOX,
}


def exit_code(error: AgentError) -> Exit:
    return Exit.MODEL_FAILED if isinstance(error, ModelError) else _EXITS.get(error.code, Exit.FAILED)


@contextmanager
def reporting_errors() -> Iterator[None]:
    from codeagent.cli.console import stderr

    try:
        yield
    except AgentError as error:
        stderr.error(error.message)
        raise SystemExit(exit_code(error)) from None
    except OSError as error:
        stderr.error(str(error))
        raise SystemExit(Exit.FAILED) from None
    except KeyboardInterrupt:
        raise SystemExit(Exit.INTERRUPTED) from None
