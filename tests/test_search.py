import math
import random

import pytest

from codeagent.search import Index, terms


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("Which customers ordered?", "customer_orders"),
        ("shipping", "orderShipped"),
        ("server", "HTTPServerError"),
        ("id", "userIDs"),
        ("postgresql", "PostgreSQL"),
        ("2024", "sales2024"),
        ("cafe", "Cafés"),
        ("STRASSE", "Straße"),
        ("销售", "每月销售额"),
        ("बिक्री", "कुल बिक्री"),
        ("बिल्लियों", "मेरी बिल्ली"),
        ("고양이 이름", "제 고양이는 톰입니다"),
        ("Как зовут кошку?", "У меня есть кошка"),
        ("γάτας", "Η γάτα μου"),
        ("كتاب", "الكِتَاب"),
        ("שלום", "שָׁלוֹם"),
    ],
)
def test_a_text_is_found_by_another_form_of_its_words(query, text):
    assert [key for key, _ in Index({"other": "the weather बारिश", "wanted": text}).search(query)] == ["wanted"]


def test_stop_words_and_empty_texts_find_nothing():
    assert Index({1: "what is the", 2: ""}).search("what is the") == Index().search("sales") == []


def test_texts_are_replaced_and_removed_as_if_they_had_never_been_there():
    index = Index({"a": "red apples", "b": "green apples and pears", "c": "pears"})
    index.add("a", "plums")
    index.remove("c")
    index.remove("never there")
    fresh = Index({"b": "green apples and pears", "a": "plums"})
    assert len(index) == 2
    assert index.search("red apple pear plum") == fresh.search("red apple pear plum") != []


@pytest.mark.parametrize("seed", range(5))
def test_the_ranking_is_that_of_the_plain_formula(seed):
    draw = random.Random(seed)
    words = [f"w{letter}{other}" for letter in "bcdfg" for other in "klmnpqr"]

    def text(most):
        return " ".join(draw.choices(words, [1 / rank**2 for rank in range(1, 36)], k=draw.randint(1, most)))

    texts = [text(12) for _ in range(300)]
    index, stems = Index(dict(enumerate(texts))), [terms(each) for each in texts]
    average = sum(map(len, stems)) / len(stems)
    for _ in range(20):
        query, expected = text(8), [0.0] * len(texts)
        for term in set(terms(query)):
            holders = sum(term in each for each in stems)
            rarity = math.log(1 + (len(stems) - holders + 0.5) / (holders + 0.5))
            for key, each in enumerate(stems):
                count = each.count(term)
                expected[key] += rarity * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(each) / average))
        everything = index.search(query, None)
        assert dict(everything) == pytest.approx({key: score for key, score in enumerate(expected) if score})
        assert everything == sorted(everything, key=lambda hit: (-hit[1], hit[0]))
        assert index.search(query, 3) == everything[:3]
