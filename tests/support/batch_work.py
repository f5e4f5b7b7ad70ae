"""Agents for batches that run in other processes, which must be able to import their parts."""

import os
import signal
from pathlib import Path

from codeagent import ChatAgent, CodeAgent, RunContext
from codeagent.testing import ScriptedModel, calls


def visit(text: str, ctx: RunContext[str]) -> int:
    """Kills its own process the first time that the text is "die". The context is a scratch folder."""
    marker = Path(ctx.context) / "died"
    if text == "die" and not marker.exists():
        marker.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    return os.getpid()


def _chat(request):
    text = request.messages[0].text
    if len(request.messages) == 1:
        return calls(("visit", {"text": text}))
    return f"{text} {request.messages[-1].parts[0].content}"


def _code(request):
    text = request.messages[-1].text.splitlines()[0].split()[-1]  # The input ends the first line of the task.
    return f"```python\ntext = {text!r}\nresult = f'{{text}} {{visit(text)}}'\n```"


def chat_agent(**options):
    """Answers with its input and the id of the process that ran it."""
    return ChatAgent(ScriptedModel(_chat), tools=[visit], **options)


def code_agent(**options):
    return CodeAgent(ScriptedModel(_code), tools=[visit], output_type=str, **options)
