import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import IntEnum
from typing import Annotated, Any, Literal

import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from codeagent.core.errors import ParseError
from codeagent.typed import output_type, parse, parse_with_repairs
from codeagent.typed.context import as_in_format
from codeagent.typed.lenient import MAX_DEPTH
from codeagent.typed.parser import MAX_CHARACTERS
from tests.support.output_types import Book, Cat, Dog, Pair, Payment, Point, Query, Say, Shelf, Size, Tree, Wait
from tests.typed.fixtures.reply_types import TYPES, read_replies

EMMA = '{"title": "Emma", "pages": 474}'
DUNE = '{"title": "Dune", "pages": 412}'
emma, dune = Book(title="Emma", pages=474), Book(title="Dune", pages=412)
BOOK_SCHEMA = json.dumps(Book.model_json_schema())


@pytest.mark.parametrize(
    "reply",
    [
        f"```json\n{EMMA}\n```",
        f"```\n{EMMA}",
        f"~~~json\n{EMMA}\n~~~",
        f"`{EMMA}`",
        f"\ufeff{EMMA}",
        f"<answer>{EMMA}</answer>",
        f"{EMMA}<|im_end|>",
        f"{EMMA}}}",
        f"const book = {EMMA};",
        f"It's in [the list](http://a.example/#x) [1, p. 3] [#4], as {{title}} says: {EMMA} Enjoy [2]!",
        f"Pages lie in [1, 900). Here it is:\n{EMMA}",
        f"{EMMA}\nUse it like `if (x) {{ show(x) }}`.",
        f'The form is {{"title": ..., "pages": <int>}}, so:\n{EMMA}',
        f"<think>{DUNE} no, {{ [</think>{EMMA}",
        f"<Thinking>{DUNE}</Thinking>\n{EMMA}",
        f"Perhaps {DUNE}?\n</think>\n{EMMA}",
        f'Start with {{"title": and go on\n</think>\n{EMMA}',
        f"{BOOK_SCHEMA}\n{EMMA}",
        f"{EMMA}\n{{'Title': 'Emma', 'pages': '474'}}",
        f'{{"took_ms": 3}} {EMMA}',
        f'{{"Book": {EMMA}}}',
        f'{{"result": {{"data": {{"book": [{EMMA}]}}}}}}',
        f'{{"reasoning": "It is plain.", "answer": {EMMA}}}',
        f'{{"name": "Book", "arguments": {json.dumps(EMMA)}}}',
        f'{{"title": "Book", "type": "object", "properties": {EMMA}, "required": ["title"]}}',
        f'{{"title": "Book", "properties": {EMMA}}}',
        json.dumps(EMMA),
        json.dumps(json.dumps(EMMA)),
        f"```json\n{json.dumps(EMMA)}\n```",
        f"[{EMMA}]",
        f"{{{EMMA}}}",
        EMMA.replace('"', '\\"'),
        f'{{"status": "ok", "data": {EMMA}, "error": null}}',
        f'Form: {{"title": "...", "pages": "<count>"}}\n{EMMA}',
        f"{EMMA}\nIndex it with {{b: f(b) for b in shelf}}.",
        f"<|channel|>analysis<|message|>{DUNE}<|end|><|start|>assistant<|channel|>final<|message|>{EMMA}",
        f"◁think▷{DUNE}◁/think▷{EMMA}",
        f'Start with {{"title": </think>{EMMA}',
        f"{EMMA}\nThe closing }} is there, and I left {{pages: 474}} as it was.",
        f"{EMMA}\nActually quite a short book.",
        f"Not {{}} but {EMMA}",
        f'{{"title": "string", "pages": "integer"}}\n{EMMA}',
        f'{{"title": {{"type": "string"}}, "pages": {{"type": "integer"}}}}\n{EMMA}',
        f'{{"type": "object", "properties": {{"title": {{"type": "string"}}}}}}\n{EMMA}',
        f'{{"title": "A request", "from": "Ann", "to": "Bo"}}\n{EMMA}',
        f'{{"description": "A book", "properties": {EMMA}}}',
        f'{{"type": "function", "function": {{"name": "Book", "arguments": {EMMA}}}}}',
        f'{{"id": 7, "book": {EMMA}, "message": "Here you are"}}',
        f'{{"title": {EMMA}}}',
        json.dumps({"result": f"```json\n{EMMA}\n```"}),
        '{"properties": {"title": {"type": "string", "value": "Emma"}, "pages": {"type": "integer", "value": 474}}}',
        "{title: `Emma`, pages: 474}",
        "{'title': 'Emma', 'pages': 474}",
        "{“title”: “Emma”, “pages”: 474}",
        "{title: Emma, pages: 474}",
        '{"title": "Emma" "pages": 474}',
        '{"title": "Emma", "pages": 474\n"isbn": 5}',
        '{"pages": 474 "title": "Emma"}',
        '{"title": "Emma",, "pages": 474,}',
        '{ # the book\n"title": "Emma", # it\'s "good"\n"pages": 474 /* } */ }',
        '{"title": "Emma" // a novel\n, "pages": 474// long\n}',
        '{"TITLE": "Emma", " pages ": "474.0"}',
        '{"title": "Emma", "pages": +474}',
        '{"title": "Emma", "pages": 4.74e2}',
        '{"title": "Emma", "pages": 474, "author": "Austen"}',
    ],
)
def test_a_slip_is_mended_and_reported(reply):
    parsed = parse_with_repairs(reply, Book)
    assert parsed.value == emma
    assert parsed.repairs


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('"The "Odd" One"', 'The "Odd" One'),
        ('"Say "no", then "go""', 'Say "no", then "go"'),
        ('"<a href="x.html">"', '<a href="x.html">'),
        ('"A 27" screen"', 'A 27" screen'),
        ('"Only 27""', 'Only 27"'),
        ('"input("Name: ")"', 'input("Name: ")'),
        ("'It's the boys' turn'", "It's the boys' turn"),
        (r'"It\'s"', "It's"),
        (r'"C:\Users\new\table"', r"C:\Users\new\table"),
        (r'"\bcat\d\b"', r"\bcat\d\b"),
        (r"'caf\xe9 \ud83d\ude00\n'", "café 😀\n"),
        ('"""two\n"quoted" lines"""', 'two\n"quoted" lines'),
        ('"a // b /* c */ # d, None True,}"', "a // b /* c */ # d, None True,}"),
        ('"{\\"a\\": 1}"', '{"a": 1}'),
        ('" null "', " null "),
        ("1.10", "1.10"),
        ("0042", "0042"),
    ],
)
def test_text_is_kept_as_written(written, meant):
    assert parse(f'Here: {{"title": {written}, "pages": 1,}}', Book).title == meant


@pytest.mark.parametrize(
    ("reply", "target", "expected"),
    [
        (EMMA, list[Book], [emma]),
        (f"{EMMA}\n{DUNE}", list[Book], [emma, dune]),
        (f"1. {EMMA}\n2. {DUNE}", list[Book], [emma, dune]),
        (f"```json\n{EMMA}\n```\n```json\n{DUNE}\n```", list[Book], [emma, dune]),
        (f"[{EMMA},, {DUNE}]", list[Book], [emma, dune]),
        (f'{{"type": "array", "items": {BOOK_SCHEMA}}}\n[{EMMA}]', list[Book], [emma]),
        ('{"properties": {"x": {"type": "number"}}, "type": "object", "x": 1, "y": 2}', Point, Point(1, 2)),
        ('{"title": "Query", "properties": {"text": "a"}}', Query, Query(text="a")),
        (r'{"page\_size": 5}', Query, Query(page_size=5)),
        ('{"label": "a", "books": [], "room": "Hall"}', Shelf, Shelf(label="a", books=[])),
        ('{"x": $1,234.50, "y": "CHF 7"}', Point, Point(1234.5, 7)),
        ('"Extra large."', Size, Size.EXTRA_LARGE),
        ('"3 March 2025 at 2 PM"', datetime, datetime(2025, 3, 3, 14)),
        ('{"open": "<b>", "close": "<i>"}', dict[str, str], {"open": "<b>", "close": "<i>"}),
        (f"[{EMMA} {DUNE}]", list[Book], [emma, dune]),
        (f'{{"books": [{EMMA}], "count": 1}}', list[Book], [emma]),
        (f'[{{"book": {EMMA}}}, {json.dumps(DUNE)}]', list[Book], [emma, dune]),
        (f"[[{EMMA}, {DUNE}]]", list[Book], [emma, dune]),
        ("None were found:\n[]", list[Book], []),
        ('See [1]. ["a" "b",]', list[str], ["a", "b"]),
        ('{"tags": "sale"}', Query, Query(tags=["sale"])),
        ("{'tags': ('a', 'b'), 'until': 'N/A'}", Query, Query(tags=["a", "b"])),
        ('{"pageSize": 1,200, "text": null}', Query, Query(page_size=1200)),
        ('{"text": "a", "confidence": 1}', Query, Query(text="a")),
        ('{"X": "1.234,5", "y": "$1,200"}', Point, Point(1234.5, 1200)),
        ('{"x": "−2,5", "y": .5}', Point, Point(-2.5, 0.5)),
        ('{"Left": 7, "right": "1 000"}', Pair, {"left": "7", "right": 1000}),
        ('{"amount": 12345678901234567.89}', Payment, Payment(amount=Decimal("12345678901234567.89"))),
        ('{"kind": "WAIT", "forSeconds": "3"}', Say | Wait, Wait(kind="wait", for_seconds=3)),
        ('{"answer": {"kind": "say", "answer": "Hi"}}', Say | Wait, Say(kind="say", answer="Hi")),
        ('{"x": "12.50 EUR", "y": "USD 3"}', Point, Point(12.5, 3)),
        ('{"name": "Rex", "barkVolume": 3}', Cat | Dog, Dog(name="Rex", bark_volume=3)),
        ('{"name": "a", "Children": [{"Name": "b"}]}', Tree, Tree(name="a", children=[Tree(name="b")])),
        ('{"result": {"a": "1"}}', dict[str, int], {"a": 1}),
        ('{"result": 1}', dict[str, int], {"result": 1}),
        ("{1: 'a'}", dict[int, str], {1: "a"}),
        ('["1", 2]', tuple[int, str], (1, "2")),
        ("Extra Large", Size, Size.EXTRA_LARGE),
        ('"Size.SMALL"', Size, Size.SMALL),
        ("**Small**.", Size, Size.SMALL),
        ("none", Literal["none", "some"] | None, "none"),
        ("a-", Literal["A", "A-"], "A-"),
        ("Yes", bool, True),
        ("<think>41?</think>The answer is 42.", int, 42),
        ("Sure:\n```json\n42\n```", int, 42),
        ('{"value": 42}', int, 42),
        ("1e22", int, 10**22),
        ("[+1, -1]", list[Literal[-1, 0, 1]], [1, -1]),
        ('{"phone": +4915112345}', dict[str, str], {"phone": "+4915112345"}),
        ("[+9007199254740993, -1]", list[int], [9007199254740993, -1]),
        ("{\nroom: Attic # the top one\n}", dict[str, str], {"room": "Attic"}),
        ("None", Book | None, None),
        ("Use [x] or {y}: it's fine.", str, "Use [x] or {y}: it's fine."),
        ('"Hello," she said.', str, '"Hello," she said.'),
        ('"March 3rd, 2025"', date, date(2025, 3, 3)),
        ('"25/03/2025"', date, date(2025, 3, 25)),
        ('"2025/3/4"', date, date(2025, 3, 4)),
        ('"3 Mar 2025 at 2:30 PM UTC"', datetime, datetime(2025, 3, 3, 14, 30, tzinfo=UTC)),
    ],
)
def test_the_type_guides_the_reading(reply, target, expected):
    assert parse(reply, target) == expected


@pytest.mark.parametrize(
    ("reply", "target", "cause"),
    [
        (f"{EMMA} or {DUNE}", Book, "rival"),
        (f"{EMMA}\n{DUNE}", Book, "rival"),
        (f"Either {EMMA} or {DUNE}", list[Book], "rival"),
        (f'{EMMA} I mean {{"title": "Emma", "pages": 0}}', Book, "greater than or equal"),
        (f'{EMMA} I mean {{"title": "Dune", "pages": ...}}', Book, "placeholder"),
        (f"{EMMA}\nWait, that is another book.", Book, "takes its answer back"),
        (f"{EMMA}\nThe right one is:\n```json\n", Book, "cut off"),
        (f"<think>{EMMA}", Book, "cut off"),
        (f"{EMMA},\n{DUNE},", list[Book], "only a part"),
        (f"[{EMMA}, ...]", list[Book], "no JSON"),
        (f"[\n...,\n{EMMA}\n]", list[Book], "no JSON"),
        ("[1, 2], 3]", list[int], "closes nothing"),
        ('{"text": "print("}")", "page_size": 1}', Query, "closes nothing"),
        ('["a",, "c"]', list[str], "missing between"),
        (f"[{EMMA},\n// ... and so on\n]", list[Book], "no JSON"),
        (f"[{EMMA} /* 40 more omitted */]", list[Book], "no JSON"),
        (f"{EMMA}\n{DUNE}\n...", list[Book], "cut off"),
        (f"[{EMMA}]\nSo the list is [].", list[Book], "rival"),
        (f"{EMMA}\nSorry, I made a mistake: it has 400 pages.", Book, "takes its answer back"),
        (f"{EMMA}\nHmm, see [2] for the right one.", Book, "takes its answer back"),
        (f'{EMMA} or rather {{"pages": 400}}', Book, "title"),
        (f'{{"title": "Dune"}} {EMMA}', Book, "pages"),
        ('{"message": "Not valid", "fields": ["email"]}', list[str], "array"),
        ('{"name": "a", "child": {"name": "b"}}', Tree, "'children'"),
        ('{"text": "<some text>", "tags": "string or null", "until": null}', Query, "template"),
        ('{"text": "rug", "options": {"pageSize": 5}}', Query, "'page_size'"),
        ('{"text": "rug", "size": "about 5"}', Query, "'page_size'"),
        ('{"label": "a", "books": [], "owner_name": "Ann"}', Shelf, "'first_owner'"),
        ('{"text": "rug", "error": "timed out"}', Query, "reports an error"),
        ("[{}]", Query, "object"),
        ('{"title": "Emma", "pages": 1.000}', Book, "decimal point"),
        ("1", {"type": ["string", "boolean"]}, "not of type"),
        (f'{{"books": [{EMMA}], "error": "timed out"}}', list[Book], "valid array"),
        (f'{{"first": {EMMA}, "second": {DUNE}}}', Book, "None of the keys"),
        (f'{{"example": {EMMA}}}', Book, "None of the keys"),
        (f'{{"books": [{EMMA}], "total": 9}}', list[Book], "valid array"),
        ('{"text": "...", "tags": "..."}', Query, "template"),
        (f'[{{title": "a", "pages": 1}}, {EMMA}]', list[Book], "Broken"),
        ("[[1, 2]], [3, 4]]", list[list[int]], "closes nothing"),
        ("1" + "0" * 400, float, "finite"),
        ('"1_0e999"', float, "finite"),
        (BOOK_SCHEMA, Book, "is the schema"),
        ('{"title": "Emma", "pages": 1, "pages": 2}', Book, "two values"),
        ('{"title": "Emma", "pages": 1, "Pages": 2}', Book, "twice"),
        ('{"title": "Emma", "pages": true}', Book, "truth value"),
        ('{"title": "Emma", "pages": "1.000"}', Book, "decimal point"),
        ('{"title": "Emma", "pages": "300-400"}', Book, "integer"),
        ('{"title": "Emma", "pages": 2 * 3}', Book, "integer"),
        ('{"title": null, "pages": 1}', Book, "string"),
        ('{"title": "Em" + "ma", "pages": 1}', Book, "quote"),
        ('{"title": "Emma" or "Dune", "pages": 1}', Book, "quote"),
        (r'{"title": "\alpha\times", "pages": 1}', Book, "backslashes"),
        ('{"title": "\\ud800", "pages": 1}', Book, "Invalid JSON"),
        ('{"text": "rug, "page_size": 5, "tags": ["a"]}', Query, "quote"),
        ('{"text": "rug"}, "page_size": 5}', Query, "only a part"),
        ('{"text": "rug", "page_sise": 5}', Query, "'page_size'"),
        ('{"text": "rug", "limit": 5}', Query, "'page_size'"),
        ('{"text": string}', Query, "no JSON"),
        ('{"tags": "a, b"}', Query, "array"),
        ('{"until": 0}', Query, "ISO 8601"),
        ('{"until": "1735689600"}', Query, "ISO 8601"),
        ('{"until": "1.2.2025"}', Query, "either way round"),
        ('{"until": "March 2025"}', Query, "date"),
        ("I cannot fill in {} for you.", Query, "no JSON"),
        ('{"label": "a", "books": [], "firstOwnr": "b"}', Shelf, "'first_owner'"),
        ('"name": "a", "children": {"name": "b"}}', Tree, "only a part"),
        ('{"name": "Rex", "bark_volume": "loud"}', Cat | Dog, "bark_volume"),
        ('{"amount": 1, "at": "2025-03-03"}', Payment, "time of day"),
        ('{"x": NaN, "y": 1}', Point, "finite"),
        ('{"x": "inf", "y": 1}', Point, "finite"),
        ('{"x": 1e999, "y": 1}', Point, "finite"),
        ('{"x": "1e999", "y": 1}', Point, "finite"),
        ('{"x": "1,234", "y": 1}', Point, "decimal point"),
        ('{"x": "12%", "y": 1}', Point, "number"),
        ("[1,000, 2,000]", list[int], "Broken|no JSON"),
        ("I could not find it [2].", list[int], "no JSON"),
        ("I can't [sorry]", list[str], "no JSON"),
        ('{"error": "no access"}', list[str], "array"),
        ('{"errors": ["no access"]}', list[str], "array"),
        ("It is not 42", int, "integer"),
        ("- 42", int, "bullet"),
        ('{"sizes": "100 200 300"}', dict[str, list[int]], "array"),
        ('{"prices": [$1,200, $300]}', dict[str, list[int]], "Broken"),
        ("{\nroom: Room #4\n}", dict[str, str], "Broken"),
        ("{\nurl: https://example.com/2020//a\n}", dict[str, str], "Broken"),
        ("Unknown, see:\n[2]", int, "integer"),
        ("smallish", Size, "'small'"),
        ('"The end of', str, "cut off"),
        ("  ", str, "empty"),
    ],
)
def test_what_has_no_single_reading_is_refused(reply, target, cause):
    with pytest.raises(ParseError, match=cause):
        parse(reply, target)


class Floor(IntEnum):
    FIRST = 1
    SECOND = 2


class Building(BaseModel):
    top: Floor
    rooms: dict[Floor, int]


@pytest.mark.parametrize(
    ("kind", "one", "same", "other"),
    [
        (dict[int, int], "1", "01", "2"),
        (Counter[int], "1", "1.0", "2"),
        (defaultdict[int, int], "1", "+1", "2"),
        (dict[float, int], "2.5", "2.50", "2.05"),
        (dict[bool, int], "true", "yes", "no"),
        (dict[date, int], "2025-01-02", "2025-01-02T00:00:00", "2025-01-03"),
        (dict[Annotated[str, AfterValidator(str.lower)], int], "A", "a", "b"),
    ],
)
def test_two_keys_that_mean_the_same_lose_no_value(kind, one, same, other):
    assert list(parse(json.dumps({one: 5, other: 6}), kind).values()) == [5, 6]
    with pytest.raises(ParseError, match="mean the same"):
        parse(reply := json.dumps({one: 5, other: 6, same: 7}), kind)
    assert list(as_in_format(3, parse, reply, kind).values()) == [7, 6]


def test_keys_that_mean_the_same_are_found_within_a_record():
    with pytest.raises(ParseError, match="rooms: The keys '1' and '01' mean the same"):
        parse('{"top": 2, "rooms": {"1": 5, "01": 6}}', Building)


def test_an_old_run_is_read_as_it_was():
    reply = '{"a": "100 200", "b": [$1,200], "c": ["- 5"]}'
    assert as_in_format(3, parse, reply, dict[str, list[int]]) == {"a": [100200], "b": [1, 200], "c": [-5]}


def test_fields_named_like_schema_keywords_are_told_from_a_wrapper():
    class Part(BaseModel):
        title: str
        properties: dict[str, str]

    data = {"title": "Bolt", "properties": {"title": "M6"}}
    for reply in (data, {"properties": data}, {"title": "Part", "type": "object", "properties": data}):
        assert parse(json.dumps(reply), Part) == Part(**data)


def test_valid_json_needs_no_repair():
    reply = json.dumps({"amount": "1.50", "at": "2025-03-03T10:00:00+02:00"})
    assert parse_with_repairs(reply, Payment).repairs == ()
    assert parse_with_repairs(EMMA, Book).repairs == ()


def test_a_repair_names_its_place():
    reply = '{"label": "a", "books": [{"title": "Emma", "pages": "474"}]}'
    assert parse_with_repairs(reply, Shelf).repairs == ("books[0].pages: read '474' as 474",)


def test_the_users_own_validators_and_aliases_come_first():
    class Order(BaseModel):
        price: Annotated[float, BeforeValidator(lambda text: text.replace(",", "."))]
        buyer: str = Field("", validation_alias=AliasChoices("buyer", "customer"))
        count: int

        @model_validator(mode="before")
        @classmethod
        def rename(cls, data):
            return {"count": data["qty"], **data}

    order = parse('{"price": "1,234", "customer": "Ann", "qty": 2}', Order)
    assert (order.price, order.buyer, order.count) == (1.234, "Ann", 2)


def test_a_strict_model_reads_json_and_extra_keys_follow_its_config():
    class Strict(BaseModel):
        model_config = ConfigDict(strict=True, extra="forbid")
        day: date

    assert parse("{day: '2025-01-02'}", Strict).day == date(2025, 1, 2)
    with pytest.raises(ParseError, match="other"):
        parse('{"day": "2025-01-02", "other": 1}', Strict)


@pytest.mark.parametrize("prefix", ["", "Here: "])
def test_depth_and_size_are_capped(prefix):
    assert parse(prefix + "[" * MAX_DEPTH + "]" * MAX_DEPTH, list[Any])
    for depth in (MAX_DEPTH + 1, 100_000):
        with pytest.raises(ParseError, match="levels deep"):
            parse(prefix + "[" * depth + "]" * depth, list[Any])
    with pytest.raises(ParseError, match="2,000,000"):
        parse(" " * MAX_CHARACTERS + "1", int)


def test_errors_are_bounded_and_printable():
    with pytest.raises(ParseError) as caught:
        parse(json.dumps({f"\x1b[2J{n}": "x" * 1000 for n in range(500)}), dict[str, int])
    assert len(str(caught.value)) < 3000
    assert "\x1b" not in str(caught.value)


def test_flawed_replies_are_read_rightly_or_refused():
    cases = read_replies()
    assert len(cases) == 60
    for case in cases:
        output = output_type(TYPES[case["type"]])
        try:
            got = output.dump(parse(case["reply"], output))
        except ParseError:
            got = None
        assert got == case["expect"] or (got is None and case.get("refusal_ok")), case["id"]


class Shop(BaseModel):
    town: str = Field(validation_alias=AliasPath("address", "town"))
    phone: str = Field("", validation_alias=AliasChoices("tel", AliasPath("phones", 0)))


@dataclass
class Depot:
    town: Annotated[str, Field(validation_alias=AliasPath("address", "town"))]
    phone: Annotated[str, Field(validation_alias=AliasChoices("tel", AliasPath("phones", 0)))] = ""


@pytest.mark.parametrize("kind", [Shop, Depot])
@pytest.mark.parametrize(
    "reply", ['{"address": {"town": "Bergen"}, "phones": ["55"]}', '{"town": "Bergen", "tel": "55"}']
)
def test_a_field_with_an_alias_path_is_read_from_the_path_or_as_the_schema_shows_it(kind, reply):
    assert list(output_type(kind).json_schema["properties"]) == ["town", "tel"]
    assert vars(parse(reply, kind)) == {"town": "Bergen", "phone": "55"}
