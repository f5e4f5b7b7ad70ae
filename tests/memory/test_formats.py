"""Stores of the released format gain memories, and those of format 3 keep theirs."""

import sqlite3
from contextlib import closing
from pathlib import Path

from codeagent import ChatAgent
from codeagent.memory import Memory, Node
from codeagent.testing import ScriptedModel

TESTS = Path(__file__).parents[1]


class Stored:
    """Embeds only queries, so every memory's vector must come from the fixture."""

    id = "fixture"

    def embed(self, texts):
        assert texts == ["drink"]
        return [[0, 1]]


def opened(fixture, tmp_path, embedder=None):
    with closing(sqlite3.connect(tmp_path / "old.db")) as file:
        file.executescript((TESTS / fixture).read_text())
    return Memory(tmp_path / "old.db", embedder)


def test_a_store_of_format_2_gains_memories(tmp_path):
    memory = opened("store/fixtures/format_2_runs.sql", tmp_path)
    id = memory.add("Tea.", thread="desk")
    assert [each.id for each in memory.search("tea")] == [id] and memory.store.messages("desk")
    assert memory.store.delete_thread("desk") and memory.recent() == []


def test_format_3_opens_whole(tmp_path):
    memory = opened("memory/fixtures/format_3.sql", tmp_path, Stored())
    (found,) = memory.search("drink", "acme", limit=1)
    assert (found.text, found.when.isoformat()) == ("I like tea.", "2026-05-08T09:00:00+02:00")
    assert memory.graph.nodes("person", scope="acme") == [Node("Ada Lovelace", "person", ("Ada",))]
    edges = memory.graph.edges("ada", scope="acme", history=True)
    assert [(each.object, each.until and each.until.year) for each in edges] == [("Oslo", 2024), ("Bergen", None)]
    replayed = ChatAgent(ScriptedModel([]), store=memory.store, memory=memory).replay("r", scope="acme")
    assert replayed.content == "Green." and "I like tea." in replayed.messages[0].text
