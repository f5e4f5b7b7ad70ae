"""Runs that are killed at a random moment and resumed. A file, not the journal, says what really happened."""

import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from codeagent import ChatAgent, RunContext
from codeagent.core.errors import ErrorCode
from codeagent.testing import ScriptedModel, calls
from tests.support.ledgers import add_line
from tests.support.windows import PROCESSES

ROUNDS = 6
WORK_SECONDS = 0.001


@dataclass
class Shop:
    """Its model asks for two charges in each round, and at last adds up what they gave."""

    log: Path

    def note(self, line):
        add_line(self.log, line)

    def lines(self):
        return self.log.read_text().splitlines() if self.log.exists() else []

    def agent(self, store):
        return ChatAgent(ScriptedModel(self.reply), tools=[self.charge], store=store)

    def reply(self, request):
        results = [
            int(part.content) for message in request.messages if message.role == "tool" for part in message.parts
        ]
        self.note(f"model {len(results) // 2}")
        time.sleep(WORK_SECONDS)
        if len(results) == 2 * ROUNDS:
            return str(sum(results))
        return calls(*(("charge", {"amount": len(results) + extra}) for extra in (1, 2)))

    def charge(self, amount: int, context: RunContext):
        self.note(f"charge {amount} {context.idempotency_key}")
        time.sleep(WORK_SECONDS)
        return amount


def _charge_all(shop, store, run_id):
    shop.agent(store).run("Charge them all.", run_id=run_id, thread=run_id)
    os._exit(0)


def start_in_child(shop, store, run_id):
    child = PROCESSES.Process(target=_charge_all, args=[shop, store, run_id])
    child.start()
    return child


def kill_at_random(shop, store, run_id, random):
    """SIGKILL, a random time after a random call has begun. Says whether the run was still going."""
    child = start_in_child(shop, store, run_id)
    calls_begun = random.randint(1, 3 * ROUNDS - 2)
    while len(shop.lines()) < calls_begun and child.is_alive():
        time.sleep(0.0002)
    time.sleep(random.uniform(0, 4 * WORK_SECONDS))
    child.kill()
    child.join()
    return store.run(run_id).status != "succeeded"


def resume_and_check(shop, store, run_id):
    """Resume as an operator would, who looks up the calls in doubt. Gives the number of those."""
    before = shop.lines()
    agent = shop.agent(store)
    response = agent.resume(run_id)
    in_doubt = ()
    if response.error:
        assert response.error.code == ErrorCode.TOOL_OUTCOME_UNKNOWN, response.error
        in_doubt = response.error.pending
        charged = {key: int(amount) for _, amount, key in (line.split() for line in before if "charge" in line)}
        results = {call.step: charged[key] for call in in_doubt if (key := f"{run_id}/{call.step}") in charged}
        response = agent.resume(run_id, results=results, rerun=[c.step for c in in_doubt if c.step not in results])
    assert response.unwrap() == str(sum(range(1, 2 * ROUNDS + 1)))
    counts = Counter(" ".join(line.split()[:2]) for line in shop.lines())
    assert len(counts) == 3 * ROUNDS + 1, shop.lines()
    # The one call that may be made twice is a model call that was the last thing to begin.
    repeated = {line for line, count in counts.items() if count > 1}
    assert repeated <= ({before[-1]} if before[-1].startswith("model") else set())
    assert store.messages(run_id) == list(response.messages)
    return len(in_doubt)
