"""The flows that carry out tool calls, whether a model made them or code in a sandbox did."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from codeagent.core.effects import AskApproval, CallTool, Emit, Flow, ListTools, Parallel
from codeagent.core.errors import ConfigurationError, ToolError
from codeagent.core.events import ToolCalled, ToolReturned
from codeagent.core.execution import CallOutcome
from codeagent.core.messages import Message, ToolCall, ToolResult
from codeagent.core.response import ToolUse
from codeagent.core.run import Run
from codeagent.core.text import clip
from codeagent.tools.tool import Tool, Toolset, denial, failure

LONGEST_RESULT = 100_000
_PORTABLE_NAME = re.compile(r"[A-Za-z_][\w-]{0,63}", re.ASCII)


def by_name(tools: Iterable[Tool[..., Any]]) -> dict[str, Tool[..., Any]]:
    named: dict[str, Tool[..., Any]] = {}
    for tool in tools:
        if not _PORTABLE_NAME.fullmatch(tool.name):
            raise ConfigurationError(
                f"{tool.name!r} cannot name a tool: providers take up to 64 letters, digits, '_' and '-'. "
                "Name it with tool(function, name=...)."
            )
        if named.setdefault(tool.name, tool) is not tool:
            raise ConfigurationError(f"Two tools are named {tool.name!r}. Rename one with tool(function, name=...).")
    return named


def load_toolsets(run: Run, toolsets: Sequence[Toolset]) -> Flow[None]:
    for position, toolset in enumerate(toolsets):
        specs = yield from ListTools(position)
        run.tools = by_name([*run.tools.values(), *map(toolset.tool, specs)])


def answer_tool_calls(run: Run, calls: Sequence[ToolCall]) -> Flow[Message]:
    """Run a model's calls together, and give the message that holds their results."""
    flows = [_answer(run, call) for call in calls]
    return Message("tool", tuple((yield from Parallel(flows))))


def use_tool(run: Run, use: ToolUse, *, as_text: bool = False, refusal: str | None = None) -> Flow[CallOutcome]:
    """Approve, run and announce one call. A failure is an outcome, to be shown to whoever made the call."""
    if run.heard:
        yield Emit(ToolCalled(replace(use)))
    try:
        if refusal:
            raise ToolError(refusal)
        use.outcome = yield from _approve_and_run(run, CallTool(use.name, use.args, use.kwargs, as_text))
    except ToolError as error:
        use.outcome = failure(error, use.name)
    if run.heard:
        yield Emit(ToolReturned(use))
    return use.outcome


def _approve_and_run(run: Run, call: CallTool) -> Flow[CallOutcome]:
    tool: Tool[..., Any] | None = run.tools.get(call.name)
    if tool is None:
        raise ToolError(f"There is no tool {clip(call.name, 80)!r}. The tools are: {', '.join(run.tools) or 'none'}.")
    arguments = tool.arguments_to_approve(call)
    if arguments is not None and not (yield from AskApproval(call.name, arguments)):
        return denial(call.name)
    return (yield from tool.flow(call, run))


def _answer(run: Run, call: ToolCall) -> Flow[ToolResult]:
    """Not itself a generator: the use is recorded now, in the model's order and not in the order of finishing."""
    try:
        arguments = json.loads(call.arguments.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    refusal = None if isinstance(arguments, dict) else f"The arguments are no JSON object: {clip(call.arguments, 200)}"
    use = ToolUse(call.id, call.name, (), {} if refusal else arguments)
    run.tool_uses.append(use)
    return _as_result(call, use_tool(run, use, as_text=True, refusal=refusal))


def _as_result(call: ToolCall, flow: Flow[CallOutcome]) -> Flow[ToolResult]:
    outcome = yield from flow
    content = f"{outcome.error_type}: {outcome.error_message}" if outcome.error_type else outcome.value
    return ToolResult(call.id, call.name, clip(content, LONGEST_RESULT), is_error=bool(outcome.error_type))
