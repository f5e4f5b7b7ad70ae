"""A support team that hands a customer on. Set CODEAGENT_MODEL, such as to ollama:NAME, and run this file."""

import tempfile

from codeagent import ChatAgent, Store
from codeagent.core.events import Activity, Event, HandedOff
from codeagent.teams import Team


def show(event: Event) -> None:
    if isinstance(event, HandedOff):
        print(f"  {event.source} hands over to {event.target}")
    elif isinstance(event, Activity) and event.depth:
        print(f"  {event.agent} is {event.state}")


triage = ChatAgent(name="triage", prompt="You greet customers. You handle no billing or technical questions.")
billing = ChatAgent(name="billing", prompt="You answer questions on charges and refunds. A refund takes 5 days.")
tech = ChatAgent(name="tech", prompt="You solve technical problems with the app.")

with tempfile.TemporaryDirectory() as folder, Store(f"{folder}/support.db") as store:
    team = Team([triage, billing, tech], prompt="Reply in one sentence.", store=store, on_event=show)
    for question in ("I was charged twice this month. Can I get a refund?", "How long will that take?"):
        print(question)
        print(team.answer(question, thread="ada"))
