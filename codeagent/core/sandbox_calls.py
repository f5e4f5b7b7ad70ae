"""Performing the effects that run code."""

from __future__ import annotations

from functools import partial

from codeagent.core.actions import Io, Steps, TimedOut
from codeagent.core.effects import ContinueCode, OpenSandbox, RunCode
from codeagent.core.errors import ConfigurationError
from codeagent.core.events import SandboxOutput
from codeagent.core.execution import Execution, HostCall, Output
from codeagent.core.run import Step


def open_sandbox(effect: OpenSandbox, step: Step) -> Steps[str]:
    run, runtime = step.run, step.run.runtime
    if runtime is None:
        raise ConfigurationError(f"{run.agent} opened a sandbox, but its run has no runtime. Add one in complete_run.")

    # The sandbox is registered inside the work, because the result is dropped if the run is cancelled meanwhile.
    def blocking() -> str:
        return run.sandboxes.add(step.path, runtime.open(run.symbols, seed=effect.seed))

    async def awaitable() -> str:
        return run.sandboxes.add(step.path, await runtime.open_async(run.symbols, seed=effect.seed))

    return (yield from Io(blocking, awaitable))


def run_code(effect: RunCode | ContinueCode, step: Step) -> Steps[Execution | HostCall]:
    """Run until the code ends or calls the host."""
    run = step.run
    if (sandbox := run.sandboxes.open.get(effect.sandbox)) is None:
        raise ConfigurationError(f"{run.agent} ran code in the sandbox {effect.sandbox!r}, which is closed.")
    if isinstance(effect, RunCode):
        sandbox.start(effect.code, variable=effect.variable, preview=effect.preview)
    else:
        sandbox.answer(effect.outcome)
    advance = partial(Io, sandbox.advance, sandbox.advance_async)
    try:
        with run.session.cancel.calling(sandbox.close):
            while isinstance(progress := (yield from advance(run.budget.hard_timeout())), Output):
                if not effect.quiet:
                    yield from run.announce(SandboxOutput(progress.text))
    except TimedOut:
        run.sandboxes.close(effect.sandbox)
        raise run.budget.out_of_time() from None
    return progress
