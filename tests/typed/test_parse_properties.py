import json
from contextlib import suppress
from datetime import datetime
from typing import Any

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from codeagent.core.errors import NoAnswer, ParseError
from codeagent.typed import output_type, parse
from codeagent.typed.envelope import envelope_of
from codeagent.typed.streaming import ReplyWatcher
from tests.support.output_types import Book, Payment, Point, Query, Say, Shelf, Size, Tree, Wait

FRAGMENTS = [
    *"{}[](),:\"'\\ \n#“”.-",
    *["```", "```json\n", "<think>", "</think>", "</think>\n", "//", "/*", "*/", "...", "null", "True", "1", "1e9"],
    *['"title":', '"pages":', '"answer":', '"no_answer":', '"properties":', '"type":', '"count":', '"a"', "\\u", "x"],
    '{"title": "a", "pages": 1}',
]
TARGETS = [Book, list[Book], Query, Tree, Say | Wait, Point, Payment, Size, int, str, datetime, Any, dict[str, int]]
TARGETS += [list[str] | None, {"properties": {"title": {"type": "string"}}}]

fragments = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
texts = st.text(max_size=8) | fragments
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
keys = st.sampled_from(["title", "pages", "answer", "no_answer", "properties", "type", "count", "x", "at"]) | texts
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))
containers = st.lists(values, max_size=3) | st.dictionaries(keys, values, max_size=3)
books = st.builds(Book, title=texts, pages=st.integers(1))
shelves = st.builds(Shelf, label=texts, books=st.lists(books, max_size=3), first_owner=st.none() | texts)
spellings = st.sampled_from(
    [json.dumps, repr, lambda data: json.dumps(data, indent=1, ensure_ascii=False), lambda d: json.dumps({"data": d})]
)
decorations = st.sampled_from(
    ["%s", "```json\n%s\n```", "Sure [1], it's this: %s\nMore {help}?", '<think>{"label": [</think>\n%s']
)


@given(containers, st.sampled_from(["", "Here:\n```json\n"]), st.sampled_from([None, 1]))
def test_no_proper_prefix_of_an_object_or_list_parses(data, lead, indent):
    text = json.dumps(data, indent=indent)
    for end in range(len(text)):
        for target in (Any, list[Book], dict[str, Any]):
            with pytest.raises(ParseError):
                parse(lead + text[:end], target)


@settings(max_examples=300)
@given(shelves, spellings, decorations)
@example(Shelf(label="", books=[], first_owner="it's\xa0\U000101fe"), repr, "%s")
def test_decoration_never_changes_the_value(shelf, spell, decoration):
    assert parse(decoration % spell(shelf.model_dump()), Shelf) == shelf


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda data: json.dumps(data, indent=1)])
@pytest.mark.parametrize(
    ("target", "data"),
    [
        (Query, {"text": "red rug", "page_size": 5, "tags": ["a b", "c"], "until": "2025-01-02"}),
        (Tree, {"name": "a", "children": [{"name": "b", "children": [{"name": "c"}]}, {"name": "d"}]}),
        (list[Book], [{"title": "a", "pages": 12}, {"title": "b", "pages": 3}]),
        (list[list[int]], [[1, 2], [3, 4]]),
    ],
)
def test_a_lost_or_doubled_mark_gives_the_same_value_or_a_refusal(target, data, spell):
    text, meant = spell(data), output_type(target).validate(data)
    for at in (at for at, mark in enumerate(text) if mark in "{}[],:\"'"):
        for damaged in (text[:at] + text[at + 1 :], text[: at + 1] + text[at:]):
            with suppress(ParseError):
                assert parse(damaged, target) == meant, damaged


@given(containers)
def test_the_lenient_reader_agrees_with_json_on_valid_json(data):
    assert parse(f"Here:\n{json.dumps(data)}\nDone.", Any) == data


@settings(max_examples=400)
@given(fragments | values.map(json.dumps) | st.text())
def test_any_text_gives_a_valid_value_or_a_clean_error(text):
    for output in map(output_type, TARGETS):
        envelope, read = envelope_of(output), []
        with suppress(ParseError):
            read.append(parse(text, output))
        watcher = ReplyWatcher(envelope)
        for start in range(0, len(text), 5):
            list(watcher(text[start : start + 5]))
        with suppress(ParseError, NoAnswer):
            list(watcher.finish(parsed := envelope.read(text)))
            read.append(parsed.value)
        assert [output.validate(value) for value in read] == read
