import itertools
import json
import pickle
import random
from datetime import UTC, datetime

import pytest

from codeagent import ChatAgent, ParseError
from codeagent.core.errors import InputError
from codeagent.memory import Memory, Node
from codeagent.testing import ScriptedModel, calls


@pytest.fixture
def graph(store):
    return Memory(store).graph


def words(edges):
    return [str(each) for each in edges]


def test_a_node_has_one_type_and_many_names(graph, driver):
    driver.call(graph, "add_edge", "the countess", "Works at", "Acme")
    graph.add_node("Ada Lovelace", "Person", aliases=["Ada", "The  Countess"])
    graph.add_node("Bob", "person")
    assert graph.nodes("person")[0] == Node("Ada Lovelace", "person", ("Ada", "The Countess"))
    assert words(driver.call(graph, "edges", "ADA", relations=["worksAt"])) == ["Ada Lovelace works_at Acme"]
    with pytest.raises(InputError, match="names the person 'Ada Lovelace'"):
        graph.add_node("Bob", aliases=["Bobby", "ada"])
    assert graph.forget_node("ada") and graph.nodes() == [Node("Bob", "person", ())]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_a_fact_supersedes_the_earlier_one_in_whatever_order_they_arrive(graph, order):
    homes = [("Oslo", "2020-01-01"), ("Bergen", "2022-01-01"), ("Oslo", "2024-01-01")]
    ids = {at: graph.add_edge("Ada", "lives_in", homes[at][0], since=homes[at][1], replaces=True) for at in order}
    graph.add_edge("Ada", "lives_in", "Rome", since="2025-01-01", until="2025-02-01")
    times = ("2019-12-31", "2021-12-31", "2022-01-01", "2025-01-15", None)
    assert [[each.object for each in graph.edges(at=at)] for at in times] == [
        [],
        ["Oslo"],
        ["Bergen"],
        ["Oslo", "Rome"],
        ["Oslo"],
    ]
    assert [each.until and each.until.year for each in graph.edges(history=True)] == [2022, 2024, None, 2025]
    assert graph.forget_edge(ids[2]) and words(graph.edges()) == ["Ada lives_in Bergen"]


def test_a_fact_ends_and_an_inference_overrules_nothing_stated(graph):
    for liked in ("tea", "tea", "jazz"):
        graph.add_edge("Ada", "likes", liked, source="chat\0")
    graph.add_edge("Ada", "likes", "rain", inferred=True, replaces=True)
    assert words(graph.edges()) == ["Ada likes tea", "Ada likes jazz", "Ada likes rain (inferred)"]
    graph.end_edge("Ada", "likes", "tea")
    assert [(each.object, each.source) for each in graph.edges(inferred=False)] == [("jazz", "chat\0")]


def test_traversal_and_inference(graph):
    graph.add_node("Bob", "person")
    graph.add_edge("Ada", "works_at", "Acme", confidence=0.8)
    graph.add_edge("Bob", "works_at", "Acme")
    graph.add_edge("Acme", "is_in", "Oslo", confidence=0.5)
    ada, bob, oslo = "Ada works_at Acme", "Bob works_at Acme", "Acme is_in Oslo"
    assert words(graph.traverse("Ada")) == [ada]
    assert words(graph.traverse("Ada", 2)) == [ada, oslo, bob]
    assert words(graph.traverse("Ada", 9, "out")) == [ada, oslo]
    assert words(graph.traverse("Oslo", 2, "in")) == [oslo, ada, bob]
    assert (
        words(graph.traverse("Ada", 2, min_confidence=0.6))
        == words(graph.traverse("Ada", 2, relations="works_at"))
        == [ada, bob]
    )
    assert words(graph.traverse("Acme", types=["person"])) == words(graph.edges("Acme", types=["person"])) == [bob]
    assert graph.traverse("Nobody") == graph.paths("Ada", "Nobody") == graph.paths("Ada", "Bob", direction="out") == []
    assert [words(path) for path in graph.paths("Ada", "Bob")] == [[ada, bob]]
    first, _ = graph.infer("works_at", "is_in", "works_in")
    assert (str(first), first.confidence, first.source) == ("Ada works_in Oslo (inferred)", 0.4, f"{ada}; {oslo}")


@pytest.mark.parametrize("seed", range(5))
def test_paths_are_all_the_simple_ones_shortest_first(seed):
    graph, pairs = Memory(":memory:").graph, random.Random(seed).sample(list(itertools.product("abcdef", repeat=2)), 18)
    for subject, object in pairs:
        graph.add_edge(subject, "to", object)
    ways = (["a", *between, "f"] for length in range(4) for between in itertools.permutations("bcde", length))
    expected = [way for way in ways if set(itertools.pairwise(way)) <= set(pairs)]
    found = [["a", *(each.object for each in path)] for path in graph.paths("a", "f", direction="out", limit=99)]
    assert sorted(found) == sorted(expected) and list(map(len, found)) == list(map(len, expected))


def test_nothing_is_reached_from_another_scope(graph):
    id = graph.add_edge("Ada", "lives_in", "Oslo", scope="acme")
    assert (
        graph.nodes()
        == graph.edges()
        == graph.edges("Ada")
        == graph.traverse("Ada")
        == graph.paths("Ada", "Oslo")
        == []
    )
    assert not graph.forget_edge(id) and not graph.forget_node("Ada")
    graph.add_edge("Ada", "lives_in", "Rome", replaces=True)
    assert words(graph.edges(scope="acme")) == ["Ada lives_in Oslo"]


def fact(relation, object, change, **more):
    given = {"subject": "Ada", "subject_type": "person", "object_type": "place"}
    return given | {"relation": relation, "object": object, "change": change} | more


def test_extracted_facts_go_with_their_text(store):
    memory = Memory(store)
    replies = [[fact("lives_in", "Oslo", "replaces")], [fact("lives_in", " ", "adds")]]
    replies.append([fact("lives in", "Bergen", "replaces", since="2024-03-01"), fact("visits", "Norway", "adds")])
    model = ScriptedModel(list(map(json.dumps, replies)))
    memory.graph.extract("Ada lives in Oslo.", model, when="2020-01-01")
    moved, guessed = memory.graph.extract("Ada moved to Bergen in March.", model, when="2024-06-01")
    assert "fit: lives_in." in model.requests[1].messages[0].text
    assert (moved.since, moved.source, guessed.inferred) == (
        datetime(2024, 3, 1, tzinfo=UTC),
        "Ada moved to Bergen in March.",
        True,
    )
    assert memory.graph.edges() == [moved, guessed]
    assert memory.forget(moved.memory) and words(memory.graph.edges()) == ["Ada lives_in Oslo"]
    assert memory.graph.nodes() == [Node("Ada", "person", ()), Node("Oslo", "place", ())]
    with pytest.raises(ParseError):
        memory.graph.extract("Ada sings.", ScriptedModel(lambda _: "?"))
    assert len(memory.recent()) == 1


def test_a_name_keeps_its_joiners(graph):
    graph.add_edge(name := "علی\u200cرضا", "likes", "tea")
    assert [each.subject for each in graph.edges(name)] == [name]


def extract(graph, text, *facts, when=None):
    return graph.extract(text, ScriptedModel([json.dumps(facts)]), when=when)


def test_the_facts_of_one_text_do_not_replace_each_other(graph):
    graph.add_edge("Ada", "works_at", "Orbit", since="2020-01-01")
    extract(graph, "Ada is now at Acme and Bolt.", *(fact("works_at", each, "replaces") for each in ("Acme", "Bolt")))
    assert words(graph.edges()) == ["Ada works_at Acme", "Ada works_at Bolt"]


def test_what_happened_today_supersedes_what_was_said_that_morning(graph):
    extract(graph, "Ada lives in Oslo.", fact("lives_in", "Oslo", "replaces"), when="2024-03-01T09:00")
    moved = fact("lives_in", "Bergen", "replaces", since="2024-03-01")
    extract(graph, "Ada moved to Bergen today.", moved, when="2024-03-01T17:00")
    assert words(graph.edges()) == ["Ada lives_in Bergen"]


def test_a_fact_below_the_floor_supersedes_nothing(graph):
    graph.add_edge("Ada", "lives_in", "Oslo", since="2020-01-01")
    graph.add_edge("Ada", "lives_in", "Rome", replaces=True, confidence=0.1)
    assert words(graph.edges()) == ["Ada lives_in Rome"]
    for (sure,) in (graph.edges(min_confidence=0.5), graph.traverse("Ada", min_confidence=0.5)):
        assert (sure.object, sure.until) == ("Oslo", None)


def test_an_alias_does_not_swallow_a_node_of_another_type(graph):
    extract(graph, "Ada lives in Paris.", fact("lives_in", "Paris", "adds"))
    with pytest.raises(InputError, match="names the place 'Paris'"):
        graph.add_node("Paris Hilton", "person", aliases=["Paris"])
    with pytest.raises(InputError, match="aliases=5"):
        graph.add_node("Paris Hilton", aliases=5)
    graph.add_node("Ada Lovelace", "person", aliases=["Ada"])
    assert words(graph.edges()) == ["Ada Lovelace lives_in Paris"]


@pytest.mark.parametrize("scope", ["acme", "anonymous"])
def test_an_agents_tools_work_in_its_scope_and_thread(store, graph, driver, scope):
    asked = [
        ("add_fact", {"subject": "Ada", "relation": "lives_in", "object": "Oslo"}),
        ("find_facts", {"name": "ada"}),
        ("find_paths", {"start": "Oslo", "end": "Ada"}),
        ("find_facts", {"name": "Adda"}),
        ("find_facts", {"name": "Ada", "on": "soon"}),
    ]
    model = ScriptedModel([*map(calls, asked), "Done."])
    agent = ChatAgent(model, tools=pickle.loads(pickle.dumps(graph.tools())), store=store)
    messages = driver.run(agent, "Go.", scope=scope, thread="t").messages
    results = [each.parts[0].content for each in messages if each.role == "tool"]
    expected = ["Recorded", "Ada lives_in Oslo", "Ada lives_in Oslo", "['Ada']", "is not a time"]
    assert all(
        (wanted if scope == "acme" else "without an identity") in got
        for wanted, got in zip(expected, results, strict=True)
    )
    assert graph.edges() == [] and store.delete_thread("t", scope=scope) and graph.nodes(scope=scope) == []
    assert [each.name for each in graph.tools(read_only=True)] == ["find_facts", "find_paths"]


@pytest.mark.parametrize(
    "options",
    [
        {"confidence": 2},
        {"confidence": float("nan")},
        {"until": "2001-01-01"},
        {"since": "x"},
        {"source": 1},
        {"thread": ""},
    ],
)
def test_a_bad_edge_leaves_nothing(options):
    graph = Memory(":memory:").graph
    with pytest.raises(InputError):
        graph.add_edge("Ada", "likes", "tea", **options)
    assert graph.nodes() == []
