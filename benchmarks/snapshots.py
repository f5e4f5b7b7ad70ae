"""What a fix and a further question cost, now that both start from a fork."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import smolagents

from benchmarks.measure import compare, median_ms, report
from codeagent import Analyst, CodeAgent
from codeagent.testing import ScriptedModel

GROUPBY = "df.groupby('city')['price'].mean().to_dict()"
PAUSE = 0.1  # Seconds between questions. A real model leaves more.


class Peer(smolagents.Model):
    def generate(self, messages, **_):
        return smolagents.ChatMessage(role="assistant", content=f"<code>final_answer({GROUPBY})</code>")


def fix_ms(seconds):
    """The median time from one typo to the next, after a look that took this long."""
    asked = []

    def reply(_):
        asked.append(time.perf_counter())
        look = f"import time\ntime.sleep({seconds})\nn = 1"
        return look if len(asked) == 1 else "result = n" if len(asked) == 23 else "result = typo"

    CodeAgent(ScriptedModel(reply), output_type=int, fix_iterations=30).answer("?")
    return statistics.median(np.diff(asked[1:])) * 1000


def rides(folder, rows):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"city": random.choice(["Lisbon", "Porto", "Braga"], rows), "price": random.gamma(3, 4, rows)})
    table.to_csv(path := Path(folder, f"{rows}.csv"), index=False)
    return path


def question_ms(path, code, pause=PAUSE):
    analyst = Analyst(path, model=ScriptedModel(lambda _: f"result = {code}"))
    return median_ms(lambda: analyst.answer("?"), 31, warmups=3, pause=pause)


def peer_ms(path):
    agent, table = smolagents.CodeAgent([], Peer(), verbosity_level=smolagents.LogLevel.OFF), pd.read_csv(path)
    return median_ms(lambda: agent.run("?", additional_args={"df": table}), 31, warmups=3, pause=PAUSE)


def conversation_ms():
    model, times = ScriptedModel(lambda _: f"v{len(times)} = {len(times)}\nresult = v0 + 1"), []
    with CodeAgent(model).conversation() as chat:
        for number in range(410):
            started = time.perf_counter()
            chat.ask(f"Question {number}")
            times.append((time.perf_counter() - started) * 1000)
    return statistics.median(times[1:22]), statistics.median(times[389:])


def main():
    instant, slow = fix_ms(0), fix_ms(10)
    report("A fix after a step of 10 s", f"{slow:.1f} ms", f"after an instant step: {instant:.1f} ms")
    with tempfile.TemporaryDirectory() as folder:
        paths = [rides(folder, rows) for rows in (1000, 1_000_000)]
        asked = {"A further question to an `Analyst` on a million rows": PAUSE, "The same, back to back": 0}
        for work, pause in asked.items():
            small, large = (question_ms(path, "len(df)", pause) for path in paths)
            report(work, f"{large:.1f} ms", f"on 1,000: {small:.1f} ms")
        path = rides(folder, 100_000)
        compare("A further groupby on 100,000 rows", "ms", question_ms(path, GROUPBY), {"smolagents": peer_ms(path)})
    first, last = conversation_ms()
    report("Questions 390 to 410 of a conversation", f"{last:.1f} ms each", f"2 to 22: {first:.1f} ms")


if __name__ == "__main__":
    main()
