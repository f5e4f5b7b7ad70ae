"""The flows that carry out tool calls, whether a model made them or code in a sandbox did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from pydantic_core import from_json

from codeagent.core.effects import AskApproval, CallTool, Emit, Flow, ListTools, Parallel
from codeagent.core.errors import ConfigurationError, ToolError
from codeagent.core.events import ToolCalled, ToolReturned
from codeagent.core.execution import CallOutcome
from codeagent.core.messages import Message, Part, ToolCall, ToolResult
from codeagent.core.response import ToolUse
from codeagent.core.run import Run, RunTool
from codeagent.core.text import clip, nearest_names
from codeagent.tools.names import is_portable
from codeagent.tools.shelf import MOST_TOOLS_SENT
from codeagent.tools.tool import Tool, denial, failure, result_text
from codeagent.typed.context import in_session
from codeagent.typed.equality import value_key

T = TypeVar("T", bound=RunTool)

LONGEST_RESULT = 100_000
REPEAT = CallOutcome(
    error_type="RepeatedCall",
    error_message="Not run: an earlier call in this reply is the same, and its result stands for both. "
    "If it must really happen again, call it in another reply.",
)


def by_name(tools: Iterable[T]) -> dict[str, T]:
    named: dict[str, T] = {}
    for tool in tools:
        if not is_portable(tool.name):
            raise ConfigurationError(
                f"{tool.name!r} cannot name a tool: providers take up to 64 letters, digits, '_' and '-'. "
                "Name it with tool(function, name=...)."
            )
        if named.setdefault(tool.name, tool) is not tool:
            raise ConfigurationError(
                f"Two tools are named {tool.name!r}. Use tool(function, name=...), or an MCP server's prefix=."
            )
    return named


def with_toolsets_loaded(run: Run) -> Flow[Run]:
    for position, toolset in enumerate(run.toolsets):
        specs = yield from ListTools(position, toolset.key)
        run = run.child(tools=by_name([*run.tools.values(), *map(toolset.tool, specs)]))
    return run


def answer_tool_calls(run: Run, calls: Sequence[ToolCall]) -> Flow[Message]:
    """Run a model's calls together, and give the message that holds their results."""
    flows = []
    counts, made = Counter(call.name for call in calls), set[Hashable]()
    # Approvals come first and one at a time: with two questions open, a person's "yes" could go to the wrong one.
    for call in calls:
        use, refusal = _read_call(call)
        if not refusal and counts[use.name] > 1:
            identities = in_session(run.session, _identities, run, use)
            refusal = REPEAT if made & identities else None
            made |= identities
        verdict = yield from _vet(run, use, refusal)
        flows.append(_carry_out(run, use, verdict, as_text=True))
    outcomes = yield from Parallel(flows)
    parts: list[Part] = []
    for call, outcome in zip(calls, outcomes, strict=True):
        parts += [_as_result(call, outcome), *outcome.images]
    return Message("tool", tuple(parts))


def vetted_use(run: Run, use: ToolUse) -> Flow[Flow[CallOutcome]]:
    """Approve one call, and give the flow that runs it. A failure is an outcome, for whoever made the call."""
    verdict = yield from _vet(run, use, None)
    return _carry_out(run, use, verdict, as_text=False)


def _identities(run: Run, use: ToolUse) -> set[Hashable]:
    """The keys that a repeat of this call would share. A call that may be repeated has none.

    One is of the arguments as validated, since `5` is `"5"`, and one as written, since validation may draw a new id.
    """
    # A journal of format 1 has a step for every repeat, and must still be followed.
    if run.session.journal_format == 1 or not run.has_side_effects(use.name):
        return set()
    try:
        is_gone = use.name not in run.tools and use.name in run.session.recorded_tools
        validated = use.kwargs if is_gone else run.tools[use.name].bind(use.args, use.kwargs)
        forms = {"written": use.kwargs, "validated": validated}
        return {(use.name, form, value_key(arguments, _stand_in)) for form, arguments in forms.items()}
    except Exception:  # A bad call cannot run, and gets its own error later.
        return set()


def _stand_in(value: object) -> Hashable:
    """What has no sure key equals nothing: to take two different calls for one would lose an effect."""
    return (bool, value) if isinstance(value, bool) else object()


def _vet(run: Run, use: ToolUse, refusal: CallOutcome | None) -> Flow[RunTool | CallOutcome]:
    """The tool to run, or the outcome of a call that may not run."""
    run.log.tool_uses.append(use)
    if run.is_observed:
        yield Emit(ToolCalled(replace(use)))
    if refusal:
        return refusal
    if (tool := run.tools.get(use.name)) is None:
        if use.name in run.session.recorded_tools:
            return Tool(lambda: None, name=use.name)  # It is gone, but the journal may hold this call's result.
        are_many = len(run.tools) > MOST_TOOLS_SENT
        known = ", ".join(nearest_names(use.name, run.tools, most=5, cutoff=0) if are_many else run.tools) or "none"
        unknown = f"There is no tool {clip(use.name, 80)!r}. The {'nearest' if are_many else 'tools'} are: {known}."
        return failure(ToolError(unknown), use.name)
    try:
        arguments = in_session(run.session, tool.arguments_to_approve, use.args, use.kwargs)
    except Exception as error:
        return failure(error, use.name)
    if arguments is None and run.session.was_denied:
        with suppress(Exception):  # A bad call gets its own error later.
            request = AskApproval(use.name, in_session(run.session, tool.bind, use.args, use.kwargs))
            arguments = request.arguments if run.session.was_denied(request, use.args, use.kwargs) else None
    return tool if arguments is None or (yield from AskApproval(use.name, arguments)) else denial(use.name)


def _carry_out(run: Run, use: ToolUse, verdict: RunTool | CallOutcome, *, as_text: bool) -> Flow[CallOutcome]:
    try:
        call = CallTool(use.name, use.args, use.kwargs, as_text)
        use.outcome = verdict if isinstance(verdict, CallOutcome) else (yield from verdict.flow(call, run))
    except ToolError as error:
        use.outcome = failure(error, use.name)
    if run.is_observed:
        yield Emit(ToolReturned(use))
    return use.outcome


def _read_call(call: ToolCall) -> tuple[ToolUse, CallOutcome | None]:
    try:
        arguments = from_json(call.arguments.strip() or "{}", allow_inf_nan=False)
    except (ValueError, TypeError):  # TypeError: a lone surrogate.
        arguments = None
    if isinstance(arguments, dict):
        return ToolUse(call.id, call.name, (), arguments), None
    problem = ToolError(f"The arguments are no JSON object: {clip(call.arguments, 200)}")
    return ToolUse(call.id, call.name, (), {}), failure(problem, call.name)


def _as_result(call: ToolCall, outcome: CallOutcome) -> ToolResult:
    if outcome is REPEAT:  # Marked as an error, it would invite the model to try again.
        return ToolResult(call.id, call.name, outcome.error_message)
    failed = f"{outcome.error_type}: {outcome.error_message}"
    content = failed if outcome.error_type else result_text(outcome.value, call.name)  # An interceptor may give data.
    return ToolResult(call.id, call.name, clip(content, LONGEST_RESULT), is_error=bool(outcome.error_type))
