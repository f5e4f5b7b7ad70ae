"""The store on both databases: killed runs, long threads, and what the journal costs."""

import random
import tempfile
from pathlib import Path

from benchmarks.measure import median_ms, report
from codeagent import ChatAgent, Message
from codeagent.core.history import Turn
from codeagent.store import Store
from codeagent.testing import ScriptedModel, calls
from tests.support.crashes import Shop, kill_at_random, resume_and_check
from tests.support.databases import postgres_cluster

KILLS = 100
ROUNDS = 20
SENTENCE = "The quick brown fox jumps over the lazy dog. "


def killed_runs(name, store, folder):
    chance, shops = random.Random(0), {}
    while len(shops) < KILLS:
        run_id = f"{name}-{chance.getrandbits(64):x}"
        if kill_at_random(shop := Shop(folder / run_id), store, run_id, chance):
            shops[run_id] = shop
    in_doubt = [resume_and_check(shop, store, run_id) for run_id, shop in shops.items()]
    figure = f"{len(in_doubt)} right, with no finished call lost or repeated"
    report(f"{name}: {KILLS} runs killed and resumed", figure, f"{sum(map(bool, in_doubt))} reported a call in flight")


def long_threads(name, store):
    """With the long messages, both threads fill the context window. With the short ones, only the long thread does."""
    for label, text in (("540", SENTENCE * 12), ("45", SENTENCE)):
        short, long = (continue_ms(store, text, messages) for messages in (100, 10_000))
        report(
            f"{name}: continue a thread of 10,000 messages of {label} bytes",
            f"{long:.1f} ms",
            f"of 100: {short:.1f} ms",
        )


def continue_ms(store, text, messages):
    thread = f"{len(text)}-{messages}"
    key = store.thread_rows.open(thread, None)
    with store.database.transaction() as connection:
        for _ in range(messages // 2):
            store.thread_rows.add_turn(connection, key, Turn((Message.user(text), Message.assistant(text))))
    agent = ChatAgent(ScriptedModel(lambda request: text), store=store)
    return median_ms(lambda: agent.answer(text, thread=thread), 11)


def journal_cost(name, store):
    def add(a: int, b: int):
        return a + b

    def run_ms(store, rounds):
        def reply(request):
            return (
                "done" if len(request.messages) > 2 * rounds else calls(("add", {"a": len(request.messages), "b": 1}))
            )

        agent = ChatAgent(ScriptedModel(reply), tools=[add], store=store)
        return median_ms(lambda: agent.answer("Add."), 15)

    one_step, many_steps = (run_ms(store, rounds) - run_ms(None, rounds) for rounds in (0, ROUNDS))
    per_step = (many_steps - one_step) / (2 * ROUNDS)
    report(f"{name}: the journal's cost per step", f"{per_step:.2f} ms", f"a whole run of one step: {one_step:.2f} ms")


def main():
    with tempfile.TemporaryDirectory() as folder, postgres_cluster(durable=True) as postgres:
        for name, url in (("SQLite", Path(folder, "store.db")), ("PostgreSQL", postgres)):
            with Store(url, lease_seconds=1) as store:
                journal_cost(name, store)
                long_threads(name, store)
                killed_runs(name, store, Path(folder))


if __name__ == "__main__":
    main()
