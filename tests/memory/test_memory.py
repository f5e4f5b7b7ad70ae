import multiprocessing
import pickle
import random
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone

import pytest

from codeagent import ConfigurationError, ModelError
from codeagent.core.errors import InputError
from codeagent.memory import Memory
from codeagent.search import terms
from codeagent.store import Store
from tests.support.model_server import ModelServer, Status


class Hashing:
    """Gives texts with the same words the same vector, and takes a hound for a dog."""

    def __init__(self, id="hashing", width=64):
        self.id, self.width, self.seen = id, width, []

    def embed(self, texts):
        self.seen += texts
        places = (
            [zlib.crc32(term.encode()) % self.width for term in terms(text.replace("hound", "dog"))] for text in texts
        )
        return [[each.count(at) for at in range(self.width)] for each in places]


def texts(found):
    return [each.text for each in found]


def test_a_text_comes_back_as_it_was_given(store, driver):
    memory, text = Memory(store), "Tea\0 with \ud800 'lemon' %s 茶"
    when = datetime(2023, 5, 31, 23, 30, tzinfo=timezone(timedelta(hours=-8)))
    id = driver.call(memory, "add", text, scope="acme", thread="t", when=when)
    memory.add("Coffee.", scope="acme", when=date(2023, 6, 1))
    for query in ("teas", "What was said in May?"):
        (found,) = driver.call(memory, "search", query, scope="acme")
        assert (found.id, found.text, found.when, found.thread, found.score > 0) == (id, text, when, "t", True)
    assert texts(memory.recent("acme")) == ["Coffee.", text]
    assert texts(memory.recent("acme", thread="t")) == [text]


def test_a_reply_is_found_by_its_question_only_within_a_thread():
    memory = Memory(":memory:")
    for text, thread in [
        ("What is your cat called?", "a"),
        ("Elsewhere.", "b"),
        ("Tom.", "a"),
        ("A cat.", None),
        ("Apart.", None),
    ]:
        memory.add(text, thread=thread)
    assert texts(memory.search("cat")) == ["A cat.", "What is your cat called?", "Tom."]


@pytest.mark.parametrize("other", [None, "ACME", "%"])
def test_nothing_is_reached_from_another_scope(store, other):
    memory = Memory(store, Hashing())
    id = memory.add("The secret.", scope="acme", thread="t")
    assert memory.search("secret", scope=other) == memory.recent(other) == []
    deletions = memory.forget(id, other), memory.forget_thread("t", other), memory.forget_all(other)
    assert not any((*deletions, store.delete_thread("t", scope=other)))
    assert texts(memory.search("secret", scope="acme")) == ["The secret."]


@pytest.mark.parametrize("embedder", [None, Hashing()], ids=["words", "vectors"])
def test_an_index_that_followed_the_changes_of_others_equals_a_new_one(store, store_url, embedder, monkeypatch):
    monkeypatch.setattr("codeagent.memory.rows.ROWS_PER_PAGE", 7)
    monkeypatch.setattr("codeagent.memory.rows.IDS_PER_COUNT", 5)
    chance, words = random.Random(0), ["tea", "dog", "oslo", "rain", "piano", "chess"]
    writer, ids = Memory(store), []
    with Store(store_url) as elsewhere:
        reader = Memory(elsewhere, embedder)
        for step in range(60):
            if step == 40:
                writer.forget_all()
            elif chance.random() < 0.7 or not ids:
                ids.append(writer.add(" ".join(chance.choices(words, k=3)), thread=chance.choice(["a", "b", None])))
            else:
                writer.forget(chance.choice(ids)) if chance.random() < 0.8 else store.delete_thread("a")
            if chance.random() < 0.5:
                query = chance.choice(words)
                followed, new = (
                    {each.id: each.score for each in one.search(query, limit=99)}
                    for one in (reader, Memory(store, embedder))
                )
                assert followed == pytest.approx(new, abs=1e-4)


def add_and_find(memory, writer):
    def one(number):
        id = memory.add(word := f"{writer}{'x' * number}q")
        return [each.id for each in memory.search(word)] == [id]

    with ThreadPoolExecutor(3) as pool:
        return all(pool.map(one, range(15)))


def test_concurrent_writers_each_find_what_they_added(store):
    memory = Memory(store)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        others = [pool.submit(add_and_find, memory, writer) for writer in "ab"]
        assert add_and_find(memory, "c") and all(each.result() for each in others)
    assert len(memory.search(str(datetime.now(UTC).year), limit=99)) == 45


@pytest.mark.parametrize("way", ["forget", "thread", "all"])
def test_what_is_forgotten_is_not_left_in_the_files(tmp_path, way):
    memory = Memory(tmp_path / "m.db", Hashing())
    id = memory.add("Canary one.", thread="t")
    ways = {
        "forget": lambda: memory.forget(id),
        "thread": lambda: memory.store.delete_thread("t"),
        "all": memory.forget_all,
    }
    assert memory.search("canary") and ways[way]() and not ways[way]()
    assert memory.search("canary") == []
    memory.store.close()
    assert not any(b"Canary" in each.read_bytes() for each in tmp_path.iterdir())


def test_each_text_is_embedded_once_for_each_embedder(store):
    Memory(store).add("My dog barks.")
    first, again, other = Hashing(), Hashing(), Hashing("other", 32)
    Memory(store, first).add("It rains.")
    for embedder in (first, again, other):
        assert texts(Memory(store, embedder).search("hound", limit=1)) == ["My dog barks."]
    assert [len(each.seen) for each in (first, again, other)] == [3, 1, 3]


def test_another_model_under_an_embedders_name_spoils_nothing(store):
    memory = Memory(store, embedder := Hashing())
    memory.add("My dog barks.")
    Memory(store, Hashing(width=32)).add("It rains.")
    for embedder.width in (64, 48, 64):
        assert texts(memory.search("hound")) == ["My dog barks.", "It rains."]
    assert Memory(store, again := Hashing()).search("hound") and again.seen == ["hound"]


@pytest.mark.parametrize(("provider", "path"), [("compatible", "/v1/embeddings"), ("ollama", "/v1/embeddings")])
def test_a_providers_endpoint_embeds(provider, path):
    def reply(request):
        rows = [{"index": at, "embedding": row} for at, row in enumerate(Hashing().embed(request.body["input"]))]
        return Status(200, {"data": rows[::-1]})

    with ModelServer(Status(503), reply, reply, Status(200, {"data": []})) as server:
        plain = Memory(":memory:")
        for text in ("It rains.", "My dog barks."):
            plain.add(text)
        memory = Memory(plain.store, server.model(provider, api_key="key"))
        assert texts(memory.search("hound", limit=1)) == ["My dog barks."]
        assert (server.requests[-1].path, server.requests[-1].body["model"]) == (path, "test")
        with pytest.raises(ModelError, match="did not give a row"):
            memory.add("Lost?")
        assert len(memory.recent()) == 2


def test_minilm_finds_by_meaning(tmp_path):
    memory = pickle.loads(pickle.dumps(Memory(tmp_path / "m.db", "local")))
    try:
        for text in ("The invoice is overdue.", "My puppy chews shoes.", "We flew to Rome \ud800. " * 2000):
            memory.add(text)
    except ConfigurationError as error:
        pytest.skip(str(error))
    assert texts(memory.search("Which pet do I have?", limit=1)) == ["My puppy chews shoes."]


@pytest.mark.parametrize(
    "call",
    [
        lambda memory: memory.add(" "),
        lambda memory: memory.add(b"bytes"),
        lambda memory: memory.add("x" * 100_001),
        lambda memory: memory.add("x", when="last week"),
        lambda memory: memory.add("x", when=5),
        lambda memory: memory.add("x", scope=""),
        lambda memory: memory.add("x", thread=""),
        lambda memory: memory.search(None),
        lambda memory: memory.search("x", limit=-1),
        lambda memory: memory.forget("1"),
        lambda memory: Memory(memory.store, "anthropic:x"),
        lambda memory: Memory(None),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises((InputError, ConfigurationError)):
        call(memory := Memory(":memory:"))
    assert memory.recent() == []
