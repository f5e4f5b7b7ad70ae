"""Two views written side by side, and then weighed. Set CODEAGENT_MODEL, such as to ollama:NAME, and run this file."""

from codeagent import ChatAgent
from codeagent.core.events import Finished, TaskChanged
from codeagent.teams import Plan, Task

adviser = ChatAgent(name="adviser", prompt="Answer in one sentence.")
plan = Plan(
    [
        Task("for", adviser, instructions="Give the best reason to do it."),
        Task("against", adviser, instructions="Give the best reason not to do it.", priority="high"),
        Task("verdict", adviser, after=["for", "against"], instructions="Weigh the two reasons, and decide."),
    ]
)
print(plan.diagram())

for event in plan.stream("Should our bakery open on Sundays?"):
    if isinstance(event, TaskChanged):
        print(f"{event.task}: {event.status}")
    elif isinstance(event, Finished):
        print(event.response.unwrap()["verdict"])
