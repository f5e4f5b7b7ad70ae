"""Turns a flow's effects into actions. Limits and layers wrap every effect here, once for all agents and drivers."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from functools import partial, singledispatch
from typing import Any, TypeVar, cast

from codeagent.core import model_calls, sandbox_calls
from codeagent.core.actions import Fork, Io, Steps, TimedOut, call_function, sleep
from codeagent.core.effects import (
    AskApproval,
    CallModel,
    CallTool,
    CloseSandbox,
    Compute,
    ContinueCode,
    CurrentRun,
    Delegate,
    Effect,
    Emit,
    FingerprintSandbox,
    Flow,
    ForkSandbox,
    Join,
    ListTools,
    OpenSandbox,
    Parallel,
    ReadClock,
    RunCode,
    Spawn,
    Wait,
    WaitUntil,
    Within,
)
from codeagent.core.errors import ConfigurationError, PauseWanted, ToolError
from codeagent.core.events import Retry
from codeagent.core.execution import CallOutcome
from codeagent.core.jobs import Job
from codeagent.core.model import Reply, ToolSpec
from codeagent.core.response import ToolUse
from codeagent.core.run import Layer, Perform, Run, Step
from codeagent.core.summaries import ShorteningCall
from codeagent.core.usage import NO_USAGE

T = TypeVar("T")

LONGEST_HELD_WAIT = 60.0


def interpret(flow: Flow[T], run: Run, parent_path: str = "", numbers: Iterator[int] | None = None) -> Steps[T]:
    """`numbers` are the last parts of the paths that the flow's steps get."""
    prefix = parent_path and f"{parent_path}/"
    numbers = numbers or itertools.count(1)
    resume: Callable[[Any], Effect[Any]] = flow.send
    value: Any = None
    try:
        while True:
            try:
                effect = resume(value)
            except StopIteration as end:
                return cast("T", end.value)
            resume, value = flow.send, None
            if isinstance(effect, Emit):
                if isinstance(effect.event, Retry):
                    run.log.mistakes.append(effect.event.reason)
                yield from run.announce(effect.event)
                continue
            try:
                if isinstance(effect, Compute):
                    value = yield from Io(effect.work)
                elif isinstance(effect, Join):
                    value = yield from effect.job.result()
                elif isinstance(effect, Within):
                    value = yield from interpret(effect.flow, effect.run, parent_path, numbers)
                elif isinstance(effect, CurrentRun):
                    value = run
                elif isinstance(effect, CloseSandbox):
                    run.sandboxes.close(effect.sandbox)
                else:
                    value = yield from take_step(Step(f"{prefix}{next(numbers)}", effect, run))
            except Exception as error:
                resume, value = flow.throw, error
    finally:
        flow.close()


def take_step(step: Step) -> Steps[Any]:
    """Accounts are kept outside the layers, so a replayed run has the same spend and transcript as a live one."""
    inner = layered(step.run.layers, _perform_step)
    if outermost := step.run.session.outermost:
        inner = partial(_through, outermost, inner)
    step.run.budget.check_time()
    if isinstance(step.effect, CallModel):
        return _counted_model_call(step.effect, step, inner)
    return _counted_tool_call(step.effect, step, inner) if isinstance(step.effect, CallTool) else inner(step)


def _counted_model_call(call: CallModel, step: Step, inner: Perform) -> Steps[Reply]:
    run = step.run
    run.budget.check_spend(more_to_come=True)
    run.budget.take_call("model_calls")
    run.log.note_request(call)
    reply: Reply = yield from inner(step)
    run.log.note_reply(call, reply)
    run.budget.spend(reply.usage)
    run.budget.check_spend(more_to_come=False)
    return reply


def _counted_tool_call(call: CallTool, step: Step, inner: Perform) -> Steps[CallOutcome]:
    run = step.run
    run.budget.take_call("tool_calls")
    use = ToolUse(step.path, call.name, call.args, call.kwargs)
    if run.has_side_effects(call.name):
        run.session.side_effects.append(use)  # Logged first, since the run may end during the call.
    try:
        outcome: CallOutcome = yield from inner(step)
    except ToolError as refusal:
        use.outcome = CallOutcome(error_type="ToolError", error_message=refusal.message)
        raise
    use.outcome = outcome
    return outcome


def layered(layers: Sequence[Layer], inner: Perform) -> Perform:
    for layer in reversed(layers):
        inner = partial(_through, layer, inner)
    return inner


def _through(layer: Callable[[Step, Perform], Steps[Any]], inner: Perform, step: Step) -> Steps[Any]:
    return layer(step, inner)


def _perform_step(step: Step) -> Steps[Any]:
    return perform(step.effect, step)


@singledispatch
def perform(effect: object, step: Step) -> Steps[Any]:
    """Do what the effect asks for. Other packages register effects of their own here."""
    raise TypeError(
        f"The flow of {step.run.agent} yielded {effect!r}, which is not an effect. "
        "Use `yield from`, and decorate a function or a tool with @step to take it as a step."
    )


perform.register(OpenSandbox, sandbox_calls.open_sandbox)
perform.register(ForkSandbox, sandbox_calls.fork_sandbox)
perform.register(FingerprintSandbox, sandbox_calls.fingerprint_sandbox)
perform.register(RunCode, sandbox_calls.run_code)
perform.register(ContinueCode, sandbox_calls.run_code)


@perform.register(CallModel)
def _call_model(effect: CallModel, step: Step) -> Steps[Reply]:
    def summarise(aside: Step) -> Steps[Reply]:
        reply: Reply = yield from take_step(aside)
        spent = step.run.log.summary_usage
        spent[step.path] = spent.get(step.path, NO_USAGE) + reply.usage
        return reply

    return ShorteningCall(effect, step.run, summarise).steps(partial(model_calls.call_model, step.run, effect.role))


@perform.register(Parallel)
def _parallel(effect: Parallel[T], step: Step) -> Steps[list[T]]:
    return (yield from Fork(_branches(effect, step), effect.limit))


@perform.register(Spawn)
def _spawn(effect: Spawn, step: Step) -> Steps[list[Job[Any]]]:
    jobs = []
    for branch in _branches(effect, step):
        jobs.append((yield from Job(branch, step.run.session.cancel).start()))
    return jobs


def _branches(effect: Parallel[T], step: Step) -> list[Steps[T]]:
    branches = []
    for number, flow in enumerate(effect.flows, 1):
        if not isinstance(flow, Generator | Effect):
            raise TypeError(f"Parallel takes flows, such as agent.subflow(input, run), not a {type(flow).__name__}.")
        branches.append(interpret(flow.__iter__(), step.run, f"{step.path}/{number}"))
    return branches


@perform.register(Delegate)
def _delegate(effect: Delegate[T], step: Step) -> Steps[T]:
    try:
        return (yield from interpret(effect.flow, effect.run, step.path))
    finally:
        if effect.run.log is not step.run.log:
            step.run.log.has_last_word = False
        if not effect.run.sandboxes.kept:
            effect.run.sandboxes.close_all()
            if iterators := effect.run.sandboxes.iterators:
                yield from iterators.closed()


@perform.register(CallTool)
def _call_tool(effect: CallTool, step: Step) -> Steps[CallOutcome]:
    run, session = step.run, step.run.session
    if (tool := run.tools.get(effect.name)) is None:
        return CallOutcome(error_type="ToolError", error_message=f"There is no tool {effect.name!r} any more.")
    context = step.context()
    with session.cancel.calling(context.cancel.set):
        outcome = yield from tool.invoke(effect, context, run.budget.hard_timeout())
    iterators = run.sandboxes.iterators
    return iterators.adopt(outcome, effect.name, tool.timeout) if iterators else outcome


@perform.register(ListTools)
def _list_tools(effect: ListTools, step: Step) -> Steps[tuple[ToolSpec, ...]]:
    try:
        return (yield from step.run.toolsets[effect.toolset].list_tools(step.run.budget.hard_timeout()))
    except TimedOut:
        raise step.run.budget.out_of_time() from None


@perform.register(AskApproval)
def _ask_approval(effect: AskApproval, step: Step) -> Steps[bool]:
    if step.run.approver is None:
        return False
    with step.run.budget.clock_stopped():
        # Only True approves: the "no" of a callback that returns what the user typed is truthy.
        return (yield from call_function(partial(step.run.approver, effect))) is True


@perform.register(Wait)
def _wait(effect: Wait, step: Step) -> Steps[None]:
    if effect.seconds > step.run.budget.seconds_left():
        raise step.run.budget.out_of_time()
    yield from sleep(effect.seconds, step.run.session.cancel)


@perform.register(ReadClock)
def _read_clock(effect: ReadClock, step: Step) -> Steps[float]:
    yield from ()
    return time.time()


@perform.register(WaitUntil)
def _wait_until(effect: WaitUntil, step: Step) -> Steps[None]:
    seconds = datetime.fromisoformat(effect.time).timestamp() - time.time()
    is_long = seconds > max(0, min(LONGEST_HELD_WAIT, step.run.budget.seconds_left()))
    if is_long and step.run.session.journal_format is not None:
        raise PauseWanted(f"The run waits until {effect.time}.")
    if seconds > 0:
        yield from _wait(Wait(seconds), step)


Interceptor = Callable[[Step], Generator[Effect[Any], Any, Any] | None]


def intercept(interceptor: Interceptor, step: Step, perform: Perform) -> Steps[Any]:
    """Let a user's function see, change or refuse a step. `partial(intercept, interceptor)` is a layer.

    The interceptor yields the effect to perform and is sent its result. What it returns takes the result's place,
    unless that is None, which leaves the step as it would have been. It raises to refuse.
    """
    if isinstance(step.effect, Parallel | Delegate) or (around := interceptor(step)) is None:
        return (yield from perform(step))
    if not isinstance(around, Generator):
        raise _misuse(interceptor, f"gave a {type(around).__name__}")
    with closing(around):
        try:
            effect = next(around)
        except StopIteration as end:
            return (yield from perform(step)) if end.value is None else end.value
        if type(effect) is not type(step.effect):
            raise _misuse(interceptor, f"yielded a {type(effect).__name__} for a {type(step.effect).__name__}")
        try:
            result = yield from perform(replace(step, effect=effect))
        except Exception as error:
            if (substitute := _finish(interceptor, around.throw, error)) is None:
                raise
            return substitute
        substitute = _finish(interceptor, around.send, result)
        return result if substitute is None else substitute


def _finish(interceptor: Interceptor, resume: Callable[[Any], object], outcome: Any) -> Any:
    try:
        resume(outcome)
    except StopIteration as end:
        return end.value
    raise _misuse(interceptor, "yielded twice")


def _misuse(interceptor: Interceptor, what: str) -> ConfigurationError:
    return ConfigurationError(
        f"The interceptor {getattr(interceptor, '__name__', interceptor)} {what}. It must be a plain or generator "
        "function, not an async one, and may yield once: step.effect, or a changed copy of it."
    )
