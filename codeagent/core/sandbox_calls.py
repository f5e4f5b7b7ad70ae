"""Performing the effects that run code."""

from __future__ import annotations

from functools import partial

from codeagent.core.actions import Io, Steps, TimedOut
from codeagent.core.effects import ContinueCode, OpenSandbox, RunCode
from codeagent.core.events import SandboxOutput
from codeagent.core.execution import Execution, HostCall, Output, SteppedSandbox
from codeagent.core.run import Run, Step


def open_sandbox(effect: OpenSandbox, step: Step) -> Steps[None]:
    run = step.run
    runtime = run.runtime
    assert runtime, "a flow that runs code sets run.runtime"
    run.sandbox.close()

    # Kept here and not from the result, which is dropped if the run is cancelled meanwhile.
    def blocking() -> None:
        run.sandbox.current = runtime.open(run.symbols, seed=effect.seed)

    async def awaitable() -> None:
        run.sandbox.current = await runtime.open_async(run.symbols, seed=effect.seed)

    yield from Io(blocking, awaitable)


def run_code(effect: RunCode, step: Step) -> Steps[Execution | HostCall]:
    _sandbox_of(step.run).start(effect.code, variable=effect.variable, preview=effect.preview)
    return (yield from _until_it_stops(step.run, effect.quiet))


def continue_code(effect: ContinueCode, step: Step) -> Steps[Execution | HostCall]:
    _sandbox_of(step.run).answer(effect.outcome)
    return (yield from _until_it_stops(step.run, effect.quiet))


def _sandbox_of(run: Run) -> SteppedSandbox:
    assert run.sandbox.current, "OpenSandbox comes before RunCode"
    return run.sandbox.current


def _until_it_stops(run: Run, quiet: bool) -> Steps[Execution | HostCall]:
    sandbox = _sandbox_of(run)
    advance = partial(Io, sandbox.advance, sandbox.advance_async)
    try:
        with run.session.cancel.calling(sandbox.close):
            while isinstance(progress := (yield from advance(run.budget.hard_timeout())), Output):
                if not quiet:
                    yield from run.announce(SandboxOutput(progress.text))
    except TimedOut:
        run.sandbox.close()
        raise run.budget.out_of_time() from None
    return progress
