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


def prefix_note(prefix: str, private: bool) -> str:
    """The prefix may change from run to run, so it goes with the task and not in the system prompt."""
    if not prefix:
        return ""
    if not private:
        return f"This code runs first, so do not repeat it:\n{fenced(prefix, 'python')}"
    tree = parse_quietly(prefix)
    return f"These are already defined too: {', '.join(sorted(names_bound(tree) if tree else ()))}"


def with_note(messages: list[Message], *, before: str = "", after: str = "") -> list[Message]:
    """Notes join the last turn, since some chat templates refuse two turns of the user in a row."""
    last = messages[-1]
    parts = (*[Text(f"{before}\n\n")] * bool(before), *last.parts, *[Text(f"\n\n{after}")] * bool(after))
    return [*messages[:-1], Message(last.role, parts)]


def _answer_rule(agent: CodeAgent[Any]) -> str:
    if agent.output is None:
        return ""
    if agent.output.annotation in (int, float, str, bool):
        return f"`result` must be {agent.output.name}."
    described = agent.describer.describe_type(agent.output)
    return f"`result` must be {agent.output.name} (a dict will do for an object):\n{described}"
