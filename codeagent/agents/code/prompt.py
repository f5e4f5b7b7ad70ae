"""A CodeAgent's prompt. What changes least comes first, so that providers can cache it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from codeagent.agents import prompts
from codeagent.agents.code.result import fenced
from codeagent.agents.code.syntax import names_bound, parse_quietly
from codeagent.core.messages import Message, Text
from codeagent.core.run import Run
from codeagent.core.text import paragraphs

if TYPE_CHECKING:
    from codeagent.agents.code.agent import CodeAgent


def system_prompt(agent: CodeAgent[Any], run: Run) -> str:
    assert run.runtime
    language = run.runtime.language
    rules = [prompts.CODE.format(language=language.capitalize(), label=language.lower())]
    wanted = {
        prompts.CODE_LOOK: agent.output and not agent.private,
        prompts.CODE_PRIVATE: agent.private,
        prompts.CODE_FIGURES: agent.show_figures,
        prompts.CODE_EVAL_FORMAT: agent.eval_format,
        prompts.CODE_NO_ANSWER: True,
    }
    rules += [rule for rule, applies in wanted.items() if applies]
    symbols = [
        agent.describer.describe_symbol(name, value, private=agent.private) for name, value in run.symbols.items()
    ]
    variables = "\n".join(["These variables are already loaded:", *symbols]) if symbols else ""
    return paragraphs(" ".join(rules), run.runtime.advice, agent.prompt, _output_form(agent), variables)


def as_task(messages: list[Message], agent: CodeAgent[Any], run: Run, prefix: str) -> list[Message]:
    """Small models heed only what stands next to the task, so the essentials are said there again."""
    names = ", ".join(f"`{name}`" for name in run.symbols) if len(run.symbols) <= 3 else "what is loaded"
    lead = f"Using {names}, write code to answer: " if names else "Write code to answer: "
    kind = f" ({agent.output.name})" if agent.output else ""
    return with_text(messages, _prefix_note(prefix, agent.private) + lead, f"\nAssign the answer{kind} to `result`.")


def with_text(messages: list[Message], before: str, after: str) -> list[Message]:
    """The text joins the last turn, since some chat templates refuse two turns of the user in a row."""
    last = messages[-1]
    parts = (Text(before), *last.parts, Text(after))
    if all(isinstance(part, Text) for part in parts):
        parts = (Text(before + last.text + after),)
    return [*messages[:-1], Message(last.role, tuple(part for part in parts if part != Text("")))]


def _prefix_note(prefix: str, private: bool) -> str:
    """The prefix may change from run to run, so it goes with the task and not in the system prompt."""
    if not prefix:
        return ""
    if not private:
        return f"This code runs first, so do not repeat it:\n{fenced(prefix, 'python')}\n\n"
    tree = parse_quietly(prefix)
    return f"These are already defined too: {', '.join(sorted(names_bound(tree) if tree else ()))}\n\n"


def _output_form(agent: CodeAgent[Any]) -> str:
    if agent.output is None or agent.output.annotation in (int, float, str, bool):
        return ""
    described = agent.describer.describe_type(agent.output)
    return f"`result` must be {agent.output.name} (a dict will do for an object):\n{described}"
