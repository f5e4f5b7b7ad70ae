"""Prompt functions and validators: the user's functions that an agent calls with the run's context."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from pydantic import ValidationError
from typing_extensions import TypeVar

from codeagent.core.actions import Steps, call_function
from codeagent.core.effects import Compute, Flow
from codeagent.core.errors import ConfigurationError, NoAnswer, ParseError
from codeagent.core.hooks import call_hook
from codeagent.core.run import Run, RunContext
from codeagent.core.text import clip, printable
from codeagent.typed.context import as_in_format, with_context
from codeagent.typed.output import OutputType
from codeagent.typed.problems import describe_problems

T = TypeVar("T")
C = TypeVar("C", bound=Any, default=Any)  # Without the bound, pyright takes a lambda's context for an `object`.

PromptFunction: TypeAlias = Callable[[RunContext[C]], str | Awaitable[str]]
Validator: TypeAlias = Callable[[T, RunContext[C]], object]

LONGEST_OBJECTION = 4000


def checked_hook(option: str, function: T, *parameters: str) -> T:
    """A function that cannot be called so is refused now, and not after a model has been paid."""
    try:
        if function is not None:
            inspect.signature(function).bind(*parameters)  # type: ignore[arg-type]
    except ValueError:  # A built-in, such as `bool`, may have no signature.
        pass
    except TypeError:
        given = getattr(function, "__name__", None) or f"a {type(function).__name__}"
        raise ConfigurationError(
            f"{option}= takes a function of ({', '.join(parameters)}), and {given} cannot be called so."
        ) from None
    return function


def written_prompt(function: PromptFunction, run: Run) -> Flow[str]:
    def write(context: RunContext[Any], seconds: float | None) -> Steps[str]:
        text = yield from call_function(partial(function, context), seconds)
        if not isinstance(text, str):
            raise ConfigurationError(f"The prompt function of {run.agent} must return text, not {type(text).__name__}.")
        return text

    return (yield from call_hook(run, "prompt", write)) or ""


def require_valid(validate: Validator[T] | None, value: T, run: Run) -> Flow[None]:
    """Raises the validator's `ValueError` as a `ParseError`, whose message is for the model."""
    if validate is None:
        return

    def judge(context: RunContext[Any], seconds: float | None) -> Steps[str | None]:
        try:
            given = yield from call_function(partial(validate, value, context), seconds)
        except ValidationError as error:  # Its own text quotes the input, which may come from the context.
            return describe_problems(error)
        except ValueError as error:
            return printable(clip(str(error), LONGEST_OBJECTION)) or "The answer is not valid."
        if given is None or given is True or (given is value and given is not False):
            return None
        raise ConfigurationError(
            f"The validate= of {run.agent} returned a {type(given).__name__}, which would be ignored. "
            "Return nothing to accept an answer, and raise ValueError to refuse it."
        )

    if objection := (yield from call_hook(run, "validate", judge)):
        raise ParseError(objection)


def read_in_context(
    output: OutputType[Any] | None, read: Callable[[], T], run: Run, *, is_slow: bool = False
) -> Flow[T]:
    """What `read` gives when the validators of `output` have the run's context.

    Their verdict is a step, since the context may have changed by the time that the run is resumed or replayed.
    """
    session = run.session
    may_have_context = session.context is not None
    if session.journal_format is not None:  # A replay need not get its context. Validators had none before format 3.
        read, may_have_context = partial(as_in_format, session.journal_format, read), not session.began_before(3)
    if not (output and output.may_read_context and may_have_context):
        return (yield from Compute(read)) if is_slow else read()
    attempt = partial(with_context, run.session.context, read)
    values: list[T] = []

    def judge(context: RunContext[Any], seconds: float | None) -> Steps[str | None]:
        try:
            values.append((yield from call_function(attempt, seconds)))
        except ParseError as error:
            return error.message
        except NoAnswer:  # The journal would not keep its reason, so it is raised by the second reading.
            pass
        return None

    if objection := (yield from call_hook(run, "type", judge)):
        raise ParseError(objection)
    if values:
        return values[0]
    try:
        return (yield from Compute(attempt))
    except (ParseError, TypeError, AttributeError, LookupError) as error:
        raise ConfigurationError(
            f"The validators of {output.name} accepted an answer in run {run.session.run_id}, and now fail on it. "
            "Pass the context that the run had, as context=."
        ) from error
