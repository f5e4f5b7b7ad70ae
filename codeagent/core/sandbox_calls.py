"""Performing the effects that run code."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

from codeagent.core.actions import Io, Steps, TimedOut
from codeagent.core.effects import ContinueCode, FingerprintSandbox, ForkSandbox, OpenSandbox, RunCode
from codeagent.core.errors import ConfigurationError, SandboxError, SandboxLost
from codeagent.core.events import SandboxOutput
from codeagent.core.execution import Execution, HostCall, Output, SteppedSandbox
from codeagent.core.run import Step


def open_sandbox(effect: OpenSandbox, step: Step) -> Steps[str]:
    run, runtime = step.run, step.run.runtime
    if runtime is None:
        raise ConfigurationError(f"{run.agent} opened a sandbox, but its run has no runtime. Add one in complete_run.")
    opening = partial(runtime.open, run.symbols, seed=effect.seed)
    return (yield from _registered(step, opening, partial(runtime.open_async, run.symbols, seed=effect.seed)))


def fork_sandbox(effect: ForkSandbox, step: Step) -> Steps[str | None]:
    sandbox = named_sandbox(effect.sandbox, step)
    try:
        return (yield from _registered(step, sandbox.fork, sandbox.fork_async))
    except SandboxError:
        return None


def fingerprint_sandbox(effect: FingerprintSandbox, step: Step) -> Steps[dict[str, str]]:
    sandbox = named_sandbox(effect.sandbox, step)
    try:
        with step.run.session.cancel.calling(sandbox.close):
            return (yield from Io(sandbox.fingerprint, sandbox.fingerprint_async))
    except SandboxError as error:
        raise SandboxLost(error.message) from error


def run_code(effect: RunCode | ContinueCode, step: Step) -> Steps[Execution | HostCall]:
    """Run until the code ends or calls the host."""
    sandbox = named_sandbox(effect.sandbox, step)
    if isinstance(effect, RunCode):
        sandbox.start(effect.code, variable=effect.variable, preview=effect.preview, checks=effect.checks)
    else:
        sandbox.answer(effect.outcome, effect.ticket)
    return (yield from advance(effect.sandbox, step, quiet=effect.quiet))


def advance(handle: str, step: Step, *, quiet: bool) -> Steps[Execution | HostCall]:
    run, sandbox = step.run, named_sandbox(handle, step)
    go_on = partial(Io, sandbox.advance, sandbox.advance_async)
    try:
        with run.session.cancel.calling(sandbox.close):
            while isinstance(progress := (yield from go_on(run.budget.hard_timeout())), Output):
                if not quiet:
                    yield from run.announce(SandboxOutput(progress.text))
    except TimedOut:
        run.sandboxes.close(handle)
        raise run.budget.out_of_time() from None
    return progress


def named_sandbox(handle: str, step: Step) -> SteppedSandbox:
    if (sandbox := step.run.sandboxes.open.get(handle)) is None:
        raise SandboxLost(f"The sandbox {handle!r} is gone: it was closed, or the run has been resumed.")
    return sandbox


def _registered(
    step: Step, make: Callable[[], SteppedSandbox], make_async: Callable[[], Awaitable[SteppedSandbox]]
) -> Io[str]:
    """The sandbox is registered inside the work, because the result is dropped if the run is cancelled meanwhile."""
    add = partial(step.run.sandboxes.add, step.path)

    async def awaitable() -> str:
        return add(await make_async())

    return Io(lambda: add(make()), awaitable)
