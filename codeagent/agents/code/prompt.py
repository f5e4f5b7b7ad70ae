"""A CodeAgent's prompt. What changes least comes first, so that providers can cache it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from codeagent.agents.code.result import fenced
from codeagent.agents.code.syntax import names_bound, parse_quietly
from codeagent.agents.dialogue import prompt_text
from codeagent.core.messages import Message, Text
from codeagent.core.run import Run

if TYPE_CHECKING:
    from codeagent.agents.code.agent import CodeAgent


def system_prompt(agent: CodeAgent[Any], run: Run) -> str:
    assert run.runtime
    language = run.runtime.language
    rules = [prompt_text("code").format(language=language.capitalize(), label=language.lower())]
    if libraries := ", ".join(run.runtime.libraries):
        rules.append(f"Installed: {libraries}.")
    if agent.output:
        rules.append(prompt_text("code_private" if agent.private else "code_look"))
    if agent.eval_format:
        rules.append(prompt_text("code_eval_format"))
    symbols = [
        agent.describer.describe_symbol(name, value, private=agent.private) for name, value in run.symbols.items()
    ]
    variables = "\n".join(["These are already defined:", *symbols]) if symbols else ""
    return "\n\n".join(filter(None, [" ".join(rules), agent.prompt, variables, _answer_rule(agent)]))


def with_prefix(messages: list[Message], prefix: str, *, private: bool) -> list[Message]:
    """The prefix may change from run to run, so it goes with the task and not in the system prompt."""
    if not prefix:
        return messages
    if private:
        tree = parse_quietly(prefix)
        note = f"These are already defined too: {', '.join(sorted(names_bound(tree) if tree else ()))}"
    else:
        note = f"This code runs first, so do not repeat it:\n{fenced(prefix, 'python')}"
    last = messages[-1]
    return [*messages[:-1], Message(last.role, (Text(f"{note}\n\n"), *last.parts))]


def _answer_rule(agent: CodeAgent[Any]) -> str:
    rule = "Assign the answer to `result`"
    if agent.output is None:
        return f"{rule}."
    if agent.output.annotation in (int, float, str, bool):
        return f"{rule}, as {agent.output.name}."
    return f"{rule}, as {agent.output.name} (use a dict for an object):\n{agent.describer.describe_type(agent.output)}"
