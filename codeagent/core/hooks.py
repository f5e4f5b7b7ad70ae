"""The step that calls a function of the user's with the run's context, such as a prompt function or a validator.

Such a function may read a clock or a database. As a step it is journalled, so a replay does not call it again.
"""

from __future__ import annotations

from dataclasses import dataclass

from codeagent.core.actions import Steps, TimedOut
from codeagent.core.effects import Effect, Flow, Within
from codeagent.core.interpreter import perform
from codeagent.core.run import Hook, Run, Step

# The hooks that give a run its version, memories and lessons, and those in which it learns.
RECALLING = ("version", "recall", "lessons")
LEARN, LEARN_FROM_FAILURE = "learn", "learn from failure"


@dataclass(frozen=True, slots=True)
class CallHook(Effect[str | None]):
    """Call the run's `hook`. Only the text that it gives is recorded, and nothing of the context."""

    name: str


def call_hook(run: Run, name: str, hook: Hook) -> Flow[str | None]:
    return (yield from Within(run.child(hook=hook), iter(CallHook(name))))


@perform.register(CallHook)
def _call_hook(effect: CallHook, step: Step) -> Steps[str | None]:
    run, context = step.run, step.context()
    assert run.hook
    with run.session.cancel.calling(context.cancel.set):
        try:
            return (yield from run.hook(context, run.budget.hard_timeout()))
        except TimedOut:
            context.cancel.set()
            raise run.budget.out_of_time() from None
