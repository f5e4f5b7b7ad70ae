"""Long-term memory: what a search finds in LoCoMo's conversations, its speed beside mem0, and 100,000 memories.

mem0 is installed into $MEM0_FOLDER, apart from the project's packages, unless it is there already.
"""

import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import sqlalchemy as sa

from benchmarks.measure import compare, read_cases, report
from codeagent.memory import Memory
from codeagent.memory.embedders import MiniLM, unit_vectors
from codeagent.memory.rows import memory_row
from codeagent.store.tables import memories, vectors

MEM0_FOLDER = Path(os.environ.get("MEM0_FOLDER") or Path.home() / ".cache" / "codeagent-bench" / "mem0")
MANY = 100_000


def said_at(turn):
    return datetime.strptime(turn["date"], "%I:%M %p on %d %B, %Y")


def our_search(memory, turns, scope):
    ids = {memory.add(each["text"], scope, str(each["part"]), said_at(each)): each["id"] for each in turns}
    return lambda query: [ids[each.id] for each in memory.search(query, scope)]


def mem0_search(turns, folder):
    """Raw turns, in its default vector store. It asks no model, and so needs no key."""
    os.environ.update(MEM0_TELEMETRY="False", MEM0_DIR=str(folder))
    if not (MEM0_FOLDER / "mem0").is_dir():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--target", MEM0_FOLDER, "mem0ai==2.2.1"], check=True
        )
    sys.path.append(str(MEM0_FOLDER))
    logging.getLogger("mem0").setLevel(logging.ERROR)
    import mem0

    unused = {"provider": "openai", "config": {"api_key": "unused"}}
    vector_store = {"provider": "qdrant", "config": {"path": str(folder / "qdrant"), "embedding_model_dims": 384}}
    config = {"llm": unused, "embedder": unused, "vector_store": vector_store, "history_db_path": ":memory:"}
    peer = mem0.Memory.from_config(config)
    peer.embedding_model = SimpleNamespace(embed=lambda text, _action=None: unit_vectors(MiniLM(), [text])[0].tolist())
    for each in turns:
        peer.add(each["text"], user_id="user", metadata={"turn": each["id"]}, infer=False)

    def search(query):
        return [
            each["metadata"]["turn"] for each in peer.search(query, top_k=10, filters={"user_id": "user"})["results"]
        ]

    return search


def timed(work, *arguments):
    """The result and the milliseconds of processor time."""
    started = time.process_time()
    return work(*arguments), (time.process_time() - started) * 1000


def locomo(conversations, folder):
    words, both = Memory(folder / "words.db"), Memory(folder / "both.db", "local")
    recalls, times = ({name: [] for name in ("words", "both", "mem0")} for _ in range(2))
    for number, conversation in enumerate(conversations):
        turns, scope = conversation["turns"], str(number)
        searches = {"words": our_search(words, turns, scope), "both": our_search(both, turns, scope)}
        searches["mem0"] = mem0_search(turns, folder / scope)
        for question in conversation["questions"]:
            for name, search in searches.items():
                found, ms = timed(search, question["question"])
                recalls[name].append(statistics.mean(each in found for each in question["evidence"]))
                times[name].append(ms)
    recall = {name: statistics.mean(each) for name, each in recalls.items()}
    ms = {name: statistics.median(each) for name, each in times.items()}
    work = f"LoCoMo, evidence recall at 10 over {len(recalls['words'])} questions"
    report(f"{work}, no embeddings", f"{recall['words']:.3f}", f"{ms['words']:.2f} ms a search")
    report(
        f"{work}, with MiniLM", f"{recall['both']:.3f}", f"mem0 on raw turns, without its extras: {recall['mem0']:.3f}"
    )
    compare("Search one conversation with MiniLM, in processor time", "ms", ms["both"], {"mem0": ms["mem0"]})


def many_memories(conversations, folder):
    """Real turns drawn at random. Their stored vectors are random, which changes nothing in the time of a search."""
    chance, turns = random.Random(0), [turn for each in conversations for turn in each["turns"]]
    database = Memory(folder / "many.db").store.database
    with database.changing(None) as connection:
        drawn = enumerate(chance.choices(turns, k=MANY))
        connection.execute(
            memories.insert(), [memory_row(each["text"], None, str(at // 20), said_at(each)) for at, each in drawn]
        )
        rows = zip(
            connection.scalars(sa.select(memories.c.id)).all(),
            np.random.default_rng(0).normal(0, 384**-0.5, (MANY, 384)).astype("<f4"),
            strict=True,
        )
        connection.execute(
            vectors.insert(), [{"memory": id, "embedder": MiniLM.id, "vector": row.tobytes()} for id, row in rows]
        )
    questions = chance.sample([each["question"] for one in conversations for each in one["questions"]], 100)
    for name, embedder in (("no embeddings", None), ("with MiniLM", "local")):
        memory = Memory(folder / "many.db", embedder)
        _, first = timed(memory.search, "first")
        times = sorted(timed(memory.search, each)[1] for each in questions)
        memory.forget(memory.add("A new memory."))
        _, after = timed(memory.search, questions[0])
        figure = f"{statistics.median(times):.1f} ms; the slowest of 100, {times[-1]:.1f} ms"
        beside = f"the first in a process {first / 1000:.1f} s; the first after a deletion {after:.0f} ms"
        report(f"Search {MANY:,} memories, {name}, in processor time", figure, beside)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for benchmark in (locomo, many_memories):
            benchmark(read_cases("locomo/conversations.jsonl"), Path(temporary))
