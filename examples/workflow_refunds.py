"""A refund that waits for approval. Set CODEAGENT_MODEL, such as to ollama:NAME, and run this file."""

from pydantic import BaseModel

from codeagent import ChatAgent, ParsedAgent, RunContext, RunPaused, Store
from codeagent.store import pause
from codeagent.teams import AskApproval, Flow, Run, step, workflow


class Claim(BaseModel):
    order: int
    dollars: float


store = Store("refunds.db")
reader = ParsedAgent(Claim, name="reader")
writer = ChatAgent(name="writer", prompt="Tell the customer this news, in one friendly sentence.")


@step(retries=2)
def pay(claim: Claim, call: RunContext) -> None:
    print(f"Paying ${claim.dollars:.2f} for order {claim.order}, under the key {call.idempotency_key}.")


@workflow(store=store, approver=pause)
def refund(ticket: str, run: Run) -> Flow[str]:
    claim = (yield from reader.subflow(ticket, run)).obj
    if claim.dollars > 50 and not (yield from AskApproval("refund", claim.model_dump())):
        return (yield from writer.subflow(f"Order {claim.order} cannot be refunded.", run))
    yield from pay(claim)
    return (yield from writer.subflow(f"Order {claim.order} has been refunded.", run))


response = refund.run("The kettle of order 4417 arrived broken. Please give me my $80 back.")
if isinstance(response.error, RunPaused):  # From here on, it could be another process on another day.
    for request in store.pending(response.run_id):
        print("Approving", request.asked)
        store.approve(response.run_id, request.step)
    response = refund.resume(response.run_id)
print(response.unwrap())
print(store.diagram(response.run_id))
